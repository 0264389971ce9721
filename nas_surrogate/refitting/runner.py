"""Runs jobs through joblib, with a progress bar, a deadline and Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from nas_surrogate.symbolic.clock import Clock


class Job(NamedTuple):
    """A call, and whether to make it even after the deadline."""

    call: Callable[[], Any]
    is_needed: bool = False


class Runner:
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
        self._use_threads = use_threads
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

    def run(self, label: str, jobs: Mapping[Hashable, Job], clock: Clock) -> dict[Hashable, Any]:
        """The result of each job that ran to its end."""
        results: dict[Hashable, Any] = {}
        if self.is_interrupted:
            clock.stop()
            return results
        with tqdm(desc=label, total=len(jobs), leave=False, disable=self._is_hidden) as bar:
            outputs = self._start(jobs, clock)
            try:
                self._is_waiting = True
                while not self.is_interrupted and (output := next(outputs, None)):
                    key, result = output
                    if result is not None:
                        results[key] = result
                    bar.update()
            except KeyboardInterrupt:
                self.is_interrupted = True
            except BaseException:
                clock.stop()
                raise
            finally:
                self._is_waiting = False
        if self.is_interrupted:
            clock.stop()  # Threads cannot be killed, but they watch the clock.
            with suppress(KeyboardInterrupt):  # joblib ends its workers when it sees this.
                outputs.throw(KeyboardInterrupt())
        self.was_cut_short |= clock.is_over()
        return results

    def _start(
        self, jobs: Mapping[Hashable, Job], clock: Clock
    ) -> Generator[tuple[Hashable, Any], None, None]:
        """A terminal sends Ctrl-C to the workers too, which must leave it to this process."""
        parallel = Parallel(
            n_jobs=self._n_jobs,
            prefer="threads" if self._use_threads else "processes",
            return_as="generator_unordered",
            batch_size=1,
            max_nbytes=None,
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        with nullcontext() if self._use_threads else _ctrl_c_blocked():
            outputs: Generator[tuple[Hashable, Any], None, None] = parallel(
                delayed(_run)(key, job, clock) for key, job in jobs.items()
            )
        return outputs


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Workers inherit the block, which covers them until their initializer has run."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows.
        yield
        return
    resource_tracker.ensure_running()  # Or the first worker starts it, which lifts the block.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(key: Hashable, job: Job, clock: Clock) -> tuple[Hashable, Any]:
    if clock.is_over() and not job.is_needed:
        return key, None
    # One thread each keeps sums in one order, and so the results repeatable.
    with threadpool_limits(1):
        return key, job.call()
