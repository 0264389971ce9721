"""Runs an experiment through nnictl or NNI's Python API. Only ever call it confined."""

import functools
import os
import runpy
import subprocess
import sys
import time
import types
from pathlib import Path

import psutil
from nni.experiment import Experiment, ExperimentConfig, launcher, rest
from nni.experiment import experiment as experiment_module
from trial import PORT, ask, saved


def be_patient():
    """NNI allows its manager three seconds to start and twenty to answer, on any machine."""
    launcher._check_rest_server = functools.partial(launcher._check_rest_server, retry=600)
    rest.timeout = 600
    os.environ["NODE_OPTIONS"] = f'--require "{Path(__file__).with_name("patient.js")}"'


def wait_for(n_ended, condition=lambda: True):
    while (status := ask("check-status"))["status"] not in ("ERROR", "TUNER_NO_MORE_TRIAL"):
        if sum("endTime" in job for job in ask("trial-jobs")) >= n_ended and condition():
            return
        time.sleep(0.2)
    raise SystemExit(status)


def nnictl(*words):
    """In this process, which is patient."""
    from nni.tools.nnictl.nnictl import parse_args

    sys.argv = ["nnictl", *words]
    parse_args()


def with_nnictl(config):
    algorithms = Path(config).with_name("algorithms.yml")
    subprocess.run(["nnictl", "algo", "register", "--meta", algorithms], check=True)
    nnictl("create", "--config", config, "--port", str(PORT))
    wait_for(1)
    manager = psutil.Process().children()
    nnictl("stop")
    psutil.wait_procs(manager)  # One that is killed may leave its database half written.


def run_and_resume(config):
    first, second = (Experiment(ExperimentConfig.load(config), id="computed") for _ in range(2))
    first.start(PORT)
    wait_for(3, lambda: saved(2, 14))
    first.stop()
    second.resume(PORT, wait_completion=False)
    second.update_max_trial_number(6)
    wait_for(6, lambda: saved(0, 15, state="pruned") or saved(0, 15, state="complete"))
    for kind in ("json", "csv"):
        for name, flags in (("results", []), ("curves", ["--intermediate"])):
            options = ["--type", kind, "--filename", f"{name}.{kind}", *flags]
            nnictl("experiment", "export", "computed", *options)
    second.stop()


def run(config, n_trials):
    experiment = Experiment(ExperimentConfig.load(config), id="computed")
    experiment.start(PORT)
    wait_for(int(n_trials))
    experiment.stop()


def script(*words):
    # NNI asks whether an experiment is done only every ten seconds.
    experiment_module.time = types.SimpleNamespace(sleep=lambda seconds: time.sleep(0.5))
    sys.argv, sys.path[0] = list(words), str(Path(words[0]).parent)
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    be_patient()
    globals()[sys.argv[1]](*sys.argv[2:])
