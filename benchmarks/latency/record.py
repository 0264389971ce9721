"""Time the benchmarks' models on this machine, once, so that fits can be repeated cheaply.

    python -m benchmarks.latency.record convnet:400 convnet:60:retest torchvision:80

Each argument is a space, a number of models and an optional label: ``retest`` for a second pass, or
``int8``. Timings go to ``build/latency``. Another run times only the missing and the busy ones.

With ``--in-turns``, all the models named are loaded at once and take short turns, in CPU time.
Each then meets the same disturbances, so timings repeat on a machine that is never calm.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.latency.spaces import Sample, sample
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.features.record import Features, from_record, to_record
from nas_surrogate.latency.export import export
from nas_surrogate.latency.measure import measure
from nas_surrogate.latency.probes import built_in_probes
from nas_surrogate.latency.settings import CPU, TimingSettings
from nas_surrogate.latency.time_probes import load_model

FOLDER = Path("build/latency")
N_TURNS, TURN_SECONDS = 20, 0.005


def read(space: str, label: str = "first") -> list[dict]:
    """The recorded rows, each with ``features``, ``ms``, ``busy`` and the ``seconds`` it took."""
    path = FOLDER / f"{space}.{label}.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    latest = {row.get("index", position): row for position, row in enumerate(lines)}
    return [{**row, "features": from_record(row["features"])} for row in latest.values()]


def samples(space: str, n_models: int) -> list[Sample]:
    # Another seed than calibration's, since the default costs are fitted on these.
    if space == "probes":
        return list(built_in_probes(n_models, seed=1))
    return [sample(space, index) for index in range(n_models)]


def precision_of(label: str) -> str:
    return "int8" if label.startswith("int8") else "fp32"


def write(space: str, label: str, features: Features, **row: object) -> None:
    with (FOLDER / f"{space}.{label}.jsonl").open("a") as file:
        print(json.dumps({**row, "features": to_record(features)}), file=file)


def record(space: str, n_models: int, label: str = "first") -> None:
    """Measure one model at a time, as a search does."""
    settings, done = TimingSettings.here(precision=precision_of(label)), read(space, label)
    for index, one in enumerate(samples(space, n_models)):
        if index < len(done) and not done[index]["busy"]:
            continue
        subject = CountedModel.of(*one)
        start = time.perf_counter()
        result = measure(subject, settings)
        row = {"ms": result.ms, "spread_ms": result.spread_ms, "busy": result.busy}
        write(
            space, label, subject.features, index=index, seconds=time.perf_counter() - start, **row
        )


def record_in_turns(jobs: list[tuple[str, int, str]]) -> None:
    """A turn is three runs or more, of which the first few refill the caches."""
    names, runs = [], []
    for space, n_models, label in jobs:
        for index, one in enumerate(samples(space, n_models)):
            subject = CountedModel.of(*one)
            if not (path := FOLDER / f"{space}-{index}.{precision_of(label)}.onnx").exists():
                export(subject, path, precision_of(label))
            names.append((space, label, subject.features, index))
            runs.append(load_model(path, CPU, 1))
    rng, ms = np.random.default_rng(0), np.empty((len(runs), N_TURNS))
    for turn in range(N_TURNS):
        for place in rng.permutation(len(runs)):
            stamps: list[float] = []
            while len(stamps) < 3 or stamps[-1] - stamps[0] < TURN_SECONDS:
                runs[place]()
                stamps.append(time.thread_time())
            ms[place, turn] = 1e3 * np.diff(stamps).min()
    for (*name, index), turns in zip(names, ms, strict=True):
        write(*name, index=index, ms=np.quantile(turns, 0.25), busy=False)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    words = [word.split(":") for word in sys.argv[1:] if word != "--in-turns"]
    jobs = [(space, int(count), *(rest or ["first"])) for space, count, *rest in words]
    if "--in-turns" in sys.argv:
        record_in_turns(jobs)
    else:
        for job in jobs:
            record(*job)
