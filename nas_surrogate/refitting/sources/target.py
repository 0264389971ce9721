"""Choosing what to predict, and its unit."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from nas_surrogate.logs.columns import (
    FALLING,
    LATENCY_WORDS,
    RISING,
    VALUE_NAMES,
    listing,
    named_column,
    names_table,
    words_in_order,
    words_of,
)
from nas_surrogate.refitting.sources.column_kinds import is_in_a_series
from nas_surrogate.tables import find_column

_MS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1e3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "micros", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e-6),
}
_OTHER_UNITS = {"cycles", "ticks", "clocks", "minutes", "mins", "hours", "frames", "fps"}
_NOT_A_TIME = {"log", "ratio", "relative", "normalized", "normalised", "rank", "score", "ssim"}
_LATENCY_NAMES = ["latency_ms", "latency", "ms", "time_ms", "median_ms", "mean_ms", "milliseconds"]
_PLAIN_NAMES = ["target", "objective", "y", "result", "metric"]


class Target(NamedTuple):
    """A column, its name in the result, and for a latency the ms in one of its units."""

    column: str
    name: str
    ms_per_unit: float | None = None

    @property
    def is_latency(self) -> bool:
        """Whether it is a latency."""
        return self.ms_per_unit is not None


def choose_target(names: Sequence[str], given: str | None) -> str:
    """The given one of ``names``, or else the one with the likeliest name.

    Raises:
        ValueError: If there is no such name, or no single likeliest.
    """
    table = names_table(names)
    if given is not None:
        return named_column(table, "target", given)
    usable = [name for name in names if not is_in_a_series(name, table)]
    metrics = [name for name in usable if words_of(name) & {*RISING, *FALLING}]
    rising = [name for name in metrics if words_of(name) & {*RISING}]
    times = [name for name in usable if _is_latency(name)]
    found = find_column(names_table(usable), *VALUE_NAMES, *_PLAIN_NAMES)
    # A lone word in a longer name, such as loss_scale, is too little to go by.
    clear = [n for n in rising or metrics if not words_of(n) & {"scale", "weight", "threshold"}]
    if found is None and len(clear) == 1:
        found = clear[0]
    if found is None and not clear:
        found = find_column(table, *_LATENCY_NAMES) or (times[0] if len(times) == 1 else None)
    if found is None:
        raise ValueError(
            "It is not clear what to predict. Name it with target= (--target), out of: "
            f"{listing(list(dict.fromkeys([*metrics, *times, *names])), 60)}."
        )
    return found


def describe_target(column: str, *, is_duration: bool = False) -> Target:
    """What a column's name says about its unit. Durations arrive in seconds.

    Raises:
        ValueError: If it is a latency in a unit that cannot be turned into ms.
    """
    if not _is_latency(column):
        return Target(column, column)
    words = words_in_order(column)
    if unit := next((word for word in words if word in _OTHER_UNITS), None):
        raise ValueError(
            f"The latency {column!r} is in {unit}. Convert it to milliseconds, and name it "
            "latency_ms."
        )
    # Only the last word is a unit for certain: lat_pixel_s_1 is a phone.
    unit = words[-1] if words[-1] in _MS_PER_UNIT and "ms" not in words else "ms"
    if unit == "ms":
        unit = next((word for word in words if len(word) > 1 and word in _MS_PER_UNIT), "ms")
    scale = 1e3 if is_duration else _MS_PER_UNIT[unit]
    if _MS_PER_UNIT[unit] == 1:
        return Target(column, column, scale)
    plain = unicodedata.normalize("NFKC", column)
    stem = re.sub(rf"[\W_]*{unit}(?:[\W_]*$|[)\]]?(?=[\W_]))", "", plain, flags=re.IGNORECASE)
    return Target(column, f"{stem}_ms", scale)


def _is_latency(name: str) -> bool:
    words = words_in_order(name)
    if not words or {*words} & {*_NOT_A_TIME, *RISING, *FALLING}:
        return False
    has_ms = _MS_PER_UNIT.get(words[-1]) == 1 or words[:2] == ["ms", "per"]
    return has_ms or bool(words_of(name) & LATENCY_WORDS)
