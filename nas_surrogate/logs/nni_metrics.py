"""NNI's metrics and parameters as plain values, and what ``report`` packs into a metric."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from nas_surrogate._internal.checks import is_number

DEFAULT = "default"
METADATA_KEY = "nas_surrogate"

_METADATA_VERSION = 1


class MetricMetadata(NamedTuple):
    """Parameters and model features that ``report`` attaches to an NNI metric."""

    parameters: Mapping[str, Any]
    features: Mapping[str, float]

    def packed(self) -> dict[str, Any]:
        """The item to add to a metric."""
        return {METADATA_KEY: {"version": _METADATA_VERSION, **self._asdict()}}


def metadata_of(metric: object) -> MetricMetadata | None:
    """What ``report`` put into a metric, or None if there is nothing that this version can read."""
    packed = metric.get(METADATA_KEY) if isinstance(metric, Mapping) else None
    if not isinstance(packed, Mapping) or packed.get("version") != _METADATA_VERSION:
        return None
    parameters, features = packed.get("parameters"), packed.get("features")
    if not isinstance(parameters, Mapping) or not isinstance(features, Mapping):
        return None
    columns = {name: float(value) for name, value in features.items() if is_number(value)}
    return MetricMetadata(parameters, columns)


def value_of(metric: object) -> float | None:
    """The number that NNI optimises, finite or not. None if the metric holds none."""
    value = metric.get(DEFAULT) if isinstance(metric, Mapping) else metric
    if type(value) is float:
        return value
    value = _scalar(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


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


def flatten(
    parameters: Mapping[str, Any], choices: Container[str] = (), prefix: str = ""
) -> dict[str, Any]:
    """Join nested names with dots. A nested choice's ``_name`` becomes the choice's own value.

    The flat names in ``choices`` get their :func:`choice_label`, even for a list or a dict.
    """
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        key = f"{prefix}{name}".removesuffix("._name")
        if key in choices:
            flat[key] = choice_label(value)
        if isinstance(value, Mapping):
            flat |= flatten(value, choices, f"{key}.")
        elif key not in choices:
            flat[key] = value
    return flat


def choice_label(option: Any) -> Any:
    """An option as the scalar that Optuna needs: its ``_name``, or a list or a dict as JSON."""
    label = plain(option.get("_name", option) if isinstance(option, Mapping) else option)
    return canonical_json(label) if isinstance(label, list | dict) else label


def canonical_json(value: Any) -> str:
    """Equal text for equal values, though NNI's manager is JavaScript, which writes 1.0 as 1."""

    def number(text: str) -> float:
        return int(found) if (found := float(text)).is_integer() else found

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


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
