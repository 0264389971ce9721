"""The model of one search: its trials, and what they and the prior say of any candidate's end."""

from __future__ import annotations

import dataclasses
import math
from bisect import insort
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import GaussianProcess, Kernel, Observations, Points
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.prior import (
    FeatureColumns,
    Prior,
    Source,
    feature_table,
)
from nas_surrogate.decisions.scores import standard_scores
from nas_surrogate.decisions.space import Space
from nas_surrogate.decisions.timeline import Timeline
from nas_surrogate.logs.record import Forecast
from nas_surrogate.logs.trial import LoggedTrial

_T = TypeVar("_T")

# Bounds on the work of one decision, however long the search.
_N_LEADING = 32
_N_OTHERS = 32
_N_RUNNING = 48
_N_SCALE_MODELS = 64
_FIRST_ADAPTATION = 8
_ADAPTATION_RATIO = 1.3
# The deviations each way that held for 90% of stopped trials. A normal error would need 1.645.
_Z_90 = 2.3
_N_RUNGS_BACK = 3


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
        is_known = ~np.isnan(values)
        rows = np.flatnonzero(is_known.any(axis=1))
        self.scores = np.full(values.shape, math.nan)
        self._finals = np.empty((2, 0))
        if len(rows):
            filled, self.scores[rows] = standard_scores(values[rows])
            self._finals = np.sort([self.scores[rows, -1], filled[:, -1]], axis=1)
        # A curve is told by where it is and where it was some rungs before, which gives its slope.
        last = len(rungs) - 1 - is_known[rows, ::-1].argmax(axis=1)
        earlier = np.maximum(last - _N_RUNGS_BACK, 0)
        has_two = (earlier < last) & is_known[rows, earlier]
        rows, columns = np.append(rows, rows[has_two]), np.append(last, earlier[has_two])
        seen = Observations(rows, columns, self.scores[rows, columns])
        self.process = GaussianProcess(kernel, points, np.log(rungs[-1] / np.array(rungs)), seen)

    def rows_of(self, trials: Iterable[LoggedTrial]) -> np.ndarray[Any, np.dtype[np.intp]]:
        """The rows of those of ``trials`` that it holds."""
        rows = (self._rows.get(trial.number) for trial in trials)
        return np.array([row for row in rows if row is not None], dtype=np.intp)

    @property
    def final_scores(self) -> Floats:
        """Those of the finished trials."""
        return self.scores[~np.isnan(self.values[:, -1]), -1]

    @property
    def best_score(self) -> float:
        """That of the best finished trial, or -inf."""
        return float(self.final_scores.max(initial=-math.inf))

    def forecast(self, mean: float, deviation: float, sign: int) -> Forecast | None:
        """A final score and its 90% interval in the metric's units, once trials set a scale."""
        scores, values = self._finals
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

    Attributes:
        ended: The feasible trials that ended after some training, in order of number.
        running: The feasible trials that have not ended, by number.
        best: The finished trial that is best on the first objective.
        models: The features of the first models seen, which set the scale of sizes.
    """

    def __init__(
        self, options: Options, signs: Sequence[int], sources: Sequence[Source] = ()
    ) -> None:
        self.options, self.signs, self.sources = options, signs, sources
        self.space = Space()
        self.timeline = Timeline(options.max_steps, options.align, dict(options.columns))
        self.ended: list[LoggedTrial] = []
        self.running: dict[int, LoggedTrial] = {}
        self.best: LoggedTrial | None = None
        self.models: list[Mapping[str, float]] = []
        self._ranked: list[LoggedTrial] = []
        self._fixed: dict[str, Any] = {}
        self._modelled: set[int] = set()
        self._kept: dict[object, tuple[object, object]] = {}

    def update(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its running self. An ended trial is given only once."""
        before = self.running.pop(trial.number, None)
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
        elif trial.curve or trial.results:
            insort(self.ended, trial, key=lambda one: one.number)
            insort(self._ranked, trial, key=self._rank)
            self.best = self._ranked[0] if self._ranked[0].results else None

    @property
    def prior(self) -> Prior:
        """The prior, as scaled to what is known of the space."""
        options, n_steps = self.options, self.timeline.n_steps
        n_models = 2 ** len(self.models).bit_length() // 2
        columns = {**self._fixed, **options.columns}
        return self._keep(
            "prior",
            (self.space.version, n_models, n_steps, len(self._fixed)),
            lambda: Prior(
                options.knowledge,
                options.default_share,
                self.sources,
                columns,
                self.space,
                self.models[:n_models],
                n_steps,
            ),
        )

    @property
    def evidence(self) -> list[LoggedTrial]:
        """The ended trials that it is fitted to, which are all of them in a short search."""
        ranked, ended = self._ranked, self.ended
        return self._keep("evidence", len(ended), lambda: self._choose(ranked, ended))

    def posterior(
        self, extra: Sequence[LoggedTrial] = (), objective: int = 0, zoom: float = 1.0
    ) -> Posterior:
        """Fit to the ended, running and ``extra`` trials. ``zoom`` divides the length scales."""
        running = sorted(self.running.values(), key=lambda one: one.number)[-_N_RUNNING:]
        trials = {one.number: one for one in (*self.evidence, *running, *extra)}
        kernel = self._kernel(objective)
        if zoom != 1:
            kernel = dataclasses.replace(kernel, scales=kernel.scales / zoom)
        return self._fit(list(trials.values()), kernel, objective)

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

    def _choose(
        self, ranked: Sequence[LoggedTrial], ended: Sequence[LoggedTrial]
    ) -> list[LoggedTrial]:
        """The leading trials, the latest, and others spread over the whole search."""
        if len(ended) <= _N_LEADING + _N_OTHERS:
            return list(ended)
        spread = np.linspace(0, len(ended) - 1, _N_OTHERS).astype(int)
        chosen = [*ranked[:_N_LEADING], *ended[-_N_OTHERS // 2 :], *(ended[i] for i in spread)]
        return list({trial.number: trial for trial in chosen}.values())

    def _kernel(self, objective: int) -> Kernel:
        """Adapted each time that the search has grown by a share, which keeps the cost flat."""
        prior = self.prior
        if len(self.ended) < _FIRST_ADAPTATION:
            return prior.kernel
        n_growths = int(math.log(len(self.ended) / _FIRST_ADAPTATION, _ADAPTATION_RATIO) + 1e-9)

        def adapt() -> Kernel:
            ended = self.ended[: math.ceil(_FIRST_ADAPTATION * _ADAPTATION_RATIO**n_growths)]
            trials = self._choose(sorted(ended, key=self._rank), ended)
            return self._fit(trials, prior.kernel, objective).process.adapted_kernel()

        return self._keep(("kernel", objective), (n_growths, prior, self.timeline.version), adapt)

    def _fit(self, trials: Sequence[LoggedTrial], kernel: Kernel, objective: int) -> Posterior:
        values = self._curves(trials)
        finished = [row for row, trial in enumerate(trials) if trial.results]
        results = np.array([self.result_of(trials[row], objective) for row in finished])
        if objective:  # Curves belong to the first.
            values[:] = math.nan
        values[finished, -1] = _on_scale_of(values[finished, -1], results)
        points = self._for_objective(self._points(trials), objective)
        return Posterior(trials, values, points, self.timeline.rungs, kernel)

    def _for_objective(self, points: Points, objective: int) -> Points:
        """The prior is about quality. Of several objectives, that is the first to be maximised."""
        if objective == max(range(len(self.signs)), key=self.signs.__getitem__):
            return points
        return Points(points.inputs, 2 * points.terms, 0 * points.mean, 0 * points.advice)

    def _curves(self, trials: Sequence[LoggedTrial]) -> Floats:
        timeline = self.timeline
        rows = self._by_trial(
            "curves",
            timeline.version,
            trials,
            lambda trial: (len(trial.curve), trial.state),
            lambda new: [timeline.at_rungs(trial, self.signs[0]) for trial in new],
        )
        return np.array(rows).reshape(len(trials), len(timeline.rungs))

    def _points(self, trials: Sequence[LoggedTrial]) -> Points:
        prior = self.prior

        def points_of(new: Sequence[LoggedTrial]) -> Points:
            rows = self.space.encode(trial.params for trial in new)
            return prior.points(rows, feature_table([trial.features for trial in new]))

        empty = self._keep("no points", prior, lambda: points_of(()))
        rows = self._by_trial(
            "points",
            prior,
            trials,
            lambda trial: (len(trial.params), len(trial.features)),
            lambda new: np.hstack(points_of(new)),
        )
        if not rows:
            return empty
        ends = np.cumsum([part.shape[1] for part in empty[:-1]])
        return Points(*np.split(np.array(rows), ends, axis=1))

    def _by_trial(
        self,
        name: str,
        version: object,
        trials: Sequence[LoggedTrial],
        stamp: Callable[[LoggedTrial], object],
        compute: Callable[[Sequence[LoggedTrial]], Iterable[Floats]],
    ) -> list[Floats]:
        """A row for each trial, computed again only if its stamp or the version changes."""
        known: dict[int, tuple[object, Floats]] = self._keep(name, version, dict)
        new = [t for t in trials if t.number not in known or known[t.number][0] != stamp(t)]
        if new:
            known.update(
                (t.number, (stamp(t), row)) for t, row in zip(new, compute(new), strict=True)
            )
        return [known[trial.number][1] for trial in trials]

    def _keep(self, name: object, version: object, make: Callable[[], _T]) -> _T:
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
