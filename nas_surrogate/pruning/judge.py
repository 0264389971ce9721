"""The decisions for one search: the one place that an adapter calls."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar, cast

from nas_surrogate.logs.record import Forecast
from nas_surrogate.pruning import gating
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.pruning.dominance import MIN_FINISHED, Dominance
from nas_surrogate.pruning.forecast import Landscape, forecast, situation_of, survey
from nas_surrogate.pruning.history import History
from nas_surrogate.pruning.mistakes import likely_mistakes
from nas_surrogate.pruning.ranking import Assessment, Ranking
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.pruning.stopping import reason_to_stop
from nas_surrogate.pruning.trial import Trial

_T = TypeVar("_T")
_MAX_SHORTFALL = 10
_N_CHECKED_FOR_MISTAKES = 40

_logger = logging.getLogger("nas_surrogate")


class Verdict(NamedTuple):
    """A decision and its reason, without a full stop."""

    outcome: Literal["passed", "audited", "rejected", "stopped"]
    reason: str


class Judge:
    """Gates and stops the trials of one search. Not thread-safe.

    Every decision follows from the settings and ``history`` alone, so a judge made afresh from
    stored trials decides as the old one would have.

    Args:
        settings: What the user chose.
        signs: For each objective, 1 if it is maximised and -1 if it is minimised.

    Attributes:
        history: For the adapter to keep up to date.
    """

    def __init__(self, settings: Settings, signs: Sequence[int]) -> None:
        self.history = History()
        self._settings = settings
        self._rule = settings.rule
        self._signs = signs
        self._advisors = settings.advisors(signs[0])
        self._made: dict[str, tuple[object, object]] = {}
        self._mentioned: set[str] = set()

    def gate(self, trial: Trial) -> Verdict:
        """Decide whether a feasible trial is to be trained."""
        self._mention_mistakes()
        history, rate = self.history, self._settings.max_reject_rate
        n_until_deadline = self._n_until_deadline(trial)
        if n_until_deadline == 0:
            return Verdict("passed", "no trial has finished yet, so this one will")
        n_left = gating.n_rejections_left(history.n_gated, history.n_rejected, rate)
        if n_left < 1:
            return Verdict("passed", f"one more rejection would pass max_reject_rate={rate:g}")
        if reason := gating.reason_to_try(trial.candidate, self._recent(trial), history):
            return Verdict("passed", reason)

        if len(self._signs) > 1:
            verdict = self._gate_by_dominance(trial)
        else:
            verdict = self._gate_by_rank(trial, min(n_left, n_until_deadline or n_left))
        audit_share = self._rule.gate_audit_share * (1 - rate)
        if verdict.outcome == "rejected" and self._draw(trial, "gate") < audit_share:
            return Verdict("audited", f"let through at random as a check, though {verdict.reason}")
        return verdict

    def stop(self, trial: Trial) -> Verdict | None:
        """The verdict if a running trial is to be stopped, and None if it may go on."""
        self._mention_mistakes()
        history, rule, n_steps = self.history, self._rule, self.n_steps()
        n_reports = len(trial.curve)
        # Stopping at the last step would save nothing, and hide the result from the study.
        if n_steps is None or not 0 < n_reports < n_steps or n_reports in history.lengths:
            return None
        n_until_deadline = self._n_until_deadline(trial)
        if n_until_deadline == 0 or trial.is_forced:
            return None
        is_audit_time = (
            history.n_trained >= rule.n_trained_before_audits and n_reports < n_steps // 2
        )
        has_diverged = trial.curve.values[-1] == -math.inf
        if is_audit_time and not has_diverged and self._draw(trial, "stop") < rule.stop_audit_share:
            return None
        reason = reason_to_stop(
            trial,
            history,
            lambda: self._assess(trial),
            n_steps=n_steps,
            n_until_deadline=n_until_deadline,
            is_yardstick=self._is_yardstick(trial),
            rule=rule,
        )
        if reason is None:
            return None
        value = self._signs[0] * trial.curve.values[-1]
        shown = f" with {value:.4g}" if math.isfinite(value) else ""
        return Verdict("stopped", f"at step {trial.curve.steps[-1]}{shown}, {reason}")

    def forecast(self, trial: Trial) -> Forecast | None:
        """The trial's final value, once the study has shown enough to set a scale."""
        landscape = self._kept("landscape", self.history.n_trained, self._landscape)
        if len(self._signs) > 1 or landscape is None:
            return None
        situation = situation_of(trial.curve, self._assess(trial), landscape, self.n_steps())
        return forecast(situation, landscape, self._signs[0]) if situation else None

    def n_steps(self) -> int | None:
        """The number of reports of a full trial, if it was given or has been seen."""
        given, longest = self._settings.max_steps, max(self.history.lengths, default=0)
        if given is None or not 0 < longest * _MAX_SHORTFALL < given:
            return given or longest or None
        # Elsewhere max_steps often means optimiser steps, which would turn all stopping off here.
        message = "max_steps is %d, but counts reports, and finished trials made %d. Using that."
        self._kept("shortfall", None, lambda: _logger.warning(message, given, longest))
        return longest

    def _mention_mistakes(self) -> None:
        def check() -> None:
            trained = self.history.last_trained(_N_CHECKED_FOR_MISTAKES)
            for message in likely_mistakes(trained, self._settings, self._signs[0]):
                if message not in self._mentioned:
                    self._mentioned.add(message)
                    _logger.warning(message)

        self._kept("mistakes", min(self.history.n_trained, _N_CHECKED_FOR_MISTAKES), check)

    def _gate_by_rank(self, trial: Trial, n_left: int) -> Verdict:
        assessment = self._assess(trial)
        if assessment.doubt:
            return Verdict("passed", assessment.doubt)
        rate = self._settings.max_reject_rate
        bar = gating.lowest_percentile(assessment, n_left, rate, self._rule)
        needed = f"{bar:.0%} is needed" if bar >= 0.005 else "no rank is needed for now"
        reason = f"{gating.describe(assessment)}, where {needed}"
        return Verdict("rejected" if assessment.percentile < bar else "passed", reason)

    def _gate_by_dominance(self, trial: Trial) -> Verdict:
        model = self._kept("dominance", self.history.n_trained, self._dominance)
        if model is None:
            return Verdict("passed", f"fewer than {MIN_FINISHED} trials have finished")
        if (other := model.dominator(trial.candidate)) is None:
            return Verdict("passed", "no finished trial is sure to beat it on every objective")
        return Verdict(
            "rejected",
            f"trial {other.number} is no worse on any objective, even if this one does three "
            "standard errors better than expected",
        )

    def _assess(self, trial: Trial) -> Assessment:
        history, rule, n_steps = self.history, self._rule, self.n_steps()
        # Late in a search, one more trial changes little, so the ranking is refitted less often.
        n_used = history.n_trained
        n_used -= n_used % min(1 + n_used // rule.n_evidence, rule.max_refit_interval)

        def fit() -> Ranking:
            return Ranking(history.evidence(rule.n_evidence, n_used), self._advisors, n_steps, rule)

        ranking = self._kept("ranking", (n_used, n_steps), fit)
        return self._kept(
            "assessment",
            (ranking, trial.candidate),
            lambda: ranking.assess(trial.candidate, self._recent(trial)),
        )

    def _landscape(self) -> Landscape | None:
        best = self.history.best_finished(1)
        return survey(best[0], self.history.last_trained(self._rule.n_recent)) if best else None

    def _dominance(self) -> Dominance | None:
        finished = [t for t in self.history.last_trained(self._rule.n_rivals) if t.results]
        return Dominance(finished, self._rule) if len(finished) >= MIN_FINISHED else None

    def _kept(self, name: str, version: object, make: Callable[[], _T]) -> _T:
        """What ``make`` gave for this version, which is made again only if that has changed."""
        if name not in self._made or self._made[name][0] != version:
            self._made[name] = (version, make())
        return cast(_T, self._made[name][1])

    def _recent(self, trial: Trial) -> list[Candidate]:
        """Other candidates, known as far as this one is: the gate misses later parameters."""
        count = self._rule.n_recent
        if trial.gated_as is trial.candidate:
            gated = self.history.last_gated(count)
            return [t.gated_as for t in gated if t.gated_as and t.number != trial.number][
                1 - count :
            ]
        return [other.candidate for other in self.history.last_trained(count - 1)]

    def _is_yardstick(self, trial: Trial) -> bool:
        if self.history.n_finished:
            return False
        # Trials that began before it count whether or not they have reported, for parallel workers.
        running = self.history.running()
        n_before = sum(t.number < trial.number and not t.is_rejected for t in running)
        return self.history.n_trained + n_before < self._settings.n_yardsticks

    def _n_until_deadline(self, trial: Trial) -> int | None:
        if self.history.n_finished:
            return None
        # Under limits, the next feasible trial may never come.
        return 0 if trial.is_limited else max(self._settings.finish_by - 1 - trial.number, 0)

    def _draw(self, trial: Trial, purpose: str) -> float:
        return random.Random(f"{self._settings.seed} {trial.number} {purpose}").random()
