"""The earlier studies that the arena's warm searches start from."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.samplers import TPESampler

from benchmarks.search import tasks
from nas_surrogate import load, refit
from nas_surrogate.replay.arena import run_search

_N_EARLIER_TRIALS = 60
_N_IN_STOCK = 18


@cache
def earlier_study(data: Path, source: str, seed: int) -> optuna.Study:
    name, _, correlation = source.lstrip("-").partition("~")
    task = tasks.load(data, name)
    if correlation:
        task = tasks.Relative(task, float(correlation), seed)
    direction = "maximize" if (task.pool.sign > 0) != source.startswith("-") else "minimize"
    study = optuna.create_study(direction=direction, sampler=TPESampler(seed=1000 + seed))
    task.begin(1000 + seed)
    run_search(task, study, n_trials=_N_EARLIER_TRIALS, budget=0)
    return study


def history_of(data: Path, sources: str, seed: int) -> list[optuna.Study]:
    """After the first, the studies are drawn from a small stock, since each takes a search."""
    stock = np.random.default_rng(seed).permutation(_N_IN_STOCK) + 100
    seeds = [seed, *stock.tolist()]
    return [earlier_study(data, one, s) for one, s in zip(sources.split("&"), seeds, strict=False)]


def refitted(history: Sequence[optuna.Study]) -> Any:
    """What a short refit saves, as read back from its file."""
    with tempfile.TemporaryDirectory() as folder:
        refit(history, time_budget=1, n_jobs=1).surrogate.save(path := Path(folder, "f.json"))
        return load(path)
