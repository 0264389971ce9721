"""Formula text to an expression. The text is matched against the operator table, never run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from nas_surrogate.formula.expression import BARE_NAME, Expression, Node
from nas_surrogate.formula.operators import FUNCTIONS, INFIX, Operator, Precedence

MAX_CHARACTERS = 100_000
MAX_NESTING = 200

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
    rf"|(?P<name>{BARE_NAME.pattern})"
    r"|(?P<quoted>`(?:[^`]|``)++`)"
    r"|(?P<symbol>\*\*|[-+*/^()])"
    r"|(?P<other>\S)"
)
_QUOTING = "Put a column name with other characters than A-Z, 0-9 and _ in backticks: `conv.k`."
_HINTS = {
    ".": f"Formulas have no attributes. {_QUOTING}",
    ",": "Functions take one argument, and decimals are written with a point.",
    "`": "A quoted column name needs at least one character and a closing backtick.",
}


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse(text: str) -> Expression:
    """Read a formula.

    Args:
        text: Numbers, column names, brackets, ``+ - * / ^`` (or ``**``) and the functions
            ``sqrt``, ``log``, ``abs``, ``exp`` and ``square``. A name that is not a plain
            identifier goes in backticks.

    Raises:
        ValueError: If the text is anything else. The message gives the position.

    Example:
        >>> parse("log(`batch size`) / lr**2").inputs
        ('batch size', 'lr')
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The formula has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}."
        )
    return _FormulaParser(text).read()


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text):
        spelling = "^" if match.group() == "**" else match.group()
        yield _Token(str(match.lastgroup), spelling, match.start())
    while True:
        yield _Token("end", "", len(text))


class _FormulaParser:
    """Precedence climbing, which meets the nodes in postfix order."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _tokens(text)
        self._next = next(self._tokens)
        self._nodes: list[Node] = []

    def read(self) -> Expression:
        self._expression(Precedence.SUM, nesting=0)
        if self._next.kind != "end":
            raise self._unexpected(self._next, "an operator")
        return Expression(tuple(self._nodes))

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _expression(self, loosest: int, nesting: int) -> None:
        if nesting > MAX_NESTING:
            raise self._error(self._next, f"The nesting passes the limit of {MAX_NESTING} levels")
        self._operand(nesting)
        while (op := INFIX.get(self._next.text)) and op.precedence >= loosest:
            self._take()
            self._expression(op.operand_precedences[1], nesting + 1)
            self._nodes.append(op)

    def _operand(self, nesting: int) -> None:
        token = self._take()
        if token.kind == "number":
            if math.isinf(float(token.text)):
                raise self._error(token, "A number is too large for a 64-bit float")
            self._nodes.append(float(token.text))
        elif token.kind == "quoted":
            self._nodes.append(token.text[1:-1].replace("``", "`"))
        elif token.text in FUNCTIONS:
            if self._next.text != "(":
                hint = f"Write {token.text}(x), or `{token.text}` for a column of that name."
                raise self._error(token, f"The function {token.text} has no argument", hint)
            self._operand(nesting)
            self._nodes.append(FUNCTIONS[token.text])
        elif token.kind == "name":
            if self._next.text == "(":
                hint = f"The functions are {', '.join(FUNCTIONS)}; a product needs its *."
                raise self._error(token, f"Unknown function {token.text[:40]!r}", hint)
            self._nodes.append(token.text)
        elif token.text in ("-", "+"):
            self._expression(Precedence.SIGN, nesting + 1)
            if token.text == "-":
                self._nodes.append(Operator.NEGATE)
        elif token.text == "(":
            self._expression(Precedence.SUM, nesting + 1)
            if self._next.text != ")":
                raise self._unexpected(self._next, "an operator or ')'")
            self._take()
        else:
            raise self._unexpected(token, "a number, a column or '('")

    def _unexpected(self, token: _Token, expected: str) -> ValueError:
        found = "the end" if token.kind == "end" else repr(token.text[:40])
        hint = _HINTS.get(token.text, _QUOTING if token.kind in ("other", "name") else "")
        return self._error(token, f"Expected {expected} but found {found}", hint)

    def _error(self, token: _Token, problem: str, hint: str = "") -> ValueError:
        near = self._text[max(token.offset - 20, 0) : token.offset + 20]
        return ValueError(
            f"{problem} at character {token.offset + 1} of the formula, "
            f"near {near!r}. {hint}".rstrip()
        )
