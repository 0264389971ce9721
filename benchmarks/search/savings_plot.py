"""Draw the README's plot: what each pruner spends to finish a winner, in replay.

    python -m benchmarks.search.savings_plot DATA [--out docs/images/savings.png]

It shows the searches of ``benchmarks.search.replay``, and runs those that are not yet in its cache.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.search import pools
from benchmarks.search.replay import Bench
from nas_surrogate.replay.summary import Estimate, costs, geometric_mean

PRUNERS = {
    "none": "No pruning",
    "median": "Median",
    "hyperband": "Hyperband",
    "best-tenth": "Best tenth after 1 epoch",
    "halving": "SuccessiveHalving",
    "default": "nas-surrogate, defaults",
}
GROUPS = {
    "lemur5": "LEMUR, 5 epochs",
    "lemur50": "LEMUR, 50 epochs",
    "cnn": "Held-out CNN space",
    "taskset": "TaskSet, no prior",
}


def epochs_to_a_winner(bench: Bench, group: str, pruner: str) -> Estimate:
    spent = [costs(bench.searches(pool, pruner), "steps") for pool in pools.GROUPS[group]]
    # Pools share their seeds, so a seed's mean over the pools is the independent sample.
    return geometric_mean(np.exp(np.log(spent).mean(axis=0)))


def draw(ax: Axes, title: str, estimates: list[Estimate]) -> None:
    value, low, high = np.array(estimates).T
    colours = ["#1f6fb2" if pruner == "default" else "#b9bec4" for pruner in PRUNERS]
    bars = ax.barh(
        list(PRUNERS.values()),
        value,
        xerr=[value - low, high - value],
        color=colours,
        error_kw={"elinewidth": 0.8, "ecolor": "#444444"},
    )
    ax.bar_label(bars, fmt="%.0f", padding=3)
    ax.set_title(title, loc="left", fontsize="medium")
    ax.set(xticks=[], xlim=(0, 1.25 * high.max()))
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/images/savings.png"))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    bench = Bench(args.data, n_seeds=100, top=0.05)
    figure = Figure(figsize=(9.5, 2.6), layout="constrained")
    axes = figure.subplots(ncols=len(GROUPS), sharey=True)
    for ax, (group, title) in zip(axes, GROUPS.items(), strict=True):
        draw(ax, title, [epochs_to_a_winner(bench, group, pruner) for pruner in PRUNERS])
    axes[0].invert_yaxis()
    axes[0].get_yticklabels()[-1].set_fontweight("bold")
    figure.suptitle("Epochs trained until a model in the best 5% has finished", fontweight="bold")
    figure.supxlabel(
        "Recorded runs in random order. Geometric means of 100 seeds, with 95% intervals. Some "
        "LEMUR and TaskSet pools were tuned on.",
        fontsize="small",
    )
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
