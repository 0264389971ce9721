"""Which inputs are worth a place in the next search."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc
from scipy.stats import rankdata

from nas_surrogate._internal.columns import Floats
from nas_surrogate.symbolic.sample import Sample

# Lenient, as an input must still earn its term: this many pass by chance, on average.
_N_BY_CHANCE = 1.0
_TWIN_CORRELATION = 0.95


def related(names: Sequence[str], values: Floats, sample: Sample) -> list[str]:
    """The inputs across whose quantiles ``values`` differ, the clearest first."""
    centred = values - sample.weights @ values
    total = float(sample.weights @ np.square(centred))
    found = []
    for name in names if total else ():
        column = sample.columns[name]
        edges = np.unique(np.quantile(column, np.linspace(0, 1, 6)))
        bins = np.searchsorted(edges[:-1] if len(edges) > 2 else edges[:1], column)
        mass = np.bincount(bins, sample.weights)
        sums = np.bincount(bins, sample.weights * centred)
        share = min(float(np.square(sums[mass > 0]) @ (1 / mass[mass > 0])) / total, 1 - 1e-12)
        n_between = int((mass > 0).sum()) - 1
        n_within = sample.n_independent - n_between - 1
        if n_between and n_within > 0:
            ratio = share / n_between / ((1 - share) / n_within)
            if fdtrc(n_between, n_within, ratio) < _N_BY_CHANCE / len(names):
                found.append((-share, name))
    return [name for _, name in sorted(found)]


def without_twins(names: Sequence[str], sample: Sample) -> list[str]:
    """The inputs in order, less each that ranks the rows much as an earlier one does.

    A model's parameters, MACs and FLOPs would otherwise fill a stage with one fact.
    """
    ranks: dict[str, Floats] = {}
    for name in names:
        own = rankdata(sample.columns[name]) - (len(sample) + 1) / 2
        own /= np.linalg.norm(own) or 1.0
        if all(abs(own @ other) < _TWIN_CORRELATION for other in ranks.values()):
            ranks[name] = own
    return list(ranks)
