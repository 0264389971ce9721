"""The surrogate that is one closed formula."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nas_surrogate._internal.checks import (
    check_choice,
    check_mapping,
    check_number,
    check_record,
    check_text,
)
from nas_surrogate._internal.columns import Floats, Table, has_column, read_columns
from nas_surrogate.formula.export_latex import to_latex
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse
from nas_surrogate.formula.surrogate import Card, Surrogate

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
        if not self._defaults:
            return self._prediction.evaluate(table)
        columns, n_rows = read_columns(table, self._needed_from(table))
        for name, default in self._defaults.items():
            given = columns.get(name, np.full(n_rows, np.nan))
            columns[name] = np.where(np.isnan(given), default, given)
        return self._prediction.evaluate(columns)

    def _needed_from(self, table: Table) -> list[str]:
        return [n for n in self.inputs if n not in self._defaults or has_column(table, n)]

    def to_sympy(self) -> sympy.Expr:
        """The prediction as an unevaluated sympy expression, with one plain symbol per column."""
        from nas_surrogate.formula.export_sympy import to_sympy  # sympy is slow to import.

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
        return cls(
            body["expression"],
            card,
            link=body.get("link", "identity"),
            defaults=body.get("defaults", {}),
        )
