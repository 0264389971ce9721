"""The trial store in an NNI experiment's folder: a JSON file for each proposal."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from nas_surrogate._internal.checks import (
    check_choice,
    check_mapping,
    check_number,
    check_text,
    check_whole_number,
    wrong_field,
)
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.logs.nni_metrics import DEFAULT, flatten, plain
from nas_surrogate.logs.record import RECORD_KEY, Record
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import State

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

Mode = Literal["maximize", "minimize"]

CHECKPOINTS = "checkpoint"
STORE = "nas-surrogate"
MODES = ("maximize", "minimize")
_TIMES = ("started", "seconds")


@dataclass(kw_only=True, eq=False)
class StoredProposal:
    """The file of one proposal, whether or not it became a trial, as the adapter updates it.

    Everything else reads it through :meth:`as_logged`.

    Attributes:
        number: Its place among all proposals, from 0.
        trial_id: NNI's name for its trial, once known.
        parameters: As the trial receives them.
        distributions: Those of its parameters, by flat name, as far as the search space is known.
        decision: The latest decision in words, which start with its outcome.
        curve: Its reports in order.
        result: Its final result, if one was reported.
        started: When it began, in seconds since the Unix epoch.
        seconds: How long it ran.
    """

    number: int
    trial_id: str | None = None
    state: State = "running"
    optimize_mode: Mode | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    distributions: Mapping[str, BaseDistribution] = field(default_factory=dict)
    record: Record = field(default_factory=Record)
    decision: str = ""
    curve: list[float] = field(default_factory=list)
    result: float | None = None
    started: float | None = None
    seconds: float | None = None

    @property
    def outcome(self) -> str:
        """The decision in one word, or an empty string."""
        return self.decision.partition(": ")[0]

    @property
    def reason(self) -> str:
        """The rest of the decision."""
        return self.decision.partition(": ")[2]

    @property
    def is_turned_away(self) -> bool:
        """Whether it was kept from becoming a trial."""
        return self.outcome in ("rejected", "infeasible", "broken")

    @property
    def value(self) -> float | None:
        """What a complete trial scored. An assessor alone sees only the last report."""
        if self.state != "complete":
            return None
        return self.curve[-1] if self.result is None and self.curve else self.result

    def as_logged(self) -> LoggedTrial:
        """The trial as it stands now."""
        return LoggedTrial(
            name=self.trial_id or f"proposal {self.number}",
            number=self.number,
            state=self.state,
            params=flatten(self.parameters, self.distributions),
            nested_params=self.parameters,
            distributions=self.distributions,
            features=self.record.features,
            curve=dict(enumerate(self.curve, 1)),
            results={} if self.value is None else {DEFAULT: self.value},
            started=self.started,
            seconds=self.seconds,
            is_feasible=not self.record.is_infeasible,
            record=self.record,
            decision=self.decision,
        )

    def to_json(self) -> dict[str, Any]:
        """The fields of its file."""
        from optuna.distributions import distribution_to_json as to_text  # Slow, for a tuner.

        return {
            **vars(self),
            "distributions": {n: json.loads(to_text(d)) for n, d in self.distributions.items()},
            "record": json.loads(self.record.to_text()),
            "curve": plain(self.curve),
            "result": plain(self.result),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of :meth:`to_json`. Raises ``ValueError`` for anything else."""
        check_choice("state", stored["state"], get_args(State))
        try:
            curve = [float(value) for value in stored["curve"]]
            result = None if stored["result"] is None else float(stored["result"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"curve and result must hold numbers: {error}.") from error
        # Version 1 has none. A search that goes on takes them from its search space.
        ranges = check_mapping("distributions", stored.get("distributions", {}))
        return cls(
            number=check_whole_number("number", stored["number"], least=0),
            trial_id=stored["trial_id"] and check_text("trial_id", stored["trial_id"]),
            state=stored["state"],
            optimize_mode=stored["optimize_mode"],
            parameters=check_mapping("parameters", stored["parameters"]),
            distributions={name: _distribution_from_json(name, d) for name, d in ranges.items()},
            record=Record.from_attrs({RECORD_KEY: json.dumps(stored["record"])}),
            decision=check_text("decision", stored["decision"]),
            curve=curve,
            result=result,
            **{n: check_number(n, stored[n]) for n in _TIMES if stored.get(n) is not None},
        )


# Version 1 has "position" in place of "distributions", and only version 3 has the times.
_VARYING = ("position", "distributions", *_TIMES)
_FIELDS = tuple(one.name for one in fields(StoredProposal) if one.name not in _VARYING)
_FORMAT = FileFormat("nas-surrogate NNI trial", "an NNI trial", _FIELDS, 3, optional=_VARYING)


def write_trial(store: Path, trial: StoredProposal) -> None:
    """Save a trial, or replace its file."""
    store.mkdir(parents=True, exist_ok=True)
    _FORMAT.write(store / f"{trial.number:06}.json", trial.to_json())


def read_store(store: Path) -> tuple[list[StoredProposal], list[str]]:
    """The trials in order, and a sentence for each file that cannot be read."""
    trials, problems = [], []
    for path in _files(store):
        try:
            trials.append(_FORMAT.read(path, StoredProposal.from_json))
        except (OSError, ValueError) as error:
            problems.append(f"One trial's record is left out. {error}")
    return sorted(trials, key=lambda trial: trial.number), problems


def next_number(store: Path) -> int:
    """A number that no file has, readable or not."""
    return max((int(path.stem) + 1 for path in _files(store)), default=0)


def find_store(folder: Path) -> Path | None:
    """The trial store of an experiment, given its folder, that of its checkpoints, or itself."""
    for place in (folder / CHECKPOINTS / STORE, folder / STORE, folder):
        if place.name == STORE and _files(place):
            return place
    return None


def _files(store: Path) -> list[Path]:
    return [path for path in store.glob("*.json") if path.stem.isdecimal()]


def _distribution_from_json(name: str, stored: Any) -> BaseDistribution:
    from optuna.distributions import json_to_distribution

    try:
        return json_to_distribution(json.dumps(stored))
    except (KeyError, TypeError, ValueError) as error:
        raise wrong_field(f"distributions[{name!r}]", "an Optuna distribution", stored) from error
