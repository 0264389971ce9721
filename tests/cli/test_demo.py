import json

import numpy as np
import pytest
from PIL import Image

from nas_surrogate.cli.main import main


@pytest.fixture(autouse=True)
def in_a_folder_for_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_really_trains_on_digits_beside_optunas_pruner(tmp_path, capsys):
    assert main(["demo", "--trials", "16", "--epochs", "3", "--compare", "--json"]) == 0
    result = json.loads((output := capsys.readouterr()).out)
    searches = result["searches"]
    ours, median = searches["surrogate"], searches["median"]
    assert ours["best"]["accuracy"] > 0.5
    # A second look is no further trial to have trained to the end.
    n_second_looks, rest = divmod(16 * 3 - ours["epochs_spent"] - ours["epochs_avoided"], 3)
    assert rest == 0 and (n_second_looks > 0) == (result["saved"]["repeated"] > 0)
    assert f" {ours['epochs_avoided']} of " in result["saved"]["summary"][0]
    assert "trial/s" not in output.err
    assert ours["n_rejected"] + ours["n_stopped"] + ours["n_finished"] == 16
    assert ours["epochs_spent"] < median["epochs_spent"]
    assert median["n_rejected"] == 0
    page = (tmp_path / "demo-report.html").read_text(encoding="utf-8")
    assert f"Trial {ours['best']['trial']} is the best" in page


@pytest.mark.parametrize("form", ["npz", "folder"])
def test_takes_the_users_images(tmp_path, capsys, form):
    labels = np.arange(24) % 2
    images = np.random.default_rng(0).integers(0, 255, (24, 5, 7, 3), dtype=np.uint8)
    source = tmp_path / "images.npz"
    np.savez(source, x=images, y=labels)
    if form == "folder":
        source = tmp_path / "classes"
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (source / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(source / str(label) / f"{index}.png")
    assert main(["demo", "--data", str(source), "--trials", "5", "--epochs", "2"]) == 0
    out = capsys.readouterr().out
    assert "24 images of 3x5x7, 2 classes" in out
    assert "Best model: trial" in out
    assert "saved" in out.partition("Open it in a browser.")[2]


@pytest.mark.parametrize("words", [["--trials", "2"], ["--epochs", "0"], ["--data", "none.npz"]])
def test_bad_input_is_named(capsys, words):
    assert main(["demo", *words]) == 2
    assert words[1] in capsys.readouterr().err
