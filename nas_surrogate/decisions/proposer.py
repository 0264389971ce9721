"""Chooses the next candidate: the one that is worth most and fits the limits, new or stopped."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.faults import Faults
from nas_surrogate.decisions.front import figures_in
from nas_surrogate.decisions.gp import expected_improvement
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.sizes import SizeRegression
from nas_surrogate.decisions.space import key_of, without_inactive
from nas_surrogate.decisions.worth import Outlook
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial

# Candidates: so many uniform draws, and as many neighbours of the leading trials.
_N_CANDIDATES, _N_LEADERS, _REACH, _N_WEIGHED = 100, 5, 0.25, 12
# Building is the slow part. It takes a few builds if the models fit, and rounds of them if not.
_MAX_BUILDS, _N_BUILDS_PER_ROUND, _MAX_ROUNDS = 3, 8, 8
_N_TRIALS_PER_SHAPE = 16


class Proposal(NamedTuple):
    """A value for every parameter that the search has shown, and the ranges they came from."""

    params: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution | None]

    def answers(self, so_far: Mapping[str, Any], name: str, distribution: BaseDistribution) -> bool:
        """Whether a trial has followed it so far, and now asks for what it foresaw."""
        return self.distributions.get(name) == distribution and all(
            self.params.get(known, value) == value for known, value in so_far.items()
        )


class _Choice(NamedTuple):
    """A candidate that was looked at. ``merit`` is its worth, or if it does not fit, its miss."""

    fits: bool
    merit: float
    row: Floats


class Proposer:
    """Proposes parameters for one search. Not thread-safe.

    Args:
        model: The search so far.
        build: Examines a candidate's model. It gives an empty record if that needs a parameter
            that the search has not shown yet, and None if it cannot be built.
    """

    def __init__(
        self, model: SearchModel, build: Callable[[dict[str, Any]], Record | None] | None
    ) -> None:
        self._model, self._build = model, build
        self._sizes = SizeRegression(model, is_limited=bool(getattr(build, "constraints", ())))
        self._faults = Faults(model)
        # The latest trials with each set of names, which show what the conditional ones depend on.
        self._shapes: dict[frozenset[str], list[Mapping[str, Any]]] = {}
        self._name_sets: set[frozenset[str]] = set()
        self._tried: set[object] = set()
        self._has_drawn_models = self._has_missed = False
        # The worst result of a trial that reported and, until there is one, those that did not.
        self._worst = math.inf
        self._unreported: deque[LoggedTrial] = deque(maxlen=_N_TRIALS_PER_SHAPE)

    def learn(self, trial: LoggedTrial) -> None:
        """Take in an ended trial."""
        self._tried.add(key_of(trial.params))
        self._has_missed |= (trial.miss or 0) > 0
        result = self._model.result_of(trial) if trial.results else -math.inf
        if trial.curve and trial.results:
            self._worst = min(self._worst, result)
            while self._unreported:
                self.learn(self._unreported.pop())
        elif trial.results and self._worst == math.inf:
            self._unreported.append(trial)
        # An objective's guard, as against running out of memory, ends a trial untrained and poor.
        is_guarded = not trial.curve and (not trial.results or result < self._worst < math.inf)
        is_explained = trial.record.gate == "rejected" or trial.record.is_infeasible
        is_fault = trial.state == "failed" or not (
            is_explained or (trial.miss or 0) > 0 or (trial.is_feasible and not is_guarded)
        )
        self._sizes.learn(trial.params, trial.record, trial.miss)
        if is_fault or trial.curve or trial.results:
            self._faults.learn(trial.params, is_fault=is_fault)
        if is_fault and trial.state != "failed":
            return
        if trial.params and (trial.curve or trial.results or trial.record.is_infeasible):
            self._name_sets.add(frozenset(trial.params))
        if trial.curve or trial.results:
            alike = self._shapes.setdefault(frozenset(trial.params), [])
            alike[:] = [*alike, trial.params][-_N_TRIALS_PER_SHAPE:]

    def propose(
        self,
        rng: np.random.Generator,
        number: int,
        fixed: Mapping[str, Any],
        distributions: Mapping[str, BaseDistribution],
    ) -> Proposal:
        """Choose the parameters of a trial.

        Args:
            rng: The source of chance.
            number: The trial's number.
            fixed: Its parameters that are already settled.
            distributions: The ranges that it has asked for so far.
        """
        model, space = self._model, self._model.space
        space.learn(dict.fromkeys(distributions), distributions)
        # Optuna's first trial shows the space one parameter at a time.
        is_whole = self._tried or (len(distributions) > 1 and not fixed)
        if self._build is not None and is_whole and not self._has_drawn_models:
            self._has_drawn_models = True
            for params in map(space.decode, self._active(space.draw(_N_BUILDS_PER_ROUND, rng))):
                if (built := self._build(params)) is not None and built.features:
                    self._sizes.learn(params, built)
                    model.models.append(built.features)

        others = model.alive(number)
        outlook = Outlook.of(model, [one for one in others if one.params])
        # Workers may start together. What an earlier trial may be about to take is left to it.
        begun = [one.params for one in others if one.params or one.number < number]
        ranges = {name: one.distribution for name, one in space.dimensions.items()}
        taken = {key_of(t.params) for t in model.running.values() if t.number != number}
        [settled] = space.encode([fixed])
        if (again := self._second_look(outlook, settled, begun, rng)) is not None:
            return Proposal({**again, **fixed}, ranges)
        acquisition, rows = (
            _Acquisition(model, outlook),
            self._candidates(outlook, len(begun), fixed, rng),
        )
        rows = self._within_constraints(rows, rng) if self._has_missed else rows
        best = _Choice(False, -math.inf, rows[0])
        for n_rounds in range(1, _MAX_ROUNDS + 1):
            rows = np.where(np.isnan(settled), rows, settled)
            best = self._look_through(rows, best, acquisition, fixed, taken, n_rounds)
            # Where no model at all can be built, more rounds would only waste time.
            if best.fits or (self._build is not None and best.merit == -math.inf and n_rounds > 1):
                break
            near = space.mutate(np.tile(best.row, (64, 1)), np.full(64, 1.5 * _REACH), rng)
            rows = np.vstack([near, space.draw(64 * n_rounds, rng)])
        return Proposal({**space.decode(best.row), **fixed}, ranges)

    def _within_constraints(self, rows: Floats, rng: np.random.Generator) -> Floats:
        """Move towards the user's constraints, which no build can check, until some are likely."""
        for _ in range(_MAX_ROUNDS):
            chance = self._sizes.predict(self._active(rows))[1]
            if np.median(chance[best := np.argsort(-chance)[:_N_WEIGHED]]) > 0.5:
                return np.asarray(rows[chance > 0.5])
            parents = rows[np.resize(best, _N_CANDIDATES)]
            moved = self._model.space.mutate(parents, np.full(len(parents), _REACH), rng)
            rows = np.vstack([rows[best], moved])
        return rows

    def _second_look(
        self,
        outlook: Outlook,
        settled: Floats,
        begun: list[Mapping[str, Any]],
        rng: np.random.Generator,
    ) -> dict[str, Any] | None:
        """The parameters of a stopped trial, if one is now worth more than a new candidate."""
        model, space = self._model, self._model.space
        stopped = [one for one in outlook.posterior.trials if model.may_run_again(one)]
        if not stopped or outlook.waits_to_finish:
            return None
        if model.best or outlook.running:
            worth, price = outlook.of_second_looks(stopped), outlook.usual()
        else:
            worth, price = outlook.as_first_result(stopped), 0.0
        for index in np.argsort(-worth)[: (worth > price).sum()]:
            [row] = space.encode([params := stopped[index].params])
            [allowed] = space.allowed(row[None], rng)
            is_other = np.abs(row - [allowed, settled]) > 1e-9 * np.abs(row)
            if not is_other.any() and not any(one.items() <= params.items() for one in begun):
                return space.decode(np.where(np.isnan(row), allowed, row))
        return None

    def _look_through(
        self,
        rows: Floats,
        best: _Choice,
        acquisition: _Acquisition,
        fixed: Mapping[str, Any],
        taken: set[object],
        n_rounds: int,
    ) -> _Choice:
        """Build the worthiest rows, until one that fits is still ahead with its true size."""
        space, active = self._model.space, self._active(rows)
        features, chance = self._sizes.predict(active)
        chance *= self._faults.discount(active)
        is_hard_to_fit = n_rounds > _MAX_ROUNDS // 2
        worth = chance if is_hard_to_fit else acquisition(active, features, chance)
        n_fits = n_misfits = 0
        for index in np.argsort(-worth):
            is_settled = best.fits and (
                worth[index] <= best.merit or n_fits + n_misfits >= _MAX_BUILDS
            )
            if is_settled or n_misfits >= _N_BUILDS_PER_ROUND:
                break
            params, whole = ({**space.decode(one[index]), **fixed} for one in (active, rows))
            if (key := key_of(params)) in taken or self._is_spent(whole):
                continue
            taken.add(key)
            built = self._build(whole) if self._build else Record()
            if built is None:
                self._faults.learn(params, is_fault=True)
                choice = _Choice(False, -math.inf, rows[index])
            elif not built.features:
                choice = _Choice(True, worth[index], rows[index])
            else:
                self._sizes.learn(params, built)
                merit = -max(built.violations.values(), default=0.0)
                if not built.is_infeasible:
                    figures = feature_table([figures_in(built)])
                    [merit] = acquisition(
                        active[[index]], figures, self._faults.discount(active[[index]])
                    )
                choice = _Choice(not built.is_infeasible, merit, rows[index])
            n_fits, n_misfits = n_fits + choice.fits, n_misfits + (not choice.fits)
            best = max(best, choice, key=lambda one: one[:2])
        return best

    def _is_spent(self, params: Mapping[str, Any]) -> bool:
        """Whether a trial with these answers would repeat one, whichever of them it asks for."""
        subsets = (names for names in self._name_sets if names <= params.keys())
        return any(key_of({k: params[k] for k in names}) in self._tried for names in subsets)

    def _active(self, rows: Floats) -> Floats:
        space = self._model.space
        if len(self._shapes) < 2:
            return rows
        seen = space.encode(params for alike in self._shapes.values() for params in alike)
        return without_inactive(rows, seen, space.is_category.tolist())

    def _candidates(
        self, outlook: Outlook, n_begun: int, fixed: Mapping[str, Any], rng: np.random.Generator
    ) -> Floats:
        """Uniform draws, and neighbours of the leading trials of this and earlier searches."""
        model, space, posterior = self._model, self._model.space, outlook.posterior
        weights = posterior.process.source_weights
        believed = (one for one, weight in zip(model.sources, weights, strict=True) if weight > 0.4)
        leaders = [params for source in believed for params in source.leaders(space)]
        # The first three trials share those out, which beats trusting their models further.
        if (n_before := len(model.ended) + n_begun) < min(len(leaders), 3):
            own = leaders[n_before::3]
            # A first trial is asked for one value at a time, and keeps to the one that it began.
            begun = [one for one in own if all(one.get(k, v) == v for k, v in fixed.items())]
            return space.allowed(space.encode(begun or own), rng)
        # The first trial is chosen among few, or every search would open at the same point.
        is_free = not n_before and (model.deadline is None or model.timeline.n_steps)
        draws = space.draw(4 if is_free else _N_CANDIDATES, rng)
        if len(model.ended) >= 3:
            expected = posterior.process.predict_own(np.arange(len(posterior.trials)))[0]
            ranked = (posterior.trials[row] for row in np.argsort(-expected))
            leaders += [one.params for one in ranked if one.curve or one.results][:_N_LEADERS]
            leaders += outlook.front.leaders()
        if not leaders:
            return draws
        parents = space.encode(leaders)
        chosen = parents[rng.integers(len(parents), size=_N_CANDIDATES)]
        reach = _REACH * np.exp(rng.uniform(-1, 0.5, _N_CANDIDATES))
        return np.vstack([draws, space.allowed(parents, rng), space.mutate(chosen, reach, rng)])


