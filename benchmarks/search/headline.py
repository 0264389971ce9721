"""The README's table and picture, from the arena's searches on the reported tasks.

python -m benchmarks.search.headline DATA [--seeds 24] [--store FILE]
"""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.output import print_table
from benchmarks.search.arena import PEERS, Job, results
from benchmarks.search.tasks import REPORTED
from nas_surrogate.replay.arena import SHARES, speed_up

LABELS = {
    "median": "TPE and MedianPruner, Optuna's defaults",
    "halving": "TPE and SuccessiveHalvingPruner",
    "hyperband": "TPE and HyperbandPruner",
    "pruner-safe": "TPE and SurrogatePruner",
    "sampler-safe": "SurrogateSampler and SurrogatePruner",
    "sampler-fast": 'The same, with mode="fast"',
}
_STYLES = {
    "sampler-fast": {"color": "#0b5cad", "linestyle": "--"},
    "sampler-safe": {"color": "#0b5cad"},
    "halving": {"color": "0.55", "linestyle": "--"},
    "median": {"color": "0.25"},
}
_HALF_BUDGET = int(np.abs(SHARES - 0.5).argmin())


def plot(progress: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for name in ("sampler-safe", *(name for name in _STYLES if name != "sampler-safe")):
        axes.plot(100 * SHARES, progress[name].mean(axis=0), label=LABELS[name], **_STYLES[name])
    axes.set(xlabel="Epochs trained, as % of a budget of 12 or 20 full runs", xlim=(0, 100))
    axes.set(ylabel="Best model so far,\nin standard deviations above average", ylim=(0.5, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig("docs/images/search.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--store", type=Path, default=Path("build/arena.jsonl"))
    args = parser.parse_args()
    jobs = [Job(*key, 1) for key in itertools.product(LABELS, REPORTED, range(args.seeds))]
    known = results(args.data, jobs, args.store, 2)

    def by_task(field: str) -> dict[str, np.ndarray]:
        values = np.array([known[job][field] for job in jobs])
        values = values.reshape(len(LABELS), len(REPORTED), args.seeds, *values.shape[1:])
        return dict(zip(LABELS, values.mean(axis=2), strict=True))

    best, cost, progress = by_task("best"), by_task("cost"), by_task("progress")
    rows = []
    for name, label in LABELS.items():
        curves = zip(progress[name], *(progress[peer] for peer in PEERS), strict=True)
        speeds = [speed_up(ours, peers) for ours, *peers in curves]
        share, speed = np.exp(np.log([cost[name] / cost["median"], speeds]).mean(axis=1))
        at_trials = (best[name] - best["median"]).mean()
        at_epochs = (progress[name] - progress["median"])[:, _HALF_BUDGET].mean()
        rows.append(
            [label, f"{at_trials:+.2f}", f"{share:.0%}", f"{at_epochs:+.2f}", f"{speed:.2f}"]
        )
    print_table(["", "Gain, 50 trials", "Their epochs", "Gain, half the budget", "Speed-up"], rows)
    plot(progress)


if __name__ == "__main__":
    main()
