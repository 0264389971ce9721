import itertools
import math

import numpy as np
import pytest

from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse
from nas_surrogate.symbolic.domain import UNDEFINED, Domain, enclose

RANGES = {"x": (-1, 2), "y": (0, 1), "wide": (1e-4, 1e6), "flag": (0, 1), "k": (1, 7)}
LEVELS = {"flag": [0, 1], "k": [1, 7]}
DOMAIN = Domain({n: np.linspace(*ends, 2 if n in LEVELS else 3) for n, ends in RANGES.items()})


@pytest.mark.parametrize(
    "text",
    [
        "1/y",
        "1/(x*x - 2)",  # No float is the root.
        "1/square(x - 0.123456789)",
        "1/(x*x - 0.6*x + 0.09)",  # It touches zero and keeps its sign.
        "1/(wide - 1.0001e-4)",
        "0*(1/x)",
        "1/exp(-wide)",
        "1/(k - 7)",
        "1/(y + flag - 1.5)",
        "1/0",
        "log(y)",
        "log(abs(x - 0.3))",
        "sqrt(x)",
        "sqrt(square(x - 0.3) - 1e-12)",
        "x^0.5",
        "x^y",
        "x^-2",
        "y^x",
        "exp(wide)",
        "1/(1 + exp(wide))",
        "wide^wide",
        "wide*1e305",
    ],
)
def test_a_pole_is_found(text):
    assert DOMAIN.has_pole(parse(text))


@pytest.mark.parametrize(
    "text",
    [
        "3",
        "sqrt(y) + sqrt(1 - y^3) + sqrt(log(k)) + sqrt(exp(y) - 1)",
        "x^2 + x^3 + x^0 + y^y + (x - 3)^-1",
        "x^k",
        "1/(flag - 0.5) + 1/(k - 4)",
        "1/(k*flag - 2*flag + y*0.1 + 0.2)",
        "1/(x*x + 1e-9)",
        "1/(x*x - x + 0.3)",
        "log(wide - 0.5*wide)",
        "log(1.1 - wide/(wide + 1))",
        "sqrt(x*x + y*y - x*y + 0.1)",
        "1/(x*x - x + 0.3) + 1/(y*y - y + 0.3) + log(wide - 0.5*wide)",
    ],
)
def test_a_safe_formula_passes(text):
    assert not DOMAIN.has_pole(parse(text))


def test_a_doubt_that_cannot_be_settled_counts_as_a_pole():
    assert DOMAIN.has_pole(parse("1/(x - x + 1e-9)"))


def bounds(expression):
    try:
        return enclose(expression.nodes, DOMAIN.ranges, LEVELS)
    except UNDEFINED:
        return -math.inf, math.inf


def test_bounds():
    assert bounds(parse("square(x) - 3*y")) == (0 - 3, 4 - 0)
    assert bounds(parse("1/x")) == (-math.inf, math.inf)


def random_nodes(rng, n_nodes):
    if n_nodes == 1:
        leaves = [*RANGES, float(rng.integers(-3, 4)), rng.normal(), rng.lognormal()]
        return [leaves[rng.integers(len(leaves))]]
    operators = [op for op in Operator if op.arity < n_nodes]
    op = operators[rng.integers(len(operators))]
    if op.arity == 1:
        return [*random_nodes(rng, n_nodes - 1), op]
    n_left = rng.integers(1, n_nodes - 1)
    return [*random_nodes(rng, n_left), *random_nodes(rng, n_nodes - 1 - n_left), op]


def dense_sample(rng, n_rows=2_000):
    """Random rows, and every combination of the ends, zero and the levels."""
    marks = {**RANGES, "x": (-1, 0, 1, 2), "wide": (1e-4, 1, 1e6), **LEVELS}
    corners = dict(zip(marks, np.array(list(itertools.product(*marks.values()))).T, strict=True))
    inside = {name: rng.uniform(*RANGES[name], n_rows) for name in ("x", "y")}
    inside["wide"] = 10 ** rng.uniform(-4, 6, n_rows)
    inside |= {name: rng.choice(values, n_rows) for name, values in LEVELS.items()}
    return {name: np.concatenate([corners[name], inside[name]]) for name in RANGES}


def test_random_formulas_that_pass_are_finite_and_within_bounds_on_a_dense_sample():
    rng = np.random.default_rng(0)
    table = dense_sample(rng)
    n_passed = 0
    for _ in range(1_500):
        expression = Expression(tuple(random_nodes(rng, rng.integers(2, 20))))
        if not DOMAIN.has_pole(expression):
            n_passed += 1
            values = expression.evaluate(table)
            low, high = bounds(expression)
            assert np.isfinite(values).all(), expression
            assert low <= values.min() and values.max() <= high, expression
    assert n_passed > 300


def test_a_pole_planted_between_the_rows_is_never_missed():
    rng = np.random.default_rng(1)
    table = dense_sample(rng)
    n_planted = 0
    for row in range(1, 400):
        inner = Expression(tuple(random_nodes(rng, rng.integers(1, 12))))
        value = inner.evaluate({name: column[[-row]] for name, column in table.items()})[0]
        if np.isfinite(value):
            n_planted += 1
            for outer in ("1/({})", "log(abs({}))", "square({})^-0.5"):
                expression = parse(outer.format(f"{inner} - {float(value)!r}"))
                assert DOMAIN.has_pole(expression), expression
    assert n_planted > 200


def test_a_formula_that_explodes_only_where_several_inputs_are_extreme_is_wild():
    rng = np.random.default_rng(0)
    columns = {"lr": 10 ** rng.uniform(-3, 0, 5000), "momentum": rng.random(5000)}
    columns["lr"][0], columns["momentum"][1] = 1e-5, 0.99999
    domain, target = Domain(columns), np.array([0.0, 1.0])
    assert domain.is_wild(parse("exp(0.4*(momentum - 0.9994)/lr)"), target)
    assert not domain.is_wild(parse("exp(0.4*(momentum - 1)/lr)"), target)
    assert not domain.is_wild(parse("exp(0.4*(momentum - 0.9999)/lr)"), target)  # 37, in a corner.
    assert not domain.is_wild(parse("0.5"), target)
