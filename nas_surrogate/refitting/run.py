"""``refit``: from trial logs to a validated surrogate, by one analysis or one for each device."""

from __future__ import annotations

import dataclasses
import numbers
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from joblib import effective_n_jobs
from threadpoolctl import threadpool_limits

from nas_surrogate import catalog
from nas_surrogate._internal.checks import check_choice, check_count, check_limit, wrong_field
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.observations import RefitRows, describe_counts
from nas_surrogate.refitting.problem import MIN_TRIALS_IN_GROUP, Problem, check_enough, group_levels
from nas_surrogate.refitting.workers import JobRunner
from nas_surrogate.surrogates.base import Surrogate
from nas_surrogate.surrogates.formula import GroupedFormula
from nas_surrogate.symbolic.engine import Deadline, Engine, OperonEngine
from nas_surrogate.symbolic.pysr import PySREngine

if TYPE_CHECKING:
    from nas_surrogate.refitting.analysis import Analysis
    from nas_surrogate.refitting.searches import SearchSettings
    from nas_surrogate.refitting.update import Update
    from nas_surrogate.refitting.validation import Comparison

# By device, or under "" if there is one analysis. None stands for all devices together.
_Parts = dict[str | None, RefitRows]

DEFAULT_CORE_SECONDS = 170.0

_MIN_NODES, _MAX_NODES = 7, 100
_POOLED, _NOT_SAVED = "One formula for all devices", "For comparison only: it is not saved."
_CARRIED = (
    "The saved formula also carries {:,} of your trials, with their parameters and curves, for the "
    "next search to learn from. Mind that before you share it."
)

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


