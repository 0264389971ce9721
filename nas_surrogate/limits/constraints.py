"""Limits that a model must meet, and the check of a model against several of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from nas_surrogate._internal.checks import check_limit
from nas_surrogate.features import Features

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class ConstraintResult:
    """How one model stands against one limit.

    Attributes:
        name: What is limited, such as ``"params"``. It is the same for every model.
        value: The model's figure, or NaN if there is none.
        limit: The highest figure allowed.
        broken: Whether the model is to be rejected.
        verified: False if the figure could not settle the question.
        reason: The finding in words, without a full stop.
    """

    name: str
    value: float
    limit: float
    broken: bool
    verified: bool = True
    reason: str

    @property
    def violation(self) -> float:
        """The excess as a share of the limit, so that limits compare. Positive only if broken."""
        excess = self.value / self.limit - 1 if math.isfinite(self.value) else 0.0
        return max(excess, 1e-9) if self.broken else min(excess, 0.0)


class Constraint(ABC):
    """A limit on models, for any search framework."""

    # Constraints that may run the model go last, and are spared a model that is already out.
    _may_measure: ClassVar[bool] = False

    @abstractmethod
    def _check(self, features: Features, model: nn.Module | None) -> list[ConstraintResult]:
        """One finding per limit. ``model`` is None if it is not at hand or not worth running."""


@dataclass(frozen=True)
class SizeConstraint(Constraint):
    """A limit on a model's parameters, its multiply-accumulates per sample, or both.

    A model exactly at a limit meets it.

    Example:
        >>> SizeConstraint(max_params=50_000)
        SizeConstraint(max_params=50000, max_macs=None)
    """

    max_params: float | None = None
    max_macs: float | None = None

    def __post_init__(self) -> None:
        if self.max_params is None and self.max_macs is None:
            raise ValueError("SizeConstraint limits nothing. Give max_params, max_macs or both.")
        for name in ("max_params", "max_macs"):
            if getattr(self, name) is not None:
                check_limit(name, getattr(self, name))

    def _check(self, features: Features, model: nn.Module | None) -> list[ConstraintResult]:
        findings = []
        if self.max_params is not None:
            findings.append(_count("params", "parameters", features.params, self.max_params, ()))
        if self.max_macs is not None:
            findings.append(
                _count("macs", "MACs", features.macs, self.max_macs, features.uncounted)
            )
        return findings


def _count(
    name: str, noun: str, count: int, limit: float, uncounted: tuple[str, ...]
) -> ConstraintResult:
    broken = bool(count > limit)
    verified = broken or not uncounted
    reason = f"{count:,} {noun}, {'over' if broken else 'within'} the limit of {limit:,.0f}"
    if not verified:
        reason += f" (unverified: {', '.join(uncounted)} could not be counted)"
    return ConstraintResult(
        name=name,
        value=float(count),
        limit=float(limit),
        broken=broken,
        verified=verified,
        reason=reason,
    )


def as_constraints(constraints: Constraint | Iterable[Constraint]) -> list[Constraint]:
    """The user's argument as a list, checked."""
    listed = list(constraints) if isinstance(constraints, Iterable) else [constraints]
    for constraint in listed:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                "constraints must hold limits such as SizeConstraint(max_params=50_000), "
                f"but got {constraint!r}."
            )
    return listed


def check_constraints(
    constraints: Iterable[Constraint], features: Features, model: nn.Module | None
) -> list[ConstraintResult]:
    """Every constraint's findings, in an order that is the same for every model."""
    findings: list[ConstraintResult] = []
    for constraint in sorted(constraints, key=lambda constraint: constraint._may_measure):
        is_out = any(finding.broken for finding in findings)
        findings += constraint._check(features, None if is_out else model)
    return findings
