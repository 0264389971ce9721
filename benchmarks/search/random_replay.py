"""Compare pruners where candidates are drawn at random, so that rejecting pays.

    python -m benchmarks.search.random_replay DATA [--seeds 100] [--mode fast] [--pools lemur5 ...]

The cost is the epochs spent until a run in the pool's best 5% has trained to the end.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import optuna
from joblib import Parallel, delayed

from benchmarks.output import print_table
from benchmarks.search.pools import GROUPS, load_pool
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.replay.peers import PEERS, make_peer
from nas_surrogate.replay.search import search
from nas_surrogate.replay.summary import costs, geometric_mean


def log_ratios(name: str, args: argparse.Namespace) -> np.ndarray:
    """For each seed, the log of the best peer's cost over ours."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pool = load_pool(args.data, name)
    pruners = [make_peer(peer, pool.n_steps) for peer in PEERS if peer != "none"]
    pruners.append(SurrogatePruner(args.surrogate, max_steps=pool.n_steps, mode=args.mode))
    *peers, ours = (
        np.log(costs([search(pool, pruner, seed) for seed in range(args.seeds)], "steps"))
        for pruner in pruners
    )
    return min(peers, key=np.mean) - ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--mode", default="fast")
    parser.add_argument("--surrogate")
    parser.add_argument("--pools", nargs="+", default=list(GROUPS))
    args = parser.parse_args()
    rows = []
    for group in args.pools:
        ratios = np.array(Parallel(2)(delayed(log_ratios)(name, args) for name in GROUPS[group]))
        mean = "{:.2f} ({:.2f} to {:.2f})".format(*geometric_mean(np.exp(ratios.mean(axis=0))))
        rows.append([group, mean, f"{np.exp(ratios.mean(axis=1).min()):.2f}"])
    print_table(["Pools", "Best peer's cost over ours", "Worst pool"], rows)


if __name__ == "__main__":
    main()
