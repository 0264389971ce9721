import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nas_surrogate.decisions.scores import standard_scores

NAN = np.nan
CURVES = np.array(
    [[0.1, NAN, NAN], [0.3, NAN, NAN], [0.5, 0.7, 0.8], [0.6, 0.65, NAN], [0.7, 0.9, 0.95]]
)


def test_the_metrics_scale_does_not_matter():
    assert standard_scores(100 * CURVES - 7).scores == pytest.approx(standard_scores(CURVES).scores)


def test_a_stopped_trial_keeps_its_place_among_those_that_went_on():
    scale = standard_scores(CURVES)
    values, scores = scale.values, scale.scores
    assert values[:2, 1] == pytest.approx([0.1, 0.3 + 0.15 / 2])
    assert list(np.argsort(scores[:5, -1])) == [0, 1, 3, 2, 4]
    assert scores[2, -1] > 0  # The worst of those that finished is still a good trial.


def test_a_run_that_reports_late_has_no_score_until_then():
    scores = standard_scores(np.vstack([CURVES, [NAN, 0.99, NAN]])).scores
    assert np.isnan(scores[5, 0]) and scores[:, 1].argmax() == 5


def test_one_leader_gives_a_scale_by_how_far_its_curve_still_climbs():
    scale = standard_scores(np.array([[0.2, 0.5, 0.7, 0.8, 0.85, 0.88, 0.89, 0.9]]))
    early, late = (scale.of(k, scale.values[0, k] - 0.1) - scale.scores[0, k] for k in (1, 6))
    assert late < 3 * early < 0


def test_stopped_trials_keep_their_order_where_curves_fall():
    scores = standard_scores(np.array([[0.1, NAN], [0.2, NAN], [0.3, NAN], [0.9, 0.05]])).scores
    assert list(np.argsort(scores[:4, -1])) == [0, 1, 2, 3]


def test_a_near_miss_scores_above_a_wide_one():
    near, wide = (standard_scores(np.array([[0.1], [0.2], [0.3], [x], [0.9]])) for x in (0.89, 0.4))
    assert near.scores[3, 0] > wide.scores[3, 0] + 0.2


def test_one_diverged_loss_does_not_squeeze_the_others():
    losses = np.linspace(-1, -0.1, 20)[:, None]
    spoiled = np.vstack([[[-1e18]], losses[1:]])
    assert standard_scores(spoiled).scores == pytest.approx(standard_scores(losses).scores)


@given(
    arrays(
        float, (6, 4), elements=st.sampled_from([0, 0.5, 0.51, -3, 1e18, -1e18, 1e-30, -np.inf])
    ),
    st.lists(st.integers(1, 4), min_size=6, max_size=6),
)
def test_any_curves_get_finite_scores_in_their_order(values, lengths):
    values = np.where(np.arange(4) < np.array(lengths)[:, None], values, NAN)
    scores = standard_scores(values).scores[:6]
    assert np.abs(scores).max() < 4
    assert not ((values[:, None] > values) & (scores[:, None] < scores - 1e-9)).any()
