"""Says plainly whether a formula is of any use, and what could confound it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nas_surrogate.refitting.baselines import (
    MEAN,
    MEAN_BY_EPOCH,
    SHIPPED,
    TRIAL_ORDER,
    natural_scales,
)
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.result import FORMULA, Score, VerdictName
from nas_surrogate.refitting.scoring import R2, SPEARMAN_OF_GOOD
from nas_surrogate.refitting.splits import input_size_column
from nas_surrogate.refitting.validation import HeldOut
from nas_surrogate.symbolic.domain import Domain

_ERRORS_IN_INTERVAL = 3.92
# In a large log, a rank correlation that is of no use can still be beyond chance.
_MIN_RANK_CORRELATION = 0.2

_HISTORY = (
    "Do not rely on this formula. Give the next search the log itself, as history= of "
    "SurrogateSampler or SurrogatePruner, and refit when there are more trials."
)
_CALIBRATE = (
    "Do not set a limit by this formula. Time more models, with their counts, or profile the "
    "device with nas-surrogate calibrate."
)

_HIGH_INFLATION = 5.0
_MAX_INFLATION = 1e6


class FormulaVerdict(NamedTuple):
    """The verdict, its sentences, the warning among them, and what to do if it is of no use."""

    name: VerdictName
    summary: list[str]
    warnings: list[str]
    instead: str


def judge(held_out: HeldOut | None, *, is_constant: bool, has_dependence: bool) -> FormulaVerdict:
    """A formula beats a rival if the whole 95% interval of its gain in R² is above zero.

    Where screening has shown a dependence, a gain over the mean of one standard error is enough to
    keep it, as it is for any larger formula.
    """
    if held_out is None:
        text = "The formula is not validated: the refit ended before two folds were searched."
        return FormulaVerdict("not validated", [text], [text], "Refit again, and let it end.")
    r2 = {name: scores[R2] for name, scores in held_out.comparison.scores.items()}
    name, fault = _worst_fault(held_out, r2, is_constant, has_dependence)
    best = max(
        r2.keys() - {FORMULA}, key=lambda rival: (np.nan_to_num(r2[rival].value, nan=-9), rival)
    )
    summary = [
        f"The cross-validated R² is {_text(r2[FORMULA])}.",
        f"The best baseline is {_in_words(best)}, with an R² of {_text(r2[best])}.",
    ]
    ranking = held_out.comparison.scores[FORMULA].get(SPEARMAN_OF_GOOD)
    if ranking and name != "no better than the mean":
        text = "Among the better half of the held-out trials, its rank correlation is"
        summary.insert(0, f"{text} {_text(ranking)}.")
    warnings = [fault] if fault else []
    instead = _CALIBRATE if held_out.rows.is_time else _HISTORY
    is_usable = name in ("useful", "uncertain", "only tells bad from good")
    return FormulaVerdict(name, [*summary, *warnings], warnings, "" if is_usable else instead)


def _worst_fault(
    held_out: HeldOut, r2: Mapping[str, Score], is_constant: bool, has_dependence: bool
) -> tuple[VerdictName, str]:
    def gain(own: str, rival: str) -> Score:
        return held_out.scorer.gain(held_out.predicted[own], held_out.predicted[rival])

    def is_matched_by(rival: str) -> bool:
        return rival in r2 and not gain(FORMULA, rival).low > 0

    def no_better_than(rival: str) -> str:
        lead = ": its lead is within chance" if r2[FORMULA].value > r2[rival].value else ""
        score = f"which has an R² of {r2[rival].value:.3f}"
        return f"The formula is no better than {_in_words(rival)}, {score}{lead}."

    value, low, high = gain(FORMULA, MEAN)
    is_likely = has_dependence and value > (high - low) / _ERRORS_IN_INTERVAL
    if is_constant or not (low > 0 or is_likely):
        return (
            "no better than the mean",
            "No formula beats the mean, so the surrogate is that constant.",
        )
    plainest = MEAN_BY_EPOCH if MEAN_BY_EPOCH in r2 else MEAN
    if is_matched_by(TRIAL_ORDER) and gain(TRIAL_ORDER, plainest).low > 0:
        return "no better than trial order", (
            f"Trial order alone explains as much as the formula: its R² is "
            f"{r2[TRIAL_ORDER].value:.3f}. The sampler moved the settings together as the study "
            "went on, so any drift, as from a change of code or data, looks like their effect. "
            "To tell the two apart, run some early trials again. If the log is only sorted by "
            "some score, give each trial's number in a column named trial."
        )
    if is_matched_by(MEAN_BY_EPOCH):
        text = f"{no_better_than(MEAN_BY_EPOCH)} It cannot be relied on to rank trials."
        return "no better than the epoch", text
    shipped = [rival for rival in r2 if rival.startswith(SHIPPED)]
    if is_matched_by(rival := max(shipped, key=lambda name: r2[name].value, default="")):
        return "no better than shipped", no_better_than(rival)
    if low <= 0:
        return (
            "uncertain",
            "The formula probably beats the mean, but the log is too small to be sure.",
        )
    if SPEARMAN_OF_GOOD in held_out.comparison.scores[FORMULA] and not ranks_the_good(held_out):
        return "only tells bad from good", (
            "The formula only tells bad trials from good ones. It is not shown to rank the good "
            "ones, so use it to rule settings out, and not to pick the best."
        )
    return "useful", ""


def _in_words(rival: str) -> str:
    if rival.startswith(SHIPPED):
        return f"the shipped {rival.removeprefix(SHIPPED)}"
    words = rival if rival.isupper() else rival[0].lower() + rival[1:]
    return f"the {words}" if rival.startswith(MEAN) else words


def ranks_the_good(held_out: HeldOut) -> bool:
    """Whether the formula is shown to rank the better half of the held-out trials."""
    score = held_out.comparison.scores[FORMULA].get(SPEARMAN_OF_GOOD)
    return score is not None and score.low > 0 and score.value >= _MIN_RANK_CORRELATION


def _text(score: Score) -> str:
    return f"{score.value:.3f} (95% interval {score.low:.3f} to {score.high:.3f})"


def variance_inflation(problem: Problem, domain: Domain) -> dict[str, float]:
    """For each varying input, 1/(1 - R²) of its regression on the others."""
    matrix = natural_scales(problem, domain)
    varies = np.ptp(matrix, axis=0) > 0
    correlations = np.atleast_2d(np.corrcoef(matrix[:, varies].T))
    factors = np.linalg.inv(correlations + np.eye(varies.sum()) / _MAX_INFLATION).diagonal()
    names = [name for name, is_in in zip(problem.rows.inputs, varies, strict=True) if is_in]
    return dict(zip(names, factors.tolist(), strict=True))


def describe_input_size(problem: Problem, inflation: dict[str, float]) -> list[str]:
    """A sentence on whether input size is confounded with architecture, if it varies."""
    if (name := input_size_column(problem)) is None:
        return []
    is_high = inflation[name] >= _HIGH_INFLATION
    return [
        f"Input size is {'' if is_high else 'not '}confounded with architecture: {name} has a "
        f"variance inflation of {inflation[name]:.3g}, where {_HIGH_INFLATION:g} is high."
    ]
