"""Turns the searches on held-out splits into a choice of size, and into comparisons."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.baselines import MEAN, MEAN_BY_EPOCH, rescaled
from nas_surrogate.refitting.choice import SizeChoice, choose_size, shrunk, size_limits, within
from nas_surrogate.refitting.findings import FORMULA, Comparison, Score
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scoring import SPEARMAN, Scorer, r_squared
from nas_surrogate.refitting.searches import Searches
from nas_surrogate.refitting.splits import Scheme, Split

FIXED = "Fixed formula, rescaled"


class HeldOut(NamedTuple):
    """A scheme's test rows, each predictor's values for them, and the scores."""

    rows: Problem
    predicted: Mapping[str, Floats]
    scorer: Scorer
    comparison: Comparison


class Validation:
    """Needs two or more folds that were searched.

    Attributes:
        choice: The formula of the final front to keep, and how far to shrink it.
    """

    def __init__(self, problem: Problem, searches: Searches, max_nodes: int, seed: int) -> None:
        self._problem, self._searches, self._seed = problem, searches, seed
        self._limits = size_limits(searches.final.front, max_nodes)
        folds = finished(searches.schemes[0], searches)
        self._rows = np.concatenate([fold.test for fold in folds])
        self._tested = problem.take(self._rows)
        self._by_size = np.hstack([self._predict_by_size(fold) for fold in folds])
        self.choice = self._choose(np.ones(len(self._rows), bool))

    def held_out(self, scheme: Scheme, chosen: Expression) -> HeldOut | None:
        """Score a scheme's finished splits, if it has any."""
        if not (splits := finished(scheme, self._searches)):
            return None
        fresh = {split: self._formula(split, scheme.is_by_group) for split in splits}
        fixed = chosen if scheme.is_by_group else None
        each = [self._predictors(split, formula, fixed) for split, formula in fresh.items()]
        names = [name for name in each[0] if all(name in own for own in each)]
        predicted = {name: np.concatenate([own[name] for own in each]) for name in names}
        rows = self._problem.take(np.concatenate([split.test for split in splits]))
        scorer = Scorer(rows, self._seed)
        parts = {}
        for split, own in zip(splits, each, strict=True) if len(splits) > 1 else ():
            test = self._problem.take(split.test)
            parts[split.name] = {name: r_squared(test, own[name]) for name in names}
        method = scheme.method
        if len(splits) < len(scheme.splits):
            method += f" Only {len(splits)} of its {len(scheme.splits)} searches ended in time."
        scores = {name: scorer.scores(values) for name, values in predicted.items()}
        for name in scores.keys() & {MEAN, MEAN_BY_EPOCH}:
            if SPEARMAN in scores[name]:  # They rank nothing, but differ a little between folds.
                scores[name][SPEARMAN] = Score(math.nan)
        comparison = Comparison(
            title=scheme.title,
            method=method,
            scores=scores,
            parts=parts,
            formulas={split.name: str(formula) for split, formula in fresh.items()},
        )
        return HeldOut(rows, predicted, scorer, comparison)

    def _formula(self, split: Split, is_by_group: bool) -> Expression:
        """The split's own formula. The rows that it is scored on have no say in its size."""
        is_used: NDArray[np.bool_] = ~np.isin(self._rows, split.test)
        if is_by_group:
            is_used = self._tested.group != self._problem.group[split.test[0]]
        front = self._searches.found[split].front
        if not is_used.any():
            return front[0].expression
        *_, factors, index = self._choose(is_used)
        train = self._problem.take(split.train)
        mean = float(train.weights @ train.y)
        return shrunk(within(front, self._limits[index]).expression, factors[index], mean)

    def _choose(self, is_used: NDArray[np.bool_]) -> SizeChoice:
        return choose_size(self._searches.final.front, self._by_size, self._tested, is_used)

    def _predictors(
        self, split: Split, fresh: Expression, fixed: Expression | None
    ) -> dict[str, Floats]:
        train, test = self._problem.take(split.train), self._problem.take(split.test)
        predicted = {FORMULA: test.predict(fresh)}
        if fixed is not None:
            predicted[FIXED] = rescaled(train.predict(fixed), train, test.predict(fixed))
        mean = {MEAN: np.full(len(test), train.weights @ train.y)}
        return {**predicted, **self._searches.baselines[split], **mean}

    def _predict_by_size(self, split: Split) -> Floats:
        test, front = self._problem.take(split.test), self._searches.found[split].front
        return np.array([test.predict(within(front, limit).expression) for limit in self._limits])


def finished(scheme: Scheme, searches: Searches) -> list[Split]:
    """The splits that there was time to search."""
    return [split for split in scheme.splits if split in searches.found]
