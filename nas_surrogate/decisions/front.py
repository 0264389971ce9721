"""The result that a trial has to beat: the best, or that of the models that are no dearer.

With several objectives, a search is as good as its best result within each of many limits on the
other objectives, which measures the front's hypervolume.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import Points, chance_above, expected_improvement
from nas_surrogate.decisions.model import Posterior, SearchModel
from nas_surrogate.decisions.prior import FeatureColumns, feature_table
from nas_surrogate.decisions.regression import Regression
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial

_N_LIMITS = 32
# The score of having no result within a limit.
_NOTHING = -1.5


def figures_in(record: Record) -> dict[str, float]:
    """All that the gate knows of a model."""
    return {**{key: one.value for key, one in record.figures.items()}, **record.features}


def figures_of(trials: Sequence[LoggedTrial]) -> dict[str, Floats]:
    """The same for some trials, as columns."""
    return feature_table([{**figures_in(one.record), **one.features} for one in trials])


def figure_of(model: SearchModel, objective: int) -> str | None:
    """The name of the gate's figure that an objective is, in any unit, or None."""
    finished = [one for one in model.evidence() if one.results]
    results = np.array([[*one.results.values()][objective] for one in finished])
    return next((k for k, values in figures_of(finished).items() if unit_of(results, values)), None)


def unit_of(results: Floats, values: Floats) -> float | None:
    """The factor that turns a figure's values into these results, but for a few penalties."""
    with np.errstate(all="ignore"):
        ratios = results / values
        # One model cannot show a unit.
        unit = float(np.median(ratios)) if np.ptp(values) > 0 else 1.0
    is_match = 0 < unit < math.inf and np.isclose(ratios, unit, 1e-3, atol=0).mean() >= 0.8
    return unit if is_match else None


class _OtherObjective:
    """Foresees an objective that has no curve, with less as better."""

    def __init__(self, model: SearchModel, objective: int, finished: Sequence[LoggedTrial]) -> None:
        self._sign, self._figure = model.signs[objective], figure_of(model, objective)
        values = np.array([[*one.results.values()][objective] for one in finished])
        if self._figure:
            values = figures_of(finished)[self._figure]
        with np.errstate(invalid="ignore"):
            values = -self._sign * (np.log(values) if (values > 0).all() else values)
        self.known = np.where(np.isfinite(values), values, math.inf)
        values = np.minimum(self.known, self.known[np.isfinite(values)].max(initial=-1e30))
        self._mean, self._spread = values.mean(), values.std() or 1.0
        kernel, targets = model.prior.kernel, (values[:, None] - self._mean) / self._spread
        inputs = _inputs(model.points_of(finished))
        self._regression = Regression(kernel, kernel.is_category, inputs, targets, 0.03)
        self._error = math.hypot(self._regression.errors[0], 2 / len(values)) * self._spread

    def __call__(self, points: Points, figures: FeatureColumns) -> tuple[Floats, Floats]:
        """Each one's value and the error in that."""
        forecast = self._mean + self._spread * self._regression.predict(_inputs(points))[:, 0]
        given = figures.get(self._figure or "", np.full(len(forecast), math.nan))
        exact = -self._sign * np.log(np.maximum(given, 1e-30))
        is_given = ~np.isnan(given)
        return np.where(is_given, exact, forecast), np.where(is_given, 1e-6, self._error)


def _inputs(points: Points) -> Floats:
    """The model's size, which is the last input, is likelier to matter than any parameter."""
    return np.column_stack([points.inputs, 4 * (points.inputs[:, -1] - 0.5)])


