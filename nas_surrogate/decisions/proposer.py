"""Chooses the next candidate: the one of greatest expected improvement that fits the limits."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import GaussianProcess, Points, expected_improvement
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.sizes import SizeRegression
from nas_surrogate.decisions.space import key_of, without_inactive
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial

# Candidates: uniform draws, which give way to neighbours of the leading trials as a search goes on.
_N_DRAWS, _N_DRAWS_PER_TRIAL, _N_TRIALS_AT_FULL_DRAWS = 100, 8, 30
_N_LEADERS, _N_NEIGHBOURS, _REACH = 4, 80, 0.2
# The first trials repeat leaders of earlier searches, which beats trusting their models further.
_N_RECOMMENDED = 3
# Building is the slow part. It takes a few builds if the models fit, and rounds of them if not.
_N_FIRST_BUILDS, _MAX_BUILDS, _MAX_MISFITS_PER_ROUND, _MAX_ROUNDS = 8, 3, 8, 8
_N_TRIALS_PER_SHAPE = 16
# Each proposal scales the model's doubt by a random factor, so that some explore more than others.
_OPTIMISM, _LOG_OPTIMISM_SPREAD = 1.15, 0.5
# Half of the later ones look closer. A smooth fit alone follows a trend to the edge of a range, and
# never learns that the peak lies just inside.
_ZOOM, _N_TRIALS_TO_ZOOM = 4.0, 8
_N_SAMPLES = 32
_WORST_SCORE = -2.5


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
        # The latest trials with each set of names, which show what the conditional ones depend on.
        self._shapes: dict[frozenset[str], list[Mapping[str, Any]]] = {}
        self._name_sets: set[frozenset[str]] = set()
        self._n_runs: Counter[object] = Counter()
        self._has_drawn_models = False

    def learn(self, trial: LoggedTrial) -> None:
        """Take in an ended trial."""
        # A trial that was stopped may deserve a second run. One that finished or failed does not.
        may_run_again = trial.state == "pruned" and trial.is_feasible
        self._n_runs[key_of(trial.params)] += 1 if may_run_again else 2
        is_fault = trial.state == "failed" or not (trial.is_feasible or trial.record.is_infeasible)
        self._sizes.learn(trial.params, trial.record, is_fault=is_fault)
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
        if self._build is not None and self._n_runs and not self._has_drawn_models:
            self._has_drawn_models = True
            for params in map(space.decode, self._active(space.draw(_N_FIRST_BUILDS, rng))):
                if (built := self._build(params)) is not None and built.features:
                    self._sizes.learn(params, built)
                    model.models.append(built.features)

        acquisition = _Acquisition(model, number, rng)
        taken = {key_of(t.params) for t in model.running.values() if t.number != number}
        [settled], rows = space.encode([fixed]), self._candidates(acquisition, rng)
        best = _Choice(False, -math.inf, rows[0])
        for n_rounds in range(1, _MAX_ROUNDS + 1):
            rows = np.where(np.isnan(settled), rows, settled)
            best = self._look_through(rows, best, acquisition, fixed, taken, n_rounds)
            # Where no model at all can be built, more rounds would only waste time.
            if best.fits or (self._build is not None and best.merit == -math.inf and n_rounds > 1):
                break
            near = space.mutate(np.tile(best.row, (64, 1)), np.full(64, 1.5 * _REACH), rng)
            rows = np.vstack([near, space.draw(64 * n_rounds, rng)])
        ranges = {name: one.distribution for name, one in space.dimensions.items()}
        return Proposal({**space.decode(best.row), **fixed}, ranges)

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
        is_hard_to_fit = n_rounds > _MAX_ROUNDS // 2
        worth = chance if is_hard_to_fit else acquisition(active, features) * chance
        n_fits = n_misfits = 0
        for index in np.argsort(-worth):
            is_settled = best.fits and (
                worth[index] <= best.merit or n_fits + n_misfits >= _MAX_BUILDS
            )
            if is_settled or n_misfits >= _MAX_MISFITS_PER_ROUND:
                break
            params, whole = ({**space.decode(one[index]), **fixed} for one in (active, rows))
            if (key := key_of(params)) in taken or self._is_spent(whole):
                continue
            taken.add(key)
            built = self._build(whole) if self._build else Record()
            if built is None:
                self._sizes.learn(params, Record(), is_fault=True)
                choice = _Choice(False, -math.inf, rows[index])
            elif not built.features:
                choice = _Choice(True, worth[index], rows[index])
            else:
                self._sizes.learn(params, built)
                merit = -max(built.violations.values(), default=0.0)
                if not built.is_infeasible:
                    merit = acquisition(active[[index]], feature_table([built.features]))[0]
                choice = _Choice(not built.is_infeasible, merit, rows[index])
            n_fits, n_misfits = n_fits + choice.fits, n_misfits + (not choice.fits)
            best = max(best, choice, key=lambda one: one[:2])
        return best

    def _is_spent(self, params: Mapping[str, Any]) -> bool:
        """Whether a trial with these answers would repeat one, whichever of them it asks for."""
        subsets = (names for names in self._name_sets if names <= params.keys())
        return any(self._n_runs[key_of({k: params[k] for k in names})] >= 2 for names in subsets)

    def _active(self, rows: Floats) -> Floats:
        space = self._model.space
        if len(self._shapes) < 2:
            return rows
        seen = space.encode(params for alike in self._shapes.values() for params in alike)
        return without_inactive(rows, seen, space.is_category.tolist())

    def _candidates(self, acquisition: _Acquisition, rng: np.random.Generator) -> Floats:
        """Uniform draws, and neighbours of the leading trials of this and earlier searches."""
        model, space = self._model, self._model.space
        n_trials = len(model.ended) + 1
        # The first trial shows its parameters one by one, too few to judge a source by.
        sources = model.prior.believed if model.ended else model.sources
        recommended = [params for source in sources for params in source.leaders]
        if recommended and n_trials <= _N_RECOMMENDED:
            return space.allowed(space.encode(recommended), rng)
        # At first the choice is among few, since the prior's very best is always the same corner.
        n_late = _N_DRAWS * min(1, _N_TRIALS_AT_FULL_DRAWS / n_trials) ** 2
        draws = space.draw(min(_N_DRAWS_PER_TRIAL * n_trials, max(int(n_late), 4)), rng)
        leaders = acquisition.leaders(_N_LEADERS) if n_trials >= _N_LEADERS else []
        leaders += recommended
        if not leaders:
            return draws
        parents = space.encode(leaders)
        chosen = parents[rng.integers(len(parents), size=_N_NEIGHBOURS)]
        reach = _REACH * np.exp(rng.uniform(-1, 0.5, _N_NEIGHBOURS))
        return np.vstack([draws, space.allowed(parents, rng), space.mutate(chosen, reach, rng)])


class _Acquisition:
    """Expected improvement at the end of a run, as if the running trials ended as expected.

    With several objectives it is that of a Chebyshev scalarisation with random weights.
    """

    def __init__(self, model: SearchModel, number: int, rng: np.random.Generator) -> None:
        self._model = model
        n_objectives = len(model.signs)
        zoom = _ZOOM if rng.random() < 0.5 and len(model.ended) >= _N_TRIALS_TO_ZOOM else 1.0
        self._posteriors = [model.posterior((), k, zoom) for k in range(n_objectives)]
        first = self._posteriors[0]
        running = first.rows_of(
            t for t in model.running.values() if t.number != number and t.params
        )
        self._processes = [
            one.process.believing(running) if len(running) else one.process
            for one in self._posteriors
        ]
        self._optimism = _OPTIMISM * np.exp(_LOG_OPTIMISM_SPREAD * rng.standard_normal())
        self._weights = rng.dirichlet(np.ones(n_objectives)).clip(0.02)
        self._noise = rng.standard_normal((n_objectives, _N_SAMPLES, 1))
        rows = np.arange(len(first.trials))
        expected = np.array([one.process.predict_own(rows)[0] for one in self._posteriors])
        self._standing = self._scalarised(expected)
        counts = ~np.isnan(first.values[:, -1])
        counts[running] = True
        if not counts.any():
            counts[:] = ~np.isnan(first.values).all(axis=1)
        self._best = float(self._standing[counts].max(initial=0.0))

    def __call__(self, rows: Floats, features: Mapping[str, Floats]) -> Floats:
        points = [self._model.points(rows, features, k) for k in range(len(self._processes))]
        beliefs = [one.predict(own) for one, own in zip(self._processes, points, strict=True)]
        if len(beliefs) == 1:
            [(mean, deviation)] = beliefs
            gain = expected_improvement(mean, self._optimism * deviation, self._best)
            return gain * self._novelty(points[0])
        means, deviations = np.array(beliefs).transpose(1, 0, 2)[:, :, None]
        leads = self._scalarised(means + deviations * self._noise) - self._best
        return np.asarray(np.logaddexp(0, 20 * leads).mean(axis=0) / 20)

    def leaders(self, count: int) -> list[Mapping[str, Any]]:
        """The parameters of the trained trials that are expected to end best."""
        trials = self._posteriors[0].trials
        ranked = (trials[row] for row in np.argsort(-self._standing))
        return [trial.params for trial in ranked if trial.curve or trial.results][:count]

    @functools.cached_property
    def _as_if_all_finished(self) -> GaussianProcess:
        values, process = self._posteriors[0].values, self._posteriors[0].process
        unfinished = np.flatnonzero(np.isnan(values[:, -1]) & ~np.isnan(values).all(axis=1))
        return process.believing(unfinished) if len(unfinished) else self._processes[0]

    def _novelty(self, points: Points) -> Floats:
        """The factor of augmented expected improvement, from 0 to 1.

        Where only a run's own luck is in doubt, another run teaches nothing, and beside a stopped
        trial it would be stopped too. Without this, a search repeats its leaders.
        """
        process = self._as_if_all_finished
        luck = math.sqrt(process.kernel.own_variance + process.kernel.noise_variance)
        return np.square(1 - luck / np.maximum(process.predict(points)[1], luck + 1e-6))

    def _scalarised(self, scores: Floats) -> Floats:
        if len(scores) == 1:
            return np.asarray(scores[0])
        weights = self._weights.reshape(-1, *[1] * (scores.ndim - 1))
        ratios = (scores - _WORST_SCORE) * (weights.min() / weights)
        return np.asarray(ratios.min(axis=0) + 0.05 * ratios.mean(axis=0))
