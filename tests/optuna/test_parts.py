"""How the sampler, the pruner and the gate find each other, and what they share."""

import gc
import math
import pickle
import weakref

import optuna
import pytest
import torch
from optuna.trial import TrialState
from torch import nn

import nas_surrogate as ns
from nas_surrogate import Features, SizeConstraint
from nas_surrogate.decisions.proposer import Proposer
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna import (
    SurrogatePruner,
    SurrogateSampler,
    best_trial,
    explain,
    gate,
    report,
)
from nas_surrogate.optuna._compat import running_optimize
from nas_surrogate.optuna._study import StudySearch
from tests.studies import EPOCHS, add_curves, follow, messages, rising, run_curve

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::optuna.exceptions.ExperimentalWarning"
)

LIMIT = SizeConstraint(max_params=3000)


def sized(params):
    return Features(params=params["width"] * params.get("out", 10), macs=1)


def wide(trial):
    width = trial.suggest_int("width", 1, 1000)
    trial.suggest_int("out", 1, 128)
    return follow(trial, rising(width / 1000))


def new_study(sampler, pruner=None, name=None):
    pruner = pruner or SurrogatePruner(max_steps=EPOCHS)
    return optuna.create_study(
        study_name=name, direction="maximize", sampler=sampler, pruner=pruner
    )


def n_over(study):
    """The first trial is drawn before the space is known."""
    return sum(sized(trial.params).params > 3000 for trial in study.trials[1:])


class Wrapper(optuna.samplers.BaseSampler):
    def __init__(self, inner, is_hidden=False):
        self.inner = (lambda: inner) if is_hidden else [inner]

    def infer_relative_search_space(self, study, trial):
        return {}

    def sample_relative(self, study, trial, search_space):
        return {}

    def sample_independent(self, *arguments):
        inner = self.inner() if callable(self.inner) else self.inner[0]
        return inner.sample_independent(*arguments)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda ours: optuna.samplers.PartialFixedSampler({"out": 128}, ours),
        Wrapper,
        lambda ours: Wrapper(ours, is_hidden=True),
    ],
)
def test_a_wrapped_sampler_keeps_its_limits_and_its_history(wrap):
    old = new_study(optuna.samplers.RandomSampler(0), optuna.pruners.NopPruner(), "old")
    old.optimize(wide, n_trials=12)
    study = new_study(wrap(SurrogateSampler(sized, constraints=LIMIT, history=old, seed=0)))
    study.optimize(wide, n_trials=12)
    assert n_over(study) == 0
    finished = [str(trial.params) for trial in study.get_trials(states=[TrialState.COMPLETE])]
    assert len(set(finished)) == len(finished)
    assert len(StudySearch.of(study).policy.model.sources) == 1


def test_a_wrapped_pruner_gives_its_options_to_the_sampler_and_the_gate():
    pruner = optuna.pruners.PatientPruner(SurrogatePruner(time_budget=60), 1)
    study = new_study(SurrogateSampler(seed=0), pruner)
    trial = study.ask()
    trial.suggest_float("x", 0, 1)
    assert StudySearch.of(study).deadline is not None
    assert gate(trial, None).reason == "passed: the sampler chose it."


def test_another_sampler_s_attributes_are_its_own():
    sampler = optuna.samplers.RandomSampler(0)
    sampler._history = sampler._build = sampler._builder = [3]
    study = new_study(sampler)
    add_curves(study, [rising(final) for final in (0.6, 0.7, 0.8)])
    assert run_curve(study, rising(0.1)).state == TrialState.PRUNED


def test_a_parameter_with_one_value_reaches_build_model():
    def objective(trial):
        width = trial.suggest_int("width", 1, 1000)
        trial.suggest_categorical("d", [10])
        return follow(trial, rising(width / 1000))

    def build(params):
        return Features(params=params["width"] * params["d"], macs=1)

    study = new_study(SurrogateSampler(build, constraints=LIMIT, seed=0))
    study.optimize(objective, n_trials=10)
    assert n_over(study) == 0


def conv(params):
    return nn.Conv2d(1, 1, 1)


def shape(params):
    return 1, params["res"], params["res"]


