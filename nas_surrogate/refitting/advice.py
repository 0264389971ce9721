"""Advice for the next search: which inputs mattered, and which ranges to narrow or widen."""

from __future__ import annotations

import numpy as np
import pandas as pd

from nas_surrogate.formula.expression import Expression
from nas_surrogate.names import listing
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.result import FORMULA
from nas_surrogate.refitting.validation import HeldOut
from nas_surrogate.reporting.ranges import BEST_SHARE, SearchedRange
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.shapes import spans_decades

_MIN_BEST_TRIALS = 6
_MAX_LISTED = 8


def advise(
    problem: Problem, folds: HeldOut, formula: Expression, domain: Domain, *, ranks_the_good: bool
) -> list[str]:
    """A sentence for each thing that both the trials and a validated formula bear out."""
    names = [name for name in problem.rows.inputs if name != problem.rows.epoch_name]
    losses = _permutation_importance(folds, [name for name in names if name in formula.inputs])
    if not losses:
        return []
    ranked = ", ".join(f"{name} ({loss:.2g})" for name, loss in losses.items())
    advice = [f"What mattered, by the held-out R² that is lost when it is shuffled: {ranked}."]
    if idle := [name for name in names if name not in losses]:
        advice.append(f"No effect was shown for {listing(idle, _MAX_LISTED)}.")
    best, others = _best_trials(problem)
    if not (problem.is_time or problem.rows.is_direction_guessed) and len(best) >= _MIN_BEST_TRIALS:
        # A conditional input's gaps hold a stand-in, which no trial tried.
        for name in (name for name in losses if name not in problem.rows.fills):
            advice += _on_range(name, problem, formula, domain, best, others, ranks_the_good)
    return advice


def _permutation_importance(folds: HeldOut, names: list[str]) -> dict[str, float]:
    """The R² that shuffling costs, for each input where its interval is above zero, most first."""
    inputs, order = folds.rows.rows.inputs, np.random.default_rng(0).permutation(len(folds.rows))
    losses = {}
    for name in names:
        shuffled = {**inputs, name: inputs[name][order]}
        predicted = np.empty(len(order))
        for part, formula in enumerate(folds.formulas):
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


def _on_range(
    name: str,
    problem: Problem,
    formula: Expression,
    domain: Domain,
    best: Rows,
    others: Rows,
    ranks_the_good: bool,
) -> list[str]:
    column, at_best = problem.rows.inputs[name], problem.rows.take(best).inputs
    values = np.unique(column)
    searched = SearchedRange(
        name=name,
        low=values[0],
        high=values[-1],
        is_log=spans_decades(name, domain),
        best=column[best],
        others=column[others],
        merit=lambda at: problem.sign * float(np.mean(formula.evaluate({**at_best, name: at}))),
        judge="the formula",
    )
    inner = np.quantile(values, np.linspace(0.02, 0.98, 25)) if ranks_the_good else None
    return [change.sentence for change in searched.changes(inner)]
