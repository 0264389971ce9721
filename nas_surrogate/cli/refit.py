"""``nas-surrogate refit``: from trial logs to a saved formula and its report."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas_surrogate.cli.option_types import positive_count, positive_number
from nas_surrogate.cli.output import check_outputs, format_table, printable

if TYPE_CHECKING:
    from nas_surrogate.refitting.analysis import Analysis
    from nas_surrogate.refitting.validation import Comparison
    from nas_surrogate.surrogates.base import Surrogate

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an Optuna database URL or file, an NNI experiment's folder or export, or a table",
    )
    add("-o", "--out", default="formula.json", metavar="FILE", help="(default: %(default)s)")
    add("--report", metavar="FILE", help="also write the analysis as an HTML file")
    add("--base", metavar="FILE", help="a dataset surrogate to update, in place of a search")

    add = parser.add_argument_group("what to fit (default: recognised by name)").add_argument
    add("--target", metavar="COLUMN", help="the column or objective to predict")
    add("--features", nargs="+", metavar="COLUMN", help="the columns that the formula may read")
    add("--group", nargs="+", metavar="COLUMN", help="names each row's dataset or device")
    add("--family", metavar="COLUMN", help="names each row's family of architectures")
    add("--direction", choices=("maximize", "minimize"), help="which way the target is better")
    add("--study", nargs="+", metavar="NAME", help="if the storage has several")

    add = parser.add_argument_group("the search").add_argument
    add("--time-budget", type=positive_number, metavar="SECONDS", help="(default: about 2 minutes)")
    add("--engine", choices=("operon", "pysr"), default="operon", help="(default: %(default)s)")
    add("--max-nodes", type=positive_count, default=30, metavar="N", help="(default: %(default)s)")
    add("--n-jobs", type=int, default=-1, metavar="N", help="workers (default: one per core)")
    add("--seed", type=int, default=42, metavar="N", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Refit, then save the surrogate and the report. After Ctrl-C, they get other names."""
    from nas_surrogate.refitting.run import Refit, refit

    check_outputs([args.out, *filter(None, [args.report])], args.sources)
    options = ["target", "features", "group", "family", "direction", "study", "base"]
    options += ["time_budget", "engine", "max_nodes", "n_jobs", "seed"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = refit(args.sources, **{name: getattr(args, name) for name in options})
    is_partial = isinstance(result, Refit) and result._is_interrupted
    out, report = (_partial(p) if p and is_partial else p for p in (args.out, args.report))
    output: dict[str, Any] = {"summary": str(result), "report": report}
    output["files"] = _save(result.surrogate, Path(out), args.sources)
    if report:
        result.report(report)
    if isinstance(result, Refit):
        output |= result._facts
        output["formulas"] = [_describe(analysis) for analysis in result._analyses]
        output["comparisons"] = [_scores(comparison) for comparison in result._comparisons]
    output["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    if is_partial:
        print(printable(f"{render(output)} {args.out} was left as it was."), file=sys.stderr)
        raise KeyboardInterrupt
    return output


def render(result: Mapping[str, Any]) -> str:
    """The summary, a lone formula's scores beside the baselines, the warnings and the files."""
    formulas, lines = result.get("formulas", []), result["summary"].split("\n")
    # A formula stays on one line, to be copied.
    whole = tuple(f" = {one['formula']}" for one in formulas)
    blocks = ["\n".join(line if line.endswith(whole) else _wrap(line) for line in lines)]
    blocks += [_table(formulas[0]["comparisons"])] if len(formulas) == 1 else []
    said = tuple(text for one in formulas for text in one["summary"])
    new = [text for text in result["warnings"] if not text.endswith(said)]
    blocks.append("\n".join(_wrap(f"Warning: {text}") for text in new))
    blocks.append(f"Wrote {', '.join([*result['files'], *filter(None, [result['report']])])}.")
    return "\n\n".join(filter(None, blocks))


def _partial(output: str) -> str:
    """A new name beside the output, since an unfinished result must replace nothing."""
    path = Path(output).expanduser()
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_stem(f"{path.stem}.partial{ending}") for ending in endings)
    return str(next(name for name in names if not os.path.lexists(name)))


def _save(surrogate: Surrogate, path: Path, sources: list[str]) -> list[str]:
    """A latency limit takes one device's formula, so each of those also gets a file."""
    from nas_surrogate.surrogates.formula import GroupedFormula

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


def _table(comparisons: list[dict[str, Any]]) -> str:
    """The rank correlation among the good trials, if there is one, then each comparison's R²."""
    from nas_surrogate.refitting.scoring import R2, SPEARMAN_OF_GOOD

    columns = [(f"R², {one['title']}", one["scores"], R2) for one in comparisons]
    if columns and SPEARMAN_OF_GOOD in columns[0][1]["formula"]:
        columns.insert(0, (SPEARMAN_OF_GOOD, columns[0][1], SPEARMAN_OF_GOOD))
    rows = [["", *(title for title, _, _ in columns)]]
    for name in dict.fromkeys(name for _, scores, _ in columns for name in scores):
        values = (own[name][m]["value"] if name in own else math.nan for _, own, m in columns)
        cells = ["" if math.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([name[0].upper() + name[1:], *cells])
    return format_table(rows, right=range(1, len(rows[0]))) if columns else ""


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
