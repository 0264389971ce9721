from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency import measure, timing
from tests.manual import run_page

SEARCH = """
from torch import nn

def samples():
    return [nn.Conv2d(3, width, 3) for width in (8, 32, 128)]
"""
TIMINGS = """macs,params,layers,height,width,ms
1e6,1e4,4,32,32,0.5
4e6,3e4,6,32,32,1.4
9e6,2e4,5,64,64,3.1
"""


@pytest.mark.filterwarnings("ignore:The machine was busy", "ignore:This model is out of range")
def test_the_latency_page(tmp_path, monkeypatch):
    models = [nn.Conv2d(3, width, 3) for width in (8, 32, 128)]
    # The real probes take minutes, and precise timings are not the point here.
    monkeypatch.setattr(measure, "built_in_probes", lambda: [(m, (3, 32, 32)) for m in models])
    monkeypatch.setattr(timing, "_N_ROUNDS", 3)
    names, output = run_page(
        "docs/latency.md",
        tmp_path,
        names={
            "build_model": lambda trial: models[0],
            "model": models[1],
            "sample_models": models,
            "loader": [(torch.rand(4, 3, 32, 32), torch.zeros(4))],
        },
        files={"search.py": SEARCH, "timings.csv": TIMINGS},
    )
    trial = optuna.create_study().ask()
    names["objective"](trial)
    assert "within the limit of 5 ms" in trial.user_attrs["ns_decision"]
    assert names["file"].file_bytes == Path(tmp_path, "winner.onnx").stat().st_size
    assert names["on_board"].profile.settings.provider == "timer"
    assert names["result"].ms > 0 and "held_out_median_error" in output
    assert ns.load(Path(tmp_path, "board.json")).settings.threads == 1
