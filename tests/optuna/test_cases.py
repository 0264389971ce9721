"""Small studies that are hard for a pruner, each with what it should come to."""

import logging
import math

import numpy as np
import optuna
import pytest
import torch
from optuna.samplers import RandomSampler
from optuna.trial import TrialState
from torch import nn

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, explain, gate
from nas_surrogate.optuna._compat import HAS_TRIAL_CONSTRAINTS
from tests.studies import follow, is_rejected, messages, new_study, run_curve

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::optuna.exceptions.ExperimentalWarning"
)
needs_constraints = pytest.mark.skipif(not HAS_TRIAL_CONSTRAINTS, reason="Needs Optuna 5.")
both_modes = pytest.mark.parametrize("mode", ["safe", "fast"])


def curve(q, n_steps=10):
    return [q * (1 - 0.5**k) for k in range(1, n_steps + 1)]


def plain(trial, low=0, high=1):
    return follow(trial, curve(trial.suggest_float("q", low, high)))


def gated(trial):
    trial.suggest_float("q", 0, 1)
    gate(trial, None)
    return plain(trial)


def run_q(study, q, values):
    """One trial with this quality and curve, which is not an enqueued one."""
    sampler, study.sampler = (
        study.sampler,
        optuna.samplers.PartialFixedSampler({"q": q}, RandomSampler()),
    )
    study.optimize(lambda t: (t.suggest_float("q", 0, 1), follow(t, values))[1], n_trials=1)
    study.sampler = sampler


def n_epochs(study):
    return sum(len(trial.intermediate_values) for trial in study.trials)


@both_modes
@pytest.mark.usefixtures("still_clock")
def test_a_known_good_first_trial_finishes(mode):
    study = new_study(mode=mode)
    study.enqueue_trial({"q": 0.99})
    study.optimize(plain, n_trials=1)
    study.optimize(lambda trial: plain(trial, 0.1, 0.3), n_trials=29)
    assert study.best_trial.number == 0
    assert n_epochs(study) < 100


def in_turns(pruner, seed):
    study = new_study(seed=seed, pruner=pruner)
    trials = [study.ask() for _ in range(32)]
    running = {trial: curve(trial.suggest_float("q", 0, 1), 20) for trial in trials}
    for step in range(20):
        for trial, values in list(running.items()):
            trial.report(values[step], step)
            if step == 19:
                study.tell(trial, values[step])
            elif trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                del running[trial]
    return study


@both_modes
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("still_clock")
def test_32_workers_cost_about_what_halving_does(mode, seed):
    ours = in_turns(SurrogatePruner(max_steps=20, mode=mode), seed)
    halving = in_turns(optuna.pruners.SuccessiveHalvingPruner(), seed)
    assert ours.best_value == halving.best_value
    assert n_epochs(ours) <= 1.2 * n_epochs(halving)


def test_ten_trials_end_as_well_as_under_median_for_less():
    def run(pruner):
        studies = [new_study(seed=seed, pruner=pruner) for seed in range(20)]
        for study in studies:
            study.optimize(plain, n_trials=10)
        return np.mean([study.best_value for study in studies]), sum(map(n_epochs, studies))

    ours, median = run(SurrogatePruner(max_steps=10)), run(optuna.pruners.MedianPruner())
    assert ours[0] > median[0] - 0.005
    assert ours[1] < 0.8 * median[1]


@both_modes
@pytest.mark.parametrize("has_failed", [False, True])
@pytest.mark.usefixtures("still_clock")
def test_dead_workers_set_no_standard(mode, has_failed):
    study = new_study(mode=mode)
    for q in (0.9, 0.95, 0.97):
        study.enqueue_trial({"q": q})
        trial = study.ask()
        trial.report(curve(trial.suggest_float("q", 0, 1))[0], 0)
        if has_failed:
            study.tell(trial, state=TrialState.FAIL)
    for q in np.linspace(0.3, 0.85, 12):
        run_q(study, q, curve(q))
    assert study.best_params["q"] == 0.85


@pytest.mark.parametrize(("name", "columns"), [("epochs", None), ("length", {"epochs": "length"})])
def test_no_trial_is_stopped_at_its_own_last_epoch(name, columns):
    def objective(trial):
        return follow(trial, curve(trial.suggest_float("q", 0, 1), trial.suggest_int(name, 2, 20)))

    for seed in range(4):
        study = new_study(seed=seed, max_steps=20, columns=columns)
        study.optimize(objective, n_trials=40)
        stopped = study.get_trials(states=[TrialState.PRUNED])
        assert len(stopped) > 15
        assert all(len(trial.intermediate_values) < trial.params[name] for trial in stopped)


