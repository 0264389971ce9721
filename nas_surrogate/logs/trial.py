"""The trials of one search, in the same form whichever framework ran them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nas_surrogate.logs.record import Record
from nas_surrogate.names import Direction, State

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


@dataclass(frozen=True, kw_only=True)
class LoggedTrial:
    """One trial.

    Attributes:
        name: Its number or id in the log.
        number: Its place in the search, from 0.
        state: ``"pruned"`` covers every trial that was stopped or turned away on purpose.
        params: Its parameters by the user's names, nested ones joined with dots.
        nested_params: Under NNI, its parameters as it received them.
        distributions: The range or the choices of each parameter, where the source tells.
        features: The columns of its model's features, if we recorded them.
        curve: Its reports by step.
        elapsed: By step, the seconds from its start to that report, where the source tells.
        results: For a complete trial, its final value on each objective, by name.
        attrs: The user's other values about it: user attributes, or a metric's further keys.
        started: When it began, in seconds since the Unix epoch.
        seconds: How long it ran.
        is_feasible: False if it broke a limit, so that its results may be made up.
        miss: The greatest value among the user's own constraints. Above 0, it broke one.
        is_enqueued: Whether the user chose its parameters.
        record: The facts behind our decision on it.
        decision: That decision in words, which start with its outcome. Empty if there was none.
    """

    name: str
    number: int = 0
    state: State
    params: Mapping[str, Any]
    nested_params: Mapping[str, Any] | None = None
    distributions: Mapping[str, BaseDistribution] = field(default_factory=dict)
    features: Mapping[str, float] = field(default_factory=dict)
    curve: Mapping[int, float] = field(default_factory=dict)
    elapsed: Mapping[int, float] = field(default_factory=dict)
    results: Mapping[str, float] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    started: float | None = None
    seconds: float | None = None
    is_feasible: bool = True
    miss: float | None = None
    is_enqueued: bool = False
    record: Record = field(default_factory=Record)
    decision: str = ""


@dataclass(frozen=True, kw_only=True)
class TrialLog:
    """One search.

    Attributes:
        name: The study's or experiment's name, or that of its file.
        objectives: Each objective's name, and its direction if that is known. Curves belong to
            the first.
        is_direction_recorded: False if only the objectives' names tell their directions.
        is_order_known: False if the trials' numbers say nothing of when they ran, as in a table
            that has no times and is sorted by score.
        origin: Where it was read from, without a password.
        notes: What the user should know about the reading, a sentence each.
        warnings: The same, for what calls a refit into question.
    """

    name: str
    objectives: Mapping[str, Direction | None]
    trials: Sequence[LoggedTrial]
    is_direction_recorded: bool = True
    is_order_known: bool = True
    origin: str = ""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
