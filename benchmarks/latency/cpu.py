"""Scores profiles of this machine on models that they were not fitted on, beside the baselines.

    python -m benchmarks.latency.record probes:240 torchvision:80 convnet:420 mobile:420 \\
        vit:120 convnet:60:retest mobile:60:retest vit:60:retest
    nas-surrogate calibrate --out build/latency/probes.json
    python -m benchmarks.latency.cpu
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Sequence
from unittest import mock

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import nas_surrogate as ns
from benchmarks.latency.record import FOLDER, read
from benchmarks.latency.spaces import HELD_OUT, classifier_names
from nas_surrogate.latency.fitting import as_table
from nas_surrogate.latency.profile import DeviceProfile
from nas_surrogate.latency.terms import DEFAULT_MS
from nas_surrogate.refitting.baselines import predict_latency_baselines

N_TEST = 60
Rows = Sequence[dict]


def measured(rows: Rows) -> np.ndarray:
    return np.array([row["ms"] for row in rows])


def fit(rows: Rows, precision: str = "fp32") -> DeviceProfile:
    features = [row["features"] for row in rows]
    return ns.calibrate_device(features, timings=measured(rows), precision=precision)


def fit_from_wrong_defaults(rows: Rows, seed: int, precision: str = "fp32") -> DeviceProfile:
    """As on a machine where each cost differs from its default by a factor of about e."""
    rng = np.random.default_rng(seed)
    wrong = {term: ms * rng.lognormal(0, 1) for term, ms in DEFAULT_MS[precision].items()}
    with mock.patch.dict(DEFAULT_MS[precision], wrong):
        return fit(rows, precision)


def predict(profile: DeviceProfile, rows: Rows) -> np.ndarray:
    return np.array([profile._estimate(row["features"]).ms for row in rows])


def within(predicted: np.ndarray, rows: Rows, tolerance: float) -> float:
    return float(np.mean(np.abs(predicted / measured(rows) - 1) <= tolerance))


def score(profile: DeviceProfile, train: Rows, test: Rows, tolerance: float) -> dict[str, float]:
    estimates = [profile._estimate(row["features"]) for row in test]
    low, high = np.transpose([estimate.interval(0.9) for estimate in estimates])
    tables = [as_table([row["features"] for row in rows], None, None) for rows in (train, test)]
    baselines = predict_latency_baselines(tables[0], measured(train), tables[1])
    wrong = [
        predict(fit_from_wrong_defaults(train, seed, profile.settings.precision), test)
        for seed in range(5)
    ]
    return {
        "Profile": within(predict(profile, test), test, tolerance),
        "median error": float(np.median(np.abs(predict(profile, test) / measured(test) - 1))),
        "90% interval holds": float(np.mean((low <= measured(test)) & (measured(test) <= high))),
        "out of range": float(np.mean([bool(one.unreliable_reason) for one in estimates])),
        "from wrong defaults": float(np.mean([within(ms, test, tolerance) for ms in wrong])),
        **{name: within(ms, test, tolerance) for name, ms in baselines.items()},
    }


def plot(panels: dict[str, tuple[np.ndarray, np.ndarray, float]]) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        ms, predicted, tolerance = panel
        span = np.array([ms.min() / 1.5, ms.max() * 1.5])
        band = (span * (1 - tolerance), span * (1 + tolerance))
        axes.fill_between(span, *band, color="0.85", label=f"within {tolerance:.0%}")
        axes.loglog(ms, predicted, ".")
        axes.set(title=title, xlabel="Measured (ms)", ylabel="Predicted (ms)")
        axes.legend()
    figure.savefig("docs/images/latency-accuracy.png", dpi=110)


def main() -> None:
    probes = ns.load(FOLDER / "probes.json")
    results, tested, predictions = {}, [], []
    for space in HELD_OUT:
        rows = read(space)
        test, train = rows[:N_TEST], rows[N_TEST : 2 * N_TEST]
        profile = fit(train)
        result = results[space] = score(profile, train, test, 0.1)
        result["from 20 models"] = within(predict(fit(train[:20]), test), test, 0.1)
        result["from probes"] = within(predict(probes, test), test, 0.1)
        result["retest"] = within(measured(read(space, "retest")), test, 0.1)
        tested += test
        predictions.append(predict(profile, test))
    print("Within 10%, from 60 models\n", pd.DataFrame(results).round(3).to_string())

    classifiers = read("torchvision")
    images = [row for row in read("probes") if len(row["features"].input_shape) == 3]
    result = score(probes, images, classifiers, 0.2)
    wrong = [predict(fit_from_wrong_defaults(read("probes"), s), classifiers) for s in range(5)]
    result["from wrong defaults"] = np.mean([within(ms, classifiers, 0.2) for ms in wrong])
    print("torchvision within 20%, from probes\n", pd.Series(result).round(3).to_string())
    ratios = pd.Series(predict(probes, classifiers) / measured(classifiers), classifier_names())
    families = ratios.index.str.extract(r"([a-z]+)", expand=False)
    print(ratios.groupby(families).agg(["size", "min", "max"]).round(2).to_string())

    shares = []
    for row in [*tested, *classifiers]:
        seconds = timeit.repeat(lambda f=row["features"]: probes._estimate(f), number=1, repeat=3)
        shares.append((min(seconds), min(seconds) / row["seconds"]))
    print(f"A prediction takes {1e3 * statistics.median(s for s, _ in shares):.2f} ms (median),")
    print(f"and at most 1/{1 / max(share for _, share in shares):.0f} of a measurement's time")
    plot(
        {
            "Three spaces, from 60 models each": (
                measured(tested),
                np.concatenate(predictions),
                0.1,
            ),
            "torchvision, from the probes": (
                measured(classifiers),
                predict(probes, classifiers),
                0.2,
            ),
        }
    )


if __name__ == "__main__":
    main()
