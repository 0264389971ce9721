"""Search for the most accurate model under a latency limit, then measure the winner."""

from __future__ import annotations

import argparse
import statistics

import optuna
import torch
from latency_digits import SHAPE, build_model, samples, train

import nas_surrogate as ns
from nas_surrogate.optuna import MaxTrainedTrials, SurrogatePruner, explain, gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-ms", type=float, help="default: that of the median sample model")
    parser.add_argument("--device", help="a saved profile (default: calibrate now)")
    parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
    parser.add_argument("--trials", type=int, default=15, help="models to train")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.manual_seed(0)

    models = samples(args.samples)
    device = ns.load(args.device) if args.device else ns.calibrate_device(models, SHAPE)
    max_ms = args.max_ms or statistics.median(
        device.predict_ms(ns.extract_features(model, SHAPE)) for model in models
    )
    limit = ns.LatencyConstraint(max_ms, device)

    def objective(trial: optuna.Trial) -> float:
        model = build_model(trial)
        lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
        gate(trial, model, SHAPE, constraints=[limit])
        for epoch, accuracy in enumerate(train(model, lr, args.epochs)):
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned()
        return accuracy

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=SurrogatePruner(max_steps=args.epochs),
    )
    study.optimize(objective, callbacks=[MaxTrainedTrials(args.trials)])

    n_too_slow = (explain(study)["decision"] == "infeasible").sum()
    print(f"{n_too_slow} of {len(study.trials)} trials were too slow, and were never trained.")
    if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        raise SystemExit(f"No model was under {max_ms:.3g} ms. Raise --max-ms.")
    print(f"Winner: {study.best_params}, with accuracy {study.best_value:.3f}")
    measured = ns.measure_latency(build_model(study.best_trial), SHAPE)
    print(f"Measured: {measured}, against a limit of {max_ms:.3g} ms")


if __name__ == "__main__":
    main()
