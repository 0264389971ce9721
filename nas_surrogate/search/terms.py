"""Puts the terms of many formulas together into the best sum of each size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nas_surrogate.formula.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.search.algebra import Nodes, Sum, as_sum, spans, weighted_size
from nas_surrogate.search.sample import Sample

_BEAM = 4
_FIRST_CAPACITY = 512
# A term is left out if less than this share of it is new, since its weight would be huge.
_MIN_NEW_SHARE = 1e-4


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

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._roots = np.sqrt(sample.weights)
        self._terms: list[_Term] = []
        self._matrix = np.empty((_FIRST_CAPACITY, len(sample)))
        self._products: dict[int, Floats] = {}

    def add(self, nodes: Nodes) -> None:
        """Take in a term, unless it is constant or not finite."""
        values = self._sample.predict(Expression(nodes))
        with np.errstate(all="ignore"):
            mean = float(self._sample.weights @ values)
            centred = self._roots * (values - mean)
            scale = float(np.linalg.norm(centred))
        if np.isfinite(scale) and scale > 1e-7 * abs(mean):
            if len(self._terms) == len(self._matrix):
                self._matrix = np.vstack([self._matrix, np.empty_like(self._matrix)])
            self._matrix[len(self._terms)] = centred / scale
            fragility = self._sample.fragility(values)
            self._terms.append(_Term(nodes, weighted_size(nodes), mean, scale, fragility))

    def best_sums(self, max_nodes: int) -> Iterator[Expression]:
        """For each size, the least-squares sum that a beam search over the terms finds best."""
        sample, n_terms = self._sample, len(self._terms)
        with_target = self._matrix[:n_terms] @ (self._roots * (sample.target - sample.mean))
        sizes = np.array([term.size for term in self._terms])
        by_size = {size: np.flatnonzero(sizes == size) for size in np.unique(sizes).tolist()}
        fragilities = np.array([term.fragility for term in self._terms])
        # By size, each set of terms with its cost and its error.
        beams: dict[int, dict[tuple[int, ...], tuple[float, float]]] = {
            1: {(): (0, sample.variance)}
        }
        for size in range(1, max_nodes + 1 if n_terms else 0):
            ranked = sorted(beams.get(size, {}).items(), key=lambda item: item[1])
            for rank, (members, (_, error)) in enumerate(ranked[:_BEAM]):
                products = np.array([self._with(i) for i in members]).reshape(-1, n_terms)
                weights, gains = _fit(products, with_target, list(members))
                if rank == 0 and members:
                    yield self._sum([self._terms[i] for i in members], weights.tolist())
                errors = np.maximum(error - gains, 0)
                costs = errors * (1 + fragilities[list(members)].sum() + fragilities)
                costs[gains <= 0] = np.inf
                for added, options in by_size.items():
                    if size + added > max_nodes:
                        break
                    for i in options[np.argsort(costs[options], kind="stable")[:_BEAM]].tolist():
                        if gains[i] > 0:
                            grown = tuple(sorted((*members, i)))
                            beams.setdefault(size + added, {})[grown] = (costs[i], errors[i])

    def _with(self, index: int) -> Floats:
        """One term's product with every term. Only those with new terms are worked out."""
        known = self._products.get(index, np.empty(0))
        new = self._matrix[len(known) : len(self._terms)] @ self._matrix[index]
        self._products[index] = np.concatenate([known, new])
        return self._products[index]

    def _sum(self, terms: list[_Term], weights: list[float]) -> Expression:
        own = {term: weight / term.scale for term, weight in zip(terms, weights, strict=True)}
        offset = self._sample.mean - sum(weight * term.mean for term, weight in own.items())
        return Expression(Sum({term.nodes: weight for term, weight in own.items()}, offset).nodes())


def _fit(products: Floats, with_target: Floats, chosen: list[int]) -> tuple[Floats, Floats]:
    """The chosen terms' weights, and how much each further term would lower the error."""
    projected = np.linalg.solve(products[:, chosen], products)
    new_shares = 1 - (products * projected).sum(axis=0)
    unexplained = with_target - with_target[chosen] @ projected
    gains = np.square(unexplained) / np.where(new_shares > _MIN_NEW_SHARE, new_shares, np.inf)
    return np.asarray(np.linalg.solve(products[:, chosen], with_target[chosen]), float), gains
