"""The forms in which inputs are offered: to an engine, and as ready-made terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np
from scipy.optimize import nnls

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.algebra import Nodes, Sum, as_sum
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.fitting import WeightedSample

_MIN_TOP_OF_RATE = 0.4
_MAX_PAIRED_INPUTS = 7
_BENDS = (0.05, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 0.95)


def spans_decades(name: str, domain: Domain) -> bool:
    """Whether an input is positive and skewed, so that its logarithm is the natural scale."""
    low, high = domain.ranges[name]
    is_skewed = domain.medians[name] < low + (high - low) / 3
    return low > 0 and is_skewed and name not in domain.levels


def engine_inputs(names: Sequence[str], sample: WeightedSample, domain: Domain) -> list[Expression]:
    """Each input over its median, and the standardised logarithm of a wide one.

    Engines draw constants near 1, and find little among inputs such as 1e-4 and 1e9.
    """
    inputs = []
    for name in names:
        inputs.append(of_unit_size(Expression((name,)), sample))
        if spans_decades(name, domain):
            logs = np.log(sample.columns[name])
            standard = Sum({(name, Operator.LOG): 1.0}, -float(logs.mean()))
            inputs.append(Expression(standard.scaled(1 / float(logs.std() or 1.0)).nodes()))
    return inputs


def of_unit_size(expression: Expression, sample: WeightedSample) -> Expression:
    """The expression over its median size, or over its greatest if it is mostly next to nothing."""
    sizes = np.abs(sample.predict(expression))
    median, greatest = float(np.median(sizes)), max(float(sizes.max()), 1e-300)
    typical = median if median > 1e-12 * greatest else greatest
    return Expression(Sum({expression.nodes: 1 / typical}).nodes())


def bent(formula: Expression, sample: WeightedSample) -> Iterator[Nodes]:
    """Each pair of a formula's terms multiplied, and the whole with a floor or a ceiling."""
    if (parts := as_sum(formula)) is None or not parts.weights:
        return
    yield from ((*a, *b, Operator.MULTIPLY) for a, b in combinations(parts.weights, 2))
    spread = math.sqrt(sample.variance)
    for rate in (-0.5, 0.5):
        yield (*Sum(parts.weights).scaled(rate / spread).nodes(), Operator.EXP)


def plain_terms(names: Sequence[str], sample: WeightedSample, domain: Domain) -> Iterator[Nodes]:
    """Slopes, peaks and plateaus in one input, or in the product or ratio of two.

    These are the usual shapes of a hyperparameter's effect, and trying them all costs less than
    an engine spends on finding one.
    """
    for name in names:
        yield (name,)
        if name not in domain.levels:
            yield from _single_curves(name, sample)
        for base in _as_factors(name, domain):
            yield from _curves(base, sample, _BENDS)
    for a, b in combinations(names[:_MAX_PAIRED_INPUTS], 2):
        yield (*_centred(a, sample, domain), *_centred(b, sample, domain), Operator.MULTIPLY)
        for left, right in product(_as_factors(a, domain), _as_factors(b, domain)):
            yield (*right, *left, Operator.DIVIDE)
            for op in (Operator.MULTIPLY, Operator.DIVIDE):
                yield (*left, *right, op)
                yield from _curves((*left, *right, op), sample, _BENDS[1::2])


def variations(
    term: Nodes, names: Sequence[str], sample: WeightedSample, domain: Domain
) -> Iterator[Nodes]:
    """The term with one more input: as its factor, or as a factor of one of its own inputs."""
    for name in names:
        yield (*term, *_centred(name, sample, domain), Operator.MULTIPLY)
        yield (*term, name, Operator.MULTIPLY)
    factors = [(name, base) for name in names for base in _as_factors(name, domain)]
    for name in (name for name in names if domain.levels.get(name) == (0, 1)):
        yield (*term, 1.0, name, Operator.SUBTRACT, Operator.MULTIPLY)
        # A choice such as the optimiser moves the best value of another input severalfold.
        factors += [(name, (name, shift, Operator.ADD)) for shift in (0.1, 0.5)]
    for name, base in factors:
        median = float(np.median(sample.predict(Expression(base))))
        for op, undo in ((Operator.MULTIPLY, 1 / median), (Operator.DIVIDE, median)):
            yield (*term, *base, Operator.SQRT, op)
            for place, node in enumerate(term):
                if isinstance(node, str) and node != name:
                    factor = (*base, op, undo, Operator.MULTIPLY)
                    varied = as_sum(Expression((*term[: place + 1], *factor, *term[place + 1 :])))
                    yield from varied.weights if varied else ()


