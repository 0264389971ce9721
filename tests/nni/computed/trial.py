"""A trial whose curve is computed, so that it starts without torch.

Each waits for what must come before its next step, so that events have one order on any machine.
"""

import math
import time
from pathlib import Path

import nni
import requests

from nas_surrogate import Features
from nas_surrogate.logs.nni_store import CHECKPOINTS, STORE, read_store
from nas_surrogate.nni import report

N_EPOCHS = 6
PORT = 8080  # Nothing else is in this network.


def build_model(parameters):
    return Features(params=10 * parameters["width"], macs=1000)


def ask(what):
    return requests.get(f"http://localhost:{PORT}/api/v1/nni/{what}").json()


def wait_until(condition):
    while not (found := condition()):
        time.sleep(0.05)
    return found


def saved(n_reports=0, width=None, **fields):
    """The saved trial with at least so many reports, that width and those fields, if any."""
    trials, _ = read_store(Path.home() / "nni-experiments" / "computed" / CHECKPOINTS / STORE)
    for trial in trials:
        has_fields = all(getattr(trial, name) == value for name, value in fields.items())
        is_meant = has_fields and width in (None, trial.parameters["width"])
        if is_meant and len(trial.curve) >= n_reports:
            return trial
    return None


def main():
    parameters, name = nni.get_next_parameter(), nni.get_trial_id()
    width = parameters["width"]
    # The manager drops the reports of a trial that it has not yet listed.
    wait_until(lambda: name in [job["trialJobId"] for job in ask("trial-jobs?status=RUNNING")])
    is_rerun = saved(trial_id=name) is not None  # Its reports reach no assessor.
    is_first_run = saved(2, width) is None
    if width == 12:  # The first trial has no rival, so nothing can stop it.
        wait_until(lambda: saved(N_EPOCHS, 11))
    for epoch in range(1, N_EPOCHS + 1):
        loss = parameters["floor"] + math.exp(-epoch)
        if width % 2:
            report({"default": loss, "epoch": epoch}, build_model(parameters))
        else:
            nni.report_intermediate_result(loss)
        if is_rerun:  # The manager stores reports that come close together in any order.
            wait_until(lambda epoch=epoch: len(ask(f"metric-data/{name}")) == 2 + epoch)
        else:
            trial = wait_until(lambda epoch=epoch: saved(epoch, trial_id=name))
            if trial.outcome == "stopped" or (is_first_run and (width, epoch) == (14, 2)):
                wait_until(lambda: False)  # For the assessor's kill, or the experiment's stop.
    if width == 11:
        wait_until(lambda: saved(N_EPOCHS, 12))
    if width == 12:
        wait_until(lambda: saved(2, 14))
    nni.report_final_result(loss)
    wait_until(lambda: saved(trial_id=name, result=loss))


if __name__ == "__main__":
    main()
