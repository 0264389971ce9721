import optuna
import pytest
from torch import nn

import nas_surrogate as ns
from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate.limits.constraints import file_bytes
from tests.manual import ROOT, run_page


def test_the_limits_page(tmp_path):
    models = iter([nn.Conv2d(3, 256, 3), nn.Conv2d(3, 512, 3)])
    supplied = {"build_model": lambda trial: next(models)}
    names, output = run_page("docs/limits.md", tmp_path, names=supplied)
    study = optuna.create_study()
    names["objective"](study.ask())
    with pytest.raises(optuna.TrialPruned, match="463,872 bytes of RAM in int8, over"):
        names["objective"](study.ask())
    assert "The activations peak in" in output


@pytest.mark.parametrize("reference", MODELS.values(), ids=MODELS)
def test_its_file_sizes_are_today_s(reference):
    ours = file_bytes(ns.extract_features(reference.build(), reference.input_shape), "int8")
    assert f"| {ours:,} | {reference.file_bytes:,} |" in (ROOT / "docs/limits.md").read_text()
