import time
from datetime import datetime

import numpy as np
import optuna
import pytest
from optuna.pruners import NopPruner
from optuna.samplers import RandomSampler

from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.replay.arena import START, run_search
from nas_surrogate.replay.peers import FrontHalving, make_peer
from nas_surrogate.replay.summary import (
    SHARES,
    front_limits,
    outcome_of,
    resampled_speed_ups,
    speed_up,
)
from nas_surrogate.replay.task import Task
from tests.replay.pools import CURVES, POOL, pool_of

SECONDS = np.arange(1.0, 101)
SIZES = [{"nn_total_params": 10 * n, "true_macs": 10 * n} for n in range(1, 101)]
FRONT = pool_of(CURVES, results=[{"ms": (37 * n) % 100} for n in range(100)])


def search(pool, pruner, n_trials=12, budget=0, **options):
    directions = list(pool.objectives.values())
    study = optuna.create_study(directions=directions, sampler=RandomSampler(0), pruner=pruner)
    return study, run_search(Task(pool), study, 0, n_trials=n_trials, budget=budget, **options)


@pytest.mark.parametrize("n_workers", [1, 4])
def test_without_pruning_each_trial_costs_a_full_run(n_workers):
    study, attempts = search(POOL, NopPruner(), n_workers=n_workers)
    outcome = outcome_of(Task(POOL), attempts, 12.001)
    assert (outcome.cost, outcome.best) == (12, round(Task(POOL).score(study.best_value), 3))
    assert outcome.progress[0] == 0 and outcome.progress[-1] == outcome.best
    assert attempts[0].ended == pytest.approx(n_workers)


def test_a_search_goes_on_until_its_budget_is_spent_too():
    assert len(search(POOL, NopPruner(), n_trials=2, budget=4.5)[1]) == 5


def test_the_clock_moves_by_each_reports_recorded_seconds_and_is_put_back():
    class Watching(NopPruner):
        def prune(self, study, trial):
            seen.append((trial.last_step, time.time(), datetime.now().timestamp()))
            return trial.last_step == 2

    seen, before = [], time.time()
    study, [attempt] = search(pool_of(CURVES, seconds=SECONDS), Watching(), n_trials=1)
    step = 600 * SECONDS[attempt.answer.run] / SECONDS.mean() / 10
    expected = [(n, START + n * step, START + n * step) for n in (1, 2)]
    np.testing.assert_allclose(seen, expected, rtol=0, atol=1e-3)
    assert study.trials[0].duration.total_seconds() == pytest.approx(2 * step, abs=1e-3)
    assert before <= time.time() < before + 600


def test_halving_may_stop_a_trial_at_its_first_report():
    study, attempts = search(POOL, make_peer("halving", 10))
    assert [1] in [list(trial.intermediate_values) for trial in study.trials]
    assert min(one.cost for one in attempts) == pytest.approx(0.1)


@pytest.mark.parametrize("pruner", [NopPruner, SurrogatePruner])
def test_a_model_over_the_limit_is_free_and_never_counts(pruner):
    _, attempts = search(pool_of(CURVES, features=SIZES), pruner(), max_params=500)
    over = [one for one in attempts if one.answer.run >= 50]
    assert over and not any(one.cost or one.is_finished for one in over)
    assert any(one.is_finished for one in attempts)


def test_with_two_objectives_halving_by_dominance_saves_and_optuna_cannot():
    study, attempts = search(FRONT, make_peer("median", 10), n_trials=20)
    assert all(one.is_finished for one in attempts)
    assert [t.values[1] for t in study.trials] == [(37 * a.answer.run) % 100 for a in attempts]
    assert sum(one.cost for one in search(FRONT, FrontHalving(), n_trials=20)[1]) < 15


def test_halving_by_dominance_keeps_a_worse_trial_that_is_quicker():
    halving = FrontHalving()
    points = [(0.1, 9), (0.5, 1), (0.6, 9), (float("nan"), 9)]
    assert [halving.stops(1, loss, [ms]) for loss, ms in points] == [False, False, True, True]
    assert not halving.stops(2, 0.9, [9])


def test_a_front_scores_the_mean_of_its_best_within_each_limit():
    task, (_, attempts) = Task(FRONT), search(FRONT, NopPruner(), n_trials=1)
    attempts[0].prices, limits = [30], front_limits(FRONT.prices)
    score = task.score(attempts[0].answer.result)
    assert len(limits) == 4 and len(front_limits(np.ones((5, 2)))) == 16
    expected = (2 * -1.5 + 2 * score) / 4
    assert outcome_of(task, attempts, 1, limits=limits).best == pytest.approx(expected, abs=1e-3)


def test_reaching_each_score_at_half_the_cost_is_a_speed_up_of_two():
    peer = np.log(SHARES)
    assert speed_up(np.log(2 * SHARES), [peer, peer - 1]) == pytest.approx(2)
    assert speed_up(peer - 1, [peer]) < 0.5


def test_seeds_that_disagree_widen_the_interval():
    peer = np.log(SHARES)
    same = resampled_speed_ups([peer + 0.5] * 4, [[peer] * 4])
    mixed = resampled_speed_ups([peer, peer + 1] * 2, [[peer] * 4])
    assert np.ptp(same) == 0 and mixed.min() < same[0] < mixed.max()
