"""Observations as a search sees them: on the scale that is fitted, weighted, and in units."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np

from nas_surrogate.formula.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.refitting.observations import Observations, Rows
from nas_surrogate.search.algebra import simplify
from nas_surrogate.search.sample import Sample

N_FOLDS = 5
MIN_ROWS = 30
MIN_RUNS = 10
# A loss whose worst is this many times further from the median than its best has diverged runs.
_HEAVY_TAIL = 20.0
# And so has one that lies this many times the width of the middle 80% above it.
_DIVERGED = 4.0
# With fewer, one dataset says little about the others. With more, it hardly moves the weights.
_N_GROUPS_FOR_TRANSFER = range(3, 13)

Link = Literal["identity", "log1p", "log"]


@dataclass(frozen=True, eq=False)
class Problem:
    """Rows, and what is fitted to them.

    Attributes:
        y: The target through ``link``, then standardised within each group if there are groups.
        unit: Rows with one number are one piece of evidence, and stay in one fold.
        share: Each row's share of its trial. Counting rows alike would fit the few long survivors.
        ceiling: The value that diverged runs were lowered to, if there were any.
        group: Each row's place in ``levels``, or 0.
        levels: By group, the mean and standard deviation that ``y`` was standardised with.
    """

    rows: Observations
    y: Floats
    link: Link
    unit: Rows
    share: Floats
    ceiling: float | None
    group: Rows
    levels: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, rows: Observations) -> Self:
        """Choose the scale, or refuse rows that no formula can be validated on."""
        check_enough(rows)
        link = _choose_link(rows)
        y = to_scale(rows.target, link)
        ceiling = _ceiling(rows, y)
        y = y if ceiling is None else np.minimum(y, ceiling)
        group, levels = np.zeros(len(y), dtype=np.intp), {}
        if rows.group is not None:
            labels, group = np.unique(rows.group.astype(str), return_inverse=True)
            sizes = np.bincount(group)
            means = np.bincount(group, y) / sizes
            spreads = np.sqrt(np.bincount(group, np.square(y - means[group])) / sizes)
            spreads[spreads <= 1e-12 * np.abs(means)] = 1.0
            y = (y - means[group]) / spreads[group]
            pairs = zip(means.tolist(), spreads.tolist(), strict=True)
            levels = dict(zip(labels.tolist(), pairs, strict=True))
        unit = rows.run
        if rows.architecture is not None and len(np.unique(rows.architecture)) >= N_FOLDS:
            unit = rows.architecture
        unit, run = (np.unique(x, return_inverse=True)[1] for x in (unit, rows.run))
        return cls(rows, y, link, unit, 1 / np.bincount(run)[run], ceiling, group, levels)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def scale(self) -> str:
        """What ``y`` is, in words."""
        name = "ms" if self.rows.is_latency else self.rows.target_name
        text = {"identity": name, "log1p": f"log(1 + {name})", "log": f"log({name})"}[self.link]
        return f"{text}, standardised within each {self.rows.group_name}" if self.levels else text

    @property
    def weights(self) -> Floats:
        """They add up to 1. Groups count equally, and so do the trials of a group."""
        weights: Floats = self.share / np.bincount(self.group, self.share)[self.group]
        return weights / weights.sum()

    def take(self, rows: Rows) -> Self:
        """Some of the rows, on the scale of the whole."""
        return dataclasses.replace(
            self,
            rows=self.rows.take(rows),
            y=self.y[rows],
            unit=self.unit[rows],
            share=self.share[rows],
            group=self.group[rows],
        )

    def thin(self, rows: Rows, n_rows: int, seed: int) -> Rows:
        """At most ``n_rows`` of ``rows``: equally many of each group, and its epochs pro rata."""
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

    def sample(self, n_rows: int, seed: int) -> Sample:
        """At most ``n_rows`` rows for a search."""
        rows = self.thin(np.arange(len(self)), n_rows, seed)
        some = self.take(rows[np.argsort(self.group[rows], kind="stable")])
        edges = [0, *(np.flatnonzero(np.diff(some.group)) + 1).tolist(), len(some)]
        if len(edges) - 1 not in _N_GROUPS_FOR_TRANSFER:
            edges = [0, len(some)]
        parts = [slice(*ends) for ends in pairwise(edges)]
        return Sample(some.rows.inputs, some.y, some.weights, len(np.unique(some.rows.run)), parts)

    def predict(self, expression: Expression) -> Floats:
        """The expression's value in each row."""
        return np.broadcast_to(expression.evaluate(self.rows.inputs), len(self))

    def in_own_units(self, expression: Expression, group: str | None) -> tuple[Expression, str]:
        """A ``Formula``'s expression and link, for a group or for the average one."""
        nodes = expression.nodes
        if self.levels:
            average = np.mean(list(self.levels.values()), axis=0).tolist()
            mean, spread = average if group is None else self.levels[group]
            scaled = Expression((*nodes, spread, Operator.MULTIPLY, mean, Operator.ADD))
            nodes = (simplify(scaled) or scaled).nodes
        if self.link == "identity":
            return Expression(nodes), "identity"
        if (
            self.link == "log1p"
            and nodes[-1] is not Operator.LOG
            and Operator.LOG not in nodes[-3:]
        ):
            return Expression(nodes), "log1p"
        undone = Expression((*nodes, Operator.EXP, float(self.link == "log1p"), Operator.SUBTRACT))
        return simplify(undone) or undone, "identity"


def to_scale(values: Floats, link: Link) -> Floats:
    """Values in the target's own units, through a link."""
    return values if link == "identity" else np.log1p(values) if link == "log1p" else np.log(values)


def from_scale(values: Floats, link: Link) -> Floats:
    """The inverse of ``to_scale``."""
    if link == "identity":
        return values
    with np.errstate(over="ignore"):
        return np.expm1(values) if link == "log1p" else np.exp(values)


def check_enough(rows: Observations, *, label: str = "The log") -> None:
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
            f"trials, where at least {MIN_ROWS} rows from {MIN_RUNS} are needed. Run more trials, "
            f"or give several logs. {' '.join(rows.notes)}".strip()
        )
    if np.ptp(rows.target) == 0:
        raise ValueError(
            f"{label} has a constant target: {rows.target_name!r} is {rows.target[0]:g} in every "
            "row, so there is nothing to fit. Choose another target."
        )


def _choose_link(rows: Observations) -> Link:
    low, tenth, median, high = np.quantile(rows.target, (0, 0.1, 0.5, 1))
    if rows.is_latency:
        # Below 1 ms, log(1 + ms) is nearly ms, and the quickest models would count for nothing.
        return "log1p" if tenth >= 1 else "log"
    has_tail = high - median > _HEAVY_TAIL * (median - low)
    return "log" if rows.direction == "minimize" and low > 0 and has_tail else "identity"


def _ceiling(rows: Observations, y: Floats) -> float | None:
    """Least squares would fit nothing but a few diverged losses, so those count as merely bad."""
    if rows.direction != "minimize" or rows.is_latency or rows.group is not None:
        return None
    lower, upper = np.quantile(y, (0.1, 0.9)).tolist()
    has_diverged = upper > lower and y.max() > upper + _DIVERGED * (upper - lower)
    return 2 * upper - lower if has_diverged else None
