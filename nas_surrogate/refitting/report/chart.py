"""Small charts as inline SVG. They take their colours from the page, and hold no user's text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from nas_surrogate.refitting.report.markup import Content, element
from nas_surrogate.refitting.report.numbers import quantity

N_COLOURS = 8

_WIDTH, _HEIGHT = 420, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 404, 10, 276


class Axis:
    """A range with round ticks. Values beyond it are drawn at its ends."""

    def __init__(
        self, title: str, values: Iterable[float], *, is_log: bool = False, is_whole: bool = False
    ) -> None:
        self.title, self._is_log, self._is_whole = title, is_log, is_whole
        scaled = [self._scaled(value) for value in values if math.isfinite(value)] or [0.0, 1.0]
        low, high = min(scaled), max(scaled)
        margin = (high - low) / 20
        if margin <= 1e-12 * abs(high):
            margin = 1.0 if is_whole else abs(high) / 10 or 1.0
        self._low, self._high = low - margin, high + margin

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return min(max((self._scaled(value) - self._low) / (self._high - self._low), 0.0), 1.0)

    def ticks(self) -> dict[float, str]:
        """Up to seven round values, with their labels."""
        least = (self._high - self._low) / 6
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        if self._is_whole or self._is_log:
            step = max(step, 1.0)
        first, last = math.ceil(self._low / step), math.floor(self._high / step)
        values = [index * step for index in range(first, last + 1)]
        if self._is_log:
            if self._high - self._low < 3:
                halves = [power + math.log10(3) for power in range(first - 1, last + 1)]
                values += [half for half in halves if self._low <= half <= self._high]
            return {10**value: quantity(10**value) for value in values}
        digits = max(len(str(max(abs(first), abs(last)))) + 1, 4)
        return {value: quantity(value, digits) for value in values}

    def _scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self._is_log else value


class Chart:
    """Marks between two axes. A ``style`` is a class of the page's style sheet. NaN is skipped."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self._marks: list[Element] = []

    def line(self, points: Iterable[tuple[float, float]], style: str) -> None:
        """Join the points."""
        path = " ".join(",".join(place) for place in self._places(points))
        self._marks.append(element("polyline", points=path, class_=f"line {style}"))

    def dots(self, points: Iterable[tuple[float, float]], style: str, radius: float = 3) -> None:
        """Mark each point."""
        self._marks += [
            element("circle", cx=x, cy=y, r=str(radius), class_=style)
            for x, y in self._places(points)
        ]

    def figure(self, title: str, legend: Sequence[tuple[str, str]], *caption: Content) -> Element:
        """The finished chart. ``legend`` pairs styles with their meanings."""
        svg = element(
            "svg",
            self._axes(),
            self._marks,
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            role="img",
            aria_label=title,
        )
        keys = [element("span", element("i", class_=style), text) for style, text in legend]
        return element(
            "figure",
            element("p", title, class_="title"),
            svg,
            element("p", keys, class_="legend") if keys else None,
            element("figcaption", caption),
        )

    def _places(self, points: Iterable[tuple[float, float]]) -> list[tuple[str, str]]:
        known = [(x, y) for x, y in points if not (math.isnan(x) or math.isnan(y))]
        return [(self._across(x), self._down(y)) for x, y in known]

    def _across(self, x: float) -> str:
        return f"{_LEFT + self._x.share(x) * (_RIGHT - _LEFT):.1f}"

    def _down(self, y: float) -> str:
        return f"{_BOTTOM - self._y.share(y) * (_BOTTOM - _TOP):.1f}"

    def _axes(self) -> list[Element]:
        grid, texts = [], []
        for value, label in self._x.ticks().items():
            grid.append(f"M{self._across(value)},{_TOP}V{_BOTTOM}")
            texts.append(element("text", label, x=self._across(value), y=str(_BOTTOM + 17)))
        for value, label in self._y.ticks().items():
            y = self._down(value)
            grid.append(f"M{_LEFT},{y}H{_RIGHT}")
            texts.append(element("text", label, x=str(_LEFT - 6), y=y, class_="side"))
        turned = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
        return [
            element("path", d="".join(grid), class_="grid"),
            element("path", d=f"M{_LEFT},{_TOP}V{_BOTTOM}H{_RIGHT}", class_="frame"),
            *texts,
            element("text", self._x.title, x=str((_LEFT + _RIGHT) / 2), y=str(_HEIGHT - 6)),
            element("text", self._y.title, transform=turned),
        ]
