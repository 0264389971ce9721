"""The pruner."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.logs.record import (
    DECISION_KEY,
    PRUNER_KEY,
    RECORD_KEY,
    Record,
    decision_text,
)
from nas_surrogate.optuna._compat import set_user_attr
from nas_surrogate.optuna._mirror import Mirror
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.surrogates.base import Surrogate


class SurrogatePruner(BasePruner):
    """Stops trials from their curves, and lets :func:`gate` reject them before they train.

    It starts from a prior, learns from the study's own trials, and drops a prior that ranks them
    badly. All its state is in the study's storage, so a study can be resumed or shared by workers.

    Args:
        surrogate: The prior: a built-in name, a path, or what ``nas_surrogate.load`` returns.
            By default it is ``"lemur-prior"``.
        max_steps: The number of reports that a full trial makes. If it is omitted, nothing is
            stopped until a trial has finished and shown it.
        max_reject_rate: The highest share of feasible trials that the gate may reject. Rejected
            trials use up ``n_trials``, so pair a high value with :class:`MaxTrainedTrials`.
        seed: Picks the few doubtful trials that are let through as a check.
        finish_by: One of this many first trials is sure to run to the end. By default it is 5, and
            more at a higher ``max_reject_rate``: 30 at 0.95. With 1, the first trial does. In a
            longer study, 30 saves about a full run, since a better trial can be chosen.
        columns: Tells the surrogate where its inputs are, if your names are unusual or a value is
            fixed: ``{"lr": "step_size", "batch": 128}``.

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

    _has_warned: bool

    def __init__(
        self,
        surrogate: Surrogate | str | os.PathLike[str] | None = None,
        *,
        max_steps: int | None = None,
        max_reject_rate: float = 0.7,
        seed: int = 0,
        finish_by: int | None = None,
        columns: Mapping[str, str | float] | None = None,
    ) -> None:
        settings = Settings.from_options(
            surrogate,
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            seed=seed,
            finish_by=finish_by,
            columns=columns,
        )
        self.__setstate__({"_settings": settings})

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        """Whether to stop the trial now. The reason is saved with it."""
        is_stopped = False
        if not trial.intermediate_values:
            return is_stopped
        with self._consulting(study, trial.number) as mirror:
            if mirror is None:
                return is_stopped
            record = Record.from_attrs(trial.user_attrs)
            running = mirror.read(trial, record)
            verdict = mirror.judge.stop(running)
            # A trial that has not met the gate gets its forecast with its first report.
            is_new = RECORD_KEY not in trial.user_attrs
            if (verdict or is_new) and trial.state == TrialState.RUNNING:
                record = dataclasses.replace(record, forecast=mirror.judge.forecast(running))
                set_user_attr(study, trial, RECORD_KEY, record.to_text())
                if verdict:
                    text = decision_text(*verdict, record.forecast)
                    set_user_attr(study, trial, DECISION_KEY, text)
            is_stopped = verdict is not None
        return is_stopped

    @contextmanager
    def _consulting(self, study: Study, number: int) -> Iterator[Mirror | None]:
        """Hold the study's up-to-date mirror. A fault in here or in the block ends no search."""
        with self._lock:
            if study not in self._mirrors:
                self._mirrors[study] = Mirror(study, self._settings)
                if study.user_attrs.get(PRUNER_KEY) != repr(self):
                    study.set_user_attr(PRUNER_KEY, repr(self))
            mirror = self._mirrors[study]
        with mirror.lock:
            is_fresh = False
            with self._surviving():
                mirror.refresh(study, number)
                is_fresh = True
            with self._surviving():
                yield mirror if is_fresh else None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"SurrogatePruner could not decide, and keeps such trials: {error!r}",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def __repr__(self) -> str:
        settings = self._settings
        names = [repr(surrogate.card.name) for surrogate in settings.surrogates[:1]]
        options = [
            f"{name}={getattr(settings, name)!r}"
            for name in ("max_steps", "max_reject_rate", "seed", "finish_by", "columns")
            if getattr(settings, name) not in (None, {})
        ]
        return f"SurrogatePruner({', '.join(names + options)})"

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_lock", "_mirrors", "_has_warned")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._settings: Settings = state["_settings"]
        self._lock = threading.Lock()
        self._mirrors: WeakKeyDictionary[Study, Mirror] = WeakKeyDictionary()
        self._has_warned = False
