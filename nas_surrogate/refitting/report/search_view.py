"""How the search went: size against error, its stages and its convergence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from nas_surrogate.refitting.findings import Convergence, Findings, FrontPoint
from nas_surrogate.refitting.report.chart import Axis, Chart
from nas_surrogate.refitting.report.markup import (
    Content,
    element,
    folded,
    remark,
    row,
    table,
    words,
)
from nas_surrogate.refitting.report.numbers import figure, quantity

_LEGEND = [("c0", "held out"), ("c1", "training"), ("ring", "chosen")]

# Errors are shares of the variance. Beyond this, how far beyond is of no interest.
_WORST_SHOWN = 1.5
_LEAST_SHOWN = 1e-12


def size_against_error(front: Sequence[FrontPoint]) -> Element | None:
    """A chart of the front and of the one-standard-error rule."""
    if not front:
        return None
    errors = [e for point in front for e in (point.training_error, point.validation_error)]
    shown = [min(max(e, _LEAST_SHOWN), _WORST_SHOWN) for e in errors if not math.isnan(e)]
    is_log = bool(shown) and max(shown) > 50 * min(shown)
    title = "Squared error / variance" + (" (log scale)" if is_log else "")
    chart = Chart(
        Axis("Nodes", [point.n_nodes for point in front], is_whole=True),
        Axis(title, shown, is_log=is_log),
    )
    legend = list(_LEGEND)
    scored = [p for p in front if math.isfinite(p.validation_error + p.standard_error)]
    if scored:
        best = min(point.validation_error for point in scored)
        chart.line([(-math.inf, best), (math.inf, best)], "guide")
        legend.append(("guide", "best held out"))
    for point in scored:
        ends = [point.validation_error + sign * point.standard_error for sign in (-1, 1)]
        chart.line([(point.n_nodes, end) for end in ends], "c0 faint")
    _draw(chart, [(p.n_nodes, p.training_error, p.validation_error, p.is_chosen) for p in front])
    caption = "Predicting the mean scores 1."
    if scored:
        caption += (
            " A bar is one standard error of the gap to the best, or 2% of the best's gain if that "
            "is less. The choice is the smallest formula whose bar reaches the line."
        )
    if any(error > _WORST_SHOWN for error in errors):
        caption += f" Errors well above {_WORST_SHOWN} are drawn on the top edge."
    return chart.figure("Size against error", legend, caption)


def search_details(findings: Findings) -> Content:
    """The stages, the convergence analysis and every formula of the front."""
    stages = [
        row(str(number), words(", ".join(stage.inputs)), figure(stage.r2))
        for number, stage in enumerate(findings.stages, start=1)
    ]
    front = [
        row(
            str(point.n_nodes),
            quantity(point.training_error, 3),
            f"{quantity(point.validation_error, 3)} ± {quantity(point.standard_error, 2)}",
            words(element("code", str(point.formula))),
            is_marked=point.is_chosen,
        )
        for point in findings.front
    ]
    header = ["Nodes", "Training error", "Held-out error", "Formula"]
    refused = f"Formulas refused for a pole within the data's range: {findings.n_refused:,}."
    return [
        table(["Stage", "Inputs", "Training R²"], stages),
        _convergence(findings.convergence),
        remark(refused) if findings.n_refused else None,
        folded("The best formula of each size", table(header, front)) if front else None,
    ]


def _convergence(steps: Sequence[Convergence]) -> Element | None:
    if not steps:
        return None
    scores = [max(r2, -1.0) for step in steps for r2 in (step.training_r2, step.validation_r2)]
    lengths = [step.n_iterations for step in steps]
    chart = Chart(Axis("Iterations", lengths, is_whole=True), Axis("R²", scores))
    _draw(chart, steps)
    caption = "A gap between the lines that grows with the search's length is overfitting."
    rows = [
        row(f"{n:,}", figure(training), figure(held_out), is_marked=is_chosen)
        for n, training, held_out, is_chosen in steps
    ]
    figures = table(["Iterations", "Training R²", "Held-out R²"], rows)
    return element("div", chart.figure("Convergence", _LEGEND, caption), figures, class_="pair")


def _draw(chart: Chart, steps: Sequence[tuple[int, float, float, bool]]) -> None:
    """Training and held-out scores against a count, with a ring around the choice."""
    training = [(x, score) for x, score, _, _ in steps]
    held_out = [(x, score) for x, _, score, _ in steps]
    for points, style in ((training, "c1"), (held_out, "c0")):
        chart.line(points, style)
        chart.dots(points, style)
    chart.dots([(x, score) for x, _, score, is_chosen in steps if is_chosen], "ring", radius=7)
