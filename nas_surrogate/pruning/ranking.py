"""Ranks candidates before they train, by weighing the surrogates against the study's own trials.

A trained trial's score is the normal score of its standing among the others. The model of it is

    score = sum over surrogates of (weight x standardised prediction) + f(parameters, size) + error

where f is a Gaussian process. Each weight starts from a belief and moves with the evidence. A
surrogate whose weight would fall below zero is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from nas_surrogate._internal.columns import Floats
from nas_surrogate.pruning.advisor import Advisor
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.pruning.process import Process
from nas_surrogate.pruning.rule import Rule
from nas_surrogate.pruning.trial import Trial

_MAX_STANDARD_SCORE = 2.5
_N_TYPICAL = 12
_CHANCE_Z, _SURE_Z = 1.0, 2.5


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """What is expected of one candidate.

    Attributes:
        percentile: The share of recent candidates that it is expected to beat, from 0 to 1.
        n_compared: The number of those candidates, itself included.
        signal: The standard deviation of their expected scores. Near 0, ranks mean nothing.
        skill: How far the ranking has borne out on the study's own trials, from 0 to 1.
        edge: Its expected score, less that of the trials trained lately.
        late_gain: How much better the believed surrogates rank it at the last step than at first.
        weights: Each surrogate that applies, by name, and its weight.
        trust: The weight of the surrogates that were believed from the start.
        doubt: Why it must not be rejected on this assessment, if there is a cause.
        n_evidence: The number of trained trials that were learned from.
    """

    percentile: float
    n_compared: int
    signal: float
    skill: float
    edge: float
    late_gain: float
    weights: dict[str, float]
    trust: float
    doubt: str
    n_evidence: int


def normal_scores(outcomes: Floats) -> Floats:
    """Blom's normal scores, from a matrix of who beat whom: 1, -1, or 0 for a tie."""
    n_trials = len(outcomes)
    n_beaten = (outcomes.sum(axis=1) + n_trials - 1) / 2
    scores: Floats = ndtri((n_beaten + 0.625) / (n_trials + 0.25))
    return scores


def compare(values: Floats, others: Floats) -> Floats:
    """1 where ``values`` is greater, -1 where it is less, and 0 for a tie or a NaN."""
    return (values > others).astype(float) - (values < others)


def _standings(trials: Sequence[Trial]) -> Floats:
    """Each pair is compared at the last step that both reached, so a longer run has no edge."""
    ends = np.array([trial.curve.steps[-1] if trial.curve else math.inf for trial in trials])
    steps, end_index = np.unique(ends, return_inverse=True)
    best = np.array(
        [[trial.curve.best_at(step) for step in steps.tolist()] for trial in trials], dtype=float
    ).reshape(len(trials), len(steps))
    at_common_step = np.take_along_axis(best, np.minimum.outer(end_index, end_index), axis=1)
    outcomes = compare(at_common_step, at_common_step.T)
    results = np.array([trial.results[0] if trial.results else math.nan for trial in trials])
    both_finished = np.outer(~np.isnan(results), ~np.isnan(results))
    return normal_scores(np.where(both_finished, compare(results[:, None], results), outcomes))


