"""Time a formula's predict() beside the same formula written in numpy.

    python -m benchmarks.surrogates.formula_speed [--rows N]

The exit code is 1 if any takes more than twice as long as numpy.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.catalog import load

Columns = dict[str, Floats]


def universal(t: Columns) -> Floats:
    layers = t["nn_total_layers"]
    return (
        np.log(t["epoch"]) / 2.4675765
        + 2.9465007e-6 * layers**2
        - 0.13939767 / (layers / t["batch"] + 0.13320917)
    )


def cifar_10(t: Columns) -> Floats:
    base = 0.99377555 ** np.sqrt(np.log(t["batch"]) / np.sqrt(t["batch"]))
    size = np.log(t["nn_flops"] + (t["nn_max_depth"] * t["nn_total_layers"]) ** 2)
    return ((base**size + t["nn_total_params"] ** -0.30543303) ** 2 - 1.714362) ** 2


def mnist(t: Columns) -> Floats:
    return 0.9930838 ** (t["lr"] ** -0.36962447 + t["lr"])


def median_cpu_ms(calls: list[Callable[[], object]], n_repeats: int) -> list[float]:
    """Interleaved, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(n_repeats):
        for call, taken in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            taken.append(1000 * (time.process_time() - start))
    return [statistics.median(taken) for taken in times]


def compare(name: str, by_hand: Callable[[Columns], Floats], n_rows: int) -> float:
    """Print one row of the table and return its ratio."""
    formula = load(name)
    rng = np.random.default_rng(0)
    columns = {name: rng.uniform(*span, n_rows) for name, span in formula.card.ranges.items()}
    frame = pd.DataFrame(columns)
    np.testing.assert_allclose(formula.predict(frame), by_hand(columns), atol=1e-12)
    numpy_ms, ours_ms = median_cpu_ms(
        [lambda: by_hand(columns), lambda: formula.predict(frame)], n_repeats=21
    )
    print(f"{name:<12}{numpy_ms:>10.2f}{ours_ms:>12.2f}{ours_ms / numpy_ms:>8.2f}")
    return ours_ms / numpy_ms


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    n_rows = parser.parse_args().rows
    print(f"{'formula':<12}{'numpy ms':>10}{'predict ms':>12}{'ratio':>8}")
    by_hand = {"universal": universal, "cifar-10": cifar_10, "mnist": mnist}
    ratios = [compare(name, function, n_rows) for name, function in by_hand.items()]
    return 1 if max(ratios) > 2 else 0


if __name__ == "__main__":
    raise SystemExit(main())