class Front:
    """The trials that set the standard.

    Args:
        model: The search.
        posterior: Its fit, on the objective that is about quality.
        rivals: Unfinished trials that are to count as if they ended as expected.
    """

    def __init__(
        self, model: SearchModel, posterior: Posterior, rivals: Sequence[LoggedTrial] = ()
    ) -> None:
        finished = [one for one in posterior.trials if one.results]
        self._trials = [*finished, *rivals]
        self._scores = posterior.scores[posterior.rows_of(finished), -1]
        if rivals:
            expected = posterior.process.predict_own(posterior.rows_of(rivals))[0]
            self._scores = np.append(self._scores, expected)
        others = (k for k in range(len(model.signs)) if k != model.quality and finished)
        self._others = [_OtherObjective(model, k, finished) for k in others]
        self._places = np.empty((len(self._trials), 0))
        if self._others:
            trials = [*self._trials, *posterior.trials]
            seen = self._place(model.points_of(trials), figures_of(trials))[0]
            self._places = seen[: len(self._trials)].copy()
            self._places[: len(finished)] = np.transpose([one.known for one in self._others])
            self._limits = _limits_over(seen)
            is_within = (self._places[:, None] <= self._limits).all(axis=2)
            self._bars = np.where(is_within, self._scores[:, None], _NOTHING).max(axis=0)

    def stakes(
        self, points: Points, figures: FeatureColumns, mean: Floats, deviation: Floats
    ) -> tuple[Floats, Floats]:
        """For each candidate, the score to beat, and what share of the front that would raise."""
        if not self._others:
            bar = self._scores.max() if len(self._scores) else 0.0
            return np.full(len(mean), bar), np.ones(len(mean))
        places, errors = (one[:, None] for one in self._place(points, figures))
        chances = ndtr((self._limits - places) / errors).prod(axis=2)
        gains = chances * expected_improvement(mean[:, None], deviation[:, None], self._bars)
        bar = gains @ self._bars / (gains.sum(axis=1) + 1e-300)
        return bar, gains.mean(axis=1) / expected_improvement(mean, deviation, bar)

    def rival(self, points: Points, figures: FeatureColumns) -> tuple[LoggedTrial, float] | None:
        """The best trial that should be no worse on the other objectives, and its score."""
        place, error = self._place(points, figures)
        # Its like counts too, once enough trials have finished for a forecast to tell.
        place = place + error * (0.25 if len(self._trials) > 2 else -1)
        scores = np.where((self._places <= place + 1e-5).all(axis=1), self._scores, -math.inf)
        if not np.isfinite(scores).any():
            return None
        return self._trials[int(scores.argmax())], float(scores.max())

    def chances(
        self, points: Points, figures: FeatureColumns, mean: Floats, deviation: Floats
    ) -> Floats:
        """For each candidate, that none of these trials would beat it on every objective."""
        if not self._others:
            return chance_above(mean, deviation, self._scores.max(initial=-1e3))
        places, errors = self._place(points, figures)
        noise = np.random.default_rng(0).standard_normal((_N_LIMITS, 1, 1, len(self._others)))
        is_within = (self._places <= places[:, None] + noise * errors[:, None] + 1e-5).all(axis=3)
        bars = np.where(is_within, self._scores, -1e3).max(axis=2, initial=-1e3)
        return np.asarray(chance_above(mean, deviation, bars).mean(axis=0))

    def leaders(self) -> list[Mapping[str, object]]:
        """The parameters of the trials that are the best within some limit."""
        if not self._others:
            return []
        is_best = (self._scores[:, None] == self._bars).any(axis=1)
        return [trial.params for trial, is_one in zip(self._trials, is_best, strict=True) if is_one]

    def _place(self, points: Points, figures: FeatureColumns) -> tuple[Floats, Floats]:
        found = np.array([one(points, figures) for one in self._others])
        places, errors = found.reshape(len(self._others), 2, len(points.inputs)).transpose(1, 2, 0)
        return places, errors


def _limits_over(places: Floats) -> Floats:
    """Limits spread evenly over what the search has seen and a little below. A fifth are none."""
    rng, evenly = np.random.default_rng(0), np.linspace(-0.1, 1.25, _N_LIMITS)
    shares = np.transpose([rng.permutation(evenly) for _ in places.T])
    return np.where(
        shares < 1, places.min(axis=0) + shares * np.ptp(places, axis=0) + 1e-3, math.inf
    )
