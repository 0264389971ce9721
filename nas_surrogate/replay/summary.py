"""Many searches, reduced to the figures that compare samplers and pruners."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nas_surrogate._internal.columns import Floats
from nas_surrogate.replay.arena import N_TRIALS, Attempt
from nas_surrogate.replay.task import Task

# The shares of the budget at which searches are compared. From a quarter on, they count.
SHARES = np.geomspace(1 / 16, 1, 25)
_QUARTER = 12
# Having finished nothing scores as a model picked at random: any, or one that meets a limit.
_NOTHING, _NOTHING_WITHIN_LIMITS = 0.0, -1.5
_FRONT_QUANTILES = (0.05, 0.2, 0.5)
_N_RESAMPLES = 400


class Outcome(NamedTuple):
    """What one search came to.

    Attributes:
        progress: Its score by each of ``SHARES`` of the budget.
        best: The score of its first 50 trials.
        cost: What those trials spent, in mean full runs.
    """

    progress: list[float]
    best: float
    cost: float


def front_limits(prices: Floats) -> list[tuple[float, ...]]:
    """Bounds on the other objectives that 5%, 20%, 50% and all of these rows meet, in every mix."""
    bounds = ([*np.quantile(column, _FRONT_QUANTILES), math.inf] for column in prices.T)
    return list(itertools.product(*bounds))


def outcome_of(
    task: Task,
    attempts: Sequence[Attempt],
    budget: float,
    *,
    limits: Sequence[Sequence[float]] = ((),),
    is_limited: bool = False,
) -> Outcome:
    """A search scores the mean, over ``limits``, of its best finished trial within each."""
    nothing = _NOTHING_WITHIN_LIMITS if is_limited or len(limits) > 1 else _NOTHING
    scores = np.full((len(attempts), len(limits)), nothing)
    for row, one in zip(scores, attempts, strict=True):
        if one.is_finished:
            row[np.less_equal(one.prices, limits).all(axis=1)] = task.score(one.answer.result)

    def score(rows: Floats) -> float:
        return round(float(rows.max(axis=0, initial=nothing).mean()), 3)

    ended = np.array([one.ended for one in attempts])
    return Outcome(
        progress=[score(scores[ended <= spent]) for spent in budget * SHARES],
        best=score(scores[:N_TRIALS]),
        cost=round(sum(one.cost for one in attempts[:N_TRIALS]), 3),
    )


def speed_up(ours: Floats, peers: ArrayLike) -> float:
    """The best peer's cost over ours, for the scores that it reaches from a quarter of the budget.

    Each is a mean ``progress``. The best peer is picked for each cost after the fact.
    """

    def log_cost(progress: Floats, scores: Floats) -> Floats:
        rising = np.maximum.accumulate(progress) + 1e-9 * np.arange(len(SHARES))
        return np.asarray(np.interp(scores, rising, np.log(SHARES)))

    best_peer = np.max(peers, axis=0)
    scores = best_peer[_QUARTER:]
    # A score that we never reach is charged as if we went on from the budget's end at its pace.
    theirs = log_cost(best_peer, np.minimum(scores, ours.max()))
    return math.exp((theirs - log_cost(ours, scores)).mean())


def resampled_speed_ups(ours: ArrayLike, peers: ArrayLike) -> Floats:
    """The speed-up under each of many bootstrap draws, given each one's ``progress`` by seed."""
    ours, peers = np.asarray(ours), np.asarray(peers)
    draws = np.random.default_rng(0).integers(len(ours), size=(_N_RESAMPLES, len(ours)))
    return np.array([speed_up(ours[d].mean(axis=0), peers[:, d].mean(axis=1)) for d in draws])
