"""Self-contained HTML pages: the shell, numbers for reading, and charts as inline SVG.

A report is a Jinja template that extends ``page.html``, and may import ``macros.html``. Values are
escaped, so that a user's text stays text.
"""

from __future__ import annotations

import io
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from nas_surrogate._internal.files import write_atomically

_TEMPLATES = Path(__file__).with_name("templates")
MISSING = "\N{EN DASH}"
# These read on a light page and on a dark one.
COLOURS = ("#2f7fdb", "#e0751f", "#12a176", "#cc62a8", "#c4a500", "#4cc0e4", "#8a63d8", "#8d7b68")
GREY = "#7b8596"

_CHART_STYLE = {
    "axes.edgecolor": GREY,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.2,
    "grid.color": GREY,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
}
# Matplotlib has one set of settings. Two threads would each restore what the other had set.
_STYLING = threading.Lock()
# HTML allows no control characters, and UTF-8 no surrogates, which undecodable file names hold.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


class Chart(NamedTuple):
    """What the macro ``chart`` shows, or a user's own axes.

    Attributes:
        legend: By meaning, a colour, ``"ring"``, or ``"dashes"`` with or without a colour after it.
    """

    title: str
    draw: Callable[[Axes], object]
    legend: Mapping[str, str]
    caption: str = ""

    @property
    def svg(self) -> Markup:
        """For a page."""
        return svg(self.draw)

    def plot(self, axes: Axes | None) -> Axes:
        """Draw on these axes, or on a new figure."""
        if axes is None:
            from matplotlib import pyplot  # It starts a backend, which a page does not need.

            axes = pyplot.subplots(layout="constrained")[1]
        self.draw(axes)
        axes.set_title(self.title)
        axes.legend()
        return axes


def write_page(path: str | os.PathLike[str], template: Path, title: str, **values: object) -> None:
    """Render a template to a file. A failure leaves any old file whole."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "quantity": quantity, "duration": duration}
    environment.filters["thousands"] = "{:,}".format
    # The keys of some mappings, each once and in order.
    environment.filters["all_keys"] = lambda rows: list({key: 0 for row in rows for key in row})
    environment.tests["nan"] = math.isnan
    text = environment.get_template(template.name).render(title=title, **values)
    text = _UNWRITABLE.sub("\N{REPLACEMENT CHARACTER}", text)
    write_atomically(Path(path).expanduser(), text.encode())


def svg(draw: Callable[[Axes], object]) -> Markup:
    """What ``draw`` puts on fresh axes, whatever the user's own matplotlib settings are."""
    text = io.StringIO()
    with _STYLING, matplotlib.style.context(["default", _CHART_STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = Figure(figsize=(4.8, 3.6), layout="constrained")
        axes = canvas.add_subplot()
        draw(axes)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # Its own labels are mathtext, which is turned off.
                low, high = sorted(axis.get_view_interval())
                subs = (1, 2, 5) if high < 50 * low else (1, 3) if high < 500 * low else (1,)
                axis.set_major_locator(LogLocator(subs=subs))
                axis.set_major_formatter(lambda value, _: quantity(value))
                axis.set_minor_formatter(NullFormatter())
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        canvas.savefig(text, format="svg", dpi=200, transparent=True, metadata=no_metadata)
    document = text.getvalue()
    return Markup(document[document.index("<svg") :])


def figure(value: float, decimals: int = 3) -> str:
    """A score. Large ones lose their decimals, and one that could not be had is a dash."""
    if math.isnan(value):
        return MISSING
    if math.isinf(value):
        text = "-∞" if value < 0 else "∞"
    elif abs(value) >= 1e6:
        text = f"{value:.2g}"
    else:
        n_whole_digits = len(f"{abs(value):.0f}")
        text = f"{value:z,.{max(decimals + 1 - n_whole_digits, 0)}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def quantity(value: float, digits: int = 4) -> str:
    """A value in unknown units, to some significant digits."""
    if not math.isfinite(value):
        return figure(value)
    is_whole = 10 ** (digits - 1) <= abs(value) < 1e7
    return (f"{value:,.0f}" if is_whole else f"{value:z.{digits}g}").replace("-", "\N{MINUS SIGN}")


def duration(seconds: float) -> str:
    """A time in the largest unit that suits it."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{quantity(seconds / length, 2)} {unit}"
    return f"{quantity(seconds, 2)} s"
