import math
import pickle
import random

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from nas_surrogate.formula.export import to_sympy
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse

pytestmark = pytest.mark.filterwarnings("error")

LEAVES = st.floats(allow_nan=False, allow_infinity=False) | st.text(min_size=1, max_size=4)
NODES = st.recursive(
    st.tuples(LEAVES),
    lambda inner: st.builds(
        lambda op, a, b: (*a, *b, op) if op.arity == 2 else (*a, op),
        st.sampled_from(Operator),
        inner,
        inner,
    ),
    max_leaves=12,
)


def random_nodes(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return (rng.choice(["lambda", "E", "conv.k", 2.0, -1.0, 0.5, -0.3]),)
    op = rng.choice(list(Operator))
    return (*(node for _ in range(op.arity) for node in random_nodes(rng, depth - 1)), op)


def python_value(expression, row):
    """An independent reference: Python's floats raise where numpy's go on."""
    text = str(expression).replace("`conv.k`", "k").replace("lambda", "l").replace("^", "**")
    names = {"k": row["conv.k"], "l": row["lambda"], "E": row["E"]}
    functions = {"sqrt": math.sqrt, "log": math.log, "exp": math.exp, "abs": math.fabs}
    try:
        return float(eval(text, {**names, **functions, "square": lambda x: math.pow(x, 2)}))
    except (ArithmeticError, ValueError, TypeError):
        return math.nan


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(NODES)
def test_text_and_pickle_round_trip_exactly(nodes):
    expression = Expression(nodes)
    # Reprs, unlike ==, tell 0.0 from -0.0.
    assert repr(parse(str(expression)).nodes) == repr(expression.nodes)
    assert {pickle.loads(pickle.dumps(expression))} == {expression}


def test_random_expressions_agree_with_python_and_sympy():
    rng = random.Random(0)
    row = {"lambda": 0.7, "E": 1.9, "conv.k": -1.3}
    symbols = [sympy.Symbol(name) for name in row]
    n_defined = 0
    for _ in range(300):
        expression = Expression(random_nodes(rng, 3))
        [value] = expression.evaluate(row)
        assert value == pytest.approx(python_value(expression, row), nan_ok=True), expression
        if not math.isnan(value):
            n_defined += 1
            exported = to_sympy(expression).subs(zip(symbols, row.values(), strict=True))
            assert float(exported) == pytest.approx(value), expression
    assert 100 < n_defined < 290


@pytest.mark.parametrize(
    "text", ["a - (b - c)", "a + (b + c)", "a*b/(c*d)", "(a^b)^c", "a^(b^c)", "(-2)^a", "-a^-2"]
)
def test_text_keeps_the_brackets_that_matter(text):
    assert str(parse(f"(({text}))")) == text


@pytest.mark.parametrize(
    ("text", "bad"),
    [
        ("log(x)", 0),
        ("sqrt(x)", -1),
        ("1/x", 0),
        ("x^0.5", -4),
        ("exp(x)", 1000),
        ("1/log(x + x)", 0),
        ("exp(-1/x)", 0),
        ("0.5^(1/x)", 0),
        ("sqrt(x)^0", -1),
        ("1^x", math.nan),
        ("1/x", math.inf),
        ("x", math.inf),
    ],
)
def test_only_rows_outside_the_domain_are_nan(text, bad):
    assert np.isnan(parse(text).evaluate({"x": [1, bad, 2]})).tolist() == [False, True, False]


def test_undefined_constants_are_nan_too():
    for text in ("x + 1/0", "x + (-8)^0.5", "x/9^9^9"):
        assert np.isnan(parse(text).evaluate({"x": [1, 2]})).all()


def test_many_rows_match_numpy_and_leave_the_input_alone():
    x = np.random.default_rng(0).normal(size=50_001)
    expected = np.where(x > 0, np.log(np.abs(x)) / 3, np.nan)
    np.testing.assert_array_equal(parse("log(x)/k").evaluate({"x": x, "k": 3}), expected)
    assert not np.shares_memory(parse("x").evaluate({"x": x}), x)


def test_integers_do_not_overflow():
    assert parse("x*x").evaluate({"x": np.array([300], np.int16)}) == [90_000]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ((), "make 0"),
        (("a", "b"), "make 2"),
        (("a", Operator.ADD), "lacks an operand"),
        ((math.nan,), "finite"),
        (("",), "empty"),
    ],
)
def test_malformed_nodes_are_refused(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        Expression(nodes)
