"""A search's report as one HTML file."""

from __future__ import annotations

import dataclasses
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.page import MISSING, quantity, write_page
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.reporting import charts
from nas_surrogate.reporting.answers import PROMISING, answer, chance_in_words, count
from nas_surrogate.reporting.forecasts import evenly
from nas_surrogate.reporting.leaders import PREDICTED, JudgedSearch
from nas_surrogate.reporting.rerun import source_of

_TEMPLATE = Path(__file__).with_name("templates") / "report.html"


@contextmanager
def paused_collection() -> Iterator[None]:
    """Half of the time to read a large database goes on scanning its rows for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def write_report(
    log: TrialLog, path: str | os.PathLike[str], constraints: Sequence[Constraint] = ()
) -> dict[str, Any]:
    """Write the page, and return its facts as plain values. A failure leaves any old file whole."""
    search = JudgedSearch(log, constraints)
    answers = answer(search)
    unit, lost = answers.saved.unit, answers.lost.candidates
    write_page(
        path,
        _TEMPLATE,
        # Optuna's name for a study that was given none.
        "Search report" if log.name.startswith("no-name-") else log.name,
        search=search,
        answers=answers,
        trade_offs=[charts.trade_off_chart(search, one, lost) for one in answers.trade_off.fronts],
        curves=charts.curves_chart(search, unit),
        dry_curves=answers.lost.dry_run and charts.curves_chart(search, unit, as_if_not_dry=True),
        prospects=charts.prospects_chart(search, lost, unit),
        savings=charts.savings_chart(search),
        forecasts=charts.forecasts_chart(search),
        progress=charts.progress_chart(search),
        chance=chance_in_words,
        count=count,
        evenly=evenly,
        predicted=PREDICTED,
        promising=PROMISING,
        source_of=source_of,
        objective_titles=[search.title(name) for name in search.signs],
        missing=MISSING,
        setting=_setting,
    )
    return dataclasses.asdict(answers)


def _setting(value: Any) -> str:
    """A parameter's value for reading. The code on the page has all its digits."""
    if not is_number(value):
        return str(getattr(value, "__name__", value))
    return f"{value:,.0f}" if value == int(value) and abs(value) < 1e9 else quantity(value, 3)
