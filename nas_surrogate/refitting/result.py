"""A refit's findings as plain values, for the report and the command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Labels
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.symbolic.staged import Stage

if TYPE_CHECKING:
    from nas_surrogate.refitting.screening import Screening

FORMULA = "formula"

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


class Score(NamedTuple):
    """A figure and its 95% bootstrap interval, which is NaN if there is none."""

    value: float
    low: float = float("nan")
    high: float = float("nan")


@dataclass(frozen=True)
class Comparison:
    """Predictors scored on the same held-out rows.

    Attributes:
        title: What was held out, such as ``"Leaving one dataset out"``.
        method: How, in a sentence or two.
        scores: By predictor, then by measure. ``FORMULA`` is the first predictor, and ``"R²"``
            the first measure. A figure that could not be had is NaN.
        parts: By held-out part, such as a dataset's name, each predictor's R².
        formulas: By held-out part, what the search without it found, on the fitted scale.
    """

    title: str
    method: str
    scores: Mapping[str, Mapping[str, Score]]
    parts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    formulas: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class FrontPoint:
    """The best formula of at most some size. Errors are mean squares, as shares of the variance."""

    n_nodes: int
    formula: Formula
    training_error: float
    validation_error: float
    standard_error: float
    is_chosen: bool


class Convergence(NamedTuple):
    """The R² that a search of some length reached."""

    n_iterations: int
    training_r2: float
    validation_r2: float
    is_chosen: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Findings:
    """One formula and the evidence for it. A refit has one, or one per device.

    Attributes:
        label: The device that it is for, or ``""``.
        formula: The choice. Its card has the target, the ranges and the provenance.
        verdict: Whether it beats the mean, and then the shipped surrogate where one applies.
        summary: The verdict and its figures in plain sentences.
        instead: What to do if the formula is not to be used. Otherwise it is empty.
        advice: What to change in the next search, a sentence each.
        scale: What ``actual`` and ``predicted`` are in, such as ``"log(1 + ms)"``.
        actual: A sample of the observed values.
        predicted: For the same rows, what a formula that had not seen them predicted.
        groups: Their groups, if there are any.
        comparisons: Cross-validation first, then each way of leaving rows out.
        n_refused: Formulas refused for a pole within the data's range.
        inflation: For latency, each input's variance inflation factor.
        notes: What was subsampled, skipped or cut short, a sentence each.
    """

    label: str
    formula: Formula
    verdict: VerdictName
    summary: Sequence[str]
    screening: Screening
    stages: Sequence[Stage]
    front: Sequence[FrontPoint]
    convergence: Sequence[Convergence]
    scale: str
    actual: Floats
    predicted: Floats
    groups: Labels | None
    comparisons: Sequence[Comparison]
    n_refused: int
    inflation: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    instead: str = ""
    advice: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """A whole refit.

    Attributes:
        counts: Rows used, trials by state and dropped rows by cause.
        settings: The engine, the seed, the time taken and the like, as text by name.
        comparisons: Those that span the findings, such as one formula for all devices.
        carried: A sentence on the trials that the surrogate carries, if it has any.
        is_interrupted: Whether Ctrl-C ended it.
    """

    findings: Sequence[Findings]
    sources: Sequence[str]
    counts: Mapping[str, int]
    settings: Mapping[str, str]
    warnings: Sequence[str]
    notes: Sequence[str]
    comparisons: Sequence[Comparison] = ()
    carried: str = ""
    is_interrupted: bool = False
