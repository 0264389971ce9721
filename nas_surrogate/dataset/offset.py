"""Stage 2: a model's offset from a dataset's baseline, by a learning curve and boosted trees.

A run gets as far as its steps, rate and model allow together, and fails if the rate is too high for
it. Trees can only approach such slanted borders in steps, so the boosting starts from the curve.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from nas_surrogate._internal.checks import read_as, wrong_field
from nas_surrogate._internal.columns import Floats
from nas_surrogate.dataset.baseline import BASELINE_EPOCHS
from nas_surrogate.dataset.columns import INPUTS, derive
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.trees import TreeEnsemble, evaluate_terms

PARTS = ("learned", "stable", "ceiling")
_LEAST_SPAN = 0.05


class CurveTerm(NamedTuple):
    """An expression, how it was spread in the corpus, and its weight per ``sd`` in each part."""

    text: str
    low: float
    high: float
    mean: float
    sd: float
    learned: float = 0.0
    stable: float = 0.0
    ceiling: float = 0.0


class LearningCurve:
    """Height above chance, in spans: ``ceiling * logistic(learned) * logistic(stable)``.

    Args:
        terms: Each part is a weighted sum of these, held within their ranges.
        base: Each of ``PARTS`` when all terms are at their means.
    """

    def __init__(self, terms: Sequence[CurveTerm], base: Sequence[float]) -> None:
        self.terms, self._base = tuple(terms), np.array(base)
        self._expressions = [parse(term.text) for term in terms]
        has_inputs = all(term.inputs for term in self._expressions)
        if not has_inputs or min((term.sd for term in terms), default=0) <= 0:
            raise wrong_field("curve.terms", "expressions of columns, with sd above 0", terms)
        self.inputs = tuple(dict.fromkeys(n for term in self._expressions for n in term.inputs))
        numbers = np.array([term[1:] for term in terms], dtype=float)
        self._low, self._high, self._mean, self._sd = numbers[:, :4].T
        self._weights = numbers[:, 4:]

    def standardise(self, columns: Mapping[str, Floats]) -> Floats:
        """A column per term, NaN where it is unknown."""
        values = evaluate_terms(self._expressions, columns)
        return (values.clip(self._low, self._high) - self._mean) / self._sd

    def __call__(self, columns: Mapping[str, Floats]) -> Floats:
        """One height per row. Over the terms that are unknown, it is about the average."""
        with np.errstate(all="ignore"):
            values = self.standardise(columns)
            is_unknown = np.isnan(values)
            sums = self._base + np.where(is_unknown, 0.0, values) @ self._weights
            # The logistic of a normal variable has about this mean.
            flattening = np.sqrt(1 + np.pi / 8 * (is_unknown @ self._weights[:, :2] ** 2))
            learned, stable = (1 / (1 + np.exp(-sums[:, :2] / flattening))).T
            return np.asarray(sums[:, 2] * learned * stable)

    def to_json(self) -> dict[str, Any]:
        """The inverse of ``from_json``."""
        return {
            "base": dict(zip(PARTS, self._base.tolist(), strict=True)),
            "terms": [term._asdict() for term in self.terms],
        }

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raises ``ValueError`` on a malformed one."""
        fields = {"base": dict.fromkeys(PARTS, float), "terms": list[CurveTerm]}
        read = read_as(fields, "curve", value)
        return cls(read["terms"], list(read["base"].values()))


class DatasetSummary(NamedTuple):
    """What Stage 2 knows of a dataset. All of it comes from its description."""

    baseline: float
    chance: float
    linear_error: float
    n_train: float
    n_classes: float
    widening: float

    @property
    def span(self) -> float:
        """The unit of an offset, in which a run that fails is -1 on any dataset."""
        return max(self.baseline - self.chance, _LEAST_SPAN)

    @property
    def offset_widening(self) -> float:
        """Less than the baseline's, since that is only one part of a run's error."""
        return math.sqrt(self.widening)

    def columns(self, known: Mapping[str, Floats]) -> dict[str, Floats]:
        """All that the trees read, from the columns of ``INPUTS``."""
        epoch = np.where(np.isnan(known["epoch"]), BASELINE_EPOCHS, known["epoch"])
        room = max(1 - self.chance, 1e-9)
        constants = {
            "baseline_skill": (self.baseline - self.chance) / room,
            # What a linear classifier can learn, a network learns early.
            "linear_skill": (1 - self.linear_error - self.chance) / room,
            "n_train": self.n_train,
            "n_classes": self.n_classes,
        }
        columns = derive({**known, "epoch": epoch}, self.n_train)
        return columns | {name: np.full(len(epoch), value) for name, value in constants.items()}


class OffsetModel(NamedTuple):
    """The fitted parts, which are the same for every dataset.

    Attributes:
        curve: A first guess at the offset, which is the distance from the baseline in spans.
        trees: Boosted from that guess.
        spread: Predicts half the width of a 90% interval.
    """

    curve: LearningCurve
    trees: TreeEnsemble
    spread: TreeEnsemble

    def offset(self, columns: Mapping[str, Floats]) -> Floats:
        """The offset for the columns of ``DatasetSummary.columns``."""
        return self.curve(columns) - 1 + self.trees.predict(columns)


def add_offset(baseline: Floats | float, offset: Floats) -> Floats:
    """An accuracy. A gain only ever nears 1, since a cut there would tie all the best models."""
    gain, room = offset.clip(0), np.maximum(1 - baseline, 1e-9)
    return np.asarray(baseline + offset.clip(max=0) + room * gain / (room + gain)).clip(0, 1)


NO_DATASET = DatasetSummary(1.0, 0.0, 0.0, 1.0, 1.0, 1.0)
# The columns that are worked out here, which neither a table nor a user's parameter supplies.
COMPUTED = frozenset(
    {*NO_DATASET.columns(dict.fromkeys(INPUTS, np.ones(1))), "span"}
    | {"accuracy", "height_above_chance", "spread"}
) - set(INPUTS)
