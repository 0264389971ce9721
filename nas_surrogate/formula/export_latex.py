"""An expression as LaTeX, in the order that it was written."""

from __future__ import annotations

from nas_surrogate.formula.expression import Expression, constant_text
from nas_surrogate.formula.operators import Operator, Precedence

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {chr(code): " " for code in range(32)}
)


def to_latex(expression: Expression) -> str:
    """LaTeX for math mode. Column names are escaped text, never commands or Greek letters."""
    return expression.fold(_constant, _column, _operation)[0]


def _constant(value: float) -> tuple[str, Precedence]:
    text, precedence = constant_text(value)
    mantissa, _, exponent = text.partition("e")
    if exponent:
        return rf"{mantissa} \times 10^{{{int(exponent)}}}", Precedence.PRODUCT
    return text, precedence


def _column(name: str) -> tuple[str, Precedence]:
    return rf"\text{{{name.translate(_ESCAPES)}}}", Precedence.ATOM


def _operation(op: Operator, operands: list[tuple[str, Precedence]]) -> tuple[str, Precedence]:
    texts = []
    for index, (text, precedence) in enumerate(operands):
        # A fraction bar and a raised exponent group their contents already.
        grouped = op is Operator.DIVIDE or (op is Operator.POWER and index == 1)
        follows_operator = index == 1 or op is Operator.NEGATE
        loose = precedence < op.operand_precedences[index]
        if not grouped and (loose or (follows_operator and text.startswith("-"))):
            text = rf"\left({text}\right)"
        texts.append(text)
    # Typeset, these two bind like a power: tighter than a product, yet in brackets as a base.
    like_power = op in (Operator.DIVIDE, Operator.SQUARE)
    return op.latex.format(*texts), Precedence.POWER if like_power else op.precedence
