"""Says plainly whether a formula is of any use, and what could confound it."""

from __future__ import annotations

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

_HIGH_INFLATION = 5.0
_MAX_INFLATION = 1e6


class FormulaVerdict(NamedTuple):
    """The verdict, all its sentences, and those among them that are warnings."""

    name: VerdictName
    summary: list[str]
    warnings: list[str]


def judge(held_out: HeldOut | None, *, is_constant: bool, has_dependence: bool) -> FormulaVerdict:
    """A formula beats a rival if the whole 95% interval of its gain in R² is above zero.

    Where screening has shown a dependence, a gain over the mean of one standard error is enough to
    keep it, as it is for any larger formula.
    """
    if held_out is None:
        text = "The formula is not validated: the refit ended before two folds were searched."
        return FormulaVerdict("not validated", [text], [text])
    r2 = {name: scores[R2] for name, scores in held_out.comparison.scores.items()}

    def beats(rival: str, own: str = FORMULA) -> bool:
        return held_out.scorer.gain(held_out.predicted[own], held_out.predicted[rival]).low > 0

    def by_chance(rival: str) -> str:
        return " Its lead is within chance." if r2[FORMULA].value > r2[rival].value else ""

    rivals = [name for name in r2 if not name.startswith((FORMULA, MEAN, SHIPPED, TRIAL_ORDER))]
    others = []
    if best := max(rivals, key=lambda name: r2[name].value, default=None):
        others.append(f"The best baseline is {best.lower()}, with an R² of {_text(r2[best])}.")
    gain = held_out.scorer.gain(held_out.predicted[FORMULA], held_out.predicted[MEAN])
    is_likely = has_dependence and gain.value > (gain.high - gain.low) / _ERRORS_IN_INTERVAL
    if is_constant or not (gain.low > 0 or is_likely):
        text = (
            f"No formula beats the mean: the cross-validated R² is {_text(r2[FORMULA])}. The "
            "surrogate is that constant."
        )
        return FormulaVerdict("no better than the mean", [text, *others], [text])

    name: VerdictName = "useful"
    summary, warnings = [f"The cross-validated R² is {_text(r2[FORMULA])}.", *others], []
    if ranking := held_out.comparison.scores[FORMULA].get(SPEARMAN_OF_GOOD):
        text = "Among the better half of the held-out trials, its rank correlation is"
        summary.insert(0, f"{text} {_text(ranking)}.")
    if gain.low <= 0:
        name = "uncertain"
        warnings.append("The formula probably beats the mean, but the log is too small to be sure.")
    elif ranking and not ranks_the_good(held_out):
        name = "only tells bad from good"
        warnings.append(
            "The formula only tells bad trials from good ones. It is not shown to rank the good "
            "ones, so use it to rule settings out, and not to pick the best."
        )
    shipped = [rival for rival in r2 if rival.startswith(SHIPPED)]
    if rival := max(shipped, key=lambda name: r2[name].value, default=None):
        text = f"the shipped {rival.removeprefix(SHIPPED)}, which has {r2[rival].value:.3f} here."
        if beats(rival):
            summary.append(f"The formula beats {text}")
        else:
            name = "no better than shipped"
            warnings.append(f"The new formula is no better than {text}{by_chance(rival)}")
    if MEAN_BY_EPOCH in r2 and not beats(MEAN_BY_EPOCH):
        name = "no better than the epoch"
        warnings.append(
            f"The formula is no better than the mean at each epoch, which has "
            f"{r2[MEAN_BY_EPOCH].value:.3f}, so it cannot be relied on to rank trials."
            f"{by_chance(MEAN_BY_EPOCH)}"
        )
    plainest = MEAN_BY_EPOCH if MEAN_BY_EPOCH in r2 else MEAN
    if TRIAL_ORDER in r2 and beats(plainest, TRIAL_ORDER) and not beats(TRIAL_ORDER):
        name = "no better than trial order"
        warnings = [
            f"Trial order alone explains as much as the formula: its R² is "
            f"{r2[TRIAL_ORDER].value:.3f}. The sampler moved the settings together as the study "
            "went on, so any drift, as from a change of code or data, looks like their effect. "
            "To tell the two apart, run some early trials again. If the log is only sorted by "
            "some score, give each trial's number in a column named trial."
        ]
    return FormulaVerdict(name, [*summary, *warnings], warnings)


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
