"""The rows as a search sees them: through a link, capped, standardised and weighted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from nas_surrogate._internal.columns import Flags, Floats, Rows, Rowwise
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.names import FALLING, words_of
from nas_surrogate.refitting.observations import RefitRows
from nas_surrogate.symbolic.algebra import simplify
from nas_surrogate.symbolic.fitting import WeightedSample

N_FOLDS = 5
MIN_ROWS = 30
MIN_RUNS = 10
# With fewer, an architecture is one of a few choices, whose effect a formula should learn.
MIN_ARCHITECTURES = 10

Link = Literal["identity", "log1p", "log"]

MIN_TRIALS_IN_GROUP = 5
# A loss has a tail if its worst is this many times further from the median than its best.
_HEAVY_TAIL = 20.0
# Or if that lies this many times the width of the middle 80% above it.
_FAR_OUT = 4.0
_MAX_ROWS_TO_EXPLAIN = 2000
_EXPLAINED = 0.5
_TIME_WORDS = {"time", "runtime", "walltime", "duration", "elapsed", "seconds", "secs", "sec"}


@dataclass(frozen=True, eq=False)
class Problem(Rowwise):
    """Rows, and what is fitted to them.

    Attributes:
        y: The target through ``link``, then standardised within each group if there are groups.
        unit: Rows with one number are one piece of evidence, and stay in one fold.
        share: Each row's share of its trial. Counting rows alike would fit the few long survivors.
        ceiling: The value that diverged runs were lowered to, if there were any.
        group: Each row's place in ``levels``, or 0.
        levels: By group, the mean and standard deviation that ``y`` was standardised with.
        unused: The groups whose rows are left out, for being too few or all alike.
    """

    rows: RefitRows
    y: Floats
    link: Link
    unit: Rows
    share: Floats
    ceiling: float | None
    group: Rows
    levels: dict[str, tuple[float, float]]
    unused: list[str]

    @classmethod
    def of(cls, rows: RefitRows) -> Self:
        """Choose the scale, or refuse rows that no formula can be validated on."""
        check_enough(rows)
        link, ceiling = choose_scale(rows)
        y = np.minimum(to_scale(rows.target, link), math.inf if ceiling is None else ceiling)
        group, levels, unused = np.zeros(len(y), dtype=np.intp), {}, []
        if rows.group is not None:
            labels, group = np.unique(rows.group.astype(str), return_inverse=True)
            means, spreads, is_usable = group_levels(y, group, rows.run)
            pairs = zip(means.tolist(), spreads.tolist(), strict=True)
            levels = dict(zip(labels.tolist(), pairs, strict=True))
            unused, kept = labels[~is_usable].tolist(), np.flatnonzero(is_usable[group])
            rows, group = rows.take(kept), group[kept]
            y = (y[kept] - means[group]) / spreads[group]
            check_enough(rows)
        unit = rows.architecture if _are_architectures_units(rows) else rows.run
        unit, run = (np.unique(np.asarray(x), return_inverse=True)[1] for x in (unit, rows.run))
        return cls(rows, y, link, unit, 1 / np.bincount(run)[run], ceiling, group, levels, unused)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def scale(self) -> str:
        """What ``y`` is, in words."""
        name = "ms" if self.rows.is_latency else self.rows.target_name
        text = {"identity": name, "log1p": f"log(1 + {name})", "log": f"log({name})"}[self.link]
        return f"{text}, standardised within each {self.rows.group_name}" if self.levels else text

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return 1 if self.rows.direction == "maximize" else -1

    @property
    def is_time(self) -> bool:
        """Whether the target is a latency, or a time in unknown units."""
        return self.rows.is_latency or (self.link == "log" and _is_named_as_time(self.rows))

    @property
    def splits_architectures(self) -> bool:
        """Whether architectures are known, but the trials of one may be in different folds."""
        known = self.rows.architecture
        return known is not None and bool(self.unit.max() >= len(np.unique(known)))

    @property
    def weights(self) -> Floats:
        """They add up to 1. Groups count equally, and so do the trials of a group."""
        weights: Floats = self.share / np.bincount(self.group, self.share)[self.group]
        return weights / weights.sum()

    @property
    def mean(self) -> float:
        """That of ``y``, by the weights."""
        return float(self.weights @ self.y)

    def thin(self, n_rows: int, seed: int, is_in: Flags | None = None) -> Rows:
        """At most ``n_rows`` of the rows: equally many of each group, and its epochs pro rata."""
        rows = np.arange(len(self)) if is_in is None else np.flatnonzero(is_in)
        if len(rows) <= n_rows:
            return rows
        rows = np.random.default_rng(seed).permutation(rows)
        if self.rows.epoch is not None:
            rows = rows[np.argsort(self.rows.epoch[rows], kind="stable")]
        groups = sorted((rows[self.group[rows] == g] for g in np.unique(self.group[rows])), key=len)
        kept: list[Rows] = []
        for index, own in enumerate(groups):
            share = min((n_rows - sum(map(len, kept))) // (len(groups) - index), len(own))
            kept.append(own[np.linspace(0, len(own) - 1, share).astype(int)])
        return np.sort(np.concatenate(kept))

    def sample(self, n_rows: int, seed: int) -> WeightedSample:
        """At most ``n_rows`` rows for a search."""
        some = self.take(self.thin(n_rows, seed))
        return WeightedSample(some.rows.inputs, some.y, some.weights, len(np.unique(some.rows.run)))

    def predict(self, expression: Expression) -> Floats:
        """The expression's value in each row."""
        return np.broadcast_to(expression.evaluate(self.rows.inputs), len(self))

    def in_own_units(self, expression: Expression, group: str | None) -> tuple[Expression, str]:
        """A ``Formula``'s expression and link, for a group or for the average one."""
        nodes = expression.nodes
        if self.levels:
            used = [level for name, level in self.levels.items() if name not in self.unused]
            average = np.mean(used, axis=0).tolist()
            mean, spread = average if group is None else self.levels[group]
            scaled = Expression((*nodes, spread, Operator.MULTIPLY, mean, Operator.ADD))
            nodes = (simplify(scaled) or scaled).nodes
        if self.link == "identity" or (self.link == "log1p" and Operator.LOG not in nodes[-3:]):
            return Expression(nodes), self.link
        undone = Expression((*nodes, Operator.EXP, float(self.link == "log1p"), Operator.SUBTRACT))
        return simplify(undone) or undone, "identity"


