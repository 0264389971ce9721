"""Signs in a search's first trials that it was set up wrongly. They change no decision."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from nas_surrogate._internal.checks import is_number
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.pruning.trial import Trial

_MIN_FALLEN = 3
_FALLEN_PER_RISEN = 2
# A trial that learns nothing drifts a little either way.
_FALL_PER_DRIFT = 4
# In fewer trials, a conditional parameter may simply not have come up.
_MIN_TRIALS_FOR_NAMES = 5


def likely_mistakes(trained: Sequence[Trial], settings: Settings, sign: int) -> Iterator[str]:
    """A message for each. ``sign`` is 1 if the search maximises, and -1 if it minimises."""
    if _get_worse(trained):
        goal, trend = ("maximises", "fall") if sign > 0 else ("minimises", "rise")
        yield (
            f"This search {goal}, but its trials' reports {trend} as they train. If that is their "
            "progress, the best trials are being pruned. Check the search's direction, and report "
            "the metric that the trials return."
        )
    card = settings.surrogates[0].card
    # A search for the least latency may well start from a profile, but it has no curves.
    if card.units == "ms" and (sign > 0 or any(len(trial.curve) > 1 for trial in trained)):
        yield (
            f"The surrogate {card.name!r} predicts latency, but is being used to predict the "
            "search's metric, so it favours the fastest models. To limit latency, give it to "
            "LatencyConstraint(max_ms, device) instead."
        )
    known = [trial.candidate.params for trial in trained if trial.candidate.params]
    if len(known) >= _MIN_TRIALS_FOR_NAMES:
        names = {name for params in known for name, value in params.items() if is_number(value)}
        for column, source in settings.columns.items():
            if isinstance(source, str) and source not in names:
                yield (
                    f"columns[{column!r}] is {source!r}, but no trial so far has a numeric "
                    "parameter of that name. Check its spelling."
                )


def _get_worse(trained: Sequence[Trial]) -> bool:
    """Whether most curves end below their start, and none has gained much."""
    changes = [t.curve.values[-1] - t.curve.values[0] for t in trained if t.curve]
    falls = [-change for change in changes if -math.inf < change < 0]
    gains = [change for change in changes if 0 < change < math.inf]
    if len(falls) < max(_MIN_FALLEN, _FALLEN_PER_RISEN * len(gains)):
        return False
    return statistics.median(falls) > _FALL_PER_DRIFT * max(gains, default=0.0)
