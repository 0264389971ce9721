import math
import pickle

import optuna
import pytest
from optuna.trial import TrialState

from nas_surrogate.decisions.policy import PruningPolicy
from nas_surrogate.optuna import SurrogatePruner, explain, gate
from tests.studies import (
    EPOCHS,
    add_curves,
    follow,
    formula,
    new_study,
    objective,
    outcomes,
    rising,
    run_curve,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::optuna.exceptions.ExperimentalWarning")

FINALS = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8]


def seasoned(direction="maximize", steps=None, n_steps=EPOCHS, **options):
    sign = 1 if direction == "maximize" else -1
    study = new_study(direction, **{"max_steps": n_steps, **options})
    add_curves(study, [rising(sign * final, n_steps) for final in FINALS], steps)
    return study


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_stops_a_poor_trial_and_finishes_a_leading_one(direction, sign):
    study = seasoned(direction)
    poor = run_curve(study, rising(sign * 0.2))
    assert (poor.state, len(poor.intermediate_values)) == (TrialState.PRUNED, 1)
    assert f"where the best trial had {sign * 0.3169}" in poor.user_attrs["ns_decision"]
    assert run_curve(study, rising(sign * 0.9)).state == TrialState.COMPLETE


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("still_clock")
def test_a_study_of_five_trials_finishes_one(seed):
    study = new_study(seed=seed, surrogate=formula("x" if seed % 2 else "-x"), mode="fast")
    study.optimize(objective, n_trials=5)
    assert study.best_trial.state == TrialState.COMPLETE


@pytest.mark.usefixtures("still_clock")
def test_of_five_ever_worse_trials_the_best_finishes():
    study = new_study(mode="fast")
    for final in (0.9, 0.7, 0.5, 0.3, 0.1):
        run_curve(study, rising(final))
    assert [trial.number for trial in study.get_trials(states=[TrialState.COMPLETE])] == [0]


def test_no_trial_is_stopped_below_n_warmup_steps():
    assert len(run_curve(seasoned(n_warmup_steps=4), rising(0.1)).intermediate_values) == 5


def test_a_dry_run_records_its_decisions_and_stops_nothing():
    study = new_study(surrogate=formula("x"), dry_run=True)
    study.optimize(objective, n_trials=40)
    assert set(outcomes(study)) == {("COMPLETE", EPOCHS)}
    table = explain(study)
    assert set(table["decision"]) == {"passed", "would be rejected", "would be stopped"}
    assert table["decision"][study.best_trial.number] == "passed"


def test_without_a_prior_the_reasons_name_none():
    study = new_study(surrogate="none")
    study.optimize(objective, n_trials=30)
    assert explain(study)["reason"].str.contains(r"judging by \d+ trained").any()
    assert not explain(study)["reason"].str.contains("weight").any()


def test_a_forced_trial_is_never_stopped():
    def baseline(trial):
        gate(trial, None, force=True)
        return follow(trial, rising(0.01))

    for study in (new_study(), seasoned()):
        study.optimize(baseline, n_trials=1)
        assert study.trials[-1].state == TrialState.COMPLETE


def test_max_steps_given_in_optimiser_steps_is_noticed(caplog):
    study = seasoned(max_steps=5000)
    assert [run_curve(study, rising(0.1)).state for _ in range(2)] == [TrialState.PRUNED] * 2
    assert caplog.text.count("max_steps is 5000, but counts reports") == 1


def test_never_prunes_at_the_last_step():
    study = seasoned()
    trial = study.ask()
    for step in range(EPOCHS - 1):
        trial.report(0.01, step)
    assert trial.should_prune()
    trial.report(0.01, EPOCHS - 1)
    assert not trial.should_prune()


def test_learns_the_length_from_completed_trials():
    study = new_study(max_steps=None)
    assert run_curve(study, rising(0.8)).state == TrialState.COMPLETE
    assert run_curve(study, rising(0.2)).state == TrialState.PRUNED


def test_a_trial_that_already_beats_the_best_result_is_never_stopped():
    study = new_study()
    add_curves(study, [rising(0.3)])
    add_curves(study, [[0.9]] * 20, state=TrialState.PRUNED)
    assert run_curve(study, [0.31] * EPOCHS).state == TrialState.COMPLETE


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("n_good", [0, 1])
def test_two_reports_that_are_not_finite_stop_the_trial(direction, bad, n_good):
    leading = 0.9 if direction == "maximize" else -0.9
    trial = run_curve(seasoned(direction), [leading] * n_good + [bad] * (EPOCHS - n_good))
    assert (trial.state, len(trial.intermediate_values)) == (TrialState.PRUNED, n_good + 2)
    assert "not a finite number" in trial.user_attrs["ns_decision"]


def test_nan_is_no_cause_where_the_best_trial_began_with_it():
    study = new_study()
    add_curves(study, [[math.nan, *rising(final)[1:]] for final in FINALS])
    assert run_curve(study, [math.nan, *rising(0.9)[1:]]).state == TrialState.COMPLETE
    assert len(run_curve(study, [math.nan, *rising(0.1)[1:]]).intermediate_values) == 2


def test_past_trials_that_diverged_count_as_the_worst():
    study = seasoned()
    add_curves(study, [[math.nan], [math.inf], [0.1, math.nan]], state=TrialState.PRUNED)
    add_curves(study, [[*rising(0.4)[:-1], math.inf]])
    assert run_curve(study, rising(0.9)).state == TrialState.COMPLETE
    assert run_curve(study, rising(0.2)).state == TrialState.PRUNED


