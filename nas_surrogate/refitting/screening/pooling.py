"""One input's cells as one figure: over epochs within a group, then over groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.screening.results import Cell


class Estimate(NamedTuple):
    """The pooled measures, their heterogeneity, and the p-value for any dependence."""

    dcor: float = 0.0
    mic: float = 0.0
    spearman: float = 0.0
    i_squared: float = float("nan")
    p: float = 1.0


def pool(cells: Sequence[Cell]) -> Estimate:
    """Pool the cells of one input."""
    if not cells:
        return Estimate()
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.group].append(cell)
    # Epochs repeat the same runs: a group knows only as much as its fullest one.
    sizes = np.array([max(cell.n_rows for cell in group) for group in groups.values()], float)
    means = np.array([_mean_over_epochs(group) for group in groups.values()])
    weights, i_squared = random_effects(means[:, 0], sizes)
    dcor, mic, spearman = np.average(means, axis=0, weights=weights).tolist()
    p_values = [simes([cell.strict_p for cell in group]) for group in groups.values()]
    return Estimate(dcor, mic, spearman, i_squared, _fisher(p_values))


def random_effects(dcors: Floats, sizes: Floats) -> tuple[Floats, float]:
    """Each group's weight, and I², by DerSimonian and Laird (1986)."""
    if len(dcors) < 2:
        return np.ones(1), float("nan")
    variances = np.maximum(1 - dcors**2, 1e-3) ** 2 / (sizes - 3)  # dCor can be exactly 1.
    weights = 1 / variances
    q = np.sum(weights * (dcors - np.average(dcors, weights=weights)) ** 2)
    excess = q - (len(dcors) - 1)
    if excess <= 0:
        return weights, 0.0
    between = excess / (weights.sum() - np.sum(weights**2) / weights.sum())
    return 1 / (variances + between), float(excess / q)


def simes(p_values: Sequence[float]) -> float:
    """The p-value for any of several effects, whose tests may be positively dependent."""
    return min(p * len(p_values) / rank for rank, p in enumerate(sorted(p_values), start=1))


def _fisher(p_values: Sequence[float]) -> float:
    """The same for independent tests, whose weak evidence adds up."""
    return float(special.chdtrc(2 * len(p_values), -2 * np.log(np.maximum(p_values, 1e-300)).sum()))


def _mean_over_epochs(cells: Sequence[Cell]) -> Floats:
    values = [(cell.dcor.value, cell.mic.value, cell.spearman.value) for cell in cells]
    return np.average(values, axis=0, weights=[cell.n_rows for cell in cells])
