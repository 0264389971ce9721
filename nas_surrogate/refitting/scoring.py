"""Scores of held-out predictions, with bootstrap intervals."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.refitting.problem import Problem, from_scale

R2 = "R²"
SPEARMAN = "Spearman"
SPEARMAN_OF_GOOD = "Spearman among the good"

N_RESAMPLES = 1000
# Beyond this, units are resampled in random bundles, which gives the same spread.
_MAX_BUNDLES = 2000
_MIN_ROWS_TO_RANK = 10


class Score(NamedTuple):
    """A figure and its 95% bootstrap interval, which is NaN if there is none."""

    value: float
    low: float = float("nan")
    high: float = float("nan")


class GoodRanks:
    """Ranks among the good rows: the better half of each epoch of each group, by what was observed.

    Rows are ranked only within their part, such as a fold, since one formula predicted those.

    Attributes:
        observed: The target's ranks.
        are_enough: Whether the target is one to rank by, and enough good trials differ in it.
    """

    def __init__(self, problem: Problem, part: Rows) -> None:
        cell = pd.Series(problem.sign * problem.y).groupby([problem.group, _epochs(problem)])
        self._is_good = (cell.rank() >= (cell.transform("size") + 1) / 2).to_numpy()
        self._cells = (cell.ngroup().to_numpy() * (part.max() + 1) + part)[self._is_good]
        self.observed = self.of(problem.y)
        n_trials = len(np.unique(problem.rows.run[self.observed != 0]))
        is_ranked = not (problem.is_time or problem.rows.is_direction_guessed)
        self.are_enough = n_trials >= _MIN_ROWS_TO_RANK and is_ranked

    def of(self, values: Floats) -> Floats:
        """Ranks from -0.5 to 0.5, and 0 for rows that are not good."""
        cell = pd.Series(np.nan_to_num(values[self._is_good])).groupby(self._cells)
        ranks = np.zeros(len(values))
        ranks[self._is_good] = (cell.rank() - 0.5) / cell.transform("size") - 0.5
        return ranks


class Scorer:
    """Scores predictions for one set of rows. Whole trials or architectures are resampled.

    Args:
        part: For each row, the number of the split that it was held out from.
    """

    def __init__(self, problem: Problem, seed: int, part: Rows | None = None) -> None:
        self._problem = problem
        self._good = GoodRanks(problem, np.zeros(len(problem), np.intp) if part is None else part)
        self._weights = problem.weights
        rng = np.random.default_rng(seed)
        units, codes = np.unique(problem.unit, return_inverse=True)
        n = min(len(units), _MAX_BUNDLES)
        self._bundle = (rng.permutation(len(units)) % n)[codes]
        # The first row is the data as it is.
        draws = rng.multinomial(n, np.full(n, 1 / n), N_RESAMPLES)
        self._counts = np.vstack([np.ones(n), draws])
        self._masses: Floats = self._counts @ np.bincount(self._bundle, self._weights)

    def scores(self, predicted: Floats) -> dict[str, Score]:
        """R² on the fitted scale, and the other measures that suit the target."""
        problem = self._problem
        scores = {R2: _score(self._r2(problem.y, predicted))}
        if self._good.are_enough:
            scores[SPEARMAN_OF_GOOD] = _score(self._correlation_among_good(predicted))
        if not problem.rows.is_latency:
            scores["RMSE"] = _score(np.sqrt(self._means(np.square(predicted - problem.y))))
            return {**scores, SPEARMAN: Score(self._rank_correlation(predicted))}
        ms, guess = problem.rows.target, from_scale(predicted, problem.link)
        errors = np.abs(guess / ms - 1)
        return scores | {
            "R² in ms": _score(self._r2(ms, guess)),
            "RMSE in ms": _score(np.sqrt(self._means(np.square(guess - ms)))),
            "MAPE, %": _score(100 * self._means(errors)),
            "Within 10%, %": _score(100 * self._means((errors <= 0.1).astype(float))),
        }

    def gain(self, predicted: Floats, other: Floats) -> Score:
        """The R² of ``predicted`` less that of ``other``, paired within each resample."""
        return _score(self._r2(self._problem.y, predicted) - self._r2(self._problem.y, other))

    def _means(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            means: Floats = self._counts @ np.bincount(self._bundle, self._weights * values)
        return means / self._masses

    def _r2(self, actual: Floats, predicted: Floats) -> Floats:
        centred = actual - self._weights @ actual
        variance = self._means(np.square(centred)) - np.square(self._means(centred))
        # A resample whose values are all alike has no R². Rounding would give it a huge one.
        variance[variance <= 1e-12 * variance[0]] = np.nan
        with np.errstate(all="ignore"):
            return 1 - self._means(np.square(predicted - actual)) / variance

    def _correlation_among_good(self, predicted: Floats) -> Floats:
        a, b = self._good.observed, self._good.of(predicted)
        return self._means(a * b) / np.sqrt(self._means(a * a) * self._means(b * b) + 1e-18)

    def _rank_correlation(self, predicted: Floats) -> float:
        """Within each epoch of each group, as a pruner ranks. Groups count equally."""
        table = pd.DataFrame({"a": self._problem.y, "b": predicted})
        cells = [self._problem.group, _epochs(self._problem)]
        ranks = table.groupby(cells).rank(pct=True)
        a, b = (ranks[name] - ranks[name].groupby(cells).transform("mean") for name in "ab")
        sums = pd.DataFrame({"n": 1, "ab": a * b, "aa": a * a, "bb": b * b}).groupby(cells).sum()
        sums = sums[sums["n"] >= _MIN_ROWS_TO_RANK]
        sums["r"] = sums["n"] * sums["ab"] / np.sqrt(sums["aa"] * sums["bb"] + 1e-18)
        groups = sums.groupby(level=0).sum()
        return float((groups["r"] / groups["n"]).mean())


def r_squared(problem: Problem, predicted: Floats) -> float:
    """R² on the fitted scale, without an interval."""
    error = float(problem.weights @ np.square(predicted - problem.y))
    variance = float(problem.weights @ np.square(problem.y - problem.mean))
    return 1 - error / variance if variance else math.nan


def _epochs(problem: Problem) -> Floats:
    epoch = problem.rows.epoch
    return np.zeros(len(problem)) if epoch is None else np.nan_to_num(epoch)


def _score(values: Floats) -> Score:
    resampled = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or not len(resampled):
        return Score(math.nan)
    return Score(float(values[0]), *np.quantile(resampled, (0.025, 0.975)).tolist())
