"""Replay every pool to our pruner and its peers, on real Optuna studies.

    python -m benchmarks.search.replay DATA [--only peers targets ablations] [--seeds 100]

Searches are deterministic. Each pool and pruner is kept in build/replay, under a digest of the
code that decides, so an interrupted run goes on and a changed pruner is measured afresh.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import math
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import optuna

import nas_surrogate
from benchmarks.search import pools
from benchmarks.search.variants import ABLATIONS, make_ours
from nas_surrogate.replay.peers import PEERS, make_peer
from nas_surrogate.replay.search import Search, search
from nas_surrogate.replay.summary import (
    Unit,
    against_best_peer,
    costs,
    geometric_mean,
    winners_lost,
)

CACHE = Path("build/replay")
TARGETS = [
    *(
        (group, variant)
        for group in ("lemur5", "lemur50", "cnn")
        for variant in ("strict", "default")
    ),
    ("taskset", "default"),
    *((group, "finish_by=30") for group in pools.GROUPS),
    ("lemur5", "flipped"),
    ("lemur50", "flipped"),
]

load_pool = cache(pools.load_pool)


@cache
def digest() -> str:
    """Changes whenever our decisions might."""
    package = Path(nas_surrogate.__file__).parent
    patterns = ["pruning/*.py", "optuna/*.py", "replay/search.py", "accuracy/*.json"]
    files = [path for pattern in patterns for path in package.glob(pattern)]
    files += [Path(__file__).with_name(name) for name in ("variants.py", "pools.py")]
    deciding = sorted(path for path in files if "constraint" not in path.name)
    return hashlib.sha256(b"".join(path.read_bytes() for path in deciding)).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Bench:
    data: Path
    n_seeds: int
    top: float

    def searches(self, pool_name: str, pruner: str) -> list[Search]:
        version = f"optuna-{optuna.__version__}" if pruner in PEERS else digest()
        path = CACHE / version / pool_name / f"{pruner}-top{self.top:g}.json"
        done = [Search(**row) for row in json.loads(path.read_text())] if path.exists() else []
        if len(done) < self.n_seeds:
            pool = load_pool(self.data, pool_name)
            for seed in range(len(done), self.n_seeds):
                made = (
                    make_peer(pruner, pool.n_steps)
                    if pruner in PEERS
                    else make_ours(pruner, pool_name, pool.n_steps, seed)
                )
                done.append(search(pool, made, seed, top=self.top, use_gate=pruner != "no-gate"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([dataclasses.asdict(one) for one in done]))
        return done[: self.n_seeds]

    def peers(self, pool: str) -> dict[str, list[Search]]:
        return {peer: self.searches(pool, peer) for peer in PEERS}

    def ratios(self, names: list[str], variant: str, unit: Unit = "steps") -> np.ndarray:
        """The best peer's cost over ours: a row per pool and a column per seed."""
        rows = []
        for name in names:
            ours, peers = self.searches(name, variant), self.peers(name)
            best, _ = against_best_peer(ours, peers, unit)
            rows.append(costs(peers[best], unit) / costs(ours, unit))
        return np.array(rows)


def _mean(ratios: np.ndarray, *, with_interval: bool = False) -> str:
    # Pools share their seeds, so a seed's mean over the pools is the independent sample.
    value, low, high = geometric_mean(np.exp(np.log(ratios).mean(axis=0)))
    if math.isnan(value):
        return ""
    return f"{value:.2f} ({low:.2f} to {high:.2f})" if with_interval else f"{value:.2f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def report_targets(bench: Bench) -> None:
    rows = []
    for group, variant in TARGETS:
        names = pools.GROUPS[group]
        ratios = bench.ratios(names, variant)
        is_unseen = np.array([name not in pools.TUNING for name in names])
        worst = np.exp(np.log(ratios).mean(axis=1)).min()
        seconds = "" if group == "taskset" else _mean(bench.ratios(names, variant, "seconds"))
        mean = _mean(ratios, with_interval=True)
        rows.append([group, variant, mean, f"{worst:.2f}", _mean(ratios[is_unseen]), seconds])
    print_table(["Pools", "Variant", "All pools", "Worst", "Not tuned on", "In seconds"], rows)
    report_pools(bench, ["default", "finish_by=30", "strict"])


def report_pools(bench: Bench, variants: list[str]) -> None:
    rows, lost = [], []
    gave_up: Counter[str] = Counter()
    for group, names in pools.GROUPS.items():
        everyone: dict[str, list[Search]] = {}
        for name in names:
            results = {pruner: bench.searches(name, pruner) for pruner in [*PEERS, *variants]}
            cells = [f"{geometric_mean(costs(s, 'steps')).value:.0f}" for s in results.values()]
            rows.append([name + " *" * (name in pools.TUNING), *cells])
            for pruner, searches in results.items():
                everyone.setdefault(pruner, []).extend(searches)
                gave_up[pruner] += sum(not one.is_reached for one in searches)
        shares = [winners_lost(searches) for searches in everyone.values()]
        lost.append([group, *(f"{a:.0%} + {b:.0%}" if a else f"{b:.0%}" for a, b in shares)])
    print(f"Searches that gave up, and count at that cost: {dict(+gave_up)}\n")
    print_table(["Epochs to a winner", *PEERS, *variants], rows)
    print_table(["Winners rejected + stopped", *PEERS, *variants], lost)


def report_ablations(bench: Bench) -> None:
    rows = [
        [variant, *(_mean(bench.ratios(names, variant)) for names in pools.GROUPS.values())]
        for variant in ["default", *ABLATIONS]
    ]
    print_table(["Variant", *pools.GROUPS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parts = ["peers", "targets", "ablations", "defaults"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[1:3])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--top", type=float, default=0.05)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    bench = Bench(args.data, args.seeds, args.top)
    if "peers" in args.only:
        report_pools(bench, [])
    if "defaults" in args.only:
        report_pools(bench, ["default"])
    if "targets" in args.only:
        report_targets(bench)
    if "ablations" in args.only:
        report_ablations(bench)


if __name__ == "__main__":
    main()
