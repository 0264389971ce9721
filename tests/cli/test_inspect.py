import json
import sys

import pytest

from nas_surrogate import catalog
from nas_surrogate.cli.main import main
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula

USER_CODE = """
from torch import nn

print("importing")

def build():
    print("building")
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4 * 6 * 6, 10))

def depthwise():
    return nn.Sequential(nn.Conv2d(3, 3, 3, groups=3))

def needs_width(width):
    return nn.Linear(width, 1)

def broken():
    raise RuntimeError("no weights\\nhere")

def script():
    raise SystemExit(0)

instance = build()
number = 3
"""
SMALL = ["user_nets:build", "--input-shape", "3x8x8"]
MACS = 4 * 3 * 3 * 3 * 6 * 6 + 4 * 6 * 6 * 10


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    (tmp_path / "user_nets.py").write_text(USER_CODE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("user_nets", None)


@pytest.fixture
def inspect(capsys):
    def run(*argv):
        assert main(["inspect", *argv, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("user_nets:build", "3x8x8"),
        ("user_nets:instance", "3,8,8"),
        ("./user_nets.py:build", "(3, 8, 8)"),
    ],
)
def test_counts_a_model_from_the_current_folder(inspect, model, shape):
    features = inspect(model, "--input-shape", shape)["features"]
    assert features["params"] == (4 * 27 + 4) + (144 * 10 + 10)
    assert features["macs"] == MACS


def test_counts_a_torchvision_model(inspect):
    pytest.importorskip("torchvision")
    result = inspect("ResNet18", "--surrogate", "universal")
    assert (result["features"]["params"], result["features"]["macs"]) == (11689512, 1814073344)
    assert result["predictions"]["universal"]["in_range"]


def test_shows_memory_and_only_the_default_prior(inspect, capsys):
    result = inspect(*SMALL)
    peak = 3 * 8 * 8 + 4 * 6 * 6
    assert list(result["predictions"]) == ["lemur-prior"]
    assert result["features"]["peak_activation_elements"] == peak
    ram = result["memory"]["ram_bytes"]
    assert peak < ram["int8"] < ram["fp32"] and ram["fp32"] > 4 * peak
    assert result["memory"]["file_bytes"]["fp32"] > 4 * result["features"]["params"]
    assert main(["inspect", *SMALL]) == 0
    assert "The activations peak in layer '0' (Conv2d)." in capsys.readouterr().out


def test_counts_with_thop(inspect):
    pytest.importorskip("thop")
    assert inspect(*SMALL, "--counter", "thop")["features"]["macs"] == MACS


def test_shows_the_catalog_and_uses_the_settings(inspect):
    predictions = inspect(*SMALL, "--all", "--lr", "0.1", "--batch", "8", "--epoch", "5")[
        "predictions"
    ]
    for_accuracy = [
        name for name, file in catalog.BUILT_IN.items() if file.startswith("surrogates/")
    ]
    assert list(predictions) == for_accuracy
    row = {"lr": 0.1, "batch": 8, "epoch": 5, "nn_total_layers": 4}
    for name in ("mnist", "universal"):
        assert [predictions[name]["value"]] == catalog.load(name).predict(row)


def test_says_when_a_prediction_is_out_of_range(inspect, capsys):
    argv = [*SMALL, "--surrogate", "mnist", "--surrogate", "universal", "--epoch", "200"]
    predictions = inspect(*argv)["predictions"]
    assert {n: p["in_range"] for n, p in predictions.items()} == {"mnist": True, "universal": False}
    assert main(["inspect", *argv]) == 0
    text = capsys.readouterr().out
    assert "epoch 200 is outside the fitted range 1 to 50" in text
    assert f"{MACS:,}" in text and "depthwise" not in text


def test_warns_of_depthwise_networks(capsys):
    assert main(["inspect", "user_nets:depthwise", "--input-shape", "3x8x8"]) == 0
    assert "unreliable on depthwise" in capsys.readouterr().out


def test_a_saved_formula_with_inputs_of_its_own(inspect):
    card = Card(name="mine", target="accuracy", direction="maximize", units="fraction")
    Formula("sqrt(`conv.k`)", card).save("mine.json")

    def predicted(*argv):
        entry = inspect(*SMALL, "--surrogate", "mine.json", *argv)["predictions"]["mine.json"]
        return entry["value"], entry["notes"]

    assert predicted("--set", "conv.k=9") == (3, [])
    assert predicted("--set", "conv.k=-1") == (None, ["undefined for these inputs"])
    assert predicted() == (None, ["not given: conv.k (use --set)"])


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["resnet81"], "resnet18"),
        (["fcn_resnet50"], "not a torchvision classifier"),
        (["user_nets.py"], "user_nets.py:build"),
        (["../user_nets:build"], "module:callable"),
        (["absent:build"], "No module named 'absent'"),
        (["user_nets:absent"], "no attribute 'absent'"),
        (["user_nets:number"], "of type int"),
        (["user_nets:needs_width"], "'width'"),
        (["user_nets:broken"], "RuntimeError: no weights here"),
        (["user_nets:script"], "SystemExit"),
        (["user_nets:build", "--input-shape", "1x8x8"], "(1, 8, 8)"),
        ([*SMALL, "--input-shape", "3x0"], "'3x0'"),
        ([*SMALL, "--lr", "nan"], "'nan'"),
        ([*SMALL, "--batch", "1.5"], "'1.5'"),
        ([*SMALL, "--set", "momentum"], "COLUMN=NUMBER"),
        ([*SMALL, "--counter", "abacus"], "'abacus'"),
        ([*SMALL, "--surrogate", "cifar10"], "cifar-10"),
    ],
)
def test_bad_input(capsys, argv, cause):
    assert main(["inspect", *argv, "--json"]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert cause in err.splitlines()[-1]
