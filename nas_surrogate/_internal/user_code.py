"""Importing and running what a user names as ``module:callable``, in a command or a config."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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
