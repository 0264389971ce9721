"""The reports of a refit and of an update: what their templates need worked out, and the charts."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element, tostring

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.page import COLOURS, GREY, Chart, write_page
from nas_surrogate.formula.export import MINUS, to_mathml
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.refitting.observations import Labels
from nas_surrogate.refitting.scoring import Score
from nas_surrogate.surrogates.base import DIRECTION, GUESSED
from nas_surrogate.surrogates.formula import Formula

if TYPE_CHECKING:
    from nas_surrogate.refitting.analysis import Analysis, FrontPoint
    from nas_surrogate.refitting.screening import Cell, Screening
    from nas_surrogate.refitting.searches import Convergence
    from nas_surrogate.refitting.update import Update
    from nas_surrogate.refitting.validation import Comparison

_Place = tuple[str | None, float | None]

_TEMPLATES = Path(__file__).with_name("templates")
_MAX_POINTS = 1500
# Errors are shares of the variance. Beyond this, how far beyond is of no interest.
_WORST_SHOWN = 1.5
_LEAST_SHOWN = 1e-12
_LEGEND = {"held out": COLOURS[0], "training": COLOURS[1], "chosen": "ring"}


def write_report(
    analyses: Sequence[Analysis],
    pooled: Sequence[Comparison],
    facts: Mapping[str, Any],
    path: str | os.PathLike[str],
) -> None:
    """Write the report of a refit. A failure leaves any old file whole."""
    cards = [analysis.formula.card for analysis in analyses]
    provenance = dict(facts["settings"])
    for name, value in cards[0].provenance.items():
        if all(card.provenance.get(name) == value for card in cards):
            provenance.setdefault(name.replace("_", " "), value)
    write_page(
        path,
        _TEMPLATES / "refit.html",
        f"Refit of {cards[0].target}",
        analyses=analyses,
        pooled=pooled,
        facts=facts,
        provenance=provenance,
        unknown=Score(math.nan),
        typeset=_typeset,
        example_code=_example_code,
        titles=lambda names: [name[:1].upper() + name[1:] for name in names],
        is_small=_is_small,
        grid=_grid,
        fit_charts=_fit_charts,
        convergence_chart=_convergence_chart,
    )


def write_update_report(update: Update, path: str | os.PathLike[str]) -> None:
    """Write the report of an update, with the accuracies as predicted before and after it."""
    charts = [
        _scatter(title, update.actual, predicted, "accuracy")
        for title, predicted in (("Before", update.before), ("After", update.after))
    ]
    template, title = _TEMPLATES / "update.html", f"Update of {update.surrogate.card.name}"
    write_page(path, template, title, update=update, charts=charts)


def rounded(constant: float) -> float:
    """Four digits, and more near 1: as the base of a power, 0.99996 is nothing like 1."""
    gap = abs(abs(constant) - 1)
    digits = 2 - math.floor(math.log10(gap)) if 0 < gap < 0.01 else 4
    shortened = float(f"{constant:.{digits}g}")
    return shortened if math.isfinite(shortened) else constant


def _typeset(formula: Formula) -> tuple[list[Markup], int]:
    """A math element for each term, since browsers do not wrap within one, and the most width."""
    target = formula.card.target
    fitted = (1.0, target, Operator.ADD, Operator.LOG) if formula.link == "log1p" else (target,)
    nodes = [rounded(n) if isinstance(n, float) else n for n in formula.expression.nodes]
    left = to_mathml(Expression(fitted)) if target else []
    equals = Element("mo")
    equals.text = "="
    terms = [Element("math", displaystyle="true")]
    for item in [*left, equals, *to_mathml(Expression(tuple(nodes)))]:
        if item.tag == "mo" and item.text in ("=", "+", MINUS) and item.get("form") != "prefix":
            item.set("form", "infix")
            terms.append(Element("math", displaystyle="true"))
        terms[-1].append(item)
    return [Markup(tostring(term, "unicode")) for term in terms], round(max(map(_width, terms)))


def _width(item: Element) -> float:
    """Roughly, in characters, so that the style sheet can shrink a term that would not fit."""
    widths = [_width(child) for child in item]
    if item.tag == "mfrac":
        return max(widths)
    if item.tag == "msup":
        return widths[0] + 0.7 * widths[1]
    return sum(widths) + len(item.text or "") + (item.tag in ("mo", "msqrt")) / 2


def _example_code(analysis: Analysis) -> str:
    """Code that loads the saved formula, predicts with it and hands it to a search."""
    formula, card = analysis.formula, analysis.formula.card
    pick = f".formulas[{analysis.label!r}]" if analysis.label else ""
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
        is_known = card.provenance.get(DIRECTION) != GUESSED
        study = f'study = optuna.create_study(direction="{card.direction}", pruner=pruner)'
        lines.append(study if is_known else "# Give it to a study with your objective's direction.")
    return "\n".join(lines)


def _is_small(comparison: Comparison, measure: str) -> bool:
    """An error in the target's units can be tiny throughout."""
    scores = (own[measure] for own in comparison.scores.values() if measure in own)
    return not any(abs(score.value) >= 0.1 for score in scores)


def _grid(
    screening: Screening,
) -> tuple[dict[_Place, int], Counter[str | None], dict[tuple[str, _Place], Cell]]:
    """A heatmap's columns with their numbers of rows, each group's span, and its cells."""
    places = {(cell.group, cell.epoch): cell.n_rows for cell in screening.cells}
    cells = {(cell.input, (cell.group, cell.epoch)): cell for cell in screening.cells}
    return places, Counter(group for group, _ in places), cells


