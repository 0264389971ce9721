"""The best formula of each size found so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, as_sum, simplify, spans, weighted_size
from nas_surrogate.symbolic.constants import tune
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.sample import Sample
from nas_surrogate.symbolic.shapes import spans_decades
from nas_surrogate.symbolic.terms import Library, terms_of

_EXACT = 1e-12
_ROUGH_ROWS = 400
_SPARE_NODES = 4
_NEAR_ONE = 3.0


class Point(NamedTuple):
    """A formula, its size and its mean squared error on the rows that it was fitted to.

    Formulas are compared by ``cost``, which adds a charge for terms that are fragile.
    """

    n_nodes: int
    cost: float
    error: float
    expression: Expression


class Front:
    """Takes in formulas, and keeps those that no smaller one matches.

    It starts with the mean, and never holds a formula with a pole in the domain.

    Attributes:
        n_refused: How many would have joined it but for a pole, or wild values next to one.
    """

    def __init__(self, sample: Sample, domain: Domain, max_nodes: int) -> None:
        self.n_refused = 0
        self._sample = sample
        self._domain = domain
        self._max_nodes = max_nodes
        self._best = {1: Point(1, sample.variance, sample.variance, Expression((sample.mean,)))}
        self._library = Library(sample, domain)
        self._terms: set[Nodes] = set()
        self._tuned: set[Expression] = set()
        self._unsettled = {
            name
            for name, column in sample.columns.items()
            if spans_decades(name, domain) and len(np.unique(column)) == 2
        }

    def points(self) -> list[Point]:
        """From the smallest up, each better than the last by more than chance would make it."""
        n = max(self._sample.n_independent, 2)
        floor = _EXACT * self._sample.variance
        points: list[Point] = []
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
            self._best[size] = Point(size, cost, error, simple)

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
            while len(expression.nodes) > limit and sample.error(expression) < self._least_cost:
                tuned = [tune(one, sample, n_steps=3) for one in _with_a_constant_less(expression)]
                if not tuned:
                    break
                expression = min(tuned, key=sample.error)
            if len(expression.nodes) <= limit:
                self.offer_tuned(expression)

    @property
    def _least_cost(self) -> float:
        return min(point.cost for point in self._best.values())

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
