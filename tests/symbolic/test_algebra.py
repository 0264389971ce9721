import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse
from nas_surrogate.symbolic.algebra import as_sum, simplify, substitute, weighted_size
from nas_surrogate.symbolic.domain import Domain

RNG = np.random.default_rng(0)
TABLE = {"a": RNG.uniform(0.5, 2, 20), "b": RNG.uniform(0.5, 2, 20)}


def _apply(op, operands):
    return (*(node for operand in operands[: op.arity] for node in operand), op)


NODES = st.recursive(
    st.sampled_from([("a",), ("b",), (0.7,), (-1.3,), (2.0,), (1.0,)]),
    lambda inner: st.builds(_apply, st.sampled_from(list(Operator)), st.tuples(inner, inner)),
    max_leaves=8,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(NODES)
def test_simplifying_keeps_the_values(nodes):
    expression = Expression(nodes)
    before, simple = expression.evaluate(TABLE), simplify(expression)
    if simple is not None and np.isfinite(before).all() and np.abs(before).max() < 1e6:
        np.testing.assert_allclose(simple.evaluate(TABLE), before, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2*(3*a + 1) - 6*a + b", "b + 2"),
        ("4*a/(2*b + 1)", "2*a/(b + 0.5)"),
        ("square(3*a)", "9*square(a)"),
        ("exp(0.5*log(a) + b)", "a^0.5*exp(b)"),
        ("3*(1/a)", "3/a"),
        ("1 - 2*a", "1 - 2*a"),
        ("3/(a/b)", "3*b/a"),
        ("a/a", "1"),
    ],
)
def test_constants_are_absorbed(text, expected):
    assert str(simplify(parse(text))) == expected


@pytest.mark.parametrize("text", ["a/(b - b)", "a + log(0)", "exp(1000)*a"])
def test_a_constant_that_is_not_finite_gives_none(text):
    assert simplify(parse(text)) is None


@pytest.mark.parametrize("text", ["log(a)", "1/(a + 2)", "a*b/(a + 1)"])
def test_weighted_size_is_what_a_term_adds(text):
    [term] = as_sum(parse(text)).weights
    assert weighted_size(term) == len(simplify(parse(f"5 + 3*({text})")).nodes) - 1


def test_substitute():
    assert str(substitute(parse("x0*x0"), {"x0": parse("a + 1")})) == "(a + 1)*(a + 1)"


def test_a_function_of_a_flag_becomes_a_line():
    domain = Domain({"flag": np.array([0.0, 1, 1]), "a": np.array([1.0, 2, 3])})
    assert str(domain.straighten(parse("log(a) + square(flag + 1)"))) == "log(a) + (3*flag + 1)"
