import os
import signal
import subprocess
import sys
import warnings
from functools import partial

import joblib
import pytest

from nas_surrogate.refitting.workers import JobRunner
from nas_surrogate.symbolic.engine import Deadline

SCRIPT = """
import os, signal
from nas_surrogate.refitting.workers import JobRunner
from nas_surrogate.symbolic.engine import Deadline

def work():
    signal.raise_signal(signal.SIGINT)
    return "done"

signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PYTHONPATH"] = os.getcwd()
runner = JobRunner(n_jobs=2, use_threads=False, progress=False)
with runner.noting_ctrl_c():
    results = runner.run("", dict.fromkeys("ab", work), Deadline())
print(sorted(results.items()), runner.is_interrupted)
"""
# The first worker presses Ctrl-C as it starts. As from a terminal, the whole group gets it.
PRESS_ONCE = """
import os, signal, sys
if any("popen_loky" in word for word in sys.orig_argv) and not os.path.exists("pressed"):
    open("pressed", "w").close()
    os.killpg(0, signal.SIGINT)
"""


def run_script(folder):
    options = {"cwd": folder, "timeout": 120, "start_new_session": True}
    return subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, **options)


def test_workers_leave_ctrl_c_to_the_parent(tmp_path):
    done = run_script(tmp_path)
    assert (done.stdout, done.stderr) == ("[('a', 'done'), ('b', 'done')] False\n", "")


def test_ctrl_c_that_kills_a_starting_worker_is_only_an_interruption(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRESS_ONCE)
    done = run_script(tmp_path)
    assert (done.returncode, done.stdout) == (0, "[] True\n"), done.stderr


def test_a_jobs_own_failure_is_raised():
    runner, deadline = JobRunner(n_jobs=1, use_threads=True, progress=False), Deadline()
    with pytest.raises(ValueError, match="invalid literal"):
        runner.run("", {0: partial(int, "x")}, deadline)
    assert deadline.is_over() and not runner.is_interrupted


@pytest.mark.parametrize("backend", ["multiprocessing", "threading", "sequential"])
@pytest.mark.parametrize("use_threads", [False, True])
def test_any_backend_that_the_caller_sets_takes_the_jobs(backend, use_threads):
    runner = JobRunner(n_jobs=2, use_threads=use_threads, progress=False)
    with joblib.parallel_config(backend):
        results = runner.run("", dict.fromkeys(range(9), os.getpid), Deadline())
    assert sorted(results) == list(range(9))
    assert (os.getpid() in results.values()) == (backend != "multiprocessing")


def test_ctrl_c_keeps_what_had_ended_and_starts_nothing_more():
    runner, deadline, started = (
        JobRunner(n_jobs=1, use_threads=True, progress=False),
        Deadline(),
        [],
    )

    def work(number):
        started.append(number)
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return number

    jobs = {number: partial(work, number) for number in range(5)}
    with runner.noting_ctrl_c():
        assert runner.run("", jobs, deadline, needed=jobs) == {0: 0, 1: 1}
        assert runner.run("", jobs, Deadline(), needed=jobs) == {}
    assert started == [0, 1, 2]
    assert runner.is_interrupted
    assert deadline.is_over()


def test_ctrl_c_while_workers_start_cancels_their_jobs_without_a_warning():
    runner = JobRunner(n_jobs=2, use_threads=True, progress=False)

    class Interrupting(dict):
        def items(self):
            signal.raise_signal(signal.SIGINT)
            return super().items()

    with warnings.catch_warnings(record=True) as caught, runner.noting_ctrl_c():
        warnings.simplefilter("always")
        assert runner.run("", Interrupting(dict.fromkeys(range(9), int)), Deadline()) == {}
    assert runner.is_interrupted
    assert not caught
