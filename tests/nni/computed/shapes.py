"""A trial for our own tuner: its model is real, and its curve is computed."""

import math

import nni
from trial import N_EPOCHS, ask, wait_until


def build_model(parameters):
    from torch import nn  # Only the tuner builds, so a trial starts without it.

    width = parameters["width"]
    convs = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(64 * width, 10))


def main():
    parameters, name, place = nni.get_next_parameter(), nni.get_trial_id(), nni.get_sequence_id()
    # The manager drops the reports of a trial that it has not yet listed.
    wait_until(lambda: name in [job["trialJobId"] for job in ask("trial-jobs?status=RUNNING")])
    # The last two are hopeless whatever was proposed, so any assessor stops them.
    is_hopeless = place >= 4
    for epoch in range(1, N_EPOCHS + 1 - is_hopeless):
        accuracy = (0.8 + parameters["width"] / 1000) * (1 - math.exp(-epoch))
        nni.report_intermediate_result(0.01 if is_hopeless else accuracy)
        wait_until(lambda epoch=epoch: len(ask(f"metric-data/{name}")) == epoch)
    wait_until(lambda: not is_hopeless)
    nni.report_final_result(accuracy)
    wait_until(lambda: len(ask(f"metric-data/{name}")) > N_EPOCHS)


if __name__ == "__main__":
    main()
