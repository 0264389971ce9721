"""A surrogate, as the decisions use it: fed from a candidate, and asked for a ranking."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nas_surrogate import catalog
from nas_surrogate._internal.checks import is_number
from nas_surrogate.dataset.columns import ADAPTIVE_OPTIMIZER
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.surrogates.base import DIRECTION, EPOCH_COLUMN, GUESSED, Surrogate, middle_of

_LONG_RUN_EPOCHS = 50


class Opinion(NamedTuple):
    """A surrogate's score after the first and the last step. Greater is better.

    If it has none, both are NaN and ``doubt`` says why.
    """

    first: float
    last: float
    doubt: str = ""


class Advisor:
    """Asks one surrogate about candidates, and remembers its answers.

    Args:
        surrogate: What to ask.
        columns: For some of its inputs, the name of the parameter that holds it, or a constant.
        share: Its part of the belief that a study starts with. At 0, it must earn its weight.
        sign: 1 if the study maximises, else -1. It overrules a direction that was only guessed.
    """

    def __init__(
        self,
        surrogate: Surrogate,
        columns: Mapping[str, str | float],
        share: float = 1.0,
        sign: int = 1,
    ) -> None:
        self.share = share
        if surrogate.card.provenance.get(DIRECTION) != GUESSED:
            sign = 1 if surrogate.card.direction == "maximize" else -1
        self._sign = sign
        self.name = surrogate.card.name
        self._surrogate = surrogate
        self._columns = columns
        self._epoch = surrogate.card.provenance.get(EPOCH_COLUMN, "epoch")
        self._stand_ins = {name: self._stand_in(name) for name in surrogate.inputs}
        self._is_from_lemur = self.name in catalog.BUILT_IN
        self._fails_on_depthwise = any("depthwise" in limit for limit in surrogate.card.limits)
        self._opinions: dict[Candidate, Opinion] = {}
        self._n_steps: int | None = None

    def applies_to(self, candidate: Candidate) -> bool:
        """Built-in surrogates describe neural networks, so they wait until they are shown one."""
        return bool(candidate.features) or not self._is_from_lemur

    def is_suspect_on(self, candidates: Sequence[Candidate]) -> bool:
        """Whether its card warns against such models, so that the study must confirm it first."""
        return self._fails_on_depthwise and any(
            candidate.features.get("depthwise_conv_count") for candidate in candidates
        )

    def opinions(self, candidates: Sequence[Candidate], n_steps: int | None) -> list[Opinion]:
        """One opinion per candidate, for a full run of ``n_steps`` reports."""
        if n_steps != self._n_steps:
            self._opinions.clear()
            self._n_steps = n_steps
        known = self._opinions
        if new := [candidate for candidate in candidates if candidate not in known]:
            known.update(zip(new, self._ask(new), strict=True))
        return [known[candidate] for candidate in candidates]

    def _ask(self, candidates: Sequence[Candidate]) -> list[Opinion]:
        surrogate = self._surrogate
        rows = [self._row(candidate) for candidate in candidates]
        stand_ins = self._stand_ins.items()
        values = np.array([[row.get(name, v) for name, v in stand_ins] for row in rows] * 2, float)
        table = dict(zip(self._stand_ins, values.T, strict=True))
        # Formulas do not extrapolate in time, so a longer run is asked about their last epoch.
        first, last = surrogate.card.ranges.get(self._epoch, (1, math.inf))
        unit = 1 if self._epoch == "epoch" else max(first, 1)  # Steps from 100 count in hundreds.
        last = max(first, min(unit * (self._n_steps or _LONG_RUN_EPOCHS), last))
        table[self._epoch] = np.array([first] * len(rows) + [last] * len(rows), dtype=float)
        scores = (self._sign * surrogate.predict(table)).reshape(2, -1).T.tolist()

        opinions = []
        for candidate, row, (early, late) in zip(candidates, rows, scores, strict=True):
            doubt = self._doubt(candidate, row)
            if not doubt and not math.isfinite(early + late):
                doubt = f"{self.name} is undefined here"
            opinions.append(Opinion(math.nan, math.nan, doubt) if doubt else Opinion(early, late))
        return opinions

    def _row(self, candidate: Candidate) -> dict[str, float]:
        numeric = {name: value for name, value in candidate.params.items() if is_number(value)}
        roles = dict(candidate.roles)
        optimizer = str(roles.pop("optimizer", ""))
        # A parameter called "height" or "depth" is not what LEMUR means by it.
        if self._is_from_lemur:
            row = {**roles, **candidate.features}
        else:
            row = {**candidate.features, **roles, **numeric, **self._categories(candidate)}
        for column, source in self._columns.items():
            if (value := numeric.get(source) if isinstance(source, str) else source) is not None:
                row[column] = value
        is_adaptive = bool(ADAPTIVE_OPTIMIZER.search(optimizer))
        if optimizer:
            row.setdefault("adaptive", float(is_adaptive))
        if self._is_from_lemur and "lr" in row and is_adaptive:
            # LEMUR trained with SGD, whose usual 0.01 with momentum stands for Adam's 0.001.
            row.update(lr=10 * row["lr"], momentum=0.9)
        row.pop(self._epoch, None)
        return row

    def _categories(self, candidate: Candidate) -> dict[str, float]:
        """Flags under their own names, and inputs such as ``optimizer=adam``, as 0 or 1."""
        row = {}
        for name, value in candidate.params.items():
            if isinstance(value, bool):
                row[name] = float(value)
            for column in self._stand_ins:
                if column.startswith(f"{name}="):
                    row[column] = float(column == f"{name}={value}")
        return row

    def _stand_in(self, name: str) -> float:
        """The value for an input that the study lacks. A constant keeps the ranking by the rest."""
        ranges = self._surrogate.card.ranges
        if self._surrogate.accepts_unknown or name not in ranges:
            return math.nan
        return middle_of(*ranges[name])

    def _doubt(self, candidate: Candidate, row: Mapping[str, float]) -> str:
        if not self.applies_to(candidate):
            return f"{self.name} was not shown the model"
        ranges = self._surrogate.card.ranges
        for name, (low, high) in ranges.items():
            if name in row and not low <= row[name] <= high:
                return (
                    f"{name} {row[name]:g} is outside the range that {self.name} was fitted on "
                    f"({low:g} to {high:g})"
                )
        if not self._surrogate.accepts_unknown:
            for name in self._stand_ins:
                if name not in row and name not in ranges and name != self._epoch:
                    return f"{self.name} reads {name}, which no parameter or feature supplies"
        return ""