def test_one_early_return_does_not_stop_all_slower_runs():
    def objective(trial):
        q = trial.suggest_float("q", 0, 1)
        return follow(trial, [q * k / 20 for k in range(1, 21)] if trial.number else [0.5, 0.5])

    study = new_study(max_steps=20)
    study.optimize(objective, n_trials=30)
    assert study.best_value > 0.96


def test_short_runs_of_many_lengths_protect_no_others():
    def run(pruner):
        study = new_study(pruner=pruner)
        for length in range(1, 9):
            run_curve(study, [0.1] * length)
        study.optimize(lambda t: follow(t, curve(t.suggest_float("q", 0, 1), 30)), n_trials=52)
        return n_epochs(study)

    assert run(SurrogatePruner(max_steps=30)) < 1.3 * run(optuna.pruners.SuccessiveHalvingPruner())


def test_max_steps_stands_after_one_short_run(caplog):
    study = new_study(max_steps=50)
    run_q(study, 0.9, curve(0.9, 3))
    for q in (0.1, 0.8, 0.85, 0.2, 0.3, 0.88, 0.7):
        run_q(study, q, curve(q, 50))
    assert study.best_params["q"] == 0.88 and len(study.best_trial.intermediate_values) == 50
    assert messages(caplog) == []


@pytest.mark.parametrize(("name", "align"), [("batch_size", "auto"), ("n", "report")])
def test_steps_that_count_batches_are_compared_by_report(name, align):
    def objective(trial):
        q, size = trial.suggest_float("q", 0, 1), trial.suggest_int(name, 16, 128)
        return follow(trial, curve(q), [k * 1280 // size for k in range(1, 11)])

    study = new_study(align=align)
    for q, size in [(0.5, 128), (0.6, 128), (0.95, 16), (0.2, 16)]:
        study.enqueue_trial({"q": q, name: size})
    study.optimize(objective, n_trials=4)
    assert study.best_params["q"] == 0.95
    assert study.trials[3].state == TrialState.PRUNED


def test_folds_are_no_sign_of_a_wrong_direction(caplog):
    def folds(trial):
        q = trial.suggest_float("q", 0, 1)
        follow(trial, [q + change for change in (0.02, -0.01, 0.01, 0, -0.02)])
        return q

    new_study(max_steps=5).optimize(folds, n_trials=30)
    assert messages(caplog) == []


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_wrong_direction_is_named_although_some_runs_diverge(caplog, seed):
    def loss(trial):
        q = trial.suggest_float("q", 0, 1)
        return follow(trial, [1 - v for v in curve(q)] if q > 0.2 else list(range(1, 11)))

    new_study(seed=seed).optimize(loss, n_trials=40)
    [message] = messages(caplog)
    assert "maximises, but its trials' reports fall" in message


def test_an_unused_parameter_of_many_categories_changes_little():
    def with_unused(trial):
        trial.suggest_categorical("unused", [f"c{n}" for n in range(500)])
        return gated(trial)

    without, beside = new_study(), new_study()
    without.optimize(gated, n_trials=100)
    beside.optimize(with_unused, n_trials=100)
    assert sum(map(is_rejected, beside.trials)) > 0.75 * sum(map(is_rejected, without.trials)) > 30
    assert n_epochs(beside) < 1.5 * n_epochs(without)


def test_a_gate_before_any_suggestion_is_named_once(caplog):
    new_study().optimize(lambda trial: (gate(trial, None), plain(trial))[1], n_trials=60)
    [message] = messages(caplog)
    assert "before any parameter is suggested" in message


def test_a_fixed_optimiser_can_be_declared():
    model = nn.Linear(4, 2)

    def run(how):
        def objective(trial):
            lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
            if how == "suggested":
                trial.suggest_categorical("optimizer", ["adamw"])
            given = torch.optim.AdamW(model.parameters(), lr) if how == "given" else None
            gate(trial, model, (4,), optimizer=given)
            return follow(trial, curve(0.9 - 0.1 * (math.log10(lr) + 3) ** 2))

        columns = {"optimizer": "adamw"} if how == "declared" else None
        studies = [new_study(seed=seed, columns=columns) for seed in range(15)]
        for study in studies:
            study.optimize(objective, n_trials=10)
        return np.mean([study.best_value for study in studies])

    assert min(map(run, ["suggested", "declared", "given"])) > 0.88


def test_cma_es_is_told_to_consider_pruned_trials(caplog):
    for considers, n_messages in ((True, 0), (False, 1)):
        sampler = optuna.samplers.CmaEsSampler(seed=3, consider_pruned_trials=considers)
        study = optuna.create_study(sampler=sampler, pruner=SurrogatePruner(max_steps=10))
        gate(study.ask(), None)
        assert ["consider_pruned_trials=True" in m for m in messages(caplog)] == [True] * n_messages


@both_modes
@pytest.mark.usefixtures("still_clock")
def test_brute_force_runs_every_cell(mode):
    def objective(trial):
        x = trial.suggest_int("x", 0, 9)
        gate(trial, None)
        return follow(trial, curve((x + trial.suggest_int("y", 0, 3)) / 12))

    study = new_study(mode=mode)
    study.sampler = optuna.samplers.BruteForceSampler(seed=0)
    study.optimize(objective)
    assert len({(trial.params["x"], trial.params["y"]) for trial in study.trials}) == 40


def test_a_grid_starts_every_cell_and_finds_a_lone_peak():
    def objective(trial):
        x, y = trial.suggest_int("x", 0, 9), trial.suggest_int("y", 0, 3)
        gate(trial, None)
        return follow(trial, curve((x + y) / 15 or 1))

    study = new_study()
    study.sampler = optuna.samplers.GridSampler({"x": range(10), "y": range(4)}, seed=0)
    study.optimize(objective)
    assert all(trial.intermediate_values for trial in study.trials)
    assert study.best_params == {"x": 0, "y": 0}


@needs_constraints
def test_gp_sampler_goes_on_when_a_limit_comes_late(caplog):
    def objective(trial):
        q = trial.suggest_float("q", 0, 1)
        limits = [SizeConstraint(max_params=50)] * (trial.number >= 2)
        model = Features(params=int(100 * q), macs=1)
        return q * gate(trial, model, constraints=limits, prune_infeasible=False).feasible

    study = new_study()
    study.sampler = optuna.samplers.GPSampler(n_startup_trials=3, seed=0)
    study.optimize(objective, n_trials=5)
    assert any("every limit from the first trial" in message for message in messages(caplog))


@needs_constraints
@pytest.mark.parametrize(("first", "second", "violation"), [(50, 200, -0.5), (200, 50, 1.0)])
def test_a_retried_trial_gets_its_own_constraint(first, second, violation):
    def check(trial, limit):
        limits = [SizeConstraint(max_params=limit)]
        gate(trial, Features(params=100, macs=1), constraints=limits, prune_infeasible=False)

    study = new_study()
    check(failing := study.ask(), first)
    optuna.storages.RetryHeartbeatStaleTrialCallback()(
        study, study.tell(failing, state=TrialState.FAIL)
    )
    check(retry := study.ask(), second)
    assert study.tell(retry, 1.0).constraints == {"ns_params": violation}
    assert len(study.best_trials) == (violation < 0)


def test_a_rejection_shows_figures_that_differ_and_no_wide_interval():
    study = new_study(seed=4)
    study.optimize(gated, n_trials=100)
    table = explain(study)
    shown = table["reason"][table["decision"] == "rejected"].str.extract(
        r"(\d+)%.*?(\d+)% is needed"
    )
    assert len(shown) > 30 and (shown[0].astype(int) < shown[1].astype(int)).all()
    assert not table["reason"].str.contains("interval").any()
    assert study.best_params["q"] == max(trial.params["q"] for trial in study.trials)


def test_the_reason_for_a_stop_is_in_optunas_log(caplog):
    study = new_study()
    run_curve(study, curve(0.9))
    optuna.logging.set_verbosity(logging.INFO)
    logging.getLogger("optuna").addHandler(caplog.handler)
    try:
        stopped = run_curve(study, curve(0.1))
    finally:
        logging.getLogger("optuna").removeHandler(caplog.handler)
    assert f"Trial 1 {stopped.user_attrs['ns_decision']}" in caplog.messages


def test_a_tighter_limit_is_held_against_earlier_trials(caplog):
    def objective(trial, limit):
        w = trial.suggest_int("w", 1, 100)
        gate(trial, Features(params=w, macs=w), constraints=[SizeConstraint(max_params=limit)])
        return follow(trial, curve(w / 100))

    study = new_study()
    study.optimize(lambda trial: objective(trial, 1000), n_trials=20)
    study.optimize(lambda trial: objective(trial, 40), n_trials=60)
    best = max((t for t in study.trials[20:] if t.params["w"] <= 40), key=lambda t: t.params["w"])
    assert best.state == TrialState.COMPLETE
    [message] = messages(caplog)
    assert "best_trial" in message
