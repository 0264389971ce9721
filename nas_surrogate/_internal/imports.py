"""Imports that can fail: optional dependencies, and what a user names as ``module:callable``."""

from __future__ import annotations

import functools
import importlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_PROJECT = "nas-surrogate"
# The systems and processors that these have wheels for. The markers in pyproject.toml agree.
_BUILT_FOR = {
    "nni": {("linux", "x86_64"), ("darwin", "x86_64"), ("win32", "AMD64")},
    "pyoperon": {("linux", "x86_64"), ("darwin", "arm64"), ("win32", "AMD64")},
}


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says how to install it, or why one cannot."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        cure = why_unavailable(module.partition(".")[0]) or (
            f"This needs {_PROJECT}'s '{extra}' extra. {how_to_install(extra)}"
        )
        raise ModuleNotFoundError(f"{error}. {cure}", name=error.name) from error
    except ImportError as error:
        # The typeguard that NNI pins imports ast.Str, which Python 3.14 removed.
        if extra == "nni" and error.name == "ast":
            raise ImportError(
                f"NNI cannot be imported on this Python: {error}. Use Python 3.13 or earlier, or "
                "override the typeguard that NNI pins: pip install --upgrade typeguard"
            ) from error
        raise


def why_unavailable(package: str) -> str | None:
    """A sentence, with no full stop, if no extra can install this package here."""
    builds = _BUILT_FOR.get(package)
    if builds and (sys.platform, platform.machine()) not in builds:
        others = ", ".join(f"{system} on {machine}" for system, machine in sorted(builds))
        return f"{package} has no build for {sys.platform} on {platform.machine()}, only {others}"
    if package == "nni" and sys.version_info >= (3, 14):
        return "NNI cannot be imported on this Python. Use Python 3.13 or earlier"
    return None


def how_to_install(extra: str) -> str:
    """A sentence, with no full stop, that ends in the command that adds an extra to this install.

    It never gives the project's bare name, under which an index may hold a stranger's package.
    """
    if url := _installed_url():
        return f'Run: pip install "{_PROJECT}[{extra}] @ {url}"'
    return f'In the folder that you installed from, run: pip install ".[{extra}]"'


def _installed_url() -> str | None:
    """The repository or archive that the installer recorded, as in PEP 610. None for a folder."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution(_PROJECT).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    if repository := origin.get("vcs_info"):
        return f"{repository['vcs']}+{origin['url']}@{repository['commit_id']}"
    return origin["url"] if "archive_info" in origin else None


def import_object(spec: str) -> Any:
    """What ``module:name`` stands for. The module may also be spelled as a relative path."""
    module_name, _, attribute = spec.rpartition(":")
    module_name = re.sub(r"[/\\]", ".", os.path.normpath(module_name).removesuffix(".py"))
    if module_name.startswith(".") or not attribute:
        raise ValueError(
            f"Cannot import {spec!r}. Write module:callable, such as models.cnn:build, "
            "and run the command in a folder from which that module can be imported."
        )
    with users_code(f"Importing {spec} from {os.getcwd()}"):
        found = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module_name)
        )
    return found


@contextmanager
def importable(folder: str) -> Iterator[None]:
    """Unlike ``python -m``, an installed command does not search the current folder."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Whatever the user's code raises, even a script's ``sys.exit``, is bad input to us."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{doing} failed with {type(error).__name__}: {error}") from error
