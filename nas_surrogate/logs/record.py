"""What we store in a study. Each attribute costs a write to the storage, so a trial has two."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

DECISION_KEY = "ns_decision"
RECORD_KEY = "ns_record"
PRUNER_KEY = "ns_pruner"
GAVE_UP_KEY = "ns_gave_up_at"

_VERSION = 1
_FORECAST_FIELDS = ("forecast_low", "forecast", "forecast_high")
# The first release wrote these, and nothing needs them.
_UNUSED_FIELDS = ("n_gated_params", "gated_params")
_VIOLATION, _OPTIMIZER = "violation_", "optimizer_"


@dataclass(frozen=True, kw_only=True)
class Record:
    """The facts behind a trial's decision, stored as the text of one flat JSON object.

    Attributes:
        gate: The gate's outcome, or None if the trial has not been there.
        violations: For each limit, the excess as a share of it. Positive if it is broken.
        is_verified: False if some limit could not be settled.
        features: The model's features, and its ``latency_ms`` if a limit gave one.
        optimizer: The settings of its optimiser, if the gate was given that.
        forecast: The latest forecast of the final value.
    """

    gate: str | None = None
    violations: Mapping[str, float] = field(default_factory=dict)
    is_verified: bool = True
    features: Mapping[str, float] = field(default_factory=dict)
    optimizer: Mapping[str, float] = field(default_factory=dict)
    forecast: Forecast | None = None

    @property
    def is_infeasible(self) -> bool:
        """Whether a limit is broken."""
        return any(violation > 0 for violation in self.violations.values())

    def to_text(self) -> str:
        """The value of the attribute."""
        fields: dict[str, Any] = {}
        if self.forecast is not None:
            fields.update(zip(_FORECAST_FIELDS, self.forecast, strict=True))
        if self.gate is not None:
            fields["gate"] = self.gate
        if not self.is_verified:
            fields["verified"] = False
        fields.update({_VIOLATION + name: value for name, value in self.violations.items()})
        fields.update({_OPTIMIZER + name: value for name, value in self.optimizer.items()})
        fields.update({name: int(v) if v.is_integer() else v for name, v in self.features.items()})
        return json.dumps({**fields, "version": _VERSION})

    @classmethod
    def from_attrs(cls, user_attrs: Mapping[str, Any]) -> Self:
        """The record among a trial's attributes. It is empty if there is none."""
        if RECORD_KEY not in user_attrs:
            return cls()
        try:
            fields = dict(json.loads(user_attrs[RECORD_KEY]))
            if (version := fields.pop("version")) > _VERSION:
                raise ValueError(f"it has format version {version}; upgrade nas-surrogate")
            bounds = [float(fields.pop(name)) for name in _FORECAST_FIELDS if name in fields]
            for name in _UNUSED_FIELDS:
                fields.pop(name, None)
            return cls(
                gate=fields.pop("gate", None),
                is_verified=bool(fields.pop("verified", True)),
                forecast=Forecast(*bounds) if bounds else None,
                violations=_pop_group(fields, _VIOLATION),
                optimizer=_pop_group(fields, _OPTIMIZER),
                features=_pop_group(fields, ""),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot read a trial's {RECORD_KEY} attribute: {error}.") from error


def _pop_group(fields: dict[str, Any], prefix: str) -> dict[str, float]:
    names = [name for name in fields if name.startswith(prefix)]
    return {name.removeprefix(prefix): float(fields.pop(name)) for name in names}


def decision_text(outcome: str, reason: str) -> str:
    """The decision as a person reads it, in a log or in optuna-dashboard."""
    return f"{outcome}: {reason}."


def split_decision(user_attrs: Mapping[str, Any]) -> tuple[str, str]:
    """The outcome and the reason among a trial's attributes. Both are empty if there are none."""
    outcome, _, reason = str(user_attrs.get(DECISION_KEY, "")).partition(": ")
    return outcome, reason


def breaks_a_constraint(system_attrs: Mapping[str, Any]) -> bool:
    """Whether Optuna holds a trial to be infeasible, by our limits or the user's own.

    It goes by the attributes, as those are all that Optuna 4 or an export has: a list under one
    key, which a file holds as text, or a key for each constraint.
    """
    for key, value in system_attrs.items():
        if key.partition(":")[0].lower() == "constraints" and value is not None:
            if isinstance(value, str):
                value = re.findall(r"[^\s,()\[\]]+", value)
            if any(float(one) > 0 for one in (value if isinstance(value, Iterable) else [value])):
                return True
    return False


class Forecast(NamedTuple):
    """The median forecast and the ends of its 90% interval."""

    low: float
    value: float
    high: float
