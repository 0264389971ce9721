"""Interval arithmetic over the operator table.

Each rule encloses what ``Expression.evaluate`` can give for operands within its intervals.
Rounding is monotone for + - * / and sqrt, so their ends need no margin, and ``sqrt(x - 1)`` stays
defined from exactly 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from nas_surrogate.formula.operators import Operator

Interval: TypeAlias = tuple[float, float]

ZERO_DIVISOR = "a divisor reaches zero"

# numpy's vectorised exp, log and power can differ from the C library's by this many last places.
_N_ULPS = 8
_EXACT = (-1.0, 0.0, 1.0)


class UndefinedError(ArithmeticError):
    """Some values within the operands' intervals give no finite result. The message says why."""


def apply(op: Operator, operands: list[Interval]) -> Interval:
    """A finite enclosure of the operator's results, or else ``UndefinedError``."""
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
