"""A pool from a stored Optuna study."""

from __future__ import annotations

import dataclasses

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from nas_surrogate.logs.optuna_log import read_study
from nas_surrogate.logs.storage import is_storage, load_studies, open_storage
from nas_surrogate.replay.from_log import is_replayable, pool_from_log
from nas_surrogate.replay.pool import Pool

__all__ = ["is_storage", "pool_from_storage", "pool_from_study"]


def pool_from_storage(source: str, study_name: str | None = None) -> Pool:
    """Read a study, without changing its storage. The name is needed if there are several."""
    with open_storage(source) as storage:
        [study] = load_studies(storage, [] if study_name is None else [study_name], "--study")
        return pool_from_study(study)


def pool_from_study(study: optuna.Study) -> Pool:
    """The study's completed, feasible trials that reported a curve."""
    log = read_study(study)
    pool = pool_from_log(log)
    names = {trial.name for trial in log.trials if is_replayable(trial)}
    usable = [trial for trial in study.get_trials(deepcopy=False) if str(trial.number) in names]
    distributions: dict[str, BaseDistribution] = {}
    for trial in usable:
        distributions.update(trial.distributions)
    # A range that was changed along the way no longer holds every trial.
    unchanged = _unchanged(distributions, usable)
    return dataclasses.replace(pool, distributions={**pool.distributions, **unchanged})


def _unchanged(
    distributions: dict[str, BaseDistribution], trials: list[FrozenTrial]
) -> dict[str, BaseDistribution]:
    return {
        name: distribution
        for name, distribution in distributions.items()
        if all(trial.distributions.get(name, distribution) == distribution for trial in trials)
    }
