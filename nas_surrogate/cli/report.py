"""``nas-surrogate report``: one page on what a search found, saved and may have lost."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nas_surrogate.cli.output import check_outputs

if TYPE_CHECKING:
    from nas_surrogate.logs.trial import TrialLog
    from nas_surrogate.names import Direction

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "source",
        help="an Optuna database URL, SQLite file or journal file; an NNI experiment's folder, "
        "database or export; a folder of Lightning's CSV logs; or a table of trials",
    )
    add("-o", "--out", default="report.html", metavar="FILE", help="(default: %(default)s)")
    add("--study", metavar="NAME", help="the study's name, if the storage holds several")
    add(
        "--direction",
        choices=("maximize", "minimize"),
        nargs="+",
        help="which way each objective is better, if the source does not record that",
    )
    add("--value", metavar="COLUMN", help="a table's column of results, if its name is unusual")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Read the search, without changing it, and write its page."""
    check_outputs([args.out], [args.source])

    from nas_surrogate.logs.layouts import ColumnChoice
    from nas_surrogate.logs.reading import read_logs
    from nas_surrogate.reporting.report import paused_collection, write_report

    columns = ColumnChoice(value=args.value, value_option="--value")
    with paused_collection():
        [log] = read_logs(args.source, studies=[args.study] if args.study else [], columns=columns)
        return {**write_report(_directed(log, args.direction), args.out), "report": args.out}


def render(result: Mapping[str, Any]) -> str:
    """Each answer in its sentences, and the advice as a list."""
    parts = [" ".join(result[name]["summary"]) for name in ("saved", "best", "lost", "trade_off")]
    paragraphs = [textwrap.fill(part, _WIDTH) for part in [*parts, " ".join(result["notes"])]]
    steps = (
        textwrap.wrap(f"- {s}", _WIDTH, subsequent_indent="  ") for s in result["next"]["summary"]
    )
    paragraphs.insert(2, "\n".join(line for step in steps for line in step))
    return "\n\n".join([*filter(None, paragraphs), f"Wrote {result['report']}."])


def _directed(log: TrialLog, directions: Sequence[Direction] | None) -> TrialLog:
    if not directions and all(log.objectives.values()):
        return log
    if not directions or len(directions) != len(log.objectives):
        raise ValueError(
            "Say which way is better, with --direction and maximize or minimize for each of: "
            f"{', '.join(log.objectives)}."
        )
    given = dict(zip(log.objectives, directions, strict=True))
    if log.is_direction_recorded and given != log.objectives:
        recorded = " ".join(map(str, log.objectives.values()))
        raise ValueError(f"The source records its direction, as {recorded}. Drop --direction.")
    return dataclasses.replace(log, objectives=given, is_direction_recorded=True)
