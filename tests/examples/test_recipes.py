"""The scripts of docs/recipes.md, run as a user runs them."""

import importlib.util
import sys

import numpy as np
import optuna
import pytest
from sklearn.datasets import load_digits

from nas_surrogate.latency.settings import import_runtime
from nas_surrogate.optuna import explain
from tests.scripts import EXAMPLES, figure, output_of, run, start, stored

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_hugging_face_trainer(tmp_path):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(MODEL, "config.json")
    except OSError:
        pytest.skip(f"{MODEL} cannot be fetched.")
    out = output_of(start("huggingface_trainer.py", "--trials", "5", "--epochs", "3", cwd=tmp_path))
    assert figure("Best loss", out) < 0.5
    table = explain(stored(tmp_path / "trainer.db"))
    assert set(table["state"][table["decision"] == "stopped"]) == {"PRUNED"}


def test_cross_validation(tmp_path):
    out = run("cross_validation.py", cwd=tmp_path)
    assert figure("Fitted", out) < 90
    assert figure("Best accuracy", out) > 0.98


def test_a_study_that_already_exists(tmp_path):
    assert figure("Best accuracy", run("existing_study.py", cwd=tmp_path)) > 0.95
    decisions = explain(stored(tmp_path / "existing.db"))["decision"]
    assert "would be stopped" in set(decisions[8:16]) and "stopped" not in set(decisions[:16])
    assert "stopped" in set(decisions[16:])
    assert "Without dry_run" in (tmp_path / "dry-run.html").read_text(encoding="utf-8")


def test_last_months_study(tmp_path):
    out = run("earlier_study.py", cwd=tmp_path)
    assert figure("The first trial scored", out) > 0.9


def test_a_microcontroller(tmp_path):
    out = run("microcontroller.py", "--trials", "10", "--epochs", "4", cwd=tmp_path)
    assert figure("Best accuracy", out) > 0.85
    assert "bytes of exported int8 file, within the limit of 32,000" in out
    page = (tmp_path / "microcontroller.html").read_text(encoding="utf-8")
    assert "is the best that meets the limits" in page


def test_a_night_from_start_to_end(tmp_path):
    words = ["--hours", "0.003", "--max-ms", "5", "--samples", "5", "--epochs", "3"]
    out = run("overnight.py", *words, cwd=tmp_path)
    assert "winner.onnx meets the limits" in out
    assert (tmp_path / "winner.onnx").stat().st_size <= 40_000
    assert "meets the limits" in (tmp_path / "overnight.html").read_text(encoding="utf-8")

    study = stored(tmp_path / "overnight.db")
    finished = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    leaders = sorted(finished, key=lambda trial: -trial.value)[:3]
    kept = {path.name for path in (tmp_path / "weights").iterdir()}
    assert kept == {trial.user_attrs["weights"] for trial in leaders}

    session = import_runtime().InferenceSession(tmp_path / "winner.onnx")
    pixels, labels = (part[1200:] for part in load_digits(return_X_y=True))
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 1, 8, 8)
    answers = [session.run(None, {"input_0": image})[0].argmax() for image in images]
    assert np.mean(answers == labels) == pytest.approx(figure("Best accuracy", out), abs=0.03)


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
def test_ray_tune(tmp_path, monkeypatch):
    from tests.nni_experiments import run_confined

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    out = run_confined([sys.executable, EXAMPLES / "ray_tune.py", "--trials", "12"], tmp_path)
    assert figure("Best accuracy", out) > 0.9
    table = explain(stored(tmp_path / "ray.db"))
    is_stopped = table["decision"] == "stopped"
    assert set(table["state"][is_stopped]) == {"PRUNED"} and table["steps"][is_stopped].max() < 10
    assert set(table["steps"][~is_stopped]) == {10}
    assert table["steps"].sum() == figure("Ray trained", out)
    assert "Why each was cut short" in (tmp_path / "ray.html").read_text(encoding="utf-8")


def test_several_machines(tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"
    study = optuna.create_study(storage=url, study_name="mlp", direction="maximize")
    workers = [start("several_machines.py", url, "--trials", "16", cwd=tmp_path) for _ in range(2)]
    for worker in workers:
        output_of(worker)
    # Both have one seed, yet nothing runs twice but for a second look at a stopped trial.
    states = {}
    for trial in study.trials:
        states.setdefault(str(trial.params), []).append(trial.state.name)
    assert len(study.trials) >= 16
    assert all(earlier in ([], ["PRUNED"]) for *earlier, _ in states.values())
    assert "stopped" in set(explain(study)["decision"])
    assert study.best_value > 0.95
