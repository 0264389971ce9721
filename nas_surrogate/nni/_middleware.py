"""For ``nni.nas``: links for ``Chain``, for limits and for the surrogates, and a profiler."""

from __future__ import annotations

import inspect
import itertools
import sys
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nni.mutable import MutableAnnotation
from nni.nas.execution import ExecutionEngine, Middleware
from nni.nas.execution.event import FinalMetricEvent, ModelEventType, TrainingEndEvent
from nni.nas.experiment import NasExperiment
from nni.nas.profiler import Profiler
from nni.nas.space import BaseModelSpace, ExecutableModelSpace, ModelStatus, SimplifiedModelSpace
from nni.nas.strategy.middleware import Filter

from nas_surrogate._internal.checks import check_choice
from nas_surrogate.decisions.options import Mode as PruningMode
from nas_surrogate.decisions.options import Options, SurrogateLike
from nas_surrogate.features import extract_features
from nas_surrogate.features.isolation import restore_global_generators
from nas_surrogate.latency.profile import Device, Precision, as_profile
from nas_surrogate.limits.builder import InputShape, shape_for
from nas_surrogate.logs.nni_metrics import value_of
from nas_surrogate.logs.nni_store import CHECKPOINTS, MODES, STORE, Mode, StoredProposal
from nas_surrogate.nni._checking import Checking
from nas_surrogate.nni._config import read_constraints, read_shape
from nas_surrogate.nni._state import ExperimentState, folder_of

# If so many first models all fail to run, the fault is in input_shape and not in the samples.
_MAX_BROKEN_AT_FIRST = 10