def test_the_shape_may_be_searched_and_is_said_once(caplog):
    def objective(trial):
        res = trial.suggest_int("res", 2, 60)
        decision = gate(trial, conv(trial.params))
        assert decision.features is None or decision.features.macs == res**2
        return res

    limit = SizeConstraint(max_macs=400)
    study = new_study(SurrogateSampler(conv, shape, constraints=limit, seed=0))
    study.enqueue_trial({"res": 50})
    study.optimize(objective, n_trials=10)
    assert study.trials[0].user_attrs["ns_decision"].startswith("infeasible: 2,500 MACs")
    assert max(trial.params["res"] for trial in study.trials[1:]) <= 20
    winner = best_trial(study)
    assert objective(winner) == study.best_value
    assert "limit of 400" in winner.user_attrs["ns_decision"]
    assert not messages(caplog)


def test_explicit_arguments_win_and_another_shape_is_pointed_out(caplog):
    study = new_study(SurrogateSampler(conv, (1, 30, 30), constraints=SizeConstraint(max_macs=400)))
    assert gate(study.ask(), conv({}), constraints=()).features.macs == 900
    assert not gate(study.ask(), None, prune_infeasible=False).feasible
    assert not messages(caplog)
    assert all(gate(study.ask(), conv({}), (1, 8, 8)).feasible for _ in range(2))
    [message] = messages(caplog)
    assert "(1, 8, 8), but the sampler at (1, 30, 30)" in message


def test_best_trial_and_report_take_a_wrapped_sampler_s_limits(tmp_path):
    study = new_study(optuna.samplers.RandomSampler(0), optuna.pruners.NopPruner())
    for width in (200, 900):
        study.enqueue_trial({"width": width, "out": 10})
    study.optimize(lambda trial: (wide(trial), gate(trial, sized(trial.params)))[0], n_trials=2)
    unlimited = report(study, tmp_path / "page.html")
    ours = SurrogateSampler(sized, constraints=LIMIT)
    study.sampler = optuna.samplers.PartialFixedSampler({}, ours)
    assert [best_trial(study, limits).number for limits in (None, ())] == [0, 1]
    assert "3,000" in str(report(study, tmp_path / "page.html")) and "3,000" not in str(unlimited)


def test_build_model_rests_between_a_trial_s_reports():
    events = []

    def objective(trial):
        width = trial.suggest_int("width", 1, 1000)
        for step, value in enumerate(rising(width / 1000)):
            events.append("report")
            trial.report(value, step)
            trial.suggest_float(f"lr_{step % 2}", 0, 1 + trial.number)
            is_stopped = trial.should_prune()
            assert events[-1] == "report"
            if is_stopped:
                raise optuna.TrialPruned
        return value

    study = new_study(SurrogateSampler(lambda p: events.append("build") or sized(p), seed=0))
    study.enqueue_trial({"width": 500})
    study.optimize(objective, n_trials=5)
    assert list(explain(study)["params"]) == [10 * t.params["width"] for t in study.trials]


def test_a_seeded_objective_repeats_its_results_under_a_progress_bar():
    def objective(trial):
        torch.manual_seed(0)
        return trial.suggest_int("width", 1, 50) * torch.rand(()).item()

    study = new_study(SurrogateSampler(lambda p: nn.Linear(4, p["width"]), (4,), seed=0))
    study.optimize(objective, n_trials=6, show_progress_bar=True)
    assert [objective(trial) for trial in study.trials] == [trial.value for trial in study.trials]


def test_nothing_holds_a_model_that_ran_out_of_memory_nor_a_study():
    models = []

    class Experiment:
        def build(self, params):
            models.append(weakref.ref(model := nn.Linear(1, 1)))
            raise MemoryError(model.in_features)

    experiment = Experiment()
    experiment.study = new_study(SurrogateSampler(experiment.build, (1,), seed=0))
    experiment.study.optimize(wide, n_trials=2)
    gc.collect()
    assert models and not any(model() for model in models)
    study = weakref.ref(experiment.study)
    del experiment
    gc.collect()
    assert study() is None


def energy(model):
    return math.nan if isinstance(model, nn.Tanh) else 1.0


def activation(params):
    return nn.ReLU() if params["kind"] == "relu" else nn.Tanh()


def of_kinds(kinds, **options):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_categorical("kind", kinds)
        if options:
            gate(trial, activation(trial.params), **options)
        return follow(trial, rising(x))

    return objective


