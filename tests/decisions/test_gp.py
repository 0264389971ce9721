import dataclasses

import numpy as np
import pytest
from scipy.stats import logistic

from nas_surrogate.decisions.gp import (
    GaussianProcess,
    Kernel,
    Observations,
    Points,
    expected_improvement,
)

AGES = np.array([2.0, 1.0, 0.0])
KERNEL = Kernel(
    scales=np.array([0.5, 0.5, 1.0]),
    is_category=np.array([False, False, True]),
    **{"shared_variance": 0.5, "own_variance": 0.2, "shared_memory": 3.0, "own_memory": 2.0},
    **{"linear_variance": 0.1, "offset_variance": 0.1, "noise_variance": 0.02},
    **{"smoothness": 1.5, "doubt": 0.9},
)


def points(n, seed=0):
    rng = np.random.default_rng(seed)
    inputs = np.column_stack([rng.random((n, 2)), rng.integers(3, size=n)])
    terms, zeros = 0.3 * rng.standard_normal((n, 2)), np.zeros((n, 2))
    return Points(inputs, terms, zeros, np.empty((n, 0)), zeros)


def fitted(given, scores, rungs=2, kernel=KERNEL):
    trials = np.arange(len(scores))
    seen = Observations(trials, np.broadcast_to(rungs, len(scores)), np.array(scores, float))
    return GaussianProcess(kernel, given, AGES, seen)


def test_it_is_the_textbook_conditional_of_its_covariance():
    given, scores, rungs = points(6), np.array([0.3, -1, 0.5, 2, 0.1]), np.array([0, 1, 2, 0, 2])
    ages = np.append(AGES[rungs], 0.0)
    shared, own, offset = KERNEL.over_age(np.abs(ages[:, None] - ages))
    joint = KERNEL.between(given, given) * shared + (own + 0.02) * np.eye(6) + offset
    weights = np.linalg.solve(joint[:5, :5], joint[5, :5])
    mean, deviation = fitted(given, scores, rungs).predict(given.take([5]))
    assert mean[0] == pytest.approx(weights @ scores)
    assert deviation[0] ** 2 == pytest.approx(joint[5, 5] - weights @ joint[5, :5])


def test_a_belief_given_a_score_is_the_process_that_has_seen_it():
    given, scores = points(4), [0.3, -1, 0.5]
    belief = fitted(given, scores).belief(given.take([3]), slice(None))
    found = belief.given(np.array([1]), np.array([2.0])).final
    whole = fitted(given, [*scores, 2.0], np.array([2, 2, 2, 1])).predict_own(np.array([3]))
    assert np.ravel(found) == pytest.approx(np.ravel(whole))


def test_without_evidence_it_gives_the_priors_final_mean():
    given = points(3)._replace(mean=np.array([[1.0, 9], [0, 9], [-2, 9]]))
    assert fitted(given, []).predict(given)[0].tolist() == [1, 0, -2]


def test_a_trials_own_curve_says_more_the_longer_it_is():
    row = np.array([0])
    deviations = [fitted(points(1), [1.0], rung).predict_own(row)[1][0] for rung in range(3)]
    afresh = fitted(points(1), [1.0]).predict(points(1))[1][0]
    assert deviations == sorted(deviations, reverse=True)
    assert deviations[-1] < afresh / 2


def test_a_score_that_the_prior_expected_of_a_slow_start_is_no_bad_news():
    slow = points(1)._replace(mean=np.array([[1.0, -2.0]]))
    as_expected = 1 - 3 * (1 - np.exp(-1))
    assert fitted(slow, [as_expected], 0).predict_own(np.array([0]))[0] == pytest.approx([1.0])


def test_believing_a_running_trial_keeps_the_mean_and_narrows_the_doubt():
    process, near = fitted(points(4), [0.0, 1.0, -1.0]), points(4).take([3])
    before, after = process.predict(near), process.believing(np.array([3])).predict(near)
    assert after[0] == pytest.approx(before[0]) and after[1] < 0.8 * before[1]


def test_the_weight_of_a_term_follows_the_evidence():
    given = points(40)
    errors = fitted(given, 2 * given.terms[:, 0]).term_errors()
    assert errors[0] > 1 > 4 * abs(errors[1])


def test_adapting_finds_the_input_that_matters_and_whether_early_scores_last():
    given = points(50)
    wave = np.sin(8 * given.inputs[:, 0])
    scales = fitted(given, wave).adapted_kernel().scales
    assert scales[0] < 0.5 < 2 * scales[0] < scales[1]

    def memory(early):
        trials, rungs = np.tile(np.arange(50), 2), np.repeat([0, 2], 50)
        seen = Observations(trials, rungs, np.append(early, wave))
        return GaussianProcess(KERNEL, given, AGES, seen).adapted_kernel().shared_memory

    assert memory(np.cos(5 * given.inputs[:, 1])) < KERNEL.shared_memory < memory(wave)


def test_a_kernel_without_doubt_does_not_move():
    sure = dataclasses.replace(KERNEL, doubt=0.0)
    assert fitted(points(9), np.arange(9), kernel=sure).adapted_kernel().scales == pytest.approx(
        KERNEL.scales
    )


def test_expected_improvement_is_the_mean_gain():
    draws = logistic.ppf((np.arange(100_000) + 0.5) / 100_000, 0.2, 0.7 / 2)
    found = expected_improvement(np.array([0.2]), np.array([0.7]), 1.0)
    assert found == pytest.approx([np.maximum(draws - 1, 0).mean()], rel=1e-3)


def test_one_related_source_is_found_among_ten():
    advice = np.repeat(np.random.default_rng(1).standard_normal((15, 10)), 2, axis=1)
    given = points(15)._replace(advice=advice)
    kernel = dataclasses.replace(KERNEL, shares=(0.09,) * 10)
    weights = fitted(given, advice[:, 6], kernel=kernel).source_weights
    assert weights[3] > 0.9 and np.abs(np.delete(weights, 3)).max() < 0.05
    assert fitted(given, [], kernel=kernel).source_weights == pytest.approx([0.09] * 10, 0.01)
