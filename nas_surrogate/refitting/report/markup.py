"""HTML as a tree. A string is always text, so nothing of the user's can become markup."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

Content: TypeAlias = "str | Element | Iterable[Content] | None"


def element(tag: str, *content: Content, **attributes: str) -> Element:
    """An element. In attribute names, ``class_`` is ``class`` and ``aria_label`` ``aria-label``."""
    names = {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    parent = Element(tag, names)
    _append(parent, content)
    return parent


def section(title: str, *content: Content, level: int = 2) -> Element | None:
    """Content under a heading, or nothing if there is no content."""
    body = element("section", content)
    if not len(body) and not body.text:
        return None
    return element("section", element(f"h{level}", title), body.text, list(body))


def folded(summary: str, *content: Content) -> Element:
    """Content that opens on a click."""
    return element("details", element("summary", summary), content)


def remark(*content: Content) -> Element:
    """A paragraph on how to read something."""
    return element("p", content, class_="remark")


def bullets(items: Sequence[Content]) -> Element | None:
    """A list, or nothing if it is empty."""
    return element("ul", [element("li", item) for item in items]) if items else None


def facts(values: Mapping[str, str]) -> Element | None:
    """Values by name, or nothing if there are none."""
    pairs = [(element("dt", name), element("dd", value)) for name, value in values.items()]
    return element("dl", pairs) if pairs else None


def row(label: Content, *cells: Content, is_marked: bool = False) -> Element:
    """A table's row. A cell is a ``td`` element, or what goes into one."""
    data = [c if isinstance(c, Element) and c.tag == "td" else element("td", c) for c in cells]
    attributes = {"class_": "marked"} if is_marked else {}
    return element("tr", element("th", label, scope="row"), data, **attributes)


def words(*content: Content) -> Element:
    """A table's cell that holds text, where the others hold figures."""
    return element("td", content, class_="words")


def table(header: Sequence[str] | Element, rows: Sequence[Element]) -> Element | None:
    """A table that scrolls sideways if it must, or nothing if it has no rows.

    Args:
        header: The columns' titles, or a ``thead`` element.
    """
    if not rows:
        return None
    if not isinstance(header, Element):
        titles = [
            element("th", title, scope="col", class_=cell.get("class", ""))
            for title, cell in zip(header, rows[0], strict=True)
        ]
        header = element("thead", element("tr", titles))
    return element("div", element("table", header, element("tbody", rows)), class_="scroll")


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + content
        else:
            parent.text = (parent.text or "") + content
    elif content is not None:
        for item in content:
            _append(parent, item)
