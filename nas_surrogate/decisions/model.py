"""The model of one search: its trials, and what they and the prior say of any candidate's end."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any, TypeVar, cast

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import (
    Belief,
    GaussianProcess,
    Indices,
    Kernel,
    Observations,
    Points,
)
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.prior import (
    FeatureColumns,
    Prior,
    Source,
    feature_table,
)
from nas_surrogate.decisions.scores import Scores, standard_scores
from nas_surrogate.decisions.space import Space, key_of
from nas_surrogate.decisions.timeline import Timeline
from nas_surrogate.logs.record import Forecast
from nas_surrogate.logs.trial import LoggedTrial

_T = TypeVar("_T")

# Bounds on the work of one decision, however long the search.
_N_LEADING = _N_OTHERS = 32
_N_RUNNING = 48
_N_SCALE_MODELS = 64
_FIRST_ADAPTATION, _ADAPTATION_RATIO = 8, 1.3
# The deviations each way that held for 90% of stopped trials. A normal error would need 1.645.
_Z_90 = 2.3


def _telling_rungs(values: Floats) -> tuple[Indices, Indices]:
    """The rows and columns that stand for curves: where each is, and where it was three before."""
    is_known = ~np.isnan(values)
    rows = np.flatnonzero(is_known.any(axis=1))
    last = values.shape[1] - 1 - is_known[rows, ::-1].argmax(axis=1)
    earlier = np.maximum(last - 3, is_known[rows].argmax(axis=1))
    has_two = (earlier < last) & is_known[rows, earlier]
    return np.append(rows, rows[has_two]), np.append(last, earlier[has_two])


class Posterior:
    """The Gaussian process fitted to some trials, on one objective.

    Attributes:
        trials: Those trials, which the rows of the process follow.
        values: Their values at each rung, with greater as better, and NaN where not reached.
        scores: The standard scores of those, imputed ones included.
    """

    def __init__(
        self,
        trials: Sequence[LoggedTrial],
        values: Floats,
        points: Points,
        rungs: Sequence[int],
        kernel: Kernel,
    ) -> None:
        self.trials, self.values = trials, values
        self._rows = {trial.number: row for row, trial in enumerate(trials)}
        rows = np.flatnonzero(~np.isnan(values).all(axis=1))
        self.scores = np.full(values.shape, math.nan)
        self._scale = Scores(values[rows], self.scores[rows])
        if len(rows):
            self._scale = standard_scores(values[rows])
            self.scores[rows] = self._scale.scores[: len(rows)]
        seen = _telling_rungs(values)
        ages = np.log(rungs[-1] / np.array(rungs))
        self.process = GaussianProcess(kernel, points, ages, Observations(*seen, self.scores[seen]))

    @cached_property
    def by_results(self) -> GaussianProcess:
        """The process if early reports say nothing, as where the best runs start slowest."""
        process, rows = self.process, np.flatnonzero(~np.isnan(self.values[:, -1]))
        seen = Observations(np.arange(len(rows)), 0 * rows, self.scores[rows, -1])
        return GaussianProcess(process.kernel, process.points.take(rows), np.zeros(1), seen)

    def given(self, belief: Belief, values: Floats) -> Belief:
        """The belief in a trial that it does not hold, once that has these values at the rungs."""
        columns = _telling_rungs(values[None])[1]
        return belief.given(columns, np.array([self._scale.of(k, values[k]) for k in columns]))

    def rows_of(self, trials: Iterable[LoggedTrial]) -> Indices:
        """The rows of those of ``trials`` that it holds."""
        rows = (self._rows.get(trial.number) for trial in trials)
        return np.array([row for row in rows if row is not None], dtype=np.intp)

    @property
    def final_scores(self) -> Floats:
        """Those of the finished trials."""
        return self.scores[~np.isnan(self.values[:, -1]), -1]

    @cached_property
    def best_score(self) -> float:
        """That of the best finished trial, or -inf."""
        return float(self.final_scores.max(initial=-math.inf))

    def forecast(self, mean: float, deviation: float, sign: int) -> Forecast | None:
        """A final score and its 90% interval in the metric's units, once trials set a scale."""
        values, scores = self._scale.in_order[-1]
        if len(scores) < 3 or self.best_score == -math.inf or scores[0] == scores[-1]:
            return None
        wanted = mean + deviation * np.array([-_Z_90, 0, _Z_90])
        upper = int(0.7 * (len(scores) - 1))
        slope = (values[-1] - values[upper]) / (scores[-1] - scores[upper] + 1e-9)
        found = sign * (np.interp(wanted, scores, values) + slope * (wanted - scores[-1]).clip(0))
        # Values that look like shares, percentages or losses stay within what those can be.
        seen = sign * self.values[np.isfinite(self.values)]
        if seen.size and seen.min() >= 0:
            is_share = sign > 0 and seen.max() <= 100
            found = found.clip(0, (1 if seen.max() <= 1 else 100) if is_share else math.inf)
        return Forecast(*sorted(found.tolist()))


