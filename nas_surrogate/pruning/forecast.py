"""A trial's final value, forecast with a 90% interval.

A study sees the end of only its better trials, so it cannot learn from them how the others would
have ended. The quantiles are therefore linear models fitted on recorded searches, in units that
the study's own values set. ``python -m benchmarks.search.fit_forecast`` writes their coefficients.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nas_surrogate.logs.record import Forecast
from nas_surrogate.pruning.ranking import Assessment
from nas_surrogate.pruning.trial import Curve, Trial

COEFFICIENTS = Path(__file__).with_name("forecast.json")

_MIN_TRIALS = 3
_MAX_SKEW = 20


class Situation(NamedTuple):
    """What a forecast rests on: each quantile is ``origin + unit * (coefficients . terms)``."""

    kind: str
    origin: float
    unit: float
    terms: tuple[float, ...]


class Landscape(NamedTuple):
    """The values that a study has seen, in short.

    Attributes:
        best: The best finished trial.
        middle: The median of first reports.
        bottom: The worst first report, unless that is an outlier.
        n_trials: The number of trials behind these.
        lowest: The least of all their values.
        highest: The greatest.
    """

    best: Trial
    middle: float
    bottom: float
    n_trials: int
    lowest: float
    highest: float


def survey(best: Trial, trials: Sequence[Trial]) -> Landscape | None:
    """None if there is too little to set a scale."""
    firsts = [trial.curve.values[0] if trial.curve else trial.results[0] for trial in trials]
    firsts = sorted(filter(math.isfinite, firsts))
    if len(firsts) < _MIN_TRIALS or not firsts[0] < best.last < math.inf:
        return None
    middle = firsts[len(firsts) // 2]
    near_bottom = firsts[len(firsts) // 4]
    bottom = firsts[0]
    if near_bottom < best.last:  # One diverged loss must not set the unit.
        bottom = max(bottom, best.last - _MAX_SKEW * (best.last - near_bottom))
    highest = max(trial.peak for trial in trials)
    return Landscape(best, middle, bottom, len(firsts), firsts[0], highest)


def situation_of(
    curve: Curve, assessment: Assessment, landscape: Landscape, n_steps: int | None
) -> Situation | None:
    """Describe a trial that has reported ``curve``, which may be empty. None if it has diverged."""
    top = landscape.best.last
    span = top - landscape.bottom
    rank = assessment.percentile - 0.5
    log_length = math.log(min(n_steps or 1, 50))
    few = landscape.n_trials**-0.5
    terms: tuple[float, ...]
    if not curve:
        crowding = min(max((top - landscape.middle) / span, 0.0), 1.0)
        sure_rank = rank * min(assessment.signal, 1.0)
        terms = (1.0, rank, sure_rank, crowding, crowding * rank, few, few * rank, log_length)
        return Situation("before" if landscape.best.curve else "no_curves", top, span, terms)

    value = curve.values[-1]
    if not math.isfinite(value):
        return None
    unit = abs(top - value) + 0.1 * span
    gap = (top - value) / unit
    to_go = min(math.log(max(n_steps or 1, len(curve)) / len(curve)), 4.0)
    pace = landscape.best.curve.best_at(curve.steps[-1])
    best_gain = min((top - pace) / unit, 2.0) if pace is not None else 0.0
    half = curve.best[max(len(curve) // 2 - 1, 0)]
    own_gain = min((curve.best[-1] - half) / unit, 2.0)
    dip = min((curve.best[-1] - value) / unit, 2.0)
    terms = (1.0, gap, to_go, gap * to_go, max(best_gain, 0.0), own_gain, dip, rank, few)
    return Situation("during", value, unit, terms)


def forecast(situation: Situation, landscape: Landscape, sign: int) -> Forecast:
    """The forecast in the study's own units, where ``sign`` is -1 if it minimises."""
    values = [
        sign
        * (situation.origin + situation.unit * math.fsum(map(float.__mul__, row, situation.terms)))
        for row in _coefficients()[situation.kind]
    ]
    # Values that look like shares, percentages or losses stay within what those can be.
    seen = sorted(sign * v for v in (landscape.lowest, landscape.highest, situation.origin))
    floor = 0.0 if seen[0] >= 0 else -math.inf
    is_bounded = sign > 0 and seen[0] >= 0 and seen[-1] <= 100
    ceiling = (1.0 if seen[-1] <= 1 else 100.0) if is_bounded else math.inf
    return Forecast(*sorted(min(max(value, floor), ceiling) for value in values))


@cache
def _coefficients() -> dict[str, list[list[float]]]:
    coefficients: dict[str, list[list[float]]] = json.loads(COEFFICIENTS.read_text())
    return coefficients
