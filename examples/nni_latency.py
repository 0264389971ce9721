"""An NNI architecture search under a latency limit. It then measures the winner, and refits."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from pathlib import Path

import nni
import numpy as np
import torch
from latency_digits import SHAPE
from nni.nas.evaluator import FunctionalEvaluator
from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.strategy import Random
from nni.nas.strategy.middleware import Chain
from nni_digits import DigitsSpace, evaluate

import nas_surrogate as ns
from nas_surrogate.nni import SurrogateGate, constraint_filter, explain


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-ms", type=float, help="default: that of the median sample model")
    parser.add_argument("--device", help="a saved profile (default: calibrate now)")
    parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
    parser.add_argument("--trials", type=int, default=20, help="models to train")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--folder", type=Path, default=Path("~/nni-experiments"))
    parser.add_argument(
        "--manager",
        action="store_true",
        help="train under NNI's manager, which listens on every interface (default: in-process)",
    )
    parser.add_argument("--refit", type=float, metavar="SECONDS", help="fit a formula to the log")
    return parser.parse_args()


def configure(args: argparse.Namespace) -> NasExperimentConfig:
    if args.manager:
        # The trials must be able to import nni_digits.
        paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        config = NasExperimentConfig("ts", "simplified", "local")
        config.max_trial_number, config.trial_concurrency = args.trials, 1
    else:
        config = NasExperimentConfig("sequential", "simplified")
        config.execution_engine.max_model_count = args.trials
    config.experiment_working_directory = args.folder.expanduser().resolve()
    return config


def wait_for_results(strategy: Chain, seconds: int = 60) -> None:
    """NNI's manager may be done before this process has heard how the last models ended."""
    for _ in range(seconds):
        states = [(model.status, model.metric) for model in strategy.list_models(sort=False)]
        if all(status.completed() for status, _ in states) and ("trained", None) not in states:
            return
        time.sleep(1)


def main() -> None:
    args = parse_arguments()
    nni.silence_stdout()
    torch.manual_seed(0)

    space, draws = DigitsSpace(), np.random.RandomState(0)
    models = [space.random(random_state=draws) for _ in range(args.samples)]
    device = ns.load(args.device) if args.device else ns.calibrate_device(models, SHAPE)
    max_ms = args.max_ms or statistics.median(
        device.predict_ms(ns.extract_features(model, SHAPE)) for model in models
    )

    strategy = Chain(
        Random(seed=0),
        constraint_filter([ns.LatencyConstraint(max_ms, device)], SHAPE),
        SurrogateGate(max_steps=args.epochs),
    )
    evaluator = FunctionalEvaluator(evaluate, lr=0.003, n_epochs=args.epochs)
    experiment = NasExperiment(space, evaluator, strategy, configure(args))
    try:
        experiment.run()
        wait_for_results(strategy)
        ranked = list(strategy.list_models())
    finally:
        experiment.stop()

    folder = args.folder.expanduser() / experiment.id
    print(f"Decisions: {explain(folder)['decision'].value_counts().to_dict()}, in {folder}")
    # A model right at the limit may pass one timing and miss the next, so the winner must do both.
    for model in ranked:
        measured = ns.measure_latency(model.executable_model(), SHAPE)
        if measured.ms <= max_ms:
            break
        print(f"Passed over: {model.sample}, which now measures {measured}")
    else:
        raise SystemExit(f"No model was under {max_ms:.3g} ms. Raise --max-ms.")
    print(f"Winner: {model.sample}, with accuracy {model.metric:.3f}")
    print(f"Measured: {measured}, against a limit of {max_ms:.3g} ms")
    if args.refit:
        print(f"Refitted: {ns.refit(folder, time_budget=args.refit).surrogate}")


if __name__ == "__main__":
    main()
