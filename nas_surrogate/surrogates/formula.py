"""The surrogates that are closed formulas: one, or one for each dataset or device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import (
    check_choice,
    check_mapping,
    check_number,
    check_record,
    check_text,
    wrong_field,
)
from nas_surrogate._internal.columns import (
    Floats,
    Table,
    find_values,
    has_column,
    read_columns,
    read_labels,
)
from nas_surrogate.formula.export import to_latex, to_sympy
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card, Surrogate, read_card

if TYPE_CHECKING:
    import sympy

# For each link, the nodes that take the fitted value back to the target's own units.
_INVERSE_LINKS: dict[str, tuple[Node, ...]] = {
    "identity": (),
    "log1p": (Operator.EXP, 1.0, Operator.SUBTRACT),
}


class Formula(Surrogate):
    """A surrogate that predicts with one expression.

    Args:
        expression: The fitted expression, or its text.
        card: What it predicts.
        link: The transform of the target that the expression was fitted on: ``"identity"``, or
            ``"log1p"`` for log(1 + target). Predictions, ``str()`` and the exports undo it.
        defaults: For a conditional input, the value to use where a table lacks one.

    Example:
        >>> card = Card(name="toy", target="latency", direction="minimize", units="ms")
        >>> print(Formula("0.1*log(macs)", card, link="log1p"))
        exp(0.1*log(macs)) - 1
    """

    kind = "formula"
    # For a formula inside a study that was pickled without them.
    _defaults: Mapping[str, float] = {}

    def __init__(
        self,
        expression: Expression | str,
        card: Card,
        *,
        link: str = "identity",
        defaults: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(expression, Expression):
            expression = parse(check_text("expression", expression))
        self.expression = expression
        self.card = card
        self.link = check_choice("link", link, _INVERSE_LINKS)
        given = check_mapping("defaults", {} if defaults is None else defaults).items()
        self._defaults = {name: check_number(f"defaults[{name!r}]", x) for name, x in given}
        self._prediction = Expression(expression.nodes + _INVERSE_LINKS[link])

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""
        return self.expression.inputs

    def predict(self, table: Table) -> Floats:
        """One prediction per row, in the target's own units; NaN where the formula is undefined."""
        return self._prediction.evaluate(self._filled(table))

    def in_range(self, table: Table) -> NDArray[np.bool_]:
        """For each row, whether it lies within ``card.ranges``, once defaults fill its gaps."""
        return super().in_range(self._filled(table))

    def _filled(self, table: Table) -> Table:
        if not self._defaults:
            return table
        columns, n_rows = read_columns(table, self._needed_from(table))
        for name, default in self._defaults.items():
            given = columns.get(name, np.full(n_rows, np.nan))
            columns[name] = np.where(np.isnan(given), default, given)
        return columns

    def _needed_from(self, table: Table) -> list[str]:
        return [n for n in self.inputs if n not in self._defaults or has_column(table, n)]

    def to_sympy(self) -> sympy.Expr:
        """The prediction as an unevaluated sympy expression, with one plain symbol per column."""
        return to_sympy(self._prediction)

    def to_latex(self) -> str:
        """The prediction as LaTeX, for math mode."""
        return to_latex(self._prediction)

    def __str__(self) -> str:
        return str(self._prediction)

    def __repr__(self) -> str:
        return f"<Formula {self.card.name!r}: {self}>"

    def _body(self) -> dict[str, Any]:
        defaults = {"defaults": self._defaults} if self._defaults else {}
        return {"expression": str(self.expression), "link": self.link, **defaults}

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("expression",), optional=("link", "defaults"))
        check_mapping("defaults", body.get("defaults", {}))
        return cls(card=card, **body)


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
        return self._by_group(Formula.predict, table, np.nan)

    def in_range(self, table: Table) -> NDArray[np.bool_]:
        """For each row, whether its group has a formula, and it lies within that one's ranges."""
        return self._by_group(Formula.in_range, table, False)

    def _by_group(
        self, ask: Callable[[Formula, Table], NDArray[Any]], table: Table, missing: float
    ) -> NDArray[Any]:
        """Give each formula only the rows of its group."""
        names = [self.column] if has_column(table, self.column) else self.column.split(_SEPARATOR)
        labels = np.array("")
        if all(has_column(table, name) for name in names):
            labels = read_labels(find_values(table, names[0]))
            for name in names[1:]:
                more = read_labels(find_values(table, name))
                labels = np.char.add(np.char.add(labels, _SEPARATOR), more)
        by_key = {_key(label): formula for label, formula in self.formulas.items()}
        distinct, codes = np.unique(labels, return_inverse=True)
        chosen = [by_key.get(_key(label), self.fallback) for label in distinct.tolist()]
        if chosen and not any(chosen):
            first = str(distinct[0])
            found = f"a row has {first!r}" if first else "the table has no such column"
            raise ValueError(
                f"{self.card.name!r} has a formula for each {self.column!r} of "
                f"{', '.join(self.formulas)[:500]}, but {found}. Use one of its .formulas instead."
            )
        if not labels.ndim:
            return ask(cast(Formula, chosen[0]), table)

        needed = (name for one in filter(None, chosen) for name in one._needed_from(table))
        columns, n_rows = read_columns(table, dict.fromkeys(needed))
        if n_rows not in (1, len(codes)):
            raise ValueError(f"The table names {len(codes)} rows' groups, but has {n_rows} rows.")
        columns = {name: np.broadcast_to(column, len(codes)) for name, column in columns.items()}
        order, ends = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))
        result = np.full(len(codes), missing)
        for formula, rows in zip(chosen, np.split(order, ends), strict=False):
            if formula is not None:
                own = {name: columns[name][rows] for name in formula.inputs if name in columns}
                result[rows] = ask(formula, own)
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
    return Formula._from_body(read_card(record["card"]), check_mapping("model", record["model"]))
