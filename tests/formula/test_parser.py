import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas_surrogate.formula.parser import MAX_CHARACTERS, MAX_NESTING, parse
from tests.stored_files import check_text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2*3", 7),
        ("(1 + 2)*3", 9),
        ("8 - 2 - 1", 5),
        ("8/2/2", 2),
        ("8/-2*2", -8),
        ("2^3^2", 512),
        ("2**3", 8),
        ("-2^2", -4),
        ("(-2)^2", 4),
        ("2^-1*4", 2),
        ("2^-1^2", 0.5),
        ("--2 - -3 + +1", 6),
        ("1.5E+1 + .5 + 2. + 1e-1", 17.6),
        ("sqrt(4)^3", 8),
        ("\tlog (exp(2))\r\n + abs(-3)\u00a0+ square(-4)", 21),
    ],
)
def test_follows_the_rules_of_arithmetic(text, value):
    assert parse(text).evaluate({}) == pytest.approx([value])


def test_any_column_name_can_be_written():
    text = "lambda + E + inf + `conv.k` + `batch size` + `log` + `a``b` + `2` + `größe`"
    names = ("lambda", "E", "inf", "conv.k", "batch size", "log", "a`b", "2", "größe")
    assert parse(text).inputs == names
    assert str(parse(text)) == text


@pytest.mark.parametrize(
    ("text", "cause", "position"),
    [
        ("", "found the end", 1),
        ("x +", "found the end", 4),
        ("(x + 1", "or ')'", 7),
        ("x + 1)", "found ')'", 6),
        ("2 x", "found 'x'", 3),
        ("batch size", "backticks", 7),
        ("1 + sin(x)", "Unknown function 'sin'", 5),
        ("print('hello')", "Unknown function 'print'", 1),
        ("`log`(x)", "found '('", 6),
        ("x.real", "no attributes", 2),
        ("x[0]", "found '['", 2),
        ("log(x, 2)", "one argument", 6),
        ("0,5*x", "with a point", 2),
        ("2*log", "has no argument", 3),
        ("x + `open", "closing backtick", 5),
        ("``", "at least one character", 1),
        ("x*1e999", "too large", 3),
    ],
)
def test_errors_give_cause_and_position(text, cause, position):
    with pytest.raises(ValueError, match=re.escape(cause)) as raised:
        parse(text)
    assert f"at character {position} " in str(raised.value)


@pytest.mark.parametrize(("before", "after"), [("(", ")"), ("abs(", ")"), ("-", ""), ("x^", "")])
def test_nesting_is_limited(before, after):
    assert parse(before * MAX_NESTING + "x" + after * MAX_NESTING).evaluate({"x": 1}) == [1]
    with pytest.raises(ValueError, match=f"limit of {MAX_NESTING} levels"):
        parse(before * 5000 + "x" + after * 5000)


def test_length_is_limited():
    with pytest.raises(ValueError, match="the limit is 100,000"):
        parse("x" * (MAX_CHARACTERS + 1))


def test_a_long_sum_is_not_nesting():
    text = " + ".join(["x"] * 3000)
    assert parse(text).evaluate({"x": 2}) == [6000]
    assert str(parse(text)) == text


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"x1e.+-*/^()` ,é", "log", "log("]), max_size=10).map("".join))
def test_any_text_round_trips_or_is_refused_with_a_position(text):
    check_text(text)
