"""Where a typeset formula needs brackets, which is the same in every notation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from nas_surrogate.formula.expression import Expression, constant_text
from nas_surrogate.formula.operators import Operator, Precedence

T = TypeVar("T")


class _Piece(NamedTuple, Generic[T]):
    markup: T
    precedence: Precedence
    starts_with_minus: bool


def typeset(
    expression: Expression,
    *,
    number: Callable[[str, int | None], T],
    column: Callable[[str], T],
    bracket: Callable[[T], T],
    apply: Callable[[Operator, list[T]], T],
) -> T:
    """Build an expression's markup from its leaves up.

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
