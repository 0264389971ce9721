"""Trade accuracy against latency, and stop the trials that cannot add to the front."""

from __future__ import annotations

import argparse

import optuna
import torch
from latency_digits import SHAPE, build_model, samples, suggest, train

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, gate, prunable, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a saved profile (default: calibrate now)")
    parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--max-ms", type=float, default=1.0, help="the slowest of any use")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.manual_seed(0)

    models = samples(args.samples)
    device = ns.load(args.device) if args.device else ns.calibrate_device(models, SHAPE)
    limit = ns.LatencyConstraint(args.max_ms, device)

    def objective(trial: optuna.Trial) -> tuple[float, float]:
        trial = prunable(trial)  # Optuna's own report and should_prune need a single objective.
        model = build_model(suggest(trial))
        lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
        ms = gate(trial, model).ms
        for epoch, accuracy in enumerate(train(model, lr, args.epochs)):
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned()
        return accuracy, ms

    study = optuna.create_study(
        directions=["maximize", "minimize"],
        sampler=SurrogateSampler(build_model, SHAPE, constraints=[limit], seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(objective, n_trials=args.trials)

    print("accuracy  searched ms  measured ms")
    for trial in sorted(study.best_trials, key=lambda trial: trial.values[1]):
        measured = ns.measure_latency(build_model(trial.params), SHAPE)
        print(f"{trial.values[0]:8.3f}  {trial.values[1]:11.4f}  {measured.ms:11.4f}")
    report(study, "latency-pareto.html")
    n_pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"Pruned {n_pruned} of {args.trials} trials. latency-pareto.html draws the front.")


if __name__ == "__main__":
    main()
