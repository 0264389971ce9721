"""Wrote ``fixtures/release-1``: what a user of commit 633184e can have stored.

It uses public names only, and was run at that commit. Never run it again over those files.
"""

import json
import lzma
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import optuna
from torch import nn

import nas_surrogate as ns
from nas_surrogate.optuna import MaxTrainedTrials, SurrogatePruner, constraints_func, gate
from tests.nni_searches import SPACE, Listed, run_trials, sized
from tests.studies import follow, rising

FOLDER = Path(__file__).with_name("fixtures") / "release-1"
SHAPE = (3, 8, 8)
ROWS = 40


def cnn(width):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36 * width, 10))


def images():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 4
    return (rng.integers(0, 120, (200, 16, 16, 1)) + 20 * labels[:, None, None, None]).astype(
        np.uint8
    ), labels


def table_for(surrogate):
    ranges = surrogate.card.ranges
    table = {name: np.linspace(*ranges.get(name, (1, 9)), ROWS) for name in surrogate.inputs}
    if surrogate.kind == "grouped":
        table[surrogate.column] = next(iter(surrogate.formulas))
    return table


def objective(trial, limits=()):
    width = trial.suggest_int("width", 2, 40)
    lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)
    gate(trial, cnn(width), SHAPE, constraints=limits)
    return follow(trial, rising(0.5 + width / 100 - abs(np.log10(lr) + 2) / 10))


def _dump(name, value):
    (FOLDER / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(value)))


def _study(pruner, limits, storage=None):
    study = optuna.create_study(
        study_name="released",
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(0),
        pruner=pruner,
        storage=storage,
    )
    study.optimize(lambda trial: objective(trial, limits), n_trials=40)
    return study


def _write_studies(scratch):
    profile = ns.calibrate_device(map(cnn, range(2, 40, 5)), SHAPE, resume=scratch / "p.json")
    shutil.copy(scratch / "p.json", FOLDER / "progress.json")
    close_call = profile.predict_ms(ns.extract_features(cnn(30), SHAPE))
    limits = [
        ns.SizeConstraint(max_params=13_000),
        ns.LatencyConstraint(close_call, profile, risk=0.3),
        ns.LatencyConstraint(1e4, "sm-f926b-cpu", measure=False),
    ]
    options = {
        "max_steps": 10,
        "max_reject_rate": 0.6,
        "seed": 3,
        "finish_by": 4,
        "columns": {"batch": 64},
    }
    study = _study(SurrogatePruner(**options), limits)
    callbacks = [MaxTrainedTrials(60, max_infeasible=50), constraints_func]
    others = [SurrogatePruner("cifar-10"), SurrogatePruner(ns.load("lemur-formula"), max_steps=5)]
    _dump("study", {"study": study, "limits": limits, "callbacks": callbacks, "pruners": others})

    _study(SurrogatePruner(max_steps=10), limits[:1], f"sqlite:///{scratch}/study.db")
    (FOLDER / "study.db.xz").write_bytes(lzma.compress((scratch / "study.db").read_bytes()))
    return profile


def _write_surrogates(scratch, profile):
    os.environ["NAS_SURROGATE_CACHE"] = str(scratch)
    description = ns.describe_dataset(images())
    shutil.copytree(scratch / "measures", FOLDER / "measures")
    stored = ("formula", "trees", "device", "grouped", "dataset")
    surrogates = [ns.load(FOLDER.parent / f"{kind}-v1.json") for kind in stored]
    surrogates += [ns.load("lemur-prior"), ns.load("universal"), profile]
    surrogates.append(ns.dataset_surrogate(description))
    predictions = [surrogate.predict(table_for(surrogate)).tolist() for surrogate in surrogates]
    others = {
        "features": ns.extract_features(cnn(4), SHAPE),
        "measurement": ns.measure_latency(cnn(4), SHAPE),
        "description": description,
    }
    _dump("surrogates", dict(surrogates=surrogates, predictions=predictions, **others))


def _write_nni(scratch):
    from nas_surrogate import nni as ours

    def search():
        proposals = [{"x": (7 * n % 40) / 40, "width": 1 + 13 * n % 100} for n in range(200)]
        assessor = ours.SurrogateAssessor(max_steps=10)
        limit = ns.SizeConstraint(max_params=800)
        tuner = ours.GatedTuner(Listed(proposals), sized, None, [limit], assessor=assessor)
        tuner.update_search_space(SPACE)
        run_trials(tuner, range(8), lambda parameters: parameters["x"], assessor)
        return {"tuner": tuner, "assessor": assessor}

    links = [
        ours.SurrogateGate(SHAPE, max_steps=5),
        ours.constraint_filter([ns.SizeConstraint(max_params=800)], SHAPE),
    ]
    _dump("nni", dict(**search(), links=links))
    os.environ["NNI_CHECKPOINT_DIRECTORY"] = str(scratch / "checkpoint")
    (scratch / "checkpoint").mkdir()
    search()
    files = sorted(path for path in (scratch / "checkpoint").rglob("*") if path.is_file())
    texts = {str(path.relative_to(scratch)): path.read_text() for path in files}
    (FOLDER / "nni-checkpoint.json.xz").write_bytes(lzma.compress(json.dumps(texts).encode()))


if __name__ == "__main__":
    if any(FOLDER.iterdir()):
        sys.exit(f"{FOLDER} is not empty.")
    with tempfile.TemporaryDirectory() as folder:
        _write_surrogates(Path(folder), _write_studies(Path(folder)))
        _write_nni(Path(folder))
