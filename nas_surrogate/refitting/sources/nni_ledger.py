"""What we store in an NNI experiment's folder: a JSON file for each proposal that we met."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from nas_surrogate.formula.fields import check_choice, check_mapping, check_text
from nas_surrogate.formula.json_file import read_json, write_json
from nas_surrogate.pruning.record import RECORD_KEY, Record

State = Literal["complete", "pruned", "failed", "running"]
Mode = Literal["maximize", "minimize"]

CHECKPOINTS = "checkpoint"
LEDGER = "nas-surrogate"
MODES = ("maximize", "minimize")

_FORMAT = "nas-surrogate NNI trial"
_VERSION = 1
_STATES = ("complete", "pruned", "failed", "running")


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
        """The content of its file."""
        return {
            "format": _FORMAT,
            "version": _VERSION,
            **vars(self),
            "record": json.loads(self.record.to_text()),
            "curve": [_stored(value) for value in self.curve],
            "result": None if self.result is None else _stored(self.result),
        }

    @classmethod
    def from_json(cls, content: object) -> Self:
        """The inverse of :meth:`to_json`. Raises ``ValueError`` for anything else."""
        fields = dict(check_mapping("The file", content))
        check_choice("format", fields.pop("format", None), [_FORMAT])
        if (version := fields.pop("version", None)) != _VERSION:
            raise ValueError(f"It has format version {version!r}. Upgrade nas-surrogate.")
        try:
            fields["number"] = int(fields["number"])
            fields["record"] = Record.from_attrs({RECORD_KEY: json.dumps(fields["record"])})
            fields["curve"] = [float(value) for value in fields["curve"]]
            fields["result"] = None if fields["result"] is None else float(fields["result"])
            entry = cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"A field is missing or wrong: {error}.") from error
        check_choice("state", entry.state, _STATES)
        check_text("decision", entry.decision)
        check_mapping("parameters", entry.parameters)
        check_mapping("position", entry.position)
        return entry


def write_entry(ledger: Path, entry: Entry) -> None:
    """Save an entry, or replace its earlier self."""
    ledger.mkdir(parents=True, exist_ok=True)
    write_json(ledger / f"{entry.number:06}.json", entry.to_json())


def read_ledger(ledger: Path) -> tuple[list[Entry], list[str]]:
    """The entries in order, and a sentence for each file that cannot be read."""
    entries, problems = [], []
    for path in _files(ledger):
        try:
            entries.append(Entry.from_json(read_json(path)))
        except (OSError, ValueError) as error:
            problems.append(f"{path} is left out: {error}")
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


def _stored(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)
