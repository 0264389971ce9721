"""The engine's processes, with a stand-in for PySR that can hang or crash on demand."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nas_surrogate.symbolic import pysr
from nas_surrogate.symbolic.engine import EngineTask
from nas_surrogate.symbolic.pysr import PYTHON_VARIABLE, PySREngine, read_front

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Reads processes from /proc.")

ANSWER, HANG, RAISE, SEGFAULT, SILENT = range(5)

# The seed picks the behaviour. The first equation tells which process answered.
STAND_IN = f"""
import ctypes, os, pathlib, subprocess, tempfile

class PySRRegressor:
    def __init__(self, *, binary_operators, unary_operators, populations, maxsize, niterations,
                 ncyclesperiteration, random_state, **others):
        self.seed, self.folder = random_state, pathlib.Path(tempfile.mkdtemp())
        self.is_warm_up = niterations == 1

    def fit(self, x, y):
        if self.is_warm_up or self.seed == {SILENT}:
            return
        pathlib.Path("litter").touch()
        (self.folder / "hall_of_fame.csv").write_text(
            f'Complexity,Loss,Equation\\n1,2.0,"{{os.getpid()}}.0"\\n'
            '3,1.0,"(x1 * 2.0)"\\n5,0.5,"((x1 * 2.0) + x0)"\\n'
        )
        if self.seed == {HANG}:
            child = subprocess.Popen(["sleep", "60"])
            pids = f"{{os.getppid()}} {{os.getpid()}} {{child.pid}}\\n"
            pathlib.Path(os.environ["HANGING"]).write_text(pids)
            ctypes.PyDLL(None).sleep(60)  # Like Julia, this holds the GIL.
        if self.seed == {RAISE}:
            raise ValueError("Julia is unhappy")
        if self.seed == {SEGFAULT}:
            os.kill(os.getpid(), 11)
"""


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def python(tmp_path, monkeypatch):
    """A Python with neither this package nor real numpy, in a test that must leave no files."""
    site = tmp_path / "site"
    (site / "pysr-0.16.0.dist-info").mkdir(parents=True)
    (site / "pysr-0.16.0.dist-info/METADATA").write_text("Name: pysr\nVersion: 0.16.0\n")
    (site / "pysr.py").write_text(STAND_IN)
    (site / "numpy.py").write_text("class array(list):\n    T = None\n")
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("HANGING", str(tmp_path / "hanging"))
    script = f'ulimit -c 0; PYTHONPATH="{site}" exec "{sys.executable}" -S "$@"'
    yield program(tmp_path / "my python", script)
    PySREngine(tmp_path / "my python").close()
    wait_for(lambda: not [*tmp_path.glob("work/*"), *tmp_path.glob("temporary/*")])


def task(seed=ANSWER, *, max_nodes=30, seconds=None):
    return EngineTask(
        columns={"a": np.arange(4.0), "b": np.ones(4)},
        target=np.arange(4.0),
        max_nodes=max_nodes,
        n_iterations=50,
        seed=seed,
        deadline=None if seconds is None else time.time() + seconds,
    )


def pid_of(front):
    return int(front[0].nodes[0])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hanging_pids():
    """The guard, the worker and the worker's own child, once a search hangs."""
    path = Path(os.environ["HANGING"])
    wait_for(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(pid) for pid in path.read_text().split()]


def assert_all_end(pids):
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("((x1 - -1.5) * square(x0))", (3 + 1.5) * 2**2),
        ("x1 ^ -2.0", 1 / 9),
        ("(-3.0 ^ x0)", 9),
        ("-1.0e-1 ^ x0", 0.01),
        ("abs(x0 - (3.0 ^ x0))", 7),
        ("(2.0e-1 ^ x0) + sqrt(exp(log(4.0)))", 0.04 + 2),
    ],
)
def test_equations_mean_what_they_do_in_julia(equation, expected):
    (found,) = read_front(f'Complexity,Loss,Equation\n3,0.1,"{equation}"\n', ["x1", "lr"])
    assert found.evaluate({"x1": [2.0], "lr": [3.0]}) == pytest.approx([expected])


def test_equations_that_are_not_finite_are_dropped_and_code_is_refused():
    table = 'Complexity,Loss,Equation\n1,Inf,"x0"\n3,0.2,"x0 / Inf"\n3,0.1,"x0 * 2.0"\n'
    assert [str(found) for found in read_front(table, ["a"])] == ["a*2"]
    with pytest.raises(ValueError, match="Unknown function"):
        read_front('Complexity,Loss,Equation\n1,0.1,"exit(1)"\n', ["a"])


def test_a_search_keeps_the_names_and_the_size_limit(python, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(python))
    engine = PySREngine()
    assert engine.describe() == "PySR 0.16.0"
    assert [str(found) for found in engine.search(task())[1:]] == ["b*2", "b*2 + a"]
    assert [str(found) for found in engine.search(task(max_nodes=4))[1:]] == ["b*2"]


