"""A dataset's baseline and the offset of each model from it, as one surrogate."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import check_mapping, check_record, read_as, wrong_field
from nas_surrogate._internal.columns import Floats, Table
from nas_surrogate.dataset.baseline import FITTED
from nas_surrogate.dataset.columns import INPUTS, read_known
from nas_surrogate.dataset.correction import Correction
from nas_surrogate.dataset.offset import (
    COMPUTED,
    DatasetSummary,
    LearningCurve,
    OffsetModel,
    add_offset,
)
from nas_surrogate.surrogates.base import Card, Surrogate, read_surrogate
from nas_surrogate.surrogates.trees import TreeEnsemble

if TYPE_CHECKING:
    from nas_surrogate.dataset.description import DatasetDescription

SHIPPED = FITTED / "offset.json"
_LEAST_SPREAD = 0.01


class DatasetSurrogate(Surrogate):
    """Predicts the held-out accuracy of models on one dataset. ``dataset_surrogate`` makes one.

    Any input may be absent or NaN, and is then unknown. An unknown epoch is the 20th.

    Args:
        dataset: What is known of the dataset.
        offset_model: What predicts a model's offset from its baseline.
        card: What it predicts.
        correction: What the user's own trials have added.
    """

    kind = "dataset"
    accepts_unknown = True

    def __init__(
        self,
        dataset: DatasetSummary,
        offset_model: OffsetModel,
        card: Card,
        correction: Correction | None = None,
    ) -> None:
        self.card, self.dataset, self._correction = card, dataset, correction
        self._offset_model = offset_model
        read = {name for part in offset_model for name in part.inputs}
        if unknown := read - {*INPUTS, *COMPUTED}:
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
        return self._predict(self.uncorrected(table, with_spread=self.is_updated))

    def interval(self, table: Table) -> tuple[Floats, Floats]:
        """The lower and the upper ends of each row's 90% interval."""
        columns, top = self.uncorrected(table), self._full_marks
        middle = self._predict(columns)
        factor = self._correction.widening if self._correction else self.dataset.offset_widening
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

    def corrected(self, correction: Correction, card: Card) -> Self:
        """For a refit: a copy with this correction in place of any earlier one."""
        return type(self)(self.dataset, self._offset_model, card, correction)

    def uncorrected(self, table: Table, *, with_spread: bool = True) -> dict[str, Floats]:
        """All that a correction reads, and the prediction before it as ``accuracy``."""
        dataset = self.dataset
        columns = dataset.columns(read_known(table, self._inputs, self._aliases))
        accuracy = add_offset(dataset.baseline, dataset.span * self._offset_model.offset(columns))
        columns["accuracy"] = accuracy
        if with_spread:
            columns["span"] = np.full(len(accuracy), dataset.span)
            columns["height_above_chance"] = (accuracy - dataset.chance) / dataset.span
            columns["spread"] = self._offset_model.spread.predict(columns).clip(_LEAST_SPREAD, 1)
        return columns

    def _predict(self, columns: Mapping[str, Floats]) -> Floats:
        if self._correction is None:
            return columns["accuracy"]
        return self._full_marks * (columns["accuracy"] + self._correction(columns)).clip(0, 1)

    def __str__(self) -> str:
        trees = self._offset_model.trees
        text = f"baseline {self.dataset.baseline:.3f} + an offset by a learning curve and {trees}"
        return f"{text} + a correction from the user's trials" if self._correction else text

    def __repr__(self) -> str:
        return f"<DatasetSurrogate {self.card.name!r}: baseline {self.dataset.baseline:.3f}>"

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """From the attributes that the first release pickled."""
        arguments = (state[name] for name in ("task", "_stage2", "card", "_correction"))
        DatasetSurrogate.__init__(self, *arguments)

    def _body(self) -> dict[str, Any]:
        return {
            "dataset": self.dataset._asdict(),
            "curve": self._offset_model.curve.to_json(),
            "trees": self._offset_model.trees._body(),
            "spread": self._offset_model.spread._body(),
            "correction": self._correction.to_json() if self._correction else None,
        }

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("dataset", *OffsetModel._fields, "correction"))
        dataset = read_as(DatasetSummary, "dataset", body["dataset"])
        if not (0 <= dataset.chance <= dataset.baseline <= 1 and min(dataset[3:]) >= 1):
            expected = "0 <= chance <= baseline <= 1, and counts and widening from 1"
            raise wrong_field("dataset", expected, body["dataset"])
        trees, spread = (
            TreeEnsemble._from_body(card, check_mapping(name, body[name]))
            for name in ("trees", "spread")
        )
        offset_model = OffsetModel(LearningCurve.from_json(body["curve"]), trees, spread)
        stored = body["correction"]
        correction = None if stored is None else Correction.from_json(stored)
        return cls(dataset, offset_model, card, correction)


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
    unfamiliar = description.notes[: not description.is_familiar]
    card = dataclasses.replace(shipped.card, limits=(*unfamiliar, *shipped.card.limits))
    known = {**vars(description), **description.measures}
    dataset = DatasetSummary(*(float(known[name]) for name in DatasetSummary._fields))
    return DatasetSurrogate(dataset, shipped._offset_model, card)
