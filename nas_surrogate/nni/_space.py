"""NNI's search space: where a trial's parameters lie in it, and how many points it has."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from nas_surrogate._internal.checks import is_number
from nas_surrogate.pruning.placing import place_among, place_in_range


def position_in(
    space: Mapping[str, Any], parameters: Mapping[str, Any], prefix: str = ""
) -> dict[str, float | str]:
    """For each parameter, its place from 0 to 1 or its category, under its dotted name.

    A number whose range the space does not give has no place, and is left out.
    """
    position: dict[str, float | str] = {}
    for name, value in parameters.items():
        key = f"{prefix}{name}".removesuffix("._name")
        spec = space.get(name)
        spec = spec if isinstance(spec, Mapping) else {}
        kind, values = str(spec.get("_type", "")), spec.get("_value", ())
        if isinstance(value, Mapping):
            options = [one for one in values if isinstance(one, Mapping)]
            chosen = next((one for one in options if one.get("_name") == value.get("_name")), {})
            position |= position_in(chosen, value, f"{key}.")
        elif not is_number(value) or name == "_name":
            position[key] = str(value)
        elif kind == "choice":
            place = place_among(value, values)
            position[key] = str(value) if place is None else place
        elif (place := _place(value, kind, values)) is not None:
            position[key] = place
    return position


def _place(value: float, kind: str, values: Any) -> float | None:
    is_log = "log" in kind
    if kind == "randint":
        return place_in_range(value, float(values[0]), float(values[1]) - 1, log=False)
    if kind.endswith("uniform"):
        return place_in_range(value, float(values[0]), float(values[1]), log=is_log)
    if kind.endswith("normal") and float(values[1]) > 0:
        if is_log and value <= 0:  # qlognormal rounds small values to 0.
            return 0.0
        normal = NormalDist(float(values[0]), float(values[1]))
        return normal.cdf(math.log(value) if is_log else value)
    return None


def n_points(space: Mapping[str, Any]) -> float:
    """How many different trials the space holds, which is infinite if a parameter is continuous."""
    return math.prod(_n_values(spec) for spec in space.values() if isinstance(spec, Mapping))


def _n_values(spec: Mapping[str, Any]) -> float:
    kind, values = spec.get("_type"), spec.get("_value", ())
    if kind == "choice":
        return sum(n_points(one) if isinstance(one, Mapping) else 1 for one in values)
    if kind == "randint":
        return float(values[1]) - float(values[0])
    if kind in ("quniform", "qloguniform"):
        return (float(values[1]) - float(values[0])) // float(values[2]) + 1
    return math.inf if kind else 1
