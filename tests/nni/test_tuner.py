import logging
import random
import sys

import nni
import numpy as np
import optuna
import pandas as pd
import pytest
from nni.algorithms.hpo.pbt_tuner import PBTTuner
from nni.algorithms.hpo.tpe_tuner import TpeTuner
from torch import nn

from nas_surrogate import SizeConstraint
from nas_surrogate.nni import GatedTuner, SurrogateAssessor, explain
from nas_surrogate.optuna import SurrogatePruner, gate
from nas_surrogate.optuna import explain as explain_study
from tests import studies
from tests.nni_databases import Database
from tests.nni_searches import (
    SPACE,
    Listed,
    Replaying,
    follow,
    repickled,
    reported,
    run_trials,
    sized,
)
from tests.studies import EPOCHS, formula, rising

LIMIT = {"max_params": 300}


@pytest.fixture(autouse=True)
def _seeded_tuners(monkeypatch):
    """NNI's tuners seed themselves from the system, and most take no seed."""
    default_rng = np.random.default_rng

    class RandomState(np.random.RandomState):
        def __init__(self, seed=None):
            super().__init__(0 if seed is None else seed)

    monkeypatch.setattr(np.random, "default_rng", lambda seed=0: default_rng(seed))
    monkeypatch.setattr(np.random, "RandomState", RandomState)


def linear(parameters):
    return nn.Linear(4, parameters["width"])


def widths(*values):
    return [{"x": 0.5, "width": width} for width in values]


def gated(inner, constraints=LIMIT, space=SPACE, **options):
    tuner = GatedTuner(inner, sized, None, constraints, **options)
    tuner.update_search_space(space)
    return tuner


@pytest.mark.usefixtures("still_clock")
def test_with_the_assessor_it_decides_as_optunas_gate_and_pruner_do():
    draws = random.Random(0)
    proposals = [{"x": draws.random(), "width": draws.randint(1, 100)} for _ in range(120)]
    limit, prior = SizeConstraint(max_params=800), formula("x", x=(0, 1))

    def objective(trial):
        x, width = trial.suggest_float("x", 0, 1), trial.suggest_int("width", 1, 100)
        gate(trial, sized({"width": width}), constraints=limit)
        return studies.follow(trial, rising(x), range(1, EPOCHS + 1))

    assessor = SurrogateAssessor(surrogate=prior, max_steps=EPOCHS, mode="fast")
    tuner = gated(Listed(proposals), limit, assessor=assessor)
    run_trials(tuner, range(25), lambda parameters: parameters["x"], assessor)
    ours = explain(tuner)
    pruner = SurrogatePruner(prior, max_steps=EPOCHS, mode="fast")
    study = optuna.create_study(direction="maximize", sampler=Replaying(proposals), pruner=pruner)
    study.optimize(objective, n_trials=len(ours))
    theirs = explain_study(study)
    assert {"passed", "rejected", "infeasible", "stopped"} <= set(theirs["decision"])
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs)


@pytest.mark.parametrize("name", ["TPE", "Random", "Evolution", "GridSearch", "GP", "Metis"])
def test_nnis_tuners_send_out_only_what_meets_the_limit(name, caplog):
    space = SPACE | {"width": {"_type": "choice", "_value": list(range(10, 80, 10))}}
    tuner = gated(name, {"max_params": 600}, space, optimize_mode="maximize")
    count = 3 if name in ("GP", "Metis") else 25  # These two are slow once they fit a model.
    trials = run_trials(tuner, range(count), lambda p: p["x"], st_callback=pytest.fail)
    assert max(trial["width"] for trial in trials) <= 60
    assert (explain(tuner)["state"] == "COMPLETE").sum() == count
    assert not [record for record in caplog.records if record.name == "nas_surrogate"]


def test_alone_it_passes_every_feasible_point_of_a_grid():
    tuner = GatedTuner("GridSearch", linear, (4,), [SizeConstraint(max_params=25)])
    tuner.update_search_space({"width": {"_type": "choice", "_value": [9, 1, 5, 6, 2, 7]}})
    assert tuner.generate_multiple_parameters(range(6)) == [{"width": w} for w in (1, 5, 2)]


@pytest.mark.parametrize(("mode", "sign"), [("maximize", 1), ("minimize", -1)])
def test_each_miss_reaches_the_inner_tuner_as_worse_than_any_result(mode, sign):
    inner = Listed(widths(90, 10, 40, 80, 20), mode)
    run_trials(gated(inner), range(2), lambda parameters: 0.7)
    told = {inner.proposed[key]["width"]: value for key, value in inner.results.items()}
    assert inner.ends.keys() == inner.proposed.keys()
    assert told[10] == told[20] == pytest.approx(0.7)
    assert sign * told[80] < sign * told[40] < sign * 0.7
    # The first came before any result had shown the metric's scale.
    [late] = inner.imported
    assert late["parameter"]["width"] == 90 and sign * late["value"] < sign * told[80]
    assert inner.ends[0] is False


