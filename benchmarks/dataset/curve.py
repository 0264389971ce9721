"""Fit the learning curve that Stage 2's boosting starts from."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from nas_surrogate.dataset.offset import CurveTerm, LearningCurve
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.trees import evaluate_terms

_DEPTH = "log(conv_count + linear_count)"
_TERMS = [
    *("log(steps)", "log(rate)", "log(epoch)", "log(batch)", "log(1 - momentum)", "dropout"),
    *("adaptive", "adaptive*log(rate)", "adaptive*norms_per_conv"),
    *("norms_per_conv", "norms_per_conv*log(rate)", _DEPTH, f"(1 - norms_per_conv)*{_DEPTH}"),
    *("log(nn_total_params)", "log(macs_per_pixel)", "log(macs_per_param)"),
    *("log(n_classes)", "baseline_skill", "linear_skill"),
]
# So that no prediction falls as a run goes on.
_RISING = ("log(steps)", "log(epoch)")
# On the squared weights of each part. The ceiling has no logistic to hold it.
_PENALTIES = np.array([[3e-5], [3e-5], [3e-3]])


def fit_curve(rows: pd.DataFrame) -> LearningCurve:
    """By least squares, on rows from ``DatasetSummary.columns`` with no input hidden."""
    # By the span once: its square would be the plain squared error, but lets hard sets vanish.
    weight = (rows["weight"] * rows["span"]).to_numpy()
    weight = weight / weight.sum()
    heights = ((rows["actual"] - rows["baseline"]) / rows["span"]).to_numpy() + 1
    values = evaluate_terms([parse(text) for text in _TERMS], rows)
    terms = [_describe(text, x, weight) for text, x in zip(_TERMS, values.T, strict=True)]
    standard = np.nan_to_num(LearningCurve(terms, [0, 0, 0]).standardise(rows))
    design = np.column_stack([np.ones(len(rows)), standard])
    penalty = _PENALTIES * (np.arange(design.shape[1]) > 0)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(3, -1)
        sums = weights @ design.T
        (learned, stable), ceiling = expit(sums[:2]), sums[2]
        errors = learned * stable * ceiling - heights
        slopes = [(1 - learned) * ceiling, (1 - stable) * ceiling, np.ones(len(rows))]
        gradient = (weight * errors * learned * stable * slopes) @ design + penalty * weights
        return weight @ errors**2 + (penalty * weights**2).sum(), 2 * gradient.ravel()

    # The start tells the two logistics apart: one rises with steps and rate, one falls with rate.
    start = np.zeros((3, design.shape[1]))
    start[:, :3] = [[0, 1, 1], [2, 0, -1], [1.1, 0, 0]]
    bounds = [(0 if text in _RISING else None, None) for text in ["base", *_TERMS]] * 3
    best = minimize(loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds)
    base, *weights = best.x.reshape(3, -1).T.round(4).tolist()
    return LearningCurve([CurveTerm(*t[:5], *w) for t, w in zip(terms, weights, strict=True)], base)


def _describe(text: str, values: np.ndarray, weight: np.ndarray) -> CurveTerm:
    is_known = ~np.isnan(values)
    values, weight = values[is_known], weight[is_known]
    mean = np.average(values, weights=weight)
    sd = np.average((values - mean) ** 2, weights=weight) ** 0.5
    return CurveTerm(text, *(round(float(x), 4) for x in (values.min(), values.max(), mean, sd)))
