"""The mistakes that users make are named, and a search without them hears nothing."""

import math
import random

import optuna
import pytest
import torch
from torch import nn

from nas_surrogate.optuna import explain, gate
from tests.studies import add_curves, follow, messages, new_study, objective, rising, run_curve

pytestmark = pytest.mark.filterwarnings("ignore:.*'latency-cpu'")


def as_loss(trial):
    return objective(trial, lambda accuracy: 1 - accuracy)


@pytest.mark.parametrize(
    ("direction", "run", "words"),
    [
        ("minimize", objective, "minimises, but its trials' reports rise"),
        ("maximize", as_loss, "fall"),
    ],
)
def test_a_wrong_direction_is_named_once(caplog, direction, run, words):
    new_study(direction).optimize(run, n_trials=40)
    [message] = messages(caplog)
    assert words in message


@pytest.mark.parametrize(("direction", "run"), [("maximize", objective), ("minimize", as_loss)])
def test_the_right_direction_is_not_doubted(caplog, direction, run):
    new_study(direction).optimize(run, n_trials=40)
    assert messages(caplog) == []


def test_runs_that_drift_or_diverge_are_no_sign_of_a_wrong_direction(caplog):
    study, noise = new_study(), random.Random(0)
    add_curves(study, [[0.1, 0.1 - noise.random() / 100] for _ in range(9)])
    add_curves(study, [[0.1, math.nan]] * 9, state=optuna.trial.TrialState.PRUNED)
    add_curves(study, [rising(0.8)])
    run_curve(study, rising(0.9))
    assert messages(caplog) == []


@pytest.mark.parametrize(("direction", "run"), [("maximize", objective), ("minimize", as_loss)])
def test_a_latency_surrogate_is_sent_to_the_limit(caplog, direction, run):
    new_study(direction, surrogate="latency-cpu").optimize(run, n_trials=10)
    [message] = messages(caplog)
    assert "'latency-cpu' predicts latency" in message
    assert "LatencyConstraint" in message


def test_a_search_for_the_least_latency_may_use_one(caplog):
    def latency(trial):
        ms = trial.suggest_float("ms", 1, 2)
        gate(trial, None)
        return ms

    new_study("minimize", surrogate="latency-cpu").optimize(latency, n_trials=10)
    assert messages(caplog) == []


def test_a_misspelled_parameter_in_columns_is_named(caplog):
    study = new_study(columns={"lr": "ex", "dropout": "noise", "batch": 32})
    study.optimize(objective, n_trials=30)
    [message] = messages(caplog)
    assert "columns['lr'] is 'ex'" in message


def test_explain_says_how_to_load_a_study():
    with pytest.raises(TypeError, match=r"optuna\.load_study"):
        explain("sqlite:///study.db")


def test_gate_says_where_example_inputs_go():
    with pytest.raises(TypeError, match=r"extract_features\(model, args="):
        gate(new_study().ask(), nn.Linear(4, 2), torch.zeros(1, 4))


def test_the_objective_can_read_why_it_is_stopped(tmp_path):
    study = new_study(storage=f"sqlite:///{tmp_path}/study.db")
    add_curves(study, [rising(0.8), rising(0.9)])
    trial = study.ask()
    with pytest.raises(optuna.TrialPruned):
        follow(trial, rising(0.1))
    assert trial.user_attrs["ns_decision"].startswith("stopped: at epoch")
    assert "chance of ending above 0.9" in trial.user_attrs["ns_decision"]
