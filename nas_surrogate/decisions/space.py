"""A search space, learned from its trials: parameters as numbers, and new ones drawn from it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats

_JUMP_CHANCE = 0.15


class Dimension:
    """One parameter. Its values are held as numbers, and a category as its index.

    Attributes:
        distribution: What new values are drawn from: the latest one seen, if any.
        categories: The values, if they have no order. Otherwise None.
        low: The least value of every range that it has had.
        high: The greatest.
    """

    def __init__(self, value: Any, distribution: BaseDistribution | None) -> None:
        self.distribution = distribution
        self._learned: BaseDistribution | None = None
        self.categories: list[Any] | None = None
        self._levels = np.empty(0)
        self._allowed: tuple[object, Floats] = None, self._levels
        self.low, self.high, self.is_log = math.inf, -math.inf, False
        if isinstance(distribution, CategoricalDistribution):
            # The order of numbers such as batch sizes is worth more than their identity.
            if all(map(is_number, distribution.choices)):
                self._levels = np.unique(np.array(distribution.choices, dtype=float))
                self.low, self.high = self._levels[[0, -1]]
            else:
                self.categories = [_as_stored(choice) for choice in distribution.choices]
        elif distribution is None and not is_number(value):
            self.categories = []

    def learn(self, value: Any, distribution: BaseDistribution | None) -> bool:
        """Make room for a value and its range. Returns whether that changed anything."""
        if distribution is not None and distribution is self._learned:
            return False
        self._learned, self.distribution = distribution, distribution or self.distribution
        if self.categories is not None:
            given = getattr(distribution, "choices", [value] * (distribution is None))
            new = [one for one in map(_as_stored, given) if one not in self.categories]
            self.categories += new
            return bool(new)
        before = self.low, self.high, len(self._levels)
        if isinstance(distribution, CategoricalDistribution) and len(self._levels):
            self._levels = np.union1d(self._levels, [*filter(is_number, distribution.choices)])
            self.low, self.high = self._levels[[0, -1]]
        elif isinstance(distribution, FloatDistribution | IntDistribution):
            self.low = min(self.low, distribution.low)
            self.high = max(self.high, distribution.high)
            self.is_log = distribution.log and self.low > 0
        elif self.distribution is None and is_number(value):
            self.low, self.high = min(self.low, value), max(self.high, value)
            self.is_log = 0 < 20 * self.low < self.high
        return before != (self.low, self.high, len(self._levels))

    def encode(self, value: Any) -> float:
        """The number for a value, or NaN for one that this parameter cannot have."""
        if self.categories is None:
            return float(value) if type(value) in (int, float) or is_number(value) else math.nan
        value = _as_stored(value)
        return self.categories.index(value) if value in self.categories else math.nan

    def decode(self, number: float) -> Any:
        """The inverse of :meth:`encode`."""
        if self.categories is not None or len(self._levels):
            value = number if self.categories is None else self.categories[int(number)]
            choices = getattr(self.distribution, "choices", ())
            return next((one for one in choices if _as_stored(one) == value), value)
        return int(number) if isinstance(self.distribution, IntDistribution) else float(number)

    def position(self, numbers: Floats) -> Floats:
        """The place in the range from 0 to 1, where an absent number is in the middle."""
        if self.categories is not None:
            return np.where(np.isnan(numbers), -1.0, numbers)
        if not self.low < self.high:
            return np.full(len(numbers), 0.5)
        if len(self._levels):
            places = np.interp(numbers, self._levels, np.linspace(0, 1, len(self._levels)))
        elif self.is_log:
            places = np.log(numbers.clip(self.low) / self.low) / math.log(self.high / self.low)
        else:
            places = (numbers - self.low) / (self.high - self.low)
        return np.where(np.isnan(places), 0.5, places.clip(-0.5, 1.5))

    def at(self, places: Floats) -> Floats:
        """The allowed numbers at these places from 0 to 1. Uniform places give uniform draws."""
        distribution = self.distribution
        if isinstance(distribution, FloatDistribution | IntDistribution):
            margin = (distribution.step or 0) / 2
            ends = distribution.low - margin, distribution.high + margin
            return self.nearest(_between(*ends, places, is_log=distribution.log))
        if not len(options := self._options()):
            return _between(self.low, self.high, places, is_log=self.is_log)
        return options[(places * len(options)).astype(int).clip(0, len(options) - 1)]

    def nearest(self, numbers: Floats) -> Floats:
        """The nearest numbers that the latest distribution allows."""
        distribution = self.distribution
        if isinstance(distribution, FloatDistribution | IntDistribution):
            low, step = distribution.low, distribution.step
            if step:
                numbers = low + step * np.round((numbers - low) / step)
            return numbers.clip(low, distribution.high)
        if not len(options := self._options()):
            return numbers
        nearest = options[np.abs(numbers[:, None] - options).argmin(axis=1)]
        return np.where(np.isnan(numbers), math.nan, nearest)

    def _options(self) -> Floats:
        """The numbers of the choices that are allowed now, in order."""
        choices = getattr(self.distribution, "choices", self.categories or ())
        if self._allowed[0] is not choices or self.distribution is None:
            numbers = np.unique([self.encode(choice) for choice in choices]).astype(float)
            self._allowed = choices, numbers[~np.isnan(numbers)]
        return self._allowed[1]


def _as_stored(value: Any) -> Any:
    """A storage gives a tuple back as a list."""
    return [_as_stored(one) for one in value] if isinstance(value, tuple | list) else value


def _between(low: float, high: float, places: Floats, *, is_log: bool) -> Floats:
    return low * (high / low) ** places if is_log else low + places * (high - low)


class Space:
    """Every parameter that a search has shown so far, in order of name.

    A set of parameters is a row of numbers, with NaN for those that it does not have.

    Attributes:
        version: Rises whenever rows or positions change their meaning.
    """

    def __init__(self) -> None:
        self.dimensions: dict[str, Dimension] = {}
        self.version = 0

    def learn(self, params: Mapping[str, Any], ranges: Mapping[str, BaseDistribution]) -> None:
        """Take in one trial's parameters, with the distributions of those that have one."""
        for name, value in params.items():
            if name not in self.dimensions:
                new = {**self.dimensions, name: Dimension(value, ranges.get(name))}
                # Storages differ in the order of parameters, which must change no decision.
                self.dimensions = dict(sorted(new.items()))
                self.version += 1
            self.version += self.dimensions[name].learn(value, ranges.get(name))

    def encode(self, params: Iterable[Mapping[str, Any]]) -> Floats:
        """A row for each set of parameters."""
        dimensions = self.dimensions.items()
        rows = [
            [one.encode(given[name]) if name in given else math.nan for name, one in dimensions]
            for given in params
        ]
        return np.array(rows, dtype=float).reshape(len(rows), len(dimensions))

    def completed(self, params: Mapping[str, Any]) -> Floats:
        """The row of a trial that ended before it asked for all, as it would have at any value."""
        [row], seed = self.encode([params]), zlib.crc32(repr(key_of(params)).encode())
        return np.where(np.isnan(row), self.draw(1, np.random.default_rng(seed))[0], row)

    def decode(self, row: Floats) -> dict[str, Any]:
        """The parameters of a row."""
        pairs = zip(self.dimensions.items(), row.tolist(), strict=True)
        return {name: one.decode(number) for (name, one), number in pairs if not math.isnan(number)}

    def positions(self, rows: Floats) -> Floats:
        """Numbers as places from 0 to 1, and categories as their index or -1."""
        return self._by_column(rows, "position")

    def draw(self, n_rows: int, rng: np.random.Generator) -> Floats:
        """Rows drawn uniformly, with a value for every parameter."""
        return self._by_column(rng.random((n_rows, len(self.dimensions))), "at")

    def allowed(self, rows: Floats, rng: np.random.Generator) -> Floats:
        """``rows``, with a draw in place of each value that is absent or is no longer allowed."""
        result = self.draw(len(rows), rng)
        for column, dimension in enumerate(self.dimensions.values()):
            nearest = dimension.nearest(rows[:, column])
            np.copyto(result[:, column], nearest, where=~np.isnan(nearest))
        return result

    def mutate(self, rows: Floats, reach: Floats, rng: np.random.Generator) -> Floats:
        """Neighbours of ``rows``: a few parameters move by about ``reach`` of their range."""
        n_columns = max(rows.shape[1], 1)
        steps = reach[:, None] * rng.standard_normal(rows.shape)
        is_free = self.is_category | (rng.random(rows.shape) < _JUMP_CHANCE)
        places = np.where(is_free, rng.random(rows.shape), self.positions(rows) + steps)
        # A step past an end comes back in, or the ends would get far more than their share.
        places = np.abs(1 - np.abs(1 - places)).clip(0, 1)
        n_moves = rng.uniform(1, max(n_columns / 2, 2), (len(rows), 1))
        moves = (rng.random(rows.shape) < n_moves / n_columns) & ~np.isnan(rows)
        return np.where(moves, self._by_column(places, "at"), self.allowed(rows, rng))

    @property
    def is_category(self) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """For each column, whether its values have no order."""
        return np.array([one.categories is not None for one in self.dimensions.values()], bool)

    def _by_column(self, rows: Floats, method: str) -> Floats:
        result = np.empty_like(rows)
        for column, dimension in enumerate(self.dimensions.values()):
            result[:, column] = getattr(dimension, method)(rows[:, column])
        return result


