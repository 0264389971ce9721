"""The user's options for proposing, gating and stopping, checked."""

from __future__ import annotations

import dataclasses
import functools
import logging
import numbers
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, get_args

from nas_surrogate import catalog
from nas_surrogate._internal.checks import check_choice, check_count, is_number, wrong_field
from nas_surrogate.decisions.history import history_in, read_history, stored_history
from nas_surrogate.decisions.knowledge import Knowledge, shipped
from nas_surrogate.decisions.timeline import Alignment
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import ROLES
from nas_surrogate.surrogates.base import R2, Surrogate

Mode: TypeAlias = Literal["safe", "fast"]
SurrogateLike: TypeAlias = Surrogate | str | os.PathLike[str] | None

_NO_PRIOR = "none"
# In a pickle, the columns may have keys that nothing reads, and are sifted apart.
_DROPPED = ("seed", "finish_by", "columns")
_FIRST_OPTIONS = ("max_steps", "max_reject_rate", "columns")

_warn_once = functools.cache(logging.getLogger("nas_surrogate").warning)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What decisions depend on, apart from the trials. ``SurrogatePruner`` documents each."""

    surrogate: Surrogate | Literal["none"] | None = None
    max_steps: int | None = None
    max_reject_rate: float = 0.7
    time_budget: float | None = None
    columns: Mapping[str, str | float] = field(default_factory=dict)
    mode: Mode = "safe"
    n_warmup_steps: int = 0
    dry_run: bool = False
    align: Alignment = "auto"
    history: Sequence[TrialLog] = ()
    # In fast mode, our sampler's first full run is a second look after at most so many trials.
    n_first_looks: int = 4
    knowledge: Knowledge = field(default_factory=shipped)

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            object.__setattr__(self, "max_steps", check_count("max_steps", self.max_steps))
        if not is_number(self.max_reject_rate) or not 0 <= self.max_reject_rate < 1:
            raise wrong_field("max_reject_rate", "at least 0 and below 1", self.max_reject_rate)
        object.__setattr__(self, "max_reject_rate", float(self.max_reject_rate))
        if not isinstance(self.n_warmup_steps, numbers.Integral) or self.n_warmup_steps < 0:
            raise wrong_field("n_warmup_steps", "a whole number from 0", self.n_warmup_steps)
        if self.dry_run not in (True, False):
            raise TypeError(f"dry_run must be True or False, but got {self.dry_run!r}.")
        check_choice("mode", self.mode, get_args(Mode))
        check_choice("align", self.align, get_args(Alignment))
        self._check_columns()
        if self.time_budget is not None:
            if not is_number(self.time_budget) or self.time_budget <= 0:
                raise wrong_field("time_budget", "seconds, above 0", self.time_budget)
            object.__setattr__(self, "time_budget", float(self.time_budget))
            object.__setattr__(self, "mode", "fast")

    @classmethod
    def from_arguments(
        cls,
        surrogate: SurrogateLike = None,
        *,
        columns: Any = None,
        history: Any = None,
        **rest: Any,
    ) -> Self:
        """Check a constructor's arguments, and load the surrogate and the earlier searches."""
        return cls(
            surrogate=_load(surrogate),
            columns={} if columns is None else columns,
            history=read_history(history),
            **rest,
        )

    @classmethod
    def from_pickle(cls, arguments: Mapping[str, Any]) -> Self:
        """The options for these :meth:`arguments`, less those that later releases have dropped."""
        options = cls.from_arguments(**{k: v for k, v in arguments.items() if k not in _DROPPED})
        columns = {k: v for k, v in arguments.get("columns", {}).items() if k in options._inputs()}
        return dataclasses.replace(options, columns=columns)

    def arguments(self) -> dict[str, Any]:
        """The arguments that are not at their defaults, which is all that a pickle holds."""
        for surrogate in self.surrogates:
            _mention_trials(history_in(surrogate))
        history = {"history": pickled_history(self.history)} if self.history else {}
        return self._chosen() | history

    def _chosen(self) -> dict[str, Any]:
        defaults = vars(Options(knowledge=self.knowledge))
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def describe(self) -> str:
        """Those arguments as they would be typed, with names for what was loaded."""
        arguments = self._chosen()
        if self.history:
            arguments["history"] = [log.name for log in self.history]
        first = arguments.pop("surrogate", None)
        words = [repr(first.card.name if isinstance(first, Surrogate) else first)] * bool(first)
        return ", ".join([*words, *(f"{name}={value!r}" for name, value in arguments.items())])

    @classmethod
    def from_first_release(cls, settings: Any) -> Self:
        """The options in a pickle of the first release, which listed the built-in priors too."""
        own = [
            one
            for one in settings.surrogates[: len(settings.shares)]
            if one.card.name != "lemur-prior"
        ]
        return cls.from_pickle(
            {name: getattr(settings, name) for name in _FIRST_OPTIONS}
            | {"surrogate": next(iter(own), None)}
        )

    def with_history(self, history: Sequence[TrialLog]) -> Self:
        """These options, with more earlier searches."""
        known = {(log.name, len(log.trials)) for log in self.history}
        more = [log for log in history if (log.name, len(log.trials)) not in known]
        return dataclasses.replace(self, history=[*self.history, *more])

    @property
    def surrogates(self) -> list[Surrogate]:
        """The surrogate that the user chose, if any."""
        return [self.surrogate] if isinstance(self.surrogate, Surrogate) else []

    @property
    def default_share(self) -> float | None:
        """The belief in the default prior's terms, or None if they are left out."""
        if self.surrogate == _NO_PRIOR:
            return None
        # A refitted formula, which has this score, joins the default. Any other replaces it.
        return float(all(R2 in one.card.scores or bool(one._searches) for one in self.surrogates))

    def _inputs(self) -> list[str]:
        """The keys that ``columns`` may have."""
        read = [*self.surrogates, catalog.built_in("lemur-prior")]
        names = dict.fromkeys([*ROLES, *(name for one in read for name in one.inputs)])
        return [name for name in names if name != "epoch"]

    def _check_columns(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise TypeError(
                f'columns must be a dict such as {{"lr": "eta"}}, but got {self.columns!r}.'
            )
        for name, source in self.columns.items():
            if name not in (inputs := self._inputs()):
                raise ValueError(
                    f"columns has the key {name!r}, which the surrogate does not read. Its keys "
                    f"are the inputs ({', '.join(inputs)}), and its values your parameters."
                )
            if not isinstance(source, str) and not is_number(source):
                raise wrong_field(f"columns[{name!r}]", "a parameter's name or a number", source)


def seed_of(seed: int | None) -> int:
    """A sampler's seed, checked, or a random one."""
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be a whole number or None, but got {seed!r}.")
    return secrets.randbits(32) if seed is None else int(seed)


def pickled_history(history: Sequence[TrialLog]) -> dict[str, Any] | None:
    """Earlier searches as a pickle holds them. The user is told, as they may send it on."""
    _mention_trials(history)
    return stored_history(history)


def _mention_trials(logs: Sequence[TrialLog]) -> None:
    for log in logs:
        _warn_once(
            f"This pickle carries the parameters and results of {len(log.trials)} trials of the "
            f"earlier search {log.name!r}."
        )


def _load(surrogate: SurrogateLike) -> Surrogate | Literal["none"] | None:
    if surrogate is None or isinstance(surrogate, Surrogate):
        return surrogate
    if not isinstance(surrogate, str | os.PathLike):
        raise TypeError(
            "surrogate must be a built-in name, a path or what nas_surrogate.load returns, "
            f"but got {surrogate!r}."
        )
    return "none" if surrogate == _NO_PRIOR else catalog.load(surrogate)
