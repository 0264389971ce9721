import signal
import subprocess
import sys
import warnings
from functools import partial

from nas_surrogate.refitting.runner import Job, Runner
from nas_surrogate.symbolic.clock import Clock


def test_workers_leave_ctrl_c_to_the_parent_from_their_first_moment(tmp_path):
    # Every Python that starts from here on presses Ctrl-C on itself, before joblib has a say.
    (tmp_path / "sitecustomize.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    script = """
import os, signal, sys
from nas_surrogate.refitting.runner import Job, Runner
from nas_surrogate.symbolic.clock import Clock

def work():
    signal.raise_signal(signal.SIGINT)
    return "sitecustomize" in sys.modules

signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PYTHONPATH"] = os.getcwd()
runner = Runner(n_jobs=2, use_threads=False, progress=False)
print(sorted(runner.run("", dict.fromkeys("ab", Job(work)), Clock()).items()))
print(runner.is_interrupted, signal.pthread_sigmask(signal.SIG_BLOCK, ()))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, timeout=120
    )
    assert done.stdout.splitlines() == ["[('a', True), ('b', True)]", "False set()"], done.stderr
    assert "Traceback" not in done.stderr


def test_ctrl_c_keeps_what_had_ended_and_starts_nothing_more():
    runner, clock, started = Runner(n_jobs=1, use_threads=True, progress=False), Clock(), []

    def work(number):
        started.append(number)
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return number

    jobs = {number: Job(partial(work, number), is_needed=True) for number in range(5)}
    with runner.noting_ctrl_c():
        assert runner.run("", jobs, clock) == {0: 0, 1: 1}
        assert runner.run("", jobs, Clock()) == {}
    assert started == [0, 1, 2]
    assert runner.is_interrupted
    assert clock.is_over()


def test_ctrl_c_while_workers_start_cancels_their_jobs_without_a_warning():
    runner = Runner(n_jobs=2, use_threads=True, progress=False)

    class Interrupting(dict):
        def items(self):
            signal.raise_signal(signal.SIGINT)
            return super().items()

    with warnings.catch_warnings(record=True) as caught, runner.noting_ctrl_c():
        warnings.simplefilter("always")
        assert runner.run("", Interrupting(dict.fromkeys(range(9), Job(int))), Clock()) == {}
    assert runner.is_interrupted
    assert not caught
