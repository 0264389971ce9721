"""Joins a study's sampler, pruner and storage to one search of the decision core."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Sequence

from optuna import Study, samplers
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import Notices, Search
from nas_surrogate.limits.builder import ModelBuilder
from nas_surrogate.logs.optuna_study import objectives_of, read_trial
from nas_surrogate.logs.record import PRUNER_KEY, RECORD_KEY
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.optuna import _compat


class OurSampler(BaseSampler):
    """What our sampler brings to a study."""

    _builder: ModelBuilder | None
    _history: Sequence[TrialLog]


class OurPruner(BasePruner):
    """What our pruner brings to a study."""

    _options: Options


_SAMPLING: dict[Sampling, tuple[type[BaseSampler], ...]] = {
    "ours": (OurSampler,),
    "blind": (samplers.RandomSampler, samplers.QMCSampler),
    "exhaustive": (samplers.GridSampler, samplers.BruteForceSampler),
    "adaptive": (
        samplers.TPESampler,
        samplers.GPSampler,
        samplers.CmaEsSampler,
        samplers.NSGAIISampler,
        samplers.NSGAIIISampler,
        samplers.PartialFixedSampler,
    ),
}


class StudySearch:
    """One study's search. It reads each ended trial once, and can be rebuilt from the storage.

    It holds the study's parts weakly, as a ``build_model`` may well refer to the study.

    Attributes:
        core: What decides.
        lock: Held from reading the storage until the decision is written to it.
        notices: What the study's user has been told.
    """

    def __init__(
        self, study: Study, sampler: OurSampler | None, pruner: OurPruner | None, notices: Notices
    ) -> None:
        self.lock, self.notices = threading.RLock(), notices
        self._parts = [one and weakref.ref(one) for one in (study.sampler, sampler, pruner)]
        options = pruner and pruner._options
        self.core = Search(
            options,
            signs_of(study),
            _sampling(study.sampler, options),
            builder=sampler and sampler._builder and weakref.proxy(sampler._builder),
            history=sampler._history if sampler else (),
            notices=notices,
            lock=self.lock,
        )
        self._objectives = list(objectives_of(study))
        self._n_read = 0
        self._open: dict[int, FrozenTrial | None] = {}
        if pruner is not None:
            with notices.surviving():
                _introduce(study, pruner, notices)

    @classmethod
    def of(cls, study: Study, caller: OurSampler | OurPruner | None = None) -> StudySearch:
        """The study's search, which is made anew when its sampler or its pruner is replaced."""
        sampler = caller if isinstance(caller, OurSampler) else sampler_of(study)
        pruner = caller if isinstance(caller, OurPruner) else pruner_of(study)
        with _finding:
            known = _searches.get(study)
            parts = [one and one() for one in known._parts] if known else []
            if known is None or parts != [study.sampler, sampler, pruner]:
                notices = known.notices if known else Notices(_warn_of_fault)
                known = _searches[study] = cls(study, sampler, pruner, notices)
        return known

    def refresh(self, study: Study) -> None:
        """Take in what has changed."""
        with self.lock:
            stored = study.get_trials(deepcopy=False)
            self._open.update(dict.fromkeys(range(self._n_read, len(stored))))
            self._n_read = len(stored)
            for number, before in list(self._open.items()):
                frozen = stored[number]
                # Storages replace a trial when it changes, so the same object holds nothing new.
                if frozen is before or frozen.state == TrialState.WAITING:
                    continue
                self._open[number] = frozen
                if frozen.state.is_finished():
                    del self._open[number]
                self.core.tell(self.read(frozen))

    def read(self, frozen: FrozenTrial) -> LoggedTrial:
        """A stored trial, as the core takes it."""
        return read_trial(frozen, self._objectives)

    def record_model(self, study: Study, frozen: FrozenTrial, *, is_complete: bool = False) -> None:
        """Store the model's size and its standing against the limits, unless the gate has."""
        if record := self.core.describe(self.read(frozen), is_complete=is_complete):
            _compat.set_user_attr(study, frozen, RECORD_KEY, record.to_text())
            _compat.set_constraints(study, frozen, record.violations)


_searches: weakref.WeakKeyDictionary[Study, StudySearch] = weakref.WeakKeyDictionary()
_finding = threading.Lock()
_warn_of_fault = functools.partial(warnings.warn, category=RuntimeWarning)


def sampler_of(study: Study) -> OurSampler | None:
    """The study's sampler, if it is ours."""
    return study.sampler if isinstance(study.sampler, OurSampler) else None


def pruner_of(study: Study) -> OurPruner | None:
    """The study's pruner, if it is ours."""
    return study.pruner if isinstance(study.pruner, OurPruner) else None


def signs_of(study: Study) -> list[int]:
    """For each objective, 1 if it is maximised and -1 if it is minimised."""
    return [1 if direction == StudyDirection.MAXIMIZE else -1 for direction in study.directions]


def _sampling(sampler: BaseSampler, options: Options | None) -> Sampling:
    kinds = (kind for kind, classes in _SAMPLING.items() if isinstance(sampler, classes))
    # Only fast mode risks misleading a sampler that we do not know.
    may_risk = options is not None and options.mode == "fast" and not _compat.is_auto(sampler)
    return next(kinds, "blind" if may_risk else "adaptive")


def _introduce(study: Study, pruner: OurPruner, notices: Notices) -> None:
    if pruner_of(study) is pruner and study.user_attrs.get(PRUNER_KEY) != repr(pruner):
        study.set_user_attr(PRUNER_KEY, repr(pruner))
    if _compat.ignores_pruned_trials(study.sampler):
        notices.once(
            "CMA-ES",
            "CmaEsSampler waits for completed trials, and few complete under SurrogatePruner. "
            "Give it consider_pruned_trials=True.",
        )
