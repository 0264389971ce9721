"""Limits in a study. These also run on Optuna 4, whose samplers need ``constraints_func``."""

import logging
import pickle
from collections import Counter

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna import (
    MaxTrainedTrials,
    SurrogatePruner,
    _callbacks,
    _study,
    constraints_func,
    explain,
    gate,
)
from tests.studies import EPOCHS, add_curves, follow, formula, new_study, objective, rising

pytestmark = pytest.mark.filterwarnings("error", "ignore::optuna.exceptions.ExperimentalWarning")

IS_OPTUNA_4 = optuna.__version__.startswith("4")


def study_with(sampler=optuna.samplers.TPESampler, **options):
    extra = {"constraints_func": constraints_func} if IS_OPTUNA_4 else {}
    return optuna.create_study(
        direction="maximize",
        sampler=sampler(seed=0, **extra),
        pruner=SurrogatePruner(max_steps=EPOCHS, **options),
    )


def recorded(trial):
    """The violations as Optuna's samplers see them."""
    return list(trial.system_attrs["constraints"] if IS_OPTUNA_4 else trial.constraints.values())


def sized(limit, **options):
    def bigger_is_better(trial):
        params = trial.suggest_int("params", 100, 10_000)
        limits = [SizeConstraint(max_params=limit)]
        if not gate(trial, Features(params=params, macs=1), constraints=limits, **options).feasible:
            return 0.0
        return follow(trial, rising(params / 10_000))

    return bigger_is_better


def test_violations_are_shares_of_their_limits():
    study = study_with()
    limits = SizeConstraint(max_params=100, max_macs=1e6)
    for model in (Features(params=150, macs=500_000), Features(params=100, macs=250_000)):
        study.optimize(
            lambda t, m=model: gate(t, m, constraints=limits).features.params, n_trials=1
        )
    assert [recorded(trial) for trial in study.trials] == [[0.5, -0.5], [0.0, -0.75]]
    assert [trial.state for trial in study.trials] == [TrialState.PRUNED, TrialState.COMPLETE]
    assert explain(study)["reason"][0] == "150 parameters, over the limit of 100."


@pytest.mark.parametrize(("second", "violations"), [(100, [-0.5]), (25, [-0.5, 1.0])])
def test_gate_may_be_called_twice(second, violations):
    def twice(trial):
        for limit in (100, second):
            gate(trial, Features(params=50, macs=1), constraints=[SizeConstraint(max_params=limit)])
        return 1.0

    study = study_with()
    study.optimize(twice, n_trials=1)
    assert recorded(study.trials[0]) == violations
    assert (study.trials[0].state == TrialState.PRUNED) == (second < 50)


def test_tpe_closes_in_on_the_limit_from_below():
    study = study_with()
    study.optimize(sized(3000), n_trials=100)
    assert 2850 <= study.best_params["params"] <= 3000
    assert np.median([trial.params["params"] for trial in study.trials[50:]]) > 2000


def test_trains_the_number_asked_for_where_nine_tenths_break_the_limit():
    study = new_study()
    study.optimize(sized(1100), callbacks=[MaxTrainedTrials(8)])
    table = explain(study)
    assert (table["steps"] > 0).sum() == 8
    assert set(table["state"][table["params"] > 1100]) == {"PRUNED"}
    assert table["state"][table["steps"] > 0].iloc[0] == "COMPLETE"


def test_an_impossible_limit_ends_with_the_nearest_miss():
    study = new_study()
    with pytest.warns(UserWarning, match="200 trials in a row") as caught:
        study.optimize(sized(50), callbacks=[MaxTrainedTrials(8)])
    nearest = min(trial.params["params"] for trial in study.trials)
    assert f"{nearest} parameters, over the limit of 50" in str(caught[0].message)
    assert len(study.trials) == 200

    study.optimize(sized(1100), callbacks=[MaxTrainedTrials(8)])
    assert (explain(study)["steps"] > 0).sum() == 8


def test_a_study_of_failures_ends():
    study = new_study()
    with pytest.warns(UserWarning, match="20 trials in a row failed"):
        callbacks = [MaxTrainedTrials(8, max_infeasible=20)]
        study.optimize(lambda t: 1 / 0, n_trials=99, catch=ZeroDivisionError, callbacks=callbacks)
    assert len(study.trials) == 20


def test_a_second_call_does_not_hide_a_broken_limit():
    study, model = new_study(), Features(params=50, macs=50)
    trial = study.ask()
    for limit in (SizeConstraint(max_params=10), SizeConstraint(max_macs=100)):
        assert not gate(trial, model, constraints=limit, prune_infeasible=False).feasible
    assert trial.user_attrs["ns_decision"] == "infeasible: 50 parameters, over the limit of 10."


def test_a_limit_that_cannot_be_settled_shows_as_unverified():
    study, limit = new_study(), SizeConstraint(max_macs=100, on_unknown="keep")
    for uncounted in ((), ("fft",)):
        model = Features(params=1, macs=50, uncounted=uncounted)
        assert gate(study.ask(), model, constraints=limit).verified == (not uncounted)
    assert explain(study)["verified"].tolist() == [True, False]


