"""What is known about a trial before it trains, and how its parameters are recognised."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from nas_surrogate.features import Features

LATENCY = "latency_ms"

_USUAL_NAMES = {
    "lr": r"(\w+_)?(lr|learning_?rate)(_init|_0)?|lr0|eta0?",
    "batch": r"(\w*train_|mini_?)?(batch(_?size)?|bsz?)",
    "momentum": r"(sgd_)?mom(entum)?",
    "dropout": r"(\w+_)?(dropout(_?\w+)?|drop_?(rate|prob))|p_?drop|drop",
    "optimizer": r"opt(im(i[sz]er)?)?(_?(name|type))?",
}
# Counts that are zero only in a Features whose maker did not know them.
_OPTIONAL_COUNTS = ("leaf_layers", "depth", "activation_elements")
_MODULE_COUNTS = ("conv_count", "depthwise_conv_count", "linear_count", "norm_count")


@dataclass(frozen=True, eq=False)
class Candidate:
    """One point of the search space.

    Attributes:
        params: Its parameters, by the user's names.
        position: For each parameter, its place in its range from 0 to 1, or the name of its
            category.
        features: The columns of its model's features. Empty if the model is unknown.
        identity: What tells it from other candidates where its position and features cannot.
    """

    params: Mapping[str, Any]
    position: Mapping[str, float | str]
    features: Mapping[str, float] = field(default_factory=dict)
    identity: str = ""

    @cached_property
    def key(self) -> int:
        """Equal for repeats of one candidate."""
        return hash((repr(sorted(self.position.items())), self._counts, self.identity))

    @cached_property
    def architecture(self) -> int:
        """Equal for candidates that share a model."""
        return hash(self._counts) if self.features else self.key

    @property
    def _counts(self) -> frozenset[tuple[str, float]]:
        # One model's latency changes as its profile learns, so that is no part of its identity.
        return frozenset(item for item in self.features.items() if item[0] != LATENCY)

    @cached_property
    def choices(self) -> frozenset[tuple[str, str]]:
        """Its categorical parameters, each with its category."""
        return frozenset((k, place) for k, place in self.position.items() if isinstance(place, str))

    @cached_property
    def roles(self) -> dict[str, Any]:
        """For each role that a parameter has a usual name for, the value of the first such."""
        roles: dict[str, Any] = {}
        for name, value in self.params.items():
            if (role := role_of(name)) and (role == "optimizer" or is_number(value)):
                roles.setdefault(role, value)
        return roles


def identity_of(
    number: int,
    params: Mapping[str, Any],
    position: Mapping[str, float | str],
    features: Mapping[str, float],
) -> str:
    """The parameters that have no place. A trial of which nothing is known is no repeat."""
    if not params and not features:
        return str(number)
    return repr(sorted((name, value) for name, value in params.items() if name not in position))


def feature_columns(features: Features) -> dict[str, float]:
    """``features.columns()``, without the counts that a hand-made ``Features`` left at zero."""
    columns = features.columns()
    unknown = [name for name in _OPTIONAL_COUNTS if not columns[name]]
    if not any(columns[name] for name in _MODULE_COUNTS):
        unknown += _MODULE_COUNTS
    known = {name: value for name, value in columns.items() if name not in unknown}
    return {"nn_total_params": float(features.params), **known}


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """Which of lr, batch, momentum, dropout and optimizer a parameter's name stands for."""
    last_part = re.split(r"[./:]|__", name)[-1]
    words = re.sub(r"[\s-]+", "_", last_part.strip()).lower()
    return next((role for role, usual in _USUAL_NAMES.items() if re.fullmatch(usual, words)), None)


def is_number(value: object) -> bool:
    """Whether ``value`` is a finite number, which a flag is not."""
    if type(value) is float:  # The common case, without the slow abstract check.
        return math.isfinite(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
