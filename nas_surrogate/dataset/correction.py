"""What a user's own trials add to the shipped prediction: the mean of a Gaussian process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from nas_surrogate._internal.checks import (
    check_mapping,
    check_number,
    check_record,
    check_text,
    wrong_field,
)
from nas_surrogate._internal.columns import Floats

_FARTHEST = 1e3
_BLOCK_ROWS = 4096


class Axis(NamedTuple):
    """A column as a coordinate: its distance from ``centre``, in units of ``length``."""

    column: str
    is_log: bool
    centre: float
    length: float

    def locate(self, columns: Mapping[str, Floats]) -> Floats:
        """An unknown value is at the centre."""
        with np.errstate(all="ignore"):
            values = np.log(columns[self.column]) if self.is_log else columns[self.column]
            return np.nan_to_num((values - self.centre) / self.length).clip(-_FARTHEST, _FARTHEST)


def locate(axes: Sequence[Axis], columns: Mapping[str, Floats]) -> Floats:
    """One point per row."""
    return np.column_stack([axis.locate(columns) for axis in axes])


def similarity(a: Floats, b: Floats) -> Floats:
    """1 for equal points, and falling with their distance."""
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    return np.exp(-squares.clip(0) / 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Correction:
    """A shift, a stretch, and a bump around each trial.

    Attributes:
        level: Added to every prediction.
        slope: Times ``height_above_chance``, the shipped prediction's share of the way from chance
            to the baseline.
        axes: What trials are compared by.
        points: The trials on those axes.
        weights: The height of each one's bump, in units of ``spread``.
        widening: The factor on the width of intervals, in place of the description's.
        aliases: For some of Stage 2's inputs, the user's name for it.
        full_marks: 1, or 100 if the user's accuracies are percentages.
    """

    level: float
    slope: float
    axes: tuple[Axis, ...]
    points: Floats
    weights: Floats
    widening: float = 1.0
    aliases: Mapping[str, str] = field(default_factory=dict)
    full_marks: float = 1.0

    def __call__(self, columns: Mapping[str, Floats]) -> Floats:
        """The change in each row's accuracy, from 0 to 1."""
        points = locate(self.axes, columns)
        bumps = np.empty(len(points))
        for start in range(0, len(points), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            bumps[rows] = similarity(points[rows], self.points) @ self.weights
        return self.level + self.slope * columns["height_above_chance"] + columns["spread"] * bumps

    def to_json(self) -> dict[str, Any]:
        """The inverse of ``from_json``."""
        return {
            **vars(self),
            "axes": [axis._asdict() for axis in self.axes],
            "points": self.points.tolist(),
            "weights": self.weights.tolist(),
            "aliases": dict(self.aliases),
        }

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raises ``ValueError`` on a malformed one."""
        record = check_record("correction", value, required=cls.__dataclass_fields__)
        axes = tuple(map(_read_axis, _list("axes", record["axes"])))
        weights = _numbers("weights", record["weights"], None)
        points = [_numbers("points", p, len(axes)) for p in _list("points", record["points"])]
        if len(points) != len(weights):
            raise wrong_field("correction.points", f"{len(weights)} long, like weights", points)
        aliases = check_mapping("correction.aliases", record["aliases"])
        return cls(
            level=_bounded("level", record["level"]),
            slope=_bounded("slope", record["slope"]),
            axes=axes,
            points=np.array(points),
            weights=weights,
            widening=_bounded("widening", record["widening"], low=0),
            aliases={name: check_text("An alias", alias) for name, alias in aliases.items()},
            full_marks=_bounded("full_marks", record["full_marks"], low=1),
        )


def _read_axis(value: object) -> Axis:
    record = check_record("An axis", value, required=Axis._fields)
    if not isinstance(record["is_log"], bool):
        raise wrong_field("An axis's is_log", "true or false", record["is_log"])
    if not (length := check_number("An axis's length", record["length"])) > 0:
        raise wrong_field("An axis's length", "above 0", length)
    centre = check_number("An axis's centre", record["centre"])
    return Axis(check_text("An axis's column", record["column"]), record["is_log"], centre, length)


def _list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise wrong_field(f"correction.{name}", "a list that is not empty", value)
    return value


def _numbers(name: str, value: object, length: int | None) -> Floats:
    numbers = [_bounded(name, item) for item in _list(name, value)]
    if length not in (None, len(numbers)):
        raise wrong_field(f"Each of correction.{name}", f"{length} numbers", value)
    return np.array(numbers)


def _bounded(name: str, value: object, low: float = -1e9) -> float:
    if not low <= (number := check_number(f"correction.{name}", value)) <= 1e9:
        raise wrong_field(f"correction.{name}", f"from {low:g} to 1e9", value)
    return number
