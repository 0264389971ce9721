"""What an install declares, and how a missing extra says to add it."""

import ast
import json
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from nas_surrogate._internal import imports
from nas_surrogate._internal.imports import import_extra

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {
    "PIL": "pillow",
    "charset_normalizer": "charset-normalizer",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
WHEEL = "file:///wheels/nas_surrogate-0.1.0-py3-none-any.whl"
FROM_FOLDER = 'In the folder that you installed from, run: pip install ".[plot]"'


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
def test_what_all_leaves_out_on_a_platform_says_why(system, machine, python, missing, monkeypatch):
    extras = PROJECT["optional-dependencies"]
    there = {"sys_platform": system, "platform_machine": machine}
    there["python_version"] = "{}.{}".format(*python)
    wanted = map(Requirement, extras["all"] + extras["refit"])
    installed = {one.name for one in wanted if not one.marker or one.marker.evaluate(there)}
    assert {"nni", "pyoperon"} - installed == missing

    monkeypatch.setattr(imports, "sys", SimpleNamespace(platform=system, version_info=python))
    monkeypatch.setattr("platform.machine", lambda: machine)
    for package in ("nni", "pyoperon"):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(ModuleNotFoundError) as caught:
            import_extra(package, extra="all")
        causes = (f"no build for {system} on {machine}", "Use Python 3.13")
        assert any(cause in str(caught.value) for cause in causes) == (package in missing)
        assert ("pip install" in str(caught.value)) == (package not in missing)


@pytest.mark.parametrize(
    ("origin", "advice"),
    [
        (None, FROM_FOLDER),
        ({"url": "file:///clone", "dir_info": {"editable": True}}, FROM_FOLDER),
        ({"url": WHEEL, "archive_info": {}}, f'Run: pip install "nas-surrogate[plot] @ {WHEEL}"'),
        (
            {"url": "file:///clone", "vcs_info": {"vcs": "git", "commit_id": "0a1b"}},
            'Run: pip install "nas-surrogate[plot] @ git+file:///clone@0a1b"',
        ),
    ],
)
def test_a_missing_extra_names_the_command_for_this_install(origin, advice, tmp_path, monkeypatch):
    record = tmp_path / "nas_surrogate-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: nas-surrogate\nVersion: 0.1.0\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(ModuleNotFoundError, match="'absent_package'") as caught:
        import_extra("absent_package", extra="plot")

    assert str(caught.value).endswith(advice)
    assert caught.value.name == "absent_package"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from ast import Removed", "upgrade typeguard$"),
        ("from os import removed", "^cannot import"),
    ],
)
def test_only_nni_on_too_new_a_python_is_sent_to_typeguard(source, message, tmp_path, monkeypatch):
    (tmp_path / "outdated.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(ImportError, match=message):
        import_extra("outdated", extra="nni")
