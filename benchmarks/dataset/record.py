"""Train the baseline-plus-offset corpus.

    python -m benchmarks.dataset.record DATA [--groups 3] [--workers 8] [--only /full]

Runs are added to the table nine at a time, and a second call goes on where the first stopped.
"""

from __future__ import annotations

import argparse
import csv
import multiprocessing
import zlib
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.dataset import grid
from benchmarks.dataset.variants import RUNS, VARIANTS, Variant, build
from nas_surrogate.dataset.columns import FEATURES
from nas_surrogate.features import extract_features

COLUMNS = [
    *("variant", "group", *grid.Settings._fields, *FEATURES),
    *(f"accuracy_{epoch}" for epoch in grid.SCORED_EPOCHS),
]


def record_group(data: Path, variant: Variant, number: int) -> list[list[Any]]:
    """Train one group of runs, and return their rows."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(zlib.crc32(variant.name.encode()) + number)
    split = build(data, variant)
    tensors = grid.to_tensors(split)
    shape, n_classes = tuple(tensors[0].shape[1:]), int(max(*split.y_train, *split.y_valid)) + 1
    rows = []
    for settings in grid.draw_group(variant.name, number, len(split.y_train)):
        model = grid.build_model(settings, shape, n_classes)
        columns = extract_features(model, shape).columns()
        row = [variant.name, number, *settings, *(int(columns[name]) for name in FEATURES)]
        row += [round(a, 3) for a in grid.train(model, settings, tensors) if a is not None]
        rows.append(row + [None] * (len(COLUMNS) - len(row)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--table", type=Path, default=RUNS)
    parser.add_argument("--groups", type=int, default=3, help="groups of nine runs per variant")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--only", default="", help="a part of the variants' names")
    options = parser.parse_args()
    if not options.table.exists():
        options.table.write_text(",".join(COLUMNS) + "\n")
    with options.table.open(newline="") as file:
        done = {(row["variant"], int(row["group"])) for row in csv.DictReader(file)}
    jobs = [
        (variant, number)
        for number in range(options.groups)
        for variant in VARIANTS
        if options.only in variant.name and (variant.name, number) not in done
    ]
    pool = ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(record_group, options.data, *job) for job in jobs]
        for count, future in enumerate(as_completed(futures), 1):
            rows = future.result()
            with options.table.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
            print(f"{count}/{len(jobs)}: {rows[0][0]}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