def test_tpe_learns_the_limit_and_is_not_driven_to_tiny_models():
    def late_trials(score):
        tuner = gated({"name": "TPE", "classArgs": {"optimize_mode": "maximize", "seed": 0}})
        run_trials(tuner, range(50), score)
        return explain(tuner)[-50:]

    at_random = 0.7
    assert (late_trials(lambda p: p["x"])["decision"] == "infeasible").mean() < at_random - 0.2
    assert late_trials(lambda p: p["width"] / 100)["value"].median() > 0.2


def test_a_stopped_trial_reaches_the_inner_tuner_with_its_last_report():
    inner, assessor = Listed(widths(20, 10)), SurrogateAssessor(max_steps=EPOCHS)
    run_trials(gated(inner, assessor=assessor), range(2), lambda p: p["width"] / 25, assessor)
    n_steps = explain(assessor)["steps"][1]
    assert n_steps < EPOCHS and inner.results[1] == rising(0.4)[n_steps - 1]


@pytest.mark.parametrize("is_finite", [True, False])
def test_it_gives_up_with_the_nearest_miss(is_finite, caplog):
    inner = Listed(widths(50, 33, 40) * (1 if is_finite else 20))
    tuner = gated(inner, max_infeasible=20)
    message = rf"{3 if is_finite else 20} proposals in a row.* by 10.0%.*'width': 33.*330 param"
    with pytest.raises(nni.NoMoreTrialError, match=message) as caught:
        tuner.generate_parameters(0)
    assert "nearest miss" in repr(caught.value)
    assert tuner.generate_multiple_parameters([1, 2, 3]) == []
    assert len(inner.proposed) == (3 if is_finite else 40)
    assert caplog.records[0].levelno == logging.ERROR and "nearest miss" in caplog.text


@pytest.mark.parametrize("name", ["GridSearch", "Batch"])
def test_a_tuner_that_goes_in_order_is_followed_past_a_long_run_of_misses(name):
    grid = {"width": {"_type": "choice", "_value": [90, 10]}, "x": SPACE["width"]}
    batch = {"all": {"_type": "choice", "_value": widths(*[90] * 100, 10)}}
    tuner = gated(name, space=batch if name == "Batch" else grid, max_infeasible=20)
    assert tuner.generate_parameters(0)["width"] == 10


def wider_is_worse(inner, **options):
    """Search the widths to 24 until the tuner has no more. Returns the decisions."""
    prior = formula("-width", width=(1, 24))
    assessor = SurrogateAssessor(surrogate=prior, **options)
    space = {"width": {"_type": "randint", "_value": [1, 25]}}
    tuner, number = gated(inner, (), space, assessor=assessor), 0
    while proposed := tuner.generate_multiple_parameters([number]):
        tuner.receive_trial_result(number, proposed[0], 1 / proposed[0]["width"])
        number += 1
    return explain(tuner)


@pytest.mark.parametrize("mode", ["safe", "fast"])
@pytest.mark.usefixtures("still_clock")
def test_an_unpromising_proposal_is_dropped_and_the_inner_tuner_gets_no_result(mode, caplog):
    inner = Listed({"width": width} for width in random.Random(0).sample(range(1, 25), 24))
    table = wider_is_worse(inner, mode=mode)
    rejected = list(table.query("decision == 'rejected'")["parameters"])
    assert rejected and {"width": 1} not in rejected and not inner.imported
    assert [p for key, p in inner.proposed.items() if key not in inner.results] == rejected
    assert list(inner.ends.values()) == [False] * len(rejected)
    assert f"{len(rejected)} feasible" in caplog.text and "max_reject_rate=0" in caplog.text


@pytest.mark.usefixtures("still_clock")
def test_a_dry_run_sends_out_what_it_would_reject():
    table = wider_is_worse(Listed({"width": w} for w in range(1, 25)), mode="fast", dry_run=True)
    assert set(table["state"]) == {"COMPLETE"} and "would be rejected" in set(table["decision"])


@pytest.mark.parametrize(("n_trials", "rejects"), [(24, False), (10, True)])
@pytest.mark.usefixtures("still_clock")
def test_a_grid_loses_points_only_if_there_are_too_few_trials_for_all(
    experiment, n_trials, rejects
):
    Database(experiment, maxTrialNumber=n_trials)
    assert ("rejected" in set(wider_is_worse("GridSearch", mode="fast")["decision"])) == rejects


