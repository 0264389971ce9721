"""Signs in a search's first trials that it was set up wrongly. They change no decision."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.sources import EarlierSearch
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import listing

_MIN_FALLEN = 3
_N_TRAINED_FOR_ONE = 20
_FALLEN_PER_RISEN = 2
# A trial that learns nothing drifts a little either way.
_FALL_PER_DRIFT = 4
# Of a curve's ups and downs, this share must add up to its change. Folds' scores do not.
_MIN_STEADINESS = 0.6
# In fewer trials, a conditional parameter may simply not have come up.
_MIN_TRIALS_FOR_NAMES = 5


def likely_mistakes(trained: Sequence[LoggedTrial], model: SearchModel) -> Iterator[str]:
    """A message for each."""
    options, sign = model.options, model.signs[0]
    for earlier in model.sources:
        if isinstance(earlier, EarlierSearch) and not earlier.names_in(model.space):
            yield (
                f"This search ignores {earlier.name}, which has none of its parameters "
                f"({listing([*model.space.dimensions])}). Give them the same names."
            )
    if _get_worse(trained, sign):
        goal, trend = ("maximises", "fall") if sign > 0 else ("minimises", "rise")
        yield (
            f"This search {goal}, but its trials' reports {trend} as they train. If that is their "
            "progress, the best trials are being pruned. Check the search's direction, and report "
            "the metric that the trials return."
        )
    for card in (surrogate.card for surrogate in options.surrogates):
        # A search for the least latency may well start from a profile, but it has no curves.
        if card.units == "ms" and (sign > 0 or any(len(trial.curve) > 1 for trial in trained)):
            yield (
                f"The surrogate {card.name!r} predicts latency, but is being used to predict the "
                "search's metric, so it favours the fastest models. To limit latency, give it to "
                "LatencyConstraint(max_ms, device) instead."
            )
    known = [trial.params for trial in trained if trial.params]
    for column, source in options.columns.items():
        is_name = isinstance(source, str) and column not in ("optimizer", "annealing")
        if is_name and len(known) >= _MIN_TRIALS_FOR_NAMES and all(source not in p for p in known):
            yield (
                f"columns[{column!r}] is {source!r}, but no trial so far has a parameter of that "
                "name. Check its spelling."
            )


def _get_worse(trained: Sequence[LoggedTrial], sign: int) -> bool:
    """Whether most curves slow down as they fall, as a learning curve does, and few rise so.

    A run that diverges does not slow down, so it is no evidence either way.
    """
    changes = []
    for trial in trained:
        values = [sign * trial.curve[step] for step in sorted(trial.curve)]
        if len(values) < 3 or not all(map(math.isfinite, values)):
            continue
        change, half = values[-1] - values[0], len(values) // 2
        is_steady = abs(change) >= _MIN_STEADINESS * sum(abs(b - a) for a, b in pairwise(values))
        slows = abs(values[half] - values[0]) > 1.1 * abs(values[-1] - values[-1 - half])
        if slows and (is_steady or change > 0):
            changes.append(change)
    falls, gains = [-c for c in changes if c < 0], [c for c in changes if c > 0]
    # Once diverging runs lead, the others are stopped too soon to show their fall.
    n_needed = 1 if len(trained) >= _N_TRAINED_FOR_ONE and not gains else _MIN_FALLEN
    if len(falls) < max(n_needed, _FALLEN_PER_RISEN * len(gains)):
        return False
    return statistics.median(falls) > _FALL_PER_DRIFT * max(gains, default=0.0)
