"""Keeps the decision core in step with a study's storage."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Mapping

from optuna import Study
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import PruningPolicy, Sampling
from nas_surrogate.decisions.proposer import Proposer
from nas_surrogate.logs.optuna_study import objectives_of, read_trial
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial

# By the name of a class that the sampler derives from.
_ADAPTIVE = ("TPE", "GP", "CmaEs", "NSGAII", "NSGAIII", "PartialFixed", "Auto")
_SAMPLING: dict[str, Sampling] = {
    "SurrogateSampler": "ours",
    "RandomSampler": "blind",
    "QMCSampler": "blind",
    "GridSampler": "exhaustive",
    "BruteForceSampler": "exhaustive",
    **{f"{name}Sampler": "adaptive" for name in _ADAPTIVE},
}


def signs_of(study: Study) -> list[int]:
    """For each objective, 1 if it is maximised and -1 if it is minimised."""
    return [1 if direction == StudyDirection.MAXIMIZE else -1 for direction in study.directions]


def sampler_names(study: Study) -> list[str]:
    """The names of the sampler's classes."""
    return [cls.__name__ for cls in type(study.sampler).__mro__]


class TrialCache:
    """One study's model. It reads each ended trial once, and can be rebuilt from the storage.

    Attributes:
        lock: Held from reading the storage until the decision is written to it.
        sampler: The study's sampler when this was made.
        stored: The study's trials at the last refresh, by number.
    """

    def __init__(
        self, study: Study, options: Options, build: Callable[..., Record | None] | None
    ) -> None:
        self.lock = threading.RLock()
        self.sampler = study.sampler
        self._options, self._build = options, build
        self._signs, self._objectives = signs_of(study), list(objectives_of(study))
        kinds = (_SAMPLING[name] for name in sampler_names(study) if name in _SAMPLING)
        # Only fast mode risks misleading a sampler that we do not know.
        self._sampling: Sampling = next(kinds, "blind" if options.mode == "fast" else "adaptive")
        self._limits: Mapping[str, float] = {}
        self._start()

    def _start(self) -> None:
        self.policy = PruningPolicy(self._options, self._signs, self._sampling)
        self.proposer = Proposer(self.policy.model, self._build)
        self.stored: list[FrozenTrial] = []
        self._open: dict[int, FrozenTrial | None] = {}

    def refresh(self, study: Study) -> None:
        """Take in what has changed."""
        n_read = len(self.stored)
        self.stored = study.get_trials(deepcopy=False)
        self._open.update(dict.fromkeys(range(n_read, len(self.stored))))
        for number, before in list(self._open.items()):
            frozen = self.stored[number]
            # Storages replace a trial when it changes, so the same object holds nothing new.
            if frozen is before or frozen.state == TrialState.WAITING:
                continue
            self._open[number] = frozen
            if frozen.state.is_finished():
                del self._open[number]
            self.policy.update(trial := self.read(frozen))
            if frozen.state.is_finished() and self._sampling == "ours":
                self.proposer.learn(trial)

    def read(self, frozen: FrozenTrial) -> LoggedTrial:
        """A stored trial, as today's limits judge it."""
        trial = read_trial(frozen, self._objectives)
        return dataclasses.replace(trial, is_feasible=False) if self._is_over(trial) else trial

    def set_limits(self, study: Study, limits: Mapping[str, float]) -> list[LoggedTrial]:
        """Hold ended trials to these highest values of their features too.

        Returns:
            The finished trials that counted as feasible until now, and no longer do.
        """
        if limits == self._limits:
            return []
        self._limits = limits
        over = [trial for trial in self.policy.model.ended if self._is_over(trial)]
        if over:
            self._start()
            self.refresh(study)
        return [trial for trial in over if trial.results]

    def _is_over(self, trial: LoggedTrial) -> bool:
        return trial.state != "running" and any(
            trial.features.get(name, -math.inf) > limit for name, limit in self._limits.items()
        )