def test_the_inner_tuner_gets_its_proposals_back_as_it_made_them(caplog):
    inner = TpeTuner("maximize", seed=0)
    space = SPACE | {"kernel": {"_type": "choice", "_value": [(1, 3), (3, 1)]}}
    tuner = gated(inner, {"max_params": 50}, space)
    run_trials(tuner, range(2), lambda parameters: 0.5)
    assert explain(tuner)["decision"][0] == "infeasible" and "could not" not in caplog.text
    assert len(inner._history["kernel",]) == len(explain(tuner))


def test_a_pickled_tuner_and_assessor_go_on_as_the_originals_do():
    assessor = SurrogateAssessor(max_steps=EPOCHS)
    inner = TpeTuner("maximize", seed=0)
    tuner = GatedTuner(inner, "tests.nni_searches:sized", None, LIMIT, assessor=assessor)
    tuner.update_search_space(SPACE)
    run_trials(tuner, range(5), lambda parameters: parameters["x"], assessor)
    copies, names = repickled((tuner, assessor))
    assert names == {"GatedTuner", "SurrogateAssessor", "SizeConstraint"}
    pairs = [copies, (tuner, assessor)]
    for one, other in pairs:
        run_trials(one, range(5, 12), lambda parameters: parameters["x"], other)
    pd.testing.assert_frame_equal(explain(pairs[0][1]), explain(assessor))


def test_a_pickle_keeps_the_trials_that_run_and_the_rejections_not_yet_passed_on():
    assessor = SurrogateAssessor(surrogate=formula("x", x=(0, 1)))
    tuner = gated(Listed(widths(90, 10, 20)), assessor=assessor)
    running = tuner.generate_parameters(0)
    (assessor, tuner), _ = repickled((assessor, tuner))
    follow(assessor, "a", rising(0.5))
    tuner.receive_trial_result(0, running, 0.75)
    tuner.generate_parameters(1)
    assert list(explain(assessor).loc[1, ["trial_id", "steps", "value"]]) == ["a", EPOCHS, 0.75]
    assert [record["parameter"]["width"] for record in tuner._inner.tuner.imported] == [90]


def test_a_model_that_cannot_be_built_is_skipped_and_a_wrong_shape_is_named(caplog):
    tuner = GatedTuner(Listed(widths(-1, -2, 3)), linear, (4,), LIMIT)
    assert tuner.generate_parameters(0)["width"] == 3
    assert list(explain(tuner)["decision"]) == ["broken", "broken", "passed"]
    assert len(caplog.records) == 1
    with pytest.raises(nni.NoMoreTrialError, match=r"in a row failed.*5"):
        GatedTuner(Listed(widths(3, 4)), linear, (5,), LIMIT).generate_parameters(0)


def test_a_result_that_arrives_after_the_trials_end_is_not_lost():
    inner = TpeTuner("maximize", seed=0)
    tuner = gated(inner, ())
    parameters = tuner.generate_parameters(0)
    tuner.trial_end(0, True)
    tuner.receive_trial_result(0, parameters, {"default": 0.75})
    assert [record.loss for record in inner._history["x",]] == [-0.75]
    assert list(explain(tuner)["value"]) == [0.75]


def test_proposals_that_the_inner_tuner_sends_later_are_checked_too(tmp_path):
    arguments = {"population_size": 8, "all_checkpoint_dir": str(tmp_path)}
    inner = PBTTuner(**arguments)
    tuner, sent = gated(inner, {"max_params": 500}), {}
    for member, width in zip(inner.population, [10, 90, 20, 80, 30, 70, 40, 60], strict=True):
        member.hyper_parameters["width"] = width
    first = tuner.generate_multiple_parameters(range(7), st_callback=sent.__setitem__)
    assert [parameters["width"] for parameters in first] == [10, 20, 30, 40] and not sent
    for number, parameters in enumerate(first):
        tuner.receive_trial_result(number, parameters, 0.5)
        tuner.trial_end(number, True)
    assert sent.keys() == {4, 5, 6}
    assert max(parameters["width"] for parameters in sent.values()) <= 50
    assert (explain(tuner)["decision"][8:] == "infeasible").any()


def test_in_an_experiment_it_meets_the_assessor_and_both_resume(experiment):
    def start(inner):
        tuner = gated(inner)
        return tuner, SurrogateAssessor(max_steps=EPOCHS, max_reject_rate=0)

    tuner, assessor = start(Listed(widths(25, 90, 10, 15)))
    run_trials(tuner, range(2), lambda parameters: parameters["width"] / 30, assessor)
    unfinished = tuner.generate_parameters(2)
    before = explain(experiment)
    assert list(before["decision"]) == ["passed", "infeasible", "stopped", "passed"]

    inner = Listed(widths(5))
    tuner, assessor = start(inner)
    results = [{"parameter": before["parameters"][0], "value": before["value"][0]}]
    tuner.import_data([*results, {"parameter": unfinished, "value": 0.5}])
    run_trials(tuner, [3], lambda parameters: 0.1, assessor)
    assert [record["parameter"]["width"] for record in inner.imported] == [25, 15, 90, 10]
    states = ["COMPLETE", "PRUNED", "PRUNED", "COMPLETE", "PRUNED"]
    assert list(explain(experiment)["state"]) == states


