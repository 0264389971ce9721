"""Latency as a sum of priced terms, and the Bayesian fit of those prices to timings.

The model is ``ms = sum(cost * amount)``, with a normal prior on the logarithms of the costs and
Student's t errors on the logarithm of ms. So costs stay positive, a relative error counts the
same for quick and slow models, a disturbed timing does little harm, and a cost that the timings
say nothing about stays at its prior, with the prior's variance.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nas_surrogate._internal.checks import (
    check_number,
    check_record,
    check_whole_number,
    read_as,
    wrong_field,
)
from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse

Terms = tuple[Expression, ...]

# The covariance of the costs grows with the square of this.
MAX_TERMS = 1_000
# A term may matter this many times more than in any timed model before it counts as new ground.
_SHARE_MARGIN = 2.0
# Error added for each factor of e by which a prediction lies outside the timed range.
_EXTRAPOLATION_SD = 0.03
# str() leaves out terms that never reached this share of a timed model.
_SHOWN_SHARE = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CostModel:
    """``ms = sum(cost * term)``.

    Attributes:
        terms: Each an amount of work, as an expression over columns.
        costs: The ms that one unit of each takes.
        max_shares: Each term's greatest share of the time of any timed model.
        root: Lower triangular. Times its transpose, it is the covariance of the log costs.
        noise: The scale of the errors in log ms that would remain if the costs were known.
        n_timings: How many timings are behind it. With none, it is not calibrated.
        ms_range: The least and the greatest of them.
    """

    terms: Terms
    costs: Floats
    max_shares: Floats
    root: Floats
    noise: float
    n_timings: int
    ms_range: tuple[float, float]

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that the terms read."""
        return tuple(dict.fromkeys(name for term in self.terms for name in term.inputs))

    def parts(self, amounts: Floats) -> Floats:
        """The ms of each term for each row of amounts; NaN in a row that has no positive sum."""
        with np.errstate(over="ignore", invalid="ignore"):
            parts = amounts * self.costs
            total = parts.sum(axis=1)
        parts[~(np.isfinite(total) & (total > 0) & (parts >= 0).all(axis=1))] = np.nan
        return parts

    def log_scale(self, parts: Floats) -> float:
        """The scale of the error in log ms, for one row of parts."""
        ms = parts.sum()
        low, high = self.ms_range
        beyond = np.log(max(low / ms, ms / high, 1.0))
        spread = (parts / ms) @ self.root
        return float(np.sqrt(self.noise**2 + spread @ spread + (_EXTRAPOLATION_SD * beyond) ** 2))

    def novel_shares(self, parts: Floats) -> Floats:
        """For one row of parts, each term's share of the time beyond what the timings covered."""
        return np.maximum(parts / parts.sum() - _SHARE_MARGIN * self.max_shares, 0.0)

    def __str__(self) -> str:
        order = np.argsort(-self.max_shares, kind="stable")
        shown = [index for index in order if self.max_shares[index] >= _SHOWN_SHARE]
        lines = [str(_priced(self.terms[index], self.costs[index])) for index in shown]
        if n_hidden := len(order) - len(shown):
            lines.append(f"({n_hidden} more, each under {_SHOWN_SHARE:.0%} of every timed model)")
        return "\n+ ".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Plain values for a file."""
        return {
            "terms": [str(term) for term in self.terms],
            "costs": self.costs.tolist(),
            "max_shares": self.max_shares.tolist(),
            "root": self.root[np.tril_indices(len(self.terms))].tolist(),
            "noise": self.noise,
            "n_timings": self.n_timings,
            "ms_range": list(self.ms_range),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> CostModel:
        """The inverse of ``to_json``. Raises ``ValueError`` on a malformed one."""
        check_record("model.sum", record, required=[f.name for f in dataclasses.fields(cls)])
        texts = read_as(list[str], "terms", record["terms"])
        if not 0 < len(texts) <= MAX_TERMS:
            raise wrong_field("terms", f"a list of 1 to {MAX_TERMS:,} formulas", texts)
        n_terms = len(texts)
        entries = _numbers("root", record["root"], n_terms * (n_terms + 1) // 2)
        root = np.zeros((n_terms, n_terms))
        root[np.tril_indices(n_terms)] = entries
        costs = _numbers("costs", record["costs"], n_terms)
        low, high = _numbers("ms_range", record["ms_range"], 2)
        noise = check_number("noise", record["noise"])
        if (costs <= 0).any():
            raise wrong_field("costs", "positive", record["costs"])
        if not 0 < low <= high:
            raise wrong_field("ms_range", "[low, high] with 0 < low <= high", record["ms_range"])
        if noise <= 0:
            raise wrong_field("noise", "positive", noise)
        return cls(
            terms=tuple(map(parse, texts)),
            costs=costs,
            max_shares=_numbers("max_shares", record["max_shares"], n_terms),
            root=root,
            noise=noise,
            n_timings=check_whole_number("n_timings", record["n_timings"], least=0),
            ms_range=(float(low), float(high)),
        )


def amounts_of_work(terms: Terms, table: Table) -> Floats:
    """A row of amounts for each row of the table, with NaN for one that is not finite."""
    names = dict.fromkeys(name for term in terms for name in term.inputs)
    columns, n_rows = read_columns(table, names)
    amounts = np.empty((n_rows, len(terms)))
    for index, term in enumerate(terms):
        amounts[:, index] = term.evaluate(columns)
    return amounts


def amounts_in_row(terms: Terms, row: Mapping[str, float]) -> Floats:
    """One row of amounts. Most terms are one column, and looking those up is far quicker."""
    return np.array(
        [
            row[node]
            if len(term.nodes) == 1 and isinstance(node := term.nodes[0], str)
            else term.evaluate(row)[0]
            for term in terms
        ]
    )


def _priced(term: Expression, cost: float) -> Expression:
    if term.nodes == (1.0,):
        return Expression((float(cost),))
    return term if cost == 1 else Expression((float(cost), *term.nodes, Operator.MULTIPLY))


def _numbers(name: str, values: Any, length: int) -> Floats:
    if len(numbers := read_as(list[float], name, values)) != length:
        raise wrong_field(name, f"a list of {length} numbers", values)
    return np.array(numbers)


DEGREES_OF_FREEDOM = 4
# Even a perfect fit cannot predict the next measurement better than it repeats.
MIN_NOISE = 0.01
_MAX_STEPS = 60


class CostFit(NamedTuple):
    """The outcome of one fit.

    Attributes:
        model: The most probable costs, and their covariance.
        evidence: The log probability of the timings under the prior, to compare priors by.
        held_out_errors: For each timing, nearly the log error of a fit made without it.
    """

    model: CostModel
    evidence: float
    held_out_errors: Floats


def fit_costs(
    terms: Terms,
    amounts: Floats,
    ms: Floats,
    prior_log_costs: Floats,
    prior_covariance: Floats,
    prior_noise: float,
    prior_noise_weight: float,
) -> CostFit:
    """Find the most probable costs by reweighted Gauss-Newton steps.

    Args:
        terms: What to put a price on.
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
    # Rounded, so that the formula that is printed is the one that predicts.
    costs = np.array([float(f"{cost:.4g}") for cost in np.exp(prior_log_costs + basis @ z)])
    model = CostModel(
        terms=terms,
        costs=costs,
        max_shares=(amounts * costs / (amounts @ costs)[:, None]).max(axis=0).round(4),
        root=np.linalg.cholesky(basis @ covariance @ basis.T + 1e-10 * np.eye(n_terms)).round(5),
        noise=round(noise, 5),
        n_timings=n_rows,
        ms_range=(float(f"{ms.min():.4g}"), float(f"{ms.max():.4g}")),
    )
    return CostFit(
        model, float(-loss(errors, z, noise) - volume - noise_prior), errors / (1 - leverage)
    )
