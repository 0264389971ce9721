import re

import pytest

from nas_surrogate.optuna import report
from tests.reporting.pages import Page

HEADINGS = ["What to do next", "The best model", "The trade-off", "What was saved"]


@pytest.fixture
def read(tmp_path):
    """Write a study's report, check what holds of every page, and return its facts and itself."""

    def read(study, **options):
        facts = report(study, tmp_path / "report.html", **options)
        page = Page(tmp_path / "report.html")
        assert re.findall("<h2>(.*?)</h2>", page.source)[:5] == [
            *HEADINGS,
            "What may have been lost",
        ]
        assert all(link.startswith(("#", "data:")) for link in page.links)
        assert not {"script", "img", "link"} & page.tags
        for part in ("best", "trade_off", "saved", "lost", "next"):
            assert facts[part]["summary"] and all(s in page.text for s in facts[part]["summary"])
        return facts, page

    return read
