"""Two of the report's charts, on a user's own axes. Matplotlib is imported only for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from optuna import Study

from nas_surrogate.logs.optuna_study import read_study

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
