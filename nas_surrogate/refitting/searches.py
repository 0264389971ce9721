"""Plans and runs every search of one analysis: convergence, all rows, and each split.

Work is shared out by estimates, never by the clock, so that a refit is repeatable.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting import splits
from nas_surrogate.refitting.baselines import predict_baselines
from nas_surrogate.refitting.problem import N_FOLDS, Problem
from nas_surrogate.refitting.scoring import r_squared
from nas_surrogate.refitting.screening import Screening, screen
from nas_surrogate.refitting.splits import CVSplit, CVSplits
from nas_surrogate.refitting.workers import JobRunner, Jobs
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Deadline, Engine
from nas_surrogate.symbolic.front import ParetoFront, ParetoPoint, terms_of
from nas_surrogate.symbolic.staged import Stage, StagedSearch

LENGTHS = (50, 100, 200, 500)

_MIN_ITERATIONS = 5
_MAX_RESTARTS = 4
_SECONDS_PER_ROW_AND_SEARCH = 4e-5
_SECONDS_PER_SEARCH = 0.07
_N_STAGES = 3
_SHARE_OF_BASELINES = 0.2
_SECONDS_PER_TREE = 0.02

MIN_FOLDS = 2
_MAX_GAP = 0.05
# The convergence analysis and the full screening cost about as much as this many splits.
_OVERHEAD_IN_SPLITS = 1.5
_MIN_SECONDS_PER_SPLIT = 0.8
_MIN_SECONDS_FOR_FULL_SCREENING = 25.0

_ROWS_IN_HASTE = 500


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
    """What each split may spend.

    Attributes:
        seconds: The time on one core that it is planned to take.
        n_rows: The rows that there are to search on.
        seconds_per_iteration: The engine's usual pace.
    """

    seconds: float
    n_rows: int
    seconds_per_iteration: float

    @property
    def n_rounds(self) -> int:
        """The searches for single terms that follow the stages."""
        return 6 if self.seconds >= 10 else 4 if self.seconds >= 1 else 2

    @property
    def n_fitted_rows(self) -> int:
        """The rows on which terms are combined and tuned."""
        return min(self.n_rows, 6000 if self.seconds >= 4 else 2000 if self.seconds >= 1 else 1000)

    @property
    def n_trees(self) -> int:
        """The size of the forest that the formula is compared with."""
        per_tree = _SECONDS_PER_TREE * min(max(self.n_rows / 4000, 0.25), 1)
        return min(max(int(_SHARE_OF_BASELINES * self.seconds / per_tree), 20), 100)

    def lengths(self) -> list[int]:
        """The affordable numbers of iterations: the method's own, or a single lesser one."""
        if affordable := [n for n in LENGTHS if self._n_affordable(n) >= (1 if n == 50 else 2)]:
            return affordable
        spare = (1 - _SHARE_OF_BASELINES) * self.seconds - self._cost(0)
        return [max(int(spare / (self._cost(1) - self._cost(0))), _MIN_ITERATIONS)]

    def n_restarts(self, n_iterations: int) -> int:
        """How many searches of that length each split gets."""
        return min(max(int(self._n_affordable(n_iterations)), 1), _MAX_RESTARTS)

    def _n_affordable(self, n_iterations: int) -> float:
        return (1 - _SHARE_OF_BASELINES) * self.seconds / self._cost(n_iterations)

    def _cost(self, n_iterations: int) -> float:
        own = _SECONDS_PER_SEARCH + _SECONDS_PER_ROW_AND_SEARCH * self.n_fitted_rows
        return (_N_STAGES + self.n_rounds) * (own + n_iterations * self.seconds_per_iteration)


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What every search of one analysis works with. Workers are sent a copy.

    Attributes:
        core_seconds: The work that the analysis is planned to take.
        use_holdouts: Whether to go beyond cross-validation.
        choose_by_rank: Whether ranking the good trials has a say in the formula's size, beside
            the squared error that the published analysis goes by.
    """

    engine: Engine
    deadline: Deadline
    core_seconds: float
    max_nodes: int
    seed: int
    use_holdouts: bool = True
    choose_by_rank: bool = True


class Convergence(NamedTuple):
    """The R² that a search of some length reached."""

    n_iterations: int
    training_r2: float
    validation_r2: float
    is_chosen: bool = False


class SplitResult(NamedTuple):
    """What one or more searches of a split found."""

    front: Sequence[ParetoPoint]
    stages: Sequence[Stage]
    screening: Screening
    n_refused: int
    n_from_engine: int


class SearchResults(NamedTuple):
    """The results. Splits for which there was no time are missing from ``found``.

    Attributes:
        final: The search on all rows.
        schemes: Cross-validation, then the other ways of holding rows out.
    """

    final: SplitResult
    domain: Domain
    schemes: list[CVSplits]
    found: dict[CVSplit, SplitResult]
    baselines: dict[CVSplit, dict[str, Floats]]
    convergence: list[Convergence]
    notes: list[str]

    def finished(self, scheme: CVSplits) -> list[CVSplit]:
        """The splits that there was time to search."""
        return [split for split in scheme.splits if split in self.found]


def run_searches(
    problem: Problem, settings: SearchSettings, runner: JobRunner, label: str
) -> SearchResults:
    """Find the length of search, then search all rows and every split."""
    whole = CVSplit("all rows", problem.thin(splits.MAX_ROWS, settings.seed), np.arange(0))
    schemes, notes = _affordable_schemes(problem, settings)
    tested = [split for scheme in schemes for split in scheme.splits]
    budget = SearchBudget(
        seconds=settings.core_seconds / (len(tested) + 1 + _OVERHEAD_IN_SPLITS),
        n_rows=len(whole.train),
        seconds_per_iteration=settings.engine.seconds_per_iteration,
    )
    searcher = _Searcher(settings, budget, Domain(problem.rows.inputs))
    convergence, early = _converge(problem, searcher, runner, label)
    n_iterations = next((c.n_iterations for c in convergence if c.is_chosen), budget.lengths()[0])
    n_restarts = budget.n_restarts(n_iterations)

    trains = {split: problem.take(split.train) for split in [whole, *tested]}
    compare = {s: partial(searcher.compare, trains[s], problem.take(s.test)) for s in tested}
    jobs: Jobs = {}
    # Every split gets one search before any gets a second, in case time runs out.
    for restart in range(n_restarts):
        for index, (split, train) in enumerate(trains.items()):
            jobs[index, restart] = partial(searcher.search, train, n_iterations, restart)
            if split in compare:
                jobs[index] = compare[split]
        if settings.core_seconds >= _MIN_SECONDS_FOR_FULL_SCREENING:
            jobs["screening"] = partial(searcher.screen, problem, quick=False)
    needed = [(index, 0) for index in range(MIN_FOLDS + 1)]
    done = runner.run(f"Searching{label}", jobs, settings.deadline, needed)

    found, baselines = {}, {}
    for index, (split, train) in enumerate(trains.items()):
        if restarts := [done[index, r] for r in range(n_restarts) if (index, r) in done]:
            found[split] = searcher.merge(restarts, train)
            if split in compare:
                baselines[split] = done.get(index) or compare[split]()
    # After an early Ctrl-C the deadline has passed, so this last resort takes only a moment.
    final = found.pop(whole, early) or searcher.search(trains[whole], n_iterations)
    final = final._replace(screening=done.get("screening", final.screening))
    notes += _describe_work(budget, n_iterations, len(problem))
    return SearchResults(final, searcher.domain, schemes, found, baselines, convergence, notes)


def _describe_work(budget: SearchBudget, n_iterations: int, n_rows: int) -> Iterator[str]:
    n_restarts = budget.n_restarts(n_iterations)
    yield (
        f"Each formula comes from {n_restarts} search{'es' * (n_restarts > 1)} of {n_iterations} "
        "iterations a stage."
    )
    if budget.n_fitted_rows < n_rows:
        yield (
            f"Formulas were searched for on {budget.n_fitted_rows:,} of the {n_rows:,} rows. "
            f"The baselines and the chosen formula's constants had {budget.n_rows:,}."
        )
    if budget.lengths()[-1] < LENGTHS[-1]:
        yield f"There was time for searches of {budget.lengths()[-1]} iterations at most."


def _affordable_schemes(
    problem: Problem, settings: SearchSettings
) -> tuple[list[CVSplits], list[str]]:
    """The ways of holding rows out that there is time for, and notes on the others."""
    notes = []
    schemes = [splits.cross_validation(problem, settings.seed)]
    n_left = settings.core_seconds / _MIN_SECONDS_PER_SPLIT - N_FOLDS - 1 - _OVERHEAD_IN_SPLITS
    for scheme in splits.holdouts(problem, settings.seed) if settings.use_holdouts else ():
        if not scheme.splits:
            notes.append(f'Skipped "{scheme.title}", as it would leave too few rows.')
        elif len(scheme.splits) > n_left:
            notes.append(f'Skipped "{scheme.title}", as the time budget is too short for it.')
        else:
            schemes.append(scheme)
            n_left -= len(scheme.splits)
    return schemes, notes


def _converge(
    problem: Problem, searcher: _Searcher, runner: JobRunner, label: str
) -> tuple[list[Convergence], SplitResult | None]:
    """Each affordable length on one split that is none of the folds, and what the best found."""
    if len(lengths := searcher.budget.lengths()) == 1:
        return [], None
    settings = searcher.settings
    split = splits.cross_validation(problem, settings.seed + 1).splits[0]
    train, test = problem.take(split.train), problem.take(split.test)
    # A slow machine must keep most of its time for the searches that count.
    settings = dataclasses.replace(settings, deadline=settings.deadline.share(0.3))
    search = partial(searcher._replace(settings=settings).search, train)
    jobs: Jobs = {n: partial(search, n) for n in lengths}
    if not (done := runner.run(f"Convergence{label}", jobs, settings.deadline)):
        return [], None
    largest = {n: done[n].front[-1].expression for n in lengths if n in done}
    scores = {n: [r_squared(p, p.predict(e)) for p in (train, test)] for n, e in largest.items()}
    tried = choose_length([Convergence(n, seen, unseen) for n, (seen, unseen) in scores.items()])
    return tried, next(done[one.n_iterations] for one in tried if one.is_chosen)


def choose_length(tried: Sequence[Convergence]) -> list[Convergence]:
    """Mark the best validation score among those that do not overfit, or else the least overfit."""
    sound = [one for one in tried if one.training_r2 - one.validation_r2 < _MAX_GAP]
    if sound:
        best = max(sound, key=lambda one: round(one.validation_r2, 4))
    else:
        best = min(tried, key=lambda one: one.training_r2 - one.validation_r2)
    return [one._replace(is_chosen=one is best) for one in tried]


class _Searcher(NamedTuple):
    """The jobs of one analysis."""

    settings: SearchSettings
    budget: SearchBudget
    domain: Domain

    def screen(self, problem: Problem, *, quick: bool) -> Screening:
        """Screen every input but the epoch, which each search has."""
        rows = problem.rows
        inputs = {name: x for name, x in rows.inputs.items() if name != rows.epoch_name}
        seed = self.settings.seed
        return screen(inputs, problem.y, group=rows.group, epoch=rows.epoch, seed=seed, quick=quick)

    def search(self, train: Problem, n_iterations: int, restart: int = 0) -> SplitResult:
        """Screen the training rows and search them once."""
        settings, budget = self.settings, self.budget
        seed, deadline = settings.seed, settings.deadline
        if deadline.is_over():
            train = train.take(train.thin(_ROWS_IN_HASTE, seed))
        screening, rows = self.screen(train, quick=True), train.rows
        search = StagedSearch(
            sample=train.sample(budget.n_fitted_rows, seed),
            domain=self.domain,
            engine=settings.engine,
            deadline=deadline,
            seed=(seed, restart),
            always=[name for name in rows.inputs if name == rows.epoch_name],
            # Inputs may matter only together, so some are tried even if none shows alone.
            ranked=screening.significant or screening.ranked,
            kept=screening.kept,
            max_nodes=settings.max_nodes,
            n_iterations=n_iterations,
            n_rounds=budget.n_rounds,
            is_cost=train.is_time and not train.levels,
        )
        search.run()
        points, n_refused = search.front.points(), search.front.n_refused
        return SplitResult(points, search.stages, screening, n_refused, search.n_from_engine)

    def merge(self, restarts: Sequence[SplitResult], train: Problem) -> SplitResult:
        """One front from those of a split's restarts, whose terms may go together."""
        best = min(restarts, key=lambda found: found.front[-1].cost)
        if len(restarts) == 1:
            return best
        sample = train.sample(self.budget.n_fitted_rows, self.settings.seed)
        front = ParetoFront(sample, self.domain, self.settings.max_nodes)
        for point in (point for found in restarts for point in found.front):
            front.offer(point.expression)
            front.add_terms(terms_of(point.expression))
        if not self.settings.deadline.is_over():
            front.recombine(n_tuned=3)
            front.squeeze()
        return best._replace(front=front.points(), n_refused=sum(f.n_refused for f in restarts))

    def compare(self, train: Problem, test: Problem) -> dict[str, Floats]:
        """The baselines' predictions. After the deadline, only those that take a moment."""
        n_trees = 0 if self.settings.deadline.is_over() else self.budget.n_trees
        return predict_baselines(train, test, self.domain, n_trees=n_trees, seed=self.settings.seed)
