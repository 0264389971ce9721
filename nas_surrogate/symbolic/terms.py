"""Puts the terms of many formulas together into the best sum of each size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, as_sum, spans, weighted_size
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.sample import Sample

_Members: TypeAlias = tuple[int, ...]

_BEAM = 4
_FIRST_CAPACITY = 512
# A term is left out if less than this share of it is new, since its weight would be huge.
_MIN_NEW_SHARE = 1e-4
_RIDGE = 1e-12
_FRAGILITY = 4.0


class _Term(NamedTuple):
    nodes: Nodes
    size: int
    mean: float
    scale: float
    fragility: float


def terms_of(expression: Expression) -> list[Nodes]:
    """The terms of the expression and of each of its parts."""
    parts = (as_sum(Expression(expression.nodes[span])) for span in spans(expression.nodes))
    return list(dict.fromkeys(term for part in parts if part for term in part.weights))


class Library:
    """Terms, each with its values on a sample, centred and of length 1."""

    def __init__(self, sample: Sample, domain: Domain) -> None:
        self._sample = sample
        self._columns = {name: np.r_[x, domain.mixed[name]] for name, x in sample.columns.items()}
        self._roots = np.sqrt(sample.weights)
        self._target = self._roots * (sample.target - sample.mean)
        self._terms: list[_Term] = []
        self._matrix = np.empty((_FIRST_CAPACITY, len(sample)))
        self._products: dict[int, Floats] = {}

    def add(self, expression: Expression) -> None:
        """Take in a term that has no pole, unless it is constant."""
        term, values = self._measure(expression)
        if math.isfinite(term.scale + term.fragility) and term.scale > 1e-7 * abs(term.mean):
            if len(self._terms) == len(self._matrix):
                self._matrix = np.vstack([self._matrix, np.empty_like(self._matrix)])
            self._matrix[len(self._terms)] = self._roots * values
            self._terms.append(term)

    def fragility(self, term: Nodes) -> float:
        """The share by which a formula's error is raised if this term rests on few rows.

        Among thousands of terms, some spike at just the rows that a formula misses, and some just
        beside the rows. A term's weight is settled by about n/kurtosis rows, so the charge vanishes
        as the rows grow many.
        """
        return self._measure(Expression(term))[0].fragility

    def best_sums(self, max_nodes: int) -> Iterator[Expression]:
        """For each size, the least-squares sum that a beam search over the terms finds best."""
        with_target = self._matrix[: len(self._terms)] @ self._target
        sizes = np.array([term.size for term in self._terms], dtype=int)
        by_size = {size: np.flatnonzero(sizes == size) for size in np.unique(sizes).tolist()}
        fragilities = np.array([term.fragility for term in self._terms])
        beams: dict[int, dict[_Members, float]] = {size: {} for size in range(1, max_nodes + 1)}
        beams[1][()] = 0.0

        @cache
        def grow(members: _Members) -> None:
            chosen = list(members)
            size = 1 + int(sizes[chosen].sum())
            if not (fitting := [added for added in by_size if size + added <= max_nodes]):
                return
            errors = self._sample.variance - _explained(self._with(chosen), with_target, chosen)
            costs = np.maximum(errors, 0) * (1 + fragilities[chosen].sum() + fragilities)
            for added in fitting:
                options = by_size[added]
                for i in options[np.argsort(costs[options], kind="stable")[:_BEAM]].tolist():
                    if math.isfinite(costs[i]):
                        beams[size + added][tuple(sorted((*members, i)))] = costs[i]

        for beam in beams.values():
            # A term that was the best at first may be a poor one beside those that followed.
            best = min(beam, key=beam.__getitem__, default=())
            for left_out in best:
                grow(tuple(i for i in best if i != left_out))
            for members in sorted(beam, key=beam.__getitem__)[:_BEAM]:
                grow(members)
        for beam in beams.values():
            if chosen := list(min(beam, key=beam.__getitem__, default=())):
                weights = np.linalg.solve(self._with(chosen)[:, chosen], with_target[chosen])
                yield self._sum([self._terms[i] for i in chosen], weights.tolist())

    def _measure(self, expression: Expression) -> tuple[_Term, Floats]:
        """A term, and its standardised values."""
        weights, n_rows = self._sample.weights, len(self._sample)
        with np.errstate(all="ignore"):
            # Without a pole no step can fail, and checking each would double the time.
            values: Any = expression.fold(np.float64, self._columns.get, _compute)
            mean = float(weights @ values[:n_rows])
            scale = math.sqrt(weights @ np.square(values[:n_rows] - mean))
            standard = (values - mean) / scale
            squares = np.square(standard)
            seen, mixed = squares[:n_rows], squares[n_rows:]
            kurtosis = max(weights @ np.square(seen), mixed @ mixed / len(mixed))
            fragility = float(_FRAGILITY * np.square(kurtosis / self._sample.n_independent))
        nodes = expression.nodes
        return _Term(nodes, weighted_size(nodes), mean, scale, fragility), standard[:n_rows]

    def _with(self, chosen: list[int]) -> Floats:
        """The chosen terms' products with every term. Only those with new terms are worked out."""
        for index in chosen:
            known = self._products.get(index, np.empty(0))
            if len(fresh := self._matrix[len(known) : len(self._terms)]):
                self._products[index] = np.r_[known, fresh @ self._matrix[index]]
        return np.array([self._products[i] for i in chosen]).reshape(len(chosen), len(self._terms))

    def _sum(self, terms: list[_Term], weights: list[float]) -> Expression:
        own = {term: weight / term.scale for term, weight in zip(terms, weights, strict=True)}
        offset = self._sample.mean - sum(weight * term.mean for term, weight in own.items())
        return Expression(Sum({term.nodes: weight for term, weight in own.items()}, offset).nodes())


def _compute(op: Operator, operands: list[Any]) -> Any:
    return op.compute(*operands)


def _explained(products: Floats, with_target: Floats, chosen: list[int]) -> Floats:
    """For each further term, the variance that it explains together with the chosen ones."""
    inverse = np.linalg.inv(products[:, chosen] + _RIDGE * np.eye(len(chosen)))
    weights = inverse @ with_target[chosen]
    new_shares = 1 - (products * (inverse @ products)).sum(axis=0)
    gains = np.square(with_target - weights @ products) / np.maximum(new_shares, _MIN_NEW_SHARE)
    return np.where(new_shares > _MIN_NEW_SHARE, weights @ with_target[chosen] + gains, -np.inf)
