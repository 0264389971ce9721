"""Accounts of made-up refits, for the report's tests."""

import numpy as np

from nas_surrogate.refitting.findings import (
    FORMULA,
    Account,
    Comparison,
    Convergence,
    Findings,
    FrontPoint,
    Score,
)
from nas_surrogate.refitting.screening.results import Cell, Measure, Pooled, Screening
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.symbolic.staged import Stage


def screening(names, groups=("mnist", "svhn"), note="MIC used 1,000 rows."):
    strengths = dict(zip(names, np.linspace(0.7, 0.02, len(names)).tolist(), strict=True))
    pooled = {
        name: Pooled(
            dcor=d, mic=d / 2, spearman=-d, i_squared=0.3, corrected_p=0, is_kept=d > 0.2, reason=""
        )
        for name, d in strengths.items()
    }
    cells = [
        Cell(
            input=name,
            group=group,
            epoch=epoch,
            n_rows=300,
            dcor=Measure(d, 0.001, 0.002 if d > 0.2 else 0.5),
            mic=Measure(d / 2, 0.01, 0.02),
            spearman=Measure(-d, 1e-30, 1e-28),
            strict_p=0.01,
        )
        for group in groups
        for epoch in (1.0, 20.0)
        for name, d in strengths.items()
    ]
    return Screening(pooled=pooled, cells=cells, notes=[note])


def formula(text="0.912345678 - 0.0123456*square(log(lr) + 5) - 2.5e-7*sqrt(width)/epoch", **card):
    link = card.pop("link", "identity")
    ranges = {"lr": (1e-4, 0.3), "width": (8, 512), "epoch": (1, 20)}
    usual = {"name": "refit", "target": "accuracy", "direction": "maximize", "units": ""}
    return Formula(text, Card(**usual | {"ranges": ranges} | card), link=link)


def comparison(title="Cross-validation", baseline="ridge", part="mnist"):
    return Comparison(
        title=title,
        method="Five folds, with a fresh search in each.",
        scores={
            FORMULA: {"R²": Score(0.812, 0.77, 0.85), "RMSE": Score(0.000412, 0.0004, 0.0005)},
            baseline: {"R²": Score(-0.25), "RMSE": Score(0.00105)},
        },
        parts={part: {FORMULA: 0.7, baseline: 0.1}},
    )


def front(errors=(1.0, 0.5, 0.21, 0.2), chosen=2):
    return [
        FrontPoint(
            n_nodes=1 + 5 * index,
            formula=formula(),
            training_error=0.9 * error,
            validation_error=error,
            standard_error=0.02,
            is_chosen=index == chosen,
        )
        for index, error in enumerate(errors)
    ]


def findings(**changes):
    rng = np.random.default_rng(0)
    actual = rng.uniform(0.1, 0.9, 200)
    usual = {
        "label": "",
        "formula": formula(),
        "verdict": "useful",
        "summary": ["It explains 81% of the held-out variance."],
        "screening": screening(["lr", "width", "dropout"]),
        "stages": [Stage(["lr", "width"], 0.8)],
        "front": front(),
        "convergence": [Convergence(50, 0.7, 0.68, False), Convergence(200, 0.83, 0.81, True)],
        "scale": "accuracy",
        "actual": actual,
        "predicted": actual + rng.normal(0, 0.05, 200),
        "groups": np.array(["mnist", "svhn"] * 100, dtype=object),
        "comparisons": [comparison()],
        "n_refused": 3,
        "inflation": {"width": 12.5},
        "notes": ["The search saw 500 rows."],
    }
    return Findings(**usual | changes)


def account(*items, **changes):
    usual = {
        "findings": items or [findings()],
        "sources": ["sqlite:///study.db"],
        "counts": {"rows": 12345, "pruned trials": 12},
        "settings": {"engine": "operon"},
        "warnings": ["Late epochs hold only survivors."],
        "notes": ["Two rows had no target."],
    }
    return Account(**usual | changes)
