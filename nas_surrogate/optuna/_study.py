"""Joins a study's sampler, pruner and storage to one search of the decision core."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, cast

from optuna import Study, samplers
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import Notices, Search, logger
from nas_surrogate.limits.builder import ModelBuilder
from nas_surrogate.logs.optuna_study import objectives_of, read_trial
from nas_surrogate.logs.record import PRUNER_KEY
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
    ),
}


class StudySearch:
    """One study's search. It reads each ended trial once, and can be rebuilt from the storage.

    It holds the study's parts weakly, as a ``build_model`` may well refer to the study.

    Attributes:
        core: What decides.
        builder: That of our sampler, if it has one.
        lock: Held from reading the storage until the decision is written to it.
        notices: What the study's user has been told.
    """

    def __init__(
        self,
        study: Study,
        sampler: OurSampler | None,
        pruner: OurPruner | None,
        before: StudySearch | None,
    ) -> None:
        self.lock = threading.RLock()
        self.notices: Notices = before.notices if before else Notices(_warn_of_fault)
        parts = study.sampler, study.pruner, sampler, pruner
        self._parts: list[Any] = [part and weakref.ref(part) for part in parts]
        builder = sampler._builder if sampler else None
        self.builder: ModelBuilder | None = cast(Any, builder and weakref.proxy(builder))
        options = pruner._options if pruner else None
        self.core: Search = Search(
            options,
            signs_of(study),
            _sampling(study.sampler, options),
            builder=self.builder,
            history=sampler._history if sampler else (),
            notices=self.notices,
            lock=self.lock,
            began=before.core.began if before and before.pruner is pruner else None,
        )
        self._objectives = list(objectives_of(study))
        self._n_read = 0
        self._open: dict[int, FrozenTrial | None] = {}
        if pruner is not None:
            with self.notices.surviving():
                _introduce(study, pruner, self.notices)

    @classmethod
    def of(cls, study: Study, caller: OurSampler | OurPruner | None = None) -> StudySearch:
        """The study's search, made anew for another sampler or pruner.

        Ours are found inside any wrapper. One that is hidden even so joins when it calls.
        """
        with _finding:
            found: list[Any] = []
            if (known := _searches.get(study)) is not None:
                parts = [part and part() for part in known._parts]
                if parts[:2] == [study.sampler, study.pruner]:
                    if caller is None or caller in parts:
                        return known
                    found = parts[2:]
            found = found or [_within(study.sampler, OurSampler), _within(study.pruner, OurPruner)]
            sampler = caller if isinstance(caller, OurSampler) else found[0]
            pruner = caller if isinstance(caller, OurPruner) else found[1]
            known = _searches[study] = cls(study, sampler, pruner, known)
        return known

    @property
    def pruner(self) -> OurPruner | None:
        """Ours, if the study has it."""
        return self._parts[-1] and self._parts[-1]()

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
                self.core.tell(trial := self.read(frozen))
                if len(trial.results) > 1 and trial.is_feasible and self.pruner is not None:
                    self._mention_prunable()

    def _mention_prunable(self) -> None:
        if self.notices.is_news("reports") and not any(t.curve for t in self.core.trials.values()):
            logger.warning(
                "No trial of this study reports, so SurrogatePruner can stop none. With several "
                "objectives, begin with trial = nas_surrogate.optuna.prunable(trial), then "
                "call trial.report and trial.should_prune as usual."
            )

    def read(self, frozen: FrozenTrial) -> LoggedTrial:
        """A stored trial, as the core takes it."""
        return read_trial(frozen, self._objectives)


_searches: weakref.WeakKeyDictionary[Study, StudySearch] = weakref.WeakKeyDictionary()
_finding = threading.Lock()
_warn_of_fault = functools.partial(warnings.warn, category=RuntimeWarning)


def builder_of(study: Study) -> ModelBuilder | None:
    """The ``build_model``, the ``input_shape`` and the limits of our sampler, if it has them."""
    sampler = _within(study.sampler, OurSampler)
    return sampler._builder if sampler else None


def _within(part: object, kind: type) -> Any:
    """A sampler or a pruner if it is of this kind, or else the first such that it wraps."""
    parts = [part]
    for one in parts:
        if isinstance(one, kind):
            return one
        for value in vars(one).values():
            held = value if isinstance(value, list | tuple) else [value]
            parts += [p for p in held if isinstance(p, BaseSampler | BasePruner) and p not in parts]
    return None


def signs_of(study: Study) -> list[int]:
    """For each objective, 1 if it is maximised and -1 if it is minimised."""
    return [1 if direction == StudyDirection.MAXIMIZE else -1 for direction in study.directions]


def _sampling(sampler: BaseSampler, options: Options | None) -> Sampling:
    sampler, _ = _compat.without_fixed(sampler)
    kinds = (kind for kind, classes in _SAMPLING.items() if isinstance(sampler, classes))
    # Only fast mode risks misleading a sampler that we do not know.
    may_risk = options is not None and options.mode == "fast" and not _compat.is_auto(sampler)
    unknown: Sampling = "blind" if may_risk else "adaptive"
    return next(kinds, "ours" if _within(sampler, OurSampler) else unknown)


def _introduce(study: Study, pruner: OurPruner, notices: Notices) -> None:
    is_own = _within(study.pruner, OurPruner) is pruner
    if is_own and study.user_attrs.get(PRUNER_KEY) != repr(pruner):
        study.set_user_attr(PRUNER_KEY, repr(pruner))
    if _compat.ignores_pruned_trials(study.sampler):
        notices.once(
            "CMA-ES",
            "CmaEsSampler waits for completed trials, and few complete under SurrogatePruner. "
            "Give it consider_pruned_trials=True.",
        )
