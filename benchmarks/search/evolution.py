"""Regularised evolution (Real et al. 2019), the usual peer on tables of architectures."""

from __future__ import annotations

from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

_POPULATION, _TOURNAMENT = 12, 5
_N_TRIES = 20


class EvolutionSampler(RandomSampler):
    """Redraws one parameter of the best among a few recent trials, until that gives a new point."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._draws = np.random.default_rng(seed)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        population = _population(study)
        return population[-1].distributions if len(population) == _POPULATION else {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        population, names = _population(study), list(search_space)
        best = max if study.direction == StudyDirection.MAXIMIZE else min
        seen = [one.params for one in study.get_trials(deepcopy=False)]
        params: dict[str, Any] = {}
        for _ in range(_N_TRIES if names else 0):
            rivals = self._draws.choice(_POPULATION, _TOURNAMENT, replace=False)
            params = dict(best((population[i] for i in rivals), key=lambda one: one.value).params)
            name = names[self._draws.integers(len(names))]
            params[name] = self.sample_independent(study, trial, name, search_space[name])
            if params not in seen:
                break
        return params


def _population(study: Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])[-_POPULATION:]
