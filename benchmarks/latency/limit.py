"""Runs ``LatencyConstraint`` on 300 candidates, with the limit at their median.

    python -m benchmarks.latency.limit convnet

It needs the recordings and the profile of ``benchmarks.latency.cpu``. The constraint makes its own
measurements, and its decisions are judged against separate ones.
"""

from __future__ import annotations

import sys

import numpy as np
import pandas as pd

import nas_surrogate as ns
from benchmarks.latency.record import FOLDER, read
from benchmarks.latency.spaces import sample
from nas_surrogate.latency.fitting import as_table
from nas_surrogate.limits.constraints import Subject
from nas_surrogate.limits.feasibility import hold
from nas_surrogate.refitting.baselines import predict_latency_baselines

TRAIN, CANDIDATES = range(60, 120), range(120, 420)


def settle(space: str, recorded: np.ndarray) -> np.ndarray:
    """The median of three measurements near the limit, where one alone may be on the wrong side."""
    path = FOLDER / f"{space}.settled.npy"
    if not path.exists():
        near = np.flatnonzero(np.abs(np.log(recorded / np.median(recorded))) < np.log(1.25))
        passes = np.tile(recorded, (3, 1))
        for again in passes[1:]:
            again[near] = [ns.measure_latency(*sample(space, CANDIDATES[i])).ms for i in near]
        np.save(path, np.median(passes, axis=0))
    return np.load(path)


def main(space: str) -> None:
    rows = read(space)
    features = [row["features"] for row in rows]
    ms = np.array([row["ms"] for row in rows])
    truth = settle(space, ms[CANDIDATES])
    limit = float(np.median(truth))

    def errors(passed: np.ndarray, n_measured: int) -> dict[str, float]:
        return {
            "passed, over 5% over": np.mean(truth[passed] > 1.05 * limit) if passed.any() else 0,
            "5% under, rejected": np.mean(~passed[truth < 0.95 * limit]),
            "measured": n_measured / len(truth),
            "passed, over 5% over, by one pass": np.mean(ms[CANDIDATES][passed] > 1.05 * limit),
        }

    profiles = {
        "From 60 models": ns.calibrate_device(sample(space, index) for index in TRAIN),
        "From the probes": FOLDER / "probes.json",
    }
    results = {}
    for name, profile in profiles.items():
        constraint = ns.LatencyConstraint(limit, profile)
        findings = [
            hold(Subject(features[index], sample(space, index)[0]), [constraint]).findings[0]
            for index in CANDIDATES
        ]
        n_measured = sum(finding.reason.startswith("measured") for finding in findings)
        for finding, true_ms in zip(findings, truth, strict=True):
            if finding.broken != (true_ms > limit) and abs(true_ms / limit - 1) > 0.05:
                print(f"{name}: recorded at {true_ms:.3g} ms, but {finding.reason}")
        results[name] = errors(np.array([not f.broken for f in findings]), n_measured)
    train, test = (
        as_table([features[i] for i in part], None, None) for part in (TRAIN, CANDIDATES)
    )
    for name, predicted in predict_latency_baselines(train, ms[TRAIN], test).items():
        results[name] = errors(predicted <= limit, 0)
    print(f"Limit {limit:.3g} ms\n", pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main(sys.argv[1])
