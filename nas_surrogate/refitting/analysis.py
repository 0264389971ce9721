"""One formula, from the searches to its findings and to a surrogate in the target's own units."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.baselines import SHIPPED
from nas_surrogate.refitting.observations import EPOCH, RefitRows
from nas_surrogate.refitting.problem import MIN_TRIALS_IN_GROUP, Problem, from_scale, to_scale
from nas_surrogate.refitting.result import FORMULA, Findings, FrontPoint
from nas_surrogate.refitting.scoring import R2, SPEARMAN, SPEARMAN_OF_GOOD
from nas_surrogate.refitting.searches import MIN_FOLDS, SearchResults, SearchSettings, run_searches
from nas_surrogate.refitting.splits import MAX_ROWS
from nas_surrogate.refitting.validation import HeldOut, Validation, finished, shrunk
from nas_surrogate.refitting.verdict import advise, describe_input_size, judge, variance_inflation
from nas_surrogate.refitting.workers import JobRunner
from nas_surrogate.surrogates import base
from nas_surrogate.surrogates.base import DIRECTION, EPOCH_COLUMN, GUESSED, Card, Surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.fitting import tune

# On the card, beside the scores that surrogates.base names.
_OF_GOOD = "spearman_good_held_out"
_N_PLOTTED = 2000

_DIGITS = (4, 6, 9)
# Rounding may move a prediction by this share of the predictions' spread.
_ROUNDING_TOLERANCE = 1e-3


class Analysis(NamedTuple):
    """A surrogate, the evidence for it, and what the user must be warned of."""

    surrogate: Surrogate
    findings: Findings
    warnings: list[str]


def analyse(
    rows: RefitRows, settings: SearchSettings, runner: JobRunner, label: str = ""
) -> Analysis:
    """Search, validate and choose. ``label`` names the device, if there are several."""
    problem = Problem.of(rows)
    searches = run_searches(problem, settings, runner, f" {label}".rstrip())
    front, validation = searches.final.front, None
    if len(finished(searches.schemes[0], searches)) >= MIN_FOLDS:
        validation = Validation(problem, searches, settings)
    index = validation.choice.chosen if validation else len(front) - 1
    chosen = _refined(front[index].expression, problem, searches, settings.seed)
    if validation:
        chosen = shrunk(chosen, validation.choice.factors[index], problem.mean)
    scored = [validation.held_out(s, chosen) for s in searches.schemes] if validation else [None]
    folds = scored[0]

    has_dependence = bool(searches.screening.significant)
    verdict = judge(folds, is_constant=index == 0, has_dependence=has_dependence)
    if verdict.name == "no better than the mean":
        index, chosen = 0, Expression((_mean(problem),))
    scores = {"n_rows": len(problem), **(_card_scores(folds) if folds else {})}
    if not chosen.inputs:
        scores = {k: v for k, v in scores.items() if k != base.SPEARMAN and _OF_GOOD not in k}
    how = f"{settings.engine.describe()}, seed {settings.seed}"
    card = _card(problem, label, scores=scores, limits=verdict.warnings, how=how)
    builder = _FormulaBuilder(problem, searches.domain, card)

    variance = front[0].error or 1.0
    unknown = np.full(len(front), math.nan)
    errors, margins = validation.choice[:2] if validation else (unknown, unknown)
    points = [
        FrontPoint(
            n_nodes=point.n_nodes,
            formula=builder.formula(chosen if place == index else point.expression),
            training_error=point.error / variance,
            validation_error=float(errors[place]) / variance,
            standard_error=float(margins[place]) / variance,
            is_chosen=place == index,
        )
        for place, point in enumerate(front)
    ]
    inflation = variance_inflation(problem, searches.domain) if rows.is_latency else {}
    size_notes = describe_input_size(problem, inflation) if inflation else []
    is_own_scale = problem.scale == rows.target_name
    scale_notes = [] if is_own_scale else [f"R² is that of {problem.scale}."]
    plotted = folds.rows.thin(_N_PLOTTED, 0) if folds else np.arange(0)
    shown = (folds.rows if folds else problem).take(plotted)
    findings = Findings(
        advice=advise(problem, folds, verdict.name, chosen, searches.domain),
        instead=verdict.instead,
        label=label,
        formula=points[index].formula,
        verdict=verdict.name,
        summary=[*verdict.summary, *scale_notes, *size_notes],
        screening=searches.screening,
        stages=searches.final.stages,
        front=points,
        convergence=searches.convergence,
        scale=problem.scale,
        actual=shown.y,
        predicted=folds.predicted[FORMULA][plotted] if folds else shown.y,
        groups=shown.rows.group,
        comparisons=[held_out.comparison for held_out in scored if held_out],
        n_refused=searches.final.n_refused,
        inflation=inflation,
        notes=[*_notes(problem), *searches.notes],
    )
    warnings = [*_cautions(problem), *verdict.warnings]
    if index and not searches.final.n_from_engine:
        warnings.append(
            f"{settings.engine.describe()} had no time to search, so the formula is made of "
            "ready-made terms alone."
        )
    return Analysis(builder.surrogate(chosen), findings, warnings)


def _mean(problem: Problem) -> float:
    """On the fitted scale, but that of the target's own values unless some diverged."""
    if problem.rows.is_latency:
        return float(to_scale(np.array(problem.weights @ problem.rows.target), problem.link))
    return problem.mean


