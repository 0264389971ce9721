"""Search for the most accurate model under a latency limit, then measure the winner."""

from __future__ import annotations

import argparse
import statistics

import optuna
import torch
from latency_digits import SHAPE, build_model, samples, suggest, train

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-ms", type=float, help="default: that of the median sample model")
    parser.add_argument("--device", help="a saved profile (default: calibrate now)")
    parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
    parser.add_argument("--trials", type=int, default=15)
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
        model = build_model(suggest(trial))
        lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
        gate(trial, model)
        for epoch, accuracy in enumerate(train(model, lr, args.epochs)):
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned()
        return accuracy

    study = optuna.create_study(
        direction="maximize",
        sampler=SurrogateSampler(build_model, SHAPE, constraints=[limit], seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(objective, n_trials=args.trials)

    winner = best_trial(study)
    print(f"Winner: {winner.params}, with accuracy {winner.value:.3f}")
    measured = ns.measure_latency(build_model(winner.params), SHAPE)
    print(f"Measured: {measured}, against a limit of {max_ms:.3g} ms")


if __name__ == "__main__":
    main()
