"""The interface of a symbolic regression engine, its deadline, and the default one: Operon."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.imports import import_extra
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator

_OPERATORS = {
    "Add": Operator.ADD,
    "Sub": Operator.SUBTRACT,
    "Mul": Operator.MULTIPLY,
    "Div": Operator.DIVIDE,
    "Pow": Operator.POWER,
    "Sqrt": Operator.SQRT,
    "Log": Operator.LOG,
    "Abs": Operator.ABS,
    "Exp": Operator.EXP,
    "Square": Operator.SQUARE,
}
_POPULATION = 100
_EVALUATIONS_PER_ITERATION = 150
_OPTIMIZER_ITERATIONS = 1
# Operon weights every variable without counting it, so its trees grow by about this factor.
_NODES_PER_LENGTH = 1.5


@dataclass
class Deadline:
    """A deadline that threads share, and that other machines can be sent.

    Attributes:
        at: A ``time.time()``, or None for no limit.
    """

    at: float | None = None

    def is_over(self) -> bool:
        """Whether the deadline has passed."""
        return self.at is not None and time.time() >= self.at

    def share(self, share: float) -> Deadline:
        """A deadline for a share of the time that is left."""
        now = time.time()
        return Deadline(self.at and now + share * max(self.at - now, 0))

    def stop(self) -> None:
        """Bring the deadline forward to now."""
        self.at = time.time()


@dataclass(frozen=True, kw_only=True, eq=False)
class EngineTask:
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
        max_workers: The most searches that one machine runs at once.
    """

    seconds_per_iteration: float
    seconds_to_start: float = 0.0
    max_workers: float = math.inf

    def search(self, task: EngineTask) -> list[Expression]:
        """Its front of size against error. Equal tasks that end in time give equal fronts."""

    def describe(self) -> str:
        """Its name and version, such as ``"Operon (pyoperon 0.6.2)"``."""

    def close(self) -> None:
        """End any process that it started."""
        return


class OperonEngine(Engine):
    """Runs Operon on one thread, which makes it repeatable. It frees the GIL meanwhile."""

    seconds_per_iteration = 0.0026

    def __init__(self) -> None:
        _import_operon()

    def search(self, task: EngineTask) -> list[Expression]:
        """The front of size against error. Its formulas may be too large until simplified."""
        seconds = None if task.deadline is None else math.ceil(task.deadline - time.time())
        if seconds is not None and seconds <= 0:
            return []
        model = _import_operon().SymbolicRegressor(
            allowed_symbols=",".join([*map(str.lower, _OPERATORS), "constant", "variable"]),
            objectives=["r2", "length"],
            max_length=max(round(task.max_nodes / _NODES_PER_LENGTH), 3),
            population_size=_POPULATION,
            tournament_size=3,
            mutation_probability=0.6,
            generations=10**6,
            max_evaluations=task.n_iterations * _EVALUATIONS_PER_ITERATION,
            optimizer_iterations=_OPTIMIZER_ITERATIONS,
            max_time=seconds,
            random_state=task.seed,
        )
        model.fit(np.column_stack(list(task.columns.values())), task.target)
        names = dict(zip(model.variables_, task.columns, strict=True))
        found = (_convert(entry["tree"], names) for entry in model.pareto_front_)
        return list(dict.fromkeys(expression for expression in found if expression))

    def describe(self) -> str:
        """Its name and version."""
        return f"Operon (pyoperon {version('pyoperon')})"


def _import_operon() -> ModuleType:
    try:
        return import_extra("pyoperon.sklearn", extra="refit")
    except ImportError as error:
        raise ImportError(f'{error} Without Operon, pass engine="pysr" (--engine pysr).') from error


def _convert(tree: Any, names: dict[int, str]) -> Expression | None:
    """Operon's order is postfix too, but with each node's operands reversed."""
    stack: list[tuple[Node, ...]] = []
    for node in tree.Nodes:
        if not math.isfinite(node.Value):
            return None
        if node.IsConstant:
            stack.append((node.Value,))
            continue
        nodes: tuple[Node, ...]
        if node.IsVariable:
            nodes = (names[node.HashValue],)
        else:
            operands = [stack.pop() for _ in range(node.Arity)]
            nodes = (*(n for operand in operands for n in operand), _OPERATORS[node.Type.name])
        stack.append(nodes if node.Value == 1 else (node.Value, *nodes, Operator.MULTIPLY))
    return Expression(stack[0])
