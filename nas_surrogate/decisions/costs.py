"""What a run costs: a prior from its counts, epochs and batch size, and in fast mode the clock."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, ndtr

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import Points
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.regression import Regression
from nas_surrogate.logs.trial import LoggedTrial

# What using up a trial is charged, in usual full runs. Where trials are counted, a brief look
# wastes one.
_TRIAL_PRICE = {"safe": 0.1, "fast": 0.02}
# The shares of the quickest trial's time that may have gone on starting it.
_START_UP_SHARES = np.array([0, 0.5, 0.8, 0.95])
# Where no trial takes this long, their times are mostly the machine's noise and our own work.
_LEAST_SECONDS = 0.25


class Costs:
    """Predicts the cost of runs, in seconds if any of ``trials`` was timed.

    Attributes:
        overhead: What any trial costs, however soon it is stopped.
    """

    def __init__(self, model: SearchModel, trials: Sequence[LoggedTrial]) -> None:
        self._model = model
        self._regression: Regression | None = None
        self._level = self._start_up = 0.0
        if model.options.mode == "fast":  # Safe mode never reads the clock, so a seed repeats it.
            self._fit(model, [one for one in trials if one.seconds and one.state != "running"])
        self.overhead = self._start_up + _TRIAL_PRICE[model.options.mode] * math.exp(self._level)

    def of(self, points: Points) -> Floats:
        """The cost of each one's whole run, without the overhead."""
        logs = self._level + points.cost.sum(axis=1)
        if self._regression is not None:
            logs += self._regression.predict(_inputs(points))[:, self._column]
        return np.asarray(np.exp(logs))

    def chance_in_time(self, costs: Floats) -> Floats:
        """That new runs of these costs would end by the deadline."""
        if self._model.deadline is None:
            return np.ones(len(costs))
        if self._model.timeline.n_steps is None and self._model.best is None:
            # Nothing tells what will fit until a run has ended, so that one had better be cheap.
            return np.asarray(expit(-4 * (np.log(costs) - self._level + 1)))
        if self._regression is None:
            return np.ones(len(costs))
        left = max(self._model.deadline - time.time() - self._start_up, 0.01 * costs.min())
        return np.asarray(np.maximum(ndtr(np.log(left / costs) / self._error), 1e-100))

    def _fit(self, model: SearchModel, timed: Sequence[LoggedTrial]) -> None:
        if not any((one.seconds or 0) > _LEAST_SECONDS for one in timed):
            return
        points, kernel = model.points_of(timed), model.prior.kernel
        seconds = np.array([[one.seconds] for one in timed], dtype=float)
        shares = np.array(model.shares_done(timed))[:, None]
        start_ups = seconds.min() * _START_UP_SHARES
        logs = np.log((seconds - start_ups) / shares) - points.cost.sum(axis=1, keepdims=True)
        levels = logs.mean(axis=0)
        self._regression = fit = Regression(
            kernel, kernel.is_category, _inputs(points), logs - levels, 0.1
        )
        # The start-up that best explains the whole times, where a longer one has to do better.
        errors = np.square(fit.misses * (1 - start_ups / seconds)).sum(axis=0) + 0.1
        self._column = int(np.argmin(errors * (1 + _START_UP_SHARES / 2)))
        self._level, self._start_up = levels[self._column], start_ups[self._column]
        self._error = math.hypot(fit.errors[self._column], 0.5 / len(timed))


def _inputs(points: Points) -> Floats:
    return np.column_stack([points.inputs, points.cost[:, 1]])
