"""Train random draws from a space to the end and append their curves to a JSON Lines file.

python -m benchmarks.search.record_runs DATA cnn fashion_mnist --runs 300

Run it again after an interruption and it goes on from the last whole run.
"""

from __future__ import annotations

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import optuna
import torch

from benchmarks.search import cnn_spaces, prior_spaces
from benchmarks.search.pools import RECORDED
from nas_surrogate import extract_features


def _run(space: str, trial: optuna.Trial, images: cnn_spaces.Images) -> dict[str, Any]:
    counts = {}
    if space in cnn_spaces.SPACES:
        chosen = cnn_spaces.SPACES[space]
        chosen.suggest(trial)
        model = chosen.build(trial.params, images.shape, images.n_classes)
        values = cnn_spaces.train(chosen, trial.params, model, images)
    else:
        values = prior_spaces.SPACES[space](trial, images)
        model, example = next(values)
        features = extract_features(model, args=(example,))
        counts = {"n_params": features.params, "macs": features.macs}
    started = time.process_time()
    curve = [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]
    seconds = round(time.process_time() - started, 3)
    return {"params": trial.params, "curve": curve, "cpu_s": seconds, **counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("space", choices=[*cnn_spaces.SPACES, *prior_spaces.SPACES])
    parser.add_argument("dataset")
    parser.add_argument("--runs", type=int, default=300)
    args = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    images = cnn_spaces.load_images(args.data, args.dataset)
    path = RECORDED / f"{args.space}-{args.dataset}.jsonl"
    n_done = len(path.read_text().splitlines()) if path.exists() else 0
    for run in range(n_done, args.runs):
        torch.manual_seed(run)
        trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(run)).ask()
        with path.open("a") as file:
            print(json.dumps(_run(args.space, trial, images)), file=file)


if __name__ == "__main__":
    main()
