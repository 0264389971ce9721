"""The trials of one search, in the same form whichever framework ran them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from nas_surrogate.logs.record import Record

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

State: TypeAlias = Literal["complete", "pruned", "failed", "running"]


@dataclass(frozen=True, kw_only=True)
class LoggedTrial:
    """One trial.

    Attributes:
        name: Its number or id in the log.
        number: Its place in the search, from 0.
        state: ``"pruned"`` covers every trial that was stopped or turned away on purpose.
        params: Its parameters by the user's names, nested ones joined with dots.
        distributions: The range or the choices of each parameter, where the source tells.
        features: The columns of its model's features, if we recorded them.
        curve: Its reports by step.
        results: For a complete trial, its final value on each objective, by name.
        attrs: The user's other values about it: user attributes, or a metric's further keys.
        seconds: How long it ran.
        is_feasible: False if it broke a limit, so that its results may be made up.
        is_enqueued: Whether the user chose its parameters.
        record: The facts behind our decision on it.
        decision: That decision in words, which start with its outcome. Empty if there was none.
    """

    name: str
    number: int = 0
    state: State
    params: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution] = field(default_factory=dict)
    features: Mapping[str, float] = field(default_factory=dict)
    curve: Mapping[int, float] = field(default_factory=dict)
    results: Mapping[str, float] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    is_feasible: bool = True
    is_enqueued: bool = False
    record: Record = field(default_factory=Record)
    decision: str = ""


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


_WORDS: dict[State, str] = {
    "complete": "completed?|finished|succe(ss|ssful|eded)|done|ok|terminated|converged|trained",
    "pruned": "pruned|(early)?stop(ped)?|killed|(user|sys)?cancell?ed|rejected|timed?out|aborted",
    "failed": "fail(ed|ure)?|error(ed)?|crash(ed)?|oom|diverged",
    "running": "running|waiting|pending|queued|paused|scheduled",
}


def state_of(word: object) -> State | None:
    """The state that a word such as ``EARLY_STOPPED`` stands for, if it is a known one."""
    key = re.sub(r"[\W_]", "", str(word).lower()).removeprefix("trialstate")
    return next((state for state, words in _WORDS.items() if re.fullmatch(words, key)), None)