class Ranking:
    """The model above, fitted to one state of a study.

    Args:
        evidence: The trained trials to learn from.
        advisors: The surrogates. Those with a share are believed from the start.
        n_steps: The number of reports of a full trial, if known.
        rule: The constants.
    """

    def __init__(
        self,
        evidence: Sequence[Trial],
        advisors: Sequence[Advisor],
        n_steps: int | None,
        rule: Rule,
    ) -> None:
        self._advisors = advisors
        self._n_steps = n_steps
        self._rule = rule
        self._observed = [trial.candidate for trial in evidence]
        self._scores = _standings(evidence)
        # An early standing says less about the end, and slow starters must not be learned away.
        self._progress = np.array([_progress(trial, n_steps) for trial in evidence])
        noise = rule.final_noise + rule.early_noise * (1 - self._progress)
        self._process = Process(self._observed, noise, rule)
        self._opinions = [_scores_of(advisor, self._observed, n_steps) for advisor in advisors]
        self._typical = np.argsort([trial.number for trial in evidence])[-_N_TYPICAL:]
        self._typical_covariance = self._process.covariance(self._observed)[self._typical]

    def assess(self, candidate: Candidate, recent: Sequence[Candidate]) -> Assessment:
        """Place ``candidate`` among the ``recent`` ones, which also set each surrogate's scale."""
        candidates = [*recent, candidate]
        n_observed = len(self._observed)
        # Axes: surrogate; the observed and then the candidates; the first and the last step.
        advice = np.zeros((len(self._advisors), n_observed + len(candidates), 2))
        applies = np.zeros(len(self._advisors), dtype=bool)
        for index, advisor in enumerate(self._advisors):
            applies[index] = any(map(advisor.applies_to, candidates))
            if applies[index]:
                scores = _scores_of(advisor, candidates, self._n_steps)
                advice[index] = _standardise(self._opinions[index], scores)
        is_unscored = np.isnan(advice[:, -1, 1])
        advice[np.isnan(advice)] = 0.0
        # A surrogate with nothing to say about this candidate must not count against it.
        advice[is_unscored, -1] = _MAX_STANDARD_SCORE

        first, last = advice[:, :n_observed, 0], advice[:, :n_observed, 1]
        seen = first + self._progress * (last - first)
        shares = np.array([advisor.share for advisor in self._advisors])
        shares /= shares @ applies or 1.0
        weights = self._weigh(seen, shares, candidates) * applies
        pull = self._process.precision @ (self._scores - weights @ seen)
        if not self._rule.learns_parameters:
            pull = np.zeros(n_observed)
        advised = weights @ advice[:, n_observed:, 1]
        expected = advised + self._process.covariance(candidates) @ pull
        # A few early standings may reorder the candidates, but are no ground for rejecting any.
        is_early = n_observed < self._rule.n_trained_before_proof
        typical = weights @ last[:, self._typical] + self._typical_covariance @ pull
        # Rounding keeps repeats of one candidate tied, whatever order sums were taken in.
        outcomes = np.sign((expected[-1] - expected).round(9))

        believed = weights * (shares > 0)
        trust = float(believed.sum())
        doubt = ""
        if trust > 0 and is_unscored[leader := int(believed.argmax())]:
            doubt = self._advisors[leader].opinions([candidate], self._n_steps)[0].doubt
        named = zip(self._advisors, weights.tolist(), applies, strict=True)
        return Assessment(
            percentile=float(outcomes.sum() / len(outcomes) + 1) / 2,
            n_compared=len(candidates),
            signal=float((advised if is_early else expected).std()),
            skill=1.0 if is_early else self._skill(weights @ seen, pull),
            edge=float(expected[-1] - typical.mean()) if n_observed else 0.0,
            late_gain=float(believed @ (advice[:, -1, 1] - advice[:, -1, 0])),
            weights={advisor.name: weight for advisor, weight, is_used in named if is_used},
            trust=trust,
            doubt=doubt,
            n_evidence=n_observed,
        )

    def _skill(self, advised: Floats, pull: Floats) -> float:
        """Rises with the significance of the match between scores and leave-one-out predictions."""
        n_observed = len(pull)
        if not self._rule.learns_weights:
            return 1.0
        predicted = advised
        if self._rule.learns_parameters:
            predicted = self._scores - pull / self._process.precision.diagonal()
        predicted = predicted - predicted.sum() / n_observed
        scale = math.sqrt((predicted @ predicted) * (self._scores @ self._scores) / n_observed)
        z = float(predicted @ self._scores) / scale if scale else 0.0
        return min(max((z - _CHANCE_Z) / (_SURE_Z - _CHANCE_Z), 0.0), 1.0)

    def _weigh(self, seen: Floats, shares: Floats, candidates: Sequence[Candidate]) -> Floats:
        """The posterior mean of each surrogate's weight, or 0 if that is negative."""
        rule = self._rule
        is_suspect = [advisor.is_suspect_on(candidates) for advisor in self._advisors[:1]]
        belief = rule.prior_weight * shares
        belief[: sum(is_suspect)] = 0.0
        variance = np.maximum(rule.prior_weight_variance * shares, rule.formula_weight_variance)
        if not rule.learns_weights:
            return belief
        whitened = seen @ self._process.precision
        weights = np.linalg.solve(
            whitened @ seen.T + np.diag(1 / variance), whitened @ self._scores + belief / variance
        )
        return np.maximum(weights, 0.0)


def _progress(trial: Trial, n_steps: int | None) -> float:
    """How much of a full run the trial saw, from 0 to 1, on the log scale on which ranks settle."""
    if trial.results:
        return 1.0
    if n_steps is None or n_steps < 2:
        return 0.0
    return min(math.log(len(trial.curve)) / math.log(n_steps), 1.0)


def _scores_of(advisor: Advisor, candidates: Sequence[Candidate], n_steps: int | None) -> Floats:
    opinions = advisor.opinions(candidates, n_steps)
    return np.array([[o.first for o in opinions], [o.last for o in opinions]], dtype=float).T


def _standardise(observed: Floats, candidates: Floats) -> Floats:
    """Both, one after the other, on the scale of the candidates. A NaN stays one."""
    scores = np.concatenate([observed, candidates])
    known = candidates[~np.isnan(candidates[:, 1])]
    if not len(known):
        return np.full_like(scores, math.nan)
    centre = known.sum(axis=0) / len(known)
    spread = np.sqrt(np.square(known - centre).sum(axis=0) / len(known))
    # Predictions that differ only by rounding rank nothing.
    spread[spread <= 1e-12 * np.abs(centre)] = math.inf
    standard: Floats = ((scores - centre) / spread).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    return standard
