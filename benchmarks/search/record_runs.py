"""Train random draws from a space to the end and append their curves to a JSON Lines file.

python -m benchmarks.search.record_runs DATA cnn fashion_mnist --runs 300

Run it again after an interruption and it goes on from the last whole run.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

import optuna
import torch

from benchmarks.search.cnn_spaces import SPACES, load_images, train
from benchmarks.search.pools import RECORDED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("space", choices=SPACES)
    parser.add_argument("dataset")
    parser.add_argument("--runs", type=int, default=300)
    args = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    build, n_epochs = SPACES[args.space]
    images = load_images(args.data, args.dataset)
    path = RECORDED / f"{args.space}-{args.dataset}.jsonl"
    n_done = len(path.read_text().splitlines()) if path.exists() else 0
    for run in range(n_done, args.runs):
        torch.manual_seed(run)
        trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(run)).ask()
        setup = build(trial, images)
        started = time.process_time()
        curve = list(train(setup, images, n_epochs))
        seconds = round(time.process_time() - started, 3)
        with path.open("a") as file:
            print(json.dumps({"params": trial.params, "curve": curve, "cpu_s": seconds}), file=file)


if __name__ == "__main__":
    main()
