"""Says plainly whether a formula is of any use, what could confound it, and what to change."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Rows
from nas_surrogate.formula.expression import Expression
from nas_surrogate.names import listing
from nas_surrogate.refitting.baselines import (
    MEAN,
    MEAN_BY_EPOCH,
    SHIPPED,
    TRIAL_ORDER,
    natural_scales,
)
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scoring import R2, SPEARMAN_OF_GOOD, Score
from nas_surrogate.refitting.splits import input_size_column
from nas_surrogate.refitting.validation import FORMULA, HeldOut
from nas_surrogate.reporting.ranges import BEST_SHARE, SearchedRange
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.shapes import spans_decades

VerdictName = Literal[
    "useful",
    "uncertain",
    "only tells bad from good",
    "no better than shipped",
    "no better than trial order",
    "no better than the epoch",
    "no better than the mean",
    "not validated",
]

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
_MIN_BEST_TRIALS = 6
_MAX_LISTED = 8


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
    _, best = max((np.nan_to_num(r2[one].value, nan=-9), one) for one in r2.keys() - {FORMULA})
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
        text = "No formula beats the mean, so the surrogate is that constant."
        return "no better than the mean", text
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
        text = "The formula probably beats the mean, but the log is too small to be sure."
        return "uncertain", text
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


# Advice for the next search: which inputs mattered, and which ranges to narrow or widen


def advise(
    problem: Problem, folds: HeldOut | None, verdict: str, formula: Expression, domain: Domain
) -> list[str]:
    """A sentence for each thing that both the trials and a validated formula bear out."""
    if not folds or verdict not in ("useful", "only tells bad from good", "no better than shipped"):
        return []
    names = [name for name in problem.rows.inputs if name != problem.rows.epoch_name]
    losses = _permutation_importance(folds, [name for name in names if name in formula.inputs])
    if not losses:
        return []
    ranked = ", ".join(f"{name} ({loss:.2g})" for name, loss in losses.items())
    advice = [f"What mattered, by the held-out R² that is lost when it is shuffled: {ranked}."]
    if idle := [name for name in names if name not in losses]:
        advice.append(f"No effect was shown for {listing(idle, _MAX_LISTED)}.")
    best, others = _best_trials(problem)
    if problem.is_time or problem.rows.is_direction_guessed or len(best) < _MIN_BEST_TRIALS:
        return advice
    at_best = problem.rows.take(best).inputs

    def merit(name: str, at: float) -> float:
        return problem.sign * float(np.mean(formula.evaluate({**at_best, name: at})))

    # A conditional input's gaps hold a stand-in, which no trial tried.
    for name in (name for name in losses if name not in problem.rows.fills):
        values = np.unique(column := problem.rows.inputs[name])
        searched = SearchedRange(
            name=name,
            low=values[0],
            high=values[-1],
            is_log=spans_decades(name, domain),
            best=column[best],
            others=column[others],
            merit=partial(merit, name),
            judge="the formula",
        )
        inner = np.quantile(values, np.linspace(0.02, 0.98, 25)) if ranks_the_good(folds) else None
        advice += [change.sentence for change in searched.changes(inner)]
    return advice


def _permutation_importance(folds: HeldOut, names: list[str]) -> dict[str, float]:
    """The R² that shuffling costs, for each input where its interval is above zero, most first."""
    inputs, order = folds.rows.rows.inputs, np.random.default_rng(0).permutation(len(folds.rows))
    losses = {}
    for name in names:
        shuffled = {**inputs, name: inputs[name][order]}
        predicted = np.empty(len(order))
        for part, formula in enumerate(folds.comparison.formulas.values()):
            is_in = folds.part == part
            predicted[is_in] = formula.evaluate({n: shuffled[n][is_in] for n in formula.inputs})
        if (loss := folds.scorer.gain(folds.predicted[FORMULA], predicted)).low > 0:
            losses[name] = loss.value
    return dict(sorted(losses.items(), key=lambda item: -item[1]))


def _best_trials(problem: Problem) -> tuple[Rows, Rows]:
    """Each trial's best row: those of the best fifth of each group, and those of the others."""
    merit = pd.Series(problem.sign * problem.y)
    rows = merit.groupby([problem.group, problem.rows.run]).idxmax().to_numpy()
    # All that tie for a place among the best are among them.
    places = merit[rows].groupby(problem.group[rows]).rank(method="max", pct=True)
    is_best = places.to_numpy() > 1 - BEST_SHARE
    return rows[is_best], rows[~is_best]
