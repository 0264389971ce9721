"""The child processes that run PySR, kept alive between searches because Julia starts slowly."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_GUARD = str(Path(__file__).with_name("pysr_scripts") / "guard.py")
_POLL_SECONDS = 0.01
_TAIL_CHARACTERS = 3_000
# Each Julia holds most of a gigabyte.
_MAX_WORKERS = 4
# Nobody closes the copies of an engine in a cluster's processes, so idle workers end by themselves.
_IDLE_SECONDS = 120.0


def installed_version(python: str) -> str | None:
    """The version of PySR that an interpreter has, if any. Julia is not started."""
    result = subprocess.run(
        [python, _GUARD],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=_environment(python),
        text=True,
        errors="replace",
    )
    with contextlib.suppress(IndexError, ValueError):
        version = json.loads(result.stdout.splitlines()[-1])
        if result.returncode == 0 and isinstance(version, str | None):
            return version
    raise OSError(f"it did not run a Python script. {result.stderr[-_TAIL_CHARACTERS:]}".strip())


def _environment(python: str) -> dict[str, str]:
    # Our packages must not shadow those of another interpreter.
    ours = () if python == sys.executable else ("PYTHONPATH", "PYTHONHOME")
    return {name: value for name, value in os.environ.items() if name not in ours}


class Worker:
    """One Julia, its guard, and the temporary folder through which they are spoken to."""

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
        self._end = weakref.finalize(self, _end, self._guard, self._root)
        _LIVING.add(self)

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

    @property
    def is_stopped(self) -> bool:
        """Whether `stop` was called."""
        return not self._end.alive

    def stop(self) -> None:
        """End the processes and remove the folder."""
        self._end()

    def disown(self) -> None:
        """In a forked child, let go of what belongs to the parent."""
        self._end.detach()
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


class Pool:
    """The workers of one interpreter. Every engine in this process shares them, through `pool`."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._slots = threading.Semaphore(min(os.cpu_count() or 1, _MAX_WORKERS))
        self._lock = threading.Lock()
        self._idle: dict[Worker, threading.Timer] = {}

    @contextlib.contextmanager
    def lend(self, should_return: Callable[[], bool]) -> Iterator[Worker | None]:
        """A worker, or None if all stayed busy. An exception, such as Ctrl-C, ends it."""
        while not self._slots.acquire(timeout=_POLL_SECONDS):
            if should_return():
                yield None
                return
        try:
            worker = self._take() or Worker(self._python)
            try:
                yield worker
            except BaseException:
                worker.stop()
                raise
            if not worker.is_stopped:
                self._keep(worker)
        finally:
            self._slots.release()

    def stop_idle(self) -> None:
        """End the workers that are not lent."""
        while worker := self._take():
            worker.stop()

    def _take(self) -> Worker | None:
        with self._lock:
            if not self._idle:
                return None
            worker, timer = self._idle.popitem()
        timer.cancel()
        return worker

    def _keep(self, worker: Worker) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._expire, [worker])
        timer.daemon = True
        with self._lock:
            self._idle[worker] = timer
        timer.start()

    def _expire(self, worker: Worker) -> None:
        with self._lock:
            was_idle = self._idle.pop(worker, None)
        if was_idle:
            worker.stop()


def pool(python: str) -> Pool:
    """This process's pool for an interpreter."""
    return _POOLS.setdefault(python, Pool(python))


def _forget_after_fork() -> None:
    for worker in _LIVING:
        worker.disown()
    _POOLS.clear()


_POOLS: dict[str, Pool] = {}
_LIVING: weakref.WeakSet[Worker] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)
