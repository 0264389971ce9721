import numpy as np
import optuna
import pandas as pd

from tests.manual import run_page
from tests.studies import follow, rising


def test_the_refit_page(tmp_path, quick_refit):
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(0),
        pruner=optuna.pruners.NopPruner(),
        storage=f"sqlite:///{tmp_path / 'study.db'}",
    )
    study.optimize(lambda trial: follow(trial, rising(trial.suggest_float("x", 0, 1), 2)), 30)
    macs = np.geomspace(1e6, 1e8, 30).round()
    timings = pd.DataFrame({"device": "phone", "true_macs": macs, "latency_ms": 2 + macs / 1e6})
    names, output = run_page(
        "docs/refit.md",
        tmp_path,
        files={"timings.csv": timings.to_csv(index=False)},
        shorten={"time_budget=60": "n_jobs=1"},
    )
    assert "The cross-validated R² is 1.000" in output
    assert set(names["result"].surrogate.inputs) == {"x", "epoch"}
    assert "phone" in repr(names["limit"])
    assert "<math" in (tmp_path / "report.html").read_text()
