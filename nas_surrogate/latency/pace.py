"""Notices when the core itself is slow, which the thread's CPU time does not show.

Work on a sibling hyperthread, such as another tenant's in the cloud, slows a network by a third
or more for seconds on end. It halves the pace of a small interpreter loop, which is easy to time.
"""

from __future__ import annotations

import collections
import statistics
import time

# Well above the loop's own variation, and below the factor of two that a busy sibling costs.
_SLOW_FACTOR = 1.45
# Between these the clock has drifted, which slows the loop and a network alike.
_CLOCK_FACTORS = (1.03, 1.15)
_LOOP = range(4000)
_RECORD_EVERY_SECONDS = 0.02
# About a minute of measuring, after which a lasting slowdown counts as the machine's usual pace.
_history: collections.deque[float] = collections.deque(maxlen=3000)
_last_recorded = 0.0


def sample() -> float:
    """Time the loop now, in seconds."""
    global _last_recorded
    times = []
    for _ in range(5):
        start = time.perf_counter()
        sum(_LOOP)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    if start - _last_recorded > _RECORD_EVERY_SECONDS:
        _last_recorded = start
        _history.append(seconds)
    return seconds


def slow_threshold() -> float:
    """The sample above which the core is much slower than this process has recently seen it."""
    seen = sorted(_history.copy())
    return _SLOW_FACTOR * seen[len(seen) // 50] if seen else float("inf")


def slowdown(seconds: float) -> float:
    """How many times slower than usual the core's clock ran at this sample, or 1 if it did not."""
    seen = sorted(_history.copy())
    factor = seconds / seen[len(seen) // 4] if seen else 1.0
    low, high = _CLOCK_FACTORS
    return factor if low < factor < high else 1.0


def wait_for_usual_pace(deadline: float) -> float:
    """Sample until the pace is usual or ``time.perf_counter`` passes the deadline."""
    threshold = slow_threshold()
    # No sleeping: a core that has just woken is slow too.
    while (seconds := sample()) > threshold and time.perf_counter() < deadline:
        pass
    return seconds
