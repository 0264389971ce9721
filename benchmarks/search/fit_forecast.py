"""Fit the forecast's quantiles on the tuning pools, and write them into the package.

python -m benchmarks.search.fit_forecast DATA
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import optuna
from sklearn.linear_model import QuantileRegressor

from benchmarks.search.pools import TUNING, load_pool
from benchmarks.search.variants import make_ours
from nas_surrogate.pruning import forecast, judge
from nas_surrogate.replay.pool import Pool
from nas_surrogate.replay.search import offer_runs

N_SEEDS = 6
N_TRIALS = 100
N_ROWS = 6000
# Wider than 0.05 and 0.95, since a forecast is shown after a decision has selected its trial.
QUANTILES = (0.035, 0.5, 0.97)

Rows = dict[str, list[tuple[tuple[float, ...], float]]]


def collect(pool: Pool, rows: Rows) -> None:
    """Add the terms behind each forecast, and where in its units the run really ended."""
    situations: list[forecast.Situation] = []
    with mock.patch.object(judge, "forecast", lambda situation, *_: situations.append(situation)):
        for seed in range(N_SEEDS):
            variant = "no-gate" if seed == 0 else "strict" if seed == 1 else "default"
            pruner = make_ours(variant, pool.name, pool.n_steps, seed)
            for offer in islice(offer_runs(pool, pruner, seed, use_gate=seed > 0), N_TRIALS):
                if np.isfinite(final := pool.scores[offer.run_index]):
                    for s in situations:
                        rows[s.kind].append((s.terms, (final - s.origin) / s.unit))
                situations.clear()


def collect_without_curves(pool: Pool, rows: Rows) -> None:
    """The same for an objective that makes no reports."""
    with mock.patch.object(optuna.Trial, "report"):
        collect(pool, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows: Rows = defaultdict(list)
    for name in TUNING:
        pool = load_pool(data, name)
        collect(pool, rows)
        collect_without_curves(pool, rows)
    coefficients = {}
    for kind, pairs in rows.items():
        chosen = np.random.default_rng(0).permutation(len(pairs))[:N_ROWS]
        terms, actual = (np.array(part)[chosen] for part in zip(*pairs, strict=True))
        actual = actual.clip(-50, 50)  # Diverged losses would overflow the solver.
        fits = [
            QuantileRegressor(quantile=quantile, alpha=1e-4, fit_intercept=False).fit(terms, actual)
            for quantile in QUANTILES
        ]
        coefficients[kind] = [fit.coef_.round(4).tolist() for fit in fits]
    lines = [f"  {json.dumps(kind)}: {json.dumps(c)}" for kind, c in coefficients.items()]
    forecast.COEFFICIENTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
