"""A sum of priced terms, with the doubt about each price: the numbers inside a device profile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nas_surrogate._internal.checks import (
    check_number,
    check_record,
    check_text,
    check_whole_number,
    wrong_field,
)
from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse

# The covariance of the costs grows with the square of this.
MAX_TERMS = 1_000
# A term may matter this many times more than in any timed model before it counts as new ground.
_SHARE_MARGIN = 2.0
# Doubt added for each factor of e by which a prediction lies outside the timed range.
_EXTRAPOLATION_DOUBT = 0.03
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

    terms: tuple[Expression, ...]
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
        doubt = (parts / ms) @ self.root
        return float(np.sqrt(self.noise**2 + doubt @ doubt + (_EXTRAPOLATION_DOUBT * beyond) ** 2))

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
        texts = record["terms"]
        if not isinstance(texts, list) or not 0 < len(texts) <= MAX_TERMS:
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
            terms=tuple(parse(check_text("Each of terms", text)) for text in texts),
            costs=costs,
            max_shares=_numbers("max_shares", record["max_shares"], n_terms),
            root=root,
            noise=noise,
            n_timings=check_whole_number("n_timings", record["n_timings"], least=0),
            ms_range=(float(low), float(high)),
        )


def amounts_of_work(terms: tuple[Expression, ...], table: Table) -> Floats:
    """A row of amounts for each row of the table, with NaN for one that is not finite."""
    names = dict.fromkeys(name for term in terms for name in term.inputs)
    columns, n_rows = read_columns(table, names)
    amounts = np.empty((n_rows, len(terms)))
    for index, term in enumerate(terms):
        amounts[:, index] = term.evaluate(columns)
    return amounts


def amounts_in_row(terms: tuple[Expression, ...], row: Mapping[str, float]) -> Floats:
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
    if not isinstance(values, list) or len(values) != length:
        raise wrong_field(name, f"a list of {length} numbers", values)
    return np.array([check_number(f"Each of {name}", value) for value in values])
