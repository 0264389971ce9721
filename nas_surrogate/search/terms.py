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
_RIDGE = 1e-12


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
    """Terms, each with its values on a sample, centred and of length 1. The first is the constant.

    Sums are fitted from products of terms alone, which are kept for each of the sample's parts.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._parts = sample.parts
        self._roots = np.sqrt(sample.weights)
        self._target = self._roots * (sample.target - sample.mean)
        self._terms = [_Term((), 0, 0.0, 1.0, 0.0)]
        self._matrix = np.empty((_FIRST_CAPACITY, len(sample)))
        self._matrix[0] = self._roots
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
        matrix = self._matrix[: len(self._terms)]
        with_target = np.array([matrix[:, part] @ self._target[part] for part in self._parts])
        with_self = np.array(
            [np.einsum("tn,tn->t", matrix[:, p], matrix[:, p]) for p in self._parts]
        )
        sizes = np.array([term.size for term in self._terms])
        by_size = {size: np.flatnonzero(sizes == size) for size in np.unique(sizes[1:]).tolist()}
        fragilities = np.array([term.fragility for term in self._terms])
        beams: dict[int, dict[tuple[int, ...], float]] = {1: {(0,): 0.0}}
        for size in range(1, max_nodes + 1):
            beam = beams.get(size, {})
            for rank, members in enumerate(sorted(beam, key=beam.__getitem__)[:_BEAM]):
                chosen = list(members)
                products = np.stack([self._with(i) for i in chosen], axis=1)
                if rank == 0 and size > 1:
                    weights = np.linalg.solve(
                        products.sum(0)[:, chosen], with_target.sum(0)[chosen]
                    )
                    yield self._sum([self._terms[i] for i in chosen[1:]], weights[1:].tolist())
                if size + min(by_size, default=max_nodes) > max_nodes:
                    continue
                errors = self._sample.variance - _explained(
                    products, with_self, with_target, chosen
                )
                costs = np.maximum(errors, 0) * (1 + fragilities[chosen].sum() + fragilities)
                for added, options in by_size.items():
                    if size + added > max_nodes:
                        break
                    for i in options[np.argsort(costs[options], kind="stable")[:_BEAM]].tolist():
                        if np.isfinite(costs[i]):
                            grown = tuple(sorted((*members, i)))
                            beams.setdefault(size + added, {})[grown] = costs[i]

    def _with(self, index: int) -> Floats:
        """One term's product with every term. Only those with new terms are worked out."""
        known = self._products.get(index, np.empty((len(self._parts), 0)))
        fresh, own = self._matrix[known.shape[1] : len(self._terms)], self._matrix[index]
        self._products[index] = np.hstack([known, [fresh[:, p] @ own[p] for p in self._parts]])
        return self._products[index]

    def _sum(self, terms: list[_Term], weights: list[float]) -> Expression:
        own = {term: weight / term.scale for term, weight in zip(terms, weights, strict=True)}
        offset = self._sample.mean - sum(weight * term.mean for term, weight in own.items())
        return Expression(Sum({term.nodes: weight for term, weight in own.items()}, offset).nodes())


def _explained(
    products: Floats, with_self: Floats, with_target: Floats, chosen: list[int]
) -> Floats:
    """For each further term, the variance that it explains together with the chosen ones.

    With several parts, each is predicted with the weights that the others give. The axes are the
    part, the chosen term (for ``products``) and the further term.
    """
    cross, own, aim = (
        x.sum(axis=0) - x if len(x) > 1 else x for x in (products, with_self, with_target)
    )
    inverse = np.linalg.inv(cross[:, :, chosen] + _RIDGE * np.eye(len(chosen)))
    projected = inverse @ cross
    new_shares = own - (cross * projected).sum(axis=1)
    is_new = new_shares > _MIN_NEW_SHARE
    added = (aim - (aim[:, None, chosen] @ projected)[:, 0]) / np.where(is_new, new_shares, np.inf)
    kept = inverse @ aim[:, chosen, None] - projected * added[:, None]
    agreement = (with_target[:, None, chosen] @ kept)[:, 0] + added * with_target
    squares = (kept * (products[:, :, chosen] @ kept + 2 * added[:, None] * products)).sum(axis=1)
    explained = (2 * agreement - squares - np.square(added) * with_self).sum(axis=0)
    return np.where(is_new.all(axis=0), explained, -np.inf)
