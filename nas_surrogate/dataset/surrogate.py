"""Stage 2: a dataset's baseline and the offset of each model from it, as one surrogate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import check_mapping, check_number, check_record, wrong_field
from nas_surrogate._internal.columns import Floats, Table
from nas_surrogate.dataset.baseline import BASELINE_EPOCHS, FITTED
from nas_surrogate.dataset.columns import INPUTS, derive, read_known
from nas_surrogate.dataset.correction import Correction
from nas_surrogate.dataset.curve import LearningCurve
from nas_surrogate.surrogates.base import Card, Surrogate, read_surrogate
from nas_surrogate.surrogates.trees import TreeEnsemble

if TYPE_CHECKING:
    from nas_surrogate.dataset.description import DatasetDescription

SHIPPED = FITTED / "stage2.json"
_LEAST_SPAN, _LEAST_SPREAD = 0.05, 0.01


class Task(NamedTuple):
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
    def stage2_widening(self) -> float:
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


class Stage2(NamedTuple):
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
        """The offset for the columns of ``Task.columns``."""
        return self.curve(columns) - 1 + self.trees.predict(columns)


def add_offset(baseline: Floats | float, offset: Floats) -> Floats:
    """An accuracy. A gain only ever nears 1, since a cut there would tie all the best models."""
    gain, room = offset.clip(0), np.maximum(1 - baseline, 1e-9)
    return np.asarray(baseline + offset.clip(max=0) + room * gain / (room + gain)).clip(0, 1)


NO_TASK = Task(1.0, 0.0, 0.0, 1.0, 1.0, 1.0)
# The columns that are worked out here, which neither a table nor a user's parameter supplies.
COMPUTED = frozenset(
    {*NO_TASK.columns(dict.fromkeys(INPUTS, np.ones(1))), "span"}
    | {"accuracy", "height_above_chance", "spread"}
) - set(INPUTS)


class DatasetSurrogate(Surrogate):
    """Predicts the held-out accuracy of models on one dataset. ``dataset_surrogate`` makes one.

    Any input may be absent or NaN, and is then unknown. An unknown epoch is the 20th.

    Args:
        task: The dataset.
        stage2: What predicts a model's offset from its baseline.
        card: What it predicts.
        correction: What the user's own trials have added.
    """

    kind = "dataset"
    accepts_unknown = True

    def __init__(
        self,
        task: Task,
        stage2: Stage2,
        card: Card,
        correction: Correction | None = None,
    ) -> None:
        self.card, self.task, self._correction = card, task, correction
        self._stage2 = stage2
        if unknown := {name for part in stage2 for name in part.inputs} - {*INPUTS, *COMPUTED}:
            raise wrong_field("The terms", "columns that Stage 2 has", sorted(unknown))
        own = [a.column for a in correction.axes if a.column not in COMPUTED] if correction else []
        self._inputs = tuple(dict.fromkeys([*INPUTS, *own]))
        self._aliases = correction.aliases if correction else {}
        self._full_marks = correction.full_marks if correction else 1.0

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads, if they are there."""
        return self._inputs

    def predict(self, table: Table) -> Floats:
        """One accuracy per row: from 0 to 1, or to 100 once refitted on percentages."""
        return self._predict(self._shipped(table, with_spread=self.is_updated))

    def interval(self, table: Table) -> tuple[Floats, Floats]:
        """The lower and the upper ends of each row's 90% interval."""
        columns, top = self._shipped(table, with_spread=True), self._full_marks
        middle = self._predict(columns)
        factor = self._correction.widening if self._correction else self.task.stage2_widening
        half_width = top * factor * columns["spread"]
        return (middle - half_width).clip(0, top), (middle + half_width).clip(0, top)

    def in_range(self, table: Table) -> NDArray[np.bool_]:
        """For each row, whether those columns that the table has lie within ``card.ranges``."""
        columns = read_known(table, self._inputs, self._aliases)
        inside = np.ones(len(columns["epoch"]), dtype=bool)
        for name, (low, high) in self.card.ranges.items():
            if name in columns and (name in table or not np.isnan(columns[name]).all()):
                inside &= (low <= columns[name]) & (columns[name] <= high)
        return inside

    @property
    def is_updated(self) -> bool:
        """Whether it has been refitted on a user's trials."""
        return self._correction is not None

    def uncorrected(self, table: Table) -> dict[str, Floats]:
        """For a refit: all that a correction reads, and the shipped prediction as ``accuracy``."""
        return self._shipped(table, with_spread=True)

    def corrected(self, correction: Correction, card: Card) -> Self:
        """For a refit: a copy with this correction in place of any earlier one."""
        return type(self)(self.task, self._stage2, card, correction)

    def _shipped(self, table: Table, *, with_spread: bool) -> dict[str, Floats]:
        """The inputs, what is derived from them, and the prediction before any correction."""
        task = self.task
        columns = task.columns(read_known(table, self._inputs, self._aliases))
        accuracy = add_offset(task.baseline, task.span * self._stage2.offset(columns))
        columns["accuracy"] = accuracy
        if with_spread:
            columns["span"] = np.full(len(accuracy), task.span)
            columns["height_above_chance"] = (accuracy - task.chance) / task.span
            columns["spread"] = self._stage2.spread.predict(columns).clip(_LEAST_SPREAD, 1)
        return columns

    def _predict(self, columns: Mapping[str, Floats]) -> Floats:
        if self._correction is None:
            return columns["accuracy"]
        return self._full_marks * (columns["accuracy"] + self._correction(columns)).clip(0, 1)

    def __str__(self) -> str:
        trees = self._stage2.trees
        text = f"baseline {self.task.baseline:.3f} + an offset by a learning curve and {trees}"
        return f"{text} + a correction from the user's trials" if self._correction else text

    def __repr__(self) -> str:
        return f"<DatasetSurrogate {self.card.name!r}: baseline {self.task.baseline:.3f}>"

    def _body(self) -> dict[str, Any]:
        return {
            "dataset": self.task._asdict(),
            "curve": self._stage2.curve.to_json(),
            "trees": self._stage2.trees._body(),
            "spread": self._stage2.spread._body(),
            "correction": self._correction.to_json() if self._correction else None,
        }

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("dataset", *Stage2._fields, "correction"))
        record = check_record("dataset", body["dataset"], required=Task._fields)
        task = Task(*(check_number(f"dataset.{name}", record[name]) for name in Task._fields))
        if not (0 <= task.chance <= task.baseline <= 1 and min(task[3:]) >= 1):
            raise wrong_field(
                "dataset", "0 <= chance <= baseline <= 1, and counts and widening from 1", record
            )
        trees, spread = (
            TreeEnsemble._from_body(card, check_mapping(name, body[name]))
            for name in ("trees", "spread")
        )
        stage2 = Stage2(LearningCurve.from_json(body["curve"]), trees, spread)
        stored = body["correction"]
        return cls(task, stage2, card, None if stored is None else Correction.from_json(stored))


