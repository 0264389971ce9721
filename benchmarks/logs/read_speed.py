"""CPU time of ``read_table`` against ``pandas.read_csv``, on 50,000 rows.

python -m benchmarks.logs.read_speed
"""

from __future__ import annotations

import csv
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate.tables import read_table

N_ROWS = 50_000


def cpu_seconds(read: Callable[[], object]) -> float:
    return min(timeit.repeat(read, timer=time.process_time, repeat=5, number=1))


def main() -> None:
    rng = np.random.default_rng(0)
    floats = pd.DataFrame(rng.random((N_ROWS, 6)), columns=list("abcdef"))
    log = floats[["a", "b"]].assign(
        run=np.arange(N_ROWS) // 10,
        epoch=np.arange(N_ROWS) % 10,
        optimizer=rng.choice(["sgd", "adam"], N_ROWS),
        momentum=floats["c"].where(floats["d"] < 0.5),
    )
    cases: dict[str, tuple[pd.DataFrame, dict[str, Any]]] = {
        "6 floats": (floats, {}),
        "6 floats of 4 digits": (floats.round(4), {}),
        "6 whole numbers": ((floats * 1e6).astype(int), {}),
        "A log with words and gaps": (log, {}),
        "The same with semicolons and decimal commas": (log, {"sep": ";", "decimal": ","}),
        "The same with every cell in quotes": (log, {"quoting": csv.QUOTE_ALL}),
        "The same with a hash in each row": (
            log.assign(id=[rng.bytes(8).hex() for _ in log.a]),
            {},
        ),
    }
    print("| Table | pandas, ms | read_table, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, (table, options) in cases.items():
            table.to_csv(path, index=False, **options)
            peer = cpu_seconds(partial(pd.read_csv, path, **options))
            ours = cpu_seconds(partial(read_table, path))
            print(f"| {name} | {1e3 * peer:.0f} | {1e3 * ours:.0f} | {ours / peer:.1f} |")


if __name__ == "__main__":
    main()
