"""What an install declares, and how a missing extra says to add it."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from nas_surrogate._internal.imports import import_extra

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {
    "PIL": "pillow",
    "charset_normalizer": "charset-normalizer",
    "sklearn": "scikit-learn",
    "time_machine": "time-machine",
    "yaml": "pyyaml",
}


def _nodes():
    for path in (ROOT / "nas_surrogate").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def _names(requirements):
    return {re.split(r"[^\w-]", requirement)[0] for requirement in requirements}


def test_every_imported_package_is_declared():
    modules = set()
    for node in _nodes():
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    modules -= {"nas_surrogate", *sys.stdlib_module_names}
    extras = [own for name, own in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = _names(PROJECT["dependencies"]).union(*map(_names, extras))

    assert "numpy" in modules
    assert {DISTRIBUTIONS.get(module, module) for module in modules} <= declared


def test_all_repeats_the_nni_extra():
    extras = PROJECT["optional-dependencies"]

    assert [one.partition(";")[0] for one in extras["all"][1:]] == extras["nni"]


@pytest.mark.parametrize(
    ("system", "machine", "python", "missing"),
    [
        ("linux", "x86_64", (3, 11), set()),
        ("win32", "AMD64", (3, 13), set()),
        ("darwin", "arm64", (3, 11), {"nni"}),
        ("linux", "x86_64", (3, 14), {"nni"}),
        ("darwin", "x86_64", (3, 11), {"pyoperon"}),
        ("linux", "aarch64", (3, 11), {"nni", "pyoperon"}),
    ],
)
def test_what_all_leaves_out_on_a_platform_is_what_has_no_build(system, machine, python, missing):
    extras = PROJECT["optional-dependencies"]
    there = {"sys_platform": system, "platform_machine": machine}
    there["python_version"] = "{}.{}".format(*python)
    wanted = map(Requirement, extras["all"] + extras["refit"])
    installed = {one.name for one in wanted if not one.marker or one.marker.evaluate(there)}
    assert {"nni", "pyoperon"} - installed == missing


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("import absent_package", ModuleNotFoundError, "'absent_package'"),
        ("from ast import Removed", ImportError, "cannot import name 'Removed'"),
    ],
)
def test_a_missing_extra_names_the_cause_and_the_cure(source, kind, cause, tmp_path, monkeypatch):
    (tmp_path / "incomplete.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(kind, match=rf'{cause}.*pip install "\.\[nni\]".*docs/install.md'):
        import_extra("incomplete", extra="nni")
