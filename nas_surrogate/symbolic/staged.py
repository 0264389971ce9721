"""The staged search: a few inputs, then more, then whatever the formula still misses."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc
from scipy.stats import rankdata

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic import shapes
from nas_surrogate.symbolic.algebra import Sum, as_sum, simplify, substitute
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Deadline, Engine, EngineTask
from nas_surrogate.symbolic.fitting import WeightedSample, tune
from nas_surrogate.symbolic.front import ParetoFront, terms_of

_STAGE_SIZES = (3, 5)
_MIN_GAIN = 0.05
_ENGINE_ROWS = 1000
_NODES_PER_TERM = 20
_N_REFITTED = 3
_N_NEW_INPUTS = 3
_MAX_NEW_PAIRED = 6

# Lenient, as an input must still earn its term: this many pass by chance, on average.
_N_BY_CHANCE = 1.0
_TWIN_CORRELATION = 0.95


class Stage(NamedTuple):
    """One stage's inputs, and the R² on the training rows after it."""

    inputs: Sequence[str]
    r2: float


@dataclass(kw_only=True, eq=False)
class StagedSearch:
    """One run of the stages.

    Args:
        always: Inputs that every stage has, such as the epoch.
        ranked: The inputs that the target depends on, strongest first.
        kept: Those that passed every gate of the screening.
        n_rounds: How many searches for single terms follow the stages.
        is_cost: Whether the target is the logarithm of a time.

    Attributes:
        front: The best formulas so far.
        stages: Those that have run.
        n_from_engine: How many formulas the engine has returned.
    """

    sample: WeightedSample
    domain: Domain
    engine: Engine
    deadline: Deadline
    seed: Sequence[int]
    always: Sequence[str]
    ranked: Sequence[str]
    kept: Sequence[str]
    max_nodes: int
    n_iterations: int
    n_rounds: int
    is_cost: bool = False

    def __post_init__(self) -> None:
        self.front = ParetoFront(self.sample, self.domain, self.max_nodes)
        self.stages: list[Stage] = []
        self.n_from_engine = 0
        self._rng = np.random.default_rng(self.seed)
        self._names: list[str] = []
        self._n_turns: Counter[str] = Counter()

    def run(self) -> None:
        """Go through the stages, or as many as the deadline allows."""
        order = without_twins(list(dict.fromkeys([*self.kept, *self.ranked])), self.sample)
        for size in _STAGE_SIZES:
            self._stage([*self.always, *order[:size]])
        if len(self.stages) > 1 and self.stages[-1].r2 - self.stages[-2].r2 >= _MIN_GAIN:
            self._stage([*self.always, *self.kept])
        if not self._names:
            return
        for number in range(self.n_rounds):
            if not self.deadline.is_over():
                self._search_for_term(number)
        if not self.deadline.is_over():
            self.front.squeeze()
        self._record()

    def _stage(self, names: list[str]) -> None:
        # The first stage makes a formula from plain terms, however little time there is.
        if set(names) <= set(self._names) or (self.stages and self.deadline.is_over()):
            return
        self._admit(names)
        self._ask_engine(names, self.sample.target, self.max_nodes)
        self._record()

    def _search_for_term(self, number: int) -> None:
        """Search for what the best formula misses, and by turns for a better one of its terms."""
        best = self.front.points()[-1].expression
        missed = self.sample.target - self.sample.predict(best)
        others = [name for name in self.sample.columns if name not in best.inputs]
        promising = without_twins(related(others, missed, self.sample), self.sample)
        # Inputs that never earn a term must not keep the others waiting.
        new = sorted(promising, key=self._n_turns.__getitem__)[:_N_NEW_INPUTS]
        self._n_turns.update(new)
        self._admit(new)
        self.front.add_terms(shapes.bent(best, self.sample))
        terms = (as_sum(best) or Sum({})).weights
        if number % 2 and terms:
            term = list(terms)[self._rng.integers(len(terms))]
            own = Expression(Sum({term: terms[term]}).nodes())
            missed = missed + self.sample.predict(own)
        names = list(dict.fromkeys([*best.inputs, *new])) or self._names
        for term in terms:
            self.front.add_terms(shapes.variations(term, names, self.sample, self.domain))
        # Given the terms as inputs, the engine can build on them without finding them again.
        built = [Expression(term) for term in terms if len(term) > 2]
        self._ask_engine(names, missed, min(_NODES_PER_TERM, self.max_nodes), built)
        if (number % 2 or number == self.n_rounds - 1) and not self.deadline.is_over():
            self.front.trim(n_tried=3)

    def _admit(self, names: Sequence[str]) -> None:
        if set(names) <= set(self._names):
            return
        self._names = list(dict.fromkeys([*self._names, *names]))
        # Only the first few are paired: the new ones, then those that have proved themselves.
        in_use = self.front.points()[-1].expression.inputs
        order = list(dict.fromkeys([*names[:_MAX_NEW_PAIRED], *in_use, *self._names]))
        self.front.add_terms(shapes.plain_terms(order, self.sample, self.domain))
        if self.is_cost:
            for expression in shapes.cost_sums(self._names, self.sample, self.domain):
                self.front.offer_tuned(expression)

    def _ask_engine(
        self, names: Sequence[str], target: Floats, max_nodes: int, built: Sequence[Expression] = ()
    ) -> None:
        aim = dataclasses.replace(self.sample, target=target)
        rows = aim.draw(_ENGINE_ROWS, self._rng)
        offered = shapes.engine_inputs(names, rows, self.domain)
        offered += [shapes.of_unit_size(term, rows) for term in built]
        inputs = {f"x{index}": expression for index, expression in enumerate(offered)}
        task = EngineTask(
            columns={name: rows.predict(expression) for name, expression in inputs.items()},
            target=(rows.target - rows.mean) / (math.sqrt(rows.variance) or 1.0),
            max_nodes=max_nodes,
            n_iterations=self.n_iterations,
            seed=int(self._rng.integers(2**31)),
            deadline=self.deadline.at,
        )
        found = self.engine.search(task) if rows.variance and not self.deadline.is_over() else []
        self.n_from_engine += len(found)
        named = (self.domain.straighten(substitute(one, inputs)) for one in found)
        usable = list(filter(None, map(simplify, named)))
        # The engine saw a scaled target and few rows, so its best are fitted again.
        for expression in sorted(usable, key=lambda one: len(one.nodes))[-_N_REFITTED:]:
            spread = math.sqrt(rows.variance)
            scaled = (*expression.nodes, spread, Operator.MULTIPLY, rows.mean, Operator.ADD)
            usable.append(tune(simplify(Expression(scaled)) or expression, aim))
        for expression in usable:
            self.front.offer(expression)
            self.front.add_terms(terms_of(expression))
        self.front.recombine(n_tuned=4)

    def _record(self) -> None:
        error = self.front.points()[-1].error
        self.stages.append(Stage(tuple(self._names), 1 - error / (self.sample.variance or 1.0)))


