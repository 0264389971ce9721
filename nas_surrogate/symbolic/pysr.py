"""The PySR engine. It runs in a child process, because Julia and torch can crash in one."""

from __future__ import annotations

import csv
import functools
import math
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from nas_surrogate._internal.extras import how_to_install
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import FUNCTIONS, INFIX
from nas_surrogate.formula.parser import parse
from nas_surrogate.symbolic.engine import Task
from nas_surrogate.symbolic.pysr_process import installed_version, pool

PYTHON_VARIABLE = "NAS_SURROGATE_PYSR_PYTHON"

_SETTINGS = {
    "binary_operators": list(INFIX),
    "unary_operators": list(FUNCTIONS),
    "populations": 30,
    # A refit makes dozens of searches, so an iteration is about a fiftieth of PySR's own (550
    # cycles in 0.16). Constants are tuned once per iteration, which would then take most of the
    # time, so the share of formulas that are tuned falls in proportion.
    "ncycles_per_iteration": 10,
    "optimize_probability": 0.003,
}
_WAY_OUT = (
    f"{how_to_install('pysr')}. Or set {PYTHON_VARIABLE} to the python of an environment that has "
    "PySR."
)
# PySR prints (-2)^x as "-2.0 ^ x", and always puts a space after the minus of a subtraction.
_NEGATIVE_BASE = re.compile(r"(?<![\w.])-[0-9.]+(?:e[+-]?[0-9]+)?(?= \^)")


class PySREngine:
    """Runs PySR 0.16 or later, on one thread per search, which makes it repeatable.

    Julia starts at the first search, within that search's deadline, and is kept for later ones.
    It ends on ``close``, after two idle minutes, or with this process.

    Args:
        python: The interpreter that has PySR, or a program that passes its arguments on to one.
            By default it is ``NAS_SURROGATE_PYSR_PYTHON``, or else this one. A conda environment
            need not be activated.

    Raises:
        ImportError: If that interpreter cannot be run or has no PySR.
    """

    seconds_per_iteration = 0.2
    seconds_to_start = 25.0

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        name = os.environ.get(PYTHON_VARIABLE) if python is None else os.fspath(python)
        self._chosen = _locate(name) if name else None
        self._python = self._chosen or sys.executable
        self._version = _version(self._python)
        self._changed = threading.Condition()
        self._n_searches = 0
        self._n_closing = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._chosen,)

    def search(self, task: Task) -> list[Expression]:
        """The front of size against error, as it stands at the deadline or on ``close``.

        Raises:
            RuntimeError: If PySR fails. The message ends with its output.
        """
        deadline = math.inf if task.deadline is None else task.deadline
        with self._changed:
            self._n_searches += 1
        try:
            table = self._run(task, lambda: self._n_closing > 0 or time.time() >= deadline)
        finally:
            with self._changed:
                self._n_searches -= 1
                self._changed.notify_all()
        front = read_front(table, list(task.columns))
        return [expression for expression in front if len(expression.nodes) <= task.max_nodes]

    def _run(self, task: Task, should_return: Callable[[], bool]) -> str:
        if should_return():
            return ""
        with pool(self._python).lend(should_return) as worker:
            # A worker may come free just because the search that had it was ended too.
            if worker is None or should_return():
                return ""
            table = worker.run(_request(task), should_return)
            if self._n_closing:
                worker.stop()  # It is in mid-search, so no other engine should get it.
            return table

    def describe(self) -> str:
        """Its name and version."""
        return f"PySR {self._version}"

    def close(self) -> None:
        """End its running searches and the idle processes. A later search starts anew."""
        with self._changed:
            self._n_closing += 1
            try:
                self._changed.wait_for(lambda: self._n_searches == 0)
            finally:
                self._n_closing -= 1
        pool(self._python).stop_idle()


def _locate(name: str) -> str:
    path = shutil.which(os.path.expanduser(name))
    if path is None:
        raise ImportError(f"The Python for PySR, {name!r}, is not a program. {_WAY_OUT}")
    # Links stay as they are: a virtual environment's python is one.
    return os.path.abspath(path)


@functools.cache
def _version(python: str) -> str:
    """Cached, since a cluster unpickles a copy of the engine for every task."""
    try:
        version = installed_version(python)
    except OSError as error:
        raise ImportError(f"PySR cannot run under {python}: {error}\n{_WAY_OUT}") from error
    if version is None:
        raise ImportError(f"PySR is not installed for {python}. {_WAY_OUT}")
    return version


def _request(task: Task) -> dict[str, Any]:
    return {
        "columns": [column.tolist() for column in task.columns.values()],
        "target": task.target.tolist(),
        "deadline": task.deadline if task.deadline != math.inf else None,
        "settings": {
            **_SETTINGS,
            "maxsize": int(task.max_nodes),
            "niterations": int(task.n_iterations),
            "random_state": int(task.seed) % 2**32,
        },
    }


def read_front(table: str, names: Sequence[str]) -> list[Expression]:
    """The equations of PySR's hall-of-fame file, with ``names`` for its x0, x1 and so on."""
    columns = {f"x{index}": name for index, name in enumerate(names)}
    front = []
    for row in csv.DictReader(table.splitlines()):
        found = parse(_NEGATIVE_BASE.sub(r"(\g<0>)", row["Equation"]))
        # Julia's constants Inf and NaN read as names.
        if math.isfinite(float(row["Loss"])) and not {"Inf", "NaN"} & set(found.inputs):
            nodes = (columns[node] if isinstance(node, str) else node for node in found.nodes)
            front.append(Expression(tuple(nodes)))
    return front
