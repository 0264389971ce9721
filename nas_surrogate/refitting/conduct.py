"""Carries out a refit: one analysis, or one for each device."""

from __future__ import annotations

import dataclasses
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from joblib import effective_n_jobs
from threadpoolctl import threadpool_limits

from nas_surrogate.refitting.analysis import Analysis, analyse
from nas_surrogate.refitting.effort import DEFAULT_CORE_SECONDS
from nas_surrogate.refitting.findings import Account, Comparison
from nas_surrogate.refitting.observations import Observations
from nas_surrogate.refitting.problem import check_enough
from nas_surrogate.refitting.result import Refit
from nas_surrogate.refitting.runner import Runner
from nas_surrogate.refitting.scales import MIN_TRIALS_IN_GROUP, group_levels
from nas_surrogate.refitting.searches import Setup
from nas_surrogate.surrogates.base import Surrogate
from nas_surrogate.surrogates.formula import GroupedFormula
from nas_surrogate.symbolic.clock import Clock
from nas_surrogate.symbolic.engine import Engine
from nas_surrogate.symbolic.operon import OperonEngine
from nas_surrogate.symbolic.pysr import PySREngine

# Work is planned for this share of a time budget, so that a slower machine still ends it.
_PLANNED_SHARE = 0.5
_START_UP_SECONDS = 6.0
# Imports and compiling vary by seconds, which would make the least work unrepeatable.
_MIN_DEADLINE = 14.0
# The searches stop early enough to leave this share for scoring.
_SCORING_SHARE = 0.12
_MIN_DEFAULT_SECONDS_PER_DEVICE = 25.0
# About 50 in each stage of each fold, for a slow engine.
_MIN_DEFAULT_ITERATIONS = 3500
# Worker processes take a few seconds to start, and threads share the GIL for a part of the work.
_MIN_SECONDS_FOR_PROCESSES = 40.0
_MAX_GAIN_OF_THREADS = 1.3


@dataclass(frozen=True, kw_only=True)
class Options:
    """The user's checked options, and the ``time.time()`` of the call."""

    engine: str
    max_nodes: int
    seed: int
    n_jobs: int
    progress: bool | None
    started: float
    time_budget: float | None


def conduct(rows: Observations, options: Options) -> Refit:
    """Run the analyses and gather their findings."""
    warnings = list(rows.warnings)
    if dropped := [f"{n:,} {cause}" for cause, n in rows.counts.items() if "rows dropped" in cause]:
        warnings.append(f"Not all rows were used: {', '.join(dropped)}.")
    rows = _with_usable_groups(rows)
    parts = _parts(rows, warnings)
    engine: Engine = PySREngine() if options.engine == "pysr" else OperonEngine()
    setup = _setup(engine, options, len(parts))
    with closing(engine), threadpool_limits(1), setup.runner.noting_ctrl_c():
        analyses = _analyse_each(parts, setup)
    if missed := [label for label in parts if label and label not in analyses]:
        warnings.append(f"There is no formula for {', '.join(missed)}, as the refit ended first.")
    if setup.runner.is_interrupted:
        warnings.append("The refit was interrupted, so this is the best formula found until then.")
    elif setup.runner.was_cut_short:
        warnings.append("The time budget cut the search short, so another run may differ.")

    pooled = analyses.pop(None, None)
    for label, analysis in analyses.items():
        warnings += [f"{label}: {text}" if label else text for text in analysis.warnings]
    account = Account(
        findings=[analysis.findings for analysis in analyses.values()],
        sources=rows.sources,
        counts={"rows used": len(rows), **rows.counts},
        settings={
            "engine": engine.describe(),
            "seed": str(options.seed),
            "largest formula": f"{options.max_nodes} nodes",
            "time taken": f"{time.time() - options.started:.0f} s",
        },
        warnings=warnings,
        notes=rows.notes,
        comparisons=_as_pooled(pooled),
    )
    return Refit(_surrogate(analyses, rows), account)


