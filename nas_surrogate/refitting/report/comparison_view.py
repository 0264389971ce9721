"""The formula beside its baselines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from nas_surrogate.refitting.findings import FORMULA, Comparison, Score
from nas_surrogate.refitting.report.markup import (
    Content,
    element,
    folded,
    remark,
    row,
    section,
    table,
)
from nas_surrogate.refitting.report.numbers import MISSING, figure, quantity

_UNKNOWN = Score(math.nan)
_MAX_OPEN_PARTS = 10


def comparisons(items: Sequence[Comparison], *, level: int) -> Content:
    """Each comparison under a heading of that level."""
    if not items:
        return None
    key = remark("Under a figure is its 95% bootstrap interval. Bars show R² from 0 to 1.")
    views = [section(c.title, remark(c.method), _scores(c), _parts(c), level=level) for c in items]
    return [key, views]


def first_score(comparison: Comparison, predictor: str) -> Score:
    """A predictor's R²."""
    return next(iter(comparison.scores.get(predictor, {}).values()), _UNKNOWN)


def score_cell(score: Score, *, is_small: bool = False) -> Element:
    """A figure over its interval. ``is_small`` keeps significant digits instead of decimals."""
    value, low, high = (quantity(x, 3) if is_small else figure(x) for x in score)
    interval = None if MISSING in (low, high) else element("small", f"{low} to {high}")
    return element("td", value, interval)


def bar_cell(score: Score) -> Element:
    """An R² and its interval on a track from 0 to 1. A negative one rests at 0, hollow."""
    value, low, high = (100 * min(max(x, 0.0), 1.0) for x in score)
    marks = []
    if not math.isnan(low + high):
        marks.append(element("i", style=f"left:{low:.1f}%;right:{100 - high:.1f}%"))
    if not math.isnan(value):
        kind = "negative" if score.value < 0 else "positive"
        marks.append(element("b", style=f"left:{value:.1f}%", class_=kind))
    return element("td", element("div", marks, class_="track", aria_hidden="true"), class_="bar")


def _scores(comparison: Comparison) -> Element | None:
    scores = comparison.scores
    measures = list(dict.fromkeys(measure for own in scores.values() for measure in own))
    if not measures:
        return None
    # An error in the target's units can be tiny throughout. R² never is, by any that matters.
    small = [
        measure
        for measure in measures[1:]
        if not any(abs(own.get(measure, _UNKNOWN).value) >= 0.1 for own in scores.values())
    ]
    rows = []
    for predictor, own in scores.items():
        cells = [score_cell(own.get(name, _UNKNOWN), is_small=name in small) for name in measures]
        cells.insert(1, bar_cell(own.get(measures[0], _UNKNOWN)))
        rows.append(row(_title(predictor), *cells, is_marked=predictor == FORMULA))
    return table(["Predictor", measures[0], "", *measures[1:]], rows)


def _title(predictor: str) -> str:
    return "Formula" if predictor == FORMULA else predictor


def _parts(comparison: Comparison) -> Element | None:
    parts = comparison.parts
    predictors = list(dict.fromkeys(predictor for own in parts.values() for predictor in own))
    rows = [
        row(part, *(figure(own.get(predictor, math.nan)) for predictor in predictors))
        for part, own in parts.items()
    ]
    figures = table(["R² when held out", *map(_title, predictors)], rows)
    if len(parts) > _MAX_OPEN_PARTS:
        return folded(f"Each of the {len(parts):,} parts", figures)
    return figures
