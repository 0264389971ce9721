"""Compare samplers and pruners by real training, on the space of Optuna's PyTorch example.

    python -m benchmarks.search.training DATA [--seeds 10] [--store build/training.jsonl]

Seconds are the search's CPU time, with the sampler's and the pruner's own. After a plus comes
another prior: none, a built-in surrogate's name, or dataset for the dataset predictor.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from joblib import Parallel, delayed

from benchmarks.output import print_table
from benchmarks.search.cnn_spaces import SPACES, load_images, train
from nas_surrogate import dataset_surrogate, describe_dataset
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, gate
from nas_surrogate.replay.peers import make_peer
from nas_surrogate.replay.summary import mean

CONTENDERS = (
    *("median", "halving", "hyperband", "gp", "pruner", "sampler"),
    *("sampler+none", "sampler+lemur-formula-60", "sampler+dataset"),
)
DATASETS = ("fashion_mnist", "cifar10")
_N_TRIALS = 50


def run(data: Path, dataset: str, name: str, seed: int) -> dict[str, Any]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    space, images = SPACES["mlp"], load_images(data, dataset)

    def build(params: dict[str, Any]) -> torch.nn.Module:
        return space.build(params, images.shape, images.n_classes)

    def objective(trial: optuna.Trial) -> float:
        space.suggest(trial)
        torch.manual_seed(1000 * seed + trial.number)
        model = build(trial.params)
        if is_ours:
            gate(trial, model, images.shape)
        for epoch, accuracy in enumerate(train(space, trial.params, model, images)):
            trial.report(accuracy, epoch)
            if epoch + 1 < space.n_epochs and trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    kind, _, prior = name.partition("+")
    is_ours = kind in ("pruner", "sampler")
    if prior == "dataset":
        prior = dataset_surrogate(describe_dataset((images.x_train, images.y_train)))
    samplers = {
        "gp": optuna.samplers.GPSampler(seed=seed),
        "sampler": SurrogateSampler(build, images.shape, seed=seed),
    }
    study = optuna.create_study(
        study_name=f"s{seed}",
        direction="maximize",
        sampler=samplers.get(kind, optuna.samplers.TPESampler(seed=seed)),
        pruner=SurrogatePruner(prior or None, max_steps=space.n_epochs)
        if is_ours
        else make_peer(name.replace("gp", "median"), space.n_epochs),
    )
    started = time.process_time()
    study.optimize(objective, n_trials=_N_TRIALS)
    return {
        "key": [dataset, name, seed],
        "accuracy": 100 * study.best_value,
        "epochs": sum(len(trial.intermediate_values) for trial in study.trials),
        "seconds": time.process_time() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--n-jobs", type=int, default=2)
    parser.add_argument("--store", type=Path, default=Path("build/training.jsonl"))
    args = parser.parse_args()
    args.store.parent.mkdir(exist_ok=True)
    args.store.touch()
    known = {tuple(row["key"]): row for row in map(json.loads, args.store.read_text().splitlines())}
    keys = itertools.product(DATASETS, args.contenders, range(args.seeds))
    missing = [delayed(run)(args.data, *key) for key in keys if key not in known]
    for row in Parallel(args.n_jobs, return_as="generator")(missing):
        known[tuple(row["key"])] = row
        with args.store.open("a") as file:
            print(json.dumps(row), file=file)

    def column(dataset: str, name: str, field: str) -> np.ndarray:
        return np.array([known[dataset, name, seed][field] for seed in range(args.seeds)])

    rows = []
    for dataset, name in itertools.product(DATASETS, args.contenders):
        accuracy, epochs, seconds = (
            column(dataset, name, f) for f in ("accuracy", "epochs", "seconds")
        )
        gain = mean(accuracy - column(dataset, "median", "accuracy"))
        figures = [f"{accuracy.mean():.1f}", "{:+.1f} ({:+.1f} to {:+.1f})".format(*gain)]
        rows.append([dataset, name, *figures, f"{epochs.mean():.0f}", f"{seconds.mean():.1f}"])
    print_table(["Data", "Contender", "Best, %", "Over Median", "Epochs", "Seconds"], rows)


if __name__ == "__main__":
    main()
