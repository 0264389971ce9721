"""Runs an experiment through nnictl or NNI's Python API. Only ever call it confined."""

import functools
import subprocess
import sys
import time
from pathlib import Path

import requests
from nni.experiment import Experiment, ExperimentConfig, launcher

PORT = 8080


def ask(what):
    return requests.get(f"http://localhost:{PORT}/api/v1/nni/{what}").json()


def run(n_trials, start, stop):
    """NNI allows its dispatcher ten seconds, which a busy machine can miss with any tuner."""
    for _ in range(5):
        start()
        while (status := ask("check-status"))["status"] not in ("ERROR", "TUNER_NO_MORE_TRIAL"):
            if len(ask("trial-jobs")) == n_trials and ask("check-status")["status"] == "DONE":
                return
            time.sleep(1)
        if not any("did not connect" in error for error in status["errors"]):
            break
        stop()
    raise SystemExit(status)


def nnictl(*words):
    subprocess.run(["nnictl", *words], check=True)


def with_nnictl(config):
    nnictl("algo", "register", "--meta", str(Path(config).with_name("algorithms.yml")))
    run(1, lambda: nnictl("create", "--config", config), lambda: nnictl("stop"))
    nnictl("stop")


def run_and_resume(config):
    from nni.tools.nnictl.nnictl import parse_args

    def start(number):
        runs.append(Experiment(ExperimentConfig.load(config), id="computed"))
        if runs[-1].has_checkpoint():
            runs[-1].resume(PORT, wait_completion=False)
            runs[-1].update_max_trial_number(number)
        else:
            runs[-1].start(PORT)

    # Wait longer than NNI's three seconds for the manager, so that a busy machine costs no rerun.
    launcher._check_rest_server = functools.partial(launcher._check_rest_server, retry=60)
    runs = []
    run(4, lambda: start(4), lambda: runs[-1].stop())
    runs[-1].stop()
    run(5, lambda: start(5), lambda: runs[-1].stop())
    for kind in ("json", "csv"):
        for name, flags in (("results", []), ("curves", ["--intermediate"])):
            export = ["experiment", "export", "computed", "--type", kind]
            sys.argv = ["nnictl", *export, "--filename", f"{name}.{kind}", *flags]
            parse_args()
    runs[-1].stop()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
