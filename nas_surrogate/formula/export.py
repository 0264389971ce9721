"""An expression as LaTeX, as MathML and as a sympy object, in the order that it was written."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar
from xml.etree.ElementTree import Element

from nas_surrogate.formula.expression import Expression, constant_text
from nas_surrogate.formula.operators import Operator, Precedence

if TYPE_CHECKING:
    import sympy

T = TypeVar("T")


class _Piece(NamedTuple, Generic[T]):
    markup: T
    precedence: Precedence
    starts_with_minus: bool


def _typeset(
    expression: Expression,
    *,
    number: Callable[[str, int | None], T],
    column: Callable[[str], T],
    bracket: Callable[[T], T],
    apply: Callable[[Operator, list[T]], T],
) -> T:
    """Build an expression's markup from its leaves up. Brackets fall alike in every notation.

    Args:
        number: Sets a constant, given its signed digits and its power of ten if it has one.
        column: Sets a name.
        bracket: Puts an operand in brackets.
        apply: Sets an operation, whose operands have the brackets that they need.
    """

    def constant(value: float) -> _Piece[T]:
        text, precedence = constant_text(value)
        digits, _, exponent = text.partition("e")
        markup = number(digits, int(exponent) if exponent else None)
        return _Piece(markup, Precedence.PRODUCT if exponent else precedence, text.startswith("-"))

    def operation(op: Operator, operands: list[_Piece[T]]) -> _Piece[T]:
        needs = [_needs_brackets(op, index, piece) for index, piece in enumerate(operands)]
        parts = [
            bracket(piece.markup) if needed else piece.markup
            for piece, needed in zip(operands, needs, strict=True)
        ]
        # Typeset, these two bind like a power: tighter than a product, yet in brackets as a base.
        precedence = Precedence.POWER if op in (Operator.DIVIDE, Operator.SQUARE) else op.precedence
        opens_with_operand = op in (Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY)
        inherited = opens_with_operand and operands[0].starts_with_minus and not needs[0]
        return _Piece(apply(op, parts), precedence, op is Operator.NEGATE or inherited)

    def name(text: str) -> _Piece[T]:
        return _Piece(column(text), Precedence.ATOM, False)

    return expression.fold(constant, name, operation).markup


def _needs_brackets(op: Operator, index: int, operand: _Piece[T]) -> bool:
    # A fraction bar and a raised exponent group their contents already.
    if op is Operator.DIVIDE or (op is Operator.POWER and index == 1):
        return False
    follows_operator = index == 1 or op is Operator.NEGATE
    is_loose = operand.precedence < op.operand_precedences[index]
    return is_loose or (follows_operator and operand.starts_with_minus)


_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {chr(code): " " for code in (*range(32), 127)}
)


def to_latex(expression: Expression) -> str:
    """LaTeX for math mode. Column names are escaped text, never commands or Greek letters."""
    return _typeset(
        expression,
        number=_latex_number,
        column=lambda name: rf"\text{{{name.translate(_LATEX_ESCAPES)}}}",
        bracket=lambda text: rf"\left({text}\right)",
        apply=lambda op, operands: op.latex.format(*operands),
    )


def _latex_number(digits: str, exponent: int | None) -> str:
    return digits if exponent is None else rf"{digits} \times 10^{{{exponent}}}"


Row = list[Element]

MINUS = "\N{MINUS SIGN}"

_INFIX = {Operator.ADD: "+", Operator.SUBTRACT: MINUS, Operator.MULTIPLY: "\N{DOT OPERATOR}"}
_NAMED = {Operator.LOG: "ln", Operator.EXP: "exp"}


def to_mathml(expression: Expression) -> Row:
    """The children of a ``math`` element. Outer sums and products are flat, to break lines at."""
    return _typeset(
        expression,
        number=_mathml_number,
        column=lambda name: [_token("mtext", name)],
        bracket=_fenced,
        apply=_mathml_operation,
    )


def _mathml_number(digits: str, exponent: int | None) -> Row:
    row = [_token("mn", digits.replace("-", MINUS))]
    if exponent is not None:
        power = _layout("msup", [_token("mn", "10")], _mathml_number(str(exponent), None))
        row += [_token("mo", "\N{MULTIPLICATION SIGN}"), *power]
    return row


def _mathml_operation(op: Operator, operands: list[Row]) -> Row:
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
