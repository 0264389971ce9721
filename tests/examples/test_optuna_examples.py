import sys

import pytest

from nas_surrogate.optuna import explain
from tests.scripts import figure, output_of, run, start, stored


def test_cnn_search(tmp_path):
    assert figure("Best accuracy", run("cnn_search.py", "6", cwd=tmp_path)) > 0.8


@pytest.mark.parametrize("kind", ["pruner", "sampler"])
def test_the_optunahub_packages_load_and_search(tmp_path, kind):
    example = f"../integrations/optunahub/package/{kind}s/nas_surrogate_{kind}/example.py"
    assert figure("Best accuracy", run(example, cwd=tmp_path)) > 0.8


@pytest.mark.parametrize(("n_devices", "n_trials"), [(1, 12), (2, 5)])
def test_lightning(tmp_path, monkeypatch, n_devices, n_trials):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    words = ["--devices", str(n_devices), "--trials", str(n_trials)]
    out = output_of(start("lightning_search.py", *words, cwd=tmp_path))
    assert figure("Best accuracy", out) > 0.5
    table = explain(stored(tmp_path / "lightning.db"))
    stopped = table[table["decision"] == "stopped"]
    assert len(stopped) and set(stopped["state"]) == {"PRUNED"} and stopped["steps"].max() < 5
    assert set(table["steps"][table["decision"].isin(["rejected", "infeasible"])]) == {0}
