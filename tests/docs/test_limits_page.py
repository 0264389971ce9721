import pytest
from torch import nn

import nas_surrogate as ns
from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate.limits.memory import file_bytes
from tests.manual import ROOT, run_page


def test_the_limits_page(tmp_path):
    supplied = {
        "build_model": lambda params: nn.Conv2d(3, params["width"], 3),
        "train": lambda model: model.out_channels,
    }
    names, output = run_page("docs/limits.md", tmp_path, names=supplied)
    widths = [trial.params["width"] for trial in names["study"].trials]
    assert names["winner"].value == max(w for w in widths if 3 * 32**2 + w * 30**2 <= 256_000)
    assert "bytes of exported int8 file, within" in output
    assert "The activations peak in" in output


@pytest.mark.parametrize("reference", MODELS.values(), ids=MODELS)
def test_its_file_sizes_are_today_s(reference):
    ours = file_bytes(ns.extract_features(reference.build(), reference.input_shape), "int8")
    assert f"| {ours:,} | {reference.file_bytes:,} |" in (ROOT / "docs/limits.md").read_text()
