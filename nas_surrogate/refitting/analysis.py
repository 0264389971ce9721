"""From the searches to one formula in the target's own units, and the evidence for it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.observations import EPOCH
from nas_surrogate.refitting.problem import MIN_TRIALS_IN_GROUP, Problem, from_scale, to_scale
from nas_surrogate.refitting.scoring import R2, SPEARMAN, SPEARMAN_OF_GOOD
from nas_surrogate.refitting.searches import MIN_FOLDS, SearchResults, SearchSettings
from nas_surrogate.refitting.splits import MAX_ROWS
from nas_surrogate.refitting.validation import FORMULA, HeldOut, Validation, shrunk
from nas_surrogate.refitting.verdict import advise, describe_input_size, judge, variance_inflation
from nas_surrogate.surrogates import base
from nas_surrogate.surrogates.base import DIRECTION, EPOCH_COLUMN, GUESSED, Card, Surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.fitting import tune

_N_PLOTTED = 2000

_DIGITS = (4, 6, 9)
# Rounding may move a prediction by this share of the predictions' spread.
_ROUNDING_TOLERANCE = 1e-3


class FrontPoint(NamedTuple):
    """The best formula of at most some size. Errors are mean squares, as shares of the variance."""

    n_nodes: int
    formula: Formula
    is_chosen: bool
    training_error: float
    validation_error: float
    standard_error: float


class Analysis:
    """One formula and the evidence for it. A refit has one, or one per device.

    Of the rows it keeps only a sample to plot.

    Attributes:
        label: The device that it is for, or ``""``.
        formula: The choice. Its card has the target, the ranges and the provenance.
        surrogate: The same, scaled to each group's own level if there are groups.
        summary: The verdict and its figures in plain sentences.
        advice: What to change in the next search, a sentence each.
        comparisons: Cross-validation first, then each way of leaving rows out.
        search: What the search on all rows found.
        inflation: For latency, each input's variance inflation factor.
        scale: What ``actual`` and ``predicted`` are in, such as ``"log(1 + ms)"``.
        actual: A sample of the observed values, whose ``groups`` are known if there are any.
        predicted: For the same rows, what a formula that had not seen them predicted.
        notes: What was subsampled, skipped or cut short, a sentence each.
    """

    def __init__(
        self, problem: Problem, searches: SearchResults, settings: SearchSettings, label: str = ""
    ) -> None:
        self.label, self.search, self.convergence = label, searches.final, searches.convergence
        front, domain = self.search.front, searches.domain
        schemes = [scheme for scheme in searches.schemes if searches.finished(scheme)]
        validation = None
        if len(searches.finished(searches.schemes[0])) >= MIN_FOLDS:
            validation = Validation(problem, searches, settings)
        index = validation.choice.chosen if validation else len(front) - 1
        chosen = _refined(front[index].expression, problem, domain, settings.seed)
        if validation:
            chosen = shrunk(chosen, validation.choice.factors[index], problem.mean)
        scored = [validation.held_out(scheme, chosen) for scheme in schemes] if validation else []
        folds = scored[0] if scored else None
        self.comparisons = [held_out.comparison for held_out in scored]
        has_dependence = bool(self.search.screening.significant)
        self.verdict = judge(folds, is_constant=index == 0, has_dependence=has_dependence)
        if self.verdict.name == "no better than the mean":
            index, chosen = 0, Expression((_mean(problem),))

        scores = {"n_rows": len(problem), **(_card_scores(folds, chosen) if folds else {})}
        how = f"{settings.engine.describe()}, seed {settings.seed}"
        card = _card(problem, label, scores=scores, limits=self.verdict.warnings, how=how)
        as_formula = partial(_as_formula, problem, domain, card)
        self.formula = as_formula(chosen)
        self.surrogate: Surrogate = self.formula
        if members := {group: as_formula(chosen, group) for group in problem.levels}:
            column = str(problem.rows.group_name)
            self.surrogate = GroupedFormula(column, members, self.formula, self.formula.card)
        unknown, variance = np.full(len(front), math.nan), front[0].error or 1.0
        errors, margins = validation.choice[:2] if validation else (unknown, unknown)
        self.front = []
        for place, point in enumerate(front):
            formula = self.formula if place == index else as_formula(point.expression)
            shares = (float(x) / variance for x in (point.error, errors[place], margins[place]))
            self.front.append(FrontPoint(point.n_nodes, formula, place == index, *shares))

        plotted = folds.rows.thin(_N_PLOTTED, 0) if folds else np.arange(0)
        shown = (folds.rows if folds else problem).take(plotted)
        self.scale, self.actual, self.groups = problem.scale, shown.y, shown.rows.group
        self.predicted = folds.predicted[FORMULA][plotted] if folds else shown.y
        self.inflation = variance_inflation(problem, domain) if problem.rows.is_latency else {}
        self.summary = [*self.verdict.summary]
        if self.scale != problem.rows.target_name:
            self.summary.append(f"R² is that of {self.scale}.")
        self.summary += describe_input_size(problem, self.inflation) if self.inflation else []
        self.advice = advise(problem, folds, self.verdict.name, chosen, domain)
        self.notes = [*_notes(problem), *searches.notes]
        self.warnings = [*_cautions(problem), *self.verdict.warnings]
        if index and not self.search.n_from_engine:
            self.warnings.append(
                f"{settings.engine.describe()} had no time to search, so the formula is made of "
                "ready-made terms alone."
            )


def _mean(problem: Problem) -> float:
    """On the fitted scale, but that of the target's own values unless some diverged."""
    if problem.rows.is_latency:
        return float(to_scale(np.array(problem.weights @ problem.rows.target), problem.link))
    return problem.mean


