"""Time and peak memory of the default refit, from 1,000 trials to all of LEMUR.

    python -m benchmarks.refit.scaling DATA

Each size runs in a process of its own. CPU time and memory include the workers.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.lemur import read_curves, read_rows
from benchmarks.output import print_table


def measure(path: Path, options: list[str]) -> list[str]:
    command = [sys.executable, "-m", "nas_surrogate.cli.main", "refit", str(path), *options]
    command += ["-o", str(path.with_suffix(".json")), "--report", str(path.with_suffix(".html"))]
    started, peak, cpu = time.perf_counter(), 0, {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
                cpu.update({one.pid: sum(one.cpu_times()[:2]) for one in family})
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    return [f"{time.perf_counter() - started:.0f}", f"{sum(cpu.values()):.0f}", f"{peak / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    curves, everything = read_curves(data, (5,)), read_rows(data)
    curves = curves[curves["dataset"] == "cifar-10"]
    chosen = curves["run_id"].drop_duplicates().sample(1000, random_state=0)
    logs = {"1,000 trials of one dataset": curves[curves["run_id"].isin(chosen)]}
    for step in (10, 1):
        logs[f"1/{step} of LEMUR"] = everything[everything["run_id"] % step == 0]
    table = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.parquet"
        for name, log in logs.items():
            log.to_parquet(path)
            options = ["--group", "dataset"] if log["dataset"].nunique() > 1 else []
            table.append([name, f"{len(log):,}", *measure(path, options)])
            print(*table[-1], file=sys.stderr, flush=True)
    print_table(["Log", "Rows", "Seconds", "CPU seconds", "Peak GB"], table)


if __name__ == "__main__":
    main()
