"""What a limit is given and what it finds, and the limits on size and on any other figure."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from nas_surrogate._internal.checks import (
    check_choice,
    check_limit,
    check_number,
    check_text,
    wrong_field,
)
from nas_surrogate._internal.legacy import former_names
from nas_surrogate.features.record import Features
from nas_surrogate.logs.record import Figure, Record, name_in
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    from torch import nn

__getattr__ = former_names(__name__)

Timing = Literal["never", "later", "unsure", "always"]
Source = Literal["counted", "measured", "predicted", "unknown"]
OnUnknown = Literal["reject", "keep"]

# Samplers and storages cannot take an infinite violation.
_MAX_EXCESS = 1e30
# The violation of a model that could not be checked, which no sampler may take for a near miss.
UNCHECKED_VIOLATION = 1.0


@dataclass(frozen=True)
class ConstraintResult:
    """How one model stands against one limit.

    Attributes:
        key: What is limited, as a ``Record`` calls it. It is the same for every model.
        value: The model's figure, or NaN if there is none.
        limit: The highest figure allowed.
        broken: Whether the model is to be rejected.
        verified: False if the figure could not settle the question.
        reason: The finding in words, without a full stop.
        source: Where the figure is from. It is ``"unknown"`` if there is none worth keeping.
        error: For a latency or a measured file, as in ``Figure``.
        timing_key: If ``value`` is a timing worth keeping, names the model and how it was timed.
        settle: For a close call that is still to be timed, times it and gives the final result.
    """

    key: str
    value: float
    limit: float
    broken: bool
    verified: bool
    reason: str
    source: Source = "counted"
    error: float | None = None
    timing_key: str | None = None
    settle: Callable[[], ConstraintResult] | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        """The limit's name, such as ``"params"``."""
        return name_in(self.key)

    @property
    def is_unchecked(self) -> bool:
        """Whether the model is to be rejected only because it could not be checked."""
        return self.broken and not self.verified and self.source == "unknown"

    @property
    def figure(self) -> Figure:
        """What a study keeps of it."""
        return Figure(max(-_MAX_EXCESS, min(self.value, _MAX_EXCESS)), self.error)

    @property
    def violation(self) -> float:
        """How far it is over the limit, as a share of it: positive if broken, and only then."""
        if self.is_unchecked:
            return UNCHECKED_VIOLATION
        value, limit = self.value, self.limit
        share = value / limit - 1 if limit > 0 else (value - limit) / (-limit or 1.0)
        excess = 0.0 if math.isnan(value) else max(-_MAX_EXCESS, min(share, _MAX_EXCESS))
        return max(excess, 1e-9) if self.broken else min(excess, 0.0)


@dataclass(frozen=True)
class Subject:
    """What a limit has of a model, and how far its check may go.

    Attributes:
        features: Its counts.
        model: The model, unless it is not at hand or not worth running.
        timing: Whether to time it never, when its prediction is unsure, or always, which
            exports its file too. ``"later"`` leaves the unsure to their results' ``settle``.
        measured: Gives the records of models that were timed earlier or elsewhere.
        stored: Its record, if that is all that is left of it.
    """

    features: Features
    model: nn.Module | None = None
    timing: Timing = "unsure"
    measured: Callable[[], Sequence[Record]] = tuple
    stored: Record | None = None

    def figure(self, key: str) -> Figure | None:
        """The stored figure with this key, if there is one."""
        return None if self.stored is None else self.stored.figure(key)

    @property
    def uncounted(self) -> str:
        """Why its counts may be too low, and the cure. Empty if they are whole."""
        names = ", ".join(self.features.uncounted)
        return names and f"{names} could not be counted; use other operators or a CustomConstraint"

    @property
    def cure(self) -> str:
        """How to hand a limit the model, of which it has only the features or the record."""
        if self.stored is None:
            return "give the model itself, not its Features"
        return "give best_trial build_model and input_shape"


class Constraint(ABC):
    """A limit on models, for any search framework."""

    # Dearer limits go later, and those that run the model are spared one that is already out.
    _cost_rank: ClassVar[int] = 0

    @abstractmethod
    def _check(self, subject: Subject) -> Iterator[ConstraintResult]:
        """One result per limit."""


