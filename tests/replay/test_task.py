import math

import pytest

from nas_surrogate.replay.task import Task, task_of
from tests.replay.pools import CURVES, POOL, pool_of
from tests.studies import rising


def train(task, params, *, is_stopped=False):
    task.start(params, answer := task.answer(params))
    if is_stopped:
        task.stop(params, answer)
    return answer.run


def test_the_nearest_run_answers_and_is_then_used_up():
    task = Task(POOL)
    assert [train(task, {"x": 0.502}) for _ in range(3)] == [50, 51, 49]
    task.begin(1)
    assert train(task, {"x": 0.502}) == 50


def test_a_stopped_trial_gets_its_own_run_again_until_it_has_finished():
    task = Task(POOL)
    assert train(task, {"x": 0.502}, is_stopped=True) == 50
    assert [train(task, {"x": x}) for x in (0.501, 0.502, 0.502)] == [51, 50, 49]


def test_runs_without_parameters_are_drawn_at_random_even_after_a_stop():
    task = Task(pool_of(CURVES, params=[{}] * 100))
    drawn = [train(task, {}, is_stopped=True) for _ in range(10)]
    assert len(set(drawn)) == 10 and drawn != sorted(drawn)


def test_a_score_is_a_normal_quantile_whichever_way_is_better():
    losses = pool_of([[-value for value in curve] for curve in CURVES], "minimize")
    assert Task(POOL).score(0.955) == pytest.approx(1.645, abs=0.01)
    assert Task(losses).score(-0.955) == Task(POOL).score(0.955)
    assert Task(POOL).score(1.1) > Task(POOL).score(1.0)


def test_a_diverged_run_returns_the_worst_result():
    task = Task(pool_of([[math.nan] * 10, *CURVES], "minimize"))
    assert task.answer({"x": 0}).result == pytest.approx(1)


def test_where_epochs_are_searched_a_run_is_stretched_to_the_trials():
    lengths = [4, 8, 16] * 10
    params = [{"x": index / 30, "epochs": length} for index, length in enumerate(lengths)]
    pool = pool_of([rising(p["x"], p["epochs"]) for p in params], params=params)
    task = task_of(pool)
    answer = task.answer({"x": 0.5, "epochs": 6})
    assert (len(answer.values), answer.values[-1]) == (6, pool.results[answer.run])
    assert answer.cost == pytest.approx(6 / (28 / 3))
