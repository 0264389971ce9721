"""The ``dcor`` package, without the compiling that its import does.

``import dcor`` compiles two algorithms and four ufuncs. That takes most of a minute, and over ten
seconds in every later process, since numba cannot cache its closures. Only the innermost loop of
the AVL algorithm gains much: the rest is vectorised numpy. So we run the installed source as a
private copy, in which ``numba`` compiles that loop alone. The user's ``dcor`` and ``numba`` are
not touched.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from nas_surrogate._internal.extras import import_extra
from nas_surrogate.refitting.screening.compiling import compiled

_COPY = "_nas_surrogate_dcor"
_INNER_LOOP = "_dyad_update_compiled_version"
_LOCK = threading.Lock()


@functools.cache
def load_dcor() -> ModuleType:
    """A module with dcor's ``distance_stats_sqr`` and ``u_distance_stats_sqr``."""
    with _LOCK:
        try:
            module = _load("_dcor")
            if hasattr(_load("_fast_dcov_avl"), _INNER_LOOP):
                return module
        except (ImportError, OSError, AttributeError):
            pass
    # It is missing, which this explains, or laid out differently, which only costs time.
    return import_extra("dcor", extra="refit")


@functools.cache
def _load(name: str) -> ModuleType:
    package = importlib.util.find_spec("dcor")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'dcor'")
    path = Path(package.origin).with_name(f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"{_COPY}_{name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    sys.modules[spec.name] = module  # Dataclasses and numba's cache look modules up by name.
    spec.loader.exec_module(module)
    return module


def _import(
    name: str, scope: Any = None, local: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> Any:
    """The import statement, as the copy sees it."""
    if level or name.startswith("dcor."):
        return _load(name.removeprefix("dcor.")) if name else _Package()
    if name == "numba":
        return _SparingNumba()
    return builtins.__import__(name, scope, local, fromlist, level)


class _Package:
    def __getattr__(self, name: str) -> ModuleType:
        return _load(name)


class _SparingNumba:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_extra("numba", extra="refit"), name)

    def njit(self, *args: Any, **options: Any) -> Callable[[Any], Any]:
        return _compile_inner_loop

    guvectorize = njit


def _compile_inner_loop(function: Any) -> Any:
    if function.__name__ != _INNER_LOOP:
        return function
    # The name of its cache file, which must not be shared with the real dcor.
    function.__qualname__ = _COPY
    return compiled(function)
