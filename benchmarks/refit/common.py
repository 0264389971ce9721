"""A refit of a stated amount of work with no deadline, so that any machine finds the same."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.lemur import read_three_epochs
from nas_surrogate.refitting.analysis import Analysis
from nas_surrogate.refitting.observations import RefitRows
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.run import DEFAULT_CORE_SECONDS
from nas_surrogate.refitting.searches import SearchSettings, run_searches
from nas_surrogate.refitting.validation import Comparison
from nas_surrogate.refitting.workers import JobRunner
from nas_surrogate.symbolic.engine import Deadline, OperonEngine

CACHE = Path("build/refit")


def findings_for(
    rows: RefitRows,
    core_seconds: float = DEFAULT_CORE_SECONDS,
    *,
    max_nodes: int = 30,
    seed: int = 42,
) -> Analysis:
    settings = SearchSettings(
        engine=OperonEngine(),
        deadline=Deadline(),
        core_seconds=core_seconds,
        max_nodes=max_nodes,
        seed=seed,
        choose_by_rank=False,  # These benchmarks compare R², as the article does.
    )
    runner = JobRunner(n_jobs=1, use_threads=True, progress=None)
    with threadpool_limits(1):
        problem = Problem.of(rows)
        return Analysis(problem, run_searches(problem, settings, runner, ""), settings)


def read_lemur(data: Path) -> pd.DataFrame:
    """LEMUR's three epochs, less the few runs that did not record their momentum."""
    return read_three_epochs(data).dropna(subset="momentum")


def by_row(rows: RefitRows) -> RefitRows:
    """Rows that count equally, as in the article. Architectures still keep their rows together."""
    assert rows.architecture is not None
    return dataclasses.replace(rows, run=np.arange(len(rows)))


def kept(name: str, make: Callable[[], Analysis]) -> Analysis:
    """What ``make`` gives, kept in build/refit so that a run can go on. Delete that to run anew."""
    path = CACHE / f"{name}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def comparison(findings: Analysis, title: str = "Cross-validation") -> Comparison:
    return next(one for one in findings.comparisons if one.title == title)


def score(one: Comparison, predictor: str, measure: str = "R²", digits: int = 3) -> str:
    return f"{one.scores[predictor][measure].value:.{digits}f}" if predictor in one.scores else ""
