import copy
import logging
import statistics

import nni
import pandas as pd
import pytest
from nni.algorithms.hpo.medianstop_assessor import MedianstopAssessor
from torch import nn

from nas_surrogate import Features
from nas_surrogate.decisions.proposer import Proposer
from nas_surrogate.nni import SurrogateAssessor, SurrogateTuner, explain
from tests.nni_databases import Database
from tests.nni_searches import SPACE, follow, repickled, reported, run_trials, sized
from tests.studies import EPOCHS, rising

LIMIT = {"max_params": 300}
NESTED = {
    "layer": {
        "_type": "choice",
        "_value": [
            {"_name": "conv", "size": {"_type": "choice", "_value": [3, 5]}, "bias": True},
            {"_name": "pool", "size": {"_type": "choice", "_value": ["half", [1, 2]]}},
            {"_name": "dense", "size": {"_type": "qloguniform", "_value": [10, 30, 10]}},
            {"_name": "none"},
        ],
    }
}


def tuned(*arguments, space=SPACE, seed=0, **options):
    tuner = SurrogateTuner(*arguments, seed=seed, **options)
    tuner.update_search_space(space)
    return tuner


def peak(parameters):
    return 1 - abs(parameters["x"] - 0.3)


@pytest.fixture(autouse=True)
def _no_faults(caplog, request):
    yield
    faults = [one.message for one in caplog.get_records("call") if "could not" in one.message]
    assert not faults or "fault" in request.node.name


@pytest.mark.parametrize(
    ("mode", "make_assessor"),
    [
        ("maximize", SurrogateAssessor),
        ("maximize", MedianstopAssessor),
        ("minimize", lambda: None),
    ],
)
def test_it_closes_in_on_the_best_with_any_assessor_or_none(experiment, mode, make_assessor):
    database, sign = Database(experiment), 1 if mode == "maximize" else -1
    tuner, assessor = tuned(mode), make_assessor()
    trials = run_trials(tuner, range(24), lambda one: sign * peak(one), assessor, database)
    assert len(explain(tuner)) == 24
    at_random = 0.25
    assert statistics.median(abs(trial["x"] - 0.3) for trial in trials[12:]) < at_random / 2


def test_even_the_first_proposals_meet_a_tight_limit():
    def linear(parameters):
        return nn.Linear(4, parameters.pop("width"))

    tuner = tuned("maximize", linear, [4], {"max_params": "2e1"})
    trials = run_trials(tuner, range(6), lambda parameters: parameters["width"] / 100)
    assert max(trial["width"] for trial in trials) <= 4
    assert list(explain(tuner)["decision"]) == ["passed"] * 6


@pytest.mark.parametrize("space", [SPACE, {"width": {"_type": "choice", "_value": [1, 2, 3]}}])
def test_it_gives_up_with_the_nearest_miss_if_nothing_fits(space, caplog):
    tuner = tuned("maximize", sized, None, {"max_params": 5}, space=space)
    with pytest.raises(nni.NoMoreTrialError, match=r"nearest miss.*'width': 1\b.*limit of 5"):
        tuner.generate_parameters(0)
    assert caplog.records[-1].levelno == logging.ERROR
    assert set(explain(tuner)["decision"]) == {"infeasible"}


def test_models_that_cannot_be_built_are_not_sent_out():
    def build(parameters):
        return Features(params=[1][parameters["width"] > 30], macs=1)

    assert max(t["width"] for t in run_trials(tuned("maximize", build), range(6), peak)) <= 30
    with pytest.raises(nni.NoMoreTrialError, match=r"in a row failed.*KeyError: 'depth'"):
        tuned("maximize", lambda parameters: parameters["depth"]).generate_parameters(0)


@pytest.mark.parametrize("at_once", [True, False])
def test_each_point_of_a_nested_space_is_tried_once_and_then_it_ends(at_once, caplog):
    tuner = tuned(space=NESTED)
    if at_once:
        trials = tuner.generate_multiple_parameters(range(9))
    else:
        trials = run_trials(tuner, range(8), lambda parameters: len(str(parameters)) / 100)
    points = [
        *({"_name": "conv", "size": size, "bias": True} for size in (3, 5)),
        *({"_name": "pool", "size": size} for size in ("half", [1, 2])),
        *({"_name": "dense", "size": size} for size in (10.0, 20.0, 30.0)),
        {"_name": "none"},
    ]
    assert sorted(repr(trial["layer"]) for trial in trials) == sorted(map(repr, points))
    assert tuner.generate_multiple_parameters([9]) == [] and "has tried all" in caplog.text


def test_it_shares_one_model_with_the_assessor_while_trials_run_side_by_side(experiment):
    tuner, assessor = tuned("maximize", sized, None, LIMIT), SurrogateAssessor(max_steps=EPOCHS)
    trials = tuner.generate_multiple_parameters(range(3))
    follow(assessor, "c", reported(rising(0.9), trials[2]))
    follow(assessor, "a", reported(rising(0.1), trials[0]))
    assessor.assess_trial("b", reported(rising(0.95)[:2], trials[1]))
    tuner.generate_parameters(3)
    table = explain(experiment)
    assert list(table["state"]) == ["PRUNED", "RUNNING", "COMPLETE", "RUNNING"]
    model = tuner._state.core.policy.model
    assert [trial.name for trial in model.ended] == ["a", "c"] and len(model.running[1].curve) == 2


