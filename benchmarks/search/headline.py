"""The README's table and picture, from the arena's stored searches on the set-aside tasks.

python -m benchmarks.search.headline DATA [--store FILE] [--peers FILE]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.output import print_table
from benchmarks.search.arena import Results, add_store_arguments, entries_of, summed_up
from benchmarks.search.suites import SUITES
from nas_surrogate.replay.summary import SHARES

LABELS = {
    "median": "TPE and MedianPruner, Optuna's defaults",
    "halving": "TPE and SuccessiveHalvingPruner",
    "hyperband": "TPE and HyperbandPruner",
    "pruner-safe": "TPE and SurrogatePruner",
    "sampler-safe": "SurrogateSampler and SurrogatePruner",
    "sampler-fast": 'The same, with mode="fast"',
}
_STYLES = {
    "sampler-safe": {"color": "#0b5cad"},
    "sampler-fast": {"color": "#0b5cad", "linestyle": "--"},
    "halving": {"color": "0.55", "linestyle": "--"},
    "median": {"color": "0.25"},
}


def plot(progress: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for name, style in _STYLES.items():
        axes.plot(100 * SHARES, progress[name], label=LABELS[name], **style)
    axes.set(xlabel="Training time, as % of a budget of 12 or 20 full runs", xlim=(0, 100))
    axes.set(ylabel="Best model so far,\nin standard deviations above average", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--suite", choices=list(SUITES), default="set-aside")
    parser.add_argument("--picture", type=Path, default=Path("docs/images/search.png"))
    add_store_arguments(parser)
    args = parser.parse_args()
    cases, rows, progress = SUITES[args.suite], [], {}
    results = Results(entries_of(list(LABELS), cases), args)
    for name, label in LABELS.items():
        figures = [results.figures(name, case) for case in cases]
        mean, worst = summed_up(figures), min(one["speed-up"] for one in figures)
        low, high = np.quantile(mean["resampled"], [0.025, 0.975])
        speed = f"{mean['speed-up']:.2f} ({low:.2f} to {high:.2f})"
        rows.append([label, speed, f"{worst:.2f}", f"{mean['gain']:+.2f}", f"{mean['cost']:.0%}"])
        progress[name] = np.mean([results.by_seed((name, case)) for case in cases], axis=(0, 1))
    print_table(["", "Speed-up", "On the worst task", "Gain, 50 trials", "Their time"], rows)
    plot(progress, args.picture)


if __name__ == "__main__":
    main()