def test_trials_that_run_side_by_side_are_matched_by_what_they_report():
    assessor = SurrogateAssessor(max_steps=EPOCHS)
    tuner = gated(Listed(widths(10, 20)), assessor=assessor)
    first, second = tuner.generate_multiple_parameters([0, 1])
    follow(assessor, "b", reported(rising(0.9), second))
    follow(assessor, "a", reported(rising(0.8), first))
    assert list(explain(tuner)["trial_id"]) == ["a", "b"]


def test_directions_that_differ_are_pointed_out(caplog):
    gated("TPE", assessor=SurrogateAssessor("maximize"))
    assert "set to minimize, but the assessor to maximize" in caplog.text
    gated("Random", optimize_mode="maximize", assessor=SurrogateAssessor("minimize"))
    assert "set to maximize, but the assessor to minimize" in caplog.text
    with pytest.raises(ValueError, match="inner tuner's is 'maximize'"):
        gated(Listed(), optimize_mode="minimize")


@pytest.mark.parametrize("separator", [":", "."])
def test_every_argument_can_be_spelled_in_yaml(separator, tmp_path):
    latency = {"max_ms": 1000, "device": "sm-f926b-cpu", "measure": False}
    tuner = GatedTuner(
        {"className": f"{Listed.__module__}.Listed", "classArgs": {"proposals": widths(31, 30)}},
        f"tests.nni_searches{separator}sized",
        [4],
        [{"max_params": "3e2", **latency, "on_unknown": "keep"}],
    )
    assert tuner.generate_parameters(0)["width"] == 30
    assert not explain(tuner)["verified"][1]
    GatedTuner("tpe", sized, None)
    assert not list((tmp_path / "home").iterdir())


def n_outputs(model):
    return model.out_features


def ms_by_width(model, example_input):
    return 100.0 * model.out_features


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "limit",
    [
        {"max_file_bytes": "5e3", "precision": "int8"},
        {"max_ram_bytes": "1e2", "ram_factor": 2},
        {"name": "outputs", "measure": f"{__name__}:n_outputs", "max_value": "1e1"},
        {"max_ms": 1000, "device": "sm-f926b-cpu", "timer": f"{__name__}:ms_by_width"},
    ],
)
def test_memory_custom_and_timed_limits_can_be_spelled_in_yaml(limit):
    tuner, _ = repickled(GatedTuner(Listed(widths(2000, 2)), linear, [4], limit))
    assert tuner.generate_parameters(0)["width"] == 2
    assert list(explain(tuner)["decision"]) == ["infeasible", "passed"]


def test_an_inner_tuners_folder_is_relative_to_the_trials(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "tuners").mkdir()
    (tmp_path / "tuners" / "own_tuner.py").write_text("from tests.nni_searches import Listed")
    Database(experiment, trialCodeDirectory=str(tmp_path))
    inner = {"className": "own_tuner.Listed", "classArgs": {"proposals": widths(3)}}
    assert gated(inner | {"codeDirectory": "tuners"}).generate_parameters(0)["width"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tuner": "TEP"}, "no tuner named 'TEP'. Its own are .*TPE"),
        ({"tuner": "Hyperband"}, "Hyperband is an advisor"),
        ({"tuner": {"name": "TPE", "args": {}}}, "unknown field 'args'"),
        ({"tuner": {"name": "TPE", "classArgs": {"sed": 1}}}, "sed"),
        ({"tuner": 3}, "must be an NNI tuner"),
        ({"build_model": "no_such_module:build"}, "no_such_module"),
        ({"input_shape": "3x8x8"}, r"list such as \[3, 32, 32\]"),
        ({"constraints": {"max_param": 5}}, "unknown field 'max_param'"),
        ({"constraints": {"max_params": 5, "risk": 0.1}}, "unknown field 'risk'"),
        ({"constraints": {"on_unknown": "keep"}}, "limits nothing"),
        ({"constraints": {"max_ms": 5}}, "lacks the field 'device'"),
        ({"constraints": {"name": "mj", "max_value": 5}}, "lacks the field 'measure'"),
        ({"constraints": {"name": "mj", "measure": 1, "max_value": 5}}, "measure must be a func"),
        ({"constraints": [5]}, "but got 5"),
    ],
)
def test_a_mistake_in_the_settings_raises_at_once(arguments, message):
    usual = {"tuner": "Random", "build_model": sized, "input_shape": [4], "constraints": LIMIT}
    with pytest.raises((TypeError, ValueError), match=message):
        GatedTuner(**usual | arguments)
