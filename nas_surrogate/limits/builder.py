"""Builds candidates' models for a sampler, to count them and hold them against the limits."""

from __future__ import annotations

import copy
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from nas_surrogate.features import Features
from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.limits.feasibility import examine
from nas_surrogate.logs.record import Record

_N_REMEMBERED = 512

_logger = logging.getLogger("nas_surrogate")


class ModelBuilder:
    """Calls the user's ``build_model``, never lets it end a search, and remembers the answers."""

    def __init__(
        self,
        build_model: Callable[[dict[str, Any]], Any],
        input_shape: Sequence[int] | None,
        constraints: Sequence[Constraint],
    ) -> None:
        self.constraints = constraints
        self._build_model, self._input_shape = build_model, input_shape
        self._known: OrderedDict[str, Record] = OrderedDict()
        self._lock = threading.Lock()
        self.error: Exception | None = None
        self._translate: Callable[[dict[str, Any]], dict[str, Any]] = dict
        self._makes_modules = True
        self._has_cautioned = False

    @classmethod
    def of(
        cls,
        build_model: Callable[[dict[str, Any]], Any] | None,
        input_shape: Sequence[int] | None,
        constraints: Constraint | Iterable[Constraint],
    ) -> Self | None:
        """Check a sampler's arguments. None if there is nothing to build."""
        limits = as_constraints(constraints)
        if build_model is None:
            if limits:
                raise ValueError(
                    "constraints need build_model, a function from a dict of parameters to the "
                    "model. Without one, give them to gate."
                )
            return None
        check_build_model(build_model)
        return cls(build_model, input_shape, limits)

    def __call__(self, params: dict[str, Any]) -> Record | None:
        """The model's features and violations, or None if it cannot be built or counted.

        The record is empty if a parameter is missing, as a conditional one is until a trial has
        asked for it.
        """
        params = self._translate(params)
        with self._lock:
            if (key := _key(params)) in self._known:
                return self._known[key]
            try:
                with self._random_state_kept():
                    model = self._build_model(params)
                    self._makes_modules = not isinstance(model, Features)
                    found = examine(model, self._input_shape, self.constraints, timing="never")
            except Exception as error:
                self.error = error
                return Record() if isinstance(error, KeyError) else None
            if not self._has_cautioned and (caution := found.caution(model)):
                self._has_cautioned = True
                _logger.warning(caution)
            self._known[key] = record = found.added_to(Record())
            if len(self._known) > _N_REMEMBERED:
                self._known.popitem(last=False)
            return record

    def through(self, translate: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        """The same builder, for parameters that must first be put into ``build_model``'s form."""
        other = copy.copy(self)
        other._translate = translate
        return other

    def arguments(self) -> dict[str, Any]:
        """What it was made from."""
        return {
            "build_model": self._build_model,
            "input_shape": self._input_shape,
            "constraints": self.constraints,
        }

    def _random_state_kept(self) -> AbstractContextManager[None]:
        """Initialising weights must not change the random numbers that the training gets."""
        if not self._makes_modules or "torch" not in sys.modules:
            return nullcontext()
        from nas_surrogate.features.isolation import restore_global_generators

        return restore_global_generators()


def check_build_model(build_model: object) -> None:
    """Raise unless it is a way to make models."""
    # A module is callable too, but is one model.
    is_module = hasattr(build_model, "state_dict") and not isinstance(build_model, type)
    if is_module or not callable(build_model):
        raise TypeError(
            "build_model must be a function from a dict of parameters to the model, but got "
            f"a {type(build_model).__name__}."
        )


def _key(params: Mapping[str, Any]) -> str:
    return repr(sorted(params.items()))
