"""The report's sections, in order: the verdict and the warnings, the formula, the evidence."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from nas_surrogate.refitting.findings import FORMULA, Account, Findings, Score
from nas_surrogate.refitting.report import comparison_view as scores
from nas_surrogate.refitting.report.dependence_view import dependence
from nas_surrogate.refitting.report.formula_view import formula_views, usage
from nas_surrogate.refitting.report.markup import (
    Content,
    bullets,
    element,
    facts,
    folded,
    remark,
    row,
    section,
    table,
    words,
)
from nas_surrogate.refitting.report.numbers import figure
from nas_surrogate.refitting.report.page import write_page
from nas_surrogate.refitting.report.scatter import predicted_against_actual
from nas_surrogate.refitting.report.search_view import search_details, size_against_error

# Each verdict's headline and style.
_VERDICTS = {
    "useful": ("The formula is useful", "good"),
    "uncertain": ("Probably useful", "doubtful"),
    "no better than shipped": ("No better than the shipped surrogate", "doubtful"),
    "no better than the epoch": ("No better than the epoch alone", "doubtful"),
    "no better than the mean": ("No formula beats the mean", "bad"),
    "not validated": ("The formula is not validated", "doubtful"),
}


def write_report(account: Account, path: str | os.PathLike[str]) -> None:
    """Write the report of a refit. A failure leaves any old file whole."""
    targets = dict.fromkeys(findings.formula.card.target for findings in account.findings)
    write_page(
        path,
        f"Refit of {', '.join(targets)}" if targets else "Refit",
        _one(account) if len(account.findings) == 1 else _several(account),
        section("Across devices", scores.comparisons(account.comparisons, level=3)),
        section("Data", _data(account)),
        section("Settings and provenance", _provenance(account)),
    )


def _one(account: Account) -> Content:
    [findings] = account.findings
    return [
        _verdict(findings),
        _warnings([warning for warning in account.warnings if warning not in findings.summary]),
        section(
            f"The formula for {findings.label}" if findings.label else "The formula",
            formula_views(findings.formula),
            _limits(findings, account),
        ),
        section("How to use it", usage(findings, is_grouped=False)),
        _evidence(findings, level=2),
    ]


def _several(account: Account) -> Content:
    rows, sections = [], []
    for index, findings in enumerate(account.findings):
        anchor = f"device-{index}"
        headline, style = _VERDICTS[findings.verdict]
        r2 = Score(math.nan)
        if findings.comparisons:
            r2 = scores.first_score(findings.comparisons[0], FORMULA)
        link = element("a", findings.label, href=f"#{anchor}")
        verdict = words(element("span", headline, class_=f"badge {style}"))
        rows.append(row(link, verdict, scores.score_cell(r2), scores.bar_cell(r2)))
        content = [
            element("h2", findings.label),
            _verdict(findings),
            formula_views(findings.formula),
            _limits(findings, account),
            folded("The evidence", _evidence(findings, level=3)),
        ]
        sections.append(element("section", content, id=anchor))
    usable = [findings for findings in account.findings if findings.formula.inputs]
    return [
        _warnings(account.warnings),  # First, as the table can fill a screen.
        table(["Device", "Verdict", "Held-out R²", ""], rows),
        section("How to use them", usage(usable[0], is_grouped=True) if usable else None),
        sections,
    ]


def _verdict(findings: Findings) -> Element:
    headline, style = _VERDICTS[findings.verdict]
    sentences = [element("p", sentence) for sentence in findings.summary]
    return _box(headline, sentences, style=style)


def _warnings(warnings: Sequence[str]) -> Element | None:
    return _box("Warnings", bullets(warnings), style="doubtful") if warnings else None


def _box(title: str, content: Content, *, style: str) -> Element:
    return element("div", element("p", title, class_="title"), content, class_=f"box {style}")


def _limits(findings: Findings, account: Account) -> Element | None:
    said = {*account.warnings, *findings.summary}
    return bullets([limit for limit in findings.formula.card.limits if limit not in said])


def _evidence(findings: Findings, *, level: int) -> Content:
    scatter = predicted_against_actual(
        findings.actual, findings.predicted, scale=findings.scale, groups=findings.groups
    )
    charts = [chart for chart in (size_against_error(findings.front), scatter) if chart is not None]
    sections = {
        "The fit": element("div", charts, class_="pair") if charts else None,
        "Beside the baselines": scores.comparisons(findings.comparisons, level=level + 1),
        "What the target depends on": dependence(findings.screening),
        "Inputs that move together": _inflation(findings),
        "The search": search_details(findings),
        "Notes": bullets([n for n in findings.notes if n not in findings.screening.notes]),
    }
    return [section(title, content, level=level) for title, content in sections.items()]


def _inflation(findings: Findings) -> Content:
    if not findings.inflation:
        return None
    rows = [row(name, figure(factor, 2)) for name, factor in findings.inflation.items()]
    meaning = remark(
        "A variance inflation factor of 1 means that an input varies freely of the others. Above "
        "5 or so, the data can hardly tell its effect from theirs."
    )
    return [meaning, table(["Input", "Variance inflation"], rows)]


def _data(account: Account) -> Content:
    counts = {name: f"{count:,}" for name, count in account.counts.items()}
    sources = [element("code", source) for source in account.sources]
    return [bullets(sources), facts(counts), bullets(account.notes)]


def _provenance(account: Account) -> Element | None:
    known = dict(account.settings)
    cards = [findings.formula.card for findings in account.findings]
    for name, value in cards[0].provenance.items() if cards else ():
        if all(card.provenance.get(name) == value for card in cards):
            known.setdefault(name.replace("_", " "), value)
    return facts(known)
