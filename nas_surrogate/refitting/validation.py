"""Chooses the formula's size on held-out splits, and compares it with the baselines there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nas_surrogate._internal.columns import Flags, Floats, Rows
from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.baselines import (
    MEAN,
    MEAN_BY_EPOCH,
    TRIAL_ORDER,
    predict_by_order,
    rescaled,
    trial_order,
)
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scoring import (
    SPEARMAN,
    SPEARMAN_OF_GOOD,
    GoodRanks,
    Score,
    Scorer,
    r_squared,
)
from nas_surrogate.refitting.searches import SearchResults, SearchSettings
from nas_surrogate.refitting.splits import CVSplit, CVSplits
from nas_surrogate.symbolic.algebra import Sum, as_sum
from nas_surrogate.symbolic.front import ParetoPoint

FORMULA, FIXED = "formula", "Fixed formula, rescaled"

_MAX_SHARE_GIVEN_UP = 0.02
# Formulas stop being alike at this gap in size, or in log training error times the root of n.
_UNLIKE_NODES = 8
_UNLIKE_ERROR = 4.0
# In standard errors. The best of twenty sizes gains one by luck.
_CLEAR_GAIN_IN_RANK = 1.5


class Comparison(NamedTuple):
    """Predictors scored on the same held-out rows.

    Attributes:
        title: What was held out, such as ``"Leaving one dataset out"``.
        method: How, in a sentence or two.
        scores: By predictor, then by measure. ``FORMULA`` is the first predictor, and ``"R²"``
            the first measure. A figure that could not be had is NaN.
        parts: By held-out part, such as a dataset's name, each predictor's R².
        formulas: By held-out part, what the search without it found, on the fitted scale.
    """

    title: str
    method: str
    scores: Mapping[str, Mapping[str, Score]]
    parts: Mapping[str, Mapping[str, float]] = {}
    formulas: Mapping[str, Expression] = {}


class HeldOut(NamedTuple):
    """A scheme's test rows, each predictor's values for them, and the scores.

    Attributes:
        part: For each row, the place in the comparison's ``formulas`` of the one that predicted it.
    """

    rows: Problem
    predicted: Mapping[str, Floats]
    scorer: Scorer
    comparison: Comparison
    part: Rows


class Validation:
    """Needs two or more folds that were searched.

    Attributes:
        choice: The formula of the final front to keep, and how far to shrink it.
    """

    def __init__(self, problem: Problem, searches: SearchResults, settings: SearchSettings) -> None:
        self._problem, self._searches, self._seed = problem, searches, settings.seed
        self._limits = size_limits(searches.final.front, settings.max_nodes)
        folds = searches.finished(searches.schemes[0])
        self._rows = np.concatenate([fold.test for fold in folds])
        self._tested = problem.take(self._rows)
        self._by_size = np.hstack([self._predict_by_size(fold) for fold in folds])
        self._agreement = None
        if settings.choose_by_rank and (good := GoodRanks(self._tested, _parts(folds))).are_enough:
            self._agreement = np.array([good.observed * good.of(own) for own in self._by_size])
        self.choice = self._choose(np.ones(len(self._rows), bool))

    def held_out(self, scheme: CVSplits, chosen: Expression) -> HeldOut:
        """Score a scheme's finished splits. It must have some."""
        problem, splits = self._problem, self._searches.finished(scheme)
        order = trial_order(problem) if scheme is self._searches.schemes[0] else None
        formulas, each = {}, []
        for split in splits:
            train, test = problem.take(split.train), problem.take(split.test)
            formulas[split.name] = self._formula(split, scheme.is_by_group, train.mean)
            own = {FORMULA: test.predict(formulas[split.name])}
            if scheme.is_by_group:
                own[FIXED] = rescaled(train.predict(chosen), train, test.predict(chosen))
            own |= self._searches.baselines[split] | {MEAN: np.full(len(test), train.mean)}
            if order is not None:
                own[TRIAL_ORDER] = predict_by_order(problem, order, split.train, split.test)
            each.append(own)
        names = [name for name in each[0] if all(name in own for own in each)]
        predicted = {name: np.concatenate([own[name] for own in each]) for name in names}
        rows, part = problem.take(np.concatenate([split.test for split in splits])), _parts(splits)
        scorer = Scorer(rows, self._seed, part)
        scores = {name: scorer.scores(values) for name, values in predicted.items()}
        for name in scores.keys() & {MEAN, MEAN_BY_EPOCH}:
            # They rank nothing, but differ a little between folds.
            for measure in scores[name].keys() & {SPEARMAN, SPEARMAN_OF_GOOD}:
                scores[name][measure] = Score(math.nan)
        parts = {}
        for split, own in zip(splits, each, strict=True) if len(splits) > 1 else ():
            test = problem.take(split.test)
            parts[split.name] = {name: r_squared(test, own[name]) for name in names}
        method = scheme.method
        if len(splits) < len(scheme.splits):
            method += f" Only {len(splits)} of its {len(scheme.splits)} searches ended in time."
        comparison = Comparison(scheme.title, method, scores, parts, formulas)
        return HeldOut(rows, predicted, scorer, comparison, part)

    def _formula(self, split: CVSplit, is_by_group: bool, mean: float) -> Expression:
        """The split's own formula. The rows that it is scored on have no say in its size."""
        is_used: Flags = ~np.isin(self._rows, split.test)
        if is_by_group:
            is_used = self._tested.group != self._problem.group[split.test[0]]
        front = self._searches.found[split].front
        if not is_used.any():
            return front[0].expression
        *_, factors, index = self._choose(is_used)
        return shrunk(within(front, self._limits[index]).expression, factors[index], mean)

    def _choose(self, is_used: Flags) -> SizeChoice:
        front = self._searches.final.front
        choice = choose_size(front, self._by_size, self._tested, is_used)
        if self._agreement is None or choice.chosen == 0:
            return choice
        chosen = choose_by_rank(front, self._agreement * is_used, self._tested, choice.chosen)
        return choice._replace(chosen=chosen)

    def _predict_by_size(self, split: CVSplit) -> Floats:
        test, front = self._problem.take(split.test), self._searches.found[split].front
        return np.array([test.predict(within(front, limit).expression) for limit in self._limits])


