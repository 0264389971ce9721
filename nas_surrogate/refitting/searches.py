"""Plans and runs every search of one analysis."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting import splits
from nas_surrogate.refitting.choice import choose_length
from nas_surrogate.refitting.effort import LENGTHS, Effort
from nas_surrogate.refitting.findings import Convergence
from nas_surrogate.refitting.jobs import Found, Jobs
from nas_surrogate.refitting.problem import N_FOLDS, Problem
from nas_surrogate.refitting.runner import Job, Runner
from nas_surrogate.refitting.scoring import r_squared
from nas_surrogate.refitting.screening import Screening
from nas_surrogate.refitting.splits import Scheme, Split
from nas_surrogate.symbolic.clock import Clock
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Engine

MIN_FOLDS = 2
# The convergence analysis and the full screening cost about as much as this many splits.
_OVERHEAD_IN_SPLITS = 1.5
_MIN_SECONDS_PER_SPLIT = 0.8
_MIN_SECONDS_FOR_FULL_SCREENING = 25.0


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What an analysis works with.

    Attributes:
        core_seconds: The work that it is planned to take.
        use_holdouts: Whether to go beyond cross-validation.
    """

    engine: Engine
    runner: Runner
    clock: Clock
    core_seconds: float
    max_nodes: int
    seed: int
    use_holdouts: bool = True


@dataclass(frozen=True, kw_only=True)
class Searches:
    """The results. Splits for which there was no time are missing from ``found``.

    Attributes:
        final: The search on all rows.
        schemes: Cross-validation, then the other ways of holding rows out.
    """

    final: Found
    domain: Domain
    screening: Screening
    schemes: list[Scheme]
    found: dict[Split, Found]
    baselines: dict[Split, dict[str, Floats]]
    convergence: list[Convergence]
    notes: list[str]


def run_searches(problem: Problem, setup: Setup, label: str) -> Searches:
    """Find the length of search, then search all rows and every split."""
    notes: list[str] = []
    whole, schemes = splits.whole(problem, setup.seed), _affordable_schemes(problem, setup, notes)
    tested = [split for scheme in schemes for split in scheme.splits]
    effort = Effort(
        seconds=setup.core_seconds / (len(tested) + 1 + _OVERHEAD_IN_SPLITS),
        n_rows=len(whole.train),
        seconds_per_iteration=setup.engine.seconds_per_iteration,
    )
    jobs = Jobs(
        domain=Domain(problem.rows.inputs),
        engine=setup.engine,
        clock=setup.clock,
        effort=effort,
        max_nodes=setup.max_nodes,
        seed=setup.seed,
    )
    convergence, early = _converge(problem, jobs, setup.runner, label)
    n_iterations = next((c.n_iterations for c in convergence if c.is_chosen), effort.lengths()[0])
    n_restarts = effort.n_restarts(n_iterations)
    notes.append(
        f"Each formula comes from {n_restarts} search{'es' * (n_restarts > 1)} of {n_iterations} "
        "iterations a stage."
    )
    if effort.n_fitted_rows < len(problem):
        notes.append(
            f"Formulas were searched for on {effort.n_fitted_rows:,} of the {len(problem):,} rows. "
            f"The baselines and the chosen formula's constants had {len(whole.train):,}."
        )
    if effort.lengths()[-1] < LENGTHS[-1]:
        notes.append(f"There was time for searches of {effort.lengths()[-1]} iterations at most.")

    trains = {split: problem.take(split.train) for split in [whole, *tested]}
    work: dict[Hashable, Job] = {}
    # Every split gets one search before any gets a second, in case time runs out.
    for restart in range(n_restarts):
        for index, (split, train) in enumerate(trains.items()):
            is_needed = restart == 0 and index <= MIN_FOLDS
            work[index, restart] = Job(
                partial(jobs.search, train, n_iterations, restart), is_needed
            )
            if restart == 0 and split is not whole:
                work[index] = Job(partial(jobs.compare, train, problem.take(split.test)))
        if restart == 0 and setup.core_seconds >= _MIN_SECONDS_FOR_FULL_SCREENING:
            work["screening"] = Job(partial(jobs.screen, problem, quick=False))
    done = setup.runner.run(f"Searching{label}", work, setup.clock)

    found, baselines = {}, {}
    for index, (split, train) in enumerate(trains.items()):
        if restarts := [done[index, r] for r in range(n_restarts) if (index, r) in done]:
            found[split] = jobs.merge(train, restarts)
        if restarts and split is not whole:
            baselines[split] = done.get(index) or jobs.compare(train, problem.take(split.test))
    # After an early Ctrl-C the clock has stopped, so this last resort takes only a moment.
    final = found.pop(whole, early) or jobs.search(trains[whole], n_iterations, 0)
    return Searches(
        final=final,
        domain=jobs.domain,
        screening=done.get("screening", final.screening),
        schemes=schemes,
        found=found,
        baselines=baselines,
        convergence=convergence,
        notes=notes,
    )


def _affordable_schemes(problem: Problem, setup: Setup, notes: list[str]) -> list[Scheme]:
    schemes = [splits.cross_validation(problem, setup.seed)]
    n_left = setup.core_seconds / _MIN_SECONDS_PER_SPLIT - N_FOLDS - 1 - _OVERHEAD_IN_SPLITS
    for scheme in splits.holdouts(problem, setup.seed) if setup.use_holdouts else ():
        if not scheme.splits:
            notes.append(f'Skipped "{scheme.title}", as it would leave too few rows.')
        elif len(scheme.splits) > n_left:
            notes.append(f'Skipped "{scheme.title}", as the time budget is too short for it.')
        else:
            schemes.append(scheme)
            n_left -= len(scheme.splits)
    return schemes


def _converge(
    problem: Problem, jobs: Jobs, runner: Runner, label: str
) -> tuple[list[Convergence], Found | None]:
    """Each affordable length on one split that is none of the folds, and what the best found."""
    if len(lengths := jobs.effort.lengths()) == 1:
        return [], None
    split = splits.cross_validation(problem, jobs.seed + 1).splits[0]
    train, test = problem.take(split.train), problem.take(split.test)
    # A slow machine must keep most of its time for the searches that count.
    jobs = dataclasses.replace(jobs, clock=jobs.clock.share(0.3))
    work: dict[Hashable, Job] = {n: Job(partial(jobs.search, train, n, 0)) for n in lengths}
    done = runner.run(f"Convergence{label}", work, jobs.clock)
    tried = []
    for n_iterations in (n for n in lengths if n in done):
        largest = done[n_iterations].front[-1].expression
        seen, unseen = (r_squared(rows, rows.predict(largest)) for rows in (train, test))
        tried.append(Convergence(n_iterations, seen, unseen, is_chosen=False))
    if not tried:
        return [], None
    tried = choose_length(tried)
    return tried, next(done[one.n_iterations] for one in tried if one.is_chosen)
