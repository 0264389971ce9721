"""What a trial is worth: the improvement that it promises, over what it is expected to cost.

A trial need not run to the end. So its worth is that of the best plan for it: train to some rung,
and go on from there only if it stands high enough. That is a Gittins index with one look ahead. A
new candidate, a running trial and a second look at a stopped one are all weighed by it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.costs import Costs
from nas_surrogate.decisions.front import Front, figures_of
from nas_surrogate.decisions.gp import Belief, GaussianProcess, Points, expected_improvement
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import FeatureColumns
from nas_surrogate.logs.trial import LoggedTrial

# What a look may show, in standard deviations from the best down, and the chance of each.
_OUTCOMES = np.linspace(3.5, -2, 12)
_CHANCES = np.exp(-(_OUTCOMES**2) / 2) / np.exp(-(_OUTCOMES**2) / 2).sum()
# In scores: by how much a new best is expected to lead, at the least.
_LEAST_GAIN = 0.15
# The chance that early reports mislead, so that only a whole run can show what a trial is worth.
# Safe mode gives a better one to a run that had learned nothing by its first report. Most of those
# are dead, which costs time, but in some searches the best runs start last.
_MISLED, _MISLED_IF_FLAT = 0.05, 0.2

TO_RUN_AGAIN = "may run again after a look at a few more"


def gain_per_cost(belief: Belief, bar: Floats, spent: Floats) -> Floats:
    """For each run, that of its best plan.

    Args:
        belief: Its scores at the rungs where it may be looked at, and last at its end.
        bar: The score that it has to beat.
        spent: What it costs to get to each of those rungs.
    """
    mean, deviation = belief.final
    variances = belief.covariance.diagonal(axis1=1, axis2=2).clip(1e-9)
    shown = np.abs(belief.covariance[:, -1]) / np.sqrt(variances)
    shown[:, -1] = 0
    left = np.sqrt(np.maximum(deviation[:, None] ** 2 - shown**2, 1e-9))
    means = mean[:, None, None] + shown[:, :, None] * _OUTCOMES
    gains = _CHANCES * expected_improvement(means, left[:, :, None], bar[:, None, None])
    costs = spent[:, :, None] + _CHANCES.cumsum() * (spent[:, -1:] - spent)[:, :, None]
    return np.asarray((gains.cumsum(axis=2) / costs).max(axis=(1, 2)))


class Outlook:
    """The worth of any trial, as a search stands.

    Args:
        model: The search.
        ended: The ended trials to learn from.
        running: The others that are training. They set a standard as if they ended as expected.
        tried: The ended candidates, of which the latest show what a new one is worth.
    """

    def __init__(
        self,
        model: SearchModel,
        ended: Sequence[LoggedTrial],
        running: Sequence[LoggedTrial],
        tried: Sequence[LoggedTrial],
    ) -> None:
        self._model, self.running = model, running
        self._n_tried, self.recent = len(tried), tried[-16:]
        self.posterior = model.fit([*ended, *running], model.quality)
        self.costs = Costs(model, ended)
        self.front = Front(model, self.posterior, running)
        rungs = np.array(model.timeline.rungs)
        self._shares = rungs / rungs[-1]
        # A few looks tell enough of a new trial's worth. With no known length there are none.
        self._looks = [*range(0, len(rungs) - 2, 3)] * bool(model.timeline.n_steps) + [-1]

    @classmethod
    def of(cls, model: SearchModel, running: Sequence[LoggedTrial], stride: int = 1) -> Outlook:
        """The present one. It is made anew for a new best, and else for every ``stride`` trials."""
        n_ended, n_tried = (len(one) // stride * stride for one in (model.ended, model.candidates))
        heard = [(one.number, len(one.params), len(one.curve)) for one in running]
        version = n_ended, n_tried, id(model.best), heard, model.prior, model.timeline.version

        def make() -> Outlook:
            ended = {t.number: t for t in (*model.evidence(n_ended), model.best) if t is not None}
            return cls(model, [*ended.values()], running, model.candidates[:n_tried])

        return model.keep(("outlook", stride), version, make)

    @property
    def waits_to_finish(self) -> bool:
        """Whether a few trials are still to be looked at, before the best of them runs again."""
        model = self._model
        return (
            model.options.mode == "fast"
            and model.best is None
            and not self.running
            and len(model.signs) == 1 < len(self._looks)
            and len(model.ended) < model.options.n_first_looks
            and model.n_trials_left > 0
            and sum(map(model.timeline.share_done, model.ended)) < 0.5
        )

    def usual(self) -> float:
        """The mean worth of the recent candidates, if they were new."""
        if not self.recent:
            return 0.0
        worth, runs = self._of_recent
        # Those are known by now, but any new one is the best of n with a chance of 1 in n.
        in_time = self.costs.chance_in_time(runs)
        least = _LEAST_GAIN / self._n_tried * in_time.mean() / runs.mean()
        return float(max((worth * in_time).mean(), least))

    def of_new(self, points: Points, figures: FeatureColumns, process: GaussianProcess) -> Floats:
        """The worth of starting these candidates, by this process."""
        worth, runs = self._of_new(points, figures, process)
        return worth * self.costs.chance_in_time(runs)

    def of_second_looks(self, stopped: Sequence[LoggedTrial]) -> Floats:
        """The worth of running these again. Their first reports cost again, and show nothing."""
        rows, process = self.posterior.rows_of(stopped), self.posterior.process
        is_seen = (~np.isnan(self.posterior.values[rows, ::-1])).cumsum(axis=1)[:, ::-1] > 0
        worth, runs = self._of_starting(
            process.points.take(rows),
            figures_of(stopped),
            process.own_belief(rows, slice(None)),
            np.where(is_seen, 1, self._shares),
            self._chance_misled(stopped),
        )
        return worth * self.costs.chance_in_time(runs)

    def as_first_result(self, stopped: Sequence[LoggedTrial]) -> Floats:
        """Ranks these by their expected ends. It is 0 for one that failed or is too late."""
        rows, process = self.posterior.rows_of(stopped), self.posterior.process
        is_in_time = self.costs.chance_in_time(self.costs.of(process.points.take(rows))) > 0.5
        is_waiting = [TO_RUN_AGAIN in one.decision for one in stopped]
        return np.asarray(np.exp(process.predict_own(rows)[0]) * is_in_time * is_waiting)

    def of_going_on(self, trial: LoggedTrial, done: float) -> float:
        """The worth of a running trial that has made this share of its run."""
        (mean, covariance), points = self.belief_in(trial), self._model.points_of([trial])
        first = min(self._shares.searchsorted(done + 1e-9), len(self._shares) - 1)
        ahead = Belief(mean[:, first:], covariance[:, first:, first:])
        spent = self.costs.of(points)[:, None] * (self._shares[first:] - done).clip(1e-3)
        return float(
            self._worth(points, figures_of([trial]), ahead, spent, self._chance_misled([trial]))[0]
        )

    def belief_in(self, trial: LoggedTrial) -> Belief:
        """The scores of a trial that it does not hold, given its reports."""
        model, process = self._model, self.posterior.process
        version = self, trial.number, len(trial.params), len(trial.features)
        before = model.keep(
            "belief", version, lambda: process.belief(model.points_of([trial]), slice(None))
        )
        return model.keep(
            "given",
            (version, len(trial.curve)),
            lambda: self.posterior.given(before, model.at_rungs(trial)),
        )

    def _chance_misled(self, trials: Sequence[LoggedTrial]) -> Floats:
        floor, climb = self._climb
        is_flat = np.abs(self._first_values(trials) - floor) < climb / 20
        return np.where(is_flat & (self._model.options.mode == "safe"), _MISLED_IF_FLAT, _MISLED)

    @cached_property
    def _climb(self) -> tuple[float, float]:
        """Where the worst runs began, and how far above that the best has come."""
        firsts, values = self._first_values(self.posterior.trials), self.posterior.values
        firsts = np.sort(firsts[np.isfinite(firsts)])
        floor = firsts[len(firsts) // 10] if len(firsts) else 0.0
        return floor, values[np.isfinite(values)].max(initial=floor) - floor

    def _first_values(self, trials: Sequence[LoggedTrial]) -> Floats:
        firsts = [one.curve[min(one.curve)] if one.curve else np.nan for one in trials]
        return self._model.signs[0] * np.array(firsts)

    @cached_property
    def _first_report(self) -> float:
        """Its share of a run of the usual number of epochs. That of a shorter run comes later."""
        lengths = [self._model.timeline.length_of(one) for one in self.posterior.trials[:4]]
        logs = np.log(lengths) - self.posterior.process.points.cost[:4, 0]
        return float(np.exp(-logs.mean())) if lengths else 0.0

    @cached_property
    def _of_recent(self) -> tuple[Floats, Floats]:
        points = self._model.points_of(self.recent)
        return self._of_new(points, figures_of(self.recent), self.posterior.process)

    def _of_new(
        self, points: Points, figures: FeatureColumns, process: GaussianProcess
    ) -> tuple[Floats, Floats]:
        first_report = (self._first_report * np.exp(-points.cost[:, :1])).clip(max=1)
        shares = np.maximum(self._shares[self._looks], first_report)
        return self._of_starting(
            points, figures, process.belief(points, self._looks), shares, _MISLED
        )

    def _of_starting(
        self, points: Points, figures: FeatureColumns, belief: Belief, shares: Floats, misled: Any
    ) -> tuple[Floats, Floats]:
        """Each one's worth if there is time for it, and the cost of its whole run."""
        runs = self.costs.of(points)
        spent = self.costs.overhead + runs[:, None] * shares
        return self._worth(points, figures, belief, spent, misled), runs

    def _worth(
        self, points: Points, figures: FeatureColumns, belief: Belief, spent: Floats, misled: Any
    ) -> Floats:
        bar, share = self.front.stakes(points, figures, *belief.final)
        if_misled = expected_improvement(*self.posterior.by_results.predict(points), bar)
        by_curves = gain_per_cost(belief, bar, spent)
        return np.asarray(share * np.maximum(by_curves, misled * if_misled / spent[:, -1]))
