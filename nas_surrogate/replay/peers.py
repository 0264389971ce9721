"""The pruners that ours is compared with, each free to stop a trial after its first report."""

from __future__ import annotations

import math

from optuna import Study
from optuna.pruners import (
    BasePruner,
    HyperbandPruner,
    MedianPruner,
    NopPruner,
    SuccessiveHalvingPruner,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

PEERS = ("none", "median", "halving", "hyperband", "best-tenth")


class BestTenthPruner(BasePruner):
    """Keeps the best tenth of the trials after their first report, and stops none later."""

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if len(trial.intermediate_values) != 1:
            return False
        [(step, value)] = trial.intermediate_values.items()
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        firsts = [
            sign * other.intermediate_values[step]
            for other in study.get_trials(deepcopy=False)
            if step in other.intermediate_values
        ]
        own = sign * value if math.isfinite(value) else -math.inf
        return sum(own < first < math.inf for first in firsts) >= math.ceil(len(firsts) / 10)


def make_peer(name: str, n_steps: int) -> BasePruner:
    """The peer of that name, for trials that report at the steps 1 to ``n_steps``."""
    peers = {
        "none": NopPruner(),
        "median": MedianPruner(),
        "halving": SuccessiveHalvingPruner(min_resource=1),
        "hyperband": HyperbandPruner(min_resource=1, max_resource=n_steps),
        "best-tenth": BestTenthPruner(),
    }
    return peers[name]
