"""Keeps the decision core's history in step with a study's storage."""

from __future__ import annotations

import threading
from typing import Any

from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.logs.record import Record, breaks_a_constraint
from nas_surrogate.pruning.candidate import Candidate, identity_of
from nas_surrogate.pruning.judge import Judge
from nas_surrogate.pruning.placing import place_among, place_in_range
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.pruning.trial import Curve, Status, Trial, as_score

_STATUS = {TrialState.RUNNING: Status.RUNNING, TrialState.COMPLETE: Status.FINISHED}


def signs_of(study: Study) -> list[int]:
    """For each objective, 1 if it is maximised and -1 if it is minimised."""
    return [1 if direction == StudyDirection.MAXIMIZE else -1 for direction in study.directions]


class Mirror:
    """One study's judge. It reads each ended trial once, and holds nothing that storage lacks.

    Attributes:
        lock: Held from reading the storage until the decision is written to it.
        stored: The study's trials at the last refresh, by number.
    """

    def __init__(self, study: Study, settings: Settings) -> None:
        self.lock = threading.Lock()
        self._signs = signs_of(study)
        self.judge = Judge(settings, self._signs)
        self.stored: list[FrozenTrial] = []
        self._open: dict[int, FrozenTrial | None] = {}
        self._candidates: dict[int, dict[int, Candidate]] = {}

    def refresh(self, study: Study, own_number: int) -> None:
        """Take in what has changed, except for the running trial that is about to be judged."""
        n_read = len(self.stored)
        self.stored = study.get_trials(deepcopy=False)
        self._open.update(dict.fromkeys(range(n_read, len(self.stored))))
        for number, before in list(self._open.items()):
            frozen = self.stored[number]
            # Storages replace a trial when it changes, so the same object holds nothing new.
            if frozen is before or frozen.state == TrialState.WAITING or number == own_number:
                continue
            self.judge.history.update(self.read(frozen, Record.from_attrs(frozen.user_attrs)))
            if frozen.state.is_finished():
                del self._open[number]
                self._candidates.pop(number, None)
            else:
                self._open[number] = frozen

    def read(self, frozen: FrozenTrial, record: Record) -> Trial:
        """A stored trial, as the core sees it."""
        status = _STATUS.get(frozen.state, Status.STOPPED)
        has_ended = frozen.state.is_finished()
        if record.is_infeasible or (has_ended and breaks_a_constraint(frozen.system_attrs)):
            status = Status.INFEASIBLE
        values = frozen.values if status is Status.FINISHED else None
        is_gated = record.gate is not None
        return Trial(
            number=frozen.number,
            status=status,
            candidate=self._candidate(frozen, record, len(frozen.params)),
            gated_as=self._candidate(frozen, record, record.n_gated_params) if is_gated else None,
            curve=Curve(frozen.intermediate_values, self._signs[0]),
            results=tuple(map(as_score, values or (), self._signs)),
            is_limited=bool(record.violations),
            is_forced=record.gate == "forced",
            is_rejected=record.gate == "rejected",
        )

    def _candidate(self, frozen: FrozenTrial, record: Record, n_params: int) -> Candidate:
        """The trial as it stood after its first ``n_params`` suggestions."""
        # The core remembers its work by candidate, so an unchanged one must stay the same object.
        known = self._candidates.setdefault(frozen.number, {})
        if n_params not in known or known[n_params].features != record.features:
            params = {name: frozen.params[name] for name in _in_order(frozen, record)[:n_params]}
            position = {name: _place(v, frozen.distributions[name]) for name, v in params.items()}
            identity = identity_of(frozen.number, params, position, record.features)
            known[n_params] = Candidate(params, position, record.features, identity)
        return known[n_params]


def _in_order(frozen: FrozenTrial, record: Record) -> list[str]:
    """The names of the parameters, those that the gate saw first."""
    if record.gated_params is None:
        return list(frozen.params)
    names = dict.fromkeys([*record.gated_params, *sorted(frozen.params)])
    return [name for name in names if name in frozen.params]


def _place(value: Any, distribution: BaseDistribution) -> float | str:
    """Where a value lies in its range, from 0 to 1, or the name of its category."""
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return place_in_range(value, distribution.low, distribution.high, log=distribution.log)
    if isinstance(distribution, CategoricalDistribution):
        place = place_among(value, distribution.choices)
        return str(distribution.to_internal_repr(value)) if place is None else place
    return str(value)
