"""How long a full run is, and how far along it each report of a trial lies."""

from __future__ import annotations

import logging
import math
from collections import Counter
from functools import cache
from typing import Literal, TypeAlias

import numpy as np

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import name_for

Alignment: TypeAlias = Literal["auto", "step", "report"]

# A run is first judged after this share of it, and then each time that it has grown by the ratio.
_FIRST_SHARE = 1 / 50
_RUNG_RATIO = 1.42
# So many finished trials of one length overrule max_steps. Fewer may have returned early.
_N_TO_OVERRULE = 3
_MAX_SHORTFALL = 10
_BATCH_TOLERANCE = 0.25

_logger = logging.getLogger("nas_surrogate")


@cache
def rungs_of(n_steps: int) -> tuple[int, ...]:
    """The numbers of reports at which a run of this length is judged, and last the length.

    Example:
        >>> rungs_of(20)
        (1, 2, 3, 4, 6, 8, 12, 17, 20)
    """
    first = max(_FIRST_SHARE * n_steps, 1.0)
    powers = range(math.ceil(math.log(n_steps / first, _RUNG_RATIO)))
    return tuple(sorted({round(first * _RUNG_RATIO**power) for power in powers} | {n_steps}))


class Timeline:
    """Puts the curves of one search on a common clock, which counts the reports of a full run.

    Args:
        max_steps: The number of reports of a full run, if the user gave it.
        align: Whether curves are compared at equal step values or after equal numbers of reports.
        columns: May name the parameters that hold ``"epochs"`` and ``"batch"``.
    """

    def __init__(self, max_steps: int | None, align: Alignment, columns: dict[str, object]) -> None:
        self._max_steps, self._align, self._columns = max_steps, align, columns
        self._finished_lengths: Counter[int] = Counter()
        self._last_steps: dict[int, int] = {}
        self._longest = 0
        self._reference: LoggedTrial | None = None
        self._reference_steps: list[int] = []
        self._has_warned = False

    def learn(self, trial: LoggedTrial) -> None:
        """Take in a trial as it now stands. An ended one is given only once."""
        if not trial.curve:
            return
        if self._reference is None or self._seniority(trial) > self._seniority(self._reference):
            self._reference, self._reference_steps = trial, sorted(trial.curve)
        if trial.state == "complete":
            last_step = max(trial.curve)
            if (
                self._align == "auto"
                and self._last_steps.setdefault(len(trial.curve), last_step) != last_step
            ):
                self._align = "report"
        length = round(self.progress(trial))
        self._longest = max(self._longest, length)
        if trial.state == "complete":
            self._finished_lengths[length] += 1

    @property
    def version(self) -> object:
        """Changes when :meth:`at_rungs` may give another answer for the same trial."""
        return self.rungs[-1], self._align, tuple(self._reference_steps[:2])

    @property
    def n_steps(self) -> int | None:
        """The number of reports of a full run, if it was given or a finished trial has shown it."""
        given, lengths = self._max_steps, self._finished_lengths
        if given is None:
            return max(lengths, default=None)
        if self._longest >= given or lengths[self._longest] < _N_TO_OVERRULE:
            return given
        if self._longest * _MAX_SHORTFALL < given and not self._has_warned:
            # Elsewhere max_steps often means optimiser steps.
            self._has_warned = True
            message = (
                "max_steps is %d, but counts reports, and finished trials made %d. Using that."
            )
            _logger.warning(message, given, self._longest)
        return self._longest

    @property
    def rungs(self) -> tuple[int, ...]:
        """The times at which curves are read."""
        return rungs_of(self.n_steps or self._longest + 1)

    @property
    def has_seen_a_run_out(self) -> bool:
        """Whether some finished trial was long enough to show how curves go on."""
        lengths = self._finished_lengths
        return (
            lengths.total() >= 2 * _N_TO_OVERRULE or 2 * max(lengths, default=0) >= self.rungs[-1]
        )

    def is_at_end(self, trial: LoggedTrial) -> bool:
        """Whether the trial may have made its last report, so that stopping would only lose it."""
        n_reports, progress = len(trial.curve), round(self.progress(trial))
        return (
            progress >= self.rungs[-1]
            or n_reports in (self._max_steps, self._parameter(trial, "epochs"))
            or (progress == self._longest and progress in self._finished_lengths)
        )

    def progress(self, trial: LoggedTrial) -> float:
        """The time of the trial's last report."""
        return float(self._times(trial, sorted(trial.curve))[-1]) if trial.curve else 0.0

    def value_beside(self, trial: LoggedTrial, other: LoggedTrial) -> float | None:
        """What ``trial`` had last reported by the time of the other's last report."""
        steps = sorted(trial.curve)
        n_reports = self._times(trial, steps).searchsorted(self.progress(other) + 1e-6)
        return trial.curve[steps[n_reports - 1]] if n_reports else None

    def at_rungs(self, trial: LoggedTrial, sign: int) -> Floats:
        """The best value so far at each rung, times ``sign``: NaN if not reached, -inf if diverged.

        The last rung is only for finished trials, and holds the last value.
        """
        rungs = np.array(self.rungs)
        result = np.full(len(rungs), math.nan)
        if not trial.curve:
            return result
        steps = sorted(trial.curve)
        times = self._times(trial, steps)
        values = sign * np.array([trial.curve[step] for step in steps], dtype=float)
        is_finite = np.isfinite(values)
        values[~is_finite] = -math.inf
        best = np.where(is_finite, np.maximum.accumulate(values), -math.inf)
        latest = times.searchsorted(rungs + 1e-6, "right") - 1
        is_reached = (latest >= 0) & (rungs <= times[-1] + 1e-6)
        result[is_reached] = best[latest[is_reached]]
        if not is_finite[-1]:
            result[min(rungs.searchsorted(times[-1]), len(rungs) - 1)] = -math.inf
        result[-1] = values[-1] if trial.state == "complete" else math.nan
        return result

    def _times(self, trial: LoggedTrial, steps: list[int]) -> Floats:
        known = self._reference_steps
        n_shared = min(len(steps), len(known))
        if steps[:n_shared] == known[:n_shared] or self._goes_by_report(trial, steps):
            return np.arange(1.0, len(steps) + 1)
        stride = _stride(known)
        beyond = np.array(steps, dtype=float) - np.clip(steps, known[0], known[-1])
        return np.interp(steps, known, np.arange(1, len(known) + 1)) + beyond / stride

    def _goes_by_report(self, trial: LoggedTrial, steps: list[int]) -> bool:
        """Steps that count batches come further apart as the batch size falls."""
        if self._align != "auto" or self._reference is None:
            return self._align == "report"
        own, other = (self._parameter(one, "batch") for one in (trial, self._reference))
        if not own or not other or own == other:
            return False
        ratio = _stride(steps) * own / (_stride(self._reference_steps) * other)
        return abs(math.log(ratio)) < _BATCH_TOLERANCE

    def _parameter(self, trial: LoggedTrial, role: str) -> float | None:
        name = self._columns.get(role) or name_for(role, trial.params)
        value = trial.params.get(name) if isinstance(name, str) else None
        return value if is_number(value) else None

    @staticmethod
    def _seniority(trial: LoggedTrial) -> tuple[bool, int, int]:
        return trial.state == "complete", max(trial.curve), -trial.number


def _stride(steps: list[int]) -> float:
    return (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else max(steps[0], 1)