def _as_factors(name: str, domain: Domain) -> Iterator[Nodes]:
    """The positive forms of an input. A rate such as momentum also acts as 1 - rate."""
    low, high = domain.ranges[name]
    if name in domain.levels:
        return
    if low > 0:
        yield (name,)
    if low >= 0 and _MIN_TOP_OF_RATE <= high < 1 and not spans_decades(name, domain):
        yield (1.0, name, Operator.SUBTRACT)


def _centred(name: str, sample: WeightedSample, domain: Domain) -> Nodes:
    if name in domain.levels:
        return (name,)
    base: Nodes = (name, Operator.LOG) if spans_decades(name, domain) else (name,)
    return Sum({base: 1.0}, -float(sample.predict(Expression(base)).mean())).nodes()


def _single_curves(name: str, sample: WeightedSample) -> Iterator[Nodes]:
    """The shapes that need no positive input. A count such as of layers may well start at 0."""
    yield from ((name, op) for op in (Operator.SQRT, Operator.SQUARE))
    for bend in _bends((name,), sample, _BENDS):
        shifted = Sum({(name,): 1.0}, -bend).nodes()
        yield from ((*shifted, op) for op in (Operator.SQUARE, Operator.ABS))
        if bend > 0:
            yield (1.0, name, bend, Operator.ADD, Operator.DIVIDE)


def _curves(base: Nodes, sample: WeightedSample, shares: Sequence[float]) -> Iterator[Nodes]:
    """The shapes of something positive, each with its bend at a few places."""
    yield from ((*base, Operator.LOG), (*base, Operator.SQRT), (1.0, *base, Operator.DIVIDE))
    yield (1.0, *base, Operator.SQRT, Operator.DIVIDE)
    for bend in _bends(base, sample, shares):
        around = Sum({(*base, Operator.LOG): 1.0}, -math.log(bend)).nodes()
        yield from ((*around, op) for op in (Operator.SQUARE, Operator.ABS))
        yield (1.0, *base, bend, Operator.ADD, Operator.DIVIDE)
        yield (*Sum({base: -1 / bend}).nodes(), Operator.EXP)


def _bends(base: Nodes, sample: WeightedSample, shares: Sequence[float]) -> list[float]:
    bends: list[float] = np.unique(np.quantile(sample.predict(Expression(base)), shares)).tolist()
    return bends


def cost_sums(names: Sequence[str], sample: WeightedSample, domain: Domain) -> Iterator[Expression]:
    """For a target that is the logarithm of a time: that of a sum of costs, ever more of them."""
    amounts = [name for name in names if domain.ranges[name][0] >= 0]
    terms: list[Nodes] = [(name,) for name in amounts]
    terms += [(a, b, Operator.MULTIPLY) for a, b in combinations(amounts[:_MAX_PAIRED_INPUTS], 2)]
    # Dividing by the time makes the errors relative, as they are on a log scale.
    per_time = np.exp(-sample.target)
    relative = {term: sample.predict(Expression(term)) * per_time for term in terms}

    def fit(chosen: list[Nodes]) -> tuple[float, Sum]:
        matrix = np.column_stack([per_time, *(relative[term] for term in chosen)])
        scales = np.maximum(matrix.max(axis=0), 1e-300)
        solution, error = nnls(matrix / scales, np.ones(len(sample)))
        offset, *costs = (solution / scales).tolist()
        return error, Sum({t: c for t, c in zip(chosen, costs, strict=True) if c}, offset)

    chosen: list[Nodes] = []
    while len(chosen) < min(len(terms), 6):
        chosen.append(
            min((t for t in terms if t not in chosen), key=lambda t: fit([*chosen, t])[0])
        )
        yield Expression((*fit(chosen)[1].nodes(), Operator.LOG))
