"""Timing of callables: warmed up, in interleaved rounds, with an eye on the machine's load."""

from __future__ import annotations

import collections
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nas_surrogate.latency.settings import CPU, TimingSettings

_N_ROUNDS = 15
_MIN_ROUNDS = 3
_ROUND_SECONDS = 0.02
# Slow models stop at this, once they have the fewest rounds.
_MAX_SECONDS = 1.0
# The longest that one measurement waits, in all, for a slow spell of the core to end.
_PATIENCE_SECONDS = 10.0
# A thread that gets less of the wall time than this was kept waiting by other work.
_MIN_CPU_SHARE = 0.9
# Windows adds up a thread's time in ticks of this length.
_CPU_TICK_SECONDS = 1 / 64 if sys.platform == "win32" else 0.0

# Well above the pace loop's own variation, and below the factor of two that a busy sibling costs.
_SLOW_FACTOR = 1.45
# Between these the clock has drifted, which slows the loop and a network alike.
_CLOCK_FACTORS = (1.03, 1.15)
_LOOP = range(4000)
_RECORD_EVERY_SECONDS = 0.02


class CpuPace:
    """Notices when the core itself is slow, which the thread's CPU time does not show.

    Work on a sibling hyperthread, such as another tenant's in the cloud, slows a network by a third
    or more for seconds on end. It halves the pace of a small interpreter loop, which can be timed.
    """

    def __init__(self) -> None:
        # About a minute of measuring, after which a lasting slowdown counts as the usual pace.
        self._history: collections.deque[float] = collections.deque(maxlen=3000)
        self._last_recorded = 0.0

    def sample(self) -> float:
        """Time the loop now, in seconds."""
        times = []
        for _ in range(5):
            start = time.perf_counter()
            sum(_LOOP)
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        if start - self._last_recorded > _RECORD_EVERY_SECONDS:
            self._last_recorded = start
            self._history.append(seconds)
        return seconds

    def slow_threshold(self) -> float:
        """The sample above which the core is much slower than this process has recently seen it."""
        seen = sorted(self._history.copy())
        return _SLOW_FACTOR * seen[len(seen) // 50] if seen else float("inf")

    def slowdown(self, seconds: float) -> float:
        """How many times slower than usual the clock ran at this sample, or 1 if it did not."""
        seen = sorted(self._history.copy())
        factor = seconds / seen[len(seen) // 4] if seen else 1.0
        low, high = _CLOCK_FACTORS
        return factor if low < factor < high else 1.0

    def wait_until_usual(self, deadline: float) -> float:
        """Sample until the pace is usual or ``time.perf_counter`` passes the deadline."""
        threshold = self.slow_threshold()
        # No sleeping: a core that has just woken is slow too.
        while (seconds := self.sample()) > threshold and time.perf_counter() < deadline:
            pass
        return seconds


pace = CpuPace()


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The latency of one model.

    Attributes:
        ms: The time of one run, which is one whole batch. It is the lower quartile of
            ``rounds_ms``, since whatever disturbs a round makes it slower.
        spread_ms: The interquartile range of ``rounds_ms``.
        rounds_ms: The median run of each round that counted.
        busy: Whether other work disturbed most rounds, so that ``ms`` may be too high.
        settings: What it was measured with.
    """

    ms: float
    spread_ms: float
    rounds_ms: tuple[float, ...] = field(repr=False)
    busy: bool
    settings: TimingSettings
    _pace: float = field(default=0.0, repr=False, compare=False)

    @classmethod
    def _of_one(cls, ms: float, settings: TimingSettings) -> Measurement:
        """A timing of which only the result is known."""
        return cls(ms=ms, spread_ms=0.0, rounds_ms=(ms,), busy=False, settings=settings)

    def __str__(self) -> str:
        if len(self.rounds_ms) == 1:
            return f"{self.ms:.3g} ms"
        note = ", on a busy machine" if self.busy else ""
        return f"{self.ms:.3g} ms (spread {self.spread_ms:.2g} ms{note})"


class Round(NamedTuple):
    """Some consecutive runs.

    Attributes:
        ms: Their median.
        wall: Their total wall time in seconds.
        cpu: The thread's CPU time over the same span.
        n_runs: Their number.
        pace: The slower of the samples of the core's pace before and after them.
    """

    ms: float
    wall: float
    cpu: float
    n_runs: int
    pace: float = 0.0


def time_interleaved(
    runs: Sequence[Callable[[], object]], settings: TimingSettings
) -> list[Measurement]:
    """Time each callable. They take turns, so that a slow spell is shared and then outvoted."""
    for run in runs:
        run()  # The first runs allocate memory and pick kernels.
    rounds: list[list[Round]] = [[] for _ in runs]
    patience = _PATIENCE_SECONDS
    while unfinished := [i for i, done in enumerate(rounds) if not _is_enough(done, settings)]:
        for index in unfinished:
            start = time.perf_counter()
            pace_before = pace.wait_until_usual(start + patience)
            patience -= time.perf_counter() - start
            rounds[index].append(_time_round(runs[index], pace_before))
    return [summarize(done, settings) for done in rounds]


def summarize(rounds: Sequence[Round], settings: TimingSettings) -> Measurement:
    """One figure from the rounds, leaving out those that were disturbed if enough remain."""
    calm = _calm(rounds, settings)
    busy = len(calm) < _MIN_ROUNDS
    kept = rounds if busy else calm
    values = [one.ms for one in kept]
    if busy and settings.threads == 1 and settings.provider == CPU:
        # One thread does all the work, so its CPU time is what it would take if not kept waiting.
        values = [min(one.ms, 1e3 * (one.cpu + _CPU_TICK_SECONDS) / one.n_runs) for one in kept]
    # Not numpy: while denormals are flushed, older releases record wrong float limits for good.
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return Measurement(
        ms=low,
        spread_ms=high - low,
        rounds_ms=tuple(values),
        busy=busy,
        settings=settings,
        _pace=statistics.median(one.pace for one in kept),
    )


def is_doubtful(measurement: Measurement) -> bool:
    """Whether it was disturbed, or made in a slow spell that only later samples have shown up."""
    return measurement.busy or measurement._pace > pace.slow_threshold()


def _calm(rounds: Sequence[Round], settings: TimingSettings) -> list[Round]:
    threshold = pace.slow_threshold()
    # With an accelerator the thread may sleep while it waits, which is no sign of load.
    share = _MIN_CPU_SHARE if settings.provider == CPU else 0.0
    return [
        one
        for one in rounds
        if one.pace <= threshold and one.cpu + _CPU_TICK_SECONDS >= share * one.wall
    ]


def _is_enough(rounds: Sequence[Round], settings: TimingSettings) -> bool:
    calm = _calm(rounds, settings)
    if len(calm) >= _N_ROUNDS or len(rounds) >= 3 * _N_ROUNDS:
        return True
    if len(calm) >= _MIN_ROUNDS:
        return sum(one.wall for one in calm) > _MAX_SECONDS
    return len(rounds) >= 2 * _MIN_ROUNDS and sum(one.wall for one in rounds) > 3 * _MAX_SECONDS


def _time_round(run: Callable[[], object], pace_before: float) -> Round:
    seconds = []
    cpu_start = time.thread_time()
    start = now = time.perf_counter()
    while now - start < _ROUND_SECONDS:
        before = now
        run()
        now = time.perf_counter()
        seconds.append(now - before)
    cpu = time.thread_time() - cpu_start
    # The first run finds the caches filled by the model whose turn came before.
    median = statistics.median(seconds[1:] or seconds)
    return Round(1e3 * median, now - start, cpu, len(seconds), max(pace_before, pace.sample()))
