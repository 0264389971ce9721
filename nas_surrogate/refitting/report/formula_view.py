"""The formula: typeset for reading, exact for copying, and how to use it."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from nas_surrogate.formula.export_mathml import MINUS, Row, to_mathml
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.refitting.findings import Findings
from nas_surrogate.refitting.report.markup import Content, element, folded, remark, row, table
from nas_surrogate.refitting.report.numbers import quantity, rounded
from nas_surrogate.surrogates.formula import Formula


def formula_views(formula: Formula) -> Content:
    """The equation, the exact text, the LaTeX, and the ranges in which it was fitted."""
    card = formula.card
    when = "" if card.epoch is None else f" at epoch {card.epoch:,}"
    units = f" ({card.units})" if card.units and card.units != card.target else ""
    ranges = [row(name, quantity(low), quantity(high)) for name, (low, high) in card.ranges.items()]
    return [
        _equation(formula),
        remark(f"Constants above are rounded. The exact text for {card.target}{when}{units}:"),
        element("pre", element("code", str(formula)), class_="copy"),
        folded("LaTeX", element("pre", element("code", formula.to_latex()), class_="copy")),
        table(["Fitted on", "From", "To"], ranges),
    ]


def usage(findings: Findings, *, is_grouped: bool) -> Content:
    """Code that loads the saved formula, predicts with it and hands it to a search."""
    formula, card = findings.formula, findings.formula.card
    if not formula.inputs:
        return element("p", "A constant cannot tell one trial from another, so do not use it.")
    pick = f".formulas[{findings.label!r}]" if is_grouped else ""
    # The top of a range is a value that occurs, even for a flag or a count.
    example = {name: [rounded(card.ranges.get(name, (1.0, 1.0))[1])] for name in formula.inputs}
    lines = [
        "import nas_surrogate as ns",
        "",
        f'surrogate = ns.load("formula.json"){pick}',
        f"surrogate.predict({example!r})",
        "",
    ]
    if card.units == "ms":
        lines.append("# If its inputs are a model's features, such as macs and params:")
        lines.append("# limit = ns.LatencyConstraint(max_ms=5.0, device=surrogate)")
    else:
        lines[:1] = ["import optuna", lines[0], "from nas_surrogate.optuna import SurrogatePruner"]
        lines.append("pruner = SurrogatePruner(surrogate=surrogate)")
        lines.append(f'study = optuna.create_study(direction="{card.direction}", pruner=pruner)')
    saving: list[Content] = [
        "Save it with ",
        element("code", "-o formula.json"),
        " or ",
        element("code", 'result.surrogate.save("formula.json")'),
        ". Then:",
    ]
    return [element("p", saving), element("pre", element("code", "\n".join(lines)))]


def _equation(formula: Formula) -> Element:
    target = formula.card.target
    fitted = (1.0, target, Operator.ADD, Operator.LOG) if formula.link == "log1p" else (target,)
    nodes = [rounded(n) if isinstance(n, float) else n for n in formula.expression.nodes]
    left = to_mathml(Expression(fitted)) if target else []
    right = to_mathml(Expression(tuple(nodes)))
    terms = _terms([*left, element("mo", "="), *right])
    # Browsers do not wrap within a math element, so each term has its own.
    lines = [element("math", term, displaystyle="true") for term in terms]
    widest = max(map(_width, lines))
    return element("div", lines, class_="equation", style=f"--characters:{widest:.0f}")


def _width(item: Element) -> float:
    """Roughly, in characters, so that the style sheet can shrink a term that would not fit."""
    widths = [_width(child) for child in item]
    if item.tag == "mfrac":
        return max(widths)
    if item.tag == "msup":
        return widths[0] + 0.7 * widths[1]
    return sum(widths) + len(item.text or "") + (item.tag in ("mo", "msqrt")) / 2


def _terms(items: Row) -> list[Row]:
    terms: list[Row] = [[]]
    for item in items:
        if item.tag == "mo" and item.text in ("=", "+", MINUS) and item.get("form") != "prefix":
            item.set("form", "infix")
            terms.append([])
        terms[-1].append(item)
    return terms
