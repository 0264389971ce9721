"""Where a parameter's value lies in its range, from 0 to 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nas_surrogate._internal.checks import is_number


def place_in_range(value: float, low: float, high: float, *, log: bool) -> float:
    """The place between two bounds. An enqueued or imported value may lie outside them."""
    value = min(max(value, low), high)
    scale = math.log if log else float
    return (scale(value) - scale(low)) / (scale(high) - scale(low)) if low < high else 0.5


def place_among(value: Any, choices: Sequence[Any]) -> float | None:
    """The rank among numbers such as batch sizes, whose order is worth more than their identity.

    Other choices have no order, which gives None.
    """
    if not all(map(is_number, choices)):
        return None
    return (sum(int(choice < value) for choice in choices) + 0.5) / len(choices)
