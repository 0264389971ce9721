"""An expression as MathML, which browsers typeset with no script."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.typesetting import typeset

Row = list[Element]

MINUS = "\N{MINUS SIGN}"

_INFIX = {Operator.ADD: "+", Operator.SUBTRACT: MINUS, Operator.MULTIPLY: "\N{DOT OPERATOR}"}
_NAMED = {Operator.LOG: "ln", Operator.EXP: "exp"}


def to_mathml(expression: Expression) -> Row:
    """The children of a ``math`` element. Outer sums and products are flat, to break lines at."""
    return typeset(expression, number=_number, column=_column, bracket=_fenced, apply=_operation)


def _number(digits: str, exponent: int | None) -> Row:
    row = [_token("mn", digits.replace("-", MINUS))]
    if exponent is not None:
        power = _layout("msup", [_token("mn", "10")], _number(str(exponent), None))
        row += [_token("mo", "\N{MULTIPLICATION SIGN}"), *power]
    return row


def _column(name: str) -> Row:
    return [_token("mtext", name)]


def _operation(op: Operator, operands: list[Row]) -> Row:
    first = operands[0]
    if op in _INFIX:
        return [*first, _token("mo", _INFIX[op]), *operands[1]]
    if op in _NAMED:
        return [_token("mi", _NAMED[op]), *_fenced(first)]
    if op is Operator.NEGATE:
        return [_token("mo", MINUS, form="prefix"), *first]
    if op is Operator.ABS:
        return _fenced(first, "||")
    if op is Operator.SQUARE:
        is_single = len(first) == 1 and first[0].tag == "mtext"
        return _layout("msup", first if is_single else _fenced(first), [_token("mn", "2")])
    tags = {Operator.DIVIDE: "mfrac", Operator.POWER: "msup", Operator.SQRT: "msqrt"}
    return _layout(tags[op], *operands)


def _fenced(row: Row, fences: str = "()") -> Row:
    return [_grouped([_token("mo", fences[0]), *row, _token("mo", fences[1])])]


def _layout(tag: str, *rows: Row) -> Row:
    layout = Element(tag)
    layout.extend([_grouped(row) for row in rows])
    return [layout]


def _grouped(row: Row) -> Element:
    group = Element("mrow")
    group.extend(row)
    return group


def _token(tag: str, text: str, **attributes: str) -> Element:
    token = Element(tag, attributes)
    token.text = text
    return token
