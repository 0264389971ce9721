"""Trade accuracy against predicted latency, then measure and plot the Pareto front."""

from __future__ import annotations

import argparse

import optuna
import torch
from latency_digits import SHAPE, build_model, samples, train
from matplotlib.figure import Figure

import nas_surrogate as ns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a saved profile (default: calibrate now)")
    parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--plot", default="latency-pareto.png")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.manual_seed(0)

    if args.device:
        device = ns.load(args.device)
    else:
        device = ns.calibrate_device(samples(args.samples), SHAPE)

    def objective(trial: optuna.Trial) -> tuple[float, float]:
        model = build_model(trial)
        *_, accuracy = train(model, trial.suggest_float("lr", 3e-4, 3e-2, log=True), args.epochs)
        return accuracy, device.predict_ms(ns.extract_features(model, SHAPE))

    study = optuna.create_study(
        directions=["maximize", "minimize"], sampler=optuna.samplers.TPESampler(seed=0)
    )
    study.optimize(objective, n_trials=args.trials)

    front = sorted(study.best_trials, key=lambda trial: trial.values[1])
    measured = [ns.measure_latency(build_model(trial), SHAPE).ms for trial in front]
    print("accuracy  predicted ms  measured ms")
    for trial, ms in zip(front, measured, strict=True):
        print(f"{trial.values[0]:8.3f}  {trial.values[1]:12.4f}  {ms:11.4f}")

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    accuracies, predicted = zip(*(trial.values for trial in study.trials), strict=True)
    axes.semilogx(predicted, accuracies, ".", color="0.6", label="Trials")
    accuracies, predicted = zip(*(trial.values for trial in front), strict=True)
    axes.step(predicted, accuracies, "o-", where="post", label="Pareto front, predicted")
    axes.plot(measured, accuracies, "x", label="Pareto front, measured")
    axes.set(xlabel="Latency (ms)", ylabel="Validation accuracy", title="Accuracy against latency")
    axes.legend()
    figure.savefig(args.plot, dpi=110)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
