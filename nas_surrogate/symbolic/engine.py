"""What every symbolic regression engine takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """One search for formulas that fit ``target`` by least squares.

    Attributes:
        columns: The inputs, finite and of about unit size. Names are plain: ``x0``, ``x1``.
        max_nodes: The most nodes that a formula may have, by ``len(Expression.nodes)``.
        n_iterations: The effort, in the engine's own rounds of evolution.
        deadline: The ``time.time()`` by which it returns what it has, or None.
    """

    columns: Mapping[str, Floats]
    target: Floats
    max_nodes: int
    n_iterations: int
    seed: int
    deadline: float | None = None


class Engine(Protocol):
    """A search with the operators + - * / ^ sqrt log abs exp square.

    It can be pickled and called from several threads. Making one raises if it cannot run here.

    Attributes:
        seconds_per_iteration: Its usual pace on 1,000 rows, by which work is shared out.
        seconds_to_start: What passes before its first search begins.
    """

    seconds_per_iteration: float
    seconds_to_start: float

    def search(self, task: Task) -> list[Expression]:
        """Its front of size against error. Equal tasks that end in time give equal fronts."""

    def describe(self) -> str:
        """Its name and version, such as ``"Operon (pyoperon 0.6.2)"``."""

    def close(self) -> None:
        """End any process that it started."""
