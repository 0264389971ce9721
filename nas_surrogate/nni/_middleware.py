"""Links for ``Chain`` in an architecture search: one for limits, and one for the surrogates."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nni.nas.execution import ExecutionEngine, Middleware
from nni.nas.execution.event import FinalMetricEvent, ModelEventType, TrainingEndEvent
from nni.nas.experiment import NasExperiment
from nni.nas.space import ExecutableModelSpace, ModelStatus
from nni.nas.strategy.middleware import Filter

from nas_surrogate._internal.checks import check_choice
from nas_surrogate.logs.nni_metrics import value_of
from nas_surrogate.logs.nni_store import CHECKPOINTS, LEDGER, MODES, Entry, Mode
from nas_surrogate.nni._checker import ConstraintChecker
from nas_surrogate.nni._config import read_constraints, read_shape
from nas_surrogate.nni._explain import folder_of
from nas_surrogate.nni._search import Search
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.surrogates.base import Surrogate

# If so many first models all fail to run, the fault is in input_shape and not in the samples.
_MAX_BROKEN_AT_FIRST = 10


class _Link(Filter):
    """A filter that shares one search with our other links in its chain."""

    def __init__(self, screen: ConstraintChecker, metric_for_invalid: float | None) -> None:
        super().__init__(self._admits, metric_for_invalid, patience=sys.maxsize)
        self._screen = screen
        self._search = Search()
        # The engine refers to models weakly, and drops the results of one that nobody holds.
        self._open: dict[ExecutableModelSpace, Entry] = {}

    def budget_available(self) -> bool:
        """False once so many models in a row were futile that the strategy should stop."""
        return not self._screen.is_hopeless and bool(self.engine.budget_available())

    def state_dict(self) -> dict[str, Any]:
        """The counts of NNI's filter, and all that was decided and learned."""
        with self._search.lock:
            return {**super().state_dict(), "entries": [e.to_json() for e in self._search.entries]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint, unless the experiment's folder holds a later state."""
        super().load_state_dict(state_dict)
        if not self._search.is_resumed:
            self._search.restore(map(Entry.from_json, state_dict["entries"]))
        self._screen.recall(self._search.entries)

    def _initialize_engine(self, engine: ExecutionEngine) -> None:
        below = engine
        while isinstance(below, Middleware) and not isinstance(below, _Link):
            below = below.engine
        if isinstance(below, _Link):
            self._search, self._open = below._search, below._open
        elif (experiment := _running_experiment()) is not None:
            with self._search.surviving("open the experiment's decisions"):
                self._search.keep_in(_ledger_of(experiment))
        self._search.mode = self._search.mode or "maximize"
        # They stay registered, as a strategy may return while its last models still train.
        engine.register_model_event_callback(ModelEventType.TrainingEnd, self._on_end)
        engine.register_model_event_callback(ModelEventType.FinalMetric, self._on_result)

    def _initialize_model_space(self, model_space: ExecutableModelSpace) -> ExecutableModelSpace:
        space = {}
        for label, mutable in model_space.simplify().items():
            with suppress(NotImplementedError):
                space[label] = mutable.as_legacy_dict()
        self._search.space = space
        return super()._initialize_model_space(model_space)

    def _cleanup(self) -> None:
        screen = self._screen
        if screen.is_hopeless or (screen.futile and not screen.has_passed):
            warnings.warn(screen.why_it_stops(), stacklevel=2)

    def _admits(self, model: ExecutableModelSpace) -> bool:
        entry = self._open.pop(model, None) or self._search.add(model.sample or {})
        self._judge(model, entry)
        if not self._screen.has_built and len(self._screen.futile) >= _MAX_BROKEN_AT_FIRST:
            message, self._screen.futile = self._screen.why_it_stops(), []
            raise ValueError(message)
        if not entry.is_turned_away:
            self._open[model] = entry
        return not entry.is_turned_away

    def _judge(self, model: ExecutableModelSpace, entry: Entry) -> None:
        self._screen.admits(self._search, entry, model.executable_model)

    def _on_end(self, event: TrainingEndEvent) -> None:
        if event.status != ModelStatus.Trained:
            self._close(event.model, None)
        elif event.model.metric is not None:
            self._close(event.model, event.model.metric)

    def _on_result(self, event: FinalMetricEvent) -> None:
        # NNI can mix up two trials that start together, and then ends a model before its result.
        if event.model.status == ModelStatus.Trained:
            self._close(event.model, value_of(event.metric))

    def _close(self, model: ExecutableModelSpace, result: float | None) -> None:
        with self._search.lock, self._search.surviving("learn from a model"):
            if (entry := self._open.pop(model, None)) is not None:
                entry.curve, entry.result = list(model.metrics.intermediates), result
                self._search.end(entry, success=result is not None)


class _ConstraintFilter(_Link):
    def extra_repr(self) -> str:
        return f"constraints={self._screen.constraints}"


def constraint_filter(
    constraints: Any,
    input_shape: Sequence[int],
    *,
    metric_for_invalid: float | None = None,
    max_infeasible: int = 200,
) -> Filter:
    """A link for ``Chain(strategy, ...)``, past which no model that breaks a limit is submitted.

    Args:
        constraints: Limits such as ``LatencyConstraint``, or mappings of their arguments.
        input_shape: The shape of one sample, without the batch dimension.
        metric_for_invalid: As in NNI's ``Filter``: the result that the strategy is given for such
            a model, so that one like TPE learns the limits. By default it gets none.
        max_infeasible: After this many models in a row that break a limit or cannot be built, the
            search ends with a warning that gives the nearest miss. Once one has passed, after
            five times as many.
    """
    screen = ConstraintChecker(
        read_constraints(constraints), read_shape(input_shape), max_infeasible
    )
    return _ConstraintFilter(screen, metric_for_invalid)


class SurrogateGate(_Link):
    """A link for ``Chain(strategy, ...)`` that rejects unpromising models before they train.

    It starts from a prior and learns from the models that finish, by the same rules as Optuna's
    ``gate``. Put it after :func:`constraint_filter`, so that it sees only feasible models.

    Args:
        input_shape: The shape of one sample. It is not needed after a ``constraint_filter``. With
            neither, models are judged by their choices alone.
        surrogate: The prior: a built-in name, a path, or what ``nas_surrogate.load`` returns.
        optimize_mode: NNI's strategies and ``export_top_models`` maximise.
        max_steps: The number of epochs that a model trains for. By default it is learned.
        max_reject_rate: The highest share of feasible models that it may reject.
        seed: Picks the few doubtful models that are let through as a check.
        columns: The prior's inputs that the sample lacks or names otherwise: ``{"lr": 0.01}``.
        metric_for_invalid: The result that the strategy is given for a rejected model, if any.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        *,
        surrogate: Surrogate | str | os.PathLike[str] | None = None,
        optimize_mode: Mode = "maximize",
        max_steps: int | None = None,
        max_reject_rate: float = 0.7,
        seed: int = 0,
        columns: Mapping[str, str | float] | None = None,
        metric_for_invalid: float | None = None,
    ) -> None:
        check_choice("optimize_mode", optimize_mode, MODES)
        self._input_shape = read_shape(input_shape)
        super().__init__(
            ConstraintChecker((), self._input_shape, max_infeasible=200), metric_for_invalid
        )
        self._mode = optimize_mode
        # Nothing is stopped here, so the first model finishes.
        self._settings = Settings.from_options(
            surrogate,
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            seed=seed,
            finish_by=1,
            columns=columns,
        )

    def extra_repr(self) -> str:
        """What NNI shows of it."""
        settings = self._settings
        return f"{settings.surrogates[0].card.name!r}, max_reject_rate={settings.max_reject_rate}"

    def _initialize_engine(self, engine: ExecutionEngine) -> None:
        super()._initialize_engine(engine)
        self._search.judge_by(self._settings, self._mode)

    def _cleanup(self) -> None:
        super()._cleanup()
        if self.engine.budget_available():
            self._search.mention_untrained()

    def _judge(self, model: ExecutableModelSpace, entry: Entry) -> None:
        if self._input_shape is not None and not entry.record.features:
            super()._judge(model, entry)
        if not entry.is_turned_away:
            self._search.gate(entry)


def _ledger_of(experiment: NasExperiment) -> Path:
    """NNI lets a new experiment take an old one's id. That one's decisions are moved aside."""
    ledger = folder_of(experiment) / CHECKPOINTS / LEDGER
    if experiment._action == "create" and ledger.exists():
        places = (ledger.with_suffix(f".{number}") for number in itertools.count(1))
        ledger.rename(next(place for place in places if not place.exists()))
    return ledger


def _running_experiment() -> NasExperiment | None:
    """NNI gives a strategy no way to its experiment, but it is the experiment that calls it."""
    frame = inspect.currentframe()
    while frame is not None:
        # Reading a frame's variables has a cost, so only methods are asked.
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), NasExperiment):
            return caller
        frame = frame.f_back
    return None