def related(names: Sequence[str], values: Floats, sample: WeightedSample) -> list[str]:
    """The inputs across whose quantiles ``values`` differ, the clearest first."""
    centred = values - sample.weights @ values
    total = float(sample.weights @ np.square(centred))
    found = []
    for name in names if total else ():
        column = sample.columns[name]
        edges = np.unique(np.quantile(column, np.linspace(0, 1, 6)))
        bins = np.searchsorted(edges[:-1] if len(edges) > 2 else edges[:1], column)
        mass = np.bincount(bins, sample.weights)
        sums = np.bincount(bins, sample.weights * centred)
        share = min(float(np.square(sums[mass > 0]) @ (1 / mass[mass > 0])) / total, 1 - 1e-12)
        n_between = int((mass > 0).sum()) - 1
        n_within = sample.n_independent - n_between - 1
        if n_between and n_within > 0:
            ratio = share / n_between / ((1 - share) / n_within)
            if fdtrc(n_between, n_within, ratio) < _N_BY_CHANCE / len(names):
                found.append((-share, name))
    return [name for _, name in sorted(found)]


def without_twins(names: Sequence[str], sample: WeightedSample) -> list[str]:
    """The inputs in order, less each that ranks the rows much as an earlier one does.

    A model's parameters, MACs and FLOPs would otherwise fill a stage with one fact.
    """
    ranks: dict[str, Floats] = {}
    for name in names:
        own = rankdata(sample.columns[name]) - (len(sample) + 1) / 2
        own /= np.linalg.norm(own) or 1.0
        if all(abs(own @ other) < _TWIN_CORRELATION for other in ranks.values()):
            ranks[name] = own
    return list(ranks)
