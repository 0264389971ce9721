"""Best value against cost, for several pruners."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nas_surrogate.replay.pool import Pool
from nas_surrogate.replay.search import Search
from nas_surrogate.replay.summary import best_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_best_against_cost(
    ax: Axes, pool: Pool, searches: Mapping[str, Sequence[Search]], *, max_steps: int, top: float
) -> None:
    """Draw each pruner's median search, and the middle half of the searches of the first."""
    budgets = np.linspace(pool.n_steps, max_steps, 200)
    for index, (name, results) in enumerate(searches.items()):
        quartiles = np.quantile(
            best_scores(results, budgets), [0.25, 0.5, 0.75], axis=0, method="lower"
        )
        low, median, high = pool.sign * np.where(np.isfinite(quartiles), quartiles, np.nan)
        is_ours = index == 0
        ax.plot(budgets, median, label=name, linewidth=2.5 if is_ours else 1.2, zorder=3 + is_ours)
        if is_ours:
            ax.fill_between(budgets, low, high, alpha=0.15, linewidth=0)
    target = pool.winning_score(top)
    ax.axhline(pool.sign * target, color="grey", linestyle="--", label=f"best {top:.0%} of runs")
    # Poor first results would squeeze the part that matters into a line.
    worst, best = pool.winning_score(0.4), pool.scores.max()
    if worst < best:
        ax.set_ylim(*sorted([pool.sign * worst, pool.sign * (best + 0.05 * (best - worst))]))
    ax.set(xlabel="Epochs spent", ylabel="Best finished value, median search")
    ax.set_title(pool.name, parse_math=False)
    ax.legend(fontsize="small")