def check_enough(rows: RefitRows, *, label: str = "The log") -> None:
    """Raise unless there is something to fit, and enough of it to validate on."""
    if len(rows) >= MIN_ROWS and not any(np.ptp(column) for column in rows.inputs.values()):
        raise ValueError(
            f"{label} has no input that varies: every column but the target is constant or "
            f"unusable. {' '.join(rows.notes)}".strip()
        )
    n_runs = len(np.unique(rows.run))
    if len(rows) < MIN_ROWS or n_runs < MIN_RUNS:
        raise ValueError(
            f"{label} has too few rows to refit: {len(rows)} usable rows from {n_runs} different "
            f"configurations, where at least {MIN_ROWS} rows from {MIN_RUNS} are needed. "
            f"Run more trials, or give several logs. {' '.join(rows.notes)}".strip()
        )
    if np.ptp(rows.target) == 0:
        raise ValueError(
            f"{label} has a constant target: {rows.target_name!r} is {rows.target[0]:g} in every "
            "row, so there is nothing to fit. Choose another target."
        )


def _are_architectures_units(rows: RefitRows) -> bool:
    """Not if they are few, or if the formula is given an indicator for each."""
    if rows.architecture is None or len(np.unique(rows.architecture)) < MIN_ARCHITECTURES:
        return False
    marked = (rows.architecture[x == 1] for name, x in rows.inputs.items() if "=" in name)
    return sum(len(own) > 0 and np.ptp(own) == 0 for own in marked) < MIN_ARCHITECTURES


def choose_scale(rows: RefitRows) -> tuple[Link, float | None]:
    """The link, and the value on its scale that diverged runs are lowered to, if any."""
    low, tenth, median, high = np.quantile(rows.target, (0, 0.1, 0.5, 1))
    if rows.is_latency:
        # Below 1 ms, log(1 + ms) is nearly ms, and the quickest models would count for nothing.
        return "log1p" if tenth >= 1 else "log", None
    if low > 0 and _is_named_as_time(rows):
        return "log", None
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


def group_levels(y: Floats, group: Rows, run: Rows) -> tuple[Floats, Floats, Flags]:
    """Each group's mean and standard deviation, and whether it has enough to be learned from."""
    sizes = np.bincount(group)
    means = np.bincount(group, y) / sizes
    spreads = np.sqrt(np.bincount(group, np.square(y - means[group])) / sizes)
    spreads[spreads <= 1e-12 * np.abs(means)] = 0.0
    n_trials = np.bincount(np.unique(group * (run.max() + 1) + run) // (run.max() + 1))
    return means, spreads, (n_trials >= MIN_TRIALS_IN_GROUP) & (spreads > 0)


def _is_named_as_time(rows: RefitRows) -> bool:
    words = words_of(rows.target_name)
    return rows.direction == "minimize" and bool(words & _TIME_WORDS) and words.isdisjoint(FALLING)


def _ceiling(y: Floats) -> float | None:
    lower, upper = np.quantile(y, (0.1, 0.9)).tolist()
    is_far_out = upper > lower and y.max() > upper + _FAR_OUT * (upper - lower)
    return 2 * upper - lower if is_far_out else None


def _is_erratic(rows: RefitRows) -> bool:
    """Whether a forest explains little of the target as it stands."""
    some = rows.take(np.random.default_rng(0).permutation(len(rows))[:_MAX_ROWS_TO_EXPLAIN])
    y = some.target / np.abs(rows.target).max()  # Trees work in single precision.
    inputs = np.column_stack([x / (np.abs(x).max() or 1.0) for x in some.inputs.values()])
    forest = ExtraTreesRegressor(20, random_state=0)
    predicted = cross_val_predict(forest, inputs, y, groups=some.run, cv=GroupKFold(5))
    has_missed_the_worst = np.abs(y).max() < 0.1
    return bool(has_missed_the_worst or r2_score(y, predicted) < _EXPLAINED)
