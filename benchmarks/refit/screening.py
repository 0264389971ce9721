"""Check screening against the published values, time it, and count what it keeps of pure noise.

    python -m benchmarks.refit.screening DATA_FOLDER [--only PART ...]

MIC is set beside fast-mine's if that can be imported. It is GPL, and no dependency of ours.
Times are CPU seconds. The exit code is 1 if a published value is missed or the peer is quicker.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.screening import screen

# dCor, MIC and Spearman on LEMUR's mnist runs at epoch 50.
PUBLISHED = {"lr": (0.211595, 0.312041, 0.501702), "batch": (0.091768, 0.165841, -0.117963)}


def first_screening() -> None:
    """Import and compile whatever screening needs."""
    screen({"x": np.arange(40.0)}, np.arange(40.0), group=None, epoch=None, seed=0)


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def published(data: Path) -> bool:
    trials = pd.read_parquet(data / "lemur_trials.parquet")
    rows = trials[(trials["dataset"] == "mnist") & (trials["epoch"] == 50)]
    inputs = {name: rows[name].to_numpy(float) for name in PUBLISHED}
    found = screen(inputs, rows["accuracy"].to_numpy(float), group=None, epoch=None, seed=42)
    matches = []
    for name, expected in PUBLISHED.items():
        ours = found.pooled[name]
        values = tuple(round(value, 6) for value in (ours.dcor, ours.mic, ours.spearman))
        print(f"{name:<6} {len(rows)} rows: ours {values}, published {expected}")
        matches.append(values == expected)
    return all(matches)


def peer(data: Path) -> bool:
    if importlib.util.find_spec("fast_mine") is None:
        print("fast-mine is not installed.")
        return True
    import fast_mine as mine

    from nas_surrogate.refitting.dependence import mic

    def theirs(x: Floats, y: Floats) -> float:
        settings = mine.MineParameter(alpha=0.6, c=15, est=mine.EST_MIC_APPROX)
        problem = mine.MineProblem(x=x, y=y, n=len(x))
        return mine.mine_mic(mine.mine_compute_score(problem, settings))

    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 5000))
    mic(x[:50], noise[:50]), theirs(x[:50], noise[:50])  # Both compile on first use.
    pairs = {"noise": (x, noise), "sine": (x, np.sin(4 * x) + noise / 2)}
    pairs["ties"] = (np.round(x), np.round(x + noise, 2))
    quicker = []
    for name, pair in pairs.items():
        gap = abs(mic(*pair) - theirs(*pair))
        ours, other = (min(cpu_seconds(partial(f, *pair)) for _ in range(2)) for f in (mic, theirs))
        print(f"MIC of 5,000 rows, {name}: {ours:.3f} s, fast-mine {other:.3f} s, {gap:.0e} apart")
        quicker.append(ours <= other)
    return all(quicker)


def start(data: Path) -> bool:
    """A new process, first with an empty cache of compiled code."""
    code = "from benchmarks.refit.screening import first_screening; first_screening()"
    with tempfile.TemporaryDirectory() as cache:
        for label in ("cold", "warm"):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", code], env=environment, check=True)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            print(f"Python, imports and a first screening, {label}: {seconds:.1f} s")
    return True


def speed(data: Path) -> bool:
    first_screening()
    rng = np.random.default_rng(0)
    inputs = {f"x{index}": np.repeat(rng.random(1000), 20) for index in range(25)}
    epoch = np.tile(np.arange(1.0, 21), 1000)
    target = inputs["x0"] + np.log(epoch) + rng.normal(0, 0.2, len(epoch))
    study = partial(screen, inputs, target, group=None, epoch=epoch, seed=42)

    trials = pd.read_parquet(data / "lemur_trials.parquet")
    models = pd.read_parquet(data / "lemur_models.parquet").drop(columns="family")
    rows = trials.merge(models, how="left", on=["model", "channels", "height", "width", "classes"])
    names = ["lr", "batch", "momentum", "dropout", "height", *rows.filter(like="nn_")]
    table = rows[names].astype(float)
    lemur = partial(
        screen,
        {name: table[name].fillna(table[name].median()).to_numpy() for name in names},
        rows["accuracy"].to_numpy(float),
        group=rows["dataset"].to_numpy(object),
        epoch=rows["epoch"].to_numpy(float),
        seed=42,
    )
    for label, call in (("1,000 trials x 20 epochs", study), (f"{len(rows):,} LEMUR rows", lemur)):
        quick, full = (cpu_seconds(partial(call, quick=quick)) for quick in (True, False))
        print(f"{label}, {len(call.args[0])} inputs: {full:.2f} s in full, {quick:.2f} s quick")
    tracemalloc.start()
    found = lemur()
    print(f"Peak memory on LEMUR: {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
    tracemalloc.stop()
    print(pd.DataFrame(map(vars, found.pooled.values()), found.ranked).round(3).to_string())
    print(*found.notes, sep="\n")
    return True


def noise(data: Path, n_studies: int = 200) -> bool:
    """Twenty inputs that are uniform, heavy-tailed, of four levels or rarely 1."""
    rng = np.random.default_rng(0)
    for n_rows in (30, 100, 300):
        n_kept = n_strong = n_tested = 0
        for index in range(n_studies):
            u = rng.random((4, 5, n_rows))
            columns = [*u[0], *10 ** (4 * u[1]), *np.floor(4 * u[2]), *1.0 * (u[3] < 0.15)]
            inputs = {f"x{number}": column for number, column in enumerate(columns)}
            target = rng.lognormal(size=n_rows) if index % 2 else rng.normal(size=n_rows)
            found = screen(inputs, target, group=None, epoch=None, seed=42)
            strong = [m for cell in found.cells for m in (cell.dcor, cell.mic) if m.value > 0.2]
            n_kept += bool(found.kept)
            n_strong += bool(strong)
            n_tested += any(measure.is_significant for measure in strong)
        print(
            f"Of {n_studies} studies of {n_rows} noise rows, {n_kept} keep an input. By strength "
            f"alone {n_strong} would, and with the corrected tests of each cell {n_tested}."
        )
    return True


def main() -> int:
    parts = {part.__name__: part for part in (published, peer, start, speed, noise)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with the LEMUR tables")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    passed = [parts[name](arguments.data) for name in arguments.only]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
