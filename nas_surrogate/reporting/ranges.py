"""Whether to narrow or widen a parameter's range, where the trials and a model of them agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.page import quantity

BEST_SHARE = 0.2

# By chance, the best fifth miss this many trials at one end of a range 1 time in 28.
_MIN_TRIALS_CUT_OFF = 15
# The best trials crowd an end if half of them lie within this share of the range from it.
_EDGE = 0.2
_MIN_VALUES = 3


@dataclass(frozen=True)
class RangeChange:
    """A parameter's new range. An end that is None is to move outwards."""

    name: str
    action: Literal["narrow", "widen"]
    low: float | None
    high: float | None
    sentence: str


@dataclass(frozen=True, kw_only=True)
class SearchedRange:
    """One numeric parameter of a search.

    Attributes:
        best: Its values in the best trials, which are about ``BEST_SHARE`` of all or fewer.
        others: Its values in the other trials.
        merit: What a model expects of the best trials, had they all taken this value. Greater is
            better.
        judge: What the advice calls that model.
        n_leading: If ``best`` is in order, how many of them show where the optimum lies.
    """

    name: str
    low: float
    high: float
    is_log: bool
    best: Floats
    others: Floats
    merit: Callable[[float], float]
    judge: str
    n_leading: int | None = None

    def changes(self, inner: Floats | None, barred: Container[str] = ()) -> list[RangeChange]:
        """The advice. To be widened, an end must beat the ``inner`` values, if those are given.

        The ``barred`` sides, ``"below"`` or ``"above"``, cannot be widened.
        """
        name, best, merit = self.name, self.best, self.merit
        if len(np.unique([*best, *self.others])) < _MIN_VALUES:
            return []
        typical = float(np.median(best[: self.n_leading]))
        # The fewer the best are, the more easily they miss an end.
        rarity = max(BEST_SHARE * (len(best) + len(self.others)) / len(best), 1)
        ends: list[float | None] = [self.low, self.high]
        poor, changes = [], []
        for index, (sign, end) in enumerate(((-1, self.low), (1, self.high))):
            side, inwards = ("below", "above")[::-sign]
            furthest = sign * float(np.max(sign * best))
            n_beyond = int(np.sum(sign * self.others > sign * furthest))
            if n_beyond >= round(_MIN_TRIALS_CUT_OFF * rarity) and merit(end) < merit(typical):
                ends[index] = furthest
                poor.append(f"the {n_beyond:,} trials {side} {quantity(furthest, 3)}")
                continue
            is_crowded = abs(self._position(typical) - self._position(end)) < _EDGE
            is_at_zero = sign < 0 and not self.is_log and -_EDGE / 4 < self._position(0) <= 0
            if inner is None or not is_crowded or is_at_zero or side in barred:
                continue
            if merit(end) > max((merit(one) for one in inner if one != end), default=math.inf):
                ends[index] = None
                changes.append(
                    f"Widen {name} {side} {quantity(end, 3)}, if it can go there: the best trials "
                    f"lie at or just {inwards} that, and {self.judge} still improves towards it."
                )
        found = [RangeChange(name, "widen", ends[0], ends[1], sentence) for sentence in changes]
        if poor:
            shown = [quantity(end, 3) for end in dict.fromkeys(ends) if end is not None]
            new = f"between {shown[0]} and {shown[1]}" if shown[1:] else shown[0]
            new += " or less" if ends[0] is None else " or more" if ends[1] is None else ""
            sentence = (
                f"Narrow {name} to {new}: none of {' or '.join(poor)} was among the best "
                f"{len(best):,}, and {self.judge} expects worse there too."
            )
            found.append(RangeChange(name, "narrow", ends[0], ends[1], sentence))
        return found

    def _position(self, value: float) -> float:
        points = np.array([value, self.low, self.high])
        x, low, high = np.log(points) if self.is_log else points
        return float((x - low) / (high - low))
