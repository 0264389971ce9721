"""The pruner."""

from __future__ import annotations

import dataclasses
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.logging import get_logger
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Mode, Options, SurrogateLike
from nas_surrogate.decisions.timeline import Alignment
from nas_surrogate.logs.record import DECISION_KEY, PRUNER_KEY, RECORD_KEY, decision_text
from nas_surrogate.optuna._cache import TrialCache
from nas_surrogate.optuna._compat import ignores_pruned_trials, set_user_attr

# Under Optuna's own logger, so that a reason shows beside its "Trial 3 pruned."
_trial_logger = get_logger("optuna.nas_surrogate")
_logger = logging.getLogger("nas_surrogate")


class SurrogatePruner(BasePruner):
    """Stops trials that promise too little, and lets :func:`gate` reject some before they train.

    One model of the study's learning curves forecasts where each trial will end. It starts from a
    prior, which the study's own trials overrule. All its state is in the study's storage, so a
    study can be resumed or shared by workers.

    Args:
        surrogate: The prior: a built-in name, a path, what ``nas_surrogate.load`` returns, or
            ``"none"``. The default knows what model size and the usual hyperparameters do.
        max_steps: The number of reports that a full trial makes. If it is omitted, nothing is
            stopped until a trial has finished and shown it.
        max_reject_rate: The highest share of feasible trials that the gate may reject. Rejected
            trials use up ``n_trials``, so pair a high value with :class:`MaxTrainedTrials`.
        seed: Has no effect, since no decision is left to chance.
        finish_by: One of this many first trials is sure to run to the end. By default it is 5, and
            more at a higher ``max_reject_rate``. In safe mode the first trial does anyway.
        columns: Says which parameter is which, if your names are unusual or a value is fixed:
            ``{"lr": "step_size", "batch": 128, "optimizer": "adamw"}``.
        mode: ``"safe"`` is for a fixed number of trials, and keeps those that might still win.
            ``"fast"`` is for a fixed number of epochs or hours, and moves on sooner.
        n_warmup_steps: No trial is stopped at a step below this, as in Optuna's pruners.
        dry_run: Decide and record, but neither stop nor reject. Limits are still enforced.
        history: Earlier searches to learn from: a study, a storage, an NNI experiment, a table or
            a list of them. Each is weighed by how well it predicts this one.
        align: Compare curves at the same ``"step"``, or after the same number of ``"report"``s.
            By default it is by step, unless the steps seem to count batches of different sizes.

    Example:
        >>> import optuna
        >>> def objective(trial):
        ...     quality = trial.suggest_float("quality", 0, 1)
        ...     for epoch in range(10):
        ...         accuracy = quality * (epoch + 1) / 10
        ...         trial.report(accuracy, epoch)
        ...         if trial.should_prune():
        ...             raise optuna.TrialPruned()
        ...     return accuracy
        >>> study = optuna.create_study(direction="maximize", pruner=SurrogatePruner(max_steps=10))
        >>> study.optimize(objective, n_trials=5)
        >>> study.best_trial.state.name
        'COMPLETE'
    """

    def __init__(
        self,
        surrogate: SurrogateLike = None,
        *,
        max_steps: int | None = None,
        max_reject_rate: float = 0.7,
        seed: int = 0,
        finish_by: int | None = None,
        columns: Mapping[str, str | float] | None = None,
        mode: Mode = "safe",
        n_warmup_steps: int = 0,
        dry_run: bool = False,
        history: Any = None,
        align: Alignment = "auto",
    ) -> None:
        self._start(
            Options.from_arguments(
                surrogate,
                max_steps=max_steps,
                max_reject_rate=max_reject_rate,
                seed=seed,
                finish_by=finish_by,
                columns=columns,
                mode=mode,
                n_warmup_steps=n_warmup_steps,
                dry_run=dry_run,
                history=history,
                align=align,
            )
        )

    def _start(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._caches: WeakKeyDictionary[Study, TrialCache] = WeakKeyDictionary()
        self._has_warned = False

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        """Whether to stop the trial now. The reason is saved with it."""
        is_stopped = False
        if not trial.intermediate_values:
            return is_stopped
        with self._consulting(study) as cache:
            if cache is not None:
                is_stopped = self._decide(cache, study, trial) and not self._options.dry_run
        return is_stopped

    def _decide(self, cache: TrialCache, study: Study, frozen: FrozenTrial) -> bool:
        policy, is_live = cache.policy, frozen.state == TrialState.RUNNING
        is_new = is_live and RECORD_KEY not in frozen.user_attrs
        if is_new and hasattr(study.sampler, "_record_model"):
            study.sampler._record_model(study, frozen)
            cache.refresh(study)
        trial = policy.model.running.get(frozen.number) or cache.read(frozen)
        if trial.decision.startswith("would be"):
            return False
        outcome, reason, forecast = policy.stop(trial)
        is_stopped = outcome == "stopped"
        # A trial that has not met the gate gets its forecast with its first report.
        if is_new or (is_live and is_stopped):
            record = dataclasses.replace(trial.record, forecast=forecast or policy.forecast(trial))
            set_user_attr(study, frozen, RECORD_KEY, record.to_text())
        if is_live and is_stopped:
            text = decision_text("would be stopped" if self._options.dry_run else outcome, reason)
            set_user_attr(study, frozen, DECISION_KEY, text)
            _trial_logger.info("Trial %d %s", frozen.number, text)
        return is_stopped

    @contextmanager
    def _consulting(self, study: Study) -> Iterator[TrialCache | None]:
        """Hold the study's up-to-date model. A fault in here or in the block ends no search."""
        cache = None
        with self._surviving(), self._lock:
            cache = self._cache_of(study)
        with cache.lock if cache else self._lock:
            is_fresh = False
            with self._surviving():
                if cache is not None:
                    cache.refresh(study)
                    is_fresh = True
            with self._surviving():
                yield cache if is_fresh else None

    def _cache_of(self, study: Study) -> TrialCache:
        sampler = study.sampler
        if study not in self._caches or self._caches[study].sampler is not sampler:
            options = self._options.with_history(getattr(sampler, "_history", ()))
            self._caches[study] = TrialCache(study, options, getattr(sampler, "_build", None))
            if study.pruner is self and study.user_attrs.get(PRUNER_KEY) != repr(self):
                study.set_user_attr(PRUNER_KEY, repr(self))
            if ignores_pruned_trials(sampler):
                _logger.warning(
                    "CmaEsSampler waits for completed trials, and few complete under "
                    "SurrogatePruner. Give it consider_pruned_trials=True."
                )
        return self._caches[study]

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"nas-surrogate could not decide, and lets the search go on: {error!r}",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def __repr__(self) -> str:
        return f"SurrogatePruner({self._options.describe()})"

    def __getstate__(self) -> dict[str, Any]:
        # The rest belongs to a subclass.
        own = ("_options", "_lock", "_caches", "_has_warned")
        rest = {name: value for name, value in vars(self).items() if name not in own}
        return {**rest, "_arguments": self._options.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" in state:
            self._start(Options.from_first_release(state.pop("_settings")))
        else:
            self._start(Options.from_arguments(**state.pop("_arguments")))
        vars(self).update(state)
