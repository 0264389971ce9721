"""Tasks, which answer any parameters with a learning curve and its cost."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import BaseTrial
from scipy.special import ndtri
from scipy.stats import rankdata

from nas_surrogate._internal.columns import Floats
from nas_surrogate.features.record import from_columns
from nas_surrogate.names import name_for
from nas_surrogate.replay.pool import Pool

Params: TypeAlias = Mapping[str, Any]


class Answer(NamedTuple):
    """How a trial goes if nothing stops it.

    Attributes:
        values: Its reports.
        result: What it returns, which is finite.
        cost: What it spends, in the task's mean full runs.
        run: The number of the recorded run that answers, if one does.
    """

    values: Sequence[float]
    result: float
    cost: float
    run: int | None = None


def normal_scores(values: Floats) -> Floats:
    """The standard normal quantile of each value's rank."""
    return np.asarray(ndtri((rankdata(values) - 0.5) / values.size).reshape(values.shape))


def resampled(values: Sequence[float], length: int) -> list[float]:
    """A curve's first and last values, and those at even distances between."""
    return [values[i] for i in np.linspace(0, len(values) - 1, length).round().astype(int)]


class Task:
    """Answers with the nearest run of a pool that the search has not trained yet.

    A trial that was stopped, and is proposed again, gets its own run again.

    Attributes:
        max_trials: Past this many, the nearest unused run would be too far away.
        budget: What a search may spend, in mean full runs.
        results: Each run's result. One that diverged counts as the worst.
        costs: Each run's cost, in mean full runs.
    """

    input_shape: tuple[int, ...] | None = None

    def __init__(self, pool: Pool) -> None:
        self.pool, self.max_trials = pool, min(200, len(pool.runs) // 2)
        self.budget = min(12, self.max_trials / 2)
        self.has_models = all(run.features for run in pool.runs)
        is_finite = np.isfinite(pool.results)
        worst = pool.sign * (pool.sign * pool.results[is_finite]).min()
        self.results = np.where(is_finite, pool.results, worst)
        self.costs = pool.costs / pool.costs.mean()
        self._ranked = np.sort(pool.sign * self.results)
        self._ranked_scores = normal_scores(self._ranked)
        self.begin(0)

    def begin(self, seed: int) -> None:
        """Start a new search. The seed breaks ties between runs."""
        self.seed = seed
        self._used = 1e-6 * np.random.default_rng(seed).random(len(self.pool.runs))
        self._stopped: dict[bytes, int] = {}

    def suggest(self, trial: BaseTrial) -> None:
        """Ask for every parameter."""
        for name, one in self.pool.distributions.items():
            if isinstance(one, CategoricalDistribution):
                trial.suggest_categorical(name, one.choices)
            elif isinstance(one, IntDistribution):
                trial.suggest_int(name, one.low, one.high, log=one.log, step=one.step)
            elif isinstance(one, FloatDistribution):
                trial.suggest_float(name, one.low, one.high, log=one.log, step=one.step)

    def model(self, params: Params) -> Any:
        """The features of the run that would answer."""
        return from_columns(self.pool.runs[self._nearest(params)].features)

    def n_params(self, params: Params) -> int:
        """The size of that model."""
        return int(self.model(params).params)

    def prices(self, params: Params) -> list[float]:
        """That run's other objectives, with lower as better."""
        return list(self.pool.prices[self._nearest(params)].tolist())

    def answer(self, params: Params) -> Answer:
        """What training would bring now. Asking changes nothing."""
        run = self._nearest(params)
        return Answer(self.pool.curves[run], float(self.results[run]), float(self.costs[run]), run)

    def start(self, params: Params, answer: Answer) -> None:
        """Use up the run that answers."""
        if answer.run is not None:
            self._used[answer.run] = math.inf
            self._stopped.pop(self.encode(params).tobytes(), None)

    def stop(self, params: Params, answer: Answer) -> None:
        """Keep that run for a second look, unless no parameter could ask for one."""
        if answer.run is not None and params:
            self._stopped[self.encode(params).tobytes()] = answer.run

    def score(self, result: float) -> float:
        """A result's normal score among the pool's, continued in a line past the best."""
        value, top = self.pool.sign * result, self._ranked[-1]
        score = float(np.interp(value, self._ranked, self._ranked_scores))
        if value > top:
            score += (value - top) * (score - 1) / float(top - np.quantile(self._ranked, 0.84))
        return score

    def encode(self, params: Params) -> Floats:
        """A point in which a whole range, and a change of category, are each a distance of 1."""
        space = self.pool.distributions.items()
        return np.array([x for name, one in space for x in _coordinates(params.get(name), one)])

    @cached_property
    def points(self) -> Floats:
        """The point of each run."""
        return np.array([self.encode(run.params) for run in self.pool.runs])

    @cached_property
    def _weights(self) -> Floats:
        return np.ones(self.points.shape[1])

    def _nearest(self, params: Params) -> int:
        point = self.encode(params)
        if (run := self._stopped.get(point.tobytes())) is not None:
            return run
        distances = np.square(self.points - point) @ self._weights
        return int(np.argmin(distances + self._used))


class RaggedTask(Task):
    """The number of epochs is searched too, so the nearest run is stretched to the trial's."""

    def __init__(self, pool: Pool, epochs: str) -> None:
        super().__init__(pool)
        self._epochs = epochs

    def answer(self, params: Params) -> Answer:
        """What training would bring now. Asking changes nothing."""
        run = self._nearest(params)
        curve = self.pool.curves[run]
        ratio = params[self._epochs] / self.pool.runs[run].params[self._epochs]
        length = min(max(round(ratio * len(curve)), 2), self.pool.n_steps)
        result, cost = float(self.results[run]), ratio * float(self.costs[run])
        return Answer(resampled(curve, length), result, cost, run)

    @cached_property
    def _weights(self) -> Floats:
        """Such runs lie far apart, so a neighbour must be near in what decides the result."""
        from sklearn.ensemble import ExtraTreesRegressor

        forest = ExtraTreesRegressor(100, min_samples_leaf=3, random_state=0)
        forest.fit(self.points, normal_scores(self.pool.sign * self.results))
        space = self.pool.distributions.items()
        is_epochs = [name == self._epochs for name, one in space for _ in _coordinates(None, one)]
        # It must be near in length too, or a short run would end as well as a long one, for less.
        return np.asarray(forest.feature_importances_ + 0.01 + 0.15 * np.array(is_epochs))


def task_of(pool: Pool) -> Task:
    """The kind of task that suits a pool."""
    epochs = name_for("epochs", list(pool.distributions)) if pool.is_ragged else None
    lengths = [run.params.get(epochs or "") for run in pool.runs]
    if epochs and all(isinstance(length, int | float) and length > 0 for length in lengths):
        return RaggedTask(pool, epochs)
    return Task(pool)


def _coordinates(value: Any, one: BaseDistribution) -> list[float]:
    if isinstance(one, CategoricalDistribution):
        return [0.707 * (value == choice) for choice in one.choices]
    if value is None or not isinstance(one, FloatDistribution | IntDistribution):
        return [0.5]
    scale = math.log if one.log else float
    return [(scale(value) - scale(one.low)) / (scale(one.high) - scale(one.low) or 1)]
