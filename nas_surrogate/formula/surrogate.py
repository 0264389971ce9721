"""What every surrogate offers, whatever model is behind it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd

Table: TypeAlias = "pd.DataFrame | Mapping[str, ArrayLike]"
Floats: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Card:
    """What a surrogate predicts, what it was fitted on and how well it did."""

    name: str
    target: str
    direction: Literal["maximize", "minimize"]
    units: str
    epoch: int | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    limits: tuple[str, ...] = ()
    provenance: Mapping[str, str] = field(default_factory=dict)


class Surrogate(ABC):
    """A cheap model that predicts one target from named columns."""

    kind: ClassVar[str]
    card: Card

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""

    @abstractmethod
    def predict(self, table: Table) -> Floats:
        """One prediction per row, in the target's own units."""

    @abstractmethod
    def _body(self) -> dict[str, Any]:
        """The model itself, as JSON values."""

    @classmethod
    @abstractmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        """The inverse of ``_body``. Raises ``ValueError`` on a malformed one."""
