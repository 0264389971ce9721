"""The engine with real releases of PySR. `.ci/pysr` installs them and runs these tests."""

import csv
import dataclasses
import json
import os
import shlex
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import pytest

from nas_surrogate.symbolic import pysr
from nas_surrogate.symbolic.engine import EngineTask
from nas_surrogate.symbolic.pysr import PYTHON_VARIABLE, PySREngine

RELEASES_VARIABLE = "NAS_SURROGATE_PYSR_RELEASES"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    if not os.environ.get(PYTHON_VARIABLE):
        pytest.skip(f"Set {PYTHON_VARIABLE} to a Python that has PySR, or run .ci/pysr.")
    engine = PySREngine()
    yield engine
    engine.close()


def task(**changes):
    x0, x1, x2 = np.random.default_rng(0).uniform(0.5, 2, (3, 200))
    columns = {"x0": x0, "x1": x1, "x2": x2}
    plain = EngineTask(
        columns=columns, target=1.5 * np.log(x2) + x0, max_nodes=15, n_iterations=50, seed=0
    )
    return dataclasses.replace(plain, **changes)


def noisy_task(**changes):
    x0, x1, x2 = task().columns.values()
    target = np.sin(3 * x0) * x1**x2 + np.random.default_rng(1).normal(0, 0.1, len(x0))
    return task(target=target, **changes)


def error(expression, task):
    return np.mean(np.square(expression.evaluate(task.columns) - task.target))


def test_a_deadline_holds_while_julia_starts(engine):
    engine.close()
    assert engine.search(task(deadline=time.time() + 0.5)) == []


def test_it_recovers_a_formula_and_leaves_no_files(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert min(error(found, task()) for found in engine.search(task())) < 1e-8
    assert list(tmp_path.iterdir()) == []


def test_our_formulas_have_the_sizes_and_losses_that_pysr_gives_them(engine, monkeypatch):
    tables = []
    read_front = pysr.read_front
    monkeypatch.setattr(pysr, "read_front", lambda *a: tables.append(a[0]) or read_front(*a))
    noisy = noisy_task(max_nodes=30)
    front = engine.search(noisy)
    rows = [row for row in csv.DictReader(tables[0].splitlines()) if int(row["Complexity"]) <= 30]
    assert len(front) > 8
    for found, row in zip(front, rows, strict=True):
        assert len(found.nodes) == int(row["Complexity"])
        assert error(found, noisy) == pytest.approx(float(row["Loss"]), rel=1e-3)


def test_a_size_limit_below_pysrs_own_least(engine):
    assert max(len(found.nodes) for found in engine.search(task(max_nodes=4, n_iterations=3))) <= 4


def test_a_long_search_ends_at_the_deadline_and_frees_its_worker(engine):
    engine.search(task(n_iterations=1))
    start = time.time()
    engine.search(noisy_task(n_iterations=5))
    deadline = time.time() + 5 * (time.time() - start)  # About 5 s, and more on a busy machine.
    assert len(engine.search(noisy_task(n_iterations=10**6, deadline=deadline))) > 3
    assert engine.search(task(n_iterations=1))


def test_a_seed_gives_one_front_in_any_process(engine):
    tasks = [noisy_task(n_iterations=5, seed=seed) for seed in (0, 1, 0)]
    here = [engine.search(each) for each in tasks]
    assert here[0] == here[2] != here[1]
    with joblib.Parallel(2) as parallel:
        assert parallel([joblib.delayed(engine.search)(tasks[1])]) == [here[1]]


# Stands in for Julia alone. It notes what PySR's Python side asks of it.
JULIACALL = """
import json, os, pathlib
from unittest.mock import MagicMock

class Value(MagicMock):
    pass

AnyValue = VectorValue = DictValue = Value
JuliaError = type("JuliaError", (Exception,), {})
Main, convert = MagicMock(), MagicMock()
Main.VERSION.major, Main.VERSION.minor, Main.VERSION.patch = 1, 11, 0
backend = Main.SymbolicRegression
backend.SearchUtilsModule.generate_run_id.return_value = "run"

def search(x, y, **arguments):
    asked = {**backend.Options.call_args.kwargs, **arguments}
    pathlib.Path(os.environ["ASKED"]).write_text(json.dumps(asked, default=repr))
    folder = pathlib.Path(asked["output_directory"], asked["run_id"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hall_of_fame.csv").write_text('Complexity,Loss,Equation\\n3,0.1,"x2 * 2.0"\\n')

backend.equation_search.side_effect = backend.equation_search._jl_call_nogil.side_effect = search
"""


@pytest.mark.parametrize("major", [1, 2])
def test_the_python_side_of_a_current_release_accepts_our_arguments(major, tmp_path, monkeypatch):
    if not os.environ.get(RELEASES_VARIABLE):
        pytest.skip(f"Set {RELEASES_VARIABLE}, as .ci/pysr does.")
    (tmp_path / "juliacall.py").write_text(JULIACALL)
    path = os.pathsep.join([str(tmp_path), str(Path(os.environ[RELEASES_VARIABLE], str(major)))])
    # An argument that a release has renamed gives a FutureWarning.
    python = tmp_path / "python"
    python.write_text(
        f"#!/bin/sh\nexport PYTHONPATH={shlex.quote(path)} PYTHONWARNINGS=error::FutureWarning\n"
        f'exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setenv("ASKED", str(tmp_path / "asked.json"))
    engine = PySREngine(python)
    try:
        assert [str(found) for found in engine.search(task(deadline=time.time() + 600))] == ["x2*2"]
    finally:
        engine.close()
    assert engine.describe().startswith(f"PySR {major}.")
    asked = json.loads((tmp_path / "asked.json").read_text())
    expected = {"npopulations": 30, "maxsize": 15, "niterations": 50, "parallelism": "serial"}
    expected |= {"deterministic": True, "batching": False, "ncycles_per_iteration": 10}
    assert {name: asked[name] for name in expected} == expected
    assert 0 < asked["timeout_in_seconds"] < 600
