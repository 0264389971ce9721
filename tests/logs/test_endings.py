import math
import sys

import numpy as np
import optuna
import pytest

from nas_surrogate.logs.endings import find_penalties, settled
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.refitting.gather import gather

LOSSES = np.random.default_rng(0).uniform(0.2, 2.5, 20).tolist()


@pytest.mark.parametrize(
    ("direction", "made_up"),
    [
        ("minimize", [1e6] * 25),
        ("minimize", [1e6]),
        ("minimize", [100, 100]),
        ("minimize", [999, 9999, 1e9, 1e9]),
        ("minimize", [1e6 + excess for excess in range(25)]),
        ("minimize", [sys.float_info.max, math.inf, sys.maxsize, 2**31 - 1]),
        ("maximize", [-1e6] * 25),
        ("maximize", [-1, -sys.float_info.max]),
        (None, [1e6] * 3),
        ("minimize", [10] * 25),
        ("minimize", [10, 10, 10, 1e6]),
        ("maximize", [-10] * 3),
    ],
)
def test_penalties_are_found(direction, made_up):
    found = find_penalties(np.array([*LOSSES, math.nan, *made_up]), direction)
    assert found == sorted(set(map(float, made_up)))


@pytest.mark.parametrize(
    ("direction", "results"),
    [
        ("maximize", [*LOSSES, *[500] * 5]),
        ("maximize", [*LOSSES, 0, 0, -1, -0.3]),
        ("minimize", [0.01, 0.02, 0.015, 0.9, 0.9]),
        ("minimize", [*LOSSES, 73_412.5]),
        ("minimize", np.geomspace(1, 1e4, 200).round()),
        ("minimize", [100, 200, 300, 1000, 2000, 2000, 5000]),
        ("minimize", [0, 2000, 4000]),
        ("minimize", [1e6] * 4),
        ("minimize", [2e19, 3.1e19, 4.7e20]),
    ],
    ids=["a cap", "below 0", "chance", "diverged", "a tail", "round", "0", "all alike", "FLOPs"],
)
def test_real_results_are_no_penalties(direction, results):
    assert find_penalties(np.array(results, float), direction) == []


SCORES = np.random.default_rng(0).uniform(0.2, 0.6, 20)


@pytest.mark.parametrize(
    ("direction", "results", "value", "is_penalty"),
    [
        ("maximize", SCORES, 0, True),
        ("maximize", 100 * SCORES, 0, True),
        ("minimize", -SCORES, 0, True),
        ("minimize", SCORES, 1, True),
        ("maximize", np.linspace(0.1, 0.95, 40), 0, True),
        ("maximize", [*SCORES, 0.01, 0.04], 0, False),
        ("maximize", [0.2, 0.4, 0.6, 0.8, 1], 0, False),
        ("maximize", 100 * SCORES, 10, False),
        ("minimize", 10 * SCORES, 90, False),
        ("minimize", SCORES, 0, False),
        ("maximize", SCORES, 1, False),
        ("minimize", range(1, 7), 10, False),
        (None, SCORES, 0, False),
    ],
)
def test_a_small_value_is_a_penalty_if_it_recurs_apart_from_the_results(
    direction, results, value, is_penalty
):
    assert find_penalties(np.r_[results, [value] * 8], direction) == [value] * is_penalty
    assert find_penalties(np.r_[results, [value] * 2], direction) == []


@pytest.mark.parametrize(
    ("reports", "n_failed"), [([], 8), ([0], 8), ([0.1, 0.2], 8), ([0, 0, 0], 0), ([0.1, 0, 0], 0)]
)
def test_an_accuracy_of_0_is_real_if_training_reported_it(reports, n_failed):
    study = optuna.create_study(direction="maximize")
    for value in [*SCORES, *[0] * 8]:
        trial = study.ask({"x": optuna.distributions.FloatDistribution(0, 1)})
        for step, report in enumerate([value / 3, value / 2, value] if value else reports):
            trial.report(report, step)
        study.tell(trial, value)
    log, rows = settled(read_study(study)), gather(study)
    assert sum(trial.state == "complete" for trial in log.trials) == 28 - n_failed
    assert (rows.is_final.sum(), rows.counts.get("failed trials", 0)) == (28 - n_failed, n_failed)


