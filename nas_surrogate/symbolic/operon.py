"""The default engine: Operon's genetic programming, inside this process."""

from __future__ import annotations

import importlib
import math
import time
from importlib.metadata import version
from types import ModuleType
from typing import Any

import numpy as np

from nas_surrogate._internal.extras import how_to_install
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.engine import Task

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


class OperonEngine:
    """Runs Operon on one thread, which makes it repeatable. It frees the GIL meanwhile."""

    seconds_per_iteration = 0.0026
    seconds_to_start = 0.0

    def __init__(self) -> None:
        _import_operon()

    def search(self, task: Task) -> list[Expression]:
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

    def close(self) -> None:
        """There is no process to end."""


def _import_operon() -> ModuleType:
    try:
        return importlib.import_module("pyoperon.sklearn")
    except ImportError as error:
        raise ImportError(
            f"Operon cannot be imported: {error}. {how_to_install('refit')}. If pyoperon has no "
            'wheel for this platform or Python, pass engine="pysr" (--engine pysr). '
            f"{how_to_install('pysr')}."
        ) from error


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
