"""``nas-surrogate refit``: from trial logs to a saved formula and its report."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nas_surrogate.cli.output import Result, check_outputs, format_table, printable, wrap
from nas_surrogate.refitting.analysis import Analysis
from nas_surrogate.refitting.run import Refit, refit
from nas_surrogate.refitting.scoring import R2, SPEARMAN_OF_GOOD
from nas_surrogate.refitting.validation import FORMULA, Comparison
from nas_surrogate.surrogates.base import Surrogate
from nas_surrogate.surrogates.formula import GroupedFormula


def run(args: argparse.Namespace) -> Result:
    """Refit, then save the surrogate and the report. After Ctrl-C, they get other names."""
    check_outputs([args.out, args.report], args.sources)
    options = ["target", "features", "group", "family", "direction", "study", "base"]
    options += ["time_budget", "engine", "max_nodes", "n_jobs", "seed"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = refit(args.sources, **{name: getattr(args, name) for name in options})
    is_partial = isinstance(found, Refit) and found._is_interrupted
    out, report = (_partial(p) if p and is_partial else p for p in (args.out, args.report))
    files = _save(found.surrogate, Path(out), args.sources)
    if report:
        found.report(report)
    facts: dict[str, Any] = {"summary": str(found), "report": report, "files": files}
    analyses = found._analyses if isinstance(found, Refit) else []
    if isinstance(found, Refit):
        facts |= {**found._facts, "formulas": [_describe(one) for one in analyses]}
        facts["comparisons"] = [_scores(comparison) for comparison in found._comparisons]
    facts["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    # A formula stays on one line, to be copied.
    whole = tuple(f" = {one.formula}" for one in analyses)
    said = tuple(text for one in analyses for text in one.summary)
    paragraphs = [
        "\n".join(line if line.endswith(whole) else wrap(line) for line in str(found).split("\n")),
        _table(analyses[0].comparisons) if len(analyses) == 1 else "",
        "\n".join(wrap(f"Warning: {one}") for one in facts["warnings"] if not one.endswith(said)),
        f"Wrote {', '.join(filter(None, [*files, report]))}.",
    ]
    result = Result(facts, paragraphs)
    if is_partial:
        print(f"{result} {printable(args.out)} was left as it was.", file=sys.stderr)
        raise KeyboardInterrupt
    return result


def _partial(output: str) -> str:
    """A new name beside the output, since an unfinished result must replace nothing."""
    path = Path(output).expanduser()
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_stem(f"{path.stem}.partial{ending}") for ending in endings)
    return str(next(name for name in names if not os.path.lexists(name)))


def _save(surrogate: Surrogate, path: Path, sources: list[str]) -> list[str]:
    """A latency limit takes one device's formula, so each of those also gets a file."""
    files: dict[Path, Surrogate] = {path: surrogate}
    if isinstance(surrogate, GroupedFormula) and surrogate.fallback is None:
        read = {Path(source).expanduser().resolve() for source in sources}
        for number, (label, formula) in enumerate(surrogate.formulas.items()):
            words = re.findall(r"\w+", label.lower()[:80])
            own = path.with_stem("-".join([path.stem, *words]))
            while own in files or own.expanduser().resolve() in read:
                own = own.with_stem(f"{own.stem}-{number}")
            files[own] = formula
    for target, each in files.items():
        each.save(target)
    return list(map(str, files))


def _describe(analysis: Analysis) -> dict[str, Any]:
    return {
        "label": analysis.label,
        "target": analysis.formula.card.target,
        "formula": str(analysis.formula),
        "verdict": analysis.verdict.name,
        "summary": analysis.summary,
        "instead": analysis.verdict.instead,
        "advice": analysis.advice,
        "comparisons": [_scores(comparison) for comparison in analysis.comparisons],
        "notes": [*analysis.search.screening.notes, *analysis.notes],
    }


def _scores(comparison: Comparison) -> dict[str, Any]:
    scores = {
        predictor: {measure: score._asdict() for measure, score in own.items()}
        for predictor, own in comparison.scores.items()
    }
    formulas = {part: str(formula) for part, formula in comparison.formulas.items()}
    return {**comparison._asdict(), "scores": scores, "formulas": formulas}


def _table(comparisons: Sequence[Comparison]) -> str:
    """The rank correlation among the good trials, if there is one, then each comparison's R²."""
    columns = [(f"R², {one.title}", one.scores, R2) for one in comparisons]
    if columns and SPEARMAN_OF_GOOD in columns[0][1][FORMULA]:
        columns.insert(0, (SPEARMAN_OF_GOOD, columns[0][1], SPEARMAN_OF_GOOD))
    rows = [["", *(title for title, _, _ in columns)]]
    for name in dict.fromkeys(name for _, scores, _ in columns for name in scores):
        values = (own[name][m].value if name in own else math.nan for _, own, m in columns)
        cells = ["" if math.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([name[0].upper() + name[1:], *cells])
    return format_table(rows, right=range(1, len(rows[0]))) if columns else ""
