"""What we store in an NNI experiment's folder: a JSON file for each proposal that we met."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

from nas_surrogate._internal.checks import (
    check_choice,
    check_mapping,
    check_text,
    check_whole_number,
)
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.logs.nni_metrics import plain
from nas_surrogate.logs.record import RECORD_KEY, Record

State = Literal["complete", "pruned", "failed", "running"]
Mode = Literal["maximize", "minimize"]

CHECKPOINTS = "checkpoint"
LEDGER = "nas-surrogate"
MODES = ("maximize", "minimize")


@dataclass(kw_only=True, eq=False)
class Entry:
    """One proposal, whether or not it became a trial.

    Attributes:
        number: Its place among all proposals, from 0.
        trial_id: NNI's name for its trial, once known.
        parameters: As the trial receives them.
        position: For each parameter, its place in its range or the name of its category.
        decision: The latest decision in words, which start with its outcome.
        curve: Its reports in order.
        result: Its final result, if one was reported.
    """

    number: int
    trial_id: str | None = None
    state: State = "running"
    optimize_mode: Mode | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    position: Mapping[str, float | str] = field(default_factory=dict)
    record: Record = field(default_factory=Record)
    decision: str = ""
    curve: list[float] = field(default_factory=list)
    result: float | None = None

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

    def to_json(self) -> dict[str, Any]:
        """The fields of its file."""
        return {
            **vars(self),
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
        return cls(
            number=check_whole_number("number", stored["number"], least=0),
            trial_id=stored["trial_id"] and check_text("trial_id", stored["trial_id"]),
            state=stored["state"],
            optimize_mode=stored["optimize_mode"],
            parameters=check_mapping("parameters", stored["parameters"]),
            position=check_mapping("position", stored["position"]),
            record=Record.from_attrs({RECORD_KEY: json.dumps(stored["record"])}),
            decision=check_text("decision", stored["decision"]),
            curve=curve,
            result=result,
        )


_FORMAT = FileFormat(
    "nas-surrogate NNI trial", "an NNI trial", tuple(one.name for one in fields(Entry))
)


def write_entry(ledger: Path, entry: Entry) -> None:
    """Save an entry, or replace its earlier self."""
    ledger.mkdir(parents=True, exist_ok=True)
    _FORMAT.write(ledger / f"{entry.number:06}.json", entry.to_json())


def read_ledger(ledger: Path) -> tuple[list[Entry], list[str]]:
    """The entries in order, and a sentence for each file that cannot be read."""
    entries, problems = [], []
    for path in _files(ledger):
        try:
            entries.append(_FORMAT.read(path, Entry.from_json))
        except (OSError, ValueError) as error:
            problems.append(f"One trial's record is left out. {error}")
    return sorted(entries, key=lambda entry: entry.number), problems


def next_number(ledger: Path) -> int:
    """A number that no file has, readable or not."""
    return max((int(path.stem) + 1 for path in _files(ledger)), default=0)


def find_ledger(folder: Path) -> Path | None:
    """The ledger of an experiment, given its folder, that of its checkpoints, or itself."""
    for place in (folder / CHECKPOINTS / LEDGER, folder / LEDGER, folder):
        if place.name == LEDGER and _files(place):
            return place
    return None


def _files(ledger: Path) -> list[Path]:
    return [path for path in ledger.glob("*.json") if path.stem.isdecimal()]
