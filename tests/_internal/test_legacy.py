"""The table by which old pickles find moved classes. ``test_release_1`` opens real ones."""

import importlib
import pickle
import sys

import pytest

from nas_surrogate._internal.legacy import _ALIASES, Retired

ENTRIES = [(old, name, new) for old, names in _ALIASES.items() for name, new in names.items()]


def unpickle_class(module, name):
    return pickle.loads(f"cnas_surrogate.{module}\n{name}\n.".encode())


@pytest.mark.parametrize(("module", "name", "place"), ENTRIES)
def test_each_former_name_leads_to_where_the_class_is_defined(module, name, place):
    if module.startswith("nni.") or (place or "").startswith("nni."):
        pytest.importorskip("nni")
    found = unpickle_class(module, name)
    expected = [place] if place else ["_internal.legacy:Retired", f"{module}:{name}"]
    assert f"{found.__module__}:{found.__qualname__}".removeprefix("nas_surrogate.") in expected


def test_an_object_whose_class_is_gone_keeps_its_state():
    stream = b"cnas_surrogate.accuracy.leaf_tables\nLeafTables\n)\x81}Vdepth\nI3\nsb."
    retired = pickle.loads(stream)
    assert type(retired) is Retired and vars(retired) == {"depth": 3}


@pytest.mark.parametrize(
    "module", ["nas_surrogate.absent", "nas_surrogate.accuracy.tree", "accuracy.trees"]
)
def test_no_other_module_is_made_up(module):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(module)


def test_no_other_name_is_made_up():
    with pytest.raises(AttributeError, match="Absent"):
        unpickle_class("accuracy.trees", "Absent")


def test_a_former_module_does_not_hide_a_real_one(tmp_path, monkeypatch):
    (tmp_path / "grouped.py").write_text("is_real = True")
    monkeypatch.setattr("nas_surrogate.formula.__path__", [str(tmp_path)])
    name = "nas_surrogate.formula.grouped"
    monkeypatch.delitem(sys.modules, name, raising=False)
    try:
        assert importlib.import_module(name).is_real
    finally:
        del sys.modules[name]
