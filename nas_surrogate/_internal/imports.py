"""Imports that can fail: optional dependencies, and what a user names as ``module:callable``."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise type(error)(f"{error}. {how_to_install(extra)}", name=error.name) from error


def how_to_install(extra: str) -> str:
    """Advice without the project's bare name, under which an index may hold another package."""
    return (
        f'This needs nas-surrogate\'s {extra!r} extra. In a clone, run: pip install ".[{extra}]" '
        "(its docs/install.md has the command for a git URL, and the platforms that lack an extra)."
    )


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


def import_and_call(spec: str) -> Any:
    """What ``module:name`` stands for or, if that is a function or a class, what it returns."""
    found = import_object(spec)
    is_model = hasattr(found, "forward") and not isinstance(found, type)
    with users_code(f"Calling {spec} with no arguments"):
        return found() if callable(found) and not is_model else found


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
