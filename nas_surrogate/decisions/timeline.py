"""How long each run is, and how far along it each of its reports lies.

Runs are compared at the same share of their own length, since a schedule stretches with its run.
"""

from __future__ import annotations

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping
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
# What a run's length may follow, likeliest first: the powers of its epochs and of its batch size.
_LAWS = ((1, 0), (0, 0), (1, -1), (0, -1))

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
        max_steps: The number of reports of a full run, or of the longest, if the user gave it.
        align: Whether curves are compared at equal step values or after equal numbers of reports.
        columns: May name the parameters that hold ``"epochs"`` and ``"batch"``.
        sign: 1 if greater reports are better, and else -1.

    Attributes:
        n_steps: The length of a full run on that clock, if it is known.
        version: Changes when :meth:`at_rungs` may give another answer for the same trial.
    """

    def __init__(
        self, max_steps: int | None, align: Alignment, columns: Mapping[str, object], sign: int = 1
    ) -> None:
        self._max_steps, self._align, self._columns, self._sign = max_steps, align, columns, sign
        self._finished_lengths: Counter[int] = Counter()
        self._finished: deque[LoggedTrial] = deque(maxlen=16)
        self._last_steps: dict[int, int] = {}
        self._names: dict[tuple[str, ...], list[object]] = {}
        self._longest = self._n_more_at_peak = 0
        self._reference: LoggedTrial | None = None
        self._reference_steps: list[int] = []
        self._has_warned = False
        # Where lengths differ: the law that they follow, and its factor if that is known.
        self._law: tuple[int, int] = (0, 0)
        self._factor: float | None = None
        self._most_epochs = 0.0
        self.n_steps = max_steps
        self.version: object = None

    def learn(self, trial: LoggedTrial) -> None:
        """Take in a trial as it now stands. An ended one is given only once."""
        epochs = self._settings(trial)[0]
        if epochs and not self._finished:
            self._guess_length(trial, epochs)
        if trial.curve:
            if self._reference is None or _seniority(trial) > _seniority(self._reference):
                self._reference, self._reference_steps = trial, sorted(trial.curve)
            if trial.state == "complete":
                self._learn_finished(trial)
            self._longest = max(self._longest, round(self._count(trial)))
        self.n_steps = self._full_length()
        self.version = (
            *(self.rungs[-1], self._align, self._law, self._factor, self.follows_peak),
            *self._reference_steps[:2],
        )

    @property
    def has_curves(self) -> bool:
        """Whether any trial has made a report."""
        return self._reference is not None

    @property
    def follows_peak(self) -> bool:
        """Whether trials return their best report, and not their last."""
        return self._n_more_at_peak > 0

    @property
    def rungs(self) -> tuple[int, ...]:
        """The times at which curves are read."""
        return rungs_of(self.n_steps or self._longest + 1)

    @property
    def has_seen_a_run_out(self) -> bool:
        """Whether some finished trial was long enough to show how curves go on."""
        lengths = self._finished_lengths
        is_long = any(self._law) or 2 * max(lengths, default=0) >= self.rungs[-1]
        return is_long or lengths.total() >= 2 * _N_TO_OVERRULE

    def is_at_end(self, trial: LoggedTrial) -> bool:
        """Whether the trial may have made its last report, so that stopping would only lose it."""
        count = round(self._count(trial))
        return (
            (self.n_steps is not None and count >= round(self.length_of(trial)))
            or len(trial.curve) in (self._max_steps, self._settings(trial)[0])
            or (count == self._longest and count in self._finished_lengths and not any(self._law))
        )

    def has_overrun(self, trial: LoggedTrial) -> bool:
        """Whether it has gone on well past the length that was expected of it."""
        expected = (self._factor or 0) * self._scale(trial, self._law) or self.rungs[-1]
        return self._count(trial) > expected + 1

    def length_of(self, trial: LoggedTrial) -> float:
        """The number of reports that this trial's whole run would have."""
        if not any(self._law) or self._factor is None:
            return self.rungs[-1]
        if trial.state == "complete" and trial.curve:
            return self._count(trial)
        return max(self._factor * self._scale(trial, self._law), self._count(trial), 1)

    def share_done(self, trial: LoggedTrial) -> float:
        """How much of its run the trial has made."""
        return 1.0 if trial.results else min(self._count(trial) / self.length_of(trial), 1.0)

    def at_rungs(self, trial: LoggedTrial) -> Floats:
        """Its value at each rung with greater as better: NaN if not reached, -inf if diverged.

        That is the better of its last two reports, so that one bad report says nothing, or its best
        so far if results follow the peak. A collapse does not wait for the next rung to show
        there. The last rung is only for finished trials.
        """
        rungs = np.array(self.rungs)
        if not trial.curve:
            return np.full(len(rungs), math.nan)
        steps = sorted(trial.curve)
        times = self._times(trial, steps) * (rungs[-1] / self.length_of(trial))
        values = self._sign * np.array([trial.curve[step] for step in steps], dtype=float)
        values[~np.isfinite(values)] = -math.inf
        held = np.maximum(values, np.append(-math.inf, values[:-1]))
        if self.follows_peak:
            held = np.maximum.accumulate(values)
        nearest = ((times[1:] + times[:-1]) / 2).searchsorted(rungs)
        is_reached = (rungs <= times[-1] + 1e-6) & (rungs * _RUNG_RATIO > times[0])
        result = np.where(is_reached, held[nearest], math.nan)
        if trial.state != "complete" and _has_collapsed(held):
            result[min(rungs.searchsorted(times[-1]), len(rungs) - 2)] = held[-1]
        last = held[-1] if self.follows_peak else values[-1]
        result[-1] = last if trial.state == "complete" else math.nan
        return result

    def moment(self, trial: LoggedTrial) -> str:
        """Where the trial is, in words."""
        step, count = max(trial.curve), round(self._count(trial))
        length = f" of {round(self.length_of(trial))}" * (self.n_steps is not None)
        if step in (count - 1, count):
            return f"at epoch {count}{length}"
        return f"at report {count}{length} (step {step})"

    def _guess_length(self, trial: LoggedTrial, epochs: float) -> None:
        """Until a run has finished, take it that it reports once an epoch, or as max_steps says."""
        allowed = trial.distributions.get(str(self._names_in(trial)[0]))
        highs = getattr(allowed, "choices", [getattr(allowed, "high", epochs)])
        self._most_epochs = max(self._most_epochs, *filter(is_number, highs))
        if not any(self._law) or self._factor is not None:
            self._law, self._factor = _LAWS[0], (self._max_steps or 0) / self._most_epochs or 1.0
            if self._max_steps is None and len(trial.curve) > math.ceil(epochs):
                self._factor = None

    def _learn_finished(self, trial: LoggedTrial) -> None:
        last_step = max(trial.curve)
        if self._last_steps.setdefault(len(trial.curve), last_step) != last_step:
            self._align = "report" if self._align == "auto" else self._align
        self._finished_lengths[round(self._count(trial))] += 1
        self._finished.append(trial)
        counts = [self._count(one) for one in self._finished]
        logs = {
            law: [
                math.log(count / self._scale(one, law))
                for one, count in zip(self._finished, counts, strict=True)
            ]
            for law in _LAWS
            if all(has or not power for has, power in zip(self._settings(trial), law, strict=True))
        }
        # A less likely law has to explain the lengths clearly better.
        self._law = min(logs, key=lambda law: np.std(logs[law]) * 1.5 ** _LAWS.index(law))
        self._factor = math.exp(statistics.median(logs[self._law])) if any(self._law) else None
        if trial.results:
            result = self._sign * next(iter(trial.results.values()))
            values = [self._sign * value for value in trial.curve.values()]
            peak, last = max(filter(math.isfinite, values), default=0), trial.curve[last_step]
            if peak != self._sign * last:
                self._n_more_at_peak += 1 if math.isclose(result, peak, rel_tol=1e-6) else -1

    def _full_length(self) -> int | None:
        given, lengths = self._max_steps, self._finished_lengths
        if any(self._law):
            guess = round((self._factor or 0) * self._most_epochs) * (self._law == _LAWS[0])
            return max(lengths.keys() | {guess}) or None
        if given is None:
            return max(lengths, default=None)
        if self._longest >= given or lengths[self._longest] < _N_TO_OVERRULE:
            return given
        if 10 * self._longest < given and not self._has_warned:
            # Elsewhere max_steps often means optimiser steps.
            self._has_warned = True
            message = (
                "max_steps is %d, but counts reports, and finished trials made %d. Using that."
            )
            _logger.warning(message, given, self._longest)
        return self._longest

    def _scale(self, trial: LoggedTrial, law: tuple[int, int]) -> float:
        pairs = zip(self._settings(trial), law, strict=True)
        return math.prod((value or 1) ** power for value, power in pairs)

    def _count(self, trial: LoggedTrial) -> float:
        return max(self._times(trial, sorted(trial.curve))[-1], 1e-6) if trial.curve else 0.0

    def _times(self, trial: LoggedTrial, steps: list[int]) -> Floats:
        """The steps, counted in the reports of the reference trial."""
        known = self._reference_steps
        n_shared = min(len(steps), len(known))
        if steps[:n_shared] == known[:n_shared] or self._goes_by_report(trial, steps):
            return np.arange(1.0, len(steps) + 1)
        beyond = np.array(steps, dtype=float) - np.clip(steps, known[0], known[-1])
        return np.interp(steps, known, np.arange(1, len(known) + 1)) + beyond / _stride(known)

    def _goes_by_report(self, trial: LoggedTrial, steps: list[int]) -> bool:
        """Steps that count seconds share no grid, and those of batches follow the batch size."""
        if self._align != "auto" or self._reference is None:
            return self._align == "report"
        known = self._reference_steps
        end = min(steps[-1], known[-1])
        mine, theirs = ({step for step in one if step <= end} for one in (steps, known))
        own, other = (self._settings(one)[1] for one in (trial, self._reference))
        if own and other and own != other:
            ratio = _stride(steps) * own / (_stride(known) * other)
            return abs(math.log(ratio)) < 0.25 or not (mine <= theirs or theirs <= mine)
        return not (mine <= theirs or theirs <= mine)

    def _names_in(self, trial: LoggedTrial) -> list[object]:
        if (key := tuple(trial.params)) not in self._names:
            roles = ("epochs", "batch")
            self._names[key] = [self._columns.get(one) or name_for(one, key) for one in roles]
        return self._names[key]

    def _settings(self, trial: LoggedTrial) -> list[float | None]:
        """Its number of epochs and its batch size, where those are parameters."""
        values = (trial.params.get(str(name)) for name in self._names_in(trial))
        return [value if value and is_number(value) and value > 0 else None for value in values]


def _has_collapsed(values: Floats) -> bool:
    """Whether a curve has diverged, or has lost nearly all its gain, by far more than its noise."""
    if values[-1] in (-math.inf, values.max()):
        return bool(values[-1] == -math.inf)
    values = values[values > -math.inf]
    gain, fall = values.max() - values[0], values.max() - values[-2:].max()
    return bool(fall > 0.9 * gain and fall > 4 * np.abs(np.diff(values)).mean())


def _seniority(trial: LoggedTrial) -> tuple[bool, int, int]:
    return trial.state == "complete", max(trial.curve), -trial.number


def _stride(steps: list[int]) -> float:
    return (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else max(steps[0], 1)
