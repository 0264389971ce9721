"""Fits positive costs to timings, and says how sure each cost is.

The model is ``ms = sum(cost * amount)``, with a normal prior on the logarithms of the costs and
Student's t errors on the logarithm of ms. So costs stay positive, a relative error counts the
same for quick and slow models, a disturbed timing does little harm, and a cost that the timings
say nothing about stays at its prior, with the prior's doubt.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nas_surrogate._internal.columns import Floats

DEGREES_OF_FREEDOM = 4
# Even a perfect fit cannot predict the next measurement better than it repeats.
MIN_NOISE = 0.01
_MAX_STEPS = 60


@dataclass(frozen=True)
class Posterior:
    """The outcome of one fit.

    Attributes:
        log_costs: The most probable logarithm of each cost.
        root: A matrix whose product with its own transpose is their covariance.
        noise: The scale of the errors in log ms that remain when the costs are known.
        evidence: The log probability of the timings under the prior, to compare priors by.
        held_out_errors: For each timing, nearly the log error of a fit made without it.
    """

    log_costs: Floats
    root: Floats
    noise: float
    evidence: float
    held_out_errors: Floats


def fit_costs(
    amounts: Floats,
    ms: Floats,
    prior_log_costs: Floats,
    prior_covariance: Floats,
    *,
    prior_noise: float,
    prior_noise_weight: float,
) -> Posterior:
    """Find the most probable costs by reweighted Gauss-Newton steps.

    Args:
        amounts: A row per timing and a column per term, none negative and no row all zero.
        ms: The timings.
        prior_log_costs: What is expected before them.
        prior_covariance: How far from that the logarithms may be.
        prior_noise: The expected ``noise``.
        prior_noise_weight: How many timings that expectation is worth.
    """
    n_rows, n_terms = amounts.shape
    basis = np.linalg.cholesky(prior_covariance + 1e-10 * np.eye(n_terms))
    target = np.log(ms)

    def errors_at(z: Floats) -> tuple[Floats, Floats]:
        parts = amounts * np.exp(prior_log_costs + basis @ z)
        total = parts.sum(axis=1)
        return target - np.log(total), (parts / total[:, None]) @ basis

    def loss(errors: Floats, z: Floats, noise: float) -> float:
        misfit = np.log1p((errors / noise) ** 2 / DEGREES_OF_FREEDOM).sum()
        return float((DEGREES_OF_FREEDOM + 1) * misfit + z @ z) / 2

    z = np.zeros(n_terms)
    errors, slopes = errors_at(z)
    noise = max(prior_noise, float(np.median(np.abs(errors))))
    for _ in range(_MAX_STEPS):
        weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + (errors / noise) ** 2)
        weighted = slopes * (weights / noise**2)[:, None]
        precision = weighted.T @ slopes + np.eye(n_terms)
        covariance = np.linalg.inv(precision)
        leverage = np.clip(((weighted @ covariance) * slopes).sum(axis=1), 0, 0.999)
        step = covariance @ (weighted.T @ errors - z)
        step /= max(np.abs(basis @ step).max(), 1.0)
        before = loss(errors, z, noise)
        for _ in range(8):
            errors, slopes = errors_at(z + step)
            if loss(errors, z + step, noise) <= before:
                break
            step /= 2
        z = z + step
        squares = weights @ errors**2 + prior_noise_weight * prior_noise**2
        n_free = n_rows - leverage.sum() + prior_noise_weight
        previous, noise = noise, max(float(np.sqrt(squares / n_free)), MIN_NOISE)
        if np.abs(step).max() < 3e-3 and abs(noise / previous - 1) < 3e-3:
            break

    noise_prior = prior_noise_weight * (np.log(noise) + (prior_noise / noise) ** 2 / 2)
    volume = n_rows * np.log(noise) + np.linalg.slogdet(precision)[1] / 2
    return Posterior(
        log_costs=prior_log_costs + basis @ z,
        root=np.linalg.cholesky(basis @ covariance @ basis.T + 1e-10 * np.eye(n_terms)),
        noise=noise,
        evidence=float(-loss(errors, z, noise) - volume - noise_prior),
        held_out_errors=errors / (1 - leverage),
    )