def test_trials_are_compared_by_step_value():
    study = seasoned(steps=range(10, 101, 10))
    trial = study.ask()
    trial.report(0.01, 2)
    trial.report(0.01, 5)
    assert not trial.should_prune()  # Nobody else had reported by step 5.
    trial.report(rising(0.9)[0], 10)
    assert not trial.should_prune()  # Its third report would trail the others' third.
    late = study.ask()
    late.report(rising(0.9)[1], 40)
    late.report(rising(0.9)[1], 50)
    assert late.should_prune()  # Its second report would lead the others' second.


def test_steps_from_zero_and_from_one_decide_alike():
    def run(start):
        study = new_study()
        steps = range(start, start + EPOCHS)
        study.optimize(lambda t: follow(t, rising(t.suggest_float("x", 0, 1)), steps), n_trials=40)
        return outcomes(study)

    assert run(0) == run(1)


def test_a_long_run_is_not_judged_on_its_first_reports():
    study = seasoned(n_steps=500)
    assert len(run_curve(study, [0.01] * 500).intermediate_values) == 500 // 50


@pytest.mark.parametrize(
    ("direction", "transform"), [("maximize", lambda v: 100 * v), ("minimize", lambda v: 1 - v)]
)
def test_percentages_and_errors_get_the_same_decisions_as_shares(direction, transform):
    shares, other = new_study(), new_study(direction)
    shares.optimize(objective, n_trials=80)
    other.optimize(lambda trial: objective(trial, transform), n_trials=80)
    assert outcomes(other) == outcomes(shares)
    assert len(set(outcomes(shares))) >= 3


def test_a_log_loss_finds_as_good_a_trial():
    study = new_study("minimize")
    study.optimize(lambda trial: objective(trial, lambda v: -math.log(v)), n_trials=80)
    assert study.best_params["x"] == max(trial.params["x"] for trial in study.trials)


def test_slow_starters_are_kept_once_one_has_ended_best():
    study = seasoned()
    dormant = [0.1] * 5 + rising(0.9, 5)
    assert run_curve(study, dormant).state == TrialState.PRUNED
    add_curves(study, [dormant])
    assert run_curve(study, dormant).state == TrialState.COMPLETE


def test_infeasible_results_set_no_standard():
    study = new_study()
    for _ in range(6):
        trial = study.ask()
        trial.set_user_attr("ns_record", '{"gate": "forced", "violation_params": 1, "version": 1}')
        for step, value in enumerate(rising(0.99)):
            trial.report(value, step)
        study.tell(trial, 0.99)
    assert run_curve(study, rising(0.4)).state == TrialState.COMPLETE


def test_one_pruner_keeps_two_studies_apart():
    pruner = SurrogatePruner(max_steps=EPOCHS)
    high, low = new_study(pruner=pruner), new_study(pruner=pruner)
    add_curves(high, [rising(final) for final in FINALS])
    add_curves(low, [rising(final / 10) for final in FINALS])
    assert run_curve(high, rising(0.2)).state == TrialState.PRUNED
    assert run_curve(low, rising(0.2)).state == TrialState.COMPLETE


def test_a_pickled_study_goes_on_as_the_original():
    study = new_study()
    study.optimize(objective, n_trials=20)
    copy = pickle.loads(pickle.dumps(study))
    for each in (study, copy):
        each.optimize(objective, n_trials=20)
    assert explain(copy)["reason"].tolist() == explain(study)["reason"].tolist()


def test_a_fault_of_ours_warns_once_and_keeps_the_trials(monkeypatch):
    study = seasoned()
    monkeypatch.setattr(PruningPolicy, "stop", lambda *_: 1 / 0)
    monkeypatch.setattr(PruningPolicy, "gate", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        study.optimize(objective, n_trials=3)
    assert len(caught) == 1
    assert outcomes(study)[-3:] == [("COMPLETE", EPOCHS)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 0}, "max_steps .* got 0"),
        ({"max_steps": 2.5}, "got 2.5"),
        ({"max_reject_rate": 1}, "below 1, but got 1"),
        ({"max_reject_rate": math.nan}, "got nan"),
        ({"time_budget": 0}, "time_budget .* got 0"),
        ({"time_budget": "8h"}, "seconds.* got '8h'"),
        ({"columns": {"nn_total_layers": 9}}, "which the surrogate does not read"),
        ({"surrogate": "nope"}, "'nope' is neither a file nor a built-in"),
        ({"surrogate": 3}, "got 3"),
        ({"columns": {"eta": "lr"}}, "'eta', which the surrogate does not read"),
        ({"columns": {"lr": None}}, "got None"),
    ],
)
def test_a_mistaken_setting_raises_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SurrogatePruner(**options)


def test_works_inside_a_patient_pruner():
    study = new_study(pruner=optuna.pruners.PatientPruner(SurrogatePruner(max_steps=EPOCHS), 1))
    add_curves(study, [rising(final) for final in FINALS])
    trial = run_curve(study, [0.1 - step / 100 for step in range(EPOCHS)])
    assert (trial.state, len(trial.intermediate_values)) == (TrialState.PRUNED, 3)
