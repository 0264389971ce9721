"""Time our decisions beside MedianPruner's, late in long studies, on each kind of storage.

    python -m benchmarks.search.decision_time DATA

Each pruner runs its own study on LEMUR's 5-epoch CIFAR-10 pool, in memory. Its trials are then
copied to the storage under test, where both go on in turns. A decision is one call of gate or of
should_prune, with its refits, reads and writes. Counting the model's features is not included.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optuna
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend

from benchmarks.search.pools import load_pool
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.replay import search

N_TIMED = 200
N_TURNS = 10
CASES = [("memory", 1000), ("journal", 1000), ("sqlite", 1000), ("memory", 10_000)]


def make_storage(kind: str, path: Path) -> BaseStorage | str:
    if kind == "journal":
        return JournalStorage(JournalFileBackend(str(path)))
    return InMemoryStorage() if kind == "memory" else f"sqlite:///{path}"


@contextmanager
def timing(owner: Any, name: str, times_ms: list[float]) -> Iterator[None]:
    original: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any) -> Any:
        started = time.perf_counter()
        try:
            return original(*args)
        finally:
            times_ms.append((time.perf_counter() - started) * 1000)

    with mock.patch.object(owner, name, timed):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    pool = load_pool(parser.parse_args().data, "lemur5/cifar-10")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    makers = {"median": optuna.pruners.MedianPruner, "ours": lambda: SurrogatePruner(max_steps=5)}
    print("| Storage | Trials | Median, ms | Ours, ms | Ratio | Our gate | Our should_prune |")
    print("|---|---|---|---|---|---|---|")
    for kind, n_trials in CASES:
        with tempfile.TemporaryDirectory() as folder:
            offers = {}
            # Median's time grows with the study, so bringing it to 10,000 trials takes too long.
            for name in makers if n_trials <= 1000 else ["ours"]:
                *_, last = islice(search.offer_runs(pool, makers[name](), 0), n_trials)
                storage = make_storage(kind, Path(folder) / name)
                offers[name] = search.offer_runs(pool, makers[name](), 1, storage=storage)
                next(offers[name]).trial.study.add_trials(last.trial.study.trials)
                list(islice(offers[name], 5))  # The first decision reads the whole study.
            times: dict[tuple[str, str], list[float]] = defaultdict(list)
            for _ in range(N_TURNS):
                for name, stream in offers.items():
                    with (
                        timing(search, "gate", times[name, "gate"]),
                        timing(optuna.Trial, "should_prune", times[name, "prune"]),
                    ):
                        list(islice(stream, N_TIMED // N_TURNS))
        gate, prune = times["ours", "gate"], times["ours", "prune"]
        ours = np.mean(gate + prune)
        median = np.mean(times["median", "prune"] or [np.nan])
        cells = [median, ours, ours / median, np.mean(gate), np.mean(prune)]
        print(f"| {kind} | {n_trials:,} | " + " | ".join(f"{cell:.2f}" for cell in cells) + " |")


if __name__ == "__main__":
    main()
