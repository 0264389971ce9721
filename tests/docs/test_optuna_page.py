import json
from pathlib import Path

import optuna
import pandas as pd
from torch import nn

from tests.manual import run_page
from tests.studies import add_curves, rising


def build_model(trial):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, trial.suggest_int("units", 1, 1000)))


def record_runs(names):
    curves = [rising(0.3 + run / 20, n_steps=3) for run in range(10)]
    add_curves(optuna.create_study(storage="sqlite:///study.db", direction="maximize"), curves)
    rows = [(run, *report) for run, curve in enumerate(curves) for report in enumerate(curve)]
    pd.DataFrame(rows, columns=["run", "epoch", "accuracy"]).to_csv("curves.csv", index=False)


def test_the_optuna_page(tmp_path):
    names, output = run_page(
        "docs/optuna.md",
        tmp_path,
        names={"build_model": build_model, "train_one_epoch": lambda model, lr: lr},
        before={"nas-surrogate replay": record_runs},
        shorten={
            "nas-surrogate replay": "nas-surrogate replay --seeds 2",
            "create_study(": "create_study(sampler=optuna.samplers.TPESampler(seed=0), ",
        },
    )
    assert "within the limit of 50,000" in output
    assert names["study"].best_params["units"] * (64 + 1) <= 50_000
    assert names["objective_for_nsga"](optuna.trial.FixedTrial({"units": 1000})) == 0
    assert Path(tmp_path, "replay.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(output[output.index("\n{\n") :])