def test_searches_and_copies_share_one_process_until_it_is_closed(python):
    engine = PySREngine(python)
    pid = pid_of(engine.search(task()))
    assert pid_of(pickle.loads(pickle.dumps(engine)).search(task())) == pid
    engine.close()
    assert not is_running(pid)
    assert pid_of(engine.search(task())) != pid


def test_a_dask_worker_keeps_one_process_and_takes_it_along(python, tmp_path):
    import dask
    from distributed import Client

    engine = PySREngine(python)
    with (
        dask.config.set(temporary_directory=str(tmp_path)),
        Client(n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client,
    ):
        fronts = client.gather(client.map(engine.search, [task(), task(), task()], pure=False))
    (pid,) = set(map(pid_of, fronts))
    assert_all_end([pid])


def test_an_idle_process_ends_by_itself(python, monkeypatch):
    monkeypatch.setattr(pysr, "_IDLE_SECONDS", 0.05)
    engine = PySREngine(python)
    pid = pid_of(engine.search(task()))
    assert_all_end([pid])
    assert pid_of(engine.search(task())) != pid


def test_threads_share_a_bounded_pool(python, monkeypatch):
    monkeypatch.setattr(pysr, "_MAX_WORKERS", 2)
    with ThreadPoolExecutor(6) as threads:
        fronts = list(threads.map(PySREngine(python).search, [task()] * 12))
    assert all(len(front) == 3 for front in fronts)
    assert len(set(map(pid_of, fronts))) <= 2


def test_the_deadline_gives_the_front_so_far(python, monkeypatch):
    engine = PySREngine(python)
    assert engine.search(task(seconds=-1)) == []
    assert engine.search(task(SILENT, seconds=0.005)) == []  # It is still starting.
    pid = pid_of(engine.search(task()))
    # The deadline passes when the search has hung, however long it takes to get there.
    hanging = Path(os.environ["HANGING"])
    clock = SimpleNamespace(sleep=time.sleep, time=lambda: math.inf if hanging.exists() else 0)
    monkeypatch.setattr(pysr, "time", clock)
    assert pid_of(engine.search(task(HANG, seconds=3600))) == pid


def test_closing_ends_running_and_waiting_searches(python, monkeypatch):
    monkeypatch.setattr(pysr, "_MAX_WORKERS", 1)
    engine = PySREngine(python)
    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(engine.search, task(HANG))
        pids = hanging_pids()
        sleepers = set()

        def sleep(seconds):
            sleepers.add(threading.get_ident())
            time.sleep(seconds)

        monkeypatch.setattr(pysr, "time", SimpleNamespace(sleep=sleep, time=time.time))
        waiting = threads.submit(engine.search, task(HANG))
        wait_for(lambda: len(sleepers) == 2)
        engine.close()
    assert len(running.result()) == 3
    assert waiting.result() == []
    assert_all_end(pids)


@pytest.mark.parametrize(
    ("seed", "message"),
    [(RAISE, "ValueError: Julia is unhappy"), (SEGFAULT, "status -11"), (SILENT, "no equations")],
)
def test_a_failure_shows_its_output_and_the_next_search_works(python, seed, message):
    engine = PySREngine(python)
    with pytest.raises(RuntimeError, match=message):
        engine.search(task(seed))
    assert len(engine.search(task())) == 3


def test_a_killed_guard_leaves_no_orphan(python):
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(PySREngine(python).search, task(HANG))
        pids = hanging_pids()
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(RuntimeError, match="stopped unexpectedly"):
            running.result()
    assert_all_end(pids)


# It outlives Ctrl-C, as a notebook does, and its forked child outlives it.
PARENT = """
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
engine, first, second = pickle.load(sys.stdin.buffer)
engine.search(first)
try:
    if os.fork():
        engine.search(second)
except KeyboardInterrupt:
    pass
sys.stdin.read()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_the_parents_death_leaves_no_orphan(python, how):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE) as parent:
        pickle.dump((PySREngine(python), task(), task(HANG)), parent.stdin)
        parent.stdin.flush()
        pids = hanging_pids()
        parent.send_signal(how)
        assert_all_end(pids)


def test_an_interpreter_that_cannot_run_pysr_is_refused_with_the_way_out(tmp_path):
    cases = {
        tmp_path / "nowhere": "is not a program",
        tmp_path: "is not a program",
        program(tmp_path / "broken", "echo no such environment >&2; exit 1"): "no such environment",
        program(tmp_path / "bare", f'exec "{sys.executable}" -S "$@"'): "is not installed",
    }
    for path, cause in cases.items():
        with pytest.raises(ImportError, match=rf"(?s){cause}.*\[pysr\].*{PYTHON_VARIABLE}"):
            PySREngine(path)
