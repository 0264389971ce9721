"""The pieces of work that a worker can take: each is a function of its arguments alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.baselines import predict_baselines
from nas_surrogate.refitting.effort import Effort
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.screening import Screening, screen
from nas_surrogate.symbolic.clock import Clock
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Engine
from nas_surrogate.symbolic.front import Front, Point
from nas_surrogate.symbolic.staged import Plan, Search, Stage
from nas_surrogate.symbolic.terms import terms_of

_ROWS_IN_HASTE = 500


class Found(NamedTuple):
    """What one or more searches of a split found."""

    front: Sequence[Point]
    stages: Sequence[Stage]
    screening: Screening
    n_refused: int
    n_from_engine: int


@dataclass(frozen=True, kw_only=True)
class Jobs:
    """What all jobs of one analysis share."""

    domain: Domain
    engine: Engine
    clock: Clock
    effort: Effort
    max_nodes: int
    seed: int

    def screen(self, problem: Problem, *, quick: bool) -> Screening:
        """Screen every input but the epoch, which each search has."""
        rows = problem.rows
        inputs = {name: x for name, x in rows.inputs.items() if name != rows.epoch_name}
        return screen(
            inputs, problem.y, group=rows.group, epoch=rows.epoch, seed=self.seed, quick=quick
        )

    def search(self, train: Problem, n_iterations: int, restart: int) -> Found:
        """Screen the training rows and search them once."""
        if self.clock.is_over():
            train = train.take(train.thin(np.arange(len(train)), _ROWS_IN_HASTE, self.seed))
        screening, rows = self.screen(train, quick=True), train.rows
        plan = Plan(
            always=[name for name in rows.inputs if name == rows.epoch_name],
            # Inputs may matter only together, so some are tried even if none shows alone.
            ranked=screening.significant or screening.ranked,
            kept=screening.kept,
            max_nodes=self.max_nodes,
            n_iterations=n_iterations,
            n_rounds=self.effort.n_rounds,
            is_cost=rows.is_latency,
        )
        sample = train.sample(self.effort.n_fitted_rows, self.seed)
        search = Search(sample, self.domain, plan, self.engine, self.clock, (self.seed, restart))
        search.run()
        front = search.front
        return Found(
            front.points(), search.stages, screening, front.n_refused, search.n_from_engine
        )

    def merge(self, train: Problem, restarts: Sequence[Found]) -> Found:
        """One front from those of a split's restarts, whose terms may go together."""
        best = min(restarts, key=lambda found: found.front[-1].cost)
        if len(restarts) == 1:
            return best
        front = Front(
            train.sample(self.effort.n_fitted_rows, self.seed), self.domain, self.max_nodes
        )
        for point in (point for found in restarts for point in found.front):
            front.offer(point.expression)
            front.add_terms(terms_of(point.expression))
        if not self.clock.is_over():
            front.recombine(n_tuned=3)
            front.squeeze()
        return best._replace(front=front.points(), n_refused=sum(f.n_refused for f in restarts))

    def compare(self, train: Problem, test: Problem) -> dict[str, Floats]:
        """The baselines' predictions. After the deadline, only those that take a moment."""
        n_trees = 0 if self.clock.is_over() else self.effort.n_trees
        return predict_baselines(train, test, self.domain, n_trees=n_trees, seed=self.seed)
