"""Boosted trees as a surrogate: stored as JSON, evaluated with numpy alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import check_number, check_record, check_text, wrong_field
from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card, Surrogate

_BLOCK_ROWS = 512
_NODE_FIELDS = ("term", "number", "left", "unknown_left")


def evaluate_terms(terms: Sequence[Expression], table: Table) -> Floats:
    """The matrix that trees split on: a column per term, NaN where it is unknown."""
    columns, _ = read_columns(table, dict.fromkeys(n for term in terms for n in term.inputs))
    return np.array(
        [columns[t.inputs[0]] if len(t.nodes) == 1 else t.evaluate(columns) for t in terms]
    ).T


class TreeEnsemble(Surrogate):
    """A sum of regression trees. An input that is NaN counts as unknown and is no error.

    Args:
        terms: The expressions that the trees split on. Most are one column's name.
        base: The prediction before any tree is added.
        roots: The index of each tree's first node.
        nodes: Four equally long lists. ``term`` indexes ``terms``, or is -1 at a leaf. ``number``
            is a leaf's value or a split's threshold. Values up to the threshold go to the node
            ``left`` and greater ones to the next. Unknown ones go left if ``unknown_left`` is 1.
        card: What it predicts.
    """

    kind = "trees"
    accepts_unknown = True

    def __init__(
        self,
        terms: Sequence[str],
        base: float,
        roots: Sequence[int],
        nodes: Mapping[str, Sequence[float]],
        card: Card,
    ) -> None:
        if not isinstance(terms, list | tuple) or not terms:
            raise wrong_field("terms", "a list of expressions", terms)
        self.card = card
        self._terms = [parse(check_text("Each term", term)) for term in terms]
        if not all(term.inputs for term in self._terms):
            raise wrong_field("terms", "expressions that each read a column", terms)
        self._inputs = tuple(dict.fromkeys(n for term in self._terms for n in term.inputs))
        self._base = check_number("base", base)
        check_record("nodes", nodes, required=_NODE_FIELDS)
        self._number = _numbers("nodes.number", nodes["number"], None)
        n_nodes = len(self._number)
        self._roots = _indices("roots", roots, None, 0, n_nodes)
        self._term = _indices("nodes.term", nodes["term"], n_nodes, -1, len(terms))
        self._left = _indices("nodes.left", nodes["left"], n_nodes, 0, max(n_nodes - 1, 1))
        self._unknown_left = _indices("nodes.unknown_left", nodes["unknown_left"], n_nodes, 0, 2)

        # Leaves lead to themselves, so that all trees can be walked together, level by level.
        own = np.arange(n_nodes)
        self._is_leaf = self._term < 0
        if (self._left <= own)[~self._is_leaf].any():
            raise ValueError("nodes.left must point to a later node, but a tree has a loop.")
        self._next = np.where(self._is_leaf, own, self._left)
        self._threshold = np.where(self._is_leaf, np.inf, self._number)
        self._column = np.maximum(self._term, 0) + len(terms) * self._unknown_left

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""
        return self._inputs

    def predict(self, table: Table) -> Floats:
        """One prediction per row."""
        values = evaluate_terms(self._terms, table)
        result = np.empty(len(values))
        for start in range(0, len(values), _BLOCK_ROWS):
            result[start : start + _BLOCK_ROWS] = self._walk(values[start : start + _BLOCK_ROWS])
        return self._base + result

    def _walk(self, values: Floats) -> Floats:
        # Two copies of each term: in the first, unknown goes right; in the second, left.
        values = np.hstack([np.where(np.isnan(values), v, values) for v in (np.inf, -np.inf)])
        row_starts = np.arange(len(values))[:, None] * values.shape[1]
        node = np.tile(self._roots, (len(values), 1))
        while not self._is_leaf[node].all():
            value = values.take(row_starts + self._column[node])
            node = self._next[node] + (value > self._threshold[node])
        return self._number[node].sum(axis=1)

    def __str__(self) -> str:
        return f"{len(self._roots)} boosted trees over {', '.join(map(str, self._terms))}"

    def __repr__(self) -> str:
        return f"<TreeEnsemble {self.card.name!r}: {len(self._roots)} trees>"

    def _body(self) -> dict[str, Any]:
        arrays = (self._term, self._number, self._left, self._unknown_left)
        return {
            "terms": [str(term) for term in self._terms],
            "base": self._base,
            "roots": self._roots.tolist(),
            "nodes": {name: a.tolist() for name, a in zip(_NODE_FIELDS, arrays, strict=True)},
        }

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("terms", "base", "roots", "nodes"))
        return cls(card=card, **body)


def _numbers(name: str, values: object, length: int | None) -> Floats:
    if isinstance(values, list) and values and all(type(v) in (int, float) for v in values):
        with suppress(OverflowError):
            array = np.array(values, dtype=np.float64)
            if np.isfinite(array).all() and length in (None, len(array)):
                return array
    raise wrong_field(name, f"a list of {length or 'one or more'} finite numbers", values)


def _indices(
    name: str, values: object, length: int | None, low: int, end: int
) -> NDArray[np.int64]:
    array = _numbers(name, values, length)
    if ((array < low) | (array >= end) | (array % 1 != 0)).any():
        raise wrong_field(name, f"whole numbers from {low} to {end - 1}", values)
    return array.astype(np.int64)
