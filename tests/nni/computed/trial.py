"""A trial whose curve is computed, so that it starts without torch."""

import math
import time

import nni

from nas_surrogate import Features
from nas_surrogate.nni import report

N_EPOCHS = 6


def build_model(parameters):
    return Features(params=10 * parameters["width"], macs=1000)


if __name__ == "__main__":
    parameters = nni.get_next_parameter()
    for epoch in range(1, N_EPOCHS + 1):
        loss = parameters["floor"] + math.exp(-epoch)
        if parameters["width"] % 2:
            report({"default": loss, "epoch": epoch}, build_model(parameters))
        else:
            nni.report_intermediate_result(loss)
        # A hopeless trial waits to be killed, however busy the machine is.
        time.sleep(120 if parameters["floor"] > 5 and epoch == 3 else 0.05)
    nni.report_final_result(loss)
