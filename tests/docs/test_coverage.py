"""Every page's snippets are run by some test, and every relative link leads somewhere."""

import itertools
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.manual import ROOT, SHELLS, snippets

PATTERNS = ("*.md", "docs/**/*.md", "examples/**/*.md", "integrations/**/*.md")
PAGES = sorted(p.relative_to(ROOT).as_posix() for pattern in PATTERNS for p in ROOT.glob(pattern))
MANUAL = [page for page in PAGES if page.startswith("docs/") or "/" not in page]
DATA = ("json", "jsonl", "yaml", "csv", "toml", "text")
TESTED = {
    page
    for test in (ROOT / "tests").rglob("test_*.py")
    for page in re.findall(r'run_page\(\s*"([^"]+)"', test.read_text(encoding="utf-8"))
}


def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def anchors(path):
    """The names that GitHub gives to a page's headings."""
    seen, found = Counter(), set()
    parts = tokens(path)
    for opening, title in itertools.pairwise(parts):
        if opening.type == "heading_open":
            text = "".join(child.content for child in title.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def broken_links(path):
    for token in tokens(path):
        for child in token.children or ():
            link = child.attrGet("href") or child.attrGet("src")
            if link and not (url := urlsplit(link)).scheme:
                target = path.parent / unquote(url.path) if url.path else path
                has_anchor = url.fragment and target.suffix == ".md"
                if not target.exists() or (has_anchor and url.fragment not in anchors(target)):
                    yield link


@pytest.mark.parametrize("page", MANUAL)
def test_its_snippets_are_run(page):
    languages = {snippet.language for snippet in snippets(page)}
    assert languages <= {"python", *SHELLS, *DATA}, "Name a language that the tests know."
    assert languages <= set(DATA) or page in TESTED, "Give it to tests.manual.run_page."


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    assert list(broken_links(ROOT / page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `It's` here\n\n|x|\n|-|\n|[a](#its-here) [b](a.md#gone) ![c](c.png)|\n\n[d](https://d)"
    )
    assert list(broken_links(page)) == ["a.md#gone", "c.png"]
