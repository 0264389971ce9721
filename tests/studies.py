"""Small real studies for the tests to drive, with curves that are computed instead of trained."""

import math

import optuna

from nas_surrogate import Features
from nas_surrogate.optuna import SurrogatePruner, gate
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula

EPOCHS = 10
SMALL = Features(params=1000, macs=1000)


def formula(text, **ranges):
    card = Card(name="guess", target="accuracy", direction="maximize", units="", ranges=ranges)
    return Formula(text, card)


def new_study(direction="maximize", *, seed=0, storage=None, pruner=None, **options):
    return optuna.create_study(
        direction=direction,
        sampler=optuna.samplers.RandomSampler(seed),
        pruner=pruner or SurrogatePruner(**{"max_steps": EPOCHS, **options}),
        storage=storage,
    )


def rising(final, n_steps=EPOCHS, pace=2.0):
    top = 1 - math.exp(-n_steps / pace)
    return [final * (1 - math.exp(-step / pace)) / top for step in range(1, n_steps + 1)]


def follow(trial, values, steps=None):
    """Report a curve as an objective does, and return its last value."""
    for step, value in zip(steps or range(len(values)), values, strict=True):
        trial.report(value, step)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return value


def run_curve(study, values, steps=None):
    """Run one more trial with this curve, and return it as stored."""
    study.optimize(lambda trial: follow(trial, values, steps), n_trials=1)
    return study.trials[-1]


def add_curves(study, curves, steps=None, state=optuna.trial.TrialState.COMPLETE):
    """Add ended trials, each with a parameter of its own so that none is a repeat."""
    for values in curves:
        reports = dict(zip(steps or range(len(values)), values, strict=True))
        study.add_trial(
            optuna.trial.create_trial(
                state=state,
                value=values[-1] if state == optuna.trial.TrialState.COMPLETE else None,
                intermediate_values=reports,
                params={"id": len(study.trials)},
                distributions={"id": optuna.distributions.IntDistribution(0, 10_000)},
            )
        )


def objective(trial, transform=lambda value: value):
    """The greater ``x``, the better the run. ``noise`` does nothing."""
    x = trial.suggest_float("x", 0, 1)
    trial.suggest_float("noise", 0, 1)
    gate(trial, SMALL)
    return follow(trial, [transform(value) for value in rising(0.1 + 0.8 * x)])


def outcomes(study):
    return [(trial.state.name, len(trial.intermediate_values)) for trial in study.trials]


def is_rejected(trial):
    return trial.user_attrs["ns_decision"].startswith("rejected")


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "nas_surrogate"]
