"""The expression type: its structure, its text and its value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate.formula.operators import FUNCTIONS, Operator, Precedence

Node: TypeAlias = float | str | Operator
T = TypeVar("T")

BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# Intermediate results of this many rows stay in the CPU's cache.
_BLOCK_ROWS = 16_384


@dataclass(frozen=True, repr=False)
class Expression:
    """An immutable formula over named columns. ``parser.parse`` builds one from its ``str()``.

    Attributes:
        nodes: Constants (floats), column names (strings) and operators, in postfix order, which
            lets every walk be a loop: a sum of a thousand terms needs no recursion.

    Example:
        >>> str(Expression(("lr", Operator.LOG, 2.0, Operator.MULTIPLY)))
        'log(lr)*2'
    """

    nodes: tuple[Node, ...]

    def __post_init__(self) -> None:
        nodes: list[Node] = []
        n_values = 0
        for node in self.nodes:
            n_values += 1 - node.arity if isinstance(node, Operator) else 1
            if n_values < 1:
                raise ValueError(f"{node!r} lacks an operand: list the nodes in postfix order.")
            if node is Operator.NEGATE and isinstance(nodes[-1], float):
                # "-2" must stand for one expression only, or text would not round-trip.
                nodes[-1] = -nodes[-1]
            else:
                nodes.append(_checked(node))
        if n_values != 1:
            raise ValueError(f"The nodes must make one expression, but they make {n_values}.")
        object.__setattr__(self, "nodes", tuple(nodes))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that it reads, in order of first use."""
        return tuple(dict.fromkeys(node for node in self.nodes if isinstance(node, str)))

    def fold(
        self,
        constant: Callable[[float], T],
        column: Callable[[str], T],
        apply: Callable[[Operator, list[T]], T],
    ) -> T:
        """Reduce the expression from its leaves up, with one function per kind of node."""
        stack: list[T] = []
        for node in self.nodes:
            if isinstance(node, Operator):
                stack[-node.arity :] = [apply(node, stack[-node.arity :])]
            else:
                stack.append(column(node) if isinstance(node, str) else constant(node))
        return stack[0]

    def evaluate(self, table: Table) -> Floats:
        """One value per row: NaN where an input, or any step on the way, is not finite."""
        columns, n_rows = read_columns(table, self.inputs)
        result = np.empty(n_rows)
        with np.errstate(all="ignore"):
            for start in range(0, n_rows, _BLOCK_ROWS):
                rows = slice(start, start + _BLOCK_ROWS)
                self._evaluate_into(result[rows], {k: v[rows] for k, v in columns.items()})
        return result

    def _evaluate_into(self, result: Floats, columns: Mapping[str, Floats]) -> None:
        defined = np.ones(len(result), dtype=bool)

        def apply(op: Operator, operands: list[Any]) -> Any:
            # Only these can turn a failed step back into a number: 1/inf, nan^0, exp(-inf).
            if op in (Operator.DIVIDE, Operator.POWER, Operator.EXP):
                for operand in operands:
                    finite = np.isfinite(operand)
                    if not finite.all():
                        np.logical_and(defined, finite, out=defined)
            return op.compute(*operands)

        result[:] = self.fold(np.float64, columns.__getitem__, apply)
        result[~(defined & np.isfinite(result))] = np.nan

    def __str__(self) -> str:
        return self.fold(constant_text, _column_text, _operation_text)[0]

    def __repr__(self) -> str:
        return f"<Expression {self}>"


def _checked(node: Node) -> Node:
    if isinstance(node, Operator):
        return node
    if isinstance(node, str):
        if not node:
            raise ValueError("A column name cannot be empty.")
        return str(node)
    if not math.isfinite(node):
        raise ValueError(f"A constant must be finite, but got {node!r}.")
    return float(node)


def constant_text(value: float) -> tuple[str, Precedence]:
    """The shortest text that reads back as exactly ``value``, and how tightly it binds."""
    text = repr(value).removesuffix(".0")
    return text, Precedence.SIGN if text.startswith("-") else Precedence.ATOM


def _column_text(name: str) -> tuple[str, Precedence]:
    if BARE_NAME.fullmatch(name) and name not in FUNCTIONS:
        return name, Precedence.ATOM
    return "`" + name.replace("`", "``") + "`", Precedence.ATOM


def _operation_text(op: Operator, operands: list[tuple[str, Precedence]]) -> tuple[str, Precedence]:
    texts = [
        text if precedence >= needed else f"({text})"
        for (text, precedence), needed in zip(operands, op.operand_precedences, strict=True)
    ]
    if op is Operator.POWER and operands[1][1] is Precedence.POWER:
        texts[1] = f"({texts[1]})"  # Readers, and languages, disagree on what a^b^c means.
    if op.precedence is Precedence.ATOM:
        return f"{op.symbol}({texts[0]})", op.precedence
    if op.arity == 1:
        return op.symbol + texts[0], op.precedence
    separator = f" {op.symbol} " if op.precedence is Precedence.SUM else op.symbol
    return separator.join(texts), op.precedence
