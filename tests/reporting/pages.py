"""Studies to report on, and a reader of their pages."""

import datetime
from html.parser import HTMLParser

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

import nas_surrogate as ns
from nas_surrogate.optuna import gate
from tests.studies import follow, new_study, rising


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.links, self.text = path.read_text("utf-8"), set(), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def add(study, x, curve, *, is_finished=True, seconds=None, **more):
    trial = optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_finished else TrialState.PRUNED,
        value=curve[-1] if is_finished else None,
        params={"x": x},
        distributions={"x": FloatDistribution(0, 1)},
        intermediate_values=dict(enumerate(curve)),
        **more,
    )
    trial.datetime_complete = trial.datetime_start + datetime.timedelta(seconds=seconds or 0)
    study.add_trial(trial)


def sized(study, widths, limits=()):
    """A wider model scores more, and has 1,000 parameters for each unit of width."""

    def objective(trial):
        width = trial.suggest_int("width", 1, 100)
        gate(trial, ns.Features(params=1000 * width, macs=5000 * width), constraints=limits)
        return follow(trial, rising(width / 100))

    for width in widths:
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=len(widths))
    return study


def unpruned(direction="maximize"):
    return new_study(direction, pruner=optuna.pruners.NopPruner())
