"""Builds candidates' models for a sampler, to count them and hold them against the limits."""

from __future__ import annotations

import copy
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeAlias

from nas_surrogate.features import Features
from nas_surrogate.limits.constraints import Constraint, ConstraintResult, Timing, as_constraints
from nas_surrogate.limits.feasibility import FeasibilityResult, examine
from nas_surrogate.logs.record import Record

# One sample's shape, or a function from a trial's parameters to it.
InputShape: TypeAlias = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]] | None

_N_REMEMBERED = 512

_logger = logging.getLogger("nas_surrogate")


class ModelBuilder:
    """Calls the user's ``build_model``, never lets it end a search, and remembers the answers."""

    def __init__(
        self,
        build_model: Callable[[dict[str, Any]], Any],
        input_shape: InputShape,
        constraints: Sequence[Constraint],
    ) -> None:
        # A module is callable too, but is one model.
        is_module = hasattr(build_model, "state_dict") and not isinstance(build_model, type)
        if is_module or not callable(build_model):
            raise TypeError(
                "build_model must be a function from a dict of parameters to the model, but got "
                f"a {type(build_model).__name__}."
            )
        self.constraints = constraints
        self.build_model, self.input_shape = build_model, input_shape
        self._known: dict[str, Record] = {}
        self._lock = threading.RLock()
        self._error = ""  # Only its words, as its traceback would keep a model alive.
        self._translate: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
        self._makes_modules = True
        self._has_cautioned = False

    @classmethod
    def of(
        cls,
        build_model: Callable[[dict[str, Any]], Any] | None,
        input_shape: InputShape,
        constraints: Constraint | Iterable[Constraint],
    ) -> Self | None:
        """Check a sampler's arguments. None if there is nothing to build."""
        limits = as_constraints(constraints)
        if build_model is None and limits:
            raise ValueError(
                "constraints need build_model, a function from a dict of parameters to the model. "
                "In YAML, write module:function. In Optuna, gate takes limits without one."
            )
        return None if build_model is None else cls(build_model, input_shape, limits)

    def __call__(self, params: dict[str, Any]) -> Record | None:
        """The model's features and violations, or None if it cannot be built or counted.

        The record is empty if a parameter is missing, as a conditional one is until a trial has
        asked for it.
        """
        with self._lock:
            if (record := self.recall(params)) is not None:
                return record
            if (found := self.examine(params)).features is None:
                return None if found.findings else Record()
            self._known[_key(self._translate(params))] = record = found.added_to(Record())
            if len(self._known) > _N_REMEMBERED:
                del self._known[next(iter(self._known))]
            return record

    def recall(self, params: Mapping[str, Any]) -> Record | None:
        """The record of a model that was built lately."""
        return self._known.get(_key(self._translate(params)))

    def model_for(self, params: Mapping[str, Any]) -> Any:
        """The model, or its features. What ``build_model`` raises is passed on."""
        with self._random_state_kept():
            model = self.build_model(self._translate(params))
        self._makes_modules = not isinstance(model, Features)
        return model

    def check(self, params: Mapping[str, Any], timing: Timing, **rest: Any) -> FeasibilityResult:
        """Build the model and hold it to the limits, as ``examine`` does. Errors are passed on."""
        model = self.model_for(params)
        shape = shape_for(self.input_shape, self._translate(params))
        with self._random_state_kept():
            return examine(model, shape, self.constraints, timing=timing, **rest)

    def examine(self, params: Mapping[str, Any]) -> FeasibilityResult:
        """Its findings, untimed. There are none if a parameter is missing."""
        with self._lock:
            try:
                found = self.check(params, "never")
            except Exception as error:
                self._error = repr(error)
                return FeasibilityResult() if isinstance(error, KeyError) else self.failure
            if found.caution and not self._has_cautioned:
                self._has_cautioned = True
                _logger.warning(found.caution)
            return found

    @property
    def failure(self) -> FeasibilityResult:
        """The finding on the last model that could not be built or counted."""
        unchecked = ConstraintResult(
            key="model",
            value=math.nan,
            limit=1.0,
            broken=True,
            verified=False,
            source="unknown",
            reason=f"its model is unknown (unverified: building or counting it raised "
            f"{self._error}; check build_model and input_shape)",
        )
        return FeasibilityResult(None, [unchecked])

    def through(self, translate: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Self:
        """The same builder, for parameters that must first be put into ``build_model``'s form."""
        other = copy.copy(self)
        other._translate = translate
        return other

    def arguments(self) -> dict[str, Any]:
        """What it was made from."""
        return {
            "build_model": self.build_model,
            "input_shape": self.input_shape,
            "constraints": self.constraints,
        }

    def _random_state_kept(self) -> AbstractContextManager[None]:
        """Initialising weights must not change the random numbers that the training gets."""
        if not self._makes_modules or "torch" not in sys.modules:
            return nullcontext()
        from nas_surrogate.features.isolation import restore_global_generators

        return restore_global_generators(in_main_thread=True)


def shape_for(input_shape: InputShape, params: Mapping[str, Any]) -> Sequence[int] | None:
    """The shape of one sample for the model with these parameters."""
    return input_shape(dict(params)) if callable(input_shape) else input_shape


def _key(params: Mapping[str, Any]) -> str:
    return repr(sorted(params.items()))
