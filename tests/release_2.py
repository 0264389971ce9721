"""Wrote ``fixtures/release-2``: what a user of commit 5f8647e can have stored that is new in it.

It uses public names only, and was run at that commit. Never run it again over those files.
"""

import lzma
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import optuna

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate
from tests.nni_searches import SPACE, run_trials, sized
from tests.release_1 import SHAPE, cnn
from tests.studies import follow, rising

FOLDER = Path(__file__).with_name("fixtures") / "release-2"
MAX_WIDTH = 30
# As many parameters as that width has.
SIZE = ns.SizeConstraint(max_params=388 * MAX_WIDTH + 10)
OPTIONS = {"max_steps": 10, "mode": "fast", "seed": 3, "finish_by": 4, "n_warmup_steps": 1}


def build(params):
    return cnn(params["width"])


def time_on_board(model, example):
    return 0.1 + model[0].out_channels / 100


def objective(trial, limits=()):
    width = trial.suggest_int("width", 2, 40)
    lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)
    gate(trial, cnn(width), SHAPE, constraints=limits)
    return follow(trial, rising(0.5 + width / 100 - abs(np.log10(lr) + 2) / 10))


def _dump(name, data):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(data))


def _earlier():
    sampler = optuna.samplers.RandomSampler(0)
    study = optuna.create_study(study_name="earlier", direction="maximize", sampler=sampler)
    study.optimize(objective, n_trials=40)
    return study


def _write_study(earlier):
    limits = [SIZE, ns.MemoryConstraint(500_000, 256_000, precision="int8", ram_factor=1.5)]
    study = optuna.create_study(
        direction="maximize",
        sampler=SurrogateSampler(build, SHAPE, constraints=limits, history=earlier, seed=1),
        pruner=SurrogatePruner(**OPTIONS, columns={"batch": 64, "nn_total_layers": 9}),
    )
    study.optimize(lambda trial: objective(trial, limits), n_trials=20)
    pruners = [SurrogatePruner(FOLDER / "refit.json", history=earlier, align="report")]
    _dump("study.pickle", pickle.dumps({"study": study, "limits": limits, "pruners": pruners}))


def _write_measurements(scratch):
    models = [cnn(width) for width in range(2, 40, 3)]
    timings = [time_on_board(model, None) for model in models]
    profile = ns.calibrate_device(models, SHAPE, timings=timings, name="board")
    profile.save(FOLDER / "board.json")
    limit = ns.LatencyConstraint(0.301, FOLDER / "board.json", timer=time_on_board)
    study = optuna.create_study(
        study_name="measured",
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(0),
        storage=f"sqlite:///{scratch}/study.db",
    )
    for width in (20, 21, 10):
        study.enqueue_trial({"width": width, "lr": 0.01})
    study.optimize(lambda trial: objective(trial, limit), n_trials=6)
    tighter = ns.LatencyConstraint(0.25, FOLDER / "board.json", timer=time_on_board)
    best_trial(study, tighter, build_model=build, input_shape=SHAPE)
    _dump("measured.db", (scratch / "study.db").read_bytes())


def _write_nni(earlier):
    from nas_surrogate.nni import SurrogateAssessor, SurrogateGate, SurrogateTuner

    assessor = SurrogateAssessor(**OPTIONS)
    tuner = SurrogateTuner(
        "maximize", sized, None, {"max_params": 800}, history=earlier, seed=1, assessor=assessor
    )
    tuner.update_search_space(SPACE)
    run_trials(tuner, range(8), lambda parameters: parameters["x"], assessor)
    stored = {"tuner": tuner, "assessor": assessor, "gate": SurrogateGate(SHAPE, seed=3)}
    _dump("nni.pickle", pickle.dumps(stored))


def write():
    if any(FOLDER.iterdir()):
        sys.exit(f"{FOLDER} is not empty.")
    earlier = _earlier()
    ns.refit(earlier, n_jobs=1, time_budget=3).surrogate.save(FOLDER / "refit.json")
    _write_study(earlier)
    _write_nni(earlier)
    with tempfile.TemporaryDirectory() as folder:
        _write_measurements(Path(folder))
