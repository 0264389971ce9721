"""Many searches, reduced to the figures that compare pruners."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from nas_surrogate._internal.columns import Floats
from nas_surrogate.replay.search import Search

Unit = Literal["steps", "seconds"]


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval."""

    value: float
    low: float
    high: float


def mean(samples: ArrayLike) -> Estimate:
    """The mean of two or more independent samples."""
    values = np.asarray(samples, dtype=float)
    n_samples, centre = len(values), float(values.mean())
    margin = float(stdtrit(n_samples - 1, 0.975) * values.std(ddof=1) / math.sqrt(n_samples))
    return Estimate(centre, centre - margin, centre + margin)


def geometric_mean(samples: ArrayLike) -> Estimate:
    """The geometric mean of two or more independent samples."""
    return Estimate(*map(math.exp, mean(np.log(samples))))


def costs(searches: Sequence[Search], unit: Unit) -> Floats:
    """What each search spent to finish a winner."""
    return np.array([getattr(search, unit) for search in searches], dtype=float)


def winners_lost(searches: Sequence[Search]) -> tuple[float, float]:
    """Of the winners that were drawn, the shares that were rejected and stopped."""
    n_rejected = sum(search.n_winners_rejected for search in searches)
    n_stopped = sum(search.n_winners_stopped for search in searches)
    n_drawn = n_rejected + n_stopped + sum(search.is_reached for search in searches)
    return (n_rejected / n_drawn, n_stopped / n_drawn) if n_drawn else (math.nan, math.nan)


def best_scores(searches: Sequence[Search], budgets: Floats) -> Floats:
    """A row per search: its best finished score within each budget of steps, or -inf if none."""
    rows = []
    for search in searches:
        spent = [steps for steps, _, _ in search.improvements]
        scores = np.array([-math.inf, *(score for _, _, score in search.improvements)])
        rows.append(scores[np.searchsorted(spent, budgets, side="right")])
    return np.array(rows)


def against_best_peer(
    ours: Sequence[Search], peers: Mapping[str, Sequence[Search]], unit: Unit
) -> tuple[str, Estimate]:
    """The cheapest peer, and its cost over ours, paired by seed."""
    name = min(peers, key=lambda name: np.log(costs(peers[name], unit)).mean())
    return name, geometric_mean(costs(peers[name], unit) / costs(ours, unit))