def test_a_studys_penalties_become_failures_once():
    study = optuna.create_study()
    for value in [*LOSSES, *[1e6] * 25]:
        trial = study.ask()
        trial.report(value, 1)
        study.tell(trial, value)
    log = settled(settled(read_study(study)))
    assert [trial.state for trial in log.trials] == ["complete"] * 20 + ["failed"] * 25
    assert not log.trials[-1].results and math.isnan(log.trials[-1].curve[1])
    assert len(log.notes) == 1 and "1e+06 in 25 of the trials" in log.notes[0]


LEVELS = [0.9, 0.5, 0.6, 0.92, 0.4, 0.7, 0.65, 0.88, 0.55, 0.45, 0.95, 0.75]
RUNGS = [10, 1, 2, 10, 1, 4, 2, 10, 1, 1, 10, 4]


def states(lengths, params=lambda i: {}, speed=0.3, direction="maximize"):
    sign = 1 if direction == "maximize" else -1
    curves = [
        {step: sign * level * (1 - math.exp(-speed * step)) for step in range(1, n + 1)}
        for level, n in zip(LEVELS, lengths, strict=True)
    ]
    trials = [
        LoggedTrial(
            name=str(i),
            state="complete",
            params={"lr": LEVELS[i] / 100, **params(i)},
            curve=curve,
            results={"value": curve[len(curve)]},
        )
        for i, curve in enumerate(curves)
    ]
    log = settled(TrialLog(name="", objectives={"value": direction}, trials=trials))
    assert all(bool(trial.results) == (trial.state == "complete") for trial in log.trials)
    return [trial.state for trial in log.trials]


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_runs_that_a_scheduler_ended_count_as_stopped(direction):
    expected = ["complete" if n == 10 else "pruned" for n in RUNGS]
    assert states(RUNGS, direction=direction) == expected
    assert states(RUNGS, lambda i: {"epochs": 10}, direction=direction) == expected


@pytest.mark.parametrize(
    ("seconds", "state"), [(10, "pruned"), (None, "complete"), (90, "complete"), (0.01, "complete")]
)
def test_a_run_that_ray_ended_at_its_first_report_has_only_its_result(seconds, state):
    def trial(level, n_steps):
        curve = {step: level * step / 10 for step in range(1, n_steps + 1)}
        own = {"results": {"value": curve.pop(n_steps)}, "seconds": 100 if curve else seconds}
        return LoggedTrial(name="", state="complete", params={"lr": level}, curve=curve, **own)

    trials = [trial(level, 10 if level > 0.8 else 1) for level in LEVELS]
    log = settled(TrialLog(name="", objectives={"value": "maximize"}, trials=trials))
    assert [t.state for t in log.trials] == ["complete" if x > 0.8 else state for x in LEVELS]
    assert log.trials[1].curve == ({1: 0.05} if state == "pruned" else {})


def test_only_runs_short_of_their_own_epochs_count_as_stopped():
    epochs = [10, 10, 10, 5, 10, 10, 10, 10, 10, 10, 10, 4]
    found = states(np.minimum(RUNGS, epochs), lambda i: {"num_epochs": epochs[i]})
    assert [i for i, state in enumerate(found) if state == "complete"] == [0, 3, 7, 10, 11]


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": RUNGS, "params": lambda i: {"epochs": RUNGS[i]}},
        {"lengths": RUNGS, "params": lambda i: {"batch": 640 // RUNGS[i]}},
        {"lengths": [round(20 * level) for level in LEVELS], "speed": 1},
        {"lengths": [10 if level == 0.95 else 3 for level in LEVELS]},
        {"lengths": [3, 9, 7, 2, 10, 5, 6, 4, 8, 10, 2, 5]},
    ],
    ids=["epochs", "steps per epoch", "a plateau", "the winner again", "a time limit"],
)
def test_runs_that_ended_by_themselves_are_complete(options):
    assert set(states(**options)) == {"complete"}
