"""What screening found, as heatmaps. They are tables, so names and figures stay text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from nas_surrogate.refitting.report.markup import (
    Content,
    bullets,
    element,
    folded,
    remark,
    row,
    table,
    words,
)
from nas_surrogate.refitting.report.numbers import MISSING, figure, quantity
from nas_surrogate.refitting.screening.results import Cell, Measure, Screening

_MAX_OPEN_ROWS = 15

Place = tuple[str | None, float | None]


def dependence(screening: Screening) -> Content:
    """Each input's pooled measures and fate, then the measures in every cell."""
    if not screening.pooled:
        return bullets(screening.notes)
    content: list[Content] = [
        remark(
            "Distance correlation (dCor) and the maximal information coefficient (MIC) see any "
            "shape of dependence, and Spearman's correlation its direction. Each is measured "
            f"within a group and epoch, then pooled. {len(screening.kept):,} of "
            f"{len(screening.ranked):,} inputs passed. The search takes those first, and may go on "
            "to others."
        ),
        _strongest_first(screening.ranked, lambda names: _pooled(screening, names)),
    ]
    if screening.cells:
        key = remark(
            "A grey figure does not survive the Benjamini-Hochberg correction at 0.05; point at "
            "it for its p-value. A dash is a cell in which the input or the target is constant."
        )
        dcor = [key, _heatmap(screening, "dCor", lambda cell: cell.dcor)]
        others = [
            _heatmap(screening, "MIC", lambda cell: cell.mic),
            _heatmap(screening, "Spearman", lambda cell: cell.spearman),
        ]
        if len(_places(screening.cells)) > 1:
            content += [dcor, folded("MIC and Spearman in each cell", others)]
        else:
            content.append(folded("The test of each measure", dcor, others))
    return [content, bullets(screening.notes)]


def _strongest_first(names: Sequence[str], view: Callable[[Sequence[str]], Content]) -> Content:
    if len(names) <= _MAX_OPEN_ROWS + 3:
        return view(names)
    rest = names[_MAX_OPEN_ROWS:]
    return [view(names[:_MAX_OPEN_ROWS]), folded(f"The other {len(rest):,} inputs", view(rest))]


def _pooled(screening: Screening, names: Sequence[str]) -> Element | None:
    has_groups = any(not math.isnan(item.i_squared) for item in screening.pooled.values())
    rows = []
    for name in names:
        item = screening.pooled[name]
        cells: list[Content] = [_heat(value) for value in (item.dcor, item.mic, item.spearman)]
        if has_groups:
            cells.append(MISSING if math.isnan(item.i_squared) else f"{item.i_squared:.0%}")
        fate = element("strong", "Yes") if item.is_kept else "No"
        rows.append(row(name, *cells, words(fate, f", {item.reason}")))
    return table(
        ["Input", "dCor", "MIC", "Spearman", *["I²"] * has_groups, "Passed the gates?"], rows
    )


def _heatmap(screening: Screening, title: str, pick: Callable[[Cell], Measure]) -> Content:
    places = _places(screening.cells)
    found = {(cell.input, cell.group, cell.epoch): pick(cell) for cell in screening.cells}

    def view(names: Sequence[str]) -> Element | None:
        rows = [row(n, *(_tested(found.get((n, *place))) for place in places)) for n in names]
        return table(_header(title, places), rows)

    return element("div", _strongest_first(screening.ranked, view), class_="heatmap")


def _places(cells: Sequence[Cell]) -> dict[Place, int]:
    return {(cell.group, cell.epoch): cell.n_rows for cell in cells}


def _header(title: str, places: dict[Place, int]) -> Element:
    lines = []
    groups = Counter(group for group, _ in places)
    if set(groups) != {None}:
        labels = [
            element("th", "small groups" if group is None else group, colspan=str(n), scope="col")
            for group, n in groups.items()
        ]
        lines.append(element("tr", element("th"), labels, class_="groups"))
    epochs = [
        element(
            "th",
            "all" if epoch is None else f"epoch {epoch:g}",
            element("small", f"n = {n_rows:,}"),
            scope="col",
        )
        for (_, epoch), n_rows in places.items()
    ]
    return element("thead", lines, element("tr", element("th", title), epochs))


def _tested(measure: Measure | None) -> Element:
    if measure is None:
        return element("td", MISSING, class_="heat chance")
    cell = _heat(measure.value)
    cell.set("title", f"p = {quantity(measure.p, 2)}, corrected {quantity(measure.corrected_p, 2)}")
    if not measure.is_significant:
        cell.set("class", "heat chance")
    return cell


def _heat(value: float) -> Element:
    kind = "heat negative" if value < 0 else "heat"
    return element("td", figure(value, 2), class_=kind, style=f"--v:{abs(value):.2f}")
