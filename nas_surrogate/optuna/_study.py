"""Joins a study's sampler, pruner and storage to one search of the decision core."""

from __future__ import annotations

import functools
import math
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from optuna import Study, samplers
from optuna.logging import get_logger
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import Notices, Search, logger
from nas_surrogate.limits.builder import ModelBuilder
from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.limits.standings import with_other_limits
from nas_surrogate.logs.optuna_study import objectives_of, read_study, read_trial
from nas_surrogate.logs.record import PRUNER_KEY
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.optuna import _compat

# Under Optuna's own logger, so that a reason shows beside its "Trial 3 pruned."
trial_logger = get_logger("optuna.nas_surrogate")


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


class StudySearch(Search):
    """One study's search. It reads each ended trial once, and can be rebuilt from the storage.

    It holds the study's parts weakly, as a ``build_model`` may well refer to the study.

    Attributes:
        n_trained: By state, the trials that ended after some training and were not futile.
    """

    def __init__(self, study: Study) -> None:
        super().__init__(Notices(functools.partial(warnings.warn, category=RuntimeWarning)))
        self.signs, self._objectives = signs_of(study), list(objectives_of(study))
        # The study's sampler and pruner, and then ours among or within them.
        self._parts: list[Any] = [None] * 4
        self.n_trained: Counter[str] = Counter()
        self._n_read = 0
        self._open: dict[int, FrozenTrial | None] = {}

    @classmethod
    def of(cls, study: Study, caller: OurSampler | OurPruner | None = None) -> StudySearch:
        """The study's search, with the sampler and the pruner that it has now.

        Ours are found inside any wrapper. One that is hidden even so joins when it calls.
        """
        with _finding:
            search = _searches.get(study) or _searches.setdefault(study, cls(study))
            *outer, sampler, pruner = (part and part() for part in search._parts)
            if outer != [study.sampler, study.pruner]:
                sampler = _within(study.sampler, OurSampler)
                pruner = _within(study.pruner, OurPruner)
            elif caller in (None, sampler, pruner):
                return search
            sampler = caller if isinstance(caller, OurSampler) else sampler
            search._join(study, sampler, caller if isinstance(caller, OurPruner) else pruner)
        return search

    def _join(self, study: Study, sampler: OurSampler | None, pruner: OurPruner | None) -> None:
        with self.lock:
            self.began = self.began if pruner and pruner is self.pruner else None
            parts = study.sampler, study.pruner, sampler, pruner
            self._parts = [part and weakref.ref(part) for part in parts]
            self.options = pruner._options if pruner else None
            self.sampling = _sampling(study.sampler, self.options)
            builder = sampler._builder if sampler else None
            self.builder = cast(Any, builder and weakref.proxy(builder))
            self.history = sampler._history if sampler else ()
            self.reset()
        if pruner is not None:
            with self.notices.surviving():
                _introduce(study, pruner, self.notices)

    @property
    def pruner(self) -> OurPruner | None:
        """Ours, if the study has it."""
        return self._parts[-1] and self._parts[-1]()

    def refresh(self, study: Study) -> None:
        """Take in what has changed."""
        with self.lock:
            if self.options is not None and self.options.mode == "fast":
                start, timeout, self.n_trials_left = _compat.running_optimize(study)
                if timeout < math.inf:
                    self.run_for(timeout, start)
            stored = study.get_trials(deepcopy=False)
            self._open.update(dict.fromkeys(range(self._n_read, len(stored))))
            self._n_read = len(stored)
            for number, before in list(self._open.items()):
                frozen = stored[number]
                # Storages replace a trial when it changes, so the same object holds nothing new.
                if frozen is before or frozen.state == TrialState.WAITING:
                    continue
                self._open[number] = frozen
                trial = self.read(frozen)
                if frozen.state.is_finished():
                    del self._open[number]
                    has_trained = bool(trial.curve or trial.results)
                    self.n_trained[trial.state] += has_trained and not is_futile(trial)
                self.tell(trial)
                if len(trial.results) > 1 and trial.is_feasible and self.pruner is not None:
                    self._mention_prunable()

    def _mention_prunable(self) -> None:
        if self.notices.is_news("reports") and not any(t.curve for t in self.trials.values()):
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


def is_futile(trial: LoggedTrial) -> bool:
    """Whether it failed, or broke a limit."""
    return trial.state == "failed" or trial.decision.startswith("infeasible")


def check_study(function: str, study: object) -> None:
    """Raise unless it is a study, and not its URL or its path."""
    if not isinstance(study, Study):
        raise TypeError(
            f"{function} needs a study, but got a {type(study).__name__}. "
            "Pass optuna.load_study(study_name=..., storage=...)."
        )


def builder_of(study: Study) -> ModelBuilder | None:
    """The ``build_model``, the ``input_shape`` and the limits of our sampler, if it has them."""
    sampler = _within(study.sampler, OurSampler)
    return sampler._builder if sampler else None


def read_with_limits(
    study: Study, constraints: Constraint | Iterable[Constraint] | None
) -> tuple[TrialLog, list[Constraint]]:
    """The trials, and the limits to judge them by: these, or our sampler's beside the gate's."""
    if constraints is not None:
        return read_study(study), as_constraints(constraints)
    limits = list(builder.constraints) if (builder := builder_of(study)) else []
    return with_other_limits(read_study(study), limits), limits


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