def _fit_charts(analysis: Analysis) -> list[Chart]:
    title, actual, predicted = "Predicted against actual", analysis.actual, analysis.predicted
    scatter = _scatter(title, actual, predicted, analysis.scale, analysis.groups)
    return [chart for chart in (_front_chart(analysis.front), scatter) if chart]


def _front_chart(front: Sequence[FrontPoint]) -> Chart | None:
    """The Pareto front, and the one-standard-error rule."""
    if not front:
        return None
    sizes = np.array([point.n_nodes for point in front])
    errors = np.array([(point.training_error, point.validation_error) for point in front]).T
    shown = errors.clip(_LEAST_SHOWN, _WORST_SHOWN)
    known = shown[~np.isnan(shown)]
    is_log = len(known) and known.max() > 50 * known.min()
    margins = np.array([point.standard_error for point in front])
    is_scored = np.isfinite(errors[1] + margins)

    def draw(axes: Axes) -> None:
        axes.set(xlabel="Nodes", ylabel="Squared error / variance" + " (log scale)" * bool(is_log))
        axes.set_yscale("log" if is_log else "linear")
        _draw_scores(axes, sizes, shown, [point.is_chosen for point in front])
        if is_scored.any():
            axes.set_ylim(axes.get_ylim())  # A bar that reaches zero must not stretch a log scale.
            held_out, bars = shown[1, is_scored], margins[is_scored]
            axes.axhline(held_out.min(), color=GREY, linestyle="--", linewidth=1, gid="best")
            ends = np.maximum(held_out - bars, _LEAST_SHOWN), held_out + bars
            axes.vlines(sizes[is_scored], *ends, color=COLOURS[0], alpha=0.45, gid="bars")

    legend, caption = dict(_LEGEND), "Predicting the mean scores 1."
    if is_scored.any():
        legend["best held out"] = "dashes"
        caption += (
            " A bar is one standard error of the gap to the best, or 2% of the best's gain if that "
            "is less. The choice is the smallest formula whose bar reaches the line, unless "
            "a larger one clearly ranks the good trials better."
        )
    if (errors > _WORST_SHOWN).any():
        caption += f" Errors above {_WORST_SHOWN} are drawn at that height."
    return Chart("Size against error", draw, legend, caption)


def _convergence_chart(steps: Sequence[Convergence]) -> Chart:
    def draw(axes: Axes) -> None:
        axes.set(xlabel="Iterations", ylabel="R²")
        scores = np.array([(step.training_r2, step.validation_r2) for step in steps]).T
        lengths = np.array([step.n_iterations for step in steps])
        _draw_scores(axes, lengths, scores.clip(-1, 1), [step.is_chosen for step in steps])

    caption = "A gap between the lines that grows with the search's length is overfitting."
    return Chart("Convergence", draw, _LEGEND, caption)


def _draw_scores(axes: Axes, counts: Floats, scores: Floats, is_chosen: list[bool]) -> None:
    """Training and held-out scores against a count, with a ring around the choice."""
    training, held_out = scores
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
    axes.plot(counts, training, "o-", color=COLOURS[1], markersize=4)
    axes.plot(counts, held_out, "o-", color=COLOURS[0], markersize=4)
    _draw_rings(axes, counts[is_chosen], held_out[is_chosen], size=12)


def _draw_rings(axes: Axes, x: Floats, y: Floats, *, size: float) -> None:
    axes.plot(x, y, "o", color=GREY, fillstyle="none", markersize=size, mew=1.5, gid="rings")


def _scatter(
    title: str, actual: Floats, predicted: Floats, scale: str, groups: Labels | None = None
) -> Chart | None:
    """Held-out predictions against the observed values, or nothing if there are none."""
    known = np.flatnonzero(np.isfinite(actual) & np.isfinite(predicted))
    if not len(known):
        return None
    # Shuffled also so that no group is drawn over all the others.
    rows = np.random.default_rng(0).permutation(known)[:_MAX_POINTS]
    x, y = actual[rows], predicted[rows]
    # One wild prediction must not squeeze the rest into a corner.
    reach = np.ptp(x) / 2 or np.abs(x).max() or 1.0
    is_near = (x.min() - reach <= y) & (y <= x.max() + reach)
    ends = y[is_near].min(initial=x.min()), y[is_near].max(initial=x.max())
    labels = np.full(len(rows), "") if groups is None else groups[rows].astype(str)
    names = np.unique(labels).tolist()
    colours = dict(zip(names, COLOURS, strict=False)) if 1 < len(names) <= len(COLOURS) else {}

    def draw(axes: Axes) -> None:
        axes.set(xlabel="Actual", ylabel="Predicted")
        axes.plot(ends, ends, color=GREY, linestyle="--", linewidth=1)
        own = [colours.get(label, COLOURS[0]) for label in labels[is_near]]
        axes.scatter(x[is_near], y[is_near], s=16, color=own or None, alpha=0.45, linewidths=0)
        _draw_rings(axes, x[~is_near], y[~is_near].clip(*ends), size=5)

    caption = f"{len(rows):,} rows, each predicted without having been seen, in {scale}."
    if not is_near.all():
        caption += f" Rings on the edge are predictions beyond it ({np.sum(~is_near):,})."
    if len(known) < len(actual):
        caption += f" Rows with no finite prediction: {len(actual) - len(known):,}."
    return Chart(title, draw, {**colours, "perfect prediction": "dashes"}, caption)
