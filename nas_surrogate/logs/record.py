"""What we store in a study: a decision in words, its facts, and the figures that people sort by."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nas_surrogate.names import LATENCY

DECISION_KEY = "ns_decision"
RECORD_KEY = "ns_record"
# With several objectives, where Optuna takes no reports.
CURVE_KEY = "ns_curve"
PRUNER_KEY = "ns_pruner"
GAVE_UP_KEY = "ns_gave_up_at"
# With a trial's number: what was measured of it after it had ended, when it took no attributes.
MEASURED_PREFIX = "ns_measured_"

_VERSION = 1
_FORECAST_FIELDS = ("forecast_low", "forecast", "forecast_high")
# The first release wrote these, and nothing needs them.
_UNUSED_FIELDS = ("n_gated_params", "gated_params")
# Each group of numbers by the start of its keys. The features are all that is left.
_GROUPS = {"violation_": "violations", "optimizer_": "optimizer", "limit_": "limits"}
_GROUPS |= {"timing_": "timings", "": "features"}
_FIGURE, _ERROR, _CALLS = "figure_", "error_", "timed_calls"
# The figures that are among the features.
COUNTS = {"params": "nn_total_params", "macs": "true_macs"}
# Not every name with our prefix, since a user's ns_per_step is in nanoseconds.
_OWN_KEY = re.compile(
    r"ns_(decision|record|curve|pruner|gave_up_at|measured_\d+|params|macs|latency_ms"
    r"|file_bytes|ram_bytes|forecast|(miss|custom)_.+)",
    re.DOTALL,
)


class Forecast(NamedTuple):
    """The median forecast and the ends of its 90% interval."""

    low: float
    value: float
    high: float


class Figure(NamedTuple):
    """What a limit is compared with.

    Attributes:
        value: The figure.
        error: 0 if it was measured, the scale of the error in its log if it is a prediction that
            can be trusted, and else None.
    """

    value: float
    error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    """The facts behind a trial's decision, stored as the text of one flat JSON object.

    A figure's key is its limit's name and, after an ``@``, what else it depends on, as in
    ``file_bytes@int8``. So a figure holds for any later limit with the same key.

    Attributes:
        gate: The gate's outcome, or None if the trial has not been there.
        violations: For each limit, the excess as a share of it. Positive if it is broken.
        is_verified: False if some limit could not be settled.
        features: The model's features, and its ``latency_ms`` if a limit gave one.
        figures: By key, what its limits were compared with, and what other limits would need.
        limits: By key, the highest figure that was allowed.
        timings: The ms that were really timed, by a key for the model and how it was timed.
        timed_calls: With timings, the model's packed calls, from which a profile can learn.
        optimizer: The settings of its optimiser, if the gate was given that.
        forecast: The latest forecast of the final value.
    """

    gate: str | None = None
    violations: Mapping[str, float] = field(default_factory=dict)
    is_verified: bool = True
    features: Mapping[str, float] = field(default_factory=dict)
    figures: Mapping[str, Figure] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    timed_calls: str = ""
    optimizer: Mapping[str, float] = field(default_factory=dict)
    forecast: Forecast | None = None

    @property
    def is_infeasible(self) -> bool:
        """Whether a limit is broken."""
        return any(violation > 0 for violation in self.violations.values())

    def figure(self, key: str) -> Figure | None:
        """The figure with this key, if it is known."""
        if key in self.figures:
            return self.figures[key]
        # The first release did not say which device its latency was for.
        is_any_device = not self.limits and name_in(key) == LATENCY
        column = LATENCY if is_any_device else COUNTS.get(key, "")
        return Figure(self.features[column]) if column in self.features else None

    def breaks(self, limits: Mapping[str, float]) -> list[str]:
        """The keys of the limits that its figures are known to be over."""
        return [
            key
            for key, limit in limits.items()
            if (figure := self.figure(key)) is not None
            and figure.value > limit
            # A prediction that passed this very limit did so at the user's risk.
            and (figure.error == 0 or self.limits.get(key) != limit)
        ]

    def with_facts(self, other: Record) -> Self:
        """With what another record knows of the same model. Its own verdicts stand."""
        measured = {key: one for key, one in self.figures.items() if one.error == 0}
        newer = {k: one for k, one in other.figures.items() if one.error == 0 or k not in measured}
        return dataclasses.replace(
            self,
            features={**self.features, **other.features},
            figures={**self.figures, **newer},
            timings={**self.timings, **other.timings},
            timed_calls=other.timed_calls or self.timed_calls,
        )

    def to_attrs(self) -> dict[str, str | float]:
        """Its attribute, and those of its numbers."""
        return {RECORD_KEY: self.to_text(), **self.numbers()}

    def numbers(self) -> dict[str, float]:
        """The attributes to sort by. Each costs a write to the storage, so they are few."""
        figures = {key: self.figure(key) for key in (*COUNTS, *self.limits)}
        numbers = {
            f"{'custom_' * key.endswith('@custom')}{name_in(key)}": figure.value
            for key, figure in figures.items()
            if figure is not None
        }
        if LATENCY in self.features:
            numbers[LATENCY] = self.features[LATENCY]
        numbers |= {f"miss_{name}": value for name, value in self.violations.items()}
        if self.forecast is not None:
            numbers["forecast"] = self.forecast.value
        return {f"ns_{name}": _plain(value) for name, value in numbers.items()}

    def to_text(self) -> str:
        """The value of the attribute."""
        fields: dict[str, Any] = {}
        if self.forecast is not None:
            fields.update(zip(_FORECAST_FIELDS, self.forecast, strict=True))
        if self.gate is not None:
            fields["gate"] = self.gate
        if not self.is_verified:
            fields["verified"] = False
        groups = {prefix: getattr(self, name) for prefix, name in _GROUPS.items()}
        groups[_FIGURE] = {key: one.value for key, one in self.figures.items()}
        groups[_ERROR] = {k: one.error for k, one in self.figures.items() if one.error is not None}
        for prefix, group in groups.items():
            fields.update({prefix + name: _plain(value) for name, value in group.items()})
        if self.timed_calls:
            fields[_CALLS] = self.timed_calls
        return json.dumps({**fields, "version": _VERSION})

    @classmethod
    def from_attrs(cls, user_attrs: Mapping[str, Any], key: str = RECORD_KEY) -> Self:
        """The record among a trial's attributes. It is empty if there is none."""
        if key not in user_attrs:
            return cls()
        try:
            fields = dict(json.loads(user_attrs[key]))
            if (version := fields.pop("version")) > _VERSION:
                raise ValueError(f"it has format version {version}; upgrade nas-surrogate")
            bounds = [float(fields.pop(name)) for name in _FORECAST_FIELDS if name in fields]
            for name in _UNUSED_FIELDS:
                fields.pop(name, None)
            figures, errors = _pop_group(fields, _FIGURE), _pop_group(fields, _ERROR)
            return cls(
                gate=fields.pop("gate", None),
                is_verified=bool(fields.pop("verified", True)),
                forecast=Forecast(*bounds) if bounds else None,
                figures={name: Figure(value, errors.get(name)) for name, value in figures.items()},
                timed_calls=str(fields.pop(_CALLS, "")),
                **{name: _pop_group(fields, prefix) for prefix, name in _GROUPS.items()},
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot read a trial's {key} attribute: {error}.") from error


def _pop_group(fields: dict[str, Any], prefix: str) -> dict[str, float]:
    names = [name for name in fields if name.startswith(prefix)]
    return {name.removeprefix(prefix): float(fields.pop(name)) for name in names}


def _plain(value: float) -> float:
    return int(value) if float(value).is_integer() and abs(value) < 2**53 else float(value)


def name_in(key: str) -> str:
    """The name of the limit that a figure with this key is for."""
    return key.rpartition("@")[0] or key


def is_own_key(key: str) -> bool:
    """Whether an attribute of a trial or a study is one of ours."""
    return _OWN_KEY.fullmatch(key) is not None


def timed_records(attributes: Iterable[Mapping[str, Any]]) -> list[Record]:
    """The records that hold timings, among the attributes of trials and of a study."""
    records = []
    for attrs in attributes:
        for key, text in attrs.items():
            if isinstance(text, str) and f'"{_CALLS}"' in text and is_own_key(key):
                with suppress(ValueError):  # Its model is then timed again.
                    records.append(Record.from_attrs(attrs, key))
    return records


def decision_text(outcome: str, reason: str) -> str:
    """The decision as a person reads it, in a log or in optuna-dashboard."""
    return f"{outcome}: {reason}."


def read_curve(user_attrs: Mapping[str, Any]) -> dict[int, float]:
    """The reports that ``prunable`` kept among a trial's attributes, by step."""
    try:
        reports = json.loads(user_attrs.get(CURVE_KEY, "{}"))
        return {int(step): float(value) for step, value in reports.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read a trial's {CURVE_KEY} attribute: {error}.") from error
