"""NNI's metrics and parameters as plain values, and what ``report`` packs into a metric."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from nas_surrogate._internal.checks import is_number

DEFAULT = "default"
CARGO_KEY = "nas_surrogate"

_CARGO_VERSION = 1


class Cargo(NamedTuple):
    """What a trial says of itself inside its metrics."""

    parameters: Mapping[str, Any]
    features: Mapping[str, float]

    def packed(self) -> dict[str, Any]:
        """The entry to add to a metric."""
        return {CARGO_KEY: {"version": _CARGO_VERSION, **self._asdict()}}


def cargo_of(metric: object) -> Cargo | None:
    """What ``report`` put into a metric, or None if there is nothing that this version can read."""
    packed = metric.get(CARGO_KEY) if isinstance(metric, Mapping) else None
    if not isinstance(packed, Mapping) or packed.get("version") != _CARGO_VERSION:
        return None
    parameters, features = packed.get("parameters"), packed.get("features")
    if not isinstance(parameters, Mapping) or not isinstance(features, Mapping):
        return None
    return Cargo(parameters, {name: float(v) for name, v in features.items() if is_number(v)})


def value_of(metric: object) -> float | None:
    """The number that NNI optimises, finite or not. None if the metric holds none."""
    value = metric.get(DEFAULT) if isinstance(metric, Mapping) else metric
    if type(value) is float:
        return value
    value = _scalar(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def other_values(metric: object) -> dict[str, Any]:
    """The user's further keys in a metric."""
    if not isinstance(metric, Mapping):
        return {}
    return flatten({key: v for key, v in metric.items() if key not in (DEFAULT, CARGO_KEY)})


def decode(text: Any) -> Any:
    """Undo each layer of JSON, without NNI's own decoder, which unpickles."""
    with suppress(ValueError):
        while isinstance(text, str):
            text = json.loads(text, object_hook=lambda found: found.get("__ndarray__", found))
    return text


def sample_of(parameters: Any) -> Mapping[str, Any]:
    """A trial's choices. In an architecture search they are one part of a dumped model."""
    if not isinstance(parameters, Mapping):
        return {}
    if "__instance_type__" in parameters:
        return parameters.get("sample") or {}
    return parameters


def flatten(parameters: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested names with dots. A nested choice's ``_name`` becomes the choice's own value."""
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}".removesuffix("._name")] = value
    return flat


def plain(value: Any) -> Any:
    """A copy that strict JSON can hold. What it cannot becomes text."""
    value = _scalar(value)
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _scalar(value: Any) -> Any:
    """A numpy scalar or a tensor of one element as Python's own value."""
    with suppress(AttributeError, RuntimeError, TypeError, ValueError):
        return value.item()
    return value