@dataclass(frozen=True)
class SizeConstraint(Constraint):
    """A limit on a model's parameters, its multiply-accumulates per sample, or both.

    A model exactly at a limit meets it. One whose count may be too low, because an operator has
    no rule, is rejected unless ``on_unknown`` is ``"keep"``.

    Example:
        >>> SizeConstraint(max_params=50_000)
        SizeConstraint(max_params=50000, max_macs=None, on_unknown='reject')
    """

    max_params: float | None = None
    max_macs: float | None = None
    _: KW_ONLY
    on_unknown: OnUnknown = "reject"

    def __post_init__(self) -> None:
        check_limits(self, "max_params", "max_macs")

    def _check(self, subject: Subject) -> Iterator[ConstraintResult]:
        features, gap, rule = subject.features, subject.uncounted, self.on_unknown
        if self.max_params is not None:
            # An unknown operator may hold weights of its own.
            hidden = "" if features.params else gap
            yield judge("params", "parameters", features.params, self.max_params, hidden, rule)
        if self.max_macs is not None:
            macs = (subject.figure("macs") or Figure(features.macs)).value
            yield judge("macs", "MACs", macs, self.max_macs, gap, rule)


@dataclass(frozen=True)
class CustomConstraint(Constraint):
    """A limit on any figure that can be had from an untrained model.

    Args:
        name: What messages and the study call the figure.
        measure: Takes the model and returns the figure, or NaN if it has none. An error that it
            raises is the trial's.
        max_value: The highest figure allowed.
        on_unknown: What becomes of a model that has no figure: ``"reject"`` or ``"keep"``.

    Example:
        >>> CustomConstraint("blocks", len, 12).name
        'blocks'
    """

    name: str
    measure: Callable[[Any], float]
    max_value: float
    _: KW_ONLY
    on_unknown: OnUnknown = "reject"

    _cost_rank = 1

    def __post_init__(self) -> None:
        if not check_text("name", self.name).strip():
            raise wrong_field("name", "a word such as 'energy_mj'", self.name)
        if not callable(self.measure):
            raise TypeError(f"measure must be a function of the model, but got {self.measure!r}.")
        check_number("max_value", self.max_value)
        check_choice("on_unknown", self.on_unknown, get_args(OnUnknown))

    def _check(self, subject: Subject) -> Iterator[ConstraintResult]:
        key = f"{self.name}@custom"
        if subject.model is None:
            value = (subject.figure(key) or Figure(math.nan)).value
            gap = f"it needs the model; {subject.cure}"
        else:
            value = self._figure(subject.model)
            gap = "its measure gave NaN; have it return a number for such models"
        if math.isnan(value):
            yield judge(key, self.name, value, self.max_value, gap, self.on_unknown)
        else:
            evidence, is_over = f"{self.name} is {value:.10g}", value > self.max_value
            yield worded(key, evidence, value, self.max_value, is_over, source="measured")

    def _figure(self, model: nn.Module) -> float:
        value: Any = self.measure(model)
        with suppress(AttributeError, RuntimeError, ValueError):
            value = value.item()  # A tensor or an array of one element.
        if not isinstance(value, numbers.Real):
            raise TypeError(
                f"The measure of {self.name!r} must return a number, but returned {value!r:.80}."
            )
        return float(value)


def check_limits(constraint: Any, *names: str) -> None:
    """Raise unless its ``on_unknown`` and these fields make a limit."""
    check_choice("on_unknown", constraint.on_unknown, get_args(OnUnknown))
    given = {name: value for name in names if (value := getattr(constraint, name)) is not None}
    if not given:
        kind = type(constraint).__name__
        raise ValueError(f"{kind} limits nothing. Give {', '.join(names)} or both.")
    for name, value in given.items():
        check_limit(name, value)


def worded(
    key: str, evidence: str, value: float, limit: float, broken: bool, doubt: str = "", **rest: Any
) -> ConstraintResult:
    """A verdict with its reason. ``doubt`` is why the evidence could not settle it."""
    bound = (
        f"the limit of {limit:.4g} ms" if name_in(key) == LATENCY else f"the limit of {limit:,.13g}"
    )
    verdict = f"{'over' if broken else 'within'} {bound}"
    if doubt:
        verdict = f"{'rejected' if broken else 'kept'} against {bound} (unverified: {doubt})"
    reason = f"{evidence}, {verdict}"
    return ConstraintResult(
        key, float(value), float(limit), bool(broken), not doubt, reason, **rest
    )


def judge(
    key: str,
    noun: str,
    value: float,
    limit: float,
    gap: str = "",
    on_unknown: OnUnknown = "reject",
    source: Source = "counted",
) -> ConstraintResult:
    """A figure against its limit. ``gap`` is why it is NaN or may be too low, with the cure."""
    evidence = f"no figure for {noun}" if math.isnan(value) else f"{value:,.0f} {noun}"
    if value > limit or not gap:
        return worded(key, evidence, value, limit, value > limit, source=source)
    if is_rejected := on_unknown == "reject":
        gap += ", or pass on_unknown='keep'"
    source = "unknown" if is_rejected or math.isnan(value) else source
    return worded(key, evidence, value, limit, is_rejected, gap, source=source)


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
