"""What every surrogate offers, whatever model is behind it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from nas_surrogate.formula.columns import Floats, Table, read_columns
from nas_surrogate.formula.fields import (
    check_choice,
    check_mapping,
    check_number,
    check_record,
    check_text,
    wrong_field,
)
from nas_surrogate.formula.json_file import read_json, write_json

__all__ = ["Card", "Floats", "Surrogate", "Table", "read_columns", "read_surrogate"]

_FORMAT = "nas-surrogate"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Card:
    """What a surrogate predicts, what it was fitted on and how well it did.

    Attributes:
        name: What messages and reports call it.
        target: The quantity predicted, such as ``"accuracy"``.
        direction: Which way the target is better.
        units: The units of a prediction.
        epoch: The epoch that a prediction is for, if it is a fixed one.
        ranges: The least and greatest value of each input in the data behind it.
        scores: Validation figures by name.
        limits: What a user should know before trusting it, a sentence each.
        provenance: Where it came from, and who is to be credited.
    """

    name: str
    target: str
    direction: Literal["maximize", "minimize"]
    units: str
    epoch: int | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    limits: tuple[str, ...] = ()
    provenance: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("name", "target", "units"):
            check_text(f"card.{name}", getattr(self, name))
        check_choice("card.direction", self.direction, ("maximize", "minimize"))
        # Plain copies, so that numpy scalars can be saved and a loaded card equals the saved one.
        if self.epoch is not None:
            object.__setattr__(self, "epoch", _check_count("card.epoch", self.epoch))
        if not isinstance(self.limits, list | tuple):
            raise wrong_field("card.limits", "a list of sentences", self.limits)
        limits = tuple(check_text("Each of card.limits", limit) for limit in self.limits)
        object.__setattr__(self, "limits", limits)
        checks = {"ranges": _check_range, "scores": check_number, "provenance": check_text}
        for name, check in checks.items():
            items = check_mapping(f"card.{name}", getattr(self, name)).items()
            object.__setattr__(self, name, {k: check(f"card.{name}[{k!r}]", v) for k, v in items})


class Surrogate(ABC):
    """A cheap model that predicts one target from named columns."""

    kind: ClassVar[str]
    card: Card

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""

    @abstractmethod
    def predict(self, table: Table) -> Floats:
        """One prediction per row, in the target's own units."""

    def in_range(self, table: Table) -> NDArray[np.bool_]:
        """For each row, whether it lies within all of ``card.ranges``. A NaN does not."""
        columns, n_rows = read_columns(table, self.card.ranges)
        inside = np.ones(n_rows, dtype=bool)
        for name, (low, high) in self.card.ranges.items():
            inside &= (low <= columns[name]) & (columns[name] <= high)
        return inside

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file for ``nas_surrogate.load``. A failed save leaves the old file whole."""
        body = self._body()
        self._from_body(self.card, body)  # Refuse now what could not be loaded later.
        header = {"format": _FORMAT, "version": _VERSION, "kind": self.kind}
        write_json(Path(path).expanduser(), {**header, "card": asdict(self.card), "model": body})

    @abstractmethod
    def _body(self) -> dict[str, Any]:
        """The model itself, as JSON values."""

    @classmethod
    @abstractmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        """The inverse of ``_body``. Raises ``ValueError`` on a malformed one."""


def read_surrogate(path: Path, kinds: Mapping[str, type[Surrogate]]) -> Surrogate:
    """The inverse of ``Surrogate.save``, given the class of each kind."""
    try:
        document = _check_header(read_json(path))
        kind = check_text("kind", document["kind"])
        if kind not in kinds:
            raise ValueError(
                f"Its kind is {kind[:40]!r}, but this release reads {', '.join(map(repr, kinds))}. "
                "If a later release wrote it, upgrade nas-surrogate."
            )
        required = ("name", "target", "direction", "units")
        optional = [entry.name for entry in fields(Card) if entry.name not in required]
        card = Card(**check_record("card", document["card"], required=required, optional=optional))
        return kinds[kind]._from_body(card, check_mapping("model", document["model"]))
    except ValueError as error:
        raise ValueError(f"Cannot load {str(path)!r}: {error}") from error


def _check_header(document: Any) -> Mapping[str, Any]:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(
            f'It is not a surrogate: it lacks "format": "{_FORMAT}". '
            "Give a file that a surrogate's save() wrote."
        )
    # The version comes before the other fields, which a newer format may have changed.
    version = _check_count("version", document.get("version"))
    if version > _VERSION:
        raise ValueError(
            f"It has format version {version}, but this release reads up to version {_VERSION}. "
            "Upgrade nas-surrogate."
        )
    return check_record(
        "The file", document, required=("format", "version", "kind", "card", "model")
    )


def _check_count(name: str, value: object) -> int:
    number = check_number(name, value)
    if number < 1 or not number.is_integer():
        raise wrong_field(name, "a whole number from 1", value)
    return int(number)


def _check_range(name: str, value: object) -> tuple[float, float]:
    if isinstance(value, list | tuple) and len(value) == 2:
        low, high = (check_number(name, bound) for bound in value)
        if low <= high:
            return low, high
    raise wrong_field(name, "[low, high] with low <= high", value)
