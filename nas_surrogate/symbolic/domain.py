"""The inputs' ranges, and whether a formula is finite and defined everywhere within them.

Interval arithmetic never misses a pole, but it overestimates when an input occurs twice: to it,
``x - x`` is not zero. So where an operator seems to fail, the ranges of the repeated inputs below
it are cut into boxes until each box is safe, a real failure shows, or the effort is spent.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, spans

_N_PROBES = 1000
# A prediction may leave the target's range by this many times its width.
_MAX_OVERSHOOT = 2.0
# Few trials come near a corner of the box, so there only an explosion counts.
_N_CORNERS, _MAX_OVERSHOOT_IN_CORNER = 100, 100.0

Interval: TypeAlias = tuple[float, float]
Box: TypeAlias = dict[str, Interval]
Levels: TypeAlias = Mapping[str, Sequence[float]]

# The effort for one doubtful operator, in nodes evaluated: a few milliseconds.
_MAX_STEPS = 4_000


ZERO_DIVISOR = "a divisor reaches zero"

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
        overshoot = np.full(distance.size, _MAX_OVERSHOOT)
        overshoot[-_N_CORNERS:] = _MAX_OVERSHOOT_IN_CORNER
        return not (distance <= (0.5 + overshoot) * (high - low)).all()


def find_pole(
    expression: Expression, ranges: Mapping[str, Interval], *, levels: Levels | None = None
) -> str | None:
    """Say why a formula may have no finite value somewhere, or None if it surely has one.

    Args:
        expression: The formula.
        ranges: Each input's least and greatest value. All combinations between them count.
        levels: The only values that some inputs take, such as 0 and 1 for a flag.

    Example:
        >>> from nas_surrogate.formula.parser import parse
        >>> find_pole(parse("1/(x - 0.5)"), {"x": (0, 1)})
        'a divisor reaches zero'
        >>> find_pole(parse("1/(x - 0.5)"), {"x": (0, 1)}, levels={"x": [0, 1]}) is None
        True
    """
    try:
        enclose(expression, ranges, levels or {})
    except UndefinedError as error:
        return str(error)
    return None


def enclose(expression: Expression, ranges: Mapping[str, Interval], levels: Levels) -> Interval:
    """An interval that holds all its values within the ranges, or else ``UndefinedError``."""
    levels = {
        name: sorted(map(float, levels[name])) for name in expression.inputs if name in levels
    }
    box = {name: _checked_range(name, ranges, levels) for name in expression.inputs}
    stack: list[Interval] = []
    for node, span in zip(expression.nodes, spans(expression.nodes), strict=True):
        if not isinstance(node, Operator):
            stack.append(box[node] if isinstance(node, str) else (node, node))
            continue
        try:
            value = apply(node, stack[-node.arity :])
        except UndefinedError:
            value = _Subdivision(expression.nodes[span], box, levels).enclose()
        stack[-node.arity :] = [value]
    return stack[0]


def _checked_range(name: str, ranges: Mapping[str, Interval], levels: Levels) -> Interval:
    values = levels.get(name, ranges.get(name, ()))
    if len(values) == 0 or not all(map(math.isfinite, values)) or values[0] > values[-1]:
        raise ValueError(
            f"The input {name!r} needs a finite range (least, greatest) or finite levels, "
            f"but has {values!r}."
        )
    return float(values[0]), float(values[-1])


class _Subdivision:
    """A closer look at the part of a formula that ends in a doubtful operator."""

    def __init__(self, nodes: Sequence[Node], box: Box, levels: Levels) -> None:
        self._nodes = nodes
        self._box = box
        self._levels = levels
        counts = Counter(node for node in nodes if isinstance(node, str))
        # The arithmetic is exact in a continuous input that occurs once, so cutting it is no use.
        self._names = [name for name, count in counts.items() if count > 1 or name in levels]
        self._n_steps = 0
        self._divisor_signs: dict[tuple[Interval, ...], bool] = {}

    def enclose(self) -> Interval:
        """The hull of its values over safe boxes that cover the ranges, or ``UndefinedError``."""
        for end in (0, 1):
            self._probe(self._box, {name: self._box[name][end] for name in self._names})
        low, high = math.inf, -math.inf
        queue = deque([(self._box, 0)])
        while queue:
            box, depth = queue.popleft()
            try:
                value, _ = self._evaluate(box)
            except UndefinedError as error:
                cuts = dict(self._cuts(box))
                if not cuts:
                    raise
                if self._n_steps > _MAX_STEPS:
                    raise UndefinedError(f"it cannot be ruled out that {error}") from None
                self._probe(box, {name: cut[0] for name, cut in cuts.items()})
                name = list(cuts)[depth % len(cuts)]
                queue.append((box | {name: (box[name][0], cuts[name][0])}, depth + 1))
                queue.append((box | {name: (cuts[name][1], box[name][1])}, depth + 1))
            else:
                low, high = min(low, value[0]), max(high, value[1])
        return low, high

    def _cuts(self, box: Box) -> Iterator[tuple[str, Interval]]:
        """For each input worth cutting, where its lower part ends and its upper part begins."""
        for name in self._names:
            low, high = box[name]
            if low == high:
                continue
            middle = _middle(low, high)
            if name in self._levels:
                values = self._levels[name]
                above = bisect.bisect_right(values, middle if low < middle < high else low)
                yield name, (values[above - 1], values[above])
            else:
                yield name, (middle, middle)

    def _probe(self, box: Box, point: Mapping[str, float]) -> None:
        """Raise on a real failure: with the repeated inputs fixed, nothing is overestimated."""
        box = box | {name: (value, value) for name, value in point.items()}
        _, last_operand = self._evaluate(box)
        if self._nodes[-1] is Operator.DIVIDE:
            # A divisor that changes sign passes zero, unless it jumps there between levels.
            piece = tuple(box[name] for name in self._names if name in self._levels)
            is_positive = last_operand[0] > 0
            if self._divisor_signs.setdefault(piece, is_positive) != is_positive:
                raise UndefinedError(ZERO_DIVISOR)

    def _evaluate(self, box: Box) -> tuple[Interval, Interval]:
        """The enclosures of the last operator's result and of its last operand."""
        self._n_steps += len(self._nodes)
        stack: list[Interval] = []
        for node in self._nodes:
            if isinstance(node, Operator):
                operands = stack[-node.arity :]
                stack[-node.arity :] = [apply(node, operands)]
            else:
                stack.append(box[node] if isinstance(node, str) else (node, node))
        return stack[0], operands[-1]


