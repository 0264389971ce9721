"""From what YAML can spell to the objects that it stands for. Real objects pass through."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]
from nni.runtime.config import get_builtin_config_file
from nni.runtime.env_vars import dispatcher_env_vars
from nni.runtime.msg_dispatcher_base import MsgDispatcherBase
from nni.tools.package_utils import get_algo_meta

from nas_surrogate._internal.checks import check_count, check_mapping, check_record
from nas_surrogate._internal.imports import import_object, users_code
from nas_surrogate.limits.builder import InputShape
from nas_surrogate.limits.constraints import (
    Constraint,
    CustomConstraint,
    SizeConstraint,
    as_constraints,
)
from nas_surrogate.limits.latency import LatencyConstraint
from nas_surrogate.limits.memory import MemoryConstraint

# A mapping stands for each kind of limit of which it has one of these keys.
_KINDS: dict[type[Any], tuple[str, ...]] = {
    SizeConstraint: ("max_params", "max_macs"),
    CustomConstraint: ("name", "max_value"),
    MemoryConstraint: ("max_file_bytes", "max_ram_bytes", "ram_factor", "extra_ram_bytes"),
    LatencyConstraint: ("max_ms", "device"),
}
_TUNER_KEYS = ("name", "className", "classArgs", "codeDirectory")


def read_constraints(given: Any, locate: Callable[[Any], Any] = lambda x: x) -> list[Constraint]:
    """Limits as objects, or as mappings such as ``{"max_ms": 5, "device": "laptop.json"}``."""
    if given is None:
        return []
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | str)
    constraints: list[Any] = []
    for one in given if is_list else [given]:
        constraints += _limits(one, locate) if isinstance(one, Mapping) else [one]
    return as_constraints(constraints)


def _limits(given: Mapping[str, Any], locate: Callable[[Any], Any]) -> list[Constraint]:
    """A key that several of them take, such as ``precision``, holds for each."""
    kinds = [kind for kind, keys in _KINDS.items() if given.keys() & set(keys)]
    known = {field.name: None for kind in kinds or _KINDS for field in fields(kind)}
    check_record("A constraint", given, required=(), optional=known)
    if given and not kinds:
        raise ValueError(f"The constraint {dict(given)} limits nothing. Add a key such as max_ms.")
    options = {key: _option(key, value, locate) for key, value in given.items()}
    limits = []
    for kind in kinds:
        own = {field.name: options[field.name] for field in fields(kind) if field.name in options}
        required = [field.name for field in fields(kind) if field.default is MISSING]
        limits.append(kind(**check_record(kind.__name__, own, required=required, optional=own)))
        if kind is CustomConstraint:
            del options["measure"]  # A latency limit's is another thing.
    return limits


def _option(key: str, value: Any, locate: Callable[[Any], Any]) -> Any:
    if key in ("measure", "timer") and not isinstance(value, bool | None):
        return read_function(key, value)
    if isinstance(value, str) and key not in ("name", "device"):
        with suppress(ValueError):
            return float(value)  # YAML 1.1 reads 1e6 as text.
    return locate(value) if key == "device" else value


def read_shape(given: Any) -> InputShape:
    """The shape of one sample, checked now, since each proposal would fail on a wrong one."""
    if given is None:
        return None
    if callable(given) or (isinstance(given, str) and re.fullmatch(r"\S+:\w+", given)):
        return read_function("input_shape", given)
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(f"input_shape must be a list such as [3, 32, 32], but got {given!r}.")
    return tuple(check_count("Each size in input_shape", size) for size in given)


def read_function(what: str, given: Any) -> Callable[..., Any]:
    """A function, or its name as ``module:function``."""
    if callable(given):
        return given
    if not isinstance(given, str):
        raise TypeError(f"{what} must be a function or 'module:function', but got {given!r}.")
    # NNI gives its dispatcher ten seconds to start, which importing torch may use up.
    is_hurried = dispatcher_env_vars.SDK_PROCESS == "dispatcher"
    if not (is_hurried and importlib.util.find_spec(re.split(r"[./:\\]", given)[0] or "_")):
        _imported(given)
    return functools.partial(_call, given)


def _call(name: str, *arguments: Any) -> Any:
    """Released pickles name this function."""
    return _imported(name)(*arguments)


def _imported(name: str) -> Any:
    """NNI writes ``module.name`` where our commands write ``module:name``."""
    found = import_object(name if ":" in name else ":".join(name.rsplit(".", 1)))
    if not callable(found):
        raise TypeError(f"{name} must be a function or a class, but is {found!r:.80}.")
    return found


def read_tuner(given: Any, optimize_mode: str | None, folder: Path | None) -> Any:
    """A tuner, its name, or a mapping as under ``tuner:`` in a config, with paths from folder."""
    if isinstance(given, str):
        given = {"className" if re.search("[.:]", given) else "name": given}
    if isinstance(given, Mapping):
        kind, arguments = _tuner_class(given, folder or Path())
    elif isinstance(given, type):
        kind, arguments = given, {}
    else:
        _check_is_tuner(type(given))
        return given
    _check_is_tuner(kind)
    if optimize_mode is not None and "optimize_mode" in inspect.signature(kind).parameters:
        arguments.setdefault("optimize_mode", optimize_mode)
    with users_code(f"Making the tuner {kind.__name__} with {arguments}"):
        return kind(**arguments)


def _tuner_class(given: Mapping[str, Any], folder: Path) -> tuple[Any, dict[str, Any]]:
    # NNI's configs take class_args for classArgs too.
    spelled = {key.lower(): key for key in _TUNER_KEYS}
    spec = {spelled.get(str(k).lower().replace("_", ""), k): v for k, v in given.items()}
    check_record("tuner", spec, required=(), optional=_TUNER_KEYS)
    if ("name" in spec) == ("className" in spec):
        raise ValueError(f"tuner needs either a name or a className, but got {dict(given)}.")
    if "codeDirectory" in spec:
        sys.path.append(str(folder / spec["codeDirectory"]))
    known = _registered(str(spec["name"])) if "name" in spec else {"className": spec["className"]}
    arguments = check_mapping("classArgs", spec.get("classArgs") or {})
    return _imported(known["className"]), {**known.get("classArgs", {}), **arguments}


def _registered(name: str) -> Mapping[str, Any]:
    # Asking NNI for a name creates its config folder, which a built-in one can do without.
    listed = yaml.safe_load(get_builtin_config_file("builtin_algorithms.yml").read_text())
    for known in listed["tuners"]:
        if name.lower() in (known["builtinName"].lower(), known.get("alias", "").lower()):
            return dict(known)
    if (meta := get_algo_meta(name)) is None:
        names = ", ".join(known["builtinName"] for known in listed["tuners"])
        raise ValueError(f"NNI has no tuner named {name!r}. Its own are {names}.")
    return dict(meta.dump())


def _check_is_tuner(kind: Any) -> None:
    if isinstance(kind, type) and issubclass(kind, MsgDispatcherBase):
        raise TypeError(
            f"{kind.__name__} is an advisor, which sends out its own trials and cannot be "
            "wrapped. Use a tuner such as TPE."
        )
    if not hasattr(kind, "generate_parameters"):
        raise TypeError(
            f"tuner must be an NNI tuner, a name such as 'TPE', or a mapping with name and "
            f"classArgs, but got a {kind.__name__}."
        )
