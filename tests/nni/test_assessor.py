import dataclasses
import json
import logging
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from nni.assessor import AssessResult
from optuna.distributions import FloatDistribution

from nas_surrogate.decisions.policy import PruningPolicy
from nas_surrogate.nni import SurrogateAssessor, explain, report
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.optuna import explain as explain_study
from tests import studies
from tests.nni_searches import Replaying, follow, in_trial, reported
from tests.studies import EPOCHS, rising

GOOD, BAD = AssessResult.Good, AssessResult.Bad
FIXTURE = Path(__file__).parents[1] / "fixtures" / "nni-trial-v1.json"


def seasoned(transform=lambda value: value, **options):
    """An assessor that has seen one good trial finish."""
    assessor = SurrogateAssessor(**{"max_steps": EPOCHS, **options})
    assert follow(assessor, "first", [transform(value) for value in rising(0.9)]) == EPOCHS
    return assessor


def curves(seed, count=40):
    draws = random.Random(seed)
    for _ in range(count):
        x = draws.random()
        yield x, [v + draws.gauss(0, 0.02) for v in rising(0.1 + 0.8 * x, pace=draws.uniform(1, 5))]


@pytest.mark.parametrize(
    ("mode", "knows_parameters", "options"),
    [
        ("maximize", True, {"max_steps": EPOCHS}),
        ("minimize", True, {"surrogate": "none", "n_warmup_steps": 4}),
        ("maximize", False, {"dry_run": True}),
        ("minimize", False, {"max_steps": EPOCHS, "mode": "fast"}),
    ],
)
@pytest.mark.usefixtures("still_clock")
def test_it_decides_as_the_optuna_pruner_does(mode, knows_parameters, options):
    sampler = Replaying([{"x": x} for x, _ in curves(seed=1)])
    study = optuna.create_study(direction=mode, sampler=sampler, pruner=SurrogatePruner(**options))
    space = {"x": {"_type": "uniform", "_value": [0, 1]}}
    assessor = SurrogateAssessor(mode, search_space=space, **options)
    for number, (x, values) in enumerate(curves(seed=1)):
        values = values if mode == "maximize" else [2 - value for value in values]

        def objective(trial, values=values):
            if knows_parameters:
                trial.suggest_float("x", 0, 1)
            return studies.follow(trial, values, range(1, EPOCHS + 1))

        study.optimize(objective, n_trials=1)
        follow(assessor, str(number), reported(values, {"x": x}) if knows_parameters else values)
    theirs = explain_study(study)
    assert 10 < theirs["decision"].str.endswith("stopped").sum() < 40
    pd.testing.assert_frame_equal(explain(assessor)[theirs.columns], theirs)


def test_a_dry_run_records_a_stop_and_lets_the_trial_finish():
    assessor = seasoned(dry_run=True)
    assert follow(assessor, "poor", rising(0.2)) == EPOCHS
    assert list(explain(assessor).loc[1, ["state", "decision"]]) == ["COMPLETE", "would be stopped"]


def test_no_trial_is_stopped_during_the_warm_up():
    assert 6 <= follow(seasoned(n_warmup_steps=6), "poor", rising(0.2)) < EPOCHS


@pytest.mark.parametrize(
    "form", [float, np.float32, torch.tensor, lambda v: {"default": v, "loss": 1 - v, "note": "a"}]
)
def test_a_metric_is_a_number_or_a_dicts_default(form):
    assessor = seasoned(form)
    assert follow(assessor, "poor", [form(value) for value in rising(0.2)]) < EPOCHS
    assert follow(assessor, "better", [form(value) for value in rising(0.95)]) == EPOCHS


@pytest.mark.parametrize("bad", [{"accuracy": 0.1}, "0.1", None, [0.1], {"default": "x"}, True])
def test_bad_data_is_logged_once_and_keeps_the_trial(bad, caplog):
    assessor = seasoned()
    with caplog.at_level(logging.WARNING):
        assert follow(assessor, "odd", [bad] * EPOCHS) == EPOCHS
        assert follow(assessor, "mixed", [bad, 0.01, 0.01]) == 3
    [record] = caplog.records
    assert repr(bad) in record.message and "'default'" in record.message
    assert follow(assessor, "poor", rising(0.2)) < EPOCHS


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_two_reports_that_are_not_finite_stop_a_trial_and_one_does_not(value, experiment):
    assessor = seasoned()
    assert follow(assessor, "diverged", [0.9] + [value] * (EPOCHS - 1)) == 3
    assert "not a finite number" in explain(experiment)["reason"][1]
    assert follow(assessor, "recovered", [0.9, value] + [0.95] * (EPOCHS - 2)) == EPOCHS


