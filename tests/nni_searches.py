"""Drives our NNI classes as NNI's dispatcher does, with curves that are computed, not trained."""

import contextlib
import io
import pickle

import nni
from nni.assessor import AssessResult
from nni.runtime import trial_command_channel
from nni.tuner import Tuner
from optuna.samplers import RandomSampler

from nas_surrogate import Features
from nas_surrogate.nni import report
from tests.studies import rising

SPACE = {
    "x": {"_type": "uniform", "_value": [0, 1]},
    "width": {"_type": "randint", "_value": [1, 101]},
}


def sized(parameters):
    return Features(params=10 * parameters["width"], macs=1000)


class Collector(trial_command_channel.TrialCommandChannel):
    """NNI's end of a trial's channel. Metrics go through NNI's own encoding."""

    def __init__(self, parameters=None):
        self.parameters = parameters
        self.sent = {"PERIODICAL": [], "FINAL": []}

    def receive_parameter(self):
        return {"parameter_id": 0, "parameters": self.parameters}

    def send_metric(self, *, type, value, **_):
        self.sent[type].append(nni.load(nni.dump(value)))


@contextlib.contextmanager
def in_trial(parameters=None):
    """Be inside a trial that got these parameters. Yields the metrics that it sends, by type."""
    before = trial_command_channel.get_default_trial_command_channel()
    channel = trial_command_channel.set_default_trial_command_channel(Collector(parameters))
    try:
        nni.get_next_parameter()
        yield channel.sent
    finally:
        trial_command_channel.set_default_trial_command_channel(before)


def reported(values, parameters, model=None):
    """The metrics that ``report`` makes of a curve."""
    with in_trial(parameters) as sent:
        for value in values:
            report(value, model)
    return sent["PERIODICAL"]


def follow(assessor, job, metrics):
    """Run a trial until it is stopped or finishes, and return its number of reports."""
    for n_reports in range(1, len(metrics) + 1):
        if assessor.assess_trial(job, metrics[:n_reports]) is AssessResult.Bad:
            assessor.trial_end(job, False)
            return n_reports
    assessor.trial_end(job, True)
    return len(metrics)


def run_trials(tuner, ids, score, assessor=None, database=None, **kwargs):
    """Run a trial for each id, one after another, and return their parameters."""
    trials = []
    for number in ids:
        [parameters] = tuner.generate_multiple_parameters([number], **kwargs)
        trials.append(parameters)
        curve = rising(score(parameters))
        if database is not None:  # NNI's manager stores a report before it passes it on.
            database.trial(f"job{number}", number, parameters, curve[:1], end=None)
        n_reports = len(curve) if assessor is None else follow(assessor, f"job{number}", curve)
        is_whole = n_reports == len(curve)
        if database is not None:
            end = "SUCCEEDED" if is_whole else "EARLY_STOPPED"
            database.trial(f"job{number}", number, parameters, curve[:n_reports], end=end)
        if is_whole:
            tuner.receive_trial_result(number, parameters, curve[-1], trial_job_id=f"job{number}")
        tuner.trial_end(number, is_whole)
    return trials


def repickled(value):
    """A copy through a pickle, and the names of ours that the pickle holds."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("nas_surrogate"):
                names.add(name)
            return super().find_class(module, name)

    return Noting(io.BytesIO(pickle.dumps(value))).load(), names


class Listed(Tuner):
    """Proposes the given parameters in turn, and notes all that it is told."""

    def __init__(self, proposals=(), optimize_mode="maximize"):
        self.optimize_mode = optimize_mode
        self.waiting = list(proposals)
        self.proposed, self.results, self.ends, self.imported = {}, {}, {}, []

    def update_search_space(self, search_space):
        pass

    def generate_parameters(self, parameter_id, **kwargs):
        assert parameter_id not in self.proposed
        if not self.waiting:
            raise nni.NoMoreTrialError
        self.proposed[parameter_id] = self.waiting.pop(0)
        return self.proposed[parameter_id]

    def receive_trial_result(self, parameter_id, parameters, value, **kwargs):
        assert parameters == self.proposed[parameter_id]
        self.results[parameter_id] = value

    def trial_end(self, parameter_id, success, **kwargs):
        assert parameter_id not in self.ends
        self.ends[parameter_id] = success

    def import_data(self, data):
        self.imported += data


class Replaying(RandomSampler):
    """Gives a study these parameters in turn. Enqueued ones would be spared by the gate."""

    def __init__(self, proposals):
        super().__init__()
        self.proposals = proposals

    def sample_independent(self, study, trial, param_name, param_distribution):
        return self.proposals[trial.number][param_name]
