"""What is known about a trial before it trains, and how its parameters are recognised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nas_surrogate._internal.checks import is_number
from nas_surrogate.names import LATENCY, role_of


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
