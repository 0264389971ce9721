"""One model, counted and held against all the limits, and the end of a search where none fits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nas_surrogate.features import Features, extract_features
from nas_surrogate.features.record import feature_columns
from nas_surrogate.limits.constraints import (
    CheckOptions,
    Constraint,
    ConstraintResult,
    Timing,
    check_constraints,
)
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class FeasibilityResult:
    """A model's features, or None if there was no model, and a finding for each limit."""

    features: Features | None = None
    findings: Sequence[ConstraintResult] = ()

    @property
    def is_feasible(self) -> bool:
        """Whether it meets every limit."""
        return not any(finding.broken for finding in self.findings)

    @property
    def is_verified(self) -> bool:
        """Whether every limit could be settled."""
        return all(finding.verified for finding in self.findings)

    @property
    def ms(self) -> float | None:
        """Its latency, if a limit predicted or measured one."""
        known = (f.value for f in self.findings if f.name == LATENCY and math.isfinite(f.value))
        return next(known, None)

    @property
    def measurements(self) -> dict[str, float]:
        """The ms that were really timed, in a form that a study can store."""
        return {f.timing_key: f.value for f in self.findings if f.timing_key}

    @property
    def reasons(self) -> list[str]:
        """The limits that it breaks in words, or else all that it meets."""
        broken = [finding for finding in self.findings if finding.broken]
        return [finding.reason for finding in broken or self.findings]

    @property
    def columns(self) -> dict[str, float]:
        """What is stored of the model."""
        columns = {} if self.features is None else feature_columns(self.features)
        return columns if self.ms is None else {**columns, LATENCY: float(self.ms)}

    def violations(self, earlier: Mapping[str, float]) -> dict[str, float]:
        """The earlier violations and these. A second limit of one kind gets a numbered key."""
        new: dict[str, float] = {}
        for finding in self.findings:
            name, value = finding.name, finding.violation
            keys = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            new[next(k for k in keys if k not in new and earlier.get(k, value) == value)] = value
        return {**earlier, **new}


def examine(
    subject: nn.Module | Features,
    input_shape: Sequence[int] | None,
    constraints: Sequence[Constraint],
    *,
    features: Features | None = None,
    timing: Timing = "unsure",
    measured: Mapping[str, float] | None = None,
) -> FeasibilityResult:
    """Count a model, unless it comes counted, and check it.

    Args:
        subject: A model, or its features. Those alone give a pure prediction, with no warnings.
        input_shape: The shape of one sample, for a model.
        constraints: The limits.
        features: The model's features, if it has been counted before.
        timing: Whether to time a model never, when its prediction is unsure, or always.
        measured: The ``measurements`` of earlier results, whose models are not timed again.
    """
    model = None if isinstance(subject, Features) else subject
    if isinstance(subject, Features):
        features = subject
    elif features is None:
        features = extract_features(subject, input_shape)
    options = CheckOptions(timing, measured or {})
    return FeasibilityResult(features, check_constraints(constraints, features, model, options))


class Miss(NamedTuple):
    """A model that broke a limit: its name, its greatest violation, and the stored reason."""

    name: str
    violation: float
    reason: str


def nearest_miss(misses: Iterable[Miss]) -> str:
    """What to tell a user whose search finds nothing feasible."""
    nearest = min(misses, key=lambda miss: miss.violation)
    return (
        f"The nearest miss, by {nearest.violation:.1%}, was {nearest.name}: {nearest.reason} "
        "Raise the limit, or let the search space hold smaller models."
    )
