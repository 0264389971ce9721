"""A self-contained page around some content."""

from __future__ import annotations

import os
import re
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import tostring

from nas_surrogate._internal.files import write_atomically
from nas_surrogate.refitting.report.markup import Content, element

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

# HTML allows no control characters, and UTF-8 no surrogates, which undecodable file names hold.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def write_page(path: str | os.PathLike[str], title: str, *content: Content) -> None:
    """Write an HTML file with ``title`` as its heading. A failure leaves any old file whole."""
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", style),
    )
    body = element("body", element("main", element("h1", title), content))
    text = tostring(element("html", head, body, lang="en"), encoding="unicode", method="html")
    text = _UNWRITABLE.sub("\N{REPLACEMENT CHARACTER}", text)
    write_atomically(Path(path).expanduser(), f"<!DOCTYPE html>\n{text}\n".encode())
