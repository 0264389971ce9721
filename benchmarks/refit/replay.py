"""Does a formula refitted from one study make the next search on that space cheaper?

    python -m benchmarks.refit.replay DATA

Each pool is cut in two. A first study runs on one half with no pruning, and is refitted.
The next searches run on the other half, so they meet no run that the formula was fitted on.
"""

from __future__ import annotations

import argparse
import dataclasses
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import optuna

from benchmarks.refit.common import findings_for, kept
from benchmarks.search import pools
from benchmarks.search.replay import print_table
from benchmarks.search.variants import FOLDS
from nas_surrogate import catalog
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.refitting.sources.gather import gather
from nas_surrogate.replay.search import offer_runs, search
from nas_surrogate.replay.summary import costs, geometric_mean

_PRIOR = catalog.BUILT_IN["lemur-prior"]


class _NoPruning(SurrogatePruner):
    """Replay shows the models to this pruner's gate, so that the study records their features."""

    def prune(self, study: object, trial: object) -> bool:
        return False


def hide_from_prior(pool: str) -> None:
    """Make the built-in prior one that has not seen the pool's dataset."""
    group, dataset = pool.split("/")
    unseen = str((FOLDS / f"{dataset}.json").resolve())
    catalog.BUILT_IN["lemur-prior"] = unseen if group.startswith("lemur") else _PRIOR
    catalog.built_in.cache_clear()


def gains(name: str, args: argparse.Namespace) -> np.ndarray:
    """For each seed, the cost with the built-in prior over that with the formula."""
    pool = pools.load_pool(args.data, name)
    order = np.random.default_rng(0).permutation(len(pool.runs))
    first, second = (
        dataclasses.replace(pool, runs=[pool.runs[index] for index in half])
        for half in (order[::2], order[1::2])
    )
    hide_from_prior(name)
    pruner = _NoPruning(max_reject_rate=0)
    study = list(islice(offer_runs(first, pruner, 0), args.trials))[-1].trial.study
    key = f"replay-{args.trials}-{name.replace('/', '-')}"
    findings = kept(key, partial(findings_for, gather(study), 15))
    options = {"max_steps": pool.n_steps, "max_reject_rate": args.max_reject_rate}
    before, after = (
        [
            search(second, SurrogatePruner(surrogate, seed=seed, **options), seed)
            for seed in range(args.seeds)
        ]
        for surrogate in (None, findings.formula)
    )
    ratios = costs(before, "steps") / costs(after, "steps")
    print(
        name,
        f"{geometric_mean(ratios).value:.2f}",
        findings.verdict,
        findings.formula,
        flush=True,
    )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=100, help="of the first study")
    parser.add_argument("--max-reject-rate", type=float, default=0.7)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--groups", nargs="+", choices=pools.GROUPS, default=list(pools.GROUPS))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    table = []
    for group in args.groups:
        names = pools.GROUPS[group]
        logs = np.log([gains(name, args) for name in names])
        mean = "{:.2f} ({:.2f} to {:.2f})".format(*geometric_mean(np.exp(logs.mean(axis=0))))
        each = np.exp(logs.mean(axis=1))
        table.append([group, mean, f"{each.min():.2f}", f"{each.max():.2f}"])
    print_table(["Pools", "Cost before over cost after", "Worst pool", "Best pool"], table)


if __name__ == "__main__":
    main()
