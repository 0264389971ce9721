"""Scores of held-out predictions, with bootstrap intervals."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.problem import Problem, from_scale
from nas_surrogate.refitting.result import Score

R2 = "R²"
SPEARMAN = "Spearman"

N_RESAMPLES = 1000
# Beyond this, units are resampled in random bundles, which gives the same spread.
_MAX_BUNDLES = 2000
_MIN_ROWS_TO_RANK = 10


class Scorer:
    """Scores predictions for one set of rows. Whole trials or architectures are resampled."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem = problem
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
        if not problem.rows.is_latency:
            scores["RMSE"] = _score(np.sqrt(self._means(np.square(predicted - problem.y))))
            return {**scores, SPEARMAN: Score(self._rank_correlation(predicted))}
        ms, guess = problem.rows.target, from_scale(predicted, problem.link)
        return {
            **scores,
            "R² in ms": _score(self._r2(ms, guess)),
            "RMSE in ms": _score(np.sqrt(self._means(np.square(guess - ms)))),
            "MAPE, %": _score(100 * self._means(np.abs(guess / ms - 1))),
            "Within 10%, %": _score(
                100 * self._means((np.abs(guess / ms - 1) <= 0.1).astype(float))
            ),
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
        with np.errstate(all="ignore"):
            return 1 - self._means(np.square(predicted - actual)) / variance

    def _rank_correlation(self, predicted: Floats) -> float:
        """Within each epoch of each group, as a pruner ranks. Groups count equally."""
        problem = self._problem
        epoch = 0.0 if problem.rows.epoch is None else np.nan_to_num(problem.rows.epoch)
        table = pd.DataFrame(
            {"group": problem.group, "epoch": epoch, "a": problem.y, "b": predicted}
        )
        ranks = table.groupby(["group", "epoch"]).rank(pct=True)
        cells = [table["group"], table["epoch"]]
        a, b = (ranks[name] - ranks[name].groupby(cells).transform("mean") for name in "ab")
        sums = pd.DataFrame({"n": 1, "ab": a * b, "aa": a * a, "bb": b * b}).groupby(cells).sum()
        sums = sums[sums["n"] >= _MIN_ROWS_TO_RANK]
        weighted = (sums["n"] * sums["ab"] / np.sqrt(sums["aa"] * sums["bb"] + 1e-18)).groupby(
            "group"
        )
        return float((weighted.sum() / sums["n"].groupby("group").sum()).mean())


def r_squared(problem: Problem, predicted: Floats) -> float:
    """R² on the fitted scale, without an interval."""
    weights = problem.weights
    variance = float(weights @ np.square(problem.y - weights @ problem.y))
    return (
        1 - float(weights @ np.square(predicted - problem.y)) / variance if variance else math.nan
    )


def _score(values: Floats) -> Score:
    resampled = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or not len(resampled):
        return Score(math.nan)
    return Score(float(values[0]), *np.quantile(resampled, (0.025, 0.975)).tolist())
