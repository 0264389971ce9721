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
from optuna.trial import FrozenTrial, TrialState

from benchmarks.search import tasks
from nas_surrogate import load, refit
from nas_surrogate.replay.arena import run_search

_N_EARLIER_TRIALS = 60
# Unrelated studies are drawn from a small stock, since each takes a search.
_N_UNRELATED, _N_IN_STOCK = 9, 18


def history_of(data: Path, sources: str, seed: int) -> list[optuna.Study]:
    """``b`` is a study of b, ``-b`` a misleading one, ``~b`` nine unrelated; ``&`` joins them."""
    rng, studies = np.random.default_rng(seed), []
    for source in sources.split("&"):
        seeds = 100 + rng.permutation(_N_IN_STOCK)[:_N_UNRELATED] if source[0] == "~" else [seed]
        studies += [_earlier_study(data, source, int(one)) for one in seeds]
    return [studies[index] for index in rng.permutation(len(studies))]


@cache
def _earlier_study(data: Path, source: str, seed: int) -> optuna.Study:
    study = optuna.create_study(direction=tasks.load(data, source.lstrip("-~")).pool.direction)
    study.add_trials(_earlier_trials(data.resolve(), source, seed))
    return study


@tasks.on_disk
def _earlier_trials(data: Path, source: str, seed: int) -> list[FrozenTrial]:
    task, is_misleading = tasks.load(data, source.lstrip("-~")), source[0] == "-"
    task = tasks.Unrelated(task, seed) if source[0] == "~" else task
    direction = "maximize" if (task.pool.sign > 0) != is_misleading else "minimize"
    study = optuna.create_study(direction=direction, sampler=TPESampler(seed=1000 + seed))
    run_search(task, study, 1000 + seed, n_trials=_N_EARLIER_TRIALS, budget=0)
    if not is_misleading:
        return study.trials
    # It sought the worst settings. Mirrored, it is an ordinary study in which those are the best.
    twice_usual = 2 * np.nanmedian(task.pool.results)
    return [
        optuna.trial.create_trial(
            state=one.state,
            params=one.params,
            distributions=one.distributions,
            value=twice_usual - one.value if one.state == TrialState.COMPLETE else None,
            intermediate_values={s: twice_usual - v for s, v in one.intermediate_values.items()},
        )
        for one in study.trials
    ]


def refitted(history: Sequence[optuna.Study]) -> Any:
    """What a short refit saves, as read back from its file."""
    with tempfile.TemporaryDirectory() as folder:
        refit(history, time_budget=1, n_jobs=1).surrogate.save(path := Path(folder, "f.json"))
        return load(path)
