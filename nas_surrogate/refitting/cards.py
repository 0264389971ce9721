"""Makes a found expression into a surrogate, in the target's own units and with its card."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np

from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.observations import EPOCH
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.surrogates.base import DIRECTION, EPOCH_COLUMN, GUESSED, Card, Surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula
from nas_surrogate.symbolic.domain import Domain

_DIGITS = (4, 6, 9)
# Rounding may move a prediction by this share of the predictions' spread.
_ROUNDING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Maker:
    """Makes the surrogates of one analysis."""

    problem: Problem
    domain: Domain
    card: Card

    def formula(self, expression: Expression, group: str | None = None) -> Formula:
        """The formula for one group, or for the average one."""
        own, link = self.problem.in_own_units(expression, group)
        ranges = {name: self.domain.ranges[name] for name in own.inputs}
        defaults = {name: x for name, x in self.problem.rows.fills.items() if name in own.inputs}
        card = dataclasses.replace(self.card, ranges=ranges)
        return Formula(self._rounded(own), card, link=link, defaults=defaults)

    def surrogate(self, expression: Expression) -> Surrogate:
        """The formula, scaled to each group's own level if there are groups."""
        average, column = self.formula(expression), self.problem.rows.group_name
        if not self.problem.levels or column is None:
            return average
        members = {group: self.formula(expression, group) for group in self.problem.levels}
        return GroupedFormula(column, members, average, average.card)

    def _rounded(self, expression: Expression) -> Expression:
        """With as few digits as make no difference."""
        step = max(len(self.problem) // 2000, 1)
        table = {name: self.problem.rows.inputs[name][::step] for name in expression.inputs}
        exact = expression.evaluate(table)
        # Where it is positive, small predictions must keep their relative precision too.
        scale = np.minimum(exact.std(), exact) if exact.min() > 0 else exact.std()
        for digits in _DIGITS:
            nodes = (
                float(f"{n:.{digits}g}") if isinstance(n, float) else n for n in expression.nodes
            )
            rounded = Expression(tuple(nodes))
            is_close = (
                np.abs(rounded.evaluate(table) - exact) <= _ROUNDING_TOLERANCE * scale
            ).all()
            if is_close and not self.domain.has_pole(rounded):
                return rounded
        return expression


def make_card(
    problem: Problem, label: str, *, scores: Mapping[str, float], limits: list[str], how: str
) -> Card:
    """A card without ranges, which depend on the formula."""
    rows = problem.rows
    provenance = {
        "fitted_on": "; ".join(rows.sources) or "a table",
        "fitted_by": f"nas-surrogate {version('nas-surrogate')} refit, {how}",
    }
    if rows.epoch_name != EPOCH and rows.epoch_name in rows.inputs:
        provenance[EPOCH_COLUMN] = rows.epoch_name
    if rows.is_direction_guessed:
        provenance[DIRECTION] = GUESSED
    epochs = np.unique(rows.epoch) if rows.epoch is not None else np.empty(0)
    return Card(
        name=f"refit of {rows.target_name}" + (f" on {label}" if label else ""),
        target=rows.target_name,
        direction=rows.direction,
        units="ms" if rows.is_latency else rows.target_name,
        epoch=int(epochs[0]) if len(epochs) == 1 and epochs[0] >= 1 else None,
        scores={name: round(float(v), 4) for name, v in scores.items() if np.isfinite(v)},
        limits=(*limits, *rows.warnings),
        provenance=provenance,
    )