def _with_usable_groups(rows: Observations) -> Observations:
    """Groups that are mostly too small to be datasets or devices can only be units of the folds."""
    if rows.group is None or not len(rows):
        return rows
    codes = np.unique(rows.group.astype(str), return_inverse=True)[1]
    if group_levels(rows.target, codes, rows.run)[2][codes].mean() >= 0.5:
        return rows
    note = (
        f"Most values of {rows.group_name} have under {MIN_TRIALS_IN_GROUP} trials, so they only "
        "keep rows together in the folds."
    )
    return dataclasses.replace(
        rows, group=None, group_name=None, architecture=codes, notes=[*rows.notes, note]
    )


def _parts(rows: Observations, warnings: list[str]) -> dict[str | None, Observations]:
    """The rows of each analysis by its label. None stands for all devices together."""
    check_enough(rows)
    if not rows.is_latency or rows.group is None:
        return {"": rows}
    labels, together = rows.group.astype(str), dataclasses.replace(rows, group=None)
    parts: dict[str | None, Observations] = {}
    for label in np.unique(labels).tolist():
        own = together.take(np.flatnonzero(labels == label))
        try:
            check_enough(dataclasses.replace(own, notes=()), label=f"{rows.group_name} {label!r}")
        except ValueError as error:
            warnings.append(str(error))
        else:
            parts[label] = own
    if not parts:
        raise ValueError(warnings[-1])
    return {**parts, None: together} if len(parts) > 1 else parts


def _setup(engine: Engine, options: Options, n_parts: int) -> Setup:
    seconds = max(
        DEFAULT_CORE_SECONDS,
        _MIN_DEFAULT_SECONDS_PER_DEVICE * n_parts,
        _MIN_DEFAULT_ITERATIONS * engine.seconds_per_iteration,
    )
    clock = Clock()
    if (budget := options.time_budget) is not None:
        usable = max(budget - _START_UP_SECONDS - engine.seconds_to_start, 0) * _PLANNED_SHARE
        n_workers = effective_n_jobs(options.n_jobs)
        seconds = usable * n_workers
        if seconds < _MIN_SECONDS_FOR_PROCESSES:
            seconds = usable * min(n_workers, _MAX_GAIN_OF_THREADS)
        clock = Clock(options.started + max((1 - _SCORING_SHARE) * budget - 1, _MIN_DEADLINE))
    use_threads = options.engine == "pysr" or seconds < _MIN_SECONDS_FOR_PROCESSES
    return Setup(
        engine=engine,
        runner=Runner(n_jobs=options.n_jobs, use_threads=use_threads, progress=options.progress),
        clock=clock,
        core_seconds=seconds / n_parts,
        max_nodes=options.max_nodes,
        seed=options.seed,
    )


def _analyse_each(
    parts: dict[str | None, Observations], setup: Setup
) -> dict[str | None, Analysis]:
    analyses: dict[str | None, Analysis] = {}
    for index, (label, rows) in enumerate(parts.items()):
        # A part may overrun its share, as later ones are planned to need only half of theirs.
        clock = setup.clock.share(min(1.5 / (len(parts) - index), 1))
        own = dataclasses.replace(setup, clock=clock, use_holdouts=label is not None)
        if label is not None or not clock.is_over():
            analyses[label] = analyse(rows, own, "all devices" if label is None else label)
        if setup.runner.is_interrupted:
            break
    return analyses


def _surrogate(analyses: dict[str | None, Analysis], rows: Observations) -> Surrogate:
    if "" in analyses or rows.group_name is None:
        return analyses[""].surrogate
    formulas = {label: one.findings.formula for label, one in analyses.items() if label}
    card = next(iter(formulas.values())).card
    card = dataclasses.replace(
        card, name=f"refit of {card.target}", ranges={}, scores={}, limits=()
    )
    return GroupedFormula(rows.group_name, formulas, None, card)


def _as_pooled(pooled: Analysis | None) -> list[Comparison]:
    return [
        dataclasses.replace(
            comparison,
            title="One formula for all devices",
            method=f"For comparison only: it is not saved. {comparison.method}",
        )
        for comparison in (pooled.findings.comparisons if pooled else ())
    ]
