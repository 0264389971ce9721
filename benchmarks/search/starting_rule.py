"""The simple rule that ours grew out of, run through the same adapter for comparison.

It makes neither of our promises: a short study may finish no trial, and the share of rejections
is limited only on average.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from optuna import Study

from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.optuna._mirror import Mirror, signs_of
from nas_surrogate.pruning.judge import Judge, Verdict
from nas_surrogate.pruning.ranking import compare, normal_scores
from nas_surrogate.pruning.trial import Trial

N_SCALE_SETTERS = 3
N_WINDOW = 200


class StartingJudge(Judge):
    def forecast(self, trial: Trial) -> None:
        return None

    def gate(self, trial: Trial) -> Verdict:
        [own] = self._prior([trial])
        if math.isnan(own):
            return Verdict("passed", "no prior")
        if trial.number < N_SCALE_SETTERS:
            return Verdict("rejected", "it only sets the scale")
        recent = self._prior(self.history.last_gated(N_WINDOW))
        percentile = ((recent < own).sum() + 0.5) / (len(recent) + 1)
        rate = self._settings.max_reject_rate
        power = min(24 * self._trust() / (1 + self.history.n_trained / 20), rate / (1 - rate))
        is_accepted = self._draw(trial, "gate") < max(0.02, percentile**power)
        return Verdict("passed" if is_accepted else "rejected", "by chance")

    def stop(self, trial: Trial) -> Verdict | None:
        earlier = self.history.last_trained(N_WINDOW)
        epoch, best = len(trial.curve), trial.curve.best[-1]
        n_better = sum(other.curve.best_at(epoch) > best for other in earlier)
        leader = self.history.best_finished(1)
        is_stopped = (
            (len(earlier) < 3 and epoch >= self.n_steps() / 10)
            or n_better > (0.2 + 0.2 * self._trust()) * (len(earlier) + 1) / math.sqrt(epoch)
            or (epoch >= 3 and leader and best < leader[0].curve.best_at(epoch // 3))
        )
        return Verdict("stopped", "behind") if is_stopped else None

    def _prior(self, trials: list[Trial]) -> np.ndarray:
        opinions = self._advisors[0].opinions([t.candidate for t in trials], self.n_steps())
        return np.array([opinion.last for opinion in opinions])

    def _trust(self) -> float:
        return self._kept("trust", self.history.n_trained, self._fit_trust)

    def _fit_trust(self) -> float:
        trained = self.history.last_trained(N_WINDOW)
        recent = self._prior(self.history.last_gated(N_WINDOW))
        if np.isnan(recent).all():
            return 0.0
        if len(trained) < 5:
            return 1.0
        scores, peaks = self._prior(trained), np.array([trial.peak for trial in trained])
        x = np.nan_to_num((scores - np.nanmean(scores)) / np.nanstd(recent))
        y = normal_scores(compare(peaks[:, None], peaks))
        return float(np.clip(2 * (x @ y + 3.5) / (x @ x + 5), 0, 1) ** 2)


class StartingPruner(SurrogatePruner):
    @contextmanager
    def _consulting(self, study: Study, number: int) -> Iterator[Mirror | None]:
        if study not in self._mirrors:
            self._mirrors[study] = Mirror(study, self._settings)
            self._mirrors[study].judge = StartingJudge(self._settings, signs_of(study))
        with super()._consulting(study, number) as mirror:
            yield mirror
