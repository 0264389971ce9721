"""What every surrogate offers, whatever model is behind it."""

from __future__ import annotations

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import (
    check_choice,
    check_mapping,
    check_number,
    check_record,
    check_text,
    check_whole_number,
    read_as,
    wrong_field,
)
from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate._internal.files import FileFormat

MAX_TEXTS = 50_000
MAX_TEXT_CHARACTERS = 1_000_000

_FORMAT = FileFormat("nas-surrogate", "a surrogate", ("kind", "card", "model"), 2, ("searches",))

# The key of a card's provenance that names its epoch input, if that is not "epoch".
EPOCH_COLUMN = "epoch_column"
# The entry that says that a log did not tell which way its target is better.
DIRECTION, GUESSED = "direction", "guessed"
# The score that tells a refitted formula's card from others.
R2 = "r2_held_out"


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
            object.__setattr__(self, "epoch", check_whole_number("card.epoch", self.epoch))
        if not isinstance(self.limits, list | tuple):
            raise wrong_field("card.limits", "a list of sentences", self.limits)
        limits = tuple(check_text("Each of card.limits", limit) for limit in self.limits)
        object.__setattr__(self, "limits", limits)
        checks = {"ranges": _check_range, "scores": check_number, "provenance": check_text}
        for name, check in checks.items():
            items = check_mapping(f"card.{name}", getattr(self, name)).items()
            object.__setattr__(self, name, {k: check(f"card.{name}[{k!r}]", v) for k, v in items})


class KeptTrial(TypedDict):
    """A trial that is kept as history. None stands for what is not a finite number."""

    params: Mapping[str, Any]
    features: Mapping[str, float]
    curve: Sequence[float | None]
    result: float | None


class Surrogate(ABC):
    """A cheap model that predicts one target from named columns.

    It pickles as the JSON that ``save`` writes, so a pickle names its class and nothing within it.
    The first release pickled attributes: a class that changes them converts in ``__setstate__``.
    """

    kind: ClassVar[str]
    # Whether an input that is NaN counts as unknown, and still gives a prediction.
    accepts_unknown: ClassVar[bool] = False
    card: Card
    # By name, the telling trials of each search behind a refit, for the next search to learn from.
    _searches: Mapping[str, Sequence[KeptTrial]] = {}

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
        document = self._document()
        _from_document(document, {self.kind: type(self)})  # Refuse what could not be loaded.
        _FORMAT.write(Path(path).expanduser(), document)

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        text = json.dumps(_FORMAT.document(self._document()), separators=(",", ":"))
        return type(self)._unpickle, (text,)

    @classmethod
    def _unpickle(cls, text: str) -> Self:
        """Pickles call this by its name. A file's limits on size do not hold for them."""
        return cls._restore(_FORMAT.check_header(json.loads(text)))

    @classmethod
    def _restore(cls, document: Mapping[str, Any]) -> Self:
        model = check_mapping("model", document["model"])
        surrogate = cls._from_body(read_card(document["card"]), model)
        searches = read_as(Mapping[str, list[KeptTrial]], "searches", document.get("searches", {}))
        if not all(searches.values()):
            raise wrong_field("Each of searches", "a list of trials", [])
        surrogate._searches = searches
        return surrogate

    def _document(self) -> dict[str, Any]:
        extra = {"searches": self._searches} if self._searches else {}
        return {"kind": self.kind, "card": asdict(self.card), "model": self._body(), **extra}

    @abstractmethod
    def _body(self) -> dict[str, Any]:
        """The model itself, as JSON values."""

    @classmethod
    @abstractmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        """The inverse of ``_body``. Raises ``ValueError`` on a malformed one."""


def read_surrogate(path: Path, kinds: Mapping[str, type[Surrogate]]) -> Surrogate:
    """The inverse of ``Surrogate.save``, given the class of each kind."""
    return _FORMAT.read(path, lambda document: _from_document(document, kinds))


def _from_document(document: Mapping[str, Any], kinds: Mapping[str, type[Surrogate]]) -> Surrogate:
    _check_amount_of_text(document)
    kind = check_text("kind", document["kind"])
    if kind not in kinds:
        raise ValueError(
            f"Its kind is {kind[:40]!r}, but only {', '.join(map(repr, kinds))} can be used here. "
            "If a later release wrote it, upgrade nas-surrogate."
        )
    return kinds[kind]._restore(document)


def read_card(value: object) -> Card:
    """The card that a stored mapping holds."""
    required = ("name", "target", "direction", "units")
    optional = [entry.name for entry in fields(Card) if entry.name not in required]
    return Card(**check_record("card", value, required=required, optional=optional))


def _check_amount_of_text(document: Mapping[str, Any]) -> None:
    """Bound the parsing that a file of many formulas can ask for, whatever its kind."""
    n_texts = n_characters = 0
    waiting: list[Iterable[Any]] = [[document]]
    while waiting:
        for value in waiting.pop():
            if type(value) in (float, int):
                continue
            if isinstance(value, str):
                n_texts, n_characters = n_texts + 1, n_characters + len(value)
                if n_texts > MAX_TEXTS or n_characters > MAX_TEXT_CHARACTERS:
                    raise ValueError(
                        f"Its names and formulas pass the limit of {MAX_TEXTS:,} texts or of "
                        f"{MAX_TEXT_CHARACTERS:,} characters in all. Use a smaller model."
                    )
            elif isinstance(value, Mapping):
                waiting += [value.keys(), value.values()]
            elif isinstance(value, list | tuple):
                waiting.append(value)


def _check_range(name: str, value: object) -> tuple[float, float]:
    if isinstance(value, list | tuple) and len(value) == 2:
        low, high = (check_number(name, bound) for bound in value)
        if low <= high:
            return low, high
    raise wrong_field(name, "[low, high] with low <= high", value)


def middle_of(low: float, high: float) -> float:
    """What stands in for an absent input, in a refit and in the search that uses its formula."""
    return math.sqrt(low * high) if low > 0 else (low + high) / 2
