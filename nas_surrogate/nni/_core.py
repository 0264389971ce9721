"""The model of one experiment, kept in step with its trials."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import PruningPolicy, Sampling
from nas_surrogate.decisions.proposer import Proposer
from nas_surrogate.logs.nni_store import Mode
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.nni._space import FlatSpace


def sign_of(mode: Mode | None) -> int:
    """What turns a value into one where greater is better."""
    return -1 if mode == "minimize" else 1


class DecisionCore:
    """The policy and the proposer, on the trials that they have been told of. Not thread-safe.

    Attributes:
        trials: Each trial as they know it, by number.
    """

    def __init__(
        self,
        options: Options,
        mode: Mode | None,
        sampling: Sampling,
        space: Mapping[str, Any],
        trials: Iterable[LoggedTrial],
    ) -> None:
        self.policy = PruningPolicy(options, [sign_of(mode)], sampling)
        self.trials: dict[int, LoggedTrial] = {}
        self._space, self._is_ours = FlatSpace(space), sampling == "ours"
        self._proposer: Proposer | None = None
        for trial in trials:
            self.tell(trial)

    def can_hear(self, trial: LoggedTrial) -> bool:
        """False for news of an ended trial, which takes a new core: NNI may end one too soon."""
        before = self.trials.get(trial.number)
        return before is None or before.state == "running" or _gist(before) == _gist(trial)

    def tell(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its running self."""
        if trial.number in self.trials and self.trials[trial.number].state != "running":
            return
        # What the space does not vary, such as an option's constants, cannot be proposed.
        trial = self.trials[trial.number] = self._space.rename(
            trial, keeps_others=not self._is_ours
        )
        self.policy.update(trial)
        if self._proposer is not None and trial.state != "running":
            self._proposer.learn(trial)

    def propose(
        self, rng: np.random.Generator, build: Callable[[dict[str, Any]], Record | None] | None
    ) -> Mapping[str, Any]:
        """The next candidate's flat parameters. ``build`` takes them as NNI nests them."""
        space = self._space
        if self._proposer is None:
            examine = None if build is None else lambda params: build(space.nested(params))
            self._proposer = Proposer(self.policy.model, examine)
            for trial in self.trials.values():
                if trial.state != "running":
                    self._proposer.learn(trial)
        number = max(self.trials, default=-1) + 1
        return self._proposer.propose(rng, number, {}, space.distributions).params


def _gist(trial: LoggedTrial) -> object:
    return trial.state, len(trial.curve), repr(trial.results), trial.is_feasible, trial.features
