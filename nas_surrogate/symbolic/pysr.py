"""The PySR engine.

It runs in child processes, because Julia and torch can crash in one. They are kept alive between
searches, because Julia starts slowly.
"""

from __future__ import annotations

import contextlib
import csv
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nas_surrogate._internal.imports import how_to_install
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import FUNCTIONS, INFIX
from nas_surrogate.formula.parser import parse
from nas_surrogate.symbolic.engine import Engine, EngineTask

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
    f"{how_to_install('pysr')} Or set {PYTHON_VARIABLE} to the python of an environment that has "
    "PySR."
)
# PySR prints (-2)^x as "-2.0 ^ x", and always puts a space after the minus of a subtraction.
_NEGATIVE_BASE = re.compile(r"(?<![\w.])-[0-9.]+(?:e[+-]?[0-9]+)?(?= \^)")

_GUARD = str(Path(__file__).with_name("pysr_scripts") / "guard.py")
_POLL_SECONDS = 0.01
_TAIL_CHARACTERS = 3_000
# Each Julia holds most of a gigabyte.
_MAX_WORKERS = min(os.cpu_count() or 1, 4)
# Nobody closes the copies of an engine in a cluster's processes, so idle workers end by themselves.
_IDLE_SECONDS = 120.0


class PySREngine(Engine):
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
    max_workers = _MAX_WORKERS

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        name = os.environ.get(PYTHON_VARIABLE) if python is None else os.fspath(python)
        path = name and shutil.which(os.path.expanduser(name))
        if path is None and name:
            raise ImportError(f"The Python for PySR, {name!r}, is not a program. {_WAY_OUT}")
        # Links stay as they are: a virtual environment's python is one.
        self._chosen = path and os.path.abspath(path)
        self._version = _version(self._python)
        self._n_closed = 0

    @property
    def _python(self) -> str:
        return self._chosen or sys.executable  # On another machine, a copy takes that one's own.

    def search(self, task: EngineTask) -> list[Expression]:
        """The front of size against error, as it stands at the deadline or on ``close``.

        Raises:
            RuntimeError: If PySR fails. The message ends with its output.
        """
        deadline, n_closed = task.deadline or math.inf, self._n_closed

        def should_return() -> bool:
            return self._n_closed > n_closed or time.time() >= deadline

        slots = _SLOTS.setdefault(self._python, [_Slot() for _ in range(_MAX_WORKERS)])
        while not should_return():
            if slot := next((one for one in slots if one.lock.acquire(blocking=False)), None):
                with slot.lend(self._python) as worker:
                    table = worker.run(_request(task), should_return)
                    if self._n_closed > n_closed:
                        worker.stop()  # It is in mid-search, so no other engine should get it.
                front = read_front(table, list(task.columns))
                return [found for found in front if len(found.nodes) <= task.max_nodes]
            time.sleep(_POLL_SECONDS)
        return []

    def describe(self) -> str:
        """Its name and version."""
        return f"PySR {self._version}"

    def close(self) -> None:
        """End its running searches and the idle processes. A later search starts anew."""
        self._n_closed += 1
        for slot in _SLOTS.get(self._python, ()):
            slot.stop_if_idle()


def _version(python: str) -> str:
    """Julia is not started."""
    try:
        result = subprocess.run(
            [python, _GUARD],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=_environment(python),
            errors="replace",
        )
    except OSError as error:
        raise ImportError(f"PySR cannot run under {python}: {error}\n{_WAY_OUT}") from error
    with contextlib.suppress(IndexError, ValueError):
        version = json.loads(result.stdout.splitlines()[-1])
        if result.returncode == 0 and isinstance(version, str):
            return version
        if result.returncode == 0 and version is None:
            raise ImportError(f"PySR is not installed for {python}. {_WAY_OUT}")
    problem = f"it did not run a Python script. {result.stderr[-_TAIL_CHARACTERS:]}".strip()
    raise ImportError(f"PySR cannot run under {python}: {problem}\n{_WAY_OUT}")


