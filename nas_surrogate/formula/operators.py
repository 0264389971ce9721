"""The operators that a formula may use: the one table behind parsing, printing and export."""

from __future__ import annotations

import operator
from collections.abc import Callable
from enum import Enum, IntEnum
from typing import Any

import numpy as np


class Precedence(IntEnum):
    """How tightly a piece of a formula holds together, loosest first."""

    SUM = 1
    PRODUCT = 2
    SIGN = 3
    POWER = 4
    ATOM = 5


class Operator(Enum):
    """An operation on one or two values.

    Attributes:
        symbol: Its spelling in formula text.
        arity: The number of operands.
        precedence: ``ATOM`` for those written as calls.
        compute: The operation on numpy values.
        latex: A format string with one field per operand.
    """

    # Released pickles find a member by its value, so these values must stay as they are.
    ADD = ("+", 2, Precedence.SUM, np.add, "{} + {}")
    SUBTRACT = ("-", 2, Precedence.SUM, np.subtract, "{} - {}")
    MULTIPLY = ("*", 2, Precedence.PRODUCT, np.multiply, r"{} \cdot {}")
    DIVIDE = ("/", 2, Precedence.PRODUCT, np.divide, r"\frac{{{}}}{{{}}}")
    NEGATE = ("-", 1, Precedence.SIGN, np.negative, "-{}")
    # Before numpy 2, only ** has the quick paths for exponents such as 2 and 0.5.
    POWER = ("^", 2, Precedence.POWER, operator.pow, "{}^{{{}}}")
    SQRT = ("sqrt", 1, Precedence.ATOM, np.sqrt, r"\sqrt{{{}}}")
    LOG = ("log", 1, Precedence.ATOM, np.log, r"\ln\left({}\right)")
    ABS = ("abs", 1, Precedence.ATOM, np.abs, r"\left|{}\right|")
    EXP = ("exp", 1, Precedence.ATOM, np.exp, r"\exp\left({}\right)")
    SQUARE = ("square", 1, Precedence.ATOM, np.square, r"\left({}\right)^{{2}}")

    def __init__(
        self,
        symbol: str,
        arity: int,
        precedence: Precedence,
        compute: Callable[..., Any],
        latex: str,
    ) -> None:
        self.symbol = symbol
        self.arity = arity
        self.precedence = precedence
        self.compute = compute
        self.latex = latex

    def __repr__(self) -> str:
        return f"Operator.{self.name}"

    @property
    def operand_precedences(self) -> tuple[int, ...]:
        """For each operand, the loosest precedence that needs no brackets."""
        if self.precedence is Precedence.ATOM:
            return (Precedence.SUM,)
        if self is Operator.NEGATE:
            return (Precedence.SIGN,)
        if self is Operator.POWER:
            return (Precedence.ATOM, Precedence.SIGN)
        # Float arithmetic is not associative, so even a + (b + c) keeps its brackets.
        return (self.precedence, self.precedence + 1)


INFIX = {op.symbol: op for op in Operator if op.arity == 2}
FUNCTIONS = {op.symbol: op for op in Operator if op.precedence is Precedence.ATOM}
