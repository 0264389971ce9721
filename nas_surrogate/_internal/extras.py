"""Imports of optional dependencies."""

from __future__ import annotations

import importlib
import json
from types import ModuleType

_PROJECT = "nas-surrogate"


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs {_PROJECT}'s '{extra}' extra. {how_to_install(extra)}",
            name=error.name,
        ) from error
    except ImportError as error:
        # The typeguard that NNI pins imports ast.Str, which Python 3.14 removed.
        if extra == "nni" and error.name == "ast":
            raise ImportError(
                f"NNI cannot be imported on this Python: {error}. Use Python 3.13 or earlier, or "
                "override the typeguard that NNI pins: pip install --upgrade typeguard"
            ) from error
        raise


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
