"""The best result against cost, for several samplers and pruners."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.files import write_atomically


def save_plot(
    path: Path, title: str, costs: Sequence[float], unit: str, progress: Mapping[str, Floats]
) -> None:
    """Draw each one's mean score at these costs, and the last one's in bold."""
    figure, image = Figure(figsize=(7, 4.2), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for name, scores in progress.items():
        axes.plot(costs, scores, label=name, linewidth=1.2)
    axes.lines[-1].set_linewidth(2.5)
    axes.set(xlabel=f"{unit.capitalize()} spent", xlim=(0, None))
    axes.set(ylabel="Best so far, in standard deviations")
    axes.set_title(title, parse_math=False)
    axes.legend(fontsize="small")
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, image.getvalue())
