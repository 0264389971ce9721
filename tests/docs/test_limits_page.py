import pytest
from torch import nn

import nas_surrogate as ns
from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate.limits.memory import file_bytes, ram_bytes
from tests.manual import ROOT, run_page


def test_the_limits_page(tmp_path):
    supplied = {
        "build_model": lambda params: nn.Conv2d(3, params["width"], 3),
        "train": lambda model: model.out_channels,
    }
    names, output = run_page("docs/limits.md", tmp_path, names=supplied)
    widths = [trial.params["width"] for trial in names["study"].trials]
    models = {width: supplied["build_model"]({"width": width}) for width in widths}
    needs = {w: ram_bytes(ns.extract_features(m, (3, 32, 32)), "int8") for w, m in models.items()}
    assert names["winner"].value == max(w for w in widths if needs[w] <= 256_000)
    assert "bytes of exported int8 file, within" in output
    assert "The activations peak in" in output


@pytest.mark.parametrize("reference", MODELS.values(), ids=MODELS)
def test_its_figures_are_today_s(reference):
    features = ns.extract_features(reference.build(), reference.input_shape)
    page = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    assert f"| {ram_bytes(features, 'int8'):,} | {reference.arena_bytes:,} |" in page
    assert f"| {file_bytes(features, 'int8'):,} | {reference.file_bytes:,} |" in page
