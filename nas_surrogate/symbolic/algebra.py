"""Rewrites a formula as a sum of terms, with no constant that another could absorb.

sympy would do the algebra, but takes a thousand times as long, and a search rewrites thousands.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator

Nodes: TypeAlias = tuple[Node, ...]

_MAX_SHIFT_IN_EXP = 30.0
_MAX_POWER = 5.0


class Sum(NamedTuple):
    """``offset`` plus each term times its weight."""

    weights: Mapping[Nodes, float]
    offset: float = 0.0

    def scaled(self, factor: float) -> Sum:
        """The sum times a constant."""
        weights = {term: w * factor for term, w in self.weights.items() if w * factor}
        return Sum(weights, self.offset * factor)

    def nodes(self) -> Nodes:
        """The sum in postfix order, leading with a positive part if it has one."""
        parts = [*self.weights.items(), *([((), self.offset)] if self.offset else [])]
        lead = next((part for part in parts if part[1] > 0), parts[0] if parts else ((), 0.0))
        nodes = _times(lead[1], lead[0])
        for term, weight in parts:
            if term != lead[0]:
                sign = Operator.ADD if weight > 0 else Operator.SUBTRACT
                nodes += (*_times(abs(weight), term), sign)
        return nodes


def as_sum(expression: Expression) -> Sum | None:
    """The same values wherever it is defined, or None if a constant part of it is not finite."""
    try:
        with np.errstate(all="ignore"):
            result = expression.fold(lambda c: Sum({}, c), lambda x: Sum({(x,): 1.0}), _apply)
    except (ArithmeticError, ValueError):
        return None
    is_finite = all(math.isfinite(node) for node in result.nodes() if isinstance(node, float))
    return result if is_finite else None


def simplify(expression: Expression) -> Expression | None:
    """``as_sum``, as an expression.

    Example:
        >>> from nas_surrogate.formula.parser import parse
        >>> print(simplify(parse("3*(2*a)/(4*b) + sqrt(4*c) - 1 + 2")))
        1.5*a/b + 2*sqrt(c) + 1
    """
    result = as_sum(expression)
    return None if result is None else Expression(result.nodes())


def substitute(expression: Expression, inputs: Mapping[str, Expression]) -> Expression:
    """The expression with each input replaced."""
    parts = (inputs[n].nodes if isinstance(n, str) else (n,) for n in expression.nodes)
    return Expression(tuple(node for part in parts for node in part))


def spans(nodes: Nodes) -> Iterator[slice]:
    """Where each subexpression lies, from the leaves up."""
    starts: list[int] = []
    for index, node in enumerate(nodes):
        if not isinstance(node, Operator):
            starts.append(index)
        elif node.arity == 2:
            starts.pop()
        yield slice(starts[-1], index + 1)


def weighted_size(term: Nodes) -> int:
    """The nodes that adding a weighted term to a sum takes."""
    return len(_times(2.0, term)) + 1


def _start_of_last_operand(nodes: Nodes) -> int:
    return [span.start for span in spans(nodes)][-2]


def _times(weight: float, term: Nodes) -> Nodes:
    if not term:
        return (weight,)
    if weight == 1:
        return term
    if term[-1] in (Operator.MULTIPLY, Operator.DIVIDE):
        # Putting the weight on the first factor spares brackets, and w*(1/x) is w/x.
        end = _start_of_last_operand(term)
        return (*_times(weight, () if term[:end] == (1.0,) else term[:end]), *term[end:])
    return (weight, *term, Operator.MULTIPLY)


def _factor(value: Sum, *, keep_sign: bool = False) -> tuple[float, Nodes]:
    """A constant and the term that it multiplies. With ``keep_sign``, the constant is positive."""
    lead = next(iter(value.weights.values()))
    factor = abs(lead) if keep_sign else lead
    weights = {term: weight / factor for term, weight in value.weights.items()}
    return factor, Sum(weights, value.offset / factor).nodes()


def _apply(op: Operator, operands: list[Sum]) -> Sum:
    a, b = operands[0], operands[-1]
    if not a.weights and not b.weights:
        return Sum({}, float(op.compute(*(np.float64(operand.offset) for operand in operands))))
    if op in (Operator.ADD, Operator.SUBTRACT):
        b = b if op is Operator.ADD else b.scaled(-1.0)
        totals = {t: a.weights.get(t, 0) + b.weights.get(t, 0) for t in {**a.weights, **b.weights}}
        return Sum({term: w for term, w in totals.items() if w}, a.offset + b.offset)
    if op is Operator.NEGATE:
        return a.scaled(-1.0)
    if op in (Operator.MULTIPLY, Operator.DIVIDE):
        return _product(op, a, b)
    if op is Operator.POWER:
        return _power(a, b)
    if op is Operator.EXP:
        return _exp(a)
    factor, term = _factor(a, keep_sign=op in (Operator.LOG, Operator.SQRT))
    if op is Operator.LOG:
        return Sum({(*term, op): 1.0}, math.log(factor))
    return Sum({(*term, op): float(op.compute(factor))})


def _product(op: Operator, a: Sum, b: Sum) -> Sum:
    is_product = op is Operator.MULTIPLY
    if not b.weights:
        return a.scaled(b.offset if is_product else 1 / b.offset)
    if not a.weights and (is_product or not a.offset):
        return b.scaled(a.offset)
    left, above = _factor(a) if a.weights else (a.offset, (1.0,))
    right, below = _factor(b)
    if above == (1.0,) and below[-1] is Operator.DIVIDE:
        end = _start_of_last_operand(below)
        return Sum({(*below[end:-1], *below[:end], op): left / right})
    if above == below:
        return (
            Sum({(*above, Operator.SQUARE): left * right}) if is_product else Sum({}, left / right)
        )
    return Sum({(*above, *below, op): left * right if is_product else left / right})


def _exp(exponent: Sum) -> Sum:
    """The exponent's constant becomes a factor, and each of its logarithms a power."""
    shift = exponent.offset if abs(exponent.offset) < _MAX_SHIFT_IN_EXP else 0.0
    result, rest = Sum({}, math.exp(shift)), {}
    for term, weight in exponent.weights.items():
        if term[-1] is Operator.LOG and abs(weight) < _MAX_POWER and shift == exponent.offset:
            power = _power(Sum({term[:-1]: 1.0}), Sum({}, weight))
            result = _apply(Operator.MULTIPLY, [result, power])
        else:
            rest[term] = weight
    if not rest:
        return result
    remainder = Sum({(*Sum(rest, exponent.offset - shift).nodes(), Operator.EXP): 1.0})
    return _apply(Operator.MULTIPLY, [result, remainder])


def _power(base: Sum, exponent: Sum) -> Sum:
    if not base.weights:
        return _apply(Operator.EXP, [exponent.scaled(math.log(base.offset))])
    if exponent.weights:
        return Sum({(*base.nodes(), *exponent.nodes(), Operator.POWER): 1.0})
    if exponent.offset in (0, 1):
        return base if exponent.offset else Sum({}, 1.0)
    factor, term = _factor(base, keep_sign=True)
    return Sum({(*term, exponent.offset, Operator.POWER): math.pow(factor, exponent.offset)})
