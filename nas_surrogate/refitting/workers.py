"""Runs jobs through joblib, with a progress bar, a deadline and Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Container, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from nas_surrogate.symbolic.engine import Deadline

Jobs = dict[Hashable, Callable[[], Any]]
_Outputs = Generator[tuple[Hashable, Any], None, None]


class JobRunner:
    """Runs batches of jobs in order, on whichever backend ``joblib.parallel_config`` has chosen.

    Attributes:
        is_interrupted: Whether Ctrl-C was pressed. No job starts after that.
        was_cut_short: Whether a deadline passed before a batch had ended.
    """

    def __init__(self, *, n_jobs: int, use_threads: bool, progress: bool | None) -> None:
        self.is_interrupted = False
        self.was_cut_short = False
        self._is_waiting = False
        self._n_jobs = n_jobs
        self._prefer = "threads" if use_threads else "processes"
        self._is_hidden = None if progress is None else not progress

    @contextmanager
    def noting_ctrl_c(self) -> Iterator[None]:
        """Between batches, let a first Ctrl-C only be noted, so that their results are not lost."""

        def on_ctrl_c(number: int, frame: FrameType | None) -> None:
            is_urgent = self._is_waiting or self.is_interrupted
            self.is_interrupted = True
            if is_urgent:
                raise KeyboardInterrupt

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(
        self, label: str, jobs: Jobs, deadline: Deadline, needed: Container[Hashable] = ()
    ) -> dict[Hashable, Any]:
        """The result of each job that ended. Those in ``needed`` start after the deadline too."""
        results: dict[Hashable, Any] = {}
        if self.is_interrupted:
            deadline.stop()
            return results
        outputs = None
        with tqdm(desc=label, total=len(jobs), leave=False, disable=self._is_hidden) as bar:
            try:
                outputs = self._start(jobs, deadline, needed)
                self._is_waiting = True
                while not self.is_interrupted and (output := next(outputs, None)):
                    key, result = output
                    if result is not None:
                        results[key] = result
                    bar.update()
            except BaseException as error:
                deadline.stop()
                # Ctrl-C kills a worker that is still starting, which joblib reports as a failure.
                self.is_interrupted |= isinstance(error, KeyboardInterrupt)
                if not self.is_interrupted:
                    raise
            finally:
                self._is_waiting = False
        if self.is_interrupted:
            deadline.stop()  # Threads cannot be killed, but they watch the deadline.
            if outputs is not None:
                with suppress(KeyboardInterrupt):  # joblib ends its workers when it sees this.
                    outputs.throw(KeyboardInterrupt())
        self.was_cut_short |= deadline.is_over()
        return results

    def _start(self, jobs: Jobs, deadline: Deadline, needed: Container[Hashable]) -> _Outputs:
        calls = [delayed(_run)(key, job, deadline, key in needed) for key, job in jobs.items()]
        parallel = partial(
            Parallel,
            n_jobs=self._n_jobs,
            prefer=self._prefer,
            batch_size=1,
            max_nbytes=None,
            # A terminal sends Ctrl-C to the workers too, which must leave it to this process.
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        if not get_active_backend(self._prefer)[0].supports_return_generator:
            return _in_rounds(parallel(), calls, 2 * effective_n_jobs(self._n_jobs))
        outputs: _Outputs = parallel(return_as="generator_unordered")(calls)
        return outputs


def _in_rounds(parallel: Parallel, calls: Sequence[object], n_at_once: int) -> _Outputs:
    """For a backend that returns only whole lists, so that Ctrl-C loses one round at most."""
    with parallel:
        for start in range(0, len(calls), n_at_once):
            yield from parallel(calls[start : start + n_at_once])


def _run(key: Hashable, job: Callable[[], Any], deadline: Deadline, is_needed: bool) -> Any:
    if deadline.is_over() and not is_needed:
        return key, None
    # One thread each keeps sums in one order, and so the results repeatable.
    with threadpool_limits(1):
        return key, job()