@pytest.mark.filterwarnings("error")
def test_it_never_raises(monkeypatch, caplog):
    assessor = seasoned()
    assert assessor.assess_trial("empty", []) is GOOD
    assessor.trial_end("unheard of", True)
    assert not caplog.records
    monkeypatch.setattr(PruningPolicy, "stop", lambda *_: 1 / 0)
    assert assessor.assess_trial("poor", [0.01, 0.01, 0.01]) is GOOD
    assert assessor.assess_trial("no list", None) is GOOD
    assert ["ZeroDivisionError" in record.message for record in caplog.records] == [True]


def test_a_folder_that_cannot_be_written_changes_no_decision(experiment, caplog):
    (experiment / "checkpoint" / "nas-surrogate").write_text("in the way")
    assert follow(seasoned(), "poor", rising(0.2)) < EPOCHS
    assert ["could not save" in record.message for record in caplog.records] == [True]


def test_trials_that_report_in_turn_are_kept_apart():
    assessor, good, poor = seasoned(), rising(0.95), rising(0.2)
    verdicts = [
        (assessor.assess_trial("good", good[:n]), assessor.assess_trial("poor", poor[:n]))
        for n in range(6, EPOCHS)
    ]
    assert set(verdicts) == {(GOOD, BAD)}
    assert list(explain(assessor)["trial_id"]) == ["first", "good", "poor"]
    assert explain(assessor)["reason"][2].startswith("at epoch 6 ")


def test_a_history_may_come_whole_and_come_again():
    assessor = SurrogateAssessor(max_steps=200)
    assert assessor.assess_trial("first", rising(0.9, 200)) is GOOD
    assessor.trial_end("first", True)
    assessor.trial_end("first", True)
    assert {assessor.assess_trial("poor", rising(0.2, 200)[:150]) for _ in range(3)} == {BAD}
    assert assessor.assess_trial("ended", rising(0.2, 200)) is GOOD
    assert list(explain(assessor)["steps"]) == [200, 150, 200]


def test_only_a_trial_that_succeeded_shows_the_length_of_a_full_one():
    assessor = SurrogateAssessor()
    assessor.assess_trial("crashed", rising(0.9))
    assessor.trial_end("crashed", False)
    assert follow(assessor, "poor", rising(0.2)) == EPOCHS
    assert list(explain(assessor)["state"]) == ["FAIL", "COMPLETE"]


def test_a_stopped_trial_counts_as_finished_only_if_it_reached_the_end():
    assessor, poor = seasoned(), rising(0.2)
    for job, n_reports in (("exits with 0", 7), ("outruns the signal", EPOCHS)):
        assert assessor.assess_trial(job, poor[:6]) is BAD
        assessor.assess_trial(job, poor[:n_reports])
        assessor.trial_end(job, True)
    assert list(explain(assessor)["state"]) == ["COMPLETE", "PRUNED", "COMPLETE"]


@pytest.mark.usefixtures("still_clock")
def test_one_of_five_trials_finishes_though_another_crashed_before_it_reported():
    assessor = SurrogateAssessor(max_steps=EPOCHS, mode="fast")
    for number in range(5):
        if number == 1:
            assessor.trial_end("1", False)
        else:
            follow(assessor, str(number), rising(0.9 - number / 50))
    states = list(explain(assessor)["state"])
    assert states[1] == "FAIL" and "COMPLETE" in states


def test_a_resumed_assessor_decides_as_an_unbroken_one(experiment, monkeypatch):
    trials = [reported(values, {"x": x}, studies.SMALL) for x, values in curves(seed=2)]
    for number, metrics in enumerate(trials):
        if number % 10 == 0:
            resumed = SurrogateAssessor()
        follow(resumed, str(number), metrics)
    monkeypatch.delenv("NNI_CHECKPOINT_DIRECTORY")
    unbroken = SurrogateAssessor()
    for number, metrics in enumerate(trials):
        follow(unbroken, str(number), metrics)
    pd.testing.assert_frame_equal(explain(experiment), explain(unbroken))