class _Link(Checking, Filter):
    """A filter that shares one state with our other links in its chain."""

    def __init__(
        self, limits: Any, shape: InputShape, metric_for_invalid: float | None, max_infeasible: int
    ) -> None:
        Filter.__init__(self, self._admits, metric_for_invalid, patience=sys.maxsize)
        super().__init__(read_constraints(limits), shape, max_infeasible)
        self._state = ExperimentState()
        # The engine refers to models weakly, and drops the results of one that nobody holds.
        self._open: dict[ExecutableModelSpace, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "filter_fn": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__({**pickled, "filter_fn": self._admits})

    def budget_available(self) -> bool:
        """False once too many models in a row were futile, or time is up."""
        is_over = self._is_hopeless or self._state.core.is_out_of_time
        return not is_over and bool(self.engine.budget_available())

    def state_dict(self) -> dict[str, Any]:
        """The counts of NNI's filter, and all that was decided and learned."""
        with self._state.lock:
            return {**super().state_dict(), "entries": [e.to_json() for e in self._state.trials]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint, unless the experiment's folder holds a later state."""
        super().load_state_dict(state_dict)
        if not self._state.is_resumed:
            self._state.restore(map(StoredProposal.from_json, state_dict["entries"]))
        self._recall()

    def _initialize_engine(self, engine: ExecutionEngine) -> None:
        below = engine
        while isinstance(below, Middleware) and not isinstance(below, _Link):
            below = below.engine
        if isinstance(below, _Link):
            self._state, self._open = below._state, below._open
        elif (experiment := _running_experiment()) is not None:
            with self._state.notices.surviving("open the experiment's decisions"):
                self._state.keep_in(_store_of(experiment))
        self._state.configure(mode=self._state.mode or "maximize")
        # They stay registered, as a strategy may return while its last models still train.
        engine.register_model_event_callback(ModelEventType.TrainingEnd, self._on_end)
        engine.register_model_event_callback(ModelEventType.FinalMetric, self._on_result)

    def _initialize_model_space(self, model_space: ExecutableModelSpace) -> ExecutableModelSpace:
        space = {}
        for label, mutable in model_space.simplify().items():
            with suppress(NotImplementedError):
                space[label] = mutable.as_legacy_dict()
        self._state.configure(space=space)
        return super()._initialize_model_space(model_space)

    def _cleanup(self) -> None:
        if self._is_hopeless or (self._futile and not self._has_passed):
            warnings.warn(self._why_it_stops(), stacklevel=2)

    def _admits(self, model: ExecutableModelSpace) -> bool:
        trial = self._take(model) or self._state.add(model.sample or {})
        is_to_count = self._input_shape is not None and not trial.record.features
        self._judge(
            trial, model.executable_model if self._constraints or is_to_count else lambda: None
        )
        if not self._has_built and len(self._futile) >= _MAX_BROKEN_AT_FIRST:
            message, self._futile = self._why_it_stops(), []
            raise ValueError(message)
        if not trial.is_turned_away:
            self._open[model] = trial.number
        return not trial.is_turned_away

    def _take(self, model: ExecutableModelSpace) -> StoredProposal | None:
        number = self._open.pop(model, None)
        return None if number is None else self._state.numbered([number])[0]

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
        with self._state.lock, self._state.notices.surviving("learn from a model"):
            if (trial := self._take(model)) is not None:
                trial.curve, trial.result = list(model.metrics.intermediates), result
                self._state.end(trial, success=result is not None)


class _ConstraintFilter(_Link):
    _asks_model = False

    def __reduce__(self) -> tuple[Any, ...]:
        # So that it names no private class.
        return constraint_filter, ((), None), self.__getstate__()

    def extra_repr(self) -> str:
        return f"constraints={self._constraints}"


def constraint_filter(
    constraints: Any,
    input_shape: InputShape,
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
    return _ConstraintFilter(constraints, input_shape, metric_for_invalid, max_infeasible)


class SurrogateGate(_Link):
    """A link for ``Chain(strategy, ...)`` that rejects unpromising models before they train.

    It starts from a prior and learns from the models that finish, by the same model as Optuna's
    ``gate``. Put it after :func:`constraint_filter`, so that it sees only feasible models.

    Args:
        input_shape: The shape of one sample. It is not needed after a ``constraint_filter``. With
            neither, models are judged by their choices alone.
        surrogate: The prior: a built-in name, a path, what ``nas_surrogate.load`` returns, or
            ``"none"``.
        optimize_mode: NNI's strategies and ``export_top_models`` maximise.
        max_steps: The number of epochs that a model trains for. By default it is learned.
        max_reject_rate: The highest share of feasible models that it may reject.
        columns: The prior's inputs that the sample lacks or names otherwise: ``{"lr": 0.01}``.
        metric_for_invalid: The result that the strategy is given for a rejected model, if any.
            A strategy that learns from it also steers away from that model's neighbours.
        mode: ``"fast"`` rejects a model that promises less than most do, and ``"safe"`` only one
            that promises very little.
        time_budget: The seconds that the search has, from its first model. None is submitted later.
    """

    def __init__(
        self,
        input_shape: InputShape = None,
        *,
        surrogate: SurrogateLike = None,
        optimize_mode: Mode = "maximize",
        max_steps: int | None = None,
        max_reject_rate: float = 0.7,
        columns: Mapping[str, str | float] | None = None,
        metric_for_invalid: float | None = None,
        mode: PruningMode = "fast",
        time_budget: float | None = None,
    ) -> None:
        check_choice("optimize_mode", optimize_mode, MODES)
        super().__init__((), input_shape, metric_for_invalid, max_infeasible=200)
        options = Options.from_arguments(
            surrogate,
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            time_budget=time_budget,
            columns=columns,
            mode=mode,
        )
        self._state.configure(mode=optimize_mode, options=options)

    def extra_repr(self) -> str:
        """What NNI shows of it."""
        options = self._state.core.options or Options()
        names = [repr(surrogate.card.name) for surrogate in options.surrogates]
        return ", ".join(
            [*names, f"mode={options.mode!r}", f"max_reject_rate={options.max_reject_rate}"]
        )

    def _initialize_engine(self, engine: ExecutionEngine) -> None:
        own = self._state
        super()._initialize_engine(engine)
        self._state.configure(mode=own.mode, options=own.core.options)

    def _cleanup(self) -> None:
        super()._cleanup()
        if self.engine.budget_available():
            self._mention_untrained()


class LatencyProfiler(Profiler):
    """Predicts a sample's latency in ms, for ``RangeProfilerFilter`` and the like.

    It builds the sampled model, so it works for any space. It only predicts, and warns once if a
    model is out of the profile's range: :func:`constraint_filter` also measures when in doubt.

    Args:
        model_space: The space. A one-shot strategy may change it afterwards.
        input_shape: The shape of one sample, without the batch dimension.
        device: A profile from ``calibrate_device``, its file, or a built-in name.
        precision: For the built-in profiles, which cover both. By default FP32.
    """

    def __init__(
        self,
        model_space: BaseModelSpace,
        input_shape: InputShape,
        device: Device,
        *,
        precision: Precision | None = None,
    ) -> None:
        if not isinstance(model_space, BaseModelSpace):
            raise TypeError(f"model_space must be an NNI ModelSpace, but got {model_space!r:.80}.")
        super().__init__(model_space)
        self._input_shape = read_shape(input_shape)
        self._device = as_profile(device)
        self._precision = precision
        is_ready = isinstance(model_space, ExecutableModelSpace)
        self._space = model_space if is_ready else SimplifiedModelSpace.from_model(model_space)
        self._original = model_space
        self._mutables = {
            label: mutable
            for label, mutable in self._space.simplify().items()
            if not isinstance(mutable, MutableAnnotation)
        }
        self._known: dict[str, float] = {}
        self._has_warned = False

    def profile(self, sample: Mapping[str, Any] | ExecutableModelSpace) -> float:
        """The ms of a sample, or of the model that a ``Filter`` passes. NaN where undefined."""
        choices = dict(sample.sample if isinstance(sample, ExecutableModelSpace) else sample)
        if absent := self._mutables.keys() - choices.keys():
            # The original knows which it can do without, such as the blocks past a Repeat's depth.
            self._original.validate(choices)
            choices |= {label: self._mutables[label].default() for label in absent}
        key = repr([choices[label] for label in self._mutables])
        if key not in self._known:
            # Initialising the weights would otherwise change the draws of a running training.
            with restore_global_generators():
                model = self._space.freeze(choices).executable_model()
            features = extract_features(model, shape_for(self._input_shape, choices))
            estimate = self._device._estimate(features, self._precision)
            if estimate.unreliable_reason and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{self._device.card.name!r} cannot be trusted on some models of this space, "
                    f"as {estimate.unreliable_reason}. Calibrate on them, or use "
                    "constraint_filter.",
                    stacklevel=2,
                )
            self._known[key] = estimate.ms
        return self._known[key]


def _store_of(experiment: NasExperiment) -> Path:
    """NNI lets a new experiment take an old one's id. That one's decisions are moved aside."""
    store = folder_of(experiment) / CHECKPOINTS / STORE
    if experiment._action == "create" and store.exists():
        places = (store.with_suffix(f".{number}") for number in itertools.count(1))
        store.rename(next(place for place in places if not place.exists()))
    return store


def _running_experiment() -> NasExperiment | None:
    """NNI gives a strategy no way to its experiment, but it is the experiment that calls it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        # Reading a frame's variables has a cost, so only methods are asked.
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), NasExperiment):
            return caller
    return None