def key_of(params: Mapping[str, Any]) -> object:
    """Equal for equal parameters."""
    return tuple(sorted((name, repr(_as_stored(value))) for name, value in params.items()))


def without_inactive(rows: Floats, seen: Floats, is_category: Sequence[bool]) -> Floats:
    """``rows``, with NaN for the conditional parameters that their trials would not ask for.

    A parameter that some of the ``seen`` rows lack is taken to depend on another whose values tell
    exactly which rows have it, as ``n_layers`` does for ``n_units_2``.
    """
    result, is_present = rows.copy(), ~np.isnan(seen)
    for column in np.flatnonzero(~is_present.all(axis=0) & is_present.any(axis=0)):
        best: tuple[int, Any] | None = None
        for parent in np.flatnonzero(is_present[is_present[:, column]].all(axis=0)):
            values, has_it = seen[is_present[:, parent]][:, [parent, column]].T
            with_it, without = set(values[~np.isnan(has_it)]), set(values[np.isnan(has_it)])
            if not without or with_it & without:
                continue
            # Values that recur tell it by themselves, and others by a threshold between them.
            n_values, is_absent = len(with_it) + len(without), np.isin(rows[:, parent], [*without])
            is_shown = n_values < len(values)
            if not is_category[int(parent)]:
                low, high = max(without) < min(with_it), min(without) > max(with_it)
                side = rows[:, parent] <= max(without) if low else rows[:, parent] >= min(without)
                is_absent = side if low or high else is_absent
                is_shown |= (low or high) and math.comb(n_values, len(without)) > 10 * len(seen[0])
            if is_shown and (best is None or n_values < best[0]):
                best = n_values, is_absent
        if best is not None:
            result[best[1], column] = math.nan
    return result
