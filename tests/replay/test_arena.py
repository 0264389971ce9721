import numpy as np
import optuna
import pytest

from nas_surrogate.replay.arena import SHARES, Task, run_search, speed_up
from tests.replay.test_search import POOL


def test_the_nearest_run_answers_and_is_then_used_up():
    task = Task(POOL)
    assert [task.train({"x": 0.502}).params["x"] for _ in range(3)] == [0.5, 0.51, 0.49]
    task.begin(1)
    assert task.train({"x": 0.502}).params["x"] == 0.5


@pytest.mark.parametrize("n_workers", [1, 4])
def test_without_pruning_each_trial_costs_a_full_run(n_workers):
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.NopPruner())
    outcome = run_search(Task(POOL), study, n_workers=n_workers, n_trials=12, budget=0)
    assert (outcome.cost, outcome.value) == (12, study.best_value)
    assert outcome.progress[0] == 0 and outcome.progress[-1] == outcome.best


def test_reaching_each_score_at_half_the_cost_is_a_speed_up_of_two():
    peer = np.log(SHARES)
    assert speed_up(np.log(2 * SHARES), [peer, peer - 1]) == pytest.approx(2)
    assert speed_up(peer - 1, [peer]) < 0.5