def dataset_surrogate(description: DatasetDescription) -> DatasetSurrogate:
    """The surrogate that predicts a model's accuracy on the described dataset.

    Its ``predict`` reads ``Features.columns()`` and whichever of ``lr``, ``batch``, ``momentum``,
    ``dropout``, ``optimizer`` and ``epoch`` the table has. ``interval`` gives 90% intervals.

    Args:
        description: What ``describe_dataset`` returned.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from nas_surrogate.dataset.description import describe_dataset
        >>> digits = describe_dataset(load_digits(return_X_y=True), cache=False)
        >>> table = {"lr": [0.0001, 0.03], "momentum": 0.9, "epoch": 10}
        >>> slow, quick = dataset_surrogate(digits).predict(table)
        >>> bool(slow < 0.5 < quick)
        True
    """
    if not hasattr(description, "measures"):
        raise TypeError(
            f"Expected what describe_dataset returns, but got a {type(description).__name__}. "
            "Call dataset_surrogate(describe_dataset(data))."
        )
    shipped = read_surrogate(SHIPPED, {DatasetSurrogate.kind: DatasetSurrogate})
    assert isinstance(shipped, DatasetSurrogate)
    doubts = description.notes[: not description.is_familiar]
    card = dataclasses.replace(shipped.card, limits=(*doubts, *shipped.card.limits))
    known = {**vars(description), **description.measures}
    task = Task(*(float(known[name]) for name in Task._fields))
    return DatasetSurrogate(task, shipped._stage2, card)
