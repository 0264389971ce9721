"""An expression as LaTeX, in the order that it was written."""

from __future__ import annotations

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.typesetting import typeset

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {chr(code): " " for code in (*range(32), 127)}
)


def to_latex(expression: Expression) -> str:
    """LaTeX for math mode. Column names are escaped text, never commands or Greek letters."""
    return typeset(
        expression,
        number=_number,
        column=lambda name: rf"\text{{{name.translate(_ESCAPES)}}}",
        bracket=lambda text: rf"\left({text}\right)",
        apply=lambda op, operands: op.latex.format(*operands),
    )


def _number(digits: str, exponent: int | None) -> str:
    return digits if exponent is None else rf"{digits} \times 10^{{{exponent}}}"
