"""Fits the default costs of ``nas_surrogate/latency/terms.py``, and prints them in nanoseconds.

python -m benchmarks.latency.record probes:240 assorted:100 deep:30
python -m benchmarks.latency.record probes:160:int8 assorted:100:int8
python -m benchmarks.latency.defaults
"""

from __future__ import annotations

import numpy as np

from benchmarks.latency.record import read
from benchmarks.latency.spaces import DEVELOPMENT
from nas_surrogate.formula.expression import Expression
from nas_surrogate.latency.cost_model import fit_costs
from nas_surrogate.latency.fitting import as_table
from nas_surrogate.latency.terms import DEFAULT_MS

# Orders of magnitude in ms, by the first ending that matches.
GUESSES = {
    ("runs",): 5e-3,
    ("calls",): 1e-3,
    ("groups",): 1e-4,
    ("rows", "taps"): 3e-6,
    ("depthwise_macs", "depthwise_edge_macs", "depthwise_tail_macs", "vector_macs"): 1e-7,
    ("macs",): 2e-8,
    ("l2", "l3", "weights", "fused_elements"): 5e-8,
    ("",): 3e-7,
}


def print_costs(precision: str, label: str, channel_block: int) -> None:
    rows = [row for space in ("probes", *DEVELOPMENT) for row in read(space, label)]
    terms = list(DEFAULT_MS[precision])
    table = as_table([row["features"] for row in rows], channel_block, precision)
    guesses = [next(v for ends, v in GUESSES.items() if t.endswith(ends)) for t in terms]
    fit = fit_costs(
        tuple(Expression((term,)) for term in terms),
        np.column_stack([table[term] for term in terms]),
        np.array([row["ms"] for row in rows]),
        np.log(guesses),
        1.2**2 * np.eye(len(guesses)),
        prior_noise=0.05,
        prior_noise_weight=2,
    )
    for term, cost in zip(terms, fit.model.costs, strict=True):
        print(f"{precision} {term} {1e6 * cost:.2g}")


if __name__ == "__main__":
    print_costs("fp32", "first", channel_block=8)
    print_costs("int8", "int8", channel_block=16)