def _parts(splits: Sequence[CVSplit]) -> Rows:
    return np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])


class SizeChoice(NamedTuple):
    """The chosen formula's place in the front, and these for each formula of it.

    Attributes:
        errors: The held-out error.
        margins: By how much it may exceed the least, and still be chosen.
        factors: The share of its effects that held-out rows bear out.
    """

    errors: Floats
    margins: Floats
    factors: Floats
    chosen: int


def size_limits(front: Sequence[ParetoPoint], max_nodes: int) -> list[int]:
    """For each formula of the final front, the sizes in other fronts that stand for it.

    Another search writes the same idea with a node or two more, so a limit lies halfway to the
    next size. The mean stands only for itself.
    """
    halfway = [(a.n_nodes + b.n_nodes - 1) // 2 for a, b in pairwise(front)]
    return [1, *halfway[1:], max_nodes][: len(front)]


def within(front: Sequence[ParetoPoint], limit: int) -> ParetoPoint:
    """The best formula of at most ``limit`` nodes."""
    return [point for point in front if point.n_nodes <= limit][-1]


def choose_size(
    front: Sequence[ParetoPoint], predicted: Floats, tested: Problem, is_used: Flags
) -> SizeChoice:
    """The smallest size within one standard error of the best.

    The error is that of the difference, over trials or architectures. That of each size alone
    would mostly measure how hard the rows are, which all sizes share. In a small log even this
    can be half of all that there is to gain, so it is capped.

    Args:
        front: The formulas to choose among, from the mean up.
        predicted: For each, what the folds' formulas of its size predict for ``tested``.
        tested: The held-out rows.
        is_used: Which of them to go by.
    """
    weights = tested.weights * is_used / (tested.weights @ is_used)
    effects = np.nan_to_num(predicted - predicted[0], nan=1e50, posinf=1e50, neginf=-1e50)
    aim, pooling = tested.y - predicted[0], _pooling(front, len(np.unique(tested.unit)))
    slopes = (effects * aim) @ weights / np.maximum(np.square(effects) @ weights, 1e-300)
    # A formula that fits its own rows closely has little to give up, whatever the folds found.
    fits = [1 - point.error / (front[0].error or 1.0) for point in front]
    factors = np.maximum(pooling @ slopes.clip(0, 1), fits).clip(0, 1)
    squares = pooling @ np.square(factors[:, None] * effects - aim)
    errors = squares @ weights
    excess = squares - squares[errors.argmin()] - (errors - errors.min())[:, None]
    standard = np.array([np.linalg.norm(np.bincount(tested.unit, row * weights)) for row in excess])
    margins = np.minimum(standard, _MAX_SHARE_GIVEN_UP * (errors[0] - errors.min()))
    return SizeChoice(errors, margins, factors, int(np.argmax(errors <= errors.min() + margins)))


def choose_by_rank(
    front: Sequence[ParetoPoint], agreement: Floats, tested: Problem, by_error: int
) -> int:
    """The size ``by_error``, or a larger one that clearly ranks good held-out trials better.

    Squared error is mostly a matter of the bad trials, and drops the small terms that tell the
    good ones apart.

    Args:
        agreement: For each size and row, the product of its observed and predicted ranks.
    """
    pooled = _pooling(front, len(np.unique(tested.unit))) @ agreement * tested.weights
    by_unit = np.array([np.bincount(tested.unit, row) for row in pooled - pooled[by_error]])
    gains = by_unit.sum(axis=1) - _CLEAR_GAIN_IN_RANK * np.linalg.norm(by_unit, axis=1)
    return by_error + int(gains[by_error:].argmax())


def shrunk(expression: Expression, factor: float, mean: float) -> Expression:
    """The formula drawn towards the mean, as a ridge fit is, unless that would take more nodes."""
    weights, offset = (as_sum(expression) or Sum({})).scaled(factor)
    nodes = Sum(weights, offset + (1 - factor) * mean).nodes()
    return Expression(nodes) if weights and len(nodes) <= len(expression.nodes) else expression


def _pooling(front: Sequence[ParetoPoint], n_units: int) -> Floats:
    """Averages over formulas that are alike, since among twenty sizes one is always lucky."""
    sizes = np.array([point.n_nodes for point in front])
    logs = np.log([max(point.error, 1e-300) for point in front]) * math.sqrt(n_units)
    gaps = np.maximum(
        np.abs(sizes[:, None] - sizes) / _UNLIKE_NODES, np.abs(logs[:, None] - logs) / _UNLIKE_ERROR
    )
    likeness = np.maximum(1 - gaps, 0) * ((sizes[:, None] == 1) == (sizes == 1))
    pooling: Floats = likeness / likeness.sum(axis=1, keepdims=True)
    return pooling
