"""The Pareto front of formulas, and the beam search that sums their terms into better ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, as_sum, simplify, spans, weighted_size
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.fitting import WeightedSample, tune
from nas_surrogate.symbolic.shapes import spans_decades

_EXACT = 1e-12
_ROUGH_ROWS = 400
_SPARE_NODES = 4
_NEAR_ONE = 3.0

_Members: TypeAlias = tuple[int, ...]

_BEAM = 4
_FIRST_CAPACITY = 512
# A term is left out if less than this share of it is new, since its weight would be huge.
_MIN_NEW_SHARE = 1e-4
_RIDGE = 1e-12
_FRAGILITY = 4.0


class ParetoPoint(NamedTuple):
    """A formula, its size and its mean squared error on the rows that it was fitted to.

    Formulas are compared by ``cost``, which adds a charge for terms that are fragile.
    """

    n_nodes: int
    cost: float
    error: float
    expression: Expression


class ParetoFront:
    """Pareto front of formulas by size and mean squared error.

    It starts with the mean, and never holds a formula with a pole in the domain.

    Attributes:
        n_refused: How many would have joined it but for a pole, or wild values next to one.
    """

    def __init__(self, sample: WeightedSample, domain: Domain, max_nodes: int) -> None:
        self.n_refused = 0
        self._sample = sample
        self._domain = domain
        self._max_nodes = max_nodes
        self._best = {
            1: ParetoPoint(1, sample.variance, sample.variance, Expression((sample.mean,)))
        }
        self._library = TermLibrary(sample, domain)
        self._terms: set[Nodes] = set()
        self._tuned: set[Expression] = set()
        self._unsettled = {
            name
            for name, column in sample.columns.items()
            if spans_decades(name, domain) and len(np.unique(column)) == 2
        }

    def points(self) -> list[ParetoPoint]:
        """From the smallest up, each better than the last by more than chance would make it."""
        n = max(self._sample.n_independent, 2)
        floor = _EXACT * self._sample.variance
        points: list[ParetoPoint] = []
        least = np.full(2, math.inf)
        for point in sorted(self._best.values()):
            # A lower cost alone is not enough, or two tame terms would stand in for a true one.
            fits = np.log(np.maximum((point.cost, point.error), max(floor, 1e-300)))
            if ((totals := n * fits + _price_of_node(n) * point.n_nodes) < least).all():
                least = totals
                points.append(point)
        return points

    def offer(self, expression: Expression) -> None:
        """Keep a formula if it is the best of its size."""
        if (parts := as_sum(expression)) is None or (size := len(parts.nodes())) > self._max_nodes:
            return
        simple, sample = Expression(parts.nodes()), self._sample
        to_beat = min(point.cost for n, point in self._best.items() if n <= size)
        if (error := sample.error(simple)) >= to_beat:
            return
        cost = error * (1 + sum(map(self._library.fragility, parts.weights)))
        if not cost < to_beat or self._guesses_shape(simple.nodes):
            return
        if self._domain.is_wild(simple, self._sample.target) or self._domain.has_pole(simple):
            self.n_refused += 1
        else:
            self._best[size] = ParetoPoint(size, cost, error, simple)

    def add_terms(self, terms: Iterable[Nodes]) -> None:
        """Make terms available to ``recombine``."""
        for term in terms:
            if term not in self._terms and weighted_size(term) < self._max_nodes:
                self._terms.add(term)
                expression = Expression(term)
                if not self._guesses_shape(term) and not self._domain.has_pole(expression):
                    self._library.add(expression)

    def recombine(self, n_tuned: int) -> None:
        """Offer the best sums of the known terms, and tune the largest few of the formulas."""
        for expression in self._library.best_sums(self._max_nodes):
            self.offer(expression)
        for point in self.points()[-n_tuned:]:
            self.offer_tuned(point.expression)

    def offer_tuned(self, expression: Expression) -> None:
        """Offer a formula with its constants fitted afresh, and keep its terms."""
        if expression not in self._tuned:
            tuned = tune(expression, self._sample)
            self._tuned.update((expression, tuned))
            self.offer(tuned)
            # A wild term would displace the tame one that it was tuned from, and then be refused.
            if not self._domain.is_wild(tuned, self._sample.target):
                self.add_terms(terms_of(tuned))

    def trim(self, n_tried: int) -> None:
        """Try the largest formula without each of its parts, since engines leave idle ones in."""
        largest = self.points()[-1].expression
        smaller = dict.fromkeys(filter(None, map(simplify, self._trimmed(largest.nodes))))
        rough = self._sample.draw(_ROUGH_ROWS, np.random.default_rng(0))
        tuned = [tune(e, rough, n_steps=3) for e in smaller if len(e.nodes) < len(largest.nodes)]
        for expression in sorted(tuned, key=rough.error)[:n_tried]:
            self.offer_tuned(expression)

    def squeeze(self) -> None:
        """Make room for one more term, by doing without the offset or a weight that is near 1."""
        sample, limit = self._sample, self._max_nodes
        sums = list(self._library.best_sums(limit + _SPARE_NODES))
        for expression in (one for one in sums if len(one.nodes) > limit):
            to_beat = min(point.cost for point in self._best.values())
            while len(expression.nodes) > limit and sample.error(expression) < to_beat:
                tuned = [tune(one, sample, n_steps=3) for one in _with_a_constant_less(expression)]
                if not tuned:
                    break
                expression = min(tuned, key=sample.error)
            if len(expression.nodes) <= limit:
                self.offer_tuned(expression)

    def _guesses_shape(self, nodes: Nodes) -> bool:
        """Two of an input's values, such as epochs 1 and 5, fit any curve, so it takes the log."""
        following = zip(nodes, (*nodes[1:], None), strict=True)
        return any(node in self._unsettled and op is not Operator.LOG for node, op in following)

    def _trimmed(self, nodes: Nodes) -> Iterator[Expression]:
        for span in spans(nodes):
            before, part, after = nodes[: span.start], nodes[span], nodes[span.stop :]
            stand_ins: list[Nodes] = [(0.0,), (1.0,)]
            if not isinstance(part[-1], float):
                stand_ins = [(float(np.median(self._sample.predict(Expression(part)))),)]
            if isinstance(part[-1], Operator) and part[-1].arity == 1:
                stand_ins.append(part[:-1])
            yield from (Expression((*before, *stand_in, *after)) for stand_in in stand_ins)


