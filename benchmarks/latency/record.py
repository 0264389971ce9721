"""Time the benchmarks' models on this machine, once, so that fits can be repeated cheaply.

    python -m benchmarks.latency.record convnet:400 convnet:60:retest torchvision:80

Each argument is a space, a number of models and an optional label: ``retest`` for a second pass, or
``int8``. Timings go to ``build/latency``. Another run times only the missing and the busy ones.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from benchmarks.latency.spaces import sample
from nas_surrogate.features.record import from_record, to_record
from nas_surrogate.latency.export import CountedModel
from nas_surrogate.latency.measure import measure
from nas_surrogate.latency.probes import built_in_probes
from nas_surrogate.latency.settings import TimingSettings

FOLDER = Path("build/latency")


def read(space: str, label: str = "first") -> list[dict]:
    """The recorded rows, each with ``features``, ``ms``, ``busy`` and the ``seconds`` it took."""
    path = FOLDER / f"{space}.{label}.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    latest = {row.get("index", position): row for position, row in enumerate(lines)}
    return [{**row, "features": from_record(row["features"])} for row in latest.values()]


def record(space: str, n_models: int, label: str = "first") -> None:
    """Measure one model at a time, as a search does."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    settings = TimingSettings.here(precision="int8" if label == "int8" else "fp32")
    # Another seed than calibration's, since the default costs are fitted on these.
    probes = list(built_in_probes(n_models, seed=1)) if space == "probes" else []
    done = read(space, label)
    for index in range(n_models):
        if index < len(done) and not done[index]["busy"]:
            continue
        subject = CountedModel.of(*(probes[index] if probes else sample(space, index)))
        start = time.perf_counter()
        result = measure(subject, settings)
        row = {
            "index": index,
            "ms": result.ms,
            "spread_ms": result.spread_ms,
            "busy": result.busy,
            "seconds": time.perf_counter() - start,
            "features": to_record(subject.features),
        }
        with (FOLDER / f"{space}.{label}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, count, *rest = argument.split(":")
        record(name, int(count), *rest)
