"""What NNI's classes get from the core as Optuna's do: the clock, shapes and unchecked limits."""

import math
import time
from types import SimpleNamespace

import nni
import pytest
from torch import nn

import nas_surrogate as ns
from nas_surrogate.logs.nni_store import read_store
from nas_surrogate.nni import GatedTuner, SurrogateAssessor, SurrogateTuner, explain
from tests.nni_databases import Database
from tests.nni_searches import SPACE, Listed, follow, reported, run_trials, sized
from tests.studies import EPOCHS, messages, rising


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def test_the_time_budget_runs_from_the_first_proposal_and_times_are_stored(experiment, clock):
    tuner, assessor = SurrogateTuner(seed=0), SurrogateAssessor(time_budget=60)
    tuner.update_search_space(SPACE)
    clock[0] = 1010.0
    tuner.generate_parameters(0)
    tuner.update_search_space({"x": SPACE["x"]})
    clock[0] = 1040.0
    follow(assessor, "first", [0.5])
    tuner.generate_parameters(1)
    assert tuner._state.core.policy.model.deadline == 1070
    trials, _ = read_store(experiment / "checkpoint" / "nas-surrogate")
    assert [(one.started, one.seconds) for one in trials] == [(1010, 30), (1040, None)]
    clock[0] = 1070.0
    assert tuner.generate_multiple_parameters([2]) == []


def test_a_proposal_that_was_put_off_is_not_sent_after_the_budget(clock):
    inner, sent = Listed([{"width": 1}]), {}
    inner.generate_multiple_parameters = lambda ids, st_callback: (
        callbacks.append(st_callback) or []
    )
    tuner, callbacks = (
        GatedTuner(inner, sized, None, assessor=SurrogateAssessor(time_budget=60)),
        [],
    )
    assert tuner.generate_multiple_parameters([0, 1], st_callback=sent.__setitem__) == []
    for number, clock[0] in enumerate([1000.0, 1061.0]):
        callbacks[number](number, {"width": 1 + number})
    assert sent == {0: {"width": 1}}


def test_an_assessor_says_once_that_it_stops_all_that_another_tuner_still_sends(clock, caplog):
    assessor = SurrogateAssessor(max_steps=EPOCHS, time_budget=60)
    for name in "abcd":
        follow(ticking(assessor, clock, 40), name, rising(0.5))
    [message] = messages(caplog)
    assert "time_budget of 60 s is used up" in message


def ticking(assessor, clock, seconds):
    """The assessor, where so many seconds pass before each report."""

    def assess_trial(*arguments):
        clock[0] += seconds
        return assessor.assess_trial(*arguments)

    return SimpleNamespace(assess_trial=assess_trial, trial_end=assessor.trial_end)


@pytest.mark.parametrize(("budget", "n_reports"), [(170, 2), (210, EPOCHS)])
def test_a_run_that_leads_is_stopped_if_it_cannot_end_in_time(budget, n_reports, clock):
    assessor = SurrogateAssessor(max_steps=EPOCHS, time_budget=budget)
    assert follow(ticking(assessor, clock, 10), "first", rising(0.5)) == EPOCHS
    assert follow(ticking(assessor, clock, 10), "better", rising(0.9)) == n_reports
    reason = explain(assessor)["reason"][1]
    assert ("needs about 80 s more, and 50 s of the time budget" in reason) == (n_reports < EPOCHS)


@pytest.mark.parametrize("n_trials", [1, 2, 3, 4])
def test_a_short_fast_experiment_finishes_a_second_look_last(n_trials, experiment, clock):
    clock[0], database = 1.0, Database(experiment, maxTrialNumber=n_trials)  # Its trials' start.
    tuner, assessor = SurrogateTuner(seed=0), SurrogateAssessor(max_steps=EPOCHS, mode="fast")
    tuner.update_search_space(SPACE)
    for number in range(n_trials):
        parameters = tuner.generate_parameters(number)
        curve = rising(parameters["x"])
        database.trial(str(number), number, parameters, curve[:1], end=None)
        tuner.trial_end(number, follow(ticking(assessor, clock, 30), str(number), curve) == EPOCHS)
    table = explain(assessor)
    assert list(table["state"]) == ["PRUNED"] * (n_trials - 1) + ["COMPLETE"]
    *looks, last = table["parameters"]
    assert (last in looks) == (n_trials > 1)


