"""``nas-surrogate report``: one page on what a search found, saved and may have lost."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence

from nas_surrogate.cli.output import Result, check_outputs, wrap
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import Direction
from nas_surrogate.reporting.report import paused_collection, write_report


def run(args: argparse.Namespace) -> Result:
    """Read the search, without changing it, write its page, and give each answer's sentences."""
    check_outputs([args.out], [args.source])
    columns = ColumnChoice(value=args.value, value_option="--value")
    with paused_collection():
        [log] = read_logs(args.source, studies=[args.study] if args.study else [], columns=columns)
        facts = write_report(_directed(log, args.direction), args.out)
    parts = [facts[name]["summary"] for name in ("saved", "best", "lost", "trade_off")]
    paragraphs = [wrap(" ".join(part)) for part in [*parts, facts["notes"]]]
    paragraphs.insert(2, "\n".join(wrap(f"- {step}", "  ") for step in facts["next"]["summary"]))
    return Result({**facts, "report": args.out}, [*paragraphs, f"Wrote {args.out}."])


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
