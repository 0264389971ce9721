"""What the model of a search says afterwards: who might have won, and which parameters mattered."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.stats import kruskal

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.front import Front, figures_of
from nas_surrogate.decisions.gp import GaussianProcess, Observations
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.space import Dimension
from nas_surrogate.logs.record import Forecast
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.reporting.ranges import BEST_SHARE, RangeChange, SearchedRange

_T = TypeVar("_T")

MIN_TRIALS_FOR_EFFECTS = 10

# The cost of a fit is cubic in its trials, so many are judged in heats.
_N_IN_HEAT, _N_THROUGH_HEAT = 96, 8
_N_OF_FRONT = 48
_N_FOR_EFFECTS = 200
_N_FOLDS = 10
_N_SHUFFLES = 4
_MIN_BEST, _MAX_BEST = 3, 50
_MIN_IMPORTANCE = 0.02
# Of more parameters than this, only those are modelled whose effect shows on its own.
_MAX_PARAMS, _FALSE_ALARMS = 40, 0.05


class Prospect(NamedTuple):
    """How a trial that did not finish might have ended.

    Attributes:
        chance: That no finished trial would have beaten it, or NaN if none has finished.
    """

    trial: LoggedTrial
    chance: float
    forecast: Forecast | None


@dataclass(frozen=True, kw_only=True)
class Effect:
    """One parameter's part in one objective.

    Attributes:
        importance: The held-out R² that is lost when it is shuffled, or 0 if that may be chance.
        searched: The ends of its range, or its choices.
        among_best: The least and greatest value of the best trials, or their choices, commonest
            first. It is empty if none of them has the parameter.
        places: For a number, where those two and the best trial's value lie in the range, 0 to 1.
    """

    name: str
    importance: float
    is_choice: bool
    searched: Sequence[Any]
    among_best: Sequence[Any]
    places: Sequence[float]
    changes: Sequence[RangeChange]


def evenly(items: Sequence[_T], n_most: int) -> list[_T]:
    """Up to so many, spread from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), n_most))
    return [items[place] for place in places.round().astype(int)]


def prospects(
    trials: Sequence[LoggedTrial],
    signs: Sequence[int],
    unfinished: Sequence[LoggedTrial],
    front: Sequence[LoggedTrial],
) -> list[Prospect]:
    """The leading ones of the ``unfinished`` trials, the likeliest to have won first."""
    if not unfinished:
        return []
    model, front = SearchModel(Options(), signs, trials=trials), evenly(front, _N_OF_FRONT)
    while (n_heats := math.ceil(len(unfinished) / _N_IN_HEAT)) > 1:
        heats = (_judge(model, unfinished[start::n_heats], front) for start in range(n_heats))
        unfinished = [one.trial for heat in heats for one in heat[:_N_THROUGH_HEAT]]
    return _judge(model, unfinished, front)


def _judge(
    model: SearchModel, trials: Sequence[LoggedTrial], front: Sequence[LoggedTrial]
) -> list[Prospect]:
    fit = model.posterior([*front, *trials], model.quality)
    mean, deviation = fit.process.predict_own(fit.rows_of(trials))
    chances = np.full(len(trials), math.nan)
    if front:
        known = model.points_of(trials), figures_of(trials)
        chances = Front(model, fit).chances(*known, mean, deviation)
    found = [
        Prospect(trial, float(chance), fit.forecast(m, d, model.signs[model.quality]))
        for trial, chance, m, d in zip(trials, chances, mean, deviation, strict=True)
    ]
    return [found[row] for row in np.lexsort((-mean, -np.nan_to_num(chances)))]