def _middle(low: float, high: float) -> float:
    """Zero if it is inside, since signs change there; else the middle on a log scale if any."""
    if low < 0 < high:
        return 0.0
    if low == 0 or high == 0:
        return (low + high) / 2
    return min(max(math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low), low), high)


class UndefinedError(ArithmeticError):
    """Some values within the operands' intervals give no finite result. The message says why."""


def apply(op: Operator, operands: list[Interval]) -> Interval:
    """A finite enclosure of the operator's results, or else ``UndefinedError``.

    Rounding is monotone for + - * / and sqrt, so their ends need no margin, and ``sqrt(x - 1)``
    stays defined from exactly 1.
    """
    try:
        low, high = result = _RULES[op](*operands)
    except OverflowError:
        low = high = math.inf
    if low == -math.inf or high == math.inf:
        raise UndefinedError("a value overflows")
    return result


def _widened(low: float, high: float) -> Interval:
    return (
        low if low in _EXACT else low - _N_ULPS * math.ulp(low),
        high if high in _EXACT else high + _N_ULPS * math.ulp(high),
    )


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _divide(a: Interval, b: Interval) -> Interval:
    if b[0] <= 0 <= b[1]:
        raise UndefinedError(ZERO_DIVISOR)
    corners = a[0] / b[0], a[0] / b[1], a[1] / b[0], a[1] / b[1]
    return min(corners), max(corners)


def _power(base: Interval, exponent: Interval) -> Interval:
    is_whole = exponent[0] == exponent[1] and exponent[0].is_integer()
    if base[0] < 0 and not is_whole:
        raise UndefinedError("a negative value is raised to a fractional power")
    if exponent[0] < 0 and base[0] <= 0 <= base[1]:
        raise UndefinedError("zero is raised to a negative power")
    if is_whole and exponent[0] % 2 == 0:
        base = _abs(base)
    # What is left is monotone in each operand, so its extremes lie at the corners.
    corners = [math.pow(x, y) for x in base for y in exponent]
    return _widened(min(corners), max(corners))


def _sqrt(a: Interval) -> Interval:
    if a[0] < 0:
        raise UndefinedError("a square root's argument goes below zero")
    return math.sqrt(a[0]), math.sqrt(a[1])


def _log(a: Interval) -> Interval:
    if a[0] <= 0:
        raise UndefinedError("a logarithm's argument reaches zero or less")
    return _widened(math.log(a[0]), math.log(a[1]))


def _abs(a: Interval) -> Interval:
    return max(0.0, a[0], -a[1]), max(-a[0], a[1])


def _square(a: Interval) -> Interval:
    low, high = _abs(a)
    return low * low, high * high


_RULES: dict[Operator, Callable[..., Interval]] = {
    Operator.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Operator.SUBTRACT: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Operator.MULTIPLY: _multiply,
    Operator.DIVIDE: _divide,
    Operator.NEGATE: lambda a: (-a[1], -a[0]),
    Operator.POWER: _power,
    Operator.SQRT: _sqrt,
    Operator.LOG: _log,
    Operator.ABS: _abs,
    Operator.EXP: lambda a: _widened(math.exp(a[0]), math.exp(a[1])),
    Operator.SQUARE: _square,
}
