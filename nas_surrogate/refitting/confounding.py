"""Whether inputs move together, so that a formula cannot tell their effects apart."""

from __future__ import annotations

import numpy as np

from nas_surrogate.refitting.baselines import natural_scales
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.splits import input_size_column
from nas_surrogate.symbolic.domain import Domain

_HIGH_INFLATION = 5.0
_MAX_INFLATION = 1e6


def variance_inflation(problem: Problem, domain: Domain) -> dict[str, float]:
    """For each varying input, 1/(1 - R²) of its regression on the others."""
    matrix = natural_scales(problem, domain)
    varies = np.ptp(matrix, axis=0) > 0
    correlations = np.atleast_2d(np.corrcoef(matrix[:, varies].T))
    factors = np.linalg.inv(correlations + np.eye(varies.sum()) / _MAX_INFLATION).diagonal()
    names = [name for name, is_in in zip(problem.rows.inputs, varies, strict=True) if is_in]
    return dict(zip(names, factors.tolist(), strict=True))


def describe_input_size(problem: Problem, inflation: dict[str, float]) -> list[str]:
    """A sentence on whether input size is confounded with architecture, if it varies."""
    if (name := input_size_column(problem)) is None:
        return []
    is_high = inflation[name] >= _HIGH_INFLATION
    return [
        f"Input size is {'' if is_high else 'not '}confounded with architecture: {name} has a "
        f"variance inflation of {inflation[name]:.3g}, where {_HIGH_INFLATION:g} is high."
    ]
