import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

import nas_surrogate as ns
from nas_surrogate.cli import dataset as command
from nas_surrogate.cli.main import main


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NAS_SURROGATE_CACHE", str(tmp_path / "cache"))
    digits = load_digits()
    np.savez("digits.npz", x=digits.images[:300], y=digits.target[:300])


def run_json(capsys, *words):
    assert main(["dataset", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_cost_follows_from_a_given_training_time(capsys):
    result = run_json(capsys, "digits.npz", "--train-seconds", "50", "--out", "digits.json")
    figures, stage1_s = result["cost"], sum(result["seconds"].values())
    assert len(result["measures"]) == 15 and set(result["measures"]) < set(result["seconds"])
    assert figures["break_even_k"] == pytest.approx(stage1_s / 50)
    assert figures["training_s"] == 50 and "speed" not in json.dumps(result)
    assert ns.load("digits.json").dataset.baseline == result["baseline"]


def test_the_text_has_each_measure_and_a_measured_training_time(capsys, monkeypatch):
    monkeypatch.setattr(command, "_TIMING_S", 0.01)
    first = run_json(capsys, "digits.npz")
    assert first["cost"]["is_training_measured"] and not first["is_cached"]
    assert main(["dataset", "digits.npz"]) == 0
    text = capsys.readouterr().out
    assert all(name in text for name in first["measures"])
    assert all(words in text for words in ("% of one", "from the cache"))
    assert "speed" not in text.lower()


def test_a_dataset_in_the_users_code(capsys, tmp_path):
    (tmp_path / "my_images.py").write_text(
        "import numpy\ndef train():\n    return tuple(numpy.load('digits.npz').values())\nn = 3\n"
    )
    options = "--train-seconds", "1", "--no-cache"
    assert run_json(capsys, "my_images:train", *options)["n_images"] == 300
    assert not (tmp_path / "cache").exists()
    assert main(["dataset", "my_images:n"]) == 2
    assert "got a int" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.npz"], "'missing.npz' is not a file"),
        (["."], "no subfolder with images"),
        (["digits.npz", "--train-seconds", "0"], "positive number"),
        (["digits.npz", "--out", "nowhere/digits.json"], "nowhere"),
        (["digits.npz", "--out", "digits.npz"], "is one of the sources"),
    ],
)
def test_bad_input_exits_with_2(capsys, words, cause):
    assert main(["dataset", *words]) == 2
    assert cause in capsys.readouterr().err
