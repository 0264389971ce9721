"""The inputs that a formula must be well-behaved on."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum
from nas_surrogate.symbolic.poles import find_pole

_N_PROBES = 1000
# A prediction may leave the target's range by this many times its width.
_MAX_OVERSHOOT = 2.0


class Domain:
    """The box that holds every row, and points within it that mix the rows' values.

    Attributes:
        ranges: Each input's least and greatest value.
        medians: Each input's median.
        levels: The two values of each input that has no more.
        mixed: Rows such as the next trials may have: each input's own values, shuffled apart.
    """

    def __init__(self, columns: Mapping[str, Floats]) -> None:
        rng = np.random.default_rng(0)
        self.ranges = {name: (float(x.min()), float(x.max())) for name, x in columns.items()}
        self.medians = {name: float(np.median(x)) for name, x in columns.items()}
        self.levels = {
            name: ends for name, ends in self.ranges.items() if np.isin(columns[name], ends).all()
        }
        self.mixed = {
            name: rng.permutation(np.resize(rng.permutation(x), _N_PROBES))
            for name, x in columns.items()
        }
        self._probes = {
            name: rng.permutation(np.r_[x, self.ranges[name] * 10])
            for name, x in self.mixed.items()
        }

    def has_pole(self, expression: Expression) -> bool:
        """Whether it may be undefined or infinite somewhere in the box."""
        return find_pole(expression, self.ranges, levels=self.levels) is not None

    def straighten(self, expression: Expression) -> Expression:
        """The same values, with each function of one two-valued input written as a line."""

        def apply(op: Operator, operands: list[Nodes]) -> Nodes:
            part = Expression((*(node for operand in operands for node in operand), op))
            if len(part.inputs) != 1 or (name := part.inputs[0]) not in self.levels:
                return part.nodes
            low, high = self.levels[name]
            at_low, at_high = part.evaluate({name: [low, high]}).tolist()
            slope = (at_high - at_low) / ((high - low) or 1.0)
            if not math.isfinite(offset := at_low - slope * low):
                return part.nodes
            return Sum({(name,): slope}, offset).nodes()

        return Expression(expression.fold(lambda c: (c,), lambda name: (name,), apply))

    def is_wild(self, expression: Expression, target: Floats) -> bool:
        """Whether it strays far from the target's range, as it does next to a pole."""
        low, high = target.min(), target.max()
        distance = np.abs(expression.evaluate(self._probes) - (low + high) / 2)
        return not (distance <= (0.5 + _MAX_OVERSHOOT) * (high - low)).all()