def test_beside_another_assessor_it_reads_the_curves_from_nnis_database(experiment):
    database = Database(experiment)
    database.trial("before a resume", 3, {}, [0.5] * 4)
    tuner = tuned()
    trials = tuner.generate_multiple_parameters(range(4))
    database.trial("a", 0, trials[0], rising(0.9), final=0.9)
    tuner.receive_trial_result(0, trials[0], 0.9, trial_job_id="a")
    for number, end in ((1, "USER_CANCELED"), (2, "FAILED")):
        database.trial(end, number, trials[number], rising(0.2)[:number], end=end)
        tuner.trial_end(number, False)
    trials.append(tuner.generate_parameters(4))
    database.trial("b", 4, trials[4], rising(0.5)[:3], end=None)
    tuner.generate_parameters(5)
    assert explain(experiment)[["state", "steps"]][:5].values.tolist() == [
        *(["COMPLETE", EPOCHS], ["PRUNED", 1], ["FAIL", 2], ["RUNNING", 0], ["RUNNING", 3])
    ]


def test_imported_results_guide_it_unless_they_break_a_limit():
    assessor = SurrogateAssessor(max_steps=EPOCHS)
    tuner = tuned("maximize", sized, None, LIMIT, assessor=assessor)
    earlier = [{"x": x / 10, "width": 20} for x in range(11)]
    tuner.import_data([{"parameter": one, "value": {"default": peak(one)}} for one in earlier])
    tuner.import_data([{"parameter": {"x": 0.9, "width": 90}, "value": 5.0}])
    assert abs(tuner.generate_parameters(0)["x"] - 0.3) < 0.2
    assert tuner._state.core.policy.model.best.params == earlier[3]


@pytest.mark.parametrize("given_to", ["tuner", "assessor"])
def test_an_earlier_experiment_guides_the_first_proposals(experiment, monkeypatch, given_to):
    run_trials(tuned(), range(16), peak)
    later = experiment.with_name("later")
    (later / "checkpoint").mkdir(parents=True)
    Database(later, trialCodeDirectory=str(experiment.parent))
    monkeypatch.setenv("NNI_CHECKPOINT_DIRECTORY", str(later / "checkpoint"))
    history = {given_to: [experiment.name]}
    tuner = tuned(seed=1, history=history.get("tuner"))
    SurrogateAssessor(history=history.get("assessor"))
    twin, names = repickled(tuner)
    first = tuner.generate_parameters(0)
    assert abs(first["x"] - 0.3) < 0.2 and len(tuner._state.core.policy.model.sources) == 1
    assert twin.generate_parameters(0) == first and "TrialLog" not in names


def test_a_resumed_tuner_goes_on_without_repeating_itself(experiment):
    before = run_trials(tuned(), range(4), peak)
    tuner = tuned()
    tuner.import_data([{"parameter": one, "value": rising(peak(one))[-1]} for one in before])
    after = run_trials(tuner, range(4, 8), peak)
    assert list(explain(experiment)["parameters"]) == before + after
    assert not [one for one in after if one in before]


def test_a_seed_repeats_a_search_and_a_pickle_goes_on_with_it():
    tuner, other = tuned(), tuned()
    assert run_trials(tuner, range(4), peak) == run_trials(other, range(4), peak)
    assert tuned(seed=1).generate_parameters(0) != explain(tuner)["parameters"][0]
    twin, names = repickled(tuner)
    for one in (twin, tuner):
        run_trials(one, range(4, 7), peak)
    assert names == {"SurrogateTuner"}
    pd.testing.assert_frame_equal(explain(twin), explain(tuner))


def test_a_tuner_that_was_copied_can_still_be_pickled():
    copy.copy(tuner := tuned())
    assert repickled(tuner)[0].generate_parameters(0) == tuner.generate_parameters(0)


def test_it_follows_a_changed_search_space():
    tuner = tuned(space=SPACE | {"width": {"_type": "choice", "_value": [1, 2]}})
    run_trials(tuner, range(4), peak)
    tuner.update_search_space({"x": SPACE["x"], "width": {"_type": "choice", "_value": [7, "all"]}})
    assert {trial["width"] for trial in run_trials(tuner, range(4, 8), peak)} <= {7, "all"}


def test_after_a_fault_of_ours_it_draws_at_random_within_the_limits(monkeypatch, caplog):
    monkeypatch.setattr(Proposer, "propose", lambda *_: 1 / 0)
    trials = run_trials(tuned("maximize", sized, None, {"max_params": 700}), range(5), peak)
    assert max(trial["width"] for trial in trials) <= 70
    assert ["ZeroDivisionError" in record.message for record in caplog.records] == [True]


def test_directions_that_differ_raise_whichever_is_made_first(experiment):
    tuner = SurrogateTuner("minimize")
    with pytest.raises(ValueError, match="same optimize_mode"):
        SurrogateAssessor("maximize")
    del tuner
    with pytest.raises(ValueError, match="same optimize_mode"):
        SurrogateTuner("minimize", assessor=SurrogateAssessor("maximize"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimize_mode": "max"}, "'max'"),
        ({"seed": "one"}, "seed must be a whole number"),
        ({"constraints": LIMIT}, "constraints need build_model"),
        ({"build_model": "no_such_module:build"}, "no_such_module"),
        ({"space": {}}, "search space is empty"),
        ({"space": {"x": {"_type": "uniform", "_value": [1]}}}, r"'x'.*\[low, high\]"),
        ({"space": {"x": {"_type": "mutable_layer", "_value": [1]}}}, "_type among choice"),
    ],
)
def test_a_mistake_in_the_settings_raises_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuned(**arguments)
