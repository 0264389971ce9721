"""The inputs' ranges, and whether a formula is finite and defined everywhere within them.

Interval arithmetic never misses a pole, but it overestimates when an input occurs twice: to it,
``x - x`` is not zero. So where an operator seems to fail, the ranges of the repeated inputs below
it are cut into boxes until each box is safe, a real failure shows, or the effort is spent.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, spans

_N_PROBES = 1000
# A prediction may leave the target's range by this many times its width.
_MAX_OVERSHOOT = 2.0
# Few trials come near a corner of the box, so there only an explosion counts.
_N_CORNERS, _MAX_OVERSHOOT_IN_CORNER = 100, 100.0

Interval: TypeAlias = tuple[float, float]
Box: TypeAlias = dict[str, Interval]

# What the math module raises for a value that is not finite or not defined.
UNDEFINED = (ArithmeticError, ValueError)

# The effort for one doubtful operator, in nodes evaluated: a few milliseconds.
_MAX_STEPS = 4_000

# numpy's vectorised exp, log and power can differ from the C library's by this many last places.
_N_ULPS = 8
_EXACT = (-1.0, 0.0, 1.0)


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
        for name, ends in self.ranges.items():
            self._probes[name] = np.r_[self._probes[name], rng.choice(ends, _N_CORNERS)]

    def has_pole(self, expression: Expression) -> bool:
        """Whether it may be undefined or infinite somewhere in the box, between the rows too.

        Example:
            >>> from nas_surrogate.formula.parser import parse
            >>> Domain({"x": np.array([0, 0.2, 1])}).has_pole(parse("1/(x - 0.5)"))
            True
            >>> Domain({"x": np.array([0, 1])}).has_pole(parse("1/(x - 0.5)"))
            False
        """
        try:
            enclose(expression.nodes, {n: self.ranges[n] for n in expression.inputs}, self.levels)
        except UNDEFINED:
            return True
        return False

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
        overshoot = np.full(distance.size, _MAX_OVERSHOOT)
        overshoot[-_N_CORNERS:] = _MAX_OVERSHOOT_IN_CORNER
        return not (distance <= (0.5 + overshoot) * (high - low)).all()


def enclose(nodes: Nodes, box: Box, levels: Container[str] | None = None) -> Interval:
    """A finite interval that holds all its values within the box, or else one of ``UNDEFINED``.

    Args:
        levels: The inputs that take only the two ends of their ranges. Without them, a doubtful
            operator gets no closer look.
    """
    stack: list[Interval] = []
    for index, node in enumerate(nodes):
        if not isinstance(node, Operator):
            stack.append(box[node] if isinstance(node, str) else (node, node))
            continue
        try:
            value = _RULES[node](*stack[-node.arity :])
            if value[0] == -math.inf or value[1] == math.inf:
                raise OverflowError
        except UNDEFINED:
            if levels is None:
                raise
            value = _subdivided(nodes[list(spans(nodes))[index]], box, levels)
        stack[-node.arity :] = [value]
    return stack[0]


def _subdivided(nodes: Nodes, whole: Box, levels: Container[str]) -> Interval:
    """For a part that ends in a doubtful operator: its hull over safe boxes that cover all."""
    counts = Counter(node for node in nodes if isinstance(node, str))
    # The arithmetic is exact in a continuous input that occurs once, so cutting it is no use.
    names = [name for name, count in counts.items() if count > 1 or name in levels]
    divisor = nodes[list(spans(nodes))[-2]] if nodes[-1] is Operator.DIVIDE else (1.0,)
    signs: dict[tuple[Interval, ...], bool] = {}

    def probe(box: Box, point: Mapping[str, float]) -> None:
        """Raise on a real failure: with the repeated inputs fixed, nothing is overestimated."""
        enclose(nodes, box := box | {name: (x, x) for name, x in point.items()})
        # A divisor that changes sign passes zero, unless it jumps there between levels.
        piece = tuple(box[name] for name in names if name in levels)
        is_positive = enclose(divisor, box)[0] > 0
        if signs.setdefault(piece, is_positive) != is_positive:
            raise ZeroDivisionError

    for end in (0, 1):
        probe(whole, {name: whole[name][end] for name in names})
    safe: list[float] = []
    queue, n_evaluated = deque([(whole, 0)]), 2
    while queue:
        box, depth = queue.popleft()
        try:
            safe += enclose(nodes, box)
        except UNDEFINED:
            # For each input worth cutting, where its lower part ends and its upper part begins.
            wide = [name for name in names if box[name][0] < box[name][1]]
            cuts = {n: box[n] if n in levels else (_middle(*box[n]),) * 2 for n in wide}
            if not cuts or (n_evaluated := n_evaluated + 1) * len(nodes) > _MAX_STEPS:
                raise
            probe(box, {name: cut[0] for name, cut in cuts.items()})
            name = wide[depth % len(wide)]
            queue.append((box | {name: (box[name][0], cuts[name][0])}, depth + 1))
            queue.append((box | {name: (cuts[name][1], box[name][1])}, depth + 1))
        n_evaluated += 1
    return min(safe), max(safe)


def _middle(low: float, high: float) -> float:
    """Zero if it is inside, since signs change there; else the middle on a log scale if any."""
    if low < 0 < high:
        return 0.0
    if low == 0 or high == 0:
        return (low + high) / 2
    return min(max(math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low), low), high)


def _widened(low: float, high: float) -> Interval:
    """Not for + - * / and sqrt, whose rounding is monotone: ``sqrt(x - 1)`` holds from 1."""
    return (
        low if low in _EXACT else low - _N_ULPS * math.ulp(low),
        high if high in _EXACT else high + _N_ULPS * math.ulp(high),
    )


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _divide(a: Interval, b: Interval) -> Interval:
    if b[0] <= 0 <= b[1]:
        raise ZeroDivisionError
    corners = a[0] / b[0], a[0] / b[1], a[1] / b[0], a[1] / b[1]
    return min(corners), max(corners)


def _power(base: Interval, exponent: Interval) -> Interval:
    is_whole = exponent[0] == exponent[1] and exponent[0].is_integer()
    if base[0] < 0 and not is_whole:
        raise ValueError("A negative value has no fractional power.")
    if exponent[0] < 0 and base[0] <= 0 <= base[1]:
        raise ZeroDivisionError
    if is_whole and exponent[0] % 2 == 0:
        base = _abs(base)
    # What is left is monotone in each operand, so its extremes lie at the corners.
    corners = [math.pow(x, y) for x in base for y in exponent]
    return _widened(min(corners), max(corners))


def _abs(a: Interval) -> Interval:
    return max(0.0, a[0], -a[1]), max(-a[0], a[1])


_RULES: dict[Operator, Callable[..., Interval]] = {
    Operator.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Operator.SUBTRACT: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Operator.MULTIPLY: _multiply,
    Operator.DIVIDE: _divide,
    Operator.NEGATE: lambda a: (-a[1], -a[0]),
    Operator.POWER: _power,
    Operator.SQRT: lambda a: (math.sqrt(a[0]), math.sqrt(a[1])),
    Operator.LOG: lambda a: _widened(math.log(a[0]), math.log(a[1])),
    Operator.ABS: _abs,
    Operator.EXP: lambda a: _widened(math.exp(a[0]), math.exp(a[1])),
    Operator.SQUARE: lambda a: _multiply(_abs(a), _abs(a)),
}