def _request(task: EngineTask) -> dict[str, Any]:
    return {
        "columns": [column.tolist() for column in task.columns.values()],
        "target": task.target.tolist(),
        "deadline": task.deadline,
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


def _environment(python: str) -> dict[str, str]:
    # Our packages must not shadow those of another interpreter.
    ours = () if python == sys.executable else ("PYTHONPATH", "PYTHONHOME")
    return {name: value for name, value in os.environ.items() if name not in ours}


class JuliaWorker:
    """One Julia, its guard, and the temporary folder through which they are spoken to.

    Attributes:
        stop: Ends the processes and removes the folder. It is ``alive`` until it is called.
    """

    def __init__(self, python: str) -> None:
        self._python = python
        self._root = Path(tempfile.mkdtemp(prefix="nas-surrogate-pysr-"))
        self._n_requests = 0
        with (self._root / "output").open("wb") as output:
            # The pipe carries nothing. It closes however this process ends, which tells the guard.
            self._guard = subprocess.Popen(
                [python, _GUARD, str(self._root)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_environment(python),
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _end, self._guard, self._root)

    def run(self, request: dict[str, Any], should_return: Callable[[], bool]) -> str:
        """PySR's table of equations, when the search ends or as it stands on ``should_return``.

        Raises:
            RuntimeError: If the worker has died.
        """
        folder = self._root / str(self._n_requests)
        self._n_requests += 1
        folder.mkdir()
        (folder / "draft").write_text(json.dumps(request))
        (folder / "draft").rename(folder / "request.json")
        while not (folder / "done").exists():
            if self._guard.poll() is not None:
                raise self._failure("stopped unexpectedly")
            if should_return():
                return _read_table(folder)
            time.sleep(_POLL_SECONDS)
        table = _read_table(folder)
        if not table and not should_return():
            raise self._failure("wrote no equations")
        shutil.rmtree(folder, ignore_errors=True)
        return table

    def disown(self) -> None:
        """In a forked child, let go of what belongs to the parent."""
        self.stop.detach()
        if self._guard.stdin:
            self._guard.stdin.close()

    def _failure(self, problem: str) -> RuntimeError:
        tail = (self._root / "output").read_text(errors="replace")[-_TAIL_CHARACTERS:]
        return RuntimeError(
            f"PySR {problem} under {self._python}. Check that it can fit a model there by itself, "
            f'or use engine="operon". Its output ended with:\n{tail}'.rstrip()
        )


def _end(guard: subprocess.Popen[bytes], root: Path) -> None:
    if guard.stdin:
        guard.stdin.close()
    guard.wait()
    if sys.platform != "win32":
        # In case the guard was killed before it could do this.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(guard.pid, signal.SIGKILL)
    shutil.rmtree(root, ignore_errors=True)


def _read_table(folder: Path) -> str:
    """PySR rewrites the file and then its backup, so that one of them is always whole."""
    for path in sorted(folder.rglob("hall_of_fame.csv*")) * 2:
        if (table := path.read_text(encoding="utf-8")).endswith("\n"):
            return table
    return ""


class _Slot:
    """Room for one worker, which belongs to whoever holds the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.worker: JuliaWorker | None = None
        self._timer = threading.Timer(_IDLE_SECONDS, self.stop_if_idle)

    @contextlib.contextmanager
    def lend(self, python: str) -> Iterator[JuliaWorker]:
        """The worker, after which the lock is released. An exception, such as Ctrl-C, ends it."""
        try:
            self._timer.cancel()
            self._timer = timer = threading.Timer(_IDLE_SECONDS, self.stop_if_idle)
            if not (self.worker and self.worker.stop.alive):
                self.worker = JuliaWorker(python)
            yield self.worker
        except BaseException:
            if self.worker:
                self.worker.stop()
            raise
        finally:
            self.lock.release()
        timer.daemon = True
        timer.start()

    def stop_if_idle(self) -> None:
        """End the worker, unless it is lent."""
        if self.worker and self.lock.acquire(blocking=False):
            try:
                self.worker.stop()
            finally:
                self.lock.release()


def _forget_after_fork() -> None:
    for worker in filter(None, (slot.worker for slots in _SLOTS.values() for slot in slots)):
        worker.disown()
    _SLOTS.clear()


# By interpreter. Every engine in this process shares them.
_SLOTS: dict[str, list[_Slot]] = {}
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)