def _refined(expression: Expression, problem: Problem, domain: Domain, seed: int) -> Expression:
    """The expression with its constants fitted to more rows than the search had time for."""
    sample = problem.sample(MAX_ROWS, seed)
    tuned = tune(expression, sample)
    return expression if domain.has_pole(tuned) or domain.is_wild(tuned, sample.target) else tuned


def _card_scores(folds: HeldOut, chosen: Expression) -> dict[str, float]:
    """A constant ranks nothing, whatever the folds' formulas did."""
    own, rows = folds.comparison.scores[FORMULA], folds.rows
    ranks = {"spearman_good_held_out": SPEARMAN_OF_GOOD, "spearman_held_out": SPEARMAN}
    found = {
        key + end: value
        for key, measure in {base.R2: R2, **(ranks if chosen.inputs else {})}.items()
        for end, value in zip(("", "_low", "_high"), own.get(measure, ()), strict=False)
    }
    if rows.rows.is_latency:
        ratios = from_scale(folds.predicted[FORMULA], rows.link) / rows.rows.target
        found["log_error_sd"] = math.sqrt(np.mean(np.square(np.log(np.maximum(ratios, 0.01)))))
    return found


def _cautions(problem: Problem) -> Iterator[str]:
    """What the scores do not cover."""
    if problem.ceiling is not None:
        worst = from_scale(np.array(problem.ceiling), problem.link)
        yield f"Values above {worst:.4g} are taken as diverged, and count as that value."
    if problem.is_time and not problem.rows.is_latency:
        yield (
            f"{problem.rows.target_name} is taken as a time in unknown units, so no latency limit "
            "can use its formula. To give the unit, name the column latency_ms, latency_us or "
            "latency_s."
        )
    if problem.unused:
        yield (
            f"Nothing was learned from {', '.join(problem.unused)[:300]}: a group "
            f"needs {MIN_TRIALS_IN_GROUP} trials, with different results."
        )


def _notes(problem: Problem) -> Iterator[str]:
    rows = problem.rows
    if problem.link == "log":
        cause = "they are times" if problem.is_time else "a few are far above the rest"
        cause = "many are under 1 ms" if rows.is_latency else cause
        yield f"The values are fitted on a log scale, because {cause}."
    if np.ptp(problem.share):
        yield "Each trial counts equally in the fit and the scores, however long its curve."
    if problem.splits_architectures:
        yield (
            "The architectures are few, so the folds keep only trials together, and the "
            "cross-validated scores hold for these architectures alone."
        )
    if problem.levels:
        yield (
            f"The formula is shown for the average {rows.group_name}. The surrogate scales it to "
            f"each known one when the table has the column {rows.group_name!r}."
        )


def _as_formula(
    problem: Problem, domain: Domain, card: Card, expression: Expression, group: str | None = None
) -> Formula:
    """For one group or for the average one, with as few digits as make no difference."""
    own, link = problem.in_own_units(expression, group)
    table = {n: problem.rows.inputs[n][:: max(len(problem) // 2000, 1)] for n in own.inputs}
    exact = own.evaluate(table)
    # Where it is positive, small predictions must keep their relative precision too.
    scale = np.minimum(exact.std(), exact) if exact.min() > 0 else exact.std()
    for digits in _DIGITS:
        nodes = (float(f"{n:.{digits}g}") if isinstance(n, float) else n for n in own.nodes)
        rounded = Expression(tuple(nodes))
        is_close = (np.abs(rounded.evaluate(table) - exact) <= _ROUNDING_TOLERANCE * scale).all()
        if is_close and not domain.has_pole(rounded):
            own = rounded
            break
    card = dataclasses.replace(card, ranges={name: domain.ranges[name] for name in own.inputs})
    defaults = {name: x for name, x in problem.rows.fills.items() if name in own.inputs}
    return Formula(own, card, link=link, defaults=defaults)


def _card(
    problem: Problem, label: str, *, scores: Mapping[str, float], limits: list[str], how: str
) -> Card:
    """A card without ranges, which depend on the formula."""
    rows = problem.rows
    provenance = {
        "fitted_on": "; ".join(rows.sources) or "a table",
        "fitted_by": f"nas-surrogate {version('nas-surrogate')} refit, {how}",
    }
    if rows.epoch_name != EPOCH and rows.epoch_name in rows.inputs:
        provenance[EPOCH_COLUMN] = rows.epoch_name
    if rows.is_direction_guessed:
        provenance[DIRECTION] = GUESSED
    epochs = np.unique(rows.epoch) if rows.epoch is not None else np.empty(0)
    return Card(
        name=f"refit of {rows.target_name}" + (f" on {label}" if label else ""),
        target=rows.target_name,
        direction=rows.direction,
        units="ms" if rows.is_latency else rows.target_name,
        epoch=int(epochs[0]) if len(epochs) == 1 and epochs[0] >= 1 else None,
        scores={name: round(float(v), 4) for name, v in scores.items() if np.isfinite(v)},
        limits=(*limits, *rows.warnings),
        provenance=provenance,
    )
