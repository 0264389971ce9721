"""The Python in the Optuna manual runs, in order, given the two functions that a user supplies."""

import re
from pathlib import Path

import optuna
from torch import nn

PAGE = Path(__file__).parents[1] / "docs" / "optuna.md"


def build_model(trial):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, trial.suggest_int("units", 1, 1000)))


def test_the_optuna_manual(capsys):
    names = {"build_model": build_model, "train_one_epoch": lambda model, lr: lr}
    for snippet in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(snippet, names)
    assert "reason" in capsys.readouterr().out
    assert names["study"].best_params["units"] * (64 + 1) <= 50_000
    assert names["objective_for_nsga"](optuna.trial.FixedTrial({"units": 1000})) == 0
