"""Predicted against actual."""

from __future__ import annotations

from xml.etree.ElementTree import Element

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Labels
from nas_surrogate.refitting.report.chart import N_COLOURS, Axis, Chart

_MAX_POINTS = 1500


def predicted_against_actual(
    actual: Floats, predicted: Floats, *, scale: str, groups: Labels | None = None
) -> Element | None:
    """A chart of held-out predictions, or nothing if there are none."""
    known = np.flatnonzero(np.isfinite(actual) & np.isfinite(predicted))
    if not len(known):
        return None
    # Shuffled also so that no group is drawn over all the others.
    rows = np.random.default_rng(0).permutation(known)[:_MAX_POINTS]
    x, y = actual[rows], predicted[rows]

    # One wild prediction must not squeeze the rest into a corner.
    reach = np.ptp(x) / 2 or np.inf
    is_near = (x.min() - reach <= y) & (y <= x.max() + reach)
    ends = (min(x.min(), y[is_near].min(initial=np.inf)), y[is_near].max(initial=x.max()))
    chart = Chart(Axis("Actual", ends), Axis("Predicted", ends))
    chart.line([(-np.inf, -np.inf), (np.inf, np.inf)], "guide")

    labels = [""] * len(rows) if groups is None else [str(label) for label in groups[rows]]
    names = sorted(set(labels))
    styles = {name: f"c{i}" for i, name in enumerate(names)} if 1 < len(names) <= N_COLOURS else {}
    for point, label, near in zip(zip(x, y, strict=True), labels, is_near, strict=True):
        if near:
            chart.dots([point], f"faint {styles.get(label, 'c0')}", radius=2.4)
        else:
            chart.dots([(point[0], np.inf if point[1] > point[0] else -np.inf)], "ring", radius=3)

    caption = [f"{len(rows):,} rows, each predicted without having been seen, in {scale}."]
    if not is_near.all():
        caption.append(f" Rings on the edge are predictions beyond it ({np.sum(~is_near):,}).")
    if len(known) < len(actual):
        caption.append(f" Rows with no finite prediction: {len(actual) - len(known):,}.")
    legend = [(style, name) for name, style in styles.items()]
    return chart.figure("Predicted against actual", [*legend, ("guide", "perfect")], caption)