@pytest.mark.usefixtures("still_clock")
def test_max_trained_trials_counts_earlier_runs_and_no_rejections():
    study = new_study(surrogate=formula("x"), max_reject_rate=0.95, mode="fast")
    add_curves(study, [rising(0.3)] * 2)
    study.optimize(objective, callbacks=[MaxTrainedTrials(12)])
    assert (explain(study)["steps"] > 0).sum() == 12 < len(study.trials) / 2


def test_max_trained_trials_reads_a_trial_when_it_ends_and_not_again(monkeypatch):
    n_reads, is_futile = Counter(), _callbacks.is_futile
    for module in (_callbacks, _study):
        monkeypatch.setattr(
            module, "is_futile", lambda t: n_reads.update([t.number]) or is_futile(t)
        )
    callback = pickle.loads(pickle.dumps(MaxTrainedTrials(30)))
    for study in (new_study(), new_study()):
        n_reads.clear()
        elsewhere = study.ask()
        study.optimize(lambda trial: 1.0, n_trials=10, callbacks=[callback])
        study.tell(elsewhere, 1.0)
        study.optimize(lambda trial: 1.0, n_trials=99, callbacks=[callback])
        assert len(study.trials) == 30
        assert max(n_reads.values()) <= 2


def test_max_trained_trials_goes_on_until_there_is_a_result():
    def late_result(trial):
        trial.report(0.5, 0)
        if trial.number < 11:
            raise optuna.TrialPruned
        return 0.5

    study = new_study()
    study.optimize(late_result, callbacks=[MaxTrainedTrials(3)])
    assert study.best_trial.number == len(study.trials) - 1 == 11


def test_says_once_that_nsga_ignores_rejections(caplog):
    with caplog.at_level(logging.WARNING, "nas_surrogate"):
        study_with(optuna.samplers.NSGAIISampler).optimize(sized(3000), n_trials=20)
        study_with().optimize(sized(3000), n_trials=20)
    [message] = [r.getMessage() for r in caplog.records if r.name == "nas_surrogate"]
    assert "NSGAIISampler ignores pruned trials" in message
    assert "prune_infeasible=False" in message


def test_an_infeasible_trial_can_be_finished_untrained():
    study = study_with(optuna.samplers.NSGAIISampler)
    study.optimize(sized(3000, prune_infeasible=False), n_trials=30)
    over = [trial for trial in study.trials if trial.params["params"] > 3000]
    assert {(t.state, len(t.intermediate_values)) for t in over} == {(TrialState.COMPLETE, 0)}
    assert all(recorded(trial)[0] > 0 for trial in over)
    assert study.best_params["params"] <= 3000


@pytest.mark.parametrize("violation", [0.0, 1e-9])
def test_the_users_own_constraint_is_read_as_optuna_reads_it(violation):
    def constrained(trial):
        if not IS_OPTUNA_4:
            trial.set_constraint("memory", violation)
        return 1.0

    extra = {"constraints_func": lambda trial: [-1, violation]} if IS_OPTUNA_4 else {}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, **extra))
    study.optimize(constrained, n_trials=1)
    assert read_study(study).trials[0].is_feasible == (violation <= 0)


def test_a_forced_trial_trains_but_its_violation_is_recorded():
    study = study_with()
    limit = SizeConstraint(max_params=10)
    study.optimize(
        lambda t: gate(t, Features(params=20, macs=1), constraints=limit, force=True).features.macs,
        n_trials=1,
    )
    assert (study.trials[0].state, recorded(study.trials[0])) == (TrialState.COMPLETE, [1.0])


def test_a_trial_enqueued_with_anothers_attributes_is_checked_afresh():
    study = study_with()
    study.enqueue_trial({"params": 5000})
    study.optimize(sized(1000), n_trials=1)
    study.enqueue_trial(study.trials[0].params, user_attrs=study.trials[0].user_attrs)
    study.optimize(sized(10_000), n_trials=1)
    assert [trial.state for trial in study.trials] == [TrialState.PRUNED, TrialState.COMPLETE]
    assert recorded(study.trials[1]) == [-0.5]


def test_a_retried_trial_keeps_one_constraint_and_still_counts_a_second_call():
    study, model = study_with(), Features(params=50, macs=300)
    failed = study.ask()
    gate(failed, model, constraints=SizeConstraint(max_params=100))
    queue_again = optuna.storages.RetryHeartbeatStaleTrialCallback()
    queue_again(study, study.tell(failed, state=TrialState.FAIL))
    retry = study.ask()
    gate(retry, model, constraints=SizeConstraint(max_params=100))
    gate(retry, model, constraints=SizeConstraint(max_macs=400))
    study.tell(retry, 1.0)
    assert recorded(study.trials[1]) == [-0.5, -0.25]
