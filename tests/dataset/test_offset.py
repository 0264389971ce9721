import numpy as np
import pytest
from scipy.special import expit

from nas_surrogate.dataset.offset import CurveTerm, LearningCurve

CURVE = LearningCurve([CurveTerm("log(rate)", -20, 20, -3, 2, learned=2.5)], [1, 30, 1.2])


def test_a_term_is_held_within_its_range():
    curve = LearningCurve([CurveTerm("x", 0, 4, 2, 1, ceiling=0.1)], [0, 0, 1])
    assert curve({"x": np.array([-9, 3, 1e300])}) == pytest.approx(np.array([0.8, 1.1, 1.2]) / 4)


@pytest.mark.parametrize("rate", [np.nan, 0.0, -1.0, np.inf])
def test_an_unknown_term_gives_the_average_over_its_values(rate):
    rates = np.exp(np.random.default_rng(0).normal(-3, 2, 100_000))
    average = CURVE({"rate": rates}).mean()
    assert CURVE({"rate": np.array([rate])}) == pytest.approx([average], abs=0.01)
    assert abs(1.2 * expit(1) - average) > 0.1  # What the term's mean would give.


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sd": 0}, "sd above 0"), ({"text": "3"}, "of columns"), ({"low": "a"}, "terms.low")],
)
def test_a_malformed_term_is_named(change, message):
    stored = CURVE.to_json()
    stored["terms"][0] |= change
    with pytest.raises(ValueError, match=message):
        LearningCurve.from_json(stored)