@dataclasses.dataclass(frozen=True, eq=False)
class Refit:
    """A refitted surrogate, and the evidence for it. ``str()`` gives a summary.

    Attributes:
        surrogate: To save, or to give to a pruner or a limit. Its card has the validation scores.
    """

    surrogate: Surrogate
    _analyses: Sequence[Analysis]
    # Those that span the analyses: one formula for all devices.
    _comparisons: Sequence[Comparison]
    # The sources, counts, notes, settings, warnings and carried trials, as the user reads them.
    _facts: Mapping[str, Any]
    _is_interrupted: bool

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the whole analysis as one self-contained HTML file."""
        from nas_surrogate.refitting.reports import write_report  # It imports matplotlib.

        write_report(self._analyses, self._comparisons, self._facts, path)

    def __str__(self) -> str:
        blocks = [[describe_counts(self._facts["counts"]), *self._facts["notes"]]]
        for one in self._analyses:
            where = f" on {one.label}" if one.label else ""
            blocks.append([f"{one.formula.card.target}{where} = {one.formula}"])
            blocks.append([*one.summary, one.verdict.instead, *one.advice])
        blocks.append([self._facts["carried"]])
        return "\n\n".join("\n".join(filter(None, block)) for block in blocks).strip()

    def __repr__(self) -> str:
        return f"<Refit: {self.surrogate!r}>"


def refit(
    source: Any,
    *,
    target: str | None = None,
    features: Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    seed: int = 42,
    time_budget: float | None = None,
    family: str | None = None,
    direction: Literal["maximize", "minimize"] | None = None,
    study: str | Sequence[str] | None = None,
    engine: Literal["operon", "pysr"] = "operon",
    max_nodes: int = 30,
    n_jobs: int = -1,
    progress: bool | None = None,
    base: Surrogate | str | os.PathLike[str] | None = None,
) -> Refit | Update:
    """Find a formula for accuracy or latency in trial logs, and validate it.

    If nothing beats the mean, the surrogate is that constant, with a warning. Ctrl-C ends the
    search and returns the best formula so far.

    Args:
        source: An Optuna study, its database URL or its file; an NNI experiment's folder, database
            or export; a table or its file; or a list of these. None of them is changed.
        target: The column or objective to predict. A usual name is recognised without it.
        features: The columns that the formula may read. By default, parameters and model features,
            and the epoch. Without the epoch, only final values are read.
        group: The column that names each row's dataset or device. Datasets share one formula,
            and each device gets its own. ``"source"`` tells the sources apart.
        seed: The same log, seed and options give the same formula.
        time_budget: The most seconds to take. The work is scaled to fit, up as well as down.
        family: The column that names each row's family of architectures, to leave one out.
        direction: Which way the target is better, if neither the log nor its name says.
        study: The study or studies to read, if a storage has several.
        engine: The symbolic regression engine.
        max_nodes: The most constants, inputs and operators that the formula may have.
        n_jobs: The number of workers, as for joblib. ``joblib.parallel_config`` picks the backend.
        progress: Whether to show a progress bar. By default, if standard error is a terminal.
        base: A surrogate from ``dataset_surrogate``, or its file, to update in place of a search.

    Raises:
        ValueError: If a source cannot be read, or has too little to fit.
    """
    started = time.time()
    check_choice("engine", engine, ("operon", "pysr"))
    _check_numbers(seed, time_budget, max_nodes, n_jobs)

    rows = gather(
        source,
        target=target,
        features=features,
        group=group,
        family=family,
        direction=direction,
        study=study,
    )
    if base is not None:
        from nas_surrogate.refitting.update import update

        updated = update(base if isinstance(base, Surrogate) else catalog.load(base), rows)
        _warn(rows.warnings)
        return updated

    # Only a search needs the refit extra, so this is imported no sooner.
    from nas_surrogate.refitting.searches import SearchSettings

    searcher: Engine = PySREngine() if engine == "pysr" else OperonEngine()
    rows = _with_usable_groups(rows)
    parts, refusals = _parts(rows)
    seconds, deadline = _plan_work(searcher, len(parts), int(n_jobs), time_budget, started)
    settings = SearchSettings(
        engine=searcher,
        deadline=deadline,
        core_seconds=seconds / len(parts),
        max_nodes=int(max_nodes),
        seed=int(seed),
    )
    use_threads = engine == "pysr" or seconds < _MIN_SECONDS_FOR_PROCESSES
    runner = JobRunner(n_jobs=int(n_jobs), use_threads=use_threads, progress=progress)
    # In threads, scikit-learn's own catch_warnings blocks overlap and leave wrong filters behind.
    with warnings.catch_warnings(), closing(searcher), threadpool_limits(1), runner.noting_ctrl_c():
        result = _run(rows, parts, refusals, settings, runner, started)
    _warn(result._facts["warnings"])
    return result


def _warn(messages: Sequence[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def _check_numbers(seed: object, time_budget: object, max_nodes: int, n_jobs: object) -> None:
    if type(seed) is bool or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**31:
        raise wrong_field("seed", "a whole number from 0 to 2^31 - 1", seed)
    if time_budget is not None:
        check_limit("time_budget", time_budget)
    if not _MIN_NODES <= check_count("max_nodes", max_nodes) <= _MAX_NODES:
        raise wrong_field("max_nodes", f"from {_MIN_NODES} to {_MAX_NODES}", max_nodes)
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise wrong_field("n_jobs", "a number of workers, or -1 for all", n_jobs)


def _run(
    rows: RefitRows,
    parts: _Parts,
    refusals: Sequence[str],
    settings: SearchSettings,
    runner: JobRunner,
    started: float,
) -> Refit:
    """Analyse each part of the rows, and gather the findings."""
    from nas_surrogate.refitting.analysis import Analysis
    from nas_surrogate.refitting.searches import run_searches

    analyses: dict[str | None, Analysis] = {}
    for index, (label, own_rows) in enumerate(parts.items()):
        # A part may overrun its share, as later ones are planned to need only half of theirs.
        deadline = settings.deadline.share(min(1.5 / (len(parts) - index), 1))
        own = dataclasses.replace(settings, deadline=deadline, use_holdouts=label is not None)
        if label is not None or not deadline.is_over():
            name = "all devices" if label is None else label
            problem = Problem.of(own_rows)
            searches = run_searches(problem, own, runner, f" {name}".rstrip())
            analyses[label] = Analysis(problem, searches, own, name)
        if runner.is_interrupted:
            break

    cautions = list(rows.warnings)
    if dropped := [f"{n:,} {cause}" for cause, n in rows.counts.items() if "rows dropped" in cause]:
        cautions.append(f"Not all rows were used: {', '.join(dropped)}.")
    cautions += refusals
    if missed := [label for label in parts if label and label not in analyses]:
        cautions.append(f"There is no formula for {', '.join(missed)}, as the refit ended first.")
    if runner.is_interrupted:
        cautions.append("The refit was interrupted, so this is the best formula found until then.")
    elif runner.was_cut_short:
        cautions.append("The time budget cut the search short, so another run may differ.")
    pooled = [
        one._replace(title=_POOLED, method=f"{_NOT_SAVED} {one.method}")
        for one in (analyses.pop(None).comparisons if None in analyses else ())
    ]
    found = list(analyses.values())
    for one in found:
        cautions += [f"{one.label}: {text}" if one.label else text for text in one.warnings]
    surrogate = found[0].surrogate
    if found[0].label:
        name = f"refit of {rows.target_name}"
        card = dataclasses.replace(surrogate.card, name=name, ranges={}, scores={}, limits=())
        formulas = {one.label: one.formula for one in found}
        surrogate = GroupedFormula(str(rows.group_name), formulas, None, card)
    surrogate._searches = rows.searches
    n_kept = sum(map(len, rows.searches.values()))
    facts = {
        "sources": rows.sources,
        "counts": {"rows used": len(rows), **rows.counts},
        "notes": rows.notes,
        "settings": {
            "engine": settings.engine.describe(),
            "seed": str(settings.seed),
            "largest formula": f"{settings.max_nodes} nodes",
            "time taken": f"{time.time() - started:.0f} s",
        },
        "warnings": cautions,
        "carried": _CARRIED.format(n_kept) if n_kept else "",
    }
    return Refit(surrogate, found, pooled, facts, runner.is_interrupted)


def _with_usable_groups(rows: RefitRows) -> RefitRows:
    """Groups that are mostly too small to be datasets or devices can only be units of the folds."""
    if rows.group is None:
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


def _parts(rows: RefitRows) -> tuple[_Parts, list[str]]:
    """The rows of each analysis, and why any device gets none."""
    check_enough(rows)
    if not rows.is_latency or rows.group is None:
        return {"": rows}, []
    labels, together = rows.group.astype(str), dataclasses.replace(rows, group=None)
    parts: _Parts = {}
    refusals = []
    for label in np.unique(labels).tolist():
        own = together.take(np.flatnonzero(labels == label))
        try:
            check_enough(dataclasses.replace(own, notes=()), label=f"{rows.group_name} {label!r}")
        except ValueError as error:
            refusals.append(str(error))
        else:
            parts[label] = own
    if not parts:
        raise ValueError(refusals[-1])
    return {**parts, None: together} if len(parts) > 1 else parts, refusals


def _plan_work(
    engine: Engine, n_parts: int, n_jobs: int, budget: float | None, started: float
) -> tuple[float, Deadline]:
    """The core-seconds of work to plan for, and when searching must end."""
    if budget is None:
        for_devices = _MIN_DEFAULT_SECONDS_PER_DEVICE * n_parts
        for_engine = _MIN_DEFAULT_ITERATIONS * engine.seconds_per_iteration
        return max(DEFAULT_CORE_SECONDS, for_devices, for_engine), Deadline()
    usable = max(budget - _START_UP_SECONDS - engine.seconds_to_start, 0) * _PLANNED_SHARE
    n_workers = min(effective_n_jobs(n_jobs), engine.max_workers)
    seconds = usable * n_workers
    if seconds < _MIN_SECONDS_FOR_PROCESSES:
        seconds = usable * min(n_workers, _MAX_GAIN_OF_THREADS)
    return seconds, Deadline(started + max((1 - _SCORING_SHARE) * budget - 1, _MIN_DEADLINE))
