"""The scale on which a target is fitted: a link, a cap on diverged values, and groups' levels."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Observations, Rows

Link = Literal["identity", "log1p", "log"]

MIN_TRIALS_IN_GROUP = 5
# A loss has a tail if its worst is this many times further from the median than its best.
_HEAVY_TAIL = 20.0
# Or if that lies this many times the width of the middle 80% above it.
_FAR_OUT = 4.0
_MAX_ROWS_TO_EXPLAIN = 2000
_EXPLAINED = 0.5


def choose_scale(rows: Observations) -> tuple[Link, float | None]:
    """The link, and the value on its scale that diverged runs are lowered to, if any."""
    low, tenth, median, high = np.quantile(rows.target, (0, 0.1, 0.5, 1))
    if rows.is_latency:
        # Below 1 ms, log(1 + ms) is nearly ms, and the quickest models would count for nothing.
        return "log1p" if tenth >= 1 else "log", None
    has_tail = low > 0 and high - median > _HEAVY_TAIL * (median - low)
    link: Link = "log" if has_tail else "identity"
    ceiling = None if rows.group is not None else _ceiling(to_scale(rows.target, link))
    # Least squares would fit nothing but a few diverged losses. A steep but smooth one is fine.
    if rows.direction == "minimize" and (has_tail or ceiling is not None) and _is_erratic(rows):
        return link, ceiling
    return "identity", None


def to_scale(values: Floats, link: Link) -> Floats:
    """Values in the target's own units, through a link."""
    return values if link == "identity" else np.log1p(values) if link == "log1p" else np.log(values)


def from_scale(values: Floats, link: Link) -> Floats:
    """The inverse of ``to_scale``."""
    if link == "identity":
        return values
    with np.errstate(over="ignore"):
        return np.expm1(values) if link == "log1p" else np.exp(values)


def group_levels(y: Floats, group: Rows, run: Rows) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Each group's mean and standard deviation, and whether it has enough to be learned from."""
    sizes = np.bincount(group)
    means = np.bincount(group, y) / sizes
    spreads = np.sqrt(np.bincount(group, np.square(y - means[group])) / sizes)
    spreads[spreads <= 1e-12 * np.abs(means)] = 0.0
    n_trials = np.bincount(np.unique(group * (run.max() + 1) + run) // (run.max() + 1))
    return means, spreads, (n_trials >= MIN_TRIALS_IN_GROUP) & (spreads > 0)


def _ceiling(y: Floats) -> float | None:
    lower, upper = np.quantile(y, (0.1, 0.9)).tolist()
    is_far_out = upper > lower and y.max() > upper + _FAR_OUT * (upper - lower)
    return 2 * upper - lower if is_far_out else None


def _is_erratic(rows: Observations) -> bool:
    """Whether a forest explains little of the target as it stands."""
    some = rows.take(np.random.default_rng(0).permutation(len(rows))[:_MAX_ROWS_TO_EXPLAIN])
    y = some.target / np.abs(rows.target).max()  # Trees work in single precision.
    inputs = np.column_stack([x / (np.abs(x).max() or 1.0) for x in some.inputs.values()])
    forest = ExtraTreesRegressor(20, random_state=0)
    predicted = cross_val_predict(forest, inputs, y, groups=some.run, cv=GroupKFold(5))
    has_missed_the_worst = np.abs(y).max() < 0.1
    return bool(has_missed_the_worst or r2_score(y, predicted) < _EXPLAINED)
