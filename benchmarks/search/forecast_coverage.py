"""How often the 90% intervals that ``explain`` shows hold the value that the run really reached.

python -m benchmarks.search.forecast_coverage DATA [--tuning]
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import optuna
import pandas as pd

from benchmarks.search.pools import GROUPS, TUNING, load_pool
from benchmarks.search.replay import print_table
from benchmarks.search.variants import make_ours
from nas_surrogate.optuna import explain
from nas_surrogate.replay.pool import Pool
from nas_surrogate.replay.search import offer_runs

SEEDS = range(1000, 1015)
N_TRIALS = 100


def forecasts(pool: Pool) -> pd.DataFrame:
    tables = []
    for seed in SEEDS:
        pruner = make_ours("default", pool.name, pool.n_steps, seed)
        offers = list(islice(offer_runs(pool, pruner, seed), N_TRIALS))
        actual = [pool.sign * pool.scores[offer.run_index] for offer in offers]
        tables.append(explain(offers[0].trial.study).assign(actual=actual))
    table = pd.concat(tables).dropna(subset="prediction")
    finite = pool.scores[np.isfinite(pool.scores)]
    # Against the interval that someone would give who knew the pool but not the trial.
    width = (table["high"] - table["low"]) / np.ptp(np.quantile(finite, [0.05, 0.95]))
    is_covered = table["actual"].between(table["low"], table["high"])
    return table.assign(is_covered=is_covered, width=width, pool=pool.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tuning", action="store_true", help="score the pools fitted on instead")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    unseen = [name for names in GROUPS.values() for name in names if name not in TUNING]
    groups = defaultdict(list)
    for name in TUNING if args.tuning else unseen:
        table = forecasts(load_pool(args.data, name))
        groups[name.split("/")[0]].append(table)
        groups["all"].append(table)
    rows = []
    for group, tables in sorted(groups.items()):
        table = pd.concat(tables)
        by_pool = table.groupby("pool")["is_covered"].mean()
        kinds = [table["steps"] == 0, table["decision"] == "stopped", table["state"] == "COMPLETE"]
        rows.append(
            [
                group,
                f"{table['is_covered'].mean():.1%}",
                f"{by_pool.min():.0%} to {by_pool.max():.0%}",
                *(f"{table['is_covered'][kind].mean():.0%}" for kind in kinds),
                *(f"{table['width'][kind].median():.2f}" for kind in kinds[:2]),
            ]
        )
    header = ["Pools", "Covered", "By pool", "Rejected", "Stopped", "Finished"]
    print_table([*header, "Width at the gate", "Width at a stop"], rows)


if __name__ == "__main__":
    main()
