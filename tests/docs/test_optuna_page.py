import json
from pathlib import Path

import optuna
import pandas as pd
from torch import nn

from tests.manual import run_page
from tests.studies import add_curves, rising


def build_model(params):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, params["units"]))


def record_runs(names):
    curves = [rising(0.3 + run / 20, n_steps=3) for run in range(10)]
    add_curves(optuna.create_study(storage="sqlite:///study.db", direction="maximize"), curves)
    rows = [(run, *report) for run, curve in enumerate(curves) for report in enumerate(curve)]
    pd.DataFrame(rows, columns=["run", "epoch", "accuracy"]).to_csv("curves.csv", index=False)


def store_study(names):
    optuna.copy_study(
        from_study_name=names["study"].study_name,
        from_storage=names["study"]._storage,
        to_storage="sqlite:///last_month.db",
    )


def test_the_optuna_page(tmp_path):
    names, output = run_page(
        "docs/optuna.md",
        tmp_path,
        names={"build_model": build_model, "train_one_epoch": lambda model, lr: lr},
        before={"nas-surrogate replay": record_runs, "last_month.db": store_study},
        shorten={
            "nas-surrogate replay": "nas-surrogate replay --seeds 2",
            "timeout=8 * 3600": "n_trials=6",
        },
    )
    assert "within the limit of 50,000" in output
    assert names["study"].best_params["units"] * (64 + 1) <= 50_000
    assert names["timed"].best_params["units"] * (64 + 1) <= 50_000
    assert all("ns_curve" in trial.user_attrs for trial in names["front"].best_trials)
    assert names["objective_for_nsga"](optuna.trial.FixedTrial({"units": 1000})) == 0
    assert Path(tmp_path, "replay.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(output[output.index("\n{\n") :])
