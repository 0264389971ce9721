import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from torch import nn

import nas_surrogate as ns
from nas_surrogate.cli import dataset as command
from tests.manual import run_page


def write_data(names):
    digits = load_digits()
    np.savez("images.npz", x=digits.images[:300], y=digits.target[:300])
    trials = {"lr": [0.001, 0.003, 0.01, 0.03, 0.1], "accuracy": [20, 35, 55, 60, 58]}
    pd.DataFrame(trials).to_csv("trials.csv", index=False)


@pytest.mark.filterwarnings("ignore:This data is unlike")
def test_the_datasets_page(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_SURROGATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "_TIMING_S", 0.01)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    _, output = run_page(
        "docs/datasets.md",
        tmp_path,
        names={"model": model},
        before={"describe_dataset": write_data},
    )
    assert "% of one" in output and "from 5 trials" in output
    assert 45 < ns.load(tmp_path / "updated.json").predict({"lr": 0.03}).item() < 70
