"""Does refit find the published universal formula again in noisy rows that it generated?

    python -m benchmarks.refit.recovery DATA

Each seed draws 2,000 LEMUR rows with all eleven features, and adds Gaussian noise to the formula.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import nas_surrogate as ns
from benchmarks.lemur import ELEVEN, read_three_epochs
from benchmarks.output import print_table
from benchmarks.refit.common import findings_for, kept
from nas_surrogate.refitting.gather import gather


def has_same_form(predicted: np.ndarray, rows: pd.DataFrame) -> bool:
    """Whether the published formula gives these values exactly, with some choice of constants."""
    layers, batch, epoch = (rows[n].to_numpy(float) for n in ("nn_total_layers", "batch", "epoch"))

    def unexplained(shift: float) -> float:
        terms = np.column_stack([np.log(epoch), layers**2 / 1e5, 1 / (layers / batch + shift)])
        return 1 - float(LinearRegression().fit(terms, predicted).score(terms, predicted))

    return bool(minimize_scalar(unexplained, bounds=(0.01, 1), options={"xatol": 1e-8}).fun < 1e-6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--core-seconds", type=float, default=25)
    args = parser.parse_args()
    truth = ns.load("universal")
    everything = read_three_epochs(args.data)[[*ELEVEN, "epoch"]].dropna().astype(float)
    table = []
    for seed in range(10):
        shuffled = everything.sample(frac=1, random_state=seed)
        rows, fresh = shuffled[:2000], shuffled[2000:12000]
        noise = np.random.default_rng(seed).normal(0, args.noise, len(rows))
        log = gather(rows.assign(z=truth.predict(rows) + noise), target="z")
        name = f"recovery-{args.noise:g}-{args.core_seconds:g}-{seed}"
        formula = kept(name, partial(findings_for, log, args.core_seconds, seed=seed)).formula
        fresh = fresh[formula.in_range(fresh)]
        predicted = formula.predict(fresh)
        row = [
            seed,
            len(formula.expression.nodes),
            f"{r2_score(truth.predict(fresh), predicted):.4f}",
            set(formula.inputs) == set(truth.inputs),
            has_same_form(predicted, fresh),
            formula,
        ]
        table.append(list(map(str, row)))
    print_table(["Seed", "Nodes", "R² against the truth", "Same inputs", "Same form", ""], table)


if __name__ == "__main__":
    main()
