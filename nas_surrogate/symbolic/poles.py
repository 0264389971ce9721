"""Whether a formula is finite and defined everywhere within its inputs' ranges.

Interval arithmetic never misses a pole, but it overestimates when an input occurs twice: to it,
``x - x`` is not zero. So where an operator seems to fail, the ranges of the repeated inputs below
it are cut into boxes until each box is safe, a real failure shows, or the effort is spent.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.intervals import ZERO_DIVISOR, Interval, UndefinedError, apply

Box: TypeAlias = dict[str, Interval]
Levels: TypeAlias = Mapping[str, Sequence[float]]

# The effort for one doubtful operator, in nodes evaluated: a few milliseconds.
_MAX_STEPS = 4_000
_NO_LEVELS: Levels = MappingProxyType({})


def find_pole(
    expression: Expression, ranges: Mapping[str, Interval], *, levels: Levels = _NO_LEVELS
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
        _enclose(expression, ranges, levels)
    except UndefinedError as error:
        return str(error)
    return None


def bounds(expression: Expression, ranges: Mapping[str, Interval]) -> Interval:
    """An interval that holds all its values within the ranges; infinite if it may have a pole."""
    try:
        return _enclose(expression, ranges, _NO_LEVELS)
    except UndefinedError:
        return -math.inf, math.inf


def _enclose(expression: Expression, ranges: Mapping[str, Interval], levels: Levels) -> Interval:
    levels = {
        name: sorted(map(float, levels[name])) for name in expression.inputs if name in levels
    }
    box = {name: _checked_range(name, ranges, levels) for name in expression.inputs}
    stack: list[Interval] = []
    starts: list[int] = []  # Where the operand of each entry of the stack begins in the nodes.
    for position, node in enumerate(expression.nodes):
        if not isinstance(node, Operator):
            stack.append(box[node] if isinstance(node, str) else (node, node))
            starts.append(position)
            continue
        if node.arity == 2:
            starts.pop()
        try:
            value = apply(node, stack[-node.arity :])
        except UndefinedError:
            value = _Subdivision(expression.nodes[starts[-1] : position + 1], box, levels).enclose()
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
            if isinstance(node, str):
                stack.append(box[node])
            elif isinstance(node, float):
                stack.append((node, node))
            else:
                operands = stack[-node.arity :]
                stack[-node.arity :] = [apply(node, operands)]
        return stack[0], operands[-1]


def _middle(low: float, high: float) -> float:
    """Zero if it is inside, since signs change there; else the middle on a log scale if any."""
    if low < 0 < high:
        return 0.0
    if low == 0 or high == 0:
        return (low + high) / 2
    return min(max(math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low), low), high)