def test_an_assessor_alone_counts_a_trial_from_when_a_place_was_free(clock):
    assessor = SurrogateAssessor()
    for clock[0] in (1005.0, 1025.0):
        follow(assessor, str(clock[0]), [0.5])
    assert [trial.as_logged().seconds for trial in assessor._state.trials] == [5, 20]


def test_options_that_share_a_name_are_all_proposed_and_told_apart():
    def conv(low, high, **constants):
        return {"_name": "conv", "k": {"_type": "randint", "_value": [low, high]}, **constants}

    tuner = SurrogateTuner(seed=0)
    options = [conv(1, 3), conv(5, 7), conv(1, 3, groups=2)]
    tuner.update_search_space({"layer": {"_type": "choice", "_value": options}})
    trials = run_trials(tuner, range(6), lambda parameters: parameters["layer"]["k"] / 10)
    assert len({str(trial) for trial in trials}) == 6
    assert {trial["layer"]["_name"] for trial in trials} == {"conv"}
    labels = [trial.params["layer"] for trial in tuner._state.core.trials.values()]
    assert sorted(labels) == sorted(["conv", "conv (2)", "conv (3)"] * 2)


@pytest.mark.parametrize("seed", range(4))
def test_the_first_proposal_fits_a_tight_limit_and_is_not_shrunk_by_a_loose_one(seed):
    def first_width(limits):
        tuner = SurrogateTuner("maximize", sized, None, limits, seed=seed)
        tuner.update_search_space(SPACE)
        return tuner.generate_parameters(0)["width"]

    assert first_width({"max_params": 100}) <= 10 < first_width(())
    assert first_width({"max_params": 1e6}) == first_width(())


def shape(parameters):
    return 1, parameters["width"], parameters["width"]


@pytest.mark.parametrize("input_shape", [shape, "tests.nni.test_shared_core:shape"])
def test_the_shape_may_be_searched(input_shape):
    tuner = SurrogateTuner("maximize", lambda _: nn.Conv2d(1, 1, 1), input_shape, {"max_macs": 900})
    tuner.update_search_space(SPACE)
    widths = [trial["width"] for trial in tuner.generate_multiple_parameters(range(3))]
    assert max(widths) <= 30
    assert list(explain(tuner).query("decision == 'passed'")["macs"]) == [w**2 for w in widths]


def test_a_trial_that_counts_another_model_than_the_tuner_is_pointed_out(caplog):
    assessor = SurrogateAssessor()
    tuner = GatedTuner(Listed([{"width": 1}]), sized, None, assessor=assessor)
    parameters = tuner.generate_parameters(0)
    follow(assessor, "a", reported(rising(0.5), parameters, ns.Features(params=10, macs=4000)))
    [message] = messages(caplog)
    assert "4,000 MACs, but the tuner held 1,000" in message


def linear(parameters):
    return nn.Linear(1, parameters["width"])


def test_a_limit_that_can_check_no_model_ends_the_search_at_its_first_proposal(caplog):
    limit = ns.CustomConstraint("energy", lambda model: math.nan, 1)
    tuner = SurrogateTuner("maximize", linear, (1,), limit, seed=0)
    tuner.update_search_space(SPACE)
    with pytest.raises(nni.NoMoreTrialError, match="No model of this search can be checked"):
        tuner.generate_parameters(0)
    assert len(explain(tuner)) == 1 and caplog.records[-1].levelname == "ERROR"


@pytest.mark.parametrize("fault", [lambda: math.nan, lambda: 1 / 0])
def test_a_model_that_cannot_be_checked_is_not_sent_out(fault):
    limit = ns.CustomConstraint("energy", lambda m: fault() if m.out_features < 15 else 1, 2)
    tuner = GatedTuner(Listed({"width": w} for w in range(1, 20)), linear, (1,), limit)
    assert tuner.generate_parameters(0) == {"width": 15}
