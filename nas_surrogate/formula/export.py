"""An expression as LaTeX, as MathML and as a sympy object, in the order that it was written."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element

from nas_surrogate.formula.expression import Expression, constant_text
from nas_surrogate.formula.operators import Operator, Precedence

if TYPE_CHECKING:
    import sympy

MINUS = "\N{MINUS SIGN}"
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {chr(code): " " for code in (*range(32), 127)}
)


class _Piece(NamedTuple):
    latex: str
    precedence: Precedence


def to_latex(expression: Expression) -> str:
    """LaTeX for math mode. Column names are escaped text, never commands or Greek letters."""
    return _typeset(expression, lambda name: name.translate(_LATEX_ESCAPES))


def to_mathml(expression: Expression) -> list[Element]:
    """The children of a ``math`` element. Outer sums and products are flat, to break lines at."""
    from latex2mathml.converter import convert_to_element

    # The converter sees a number for each name, so that it cannot take one for markup.
    names = expression.inputs
    [row] = convert_to_element(_typeset(expression, lambda name: str(names.index(name))))
    for item in row.iter():
        if item.text:
            item.text = names[int(item.text)] if item.tag == "mtext" else html.unescape(item.text)
    if row[0].tag == "mo":
        row[0].set("form", "prefix")
    return list(row)


def _typeset(expression: Expression, spell: Callable[[str], str]) -> str:
    return expression.fold(
        _constant, lambda name: _Piece(rf"\text{{{spell(name)}}}", Precedence.ATOM), _operation
    ).latex


def _constant(value: float) -> _Piece:
    text, precedence = constant_text(value)
    digits, _, exponent = text.partition("e")
    if exponent:
        return _Piece(rf"{digits} \times 10^{{{int(exponent)}}}", Precedence.PRODUCT)
    return _Piece(text, precedence)


def _operation(op: Operator, operands: list[_Piece]) -> _Piece:
    parts = [
        rf"\left({piece.latex}\right)" if _needs_brackets(op, index, piece) else piece.latex
        for index, piece in enumerate(operands)
    ]
    # Typeset, these two bind like a power: tighter than a product, yet in brackets as a base.
    precedence = Precedence.POWER if op in (Operator.DIVIDE, Operator.SQUARE) else op.precedence
    return _Piece(op.latex.format(*parts), precedence)


def _needs_brackets(op: Operator, index: int, operand: _Piece) -> bool:
    # A fraction bar and a raised exponent group their contents already.
    if op is Operator.DIVIDE or (op is Operator.POWER and index == 1):
        return False
    follows_operator = index == 1 or op is Operator.NEGATE
    is_loose = operand.precedence < op.operand_precedences[index]
    return is_loose or (follows_operator and operand.latex.startswith("-"))


def to_sympy(expression: Expression) -> sympy.Expr:
    """The expression as written, with ``sympy.Symbol(name)`` for each column."""
    import sympy  # It is slow to import.

    functions: dict[Operator, Callable[..., sympy.Expr]] = {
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

    def constant(value: float) -> sympy.Expr:
        is_whole = value.is_integer() and abs(value) < 2**53
        return sympy.Integer(int(value)) if is_whole else sympy.Float(value)

    # Left to itself, sympy would cancel x/x and try to write out 9^9^9^9 in full.
    with sympy.evaluate(False):
        return expression.fold(constant, sympy.Symbol, lambda op, args: functions[op](*args))
