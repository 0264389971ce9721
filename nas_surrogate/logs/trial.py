"""The trials of one search, in the same form whichever framework ran them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class LoggedTrial:
    """One trial.

    Attributes:
        name: Its number or id in the log.
        state: ``"pruned"`` covers every trial that was stopped or turned away on purpose.
        params: Its parameters by the user's names, nested ones joined with dots.
        features: The columns of its model's features, if we recorded them.
        curve: Its reports by step.
        results: For a complete trial, its final value on each objective, by name.
        attrs: The user's other values about it: user attributes, or a metric's further keys.
        seconds: How long it ran.
        is_feasible: False if it broke a limit, so that its results may be made up.
    """

    name: str
    state: Literal["complete", "pruned", "failed", "running"]
    params: Mapping[str, Any]
    features: Mapping[str, float] = field(default_factory=dict)
    curve: Mapping[int, float] = field(default_factory=dict)
    results: Mapping[str, float] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    is_feasible: bool = True


@dataclass(frozen=True, kw_only=True)
class TrialLog:
    """One search.

    Attributes:
        name: The study's or experiment's name, or that of its file.
        objectives: Each objective's name, and its direction if the log records one. Curves
            belong to the first.
        notes: What the user should know about the reading, a sentence each.
        warnings: The same, for what calls a refit into question.
    """

    name: str
    objectives: Mapping[str, Literal["maximize", "minimize"] | None]
    trials: Sequence[LoggedTrial]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
