"""The surrogate that has one formula for each dataset or device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self, cast

import numpy as np

from nas_surrogate.formula.columns import Floats, Table, find_values, has_column, read_labels
from nas_surrogate.formula.fields import check_mapping, check_record, check_text, wrong_field
from nas_surrogate.formula.formula import Formula
from nas_surrogate.formula.surrogate import Card, Surrogate, from_document

_SEPARATOR = ", "


class GroupedFormula(Surrogate):
    """Predicts each row with the formula of its group.

    Attributes:
        column: The column that names each row's group, or several with commas between.
        formulas: By group. Each can be saved and used alone.
        fallback: For a row of another group, or a table without that column.
    """

    kind = "grouped"
    column: str
    formulas: Mapping[str, Formula]
    fallback: Formula | None

    def __init__(
        self, column: str, formulas: Mapping[str, Formula], fallback: Formula | None, card: Card
    ) -> None:
        if not formulas:
            raise wrong_field("formulas", "one or more formulas by group", formulas)
        self.column = check_text("column", column)
        self.formulas = dict(formulas)
        self.fallback = fallback
        self.card = card

    @property
    def inputs(self) -> tuple[str, ...]:
        """The numeric columns that ``predict`` reads."""
        members = [*self.formulas.values(), *filter(None, [self.fallback])]
        return tuple(dict.fromkeys(name for formula in members for name in formula.inputs))

    def predict(self, table: Table) -> Floats:
        """One prediction per row, in the target's own units; NaN if its group has no formula."""
        names = [self.column] if has_column(table, self.column) else self.column.split(_SEPARATOR)
        labels = np.array("")
        if all(has_column(table, name) for name in names):
            labels = read_labels(find_values(table, names[0]))
            for name in names[1:]:
                own = read_labels(find_values(table, name))
                labels = np.char.add(np.char.add(labels, _SEPARATOR), own)
        by_key = {_key(label): formula for label, formula in self.formulas.items()}
        chosen = {x: by_key.get(_key(x), self.fallback) for x in np.unique(labels).tolist()}
        if chosen and not any(chosen.values()):
            found = f"a row has {min(chosen)!r}" if min(chosen) else "the table has no such column"
            raise ValueError(
                f"{self.card.name!r} has a formula for each {self.column!r} of "
                f"{', '.join(self.formulas)[:500]}, but {found}. Use one of its .formulas instead."
            )
        result = np.full(labels.shape or 1, np.nan)
        for label, formula in chosen.items():
            if formula is not None:
                result = np.where(labels == label, formula.predict(table), result)
        return result

    def __str__(self) -> str:
        lines = [f"{label}: {formula}" for label, formula in self.formulas.items()]
        return "\n".join([*lines, *([f"otherwise: {self.fallback}"] if self.fallback else [])])

    def __repr__(self) -> str:
        return f"<GroupedFormula {self.card.name!r}: {len(self.formulas)} by {self.column}>"

    def _body(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "formulas": {label: _to_json(formula) for label, formula in self.formulas.items()},
            "fallback": self.fallback and _to_json(self.fallback),
        }

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("column", "formulas", "fallback"))
        members = check_mapping("formulas", body["formulas"])
        fallback = None if body["fallback"] is None else _from_json(body["fallback"])
        return cls(body["column"], {k: _from_json(v) for k, v in members.items()}, fallback, card)


def _key(label: str) -> str:
    """A column of whole numbers turns to floats once it has a gap."""
    return _SEPARATOR.join(part.strip().removesuffix(".0") for part in label.split(_SEPARATOR))


def _to_json(formula: Formula) -> dict[str, Any]:
    return {"card": asdict(formula.card), "model": formula._body()}


def _from_json(record: Any) -> Formula:
    check_record("Each formula", record, required=("card", "model"))
    return cast(Formula, from_document({**record, "kind": Formula.kind}, {Formula.kind: Formula}))
