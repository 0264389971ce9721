"""An expression as a sympy object. Importing this module imports sympy."""

from __future__ import annotations

from collections.abc import Callable

import sympy

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator

_FUNCTIONS: dict[Operator, Callable[..., sympy.Expr]] = {
    Operator.ADD: sympy.Add,
    Operator.SUBTRACT: lambda left, right: left - right,
    Operator.MULTIPLY: sympy.Mul,
    Operator.DIVIDE: lambda left, right: left / right,
    Operator.NEGATE: lambda value: -value,
    Operator.POWER: sympy.Pow,
    Operator.SQRT: sympy.sqrt,
    Operator.LOG: sympy.log,
    Operator.ABS: sympy.Abs,
    Operator.EXP: sympy.exp,
    Operator.SQUARE: lambda value: value**2,
}


def to_sympy(expression: Expression) -> sympy.Expr:
    """The expression as written, with ``sympy.Symbol(name)`` for each column."""
    # Left to itself, sympy would cancel x/x and try to write out 9^9^9^9 in full.
    with sympy.evaluate(False):
        return expression.fold(_constant, sympy.Symbol, lambda op, args: _FUNCTIONS[op](*args))


def _constant(value: float) -> sympy.Expr:
    whole = value.is_integer() and abs(value) < 2**53
    return sympy.Integer(int(value)) if whole else sympy.Float(value)
