"""Reports and stops with several objectives. These also run on Optuna 4."""

import math
import pickle

import optuna
import pytest
from optuna.trial import TrialState

from nas_surrogate import Features
from nas_surrogate.decisions.history import read_history
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.optuna import MaxTrainedTrials, SurrogatePruner, SurrogateSampler, gate, prunable
from tests.studies import EPOCHS, follow, messages, rising

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def new_study(pruner=None, **options):
    pruner = pruner or SurrogatePruner(max_steps=EPOCHS)
    return optuna.create_study(directions=["maximize", "minimize"], pruner=pruner, **options)


def objective(trial):
    trial = prunable(trial)
    size, waste = trial.suggest_int("size", 1, 100), trial.suggest_float("waste", 0, 1)
    gate(trial, Features(params=size, macs=size))
    return follow(trial, rising((0.5 + size / 200) * (1 - waste))), size


@pytest.mark.parametrize(
    "sampler",
    [
        SurrogateSampler(seed=0),
        optuna.samplers.TPESampler(seed=0, n_startup_trials=4),
        optuna.samplers.NSGAIISampler(seed=0, population_size=2),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_trials_are_stopped_and_the_sampler_goes_on(sampler, caplog):
    study = new_study(sampler=sampler)
    study.enqueue_trial({"size": 1, "waste": 0})  # So that a wasteful model has a smaller rival.
    study.optimize(objective, callbacks=[MaxTrainedTrials(25)])
    trials = [trial for trial in read_logs(study)[0].trials if trial.curve]
    stopped = [trial for trial in trials if trial.state == "pruned"]
    assert len(trials) == 25 and stopped
    assert all(t.decision.startswith("stopped") and len(t.curve) < EPOCHS for t in stopped)
    assert not any("prunable" in message for message in messages(caplog))


def test_the_curves_are_in_the_storage(tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    study = new_study(storage=storage)
    trial = prunable(study.ask())
    trial.suggest_float("x", 0, 1)
    trial.report(0.5, 10)
    trial = pickle.loads(pickle.dumps(trial))
    trial.report(math.inf, 2)
    with pytest.warns(UserWarning, match="already reported"):
        prunable(trial).report(0.9, 10)
    [running] = read_logs(storage)[0].trials
    assert running.curve == {10: 0.5, 2: math.inf} and not running.attrs
    study.tell(trial, state=TrialState.PRUNED)
    assert read_history(storage)[0].trials[0].curve[10] == 0.5


def test_a_retried_trial_starts_its_own_curve():
    study = new_study()
    prunable(failed := study.ask()).report(0.5, 0)
    study.tell(failed, state=TrialState.FAIL)
    study.enqueue_trial({}, user_attrs=failed.user_attrs)
    prunable(study.ask()).report(0.7, 0)
    assert [trial.curve for trial in read_logs(study)[0].trials] == [{0: 0.5}, {0: 0.7}]


def test_with_one_objective_or_no_study_it_changes_nothing():
    study = optuna.create_study()
    trial, fixed = study.ask(), optuna.trial.FixedTrial({"size": 100, "waste": 0})
    assert prunable(trial) is trial and type(trial) is optuna.Trial
    assert objective(fixed) == (1, 100)


@pytest.mark.parametrize(
    ("value", "step", "error"),
    [((0.5, 3), 0, TypeError), (0.5, "a", TypeError), (0.5, -1, ValueError)],
)
def test_a_mistaken_report_raises(value, step, error):
    with pytest.raises(error, match="but got"):
        prunable(new_study().ask()).report(value, step)


@pytest.mark.parametrize("is_gated", [True, False])
def test_a_study_in_which_nothing_reports_is_told_once(is_gated, caplog):
    def silent(trial):
        x = trial.suggest_float("x", 0, 1)
        if is_gated:
            gate(trial, None)
        return x, x

    new_study(sampler=None if is_gated else SurrogateSampler()).optimize(silent, n_trials=4)
    [message] = messages(caplog)
    assert "prunable(trial)" in message


def test_another_pruner_stops_nothing_and_that_is_said_once(caplog):
    study = new_study(optuna.pruners.MedianPruner())
    study.optimize(objective, n_trials=3)
    [message] = messages(caplog)
    assert "MedianPruner cannot prune" in message
    assert {trial.state for trial in study.trials} == {TrialState.COMPLETE}


@pytest.mark.filterwarnings("ignore")
def test_lightning_s_callback_takes_it():
    lightning = pytest.importorskip("lightning.pytorch")
    import torch
    from optuna_integration import PyTorchLightningPruningCallback

    class Diverging(lightning.LightningModule):
        def __init__(self, values):
            super().__init__()
            self.values, self.weight = values, torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight**2

        def validation_step(self, batch):
            self.log("accuracy", self.values[self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(trial):
        values = [math.nan] * 4 if trial.number else [0.25, 0.5, 0.625, 0.75]
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        callback = PyTorchLightningPruningCallback(prunable(trial), "accuracy")
        trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", callbacks=[callback], **quiet)
        trainer.fit(Diverging(values), [0], [0])
        return values[-1], 1

    study = new_study(SurrogatePruner(max_steps=4))
    study.optimize(fit, n_trials=2)
    first, second = read_logs(study)[0].trials
    assert first.curve == {0: 0.25, 1: 0.5, 2: 0.625, 3: 0.75} and second.state == "pruned"