ENERGY = ns.CustomConstraint("energy", energy, 2)
GATED = {"input_shape": (1,), "constraints": ENERGY}
WAYS = [(True, {"force": False}, 1), (True, {}, 1), (False, GATED, 10)]


def limited_study(is_ours):
    ours = SurrogateSampler(activation, (1,), constraints=ENERGY, seed=0)
    return new_study(ours if is_ours else optuna.samplers.RandomSampler(0))


@pytest.mark.parametrize(("is_ours", "options", "n_trials"), WAYS)
def test_a_limit_that_can_check_no_model_raises(is_ours, options, n_trials):
    study = limited_study(is_ours)
    with pytest.raises(ValueError, match=r"No model of this search can be checked.*energy"):
        study.optimize(of_kinds(["a", "b"], **options), n_trials=30)
    assert len(study.trials) == n_trials


@pytest.mark.parametrize(("is_ours", "options", "_"), WAYS)
def test_one_that_can_check_a_few_goes_on_and_rejects_the_others(is_ours, options, _, caplog):
    study = limited_study(is_ours)
    for _ in range(12):
        study.enqueue_trial({"kind": "a"})
    study.optimize(of_kinds(["a", "b", "relu"], **options), n_trials=24)
    assert best_trial(study).params["kind"] == "relu"
    assert all(t.is_feasible == (t.params["kind"] == "relu") for t in read_study(study).trials)
    assert sum("cannot be checked" in message for message in messages(caplog)) == 1


def test_limits_on_a_model_that_cannot_be_counted_raise():
    sampler = SurrogateSampler(lambda p: nn.Linear(4, p["width"]), (5,), constraints=LIMIT)
    study = new_study(sampler)
    with pytest.raises(ValueError, match="check build_model and input_shape"):
        study.optimize(wide, n_trials=5)
    [trial] = read_study(study).trials
    assert trial.state == "complete" and not trial.is_feasible


def test_after_a_fault_of_ours_the_limits_still_hold(monkeypatch):
    monkeypatch.setattr(Proposer, "propose", lambda *_: 1 / 0)
    study = new_study(SurrogateSampler(sized, constraints=LIMIT, seed=0))
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        study.optimize(wide, n_trials=8)
    assert n_over(study) == 0


def test_a_pickle_says_that_it_carries_earlier_trials(caplog):
    old = new_study(optuna.samplers.RandomSampler(0), optuna.pruners.NopPruner(), "private")
    old.optimize(wide, n_trials=7)
    pruner = SurrogatePruner(history=old)
    assert "private" in repr(pruner) and not messages(caplog)
    pickle.dumps([SurrogateSampler(history=old), pruner])
    [message] = messages(caplog)
    assert "7 trials of the earlier search 'private'" in message


@pytest.mark.parametrize("sampler", [SurrogateSampler, optuna.samplers.RandomSampler])
def test_the_time_budget_runs_from_the_first_trial_that_is_seen(sampler):
    study = new_study(optuna.samplers.RandomSampler(0), optuna.pruners.NopPruner())
    study.optimize(wide, n_trials=2)
    study.sampler, study.pruner = sampler(), SurrogatePruner(time_budget=3600)
    study.optimize(wide, n_trials=2)
    study.sampler = sampler()
    study.optimize(wide, n_trials=1)
    running = study.ask()
    trials = read_study(study).trials
    assert StudySearch.of(study).policy.model.deadline == trials[2].started + 3600
    assert trials[-1].started == running.datetime_start.timestamp() and trials[-1].seconds is None
    assert "mode='fast'" in repr(pickle.loads(pickle.dumps(study.pruner)))


def test_a_loop_of_optunas_that_has_changed_is_taken_for_ask_and_tell():
    study, seen = new_study(None, SurrogatePruner(time_budget=3600)), []

    def _optimize_sequential(study, n_trials, timeout, **renamed):
        trial = study.ask()
        study.tell(trial, follow(trial, [0.1, 0.2]))
        return running_optimize(study)

    def objective(trial):
        seen.extend([running_optimize(study)[1:], running_optimize(optuna.create_study())[1:]])
        return 0.0

    assert _optimize_sequential(study, 3, 60, started=0) == (math.inf,) * 3
    study.optimize(objective, n_trials=2, timeout=1e6)
    assert seen == [(1e6, 1), (math.inf,) * 2, (1e6, 0), (math.inf,) * 2]