def _with_a_constant_less(expression: Expression) -> list[Expression]:
    weights, offset = as_sum(expression) or Sum({})
    sums = [Sum(weights)] if weights else []
    for term, weight in weights.items():
        if 1 / _NEAR_ONE < abs(weight) < _NEAR_ONE:
            sums.append(Sum({**weights, term: math.copysign(1.0, weight)}, offset))
    return [Expression(one.nodes()) for one in sums if len(one.nodes()) < len(expression.nodes)]


def _price_of_node(n_rows: int) -> float:
    """In deviance: near BIC's with many rows, but with few that would leave nothing to validate."""
    return max(0.45 * math.log(n_rows / 25), 0.5)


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


class TermLibrary:
    """Terms, each with its values on a sample, centred and of length 1."""

    def __init__(self, sample: WeightedSample, domain: Domain) -> None:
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
            values: Any = expression.fold(
                np.float64, self._columns.get, lambda op, x: op.compute(*x)
            )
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


def _explained(products: Floats, with_target: Floats, chosen: list[int]) -> Floats:
    """For each further term, the variance that it explains together with the chosen ones."""
    inverse = np.linalg.inv(products[:, chosen] + _RIDGE * np.eye(len(chosen)))
    weights = inverse @ with_target[chosen]
    new_shares = 1 - (products * (inverse @ products)).sum(axis=0)
    gains = np.square(with_target - weights @ products) / np.maximum(new_shares, _MIN_NEW_SHARE)
    return np.where(new_shares > _MIN_NEW_SHARE, weights @ with_target[chosen] + gains, -np.inf)