class SearchModel:
    """What a search has shown so far. It follows from the options and the trials alone.

    Args:
        options: What the user chose.
        signs: For each objective, 1 if it is maximised and -1 if it is minimised.
        sources: The knowledge that the user brought.
        trials: Those to begin with.

    Attributes:
        ended: The feasible trials that ended after some training, in order of number.
        candidates: The same, with those that the gate rejected.
        running: The feasible trials that have not ended, by number.
        best: The finished trial that is best on the first objective.
        models: The features of the first models seen, which set the scale of sizes.
        n_trials: How many it has heard of, whatever became of them.
        deadline: The Unix time by which the search is to end, if it has a time budget.
        n_trials_left: How many more trials may follow the present one.
    """

    def __init__(
        self,
        options: Options,
        signs: Sequence[int],
        sources: Sequence[Source] = (),
        trials: Iterable[LoggedTrial] = (),
    ) -> None:
        self.options, self.signs, self.sources = options, signs, sources
        self.space = Space()
        self.timeline = Timeline(options.max_steps, options.align, options.columns, signs[0])
        self.deadline: float | None = None
        self.n_trials_left = math.inf
        self.ended: list[LoggedTrial] = []
        self.candidates: list[LoggedTrial] = []
        self.running: dict[int, LoggedTrial] = {}
        self.best: LoggedTrial | None = None
        self.models: list[Mapping[str, float]] = []
        self._ranked: list[LoggedTrial] = []
        self._runs: dict[object, list[LoggedTrial]] = {}
        self._superseded: set[int] = set()
        # For each running trial, the search's size when it was last heard from.
        self._last_heard: dict[int, int] = {}
        self.n_trials, self._last_trained = 0, -1
        self._fixed: dict[str, Any] = {}
        self._modelled: set[int] = set()
        self._kept: dict[object, tuple[object, object]] = {}
        for trial in trials:
            self.update(trial)

    def update(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its running self. An ended trial is given only once."""
        before = self.running.pop(trial.number, None)
        self.n_trials = max(self.n_trials, trial.number + 1)
        if before is None or len(before.curve) != len(trial.curve):
            self._last_heard[trial.number] = self.n_trials
        if trial.state != "running":
            self._last_heard.pop(trial.number)
            self._last_trained = max(self._last_trained, trial.number if trial.curve else -1)
        if before is None or len(before.params) != len(trial.params):
            self.space.learn(trial.params, trial.distributions)
        self._fixed = self._fixed or dict(trial.record.optimizer)
        if (
            trial.features
            and len(self.models) < _N_SCALE_MODELS
            and trial.number not in self._modelled
        ):
            self._modelled.add(trial.number)
            self.models.append(trial.features)
        if not trial.is_feasible:
            return
        self.timeline.learn(trial)
        if trial.state == "running":
            self.running[trial.number] = trial
        elif trial.curve or trial.results or trial.record.gate == "rejected":
            insort(self.candidates, trial, key=lambda one: one.number)
        if trial.state != "running" and (trial.curve or trial.results):
            insort(self.ended, trial, key=lambda one: one.number)
            insort(self._ranked, trial, key=self._rank)
            self.best = self._ranked[0] if self._ranked[0].results else None
            if (first := self.first_look(trial)) is not None:
                self._superseded.add(first.number)
            self._runs.setdefault(key_of(trial.params), []).append(trial)

    def alive(self, but: int = -1) -> list[LoggedTrial]:
        """The other running trials, less those that were silent for the whole of a later trial."""
        heard = (n for n in sorted(self.running) if self._last_heard[n] > self._last_trained)
        return [self.running[number] for number in heard if number != but][-_N_RUNNING:]

    def first_look(self, trial: LoggedTrial) -> LoggedTrial | None:
        """The stopped trial that this one runs again, if it is a second look."""
        runs = self._runs.get(key_of(trial.params), []) if trial.params else []
        is_again = len(runs) == 1 and not runs[0].results and runs[0].number < trial.number
        return runs[0] if is_again else None

    def may_run_again(self, trial: LoggedTrial) -> bool:
        """Whether it has had no second look since we stopped it. Another pruner would again."""
        is_stopped = trial.state == "pruned" and trial.decision.startswith("stopped")
        return is_stopped and len(self._runs.get(key_of(trial.params), ())) == 1

    @property
    def prior(self) -> Prior:
        """The prior, as scaled to what is known of the space."""
        options, n_steps = self.options, self.timeline.n_steps
        # Counts are rounded down to a power of two, so that it is seldom made again.
        n_ended = len(self.ended) * any(source.is_search for source in self.sources)
        n_models, n_ended = (2 ** n.bit_length() // 2 for n in (len(self.models), n_ended))
        version = self.space.version, n_models, n_ended, n_steps, len(self._fixed)
        columns = {**self._fixed, **options.columns}
        return self.keep(
            "prior",
            (*version, self.timeline.has_curves),
            lambda: Prior(
                options.knowledge,
                options.default_share,
                self.sources,
                columns,
                self.space,
                self.models[:n_models],
                n_steps,
                n_ended,
            ),
        )

    def evidence(self, n_ended: int | None = None) -> list[LoggedTrial]:
        """What it is fitted to, among that many first ended trials: all, in a short search."""
        ended = self.ended[:n_ended]
        if len(ended) > _N_LEADING + _N_OTHERS:
            # The leading trials, the latest, and others spread over the whole search.
            leading = (one for one in self._ranked if one.number <= ended[-1].number)
            spread = np.linspace(0, len(ended) - 1, _N_OTHERS).astype(int)
            chosen = [*islice(leading, _N_LEADING), *ended[-_N_OTHERS // 2 :]]
            ended = list({t.number: t for t in (*chosen, *(ended[i] for i in spread))}.values())
        return [one for one in ended if one.number not in self._superseded]

    def posterior(self, extra: Sequence[LoggedTrial] = (), objective: int = 0) -> Posterior:
        """Fit to the ended, running and ``extra`` trials."""
        return self.fit([*self.evidence(), *self.alive(), *extra], objective)

    def fit(self, trials: Iterable[LoggedTrial], objective: int) -> Posterior:
        """Fit to these trials alone."""
        distinct = {one.number: one for one in trials}
        return self._fit([*distinct.values()], self._kernel(objective), objective)

    @property
    def quality(self) -> int:
        """The objective that the prior is about: that of the curves, or the first to maximise."""
        has_curves = self.timeline.has_curves
        return 0 if has_curves else max(range(len(self.signs)), key=self.signs.__getitem__)

    def points(self, rows: Floats, features: FeatureColumns, objective: int = 0) -> Points:
        """The points of candidates that are not trials yet."""
        return self._for_objective(self.prior.points(rows, features), objective)

    def result_of(self, trial: LoggedTrial, objective: int = 0) -> float:
        """A finished trial's result with greater as better, or -inf if it is not finite."""
        value = list(trial.results.values())[objective]
        return self.signs[objective] * value if math.isfinite(value) else -math.inf

    def at_rungs(self, trial: LoggedTrial) -> Floats:
        """Its curve, as :meth:`Timeline.at_rungs` reads it."""
        return self._curves([trial])[0]

    def _rank(self, trial: LoggedTrial) -> tuple[float, float, int]:
        """Finished trials by result, then the others by how far they came and where they stood."""
        if trial.results:
            return -math.inf, -self.result_of(trial), trial.number
        last = self.signs[0] * trial.curve[max(trial.curve)]
        return -len(trial.curve), -last if math.isfinite(last) else math.inf, trial.number

    def _kernel(self, objective: int) -> Kernel:
        """Adapted each time that the search has grown by a share, which keeps the cost flat."""
        prior = self.prior
        if len(self.ended) < _FIRST_ADAPTATION:
            return prior.kernel
        n_growths = int(math.log(len(self.ended) / _FIRST_ADAPTATION, _ADAPTATION_RATIO) + 1e-9)

        def adapt() -> Kernel:
            trials = self.evidence(math.ceil(_FIRST_ADAPTATION * _ADAPTATION_RATIO**n_growths))
            return self._fit(trials, prior.kernel, objective).process.adapted_kernel()

        return self.keep(("kernel", objective), (n_growths, prior, self.timeline.version), adapt)

    def _fit(self, trials: Sequence[LoggedTrial], kernel: Kernel, objective: int) -> Posterior:
        values = self._curves(trials)
        finished = [row for row, trial in enumerate(trials) if trial.results]
        results = np.array([self.result_of(trials[row], objective) for row in finished])
        if objective:  # Curves belong to the first.
            values[:] = math.nan
        values[finished, -1] = _on_scale_of(values[finished, -1], results)
        points = self._for_objective(self.points_of(trials), objective)
        return Posterior(trials, values, points, self.timeline.rungs, kernel)

    def _for_objective(self, points: Points, objective: int) -> Points:
        if objective == self.quality:
            return points
        return points._replace(
            terms=2 * points.terms, mean=0 * points.mean, advice=0 * points.advice
        )

    def _curves(self, trials: Sequence[LoggedTrial]) -> Floats:
        timeline = self.timeline
        rows = self._by_trial(
            "curves",
            timeline.version,
            trials,
            lambda trial: (len(trial.curve), trial.state),
            lambda new: [timeline.at_rungs(trial) for trial in new],
        )
        return np.array(rows).reshape(len(trials), len(timeline.rungs))

    def shares_done(self, ended: Sequence[LoggedTrial]) -> list[float]:
        """How much of its run each ended trial made."""
        timeline = self.timeline
        return self._by_trial(
            "shares", timeline.version, ended, id, lambda new: map(timeline.share_done, new)
        )

    def points_of(self, trials: Sequence[LoggedTrial]) -> Points:
        """The points of trials."""
        prior = self.prior

        def points_of(new: Sequence[LoggedTrial]) -> Points:
            rows = self.space.encode(trial.params for trial in new)
            for row, trial in zip(rows, new, strict=True):
                if trial.results and not trial.curve and self.timeline.has_curves:
                    row[:] = self.space.completed(trial.params)
            return prior.points(rows, feature_table([trial.features for trial in new]))

        empty = self.keep("no points", prior, lambda: points_of(()))
        rows = self._by_trial(
            "points",
            prior,
            trials,
            lambda trial: (
                len(trial.params),
                len(trial.features),
                trial.results and not trial.curve,
            ),
            lambda new: np.hstack(points_of(new)),
        )
        if not rows:
            return empty
        table, ends = np.array(rows), accumulate((part.shape[1] for part in empty), initial=0)
        return Points(*(table[:, start:end] for start, end in pairwise(ends)))

    def _by_trial(
        self,
        name: str,
        version: object,
        trials: Sequence[LoggedTrial],
        stamp: Callable[[LoggedTrial], object],
        compute: Callable[[Sequence[LoggedTrial]], Iterable[_T]],
    ) -> list[_T]:
        """A row for each trial, computed again only if its stamp or the version changes."""
        known: dict[int, tuple[object, _T]] = self.keep(name, version, dict)
        new = [t for t in trials if t.number not in known or known[t.number][0] != stamp(t)]
        if new:
            known.update(
                (t.number, (stamp(t), row)) for t, row in zip(new, compute(new), strict=True)
            )
        return [known[trial.number][1] for trial in trials]

    def keep(self, name: object, version: object, make: Callable[[], _T]) -> _T:
        """What ``make`` gives, made again only when the version changes."""
        if name not in self._kept or self._kept[name][0] != version:
            self._kept[name] = (version, make())
        return cast(_T, self._kept[name][1])


def _on_scale_of(reports: Floats, results: Floats) -> Floats:
    """Results, moved to the scale of their last reports, as a trial may return another metric."""
    both = np.isfinite(reports) & np.isfinite(results)
    if not both.any() or (reports[both] == results[both]).all():
        return results
    spreads = reports[both].std(), results[both].std()
    slope = spreads[0] / spreads[1] if min(spreads) > 0 else 1.0
    return reports[both].mean() + slope * (results - results[both].mean())