class Effects:
    """Which parameters mattered, by the trials alone: the model has no prior and no sizes."""

    def __init__(self, trials: Sequence[LoggedTrial], signs: Sequence[int]) -> None:
        self._trials = trials
        bare = (dataclasses.replace(one, features={}) for one in trials if one.state != "running")
        self._model = SearchModel(Options(surrogate="none"), signs, trials=bare)
        self._rows = self._model.space.encode(trial.params for trial in self._model.ended)
        self._misfits = self._model.space.encode(t.params for t in trials if not t.is_feasible)

    def on(self, objective: int) -> list[Effect]:
        """Each parameter that was varied, the most important first. None with too few trials."""
        model, rows = self._model, self._rows
        finished = [trial for trial in model.ended if trial.results]
        sample = [*evenly(finished, _N_FOR_EFFECTS), *evenly(model.ended, _N_FOR_EFFECTS)]
        fit = model.posterior(sample, objective)
        is_scored = ~np.isnan(fit.scores[:, -1])
        if is_scored.sum() < MIN_TRIALS_FOR_EFFECTS:
            return []
        scored = model.space.encode(trial.params for trial in fit.trials)[is_scored]
        scores = fit.scores[is_scored, -1]
        if rows.shape[1] > _MAX_PARAMS:
            names = _screened(model.space.dimensions, scored, scores)
            narrowed = [
                dataclasses.replace(t, params={n: t.params[n] for n in names if n in t.params})
                for t in self._trials
            ]
            return Effects(narrowed, model.signs).on(objective) if names else []
        importances = self._importances(fit.process, scored, scores, objective)
        best = self._best(objective)

        def merit(column: int, value: float) -> float:
            moved = rows[best]
            moved[:, column] = value
            return float(fit.process.predict(model.points(moved, {}, objective))[0].mean())

        effects = []
        for column, (name, dimension) in enumerate(model.space.dimensions.items()):
            values = rows[:, column]
            if len(np.unique(values)) < 2:
                continue
            at_best, others = (v[~np.isnan(v)] for v in (values[best], np.delete(values, best)))
            changes: list[RangeChange] = []
            if importances[column] and dimension.categories is None and len(at_best) >= _MIN_BEST:
                searched = SearchedRange(
                    name=name,
                    low=float(dimension.low),
                    high=float(dimension.high),
                    is_log=dimension.is_log,
                    best=at_best,
                    others=others,
                    merit=functools.partial(merit, column),
                    judge="the model",
                    n_leading=_MIN_BEST,
                )
                misfits = self._misfits[:, column]
                is_barred = {
                    # No count goes below 1.
                    "below": (misfits < np.nanmin(values)).any()
                    or (np.all(at_best % 1 == 0) and dimension.low == 1),
                    "above": (misfits > np.nanmax(values)).any(),
                }
                inner = np.unique(dimension.at(np.linspace(0.1, 0.9, 9)))
                changes = searched.changes(inner, [side for side in is_barred if is_barred[side]])
            effects.append(_effect(name, dimension, importances[column], at_best, changes))
        return sorted(effects, key=lambda effect: -effect.importance)

    def _best(self, objective: int) -> list[int]:
        """The rows of the best trials in order. Under a pruner, the first to finish may be poor."""
        model = self._model
        results = {i: model.result_of(t, objective) for i, t in enumerate(model.ended) if t.results}
        n_best = min(round(BEST_SHARE * len(model.ended)), len(results) // 2, _MAX_BEST)
        return sorted(results, key=lambda row: -results[row])[: max(n_best, _MIN_BEST)]

    def _importances(
        self, whole: GaussianProcess, rows: Floats, scores: Floats, objective: int
    ) -> list[float]:
        model, rng = self._model, np.random.default_rng(0)
        points, folds = model.points(rows, {}, objective), np.arange(len(rows)) % _N_FOLDS
        processes = []
        for fold in range(_N_FOLDS):
            seen = np.flatnonzero(folds != fold)
            finals = Observations(seen, np.zeros_like(seen), scores[seen])
            processes.append(GaussianProcess(whole.kernel, points, np.zeros(1), finals))

        def errors(rows: Floats) -> Floats:
            asked, predicted = model.points(rows, {}, objective), np.empty(len(rows))
            for fold, process in enumerate(processes):
                predicted[folds == fold] = process.predict(asked.take(folds == fold))[0]
            return np.square(predicted - scores) / max(float(scores.var()), 1e-12)

        before = errors(rows)
        importances = []
        for column in range(rows.shape[1]):
            has_it, losses = ~np.isnan(rows[:, column]), -before
            for _ in range(_N_SHUFFLES):
                shuffled = rows.copy()
                shuffled[has_it, column] = rng.permutation(rows[has_it, column])
                losses += errors(shuffled) / _N_SHUFFLES
            by_chance = max(2 * losses.std() / math.sqrt(len(rows)), _MIN_IMPORTANCE)
            is_shown = before.mean() < 1 and losses.mean() > by_chance
            importances.append(float(losses.mean()) if is_shown else 0.0)
        return importances


def _screened(dimensions: Mapping[str, Dimension], rows: Floats, scores: Floats) -> list[str]:
    """The parameters whose choices or quarters differ in score, beyond chance among so many."""
    p_values = {}
    for (name, dimension), values in zip(dimensions.items(), rows.T, strict=True):
        own, values = scores[~np.isnan(values)], values[~np.isnan(values)]
        if dimension.categories is None and len(np.unique(values)) > 4:
            values = np.quantile(values, [0.25, 0.5, 0.75]).searchsorted(values).astype(float)
        if len(kinds := np.unique(values)) > 1 and np.ptp(own):
            p_values[name] = kruskal(*(own[values == kind] for kind in kinds)).pvalue
    leading = sorted(p_values, key=p_values.__getitem__)[:_MAX_PARAMS]
    return [name for name in leading if p_values[name] * len(p_values) < _FALSE_ALARMS]


def _effect(
    name: str,
    dimension: Dimension,
    importance: float,
    at_best: Floats,
    changes: Sequence[RangeChange],
) -> Effect:
    searched: list[Any]
    if dimension.categories is not None:
        kinds, counts = np.unique(at_best, return_counts=True)
        searched, marks, shown = dimension.categories, at_best[:0], kinds[np.argsort(-counts)]
    else:
        searched = [float(dimension.low), float(dimension.high)]
        marks = np.array([at_best.min(), at_best.max(), at_best[0]]) if len(at_best) else at_best
        shown = marks[:2]
    return Effect(
        name=name,
        importance=importance,
        is_choice=dimension.categories is not None,
        searched=searched,
        among_best=[dimension.decode(number) for number in shown],
        places=dimension.position(marks).tolist(),
        changes=changes,
    )