class _Acquisition:
    """The worth of new candidates, as if the running trials ended as expected."""

    def __init__(self, model: SearchModel, outlook: Outlook) -> None:
        self._model, self._outlook = model, outlook
        posterior, process = outlook.posterior, outlook.posterior.process
        self._process, self._if_all_finished = (
            process.believing(rows) if len(rows) else process
            for rows in (
                posterior.rows_of(outlook.running),
                np.flatnonzero(np.isnan(posterior.values[:, -1])),
            )
        )

    def __call__(self, rows: Floats, figures: Mapping[str, Floats], chance: Floats) -> Floats:
        """Each one's worth, times its ``chance`` to fit and to run."""
        outlook, points = self._outlook, self._model.points(rows, figures, self._model.quality)
        # Augmented expected improvement. Where only a run's own luck is in doubt, another run
        # teaches nothing, and beside a stopped trial it would be stopped too.
        kernel, (mean, deviation) = self._process.kernel, self._if_all_finished.predict(points)
        luck = math.sqrt(kernel.own_variance + kernel.noise_variance)
        chance = chance * (1 - luck / np.maximum(deviation, luck + 1e-6))
        # Only those that promise most as whole runs are weighed, or cheap long shots would win.
        runs, (bar, share) = (
            outlook.costs.of(points),
            outlook.front.stakes(points, figures, mean, deviation),
        )
        promise = share * expected_improvement(mean, deviation, bar) / runs**0.7
        promise *= chance * outlook.costs.chance_in_time(runs)
        best, worth = np.argsort(-promise)[:_N_WEIGHED], 1e-100 * promise
        of_best = {name: column[best] for name, column in figures.items()}
        worth[best] = chance[best] * outlook.of_new(points.take(best), of_best, self._process)
        return np.asarray(worth)
