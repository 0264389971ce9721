"""Whole searches on recorded runs, in which the sampler chooses what to train."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import BaseTrial, TrialState
from scipy.special import ndtri
from scipy.stats import rankdata

from nas_surrogate._internal.columns import Floats
from nas_surrogate.limits.constraints import SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, gate
from nas_surrogate.replay.pool import Pool, Run, features_of

N_TRIALS = 50
# The attribute that holds what a trial returns if it is not stopped. No decision reads it.
WOULD_END_AT = "would_end_at"
# The shares of the budget at which searches are compared. From a quarter on, they count.
SHARES = np.geomspace(1 / 16, 1, 25)
_QUARTER = 12


def normal_scores(values: Floats) -> Floats:
    """The standard normal quantile of each value's rank."""
    return np.asarray(ndtri((rankdata(values) - 0.5) / values.size).reshape(values.shape))


class Task:
    """Answers any parameters with the nearest run of a pool that the search has not trained yet.

    Attributes:
        budget: What a search may spend, in full runs.
        max_trials: Past this many, the nearest unused run would be too far away.
    """

    budget = 12
    input_shape: tuple[int, ...] | None = None

    def __init__(self, pool: Pool) -> None:
        self.pool, self.max_trials = pool, min(200, len(pool.runs) // 2)
        self.has_models = all(run.features for run in pool.runs)
        self._worst = float(pool.scores[np.isfinite(pool.scores)].min())
        self._finals = np.sort(np.maximum(pool.scores, self._worst))
        self._final_scores = normal_scores(self._finals)
        self.points = np.array([self.encode(run.params) for run in pool.runs])
        self.begin(0)

    def begin(self, seed: int) -> None:
        """Start a new search. The seed breaks ties between runs."""
        self.seed = seed
        self._used = 1e-6 * np.random.default_rng(seed).random(len(self.points))

    def suggest(self, trial: BaseTrial) -> None:
        """Ask for every parameter."""
        for name, one in self.pool.distributions.items():
            if isinstance(one, CategoricalDistribution):
                trial.suggest_categorical(name, one.choices)
            elif isinstance(one, IntDistribution):
                trial.suggest_int(name, one.low, one.high, log=one.log, step=one.step)
            elif isinstance(one, FloatDistribution):
                trial.suggest_float(name, one.low, one.high, log=one.log, step=one.step)

    def model(self, params: Mapping[str, Any]) -> Any:
        """The features of the run that would answer."""
        return features_of(self.pool.runs[self._nearest(params)])

    def n_params(self, params: Mapping[str, Any]) -> int:
        """The size of that model."""
        return int(self.model(params).params)

    def train(self, params: Mapping[str, Any]) -> Run:
        """The run that answers, which is then used up."""
        index = self._nearest(params)
        self._used[index] = math.inf
        return self.pool.runs[index]

    def result(self, run: Run) -> float:
        """What its trial returns. A run that diverged counts as the worst."""
        value = run.values[-1] if run.result is None else run.result
        return value if math.isfinite(value) else self.pool.sign * self._worst

    def score(self, value: float) -> float:
        """A result's normal score among the pool's, continued in a line past the best."""
        value, top = self.pool.sign * value, self._finals[-1]
        score = float(np.interp(value, self._finals, self._final_scores))
        if value > top:
            score += (value - top) * (score - 1) / float(top - np.quantile(self._finals, 0.84))
        return score

    def encode(self, params: Mapping[str, Any]) -> Floats:
        """A point in which a whole range, and a change of category, are each a distance of 1."""
        point: list[float] = []
        for name, one in self.pool.distributions.items():
            if isinstance(one, CategoricalDistribution):
                point += [0.707 * (params.get(name) == choice) for choice in one.choices]
            elif name in params and isinstance(one, FloatDistribution | IntDistribution):
                scale = math.log if one.log else float
                span = scale(one.high) - scale(one.low)
                point.append((scale(params[name]) - scale(one.low)) / (span or 1))
            else:
                point.append(0.5)
        return np.array(point)

    def _nearest(self, params: Mapping[str, Any]) -> int:
        distances = np.square(self.points - self.encode(params)).sum(axis=1)
        return int(np.argmin(distances + self._used))


class Outcome(NamedTuple):
    """What one search came to.

    Attributes:
        progress: The best score by each of ``SHARES`` of the budget.
        best: The best score of the first 50 trials.
        value: That trial's result, or NaN if none finished.
        cost: What those trials spent, in full runs.
    """

    progress: list[float]
    best: float
    value: float
    cost: float


def run_search(
    task: Task,
    study: optuna.Study,
    *,
    use_gate: bool = True,
    max_params: int | None = None,
    n_workers: int = 1,
    n_trials: int = N_TRIALS,
    budget: float | None = None,
) -> Outcome:
    """Search until both the trials and the budget are used up. Workers take turns by epoch."""
    length, budget = task.pool.n_steps, task.budget if budget is None else budget
    is_gated = use_gate and task.has_models and isinstance(study.pruner, SurrogatePruner)

    def objective(trial: optuna.Trial) -> Generator[None, None, float]:
        task.suggest(trial)
        if is_gated:
            limits = [SizeConstraint(max_params=max_params)] if max_params else []
            gate(trial, task.model(trial.params), task.input_shape, constraints=limits)
        elif max_params:
            excess = task.n_params(trial.params) / max_params - 1
            trial.set_constraint("size", excess)
            if excess > 0:
                raise optuna.TrialPruned
        run = task.train(trial.params)
        trial.set_user_attr(WOULD_END_AT, task.result(run))
        for step, value in enumerate(run.values):
            yield
            trial.report(value, step)
            if step + 1 < len(run.values) and trial.should_prune():
                raise optuna.TrialPruned
        return task.result(run)

    finished: list[tuple[float, int, float]] = []
    running: deque[tuple[optuna.Trial, Generator[None, None, float]]] = deque()
    n_asked, cost = 0, 0.0
    while True:
        has_more = n_asked < task.max_trials and (n_asked < n_trials or cost < budget)
        if has_more and len(running) < n_workers:
            trial, n_asked = study.ask(), n_asked + 1
            running.append((trial, objective(trial)))
            continue
        if not running:
            break
        trial, epochs = running.popleft()
        try:
            next(epochs)
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except StopIteration as end:
            study.tell(trial, end.value)
            finished.append((round(cost, 3), trial.number, end.value))
        else:
            cost += 1 / length
            running.append((trial, epochs))

    def score(value: float) -> float:
        # Having finished nothing is as good as an allowed model picked at random.
        return (-1.5 if max_params else 0.0) if math.isnan(value) else round(task.score(value), 3)

    def best_value(spent: float = math.inf, n_first: float = math.inf) -> float:
        values = (value for at, number, value in finished if at <= spent and number < n_first)
        return max(values, key=lambda value: task.pool.sign * value, default=math.nan)

    first = study.get_trials(deepcopy=False)[:N_TRIALS]
    return Outcome(
        progress=[score(best_value(spent)) for spent in task.budget * SHARES],
        best=score(best_value(n_first=N_TRIALS)),
        value=best_value(n_first=N_TRIALS),
        cost=round(sum(len(trial.intermediate_values) for trial in first) / length, 3),
    )


def speed_up(ours: Floats, peers: Sequence[Floats]) -> float:
    """The best peer's cost over ours, for the scores that it reaches from a quarter of the budget.

    Each argument is a mean ``progress``. The best peer is picked for each cost after the fact.
    """

    def log_cost(progress: Floats, scores: Floats) -> Floats:
        rising = np.maximum.accumulate(progress) + 1e-9 * np.arange(len(SHARES))
        return np.asarray(np.interp(scores, rising, np.log(SHARES)))

    best_peer = np.max(peers, axis=0)
    scores = best_peer[_QUARTER:]
    # A score that we never reach is charged as if we went on from the budget's end at its pace.
    theirs = log_cost(best_peer, np.minimum(scores, ours.max()))
    return math.exp((theirs - log_cost(ours, scores)).mean())