def test_a_damaged_or_newer_file_is_left_out_and_left_alone(experiment, caplog):
    store = experiment / "checkpoint" / "nas-surrogate"
    store.mkdir()
    shutil.copy(FIXTURE, store / "000007.json")
    (store / "000008.json").write_text(FIXTURE.read_text()[:100])
    (store / "000009.json").write_text(
        json.dumps({**json.loads(FIXTURE.read_text()), "version": 4})
    )
    SurrogateAssessor().assess_trial("new", [0.5])
    assert "not valid JSON" in caplog.text and "Upgrade nas-surrogate" in caplog.text
    with pytest.warns(UserWarning, match="left out"):
        table = explain(experiment)
    assert list(table["number"]) == [7, 10]
    assert list(table.loc[0, ["trial_id", "decision", "steps", "params"]]) == [
        "Vv8at",
        "stopped",
        2,
        5130,
    ]


def test_all_versions_of_a_file_give_one_trial_once_the_search_space_is_known(experiment):
    store = experiment / "checkpoint" / "nas-surrogate"
    store.mkdir()
    space = {
        "width": {"_type": "choice", "_value": [8, 16, 32]},
        "lr": {"_type": "loguniform", "_value": [0.001, 0.3]},
    }
    trials = []
    for version, options in ((1, {"search_space": space}), (2, {}), (3, {})):
        shutil.copy(FIXTURE.with_name(f"nni-trial-v{version}.json"), store / "000007.json")
        trials += [trial.as_logged() for trial in SurrogateAssessor(**options)._state.trials]
    assert (trials[2].started, trials[2].seconds) == (1_700_000_000.5, 12.25)
    trials[2] = dataclasses.replace(trials[2], started=None, seconds=None)
    assert len(set(map(repr, trials))) == 1  # The curve holds NaN.
    assert trials[1].distributions["lr"] == FloatDistribution(0.001, 0.3, log=True)


def test_outside_an_experiment_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(seasoned(), "poor", rising(0.2))
    assert [path.name for path in tmp_path.rglob("*")] == ["home"]
    with pytest.raises(ValueError, match="holds no decisions"):
        explain(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"optimize_mode": "max"}, {"max_steps": 0}, {"surrogate": "no-such-prior"}, {"mode": "quick"}],
)
def test_a_mistake_in_the_settings_raises_at_once(options):
    with pytest.raises((ValueError, OSError), match=repr(*options.values())):
        SurrogateAssessor(**options)


def test_report_carries_the_parameters_and_counts_the_model_once():
    model, calls = torch.nn.Linear(4, 2), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with in_trial({"lr": np.float32(0.5), "layer": {"_name": "wide", "size": 4}}) as sent:
        report(torch.tensor(0.25), model, (4,))
        n_calls = len(calls)
        report({"default": 0.5, "loss": 2.0}, model, (4,))
        report(0.5, model, (4,), final=True)
    assert len(calls) == n_calls
    assert [metric["default"] for metric in sent["PERIODICAL"] + sent["FINAL"]] == [0.25, 0.5, 0.5]
    assert sent["PERIODICAL"][1]["loss"] == 2.0
    assessor = SurrogateAssessor()
    assessor.assess_trial("job", sent["PERIODICAL"])
    row = explain(assessor).iloc[0]
    assert (row["params"], row["macs"]) == (4 * 2 + 2, 4 * 2)
    assert row["parameters"] == {"lr": 0.5, "layer": {"_name": "wide", "size": 4}}


def test_report_goes_on_without_a_model_that_it_cannot_count():
    model = torch.nn.Linear(4, 2)
    with in_trial({"lr": 0.1}) as sent, pytest.warns(UserWarning, match=r"\(5,\)|1, 5") as caught:
        report(0.25, model, (5,))
        report(0.5, model, (5,))
    assert len(caught) == 1
    assert [metric["default"] for metric in sent["PERIODICAL"]] == [0.25, 0.5]


def test_hyperparameter_search_imports_neither_torch_nor_nni_nas():
    program = (
        "import sys; from nas_surrogate.nni import report; report(1.0);"
        "assert 'optuna' not in sys.modules;"
        "from nas_surrogate.nni import GatedTuner, SurrogateAssessor, SurrogateTuner, explain;"
        "SurrogateAssessor(); GatedTuner('TPE', print, [4], {'max_params': 1});"
        "tuner = SurrogateTuner('maximize', print, [4], {'max_params': 1});"
        "tuner.update_search_space({'x': {'_type': 'uniform', '_value': [0, 1]}});"
        "print(sorted({'torch', 'nni.nas', 'pytorch_lightning'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1] == "[]"


def test_a_missing_extra_names_its_install_command(monkeypatch):
    import nas_surrogate.nni

    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[nni\]"):
        _ = nas_surrogate.nni.SurrogateGate
