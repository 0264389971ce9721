"""The scripts of docs/recipes.md, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

from nas_surrogate.optuna import explain

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def start(script, *words, cwd):
    command = [sys.executable, EXAMPLES / script, *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, text=True, **pipes)


def output_of(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    assert "could not decide" not in err
    return out


def figure(label, out):
    return float(re.search(rf"{label} ([\d.]+)", out)[1])


def stored(path):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{path}")


def test_hugging_face_trainer(tmp_path):
    fetch = "import huggingface_hub as h, sys; h.hf_hub_download(sys.argv[1], 'config.json')"
    if subprocess.run([sys.executable, "-c", fetch, MODEL], capture_output=True).returncode:
        pytest.skip(f"{MODEL} cannot be fetched.")
    out = output_of(start("huggingface_trainer.py", "--trials", "5", "--epochs", "3", cwd=tmp_path))
    assert figure("Best loss", out) < 0.5
    table = explain(stored(tmp_path / "trainer.db"))
    assert set(table["state"][table["decision"] == "stopped"]) == {"PRUNED"}


def test_cross_validation(tmp_path):
    out = output_of(start("cross_validation.py", cwd=tmp_path))
    assert figure("Fitted", out) < 90
    assert figure("Best accuracy", out) > 0.98


def test_a_study_that_already_exists(tmp_path):
    assert figure("Best accuracy", output_of(start("existing_study.py", cwd=tmp_path))) > 0.95
    decisions = explain(stored(tmp_path / "existing.db"))["decision"]
    assert "would be stopped" in set(decisions[8:16]) and "stopped" not in set(decisions[:16])
    assert "stopped" in set(decisions[16:])
    assert "Without dry_run" in (tmp_path / "dry-run.html").read_text(encoding="utf-8")


def test_last_months_study(tmp_path):
    out = output_of(start("earlier_study.py", cwd=tmp_path))
    assert figure("The first trial scored", out) > 0.9


def test_a_microcontroller(tmp_path):
    out = output_of(start("microcontroller.py", "--trials", "10", "--epochs", "4", cwd=tmp_path))
    assert figure("Best accuracy", out) > 0.85
    assert "bytes of exported int8 file, within the limit of 16,000" in out
    page = (tmp_path / "microcontroller.html").read_text(encoding="utf-8")
    assert "is the best that meets the limits" in page


def test_several_machines(tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"
    study = optuna.create_study(storage=url, study_name="mlp", direction="maximize")
    workers = [start("several_machines.py", url, "--trials", "16", cwd=tmp_path) for _ in range(2)]
    for worker in workers:
        output_of(worker)
    assert len({str(trial.params) for trial in study.trials}) >= 16
    assert "stopped" in set(explain(study)["decision"])
    assert study.best_value > 0.95
