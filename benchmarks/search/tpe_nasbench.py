"""The gate alone on NAS-Bench-201, which has no curves: TPE with it against plain TPE.

python -m benchmarks.search.tpe_nasbench DATA [--seeds 50]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd

from benchmarks.search.replay import print_table
from nas_surrogate import Features
from nas_surrogate.optuna import MaxTrainedTrials, SurrogatePruner, gate
from nas_surrogate.replay.summary import mean

EDGES = [f"op{edge}" for edge in range(6)]
DATASETS = ("cifar10", "cifar100", "imagenet")
N_TRAINED = 50

Cells = dict[tuple[str, ...], dict[str, Any]]


def run_search(cells: Cells, dataset: str, seed: int, *, use_gate: bool) -> list[float]:
    """The best accuracy at equal trainings, training time and trials; and the latter's trainings.

    The time is that of 50 trainings of average length, so a taste for big models is paid for.
    """
    choices = sorted({edges[0] for edges in cells})
    budget_s = N_TRAINED * np.mean([cell[f"{dataset}_train_time"] for cell in cells.values()])
    trained: list[tuple[int, float, float]] = []

    def objective(trial: optuna.Trial) -> float:
        cell = cells[tuple(trial.suggest_categorical(edge, choices) for edge in EDGES)]
        if use_gate:
            gate(trial, Features(params=cell["params_computed"], macs=cell["macs_computed"]))
        accuracy = np.nanmean([cell[f"{dataset}_val_acc_{repeat}"] for repeat in range(3)])
        trained.append((trial.number, cell[f"{dataset}_train_time"], accuracy))
        return accuracy

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=SurrogatePruner(seed=seed) if use_gate else None,
    )
    study.optimize(objective, callbacks=[MaxTrainedTrials(N_TRAINED)])
    while sum(seconds for _, seconds, _ in trained) < budget_s:
        study.optimize(objective, n_trials=1)
    numbers, seconds, accuracies = np.array(trained).T
    is_early = numbers < N_TRAINED
    in_time = seconds.cumsum() <= budget_s
    bests = [accuracies[chosen].max() for chosen in (slice(N_TRAINED), in_time, is_early)]
    return [*bests, is_early.sum()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=50)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    table = pd.read_parquet(args.data / "nasbench201.parquet")
    cells: Cells = table.set_index(EDGES).to_dict("index")
    rows = []
    for dataset in DATASETS:
        plain, gated = (
            np.array([run_search(cells, dataset, s, use_gate=use_gate) for s in range(args.seeds)])
            for use_gate in (False, True)
        )
        gains = [mean(column) for column in (gated - plain).T[:3]]
        texts = ["{:+.2f} ({:+.2f} to {:+.2f})".format(*gain) for gain in gains]
        rows.append([dataset, f"{plain[:, 0].mean():.2f}", *texts, f"{gated[:, 3].mean():.0f}"])
    header = ["Data", "Plain TPE, %", f"Gain at {N_TRAINED} trainings", "At equal training time"]
    print_table([*header, f"At {N_TRAINED} trials", "Our trainings in those"], rows)


if __name__ == "__main__":
    main()
