import optuna
from torch import nn

from tests.manual import run_page


def test_the_readme(tmp_path):
    trial = optuna.create_study().ask()
    model = nn.Conv2d(3, 4, 3)
    run_page(
        "README.md",
        tmp_path,
        names={"optuna": optuna, "trial": trial, "model": model, "epochs": 10},
        shorten={"nas-surrogate demo": "nas-surrogate demo --trials 5 --epochs 1"},
    )
    assert trial.user_attrs["ns_decision"].startswith("passed")
