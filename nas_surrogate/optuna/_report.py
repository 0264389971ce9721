"""What a study shows afterwards: a table, a page and two of its charts.

Matplotlib is slow to import, and a search does not need it, so each imports its own drawing.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from optuna import Study

from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna._study import check_study, read_with_limits, signs_of
from nas_surrogate.reporting.explanation import decision_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def explain(study: Study) -> pd.DataFrame:
    """A row per trial, with what was predicted, what was decided and why.

    It reads only the storage, so the study may be loaded with any pruner.

    Returns:
        A table with these columns.

        - ``number`` and ``state``: as in Optuna.
        - ``gate``: ``passed``, ``forced``, ``rejected`` or ``infeasible``, and in studies of the
          first release ``audited``. It is missing if the trial never met the gate.
        - ``decision``: ``stopped`` if the pruner stopped it, else as ``gate``, else ``kept``.
          In a dry run, ``would be stopped`` and ``would be rejected`` stand in.
        - ``prediction``, ``low``, ``high``: the final value as forecast at the decision, and its
          90% interval. They are NaN until one trial has finished and three have trained.
        - ``value``: the first objective, if the trial completed. ``steps``: its number of reports.
        - ``params``, ``macs``, ``ms``: the model's size and latency, where known.
        - ``verified``: False if some limit could not be settled.
        - ``ahead_of_best``: True for a trial that was stopped while ahead of where the best trial
          stood at that step. These are the ones worth a second run.
        - ``reason``: the decision in words.
    """
    check_study("explain", study)
    return decision_table(read_study(study).trials, signs_of(study)[0])


def report(
    study: Study,
    path: str | os.PathLike[str],
    *,
    constraints: Constraint | Iterable[Constraint] | None = None,
) -> dict[str, Any]:
    """Write one HTML page, which needs no network, on what a study found, saved and may have lost.

    It only reads the storage, so the study may be running, and may have any sampler and pruner.

    Args:
        study: The study.
        path: The file to write. An old one is replaced whole or not at all.
        constraints: The limits to judge by. By default our sampler's, or else those that the
            latest trial ran under.

    Returns:
        The page's facts, as ``nas-surrogate report --json`` prints them.
    """
    check_study("report", study)
    from nas_surrogate.reporting.report import paused_collection, write_report

    with paused_collection():
        log, limits = read_with_limits(study, constraints)
        log = dataclasses.replace(log, origin=f"study {study.study_name}")
        return write_report(log, path, limits)


def plot_forecasts(study: Study, *, ax: Axes | None = None) -> Axes:
    """Plot each completed trial's forecast and 90% interval against its actual value.

    Trials complete because they did well, so more of them lie above their forecast than below.

    Args:
        study: A study with one objective.
        ax: Where to draw. By default, a new figure.
    """
    from nas_surrogate.reporting.charts import forecasts_chart
    from nas_surrogate.reporting.leaders import JudgedSearch

    if not (chart := forecasts_chart(JudgedSearch(read_study(study)))):
        raise ValueError(
            "No completed trial has a forecast yet. SurrogatePruner makes them in studies with "
            "one objective, once one trial has finished and three have trained."
        )
    return chart.plot(ax)


def plot_savings(study: Study, *, ax: Axes | None = None) -> Axes:
    """Plot what was spent, and what was saved against running every trial to the end.

    Args:
        study: A study with a completed trial, which shows how long a full one is.
        ax: Where to draw. By default, a new figure.
    """
    from nas_surrogate.reporting.charts import savings_chart
    from nas_surrogate.reporting.leaders import JudgedSearch

    if not (chart := savings_chart(JudgedSearch(read_study(study)))):
        raise ValueError("No trial has completed yet, so the length of a full one is unknown.")
    return chart.plot(ax)
