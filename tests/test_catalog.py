import subprocess
import sys
from pathlib import Path

import pytest

from nas_surrogate import catalog, load


@pytest.mark.parametrize("name", ["cifar10", "missing.json", "", ".", "x" * 5000], ids=len)
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match="neither a file nor a built-in") as raised:
        load(name)
    assert all(known in str(raised.value) for known in catalog.BUILT_IN)


def test_only_names_and_paths_are_accepted():
    with pytest.raises(TypeError, match="None"):
        load(None)


def test_a_name_wins_over_a_file_unless_spelled_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load("svhn").save("mnist")
    names = [load(given).card.name for given in ("mnist", "./mnist", Path("mnist"))]
    assert names == ["mnist", "svhn", "svhn"]


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    load("svhn").save("~/f.json")
    assert load("~/f.json").card == load(tmp_path / "f.json").card


def test_loading_and_predicting_import_nothing_heavy():
    script = """
import sys
from nas_surrogate import catalog
for name in catalog.BUILT_IN:
    surrogate = catalog.load(name)
    surrogate.predict(dict.fromkeys(surrogate.inputs, 2.0))
    str(surrogate)
print(sorted({"pandas", "sympy", "torch", "sklearn", "optuna"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
