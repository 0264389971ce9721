"""The pruners that ours is compared with, each free to stop a trial after its first report."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from optuna.pruners import (
    BasePruner,
    HyperbandPruner,
    MedianPruner,
    NopPruner,
    SuccessiveHalvingPruner,
)

_RUNGS = (1, 3, 9, 27)


class FrontHalving(NopPruner):
    """Asynchronous halving for several objectives, after Schmucker et al. 2021.

    At each rung, a trial goes on if it is in the best third there, by the number of trials that
    dominate it. Optuna consults no pruner in such a study, so the arena asks ``stops``.
    """

    def __init__(self) -> None:
        self._seen: dict[int, list[list[float]]] = defaultdict(list)

    def stops(self, step: int, loss: float, prices: Sequence[float]) -> bool:
        """Whether to stop a trial with this report and other objectives, where lower is better."""
        if step not in _RUNGS:
            return False
        self._seen[step].append([math.inf if math.isnan(loss) else loss, *prices])
        points = np.array(self._seen[step])
        n_ahead = np.array([((points <= p).all(1) & (points < p).any(1)).sum() for p in points])
        return bool(3 * (n_ahead < n_ahead[-1]).sum() >= len(points))


def make_peer(name: str, n_steps: int) -> BasePruner:
    """The peer of that name, for trials that report at the steps 1 to ``n_steps``."""
    peers = {
        "none": NopPruner(),
        "median": MedianPruner(),
        "halving": SuccessiveHalvingPruner(min_resource=1),
        "hyperband": HyperbandPruner(min_resource=1, max_resource=n_steps),
        "front-halving": FrontHalving(),
    }
    return peers[name]
