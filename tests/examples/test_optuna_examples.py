import re
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

from nas_surrogate.optuna import explain

ROOT = Path(__file__).parents[2]


def best_accuracy(script, *words, cwd):
    command = [sys.executable, str(ROOT / script), *words]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert "could not decide" not in done.stderr
    return float(re.search(r"Best accuracy ([\d.]+)", done.stdout)[1])


def test_cnn_search(tmp_path):
    assert best_accuracy("examples/cnn_search.py", "6", cwd=tmp_path) > 0.8


@pytest.mark.parametrize("kind", ["pruner", "sampler"])
def test_the_optunahub_packages_load_and_search(tmp_path, kind):
    example = f"integrations/optunahub/package/{kind}s/nas_surrogate_{kind}/example.py"
    assert best_accuracy(example, cwd=tmp_path) > 0.8


@pytest.mark.parametrize(("n_devices", "n_trials"), [(1, 12), (2, 5)])
def test_lightning(tmp_path, monkeypatch, n_devices, n_trials):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    words = ["--devices", str(n_devices), "--trials", str(n_trials)]
    assert best_accuracy("examples/lightning_search.py", *words, cwd=tmp_path) > 0.5
    table = explain(
        optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/lightning.db")
    )
    stopped = table[table["decision"] == "stopped"]
    assert len(stopped) and set(stopped["state"]) == {"PRUNED"} and stopped["steps"].max() < 5
    assert set(table["steps"][table["decision"].isin(["rejected", "infeasible"])]) == {0}
