"""A latency limit on OpenVINO, through a timer of your own. Needs ``pip install openvino``.

The timer is all that knows the runtime, so one for LiteRT, TensorRT or a board has the same form.
"""

from __future__ import annotations

import argparse
import io
import statistics
import sys
import time
import warnings

import optuna
import torch
from torch import Tensor, nn

import nas_surrogate as ns
from nas_surrogate.optuna import gate

SHAPE = (3, 32, 32)


def time_on_openvino(model: nn.Module, example: Tensor) -> float:
    """The median ms of one run on one CPU thread."""
    # OpenVINO reports its own import to Intel, unless this package is missing.
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), file, dynamo=False)
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(file.getvalue()), "CPU", {"INFERENCE_NUM_THREADS": 1}
    )
    request, inputs = compiled.create_infer_request(), [example.numpy()]
    seconds = []
    for _ in range(60):
        start = time.perf_counter()
        request.infer(inputs)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[10:])


def build_model(trial: optuna.Trial) -> nn.Module:
    layers: list[nn.Module] = []
    n_in = SHAPE[0]
    for index in range(3):
        width = trial.suggest_int(f"width_{index}", 8, 96)
        layers += [nn.Conv2d(n_in, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        n_in = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(n_in * 16, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20, help="models timed to calibrate")
    parser.add_argument("--trials", type=int, default=60)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    space = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    samples = [build_model(space.ask()) for _ in range(args.samples)]
    profile = ns.calibrate_device(samples, SHAPE, timer=time_on_openvino)
    max_ms = statistics.median(profile.predict_ms(ns.extract_features(m, SHAPE)) for m in samples)
    limit = ns.LatencyConstraint(max_ms, profile, timer=time_on_openvino)
    reasons = []

    def objective(trial: optuna.Trial) -> float:
        decision = gate(
            trial, build_model(trial), SHAPE, constraints=[limit], prune_infeasible=False
        )
        reasons.append(decision.reason)
        # The largest model that fits. A real search would train a feasible one here.
        return decision.features.params if decision.feasible else 0

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(1))
    study.optimize(objective, n_trials=args.trials)
    best = max(study.trials, key=lambda trial: trial.value)
    print(
        f"OpenVINO timed {sum('measured' in one for one in reasons)} of {len(reasons)} candidates."
    )
    print(f"The largest within {max_ms:.3g} ms has {best.value:,.0f} parameters: {best.params}")


if __name__ == "__main__":
    main()
