"""The surrogate that is one closed formula."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from nas_surrogate.formula.columns import Floats, Table
from nas_surrogate.formula.export_latex import to_latex
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.fields import check_choice, check_record, check_text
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

    Example:
        >>> card = Card(name="toy", target="latency", direction="minimize", units="ms")
        >>> print(Formula("0.1*log(macs)", card, link="log1p"))
        exp(0.1*log(macs)) - 1
    """

    kind = "formula"

    def __init__(self, expression: Expression | str, card: Card, *, link: str = "identity") -> None:
        if not isinstance(expression, Expression):
            expression = parse(check_text("expression", expression))
        self.expression = expression
        self.card = card
        self.link = check_choice("link", link, _INVERSE_LINKS)
        self._prediction = Expression(expression.nodes + _INVERSE_LINKS[link])

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""
        return self.expression.inputs

    def predict(self, table: Table) -> Floats:
        """One prediction per row, in the target's own units; NaN where the formula is undefined."""
        return self._prediction.evaluate(table)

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
        return {"expression": str(self.expression), "link": self.link}

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("expression",), optional=("link",))
        return cls(body["expression"], card, link=body.get("link", "identity"))