def _refined(
    expression: Expression, problem: Problem, searches: SearchResults, seed: int
) -> Expression:
    """The expression with its constants fitted to more rows than the search had time for."""
    sample = problem.sample(MAX_ROWS, seed)
    tuned, domain = tune(expression, sample), searches.domain
    return expression if domain.has_pole(tuned) or domain.is_wild(tuned, sample.target) else tuned


def _card_scores(folds: HeldOut) -> dict[str, float]:
    own, rows = folds.comparison.scores[FORMULA], folds.rows
    scores = {
        key + end: value
        for key, measure in ((_OF_GOOD, SPEARMAN_OF_GOOD), (base.R2, R2))
        for end, value in zip(("", "_low", "_high"), own.get(measure, ()), strict=False)
    }
    if not rows.rows.is_latency:
        prior = folds.comparison.scores.get(f"{SHIPPED}lemur-prior")
        of_prior = {base.PRIOR_SPEARMAN: prior[SPEARMAN].value} if prior else {}
        return {**scores, base.SPEARMAN: own[SPEARMAN].value, **of_prior}
    ratios = from_scale(folds.predicted[FORMULA], rows.link) / rows.rows.target
    log_errors = np.log(np.maximum(ratios, 0.01))
    return {**scores, "log_error_sd": math.sqrt(np.mean(np.square(log_errors)))}


def _cautions(problem: Problem) -> list[str]:
    """What the scores do not cover."""
    cautions = []
    if problem.ceiling is not None:
        worst = from_scale(np.array(problem.ceiling), problem.link)
        cautions.append(f"Values above {worst:.4g} are taken as diverged, and count as that value.")
    if problem.is_time and not problem.rows.is_latency:
        name = problem.rows.target_name
        cautions.append(
            f"{name} is taken as a time in unknown units, so no latency limit can use its formula. "
            "To give the unit, name the column latency_ms, latency_us or latency_s."
        )
    if problem.unused:
        cautions.append(
            f"Nothing was learned from {', '.join(problem.unused)[:300]}: a group "
            f"needs {MIN_TRIALS_IN_GROUP} trials, with different results."
        )
    return cautions


def _notes(problem: Problem) -> list[str]:
    rows, notes = problem.rows, []
    if problem.link == "log":
        cause = "many are under 1 ms" if rows.is_latency else "a few are far above the rest"
        if problem.is_time and not rows.is_latency:
            cause = "they are times"
        notes.append(f"The values are fitted on a log scale, because {cause}.")
    if np.ptp(problem.share):
        notes.append("Each trial counts equally in the fit and the scores, however long its curve.")
    if problem.splits_architectures:
        notes.append(
            "The architectures are few, so the folds keep only trials together, and the "
            "cross-validated scores hold for these architectures alone."
        )
    if problem.levels:
        notes.append(
            f"The formula is shown for the average {rows.group_name}. The surrogate scales it to "
            f"each known one when the table has the column {rows.group_name!r}."
        )
    return notes


@dataclass(frozen=True)
class _FormulaBuilder:
    """Makes the surrogates of one analysis."""

    problem: Problem
    domain: Domain
    card: Card

    def formula(self, expression: Expression, group: str | None = None) -> Formula:
        """The formula for one group, or for the average one."""
        own, link = self.problem.in_own_units(expression, group)
        ranges = {name: self.domain.ranges[name] for name in own.inputs}
        defaults = {name: x for name, x in self.problem.rows.fills.items() if name in own.inputs}
        card = dataclasses.replace(self.card, ranges=ranges)
        return Formula(self._rounded(own), card, link=link, defaults=defaults)

    def surrogate(self, expression: Expression) -> Surrogate:
        """The formula, scaled to each group's own level if there are groups."""
        average, column = self.formula(expression), self.problem.rows.group_name
        if not self.problem.levels or column is None:
            return average
        members = {group: self.formula(expression, group) for group in self.problem.levels}
        return GroupedFormula(column, members, average, average.card)

    def _rounded(self, expression: Expression) -> Expression:
        """With as few digits as make no difference."""
        step = max(len(self.problem) // 2000, 1)
        table = {name: self.problem.rows.inputs[name][::step] for name in expression.inputs}
        exact = expression.evaluate(table)
        # Where it is positive, small predictions must keep their relative precision too.
        scale = np.minimum(exact.std(), exact) if exact.min() > 0 else exact.std()
        tolerance, nodes = _ROUNDING_TOLERANCE * scale, expression.nodes
        for digits in _DIGITS:
            short = (float(f"{n:.{digits}g}") if isinstance(n, float) else n for n in nodes)
            rounded = Expression(tuple(short))
            is_close = (np.abs(rounded.evaluate(table) - exact) <= tolerance).all()
            if is_close and not self.domain.has_pole(rounded):
                return rounded
        return expression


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
