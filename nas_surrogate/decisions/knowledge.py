"""What is known before any search: how the usual hyperparameters and a model's size act on a run.

Each effect is a term with one weight for the start of a run and one for its end. The weights, and
the usual hyperparameters of the Gaussian process, are in ``default-prior.json``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.decisions.space import Dimension, Space
from nas_surrogate.names import ADAPTIVE_OPTIMIZER, effect_of, name_for

FILE = Path(__file__).with_name("default-prior.json")
TERMS = (
    *("lr", "lr_side", "size", "depth", "norm", "dropout", "batch", "momentum", "adaptive"),
    *("weight_decay", "l1", "epsilon", "warmup", "annealing", "epochs"),
)

_FORMAT = FileFormat(
    "nas-surrogate-prior", "a prior", ("weights", "rate", "cost", "kernel", "provenance")
)
_USUAL_MOMENTUM = 0.9


@dataclass(frozen=True)
class Knowledge:
    """The fitted constants.

    Attributes:
        weights: For each term: its weight at the end of a run, its weight at the start, and the
            standard deviation of the first among search spaces.
        rate: Where the best learning rate lies, and how fast scores fall on either side.
        cost: For some terms, their weight in the log of the time that an epoch takes.
        kernel: The usual hyperparameters of the Gaussian process.
    """

    weights: Mapping[str, list[float]]
    rate: Mapping[str, float]
    cost: Mapping[str, float]
    kernel: Mapping[str, float]
    provenance: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        """The inverse of :meth:`write`."""
        return _FORMAT.read(path, lambda stored: cls(*(stored[name] for name in _FORMAT.fields)))

    def write(self, path: Path) -> None:
        """Save it as JSON."""
        _FORMAT.write(path, vars(self))


@cache
def shipped() -> Knowledge:
    """The constants that come with the package."""
    return Knowledge.read(FILE)


def settings_of(optimizer: Any) -> dict[str, float]:
    """What the prior reads of a torch optimiser, by role."""
    groups = getattr(optimizer, "param_groups", None)
    if not groups:
        raise TypeError(f"optimizer must be a torch optimiser, but got {optimizer!r:.80}.")
    # A scheduler has already scaled the rate, to nothing at the start of a warm-up.
    group = {**groups[0], "lr": groups[0].get("initial_lr", groups[0].get("lr"))}
    is_adaptive = "betas" in group or ADAPTIVE_OPTIMIZER.search(type(optimizer).__name__)
    names = ("lr", "momentum", "weight_decay")
    settings = {name: float(group[name]) for name in names if group.get(name) is not None}
    return {"adaptive": float(bool(is_adaptive)), **settings}


class Hyperparameters:
    """Finds the usual hyperparameters among a space's parameters, and makes terms of them.

    Args:
        space: The search space.
        columns: For some roles, the name of the parameter that has it, or a fixed value.
        rate: As in :class:`Knowledge`.
        draws: Rows drawn uniformly from the space.
    """

    def __init__(
        self, space: Space, columns: Mapping[str, Any], rate: Mapping[str, float], draws: Floats
    ) -> None:
        self._rate = rate
        self._dimensions = list(space.dimensions.values())
        names = list(space.dimensions)
        self._fixed = {key: value for key, value in columns.items() if value not in names}
        self._columns: dict[str | None, list[int]] = {}
        for column, name in enumerate(names):
            self._columns.setdefault(effect_of(name), []).append(column)
        self._columns |= {key: [names.index(v)] for key, v in columns.items() if v in names}
        rates = {names[column]: column for column in self._numeric("lr")}
        self.lr_columns = [rates.pop(name_for("lr", rates) or min(rates)) for _ in list(rates)]
        self.size_columns = self._numeric("width") + self._numeric("depth")
        self._rate_shifts = [self._shift_for_range(one, draws) for one in self.lr_columns]

    def terms(self, rows: Floats, features: Mapping[str, Floats]) -> tuple[Floats, Floats]:
        """A column for each of ``TERMS``, with NaN where a row does not tell.

        With it comes by how many powers of ten each rate is above the best one to expect.
        """
        with np.errstate(all="ignore"):
            momentum, is_adaptive = self._momentum(rows), self.is_adaptive(rows)
            excess = self._shifted_rates(rows) - self._best_rate(momentum, is_adaptive)
            width = np.where(excess < 0, self._rate["width_below"], self._rate["width_above"])
            depth = np.log1p(self.number("depth", rows))
            size = 1.5 * self.number("width", rows, np.log)
            norm = self._matches("norm", rows, "true|1|batch.*|layer.*")
            if "nn_total_params" in features:
                counts = features["nn_total_params"] * features["true_macs"]
                size = np.log1p(counts) / 2
            if "norm_count" in features and "norm" not in self._columns:
                norm = np.minimum(features["norm_count"], 1)
            terms = {
                "lr": -np.log1p(np.square(excess / width)),
                "lr_side": np.tanh(excess),
                "size": size,
                "depth": depth,
                "norm": norm,
                "dropout": np.square(self.number("dropout", rows).clip(0, 1)),
                "batch": self.number("batch", rows, np.log),
                "momentum": momentum,
                "adaptive": is_adaptive,
                "weight_decay": np.log1p(self.number("weight_decay", rows) / 3e-3),
                "l1": np.log1p(self.number("l1", rows) / 1e-4),
                "epsilon": np.log1p(self.number("epsilon", rows) / 1e-3),
                "warmup": self._place("warmup", rows),
                "annealing": self._matches("annealing", rows, ".*(cos|lin|step|poly|cycle|exp).*"),
                "epochs": self.number("epochs", rows, np.log),
            }
        matrix = np.array([terms[name] for name in TERMS]).T
        return np.where(np.isfinite(matrix), matrix, np.nan), excess

    def number(self, role: str, rows: Floats, transform: Any = np.asarray) -> Floats:
        """For each row, the mean of the parameters with this role, or its fixed value, or NaN."""
        columns = self._numeric(role)
        if not columns:
            fixed = self._fixed.get(role)
            return np.full(
                len(rows), math.nan if isinstance(fixed, str | None) else transform(fixed)
            )
        values = transform(rows[:, columns])
        if len(columns) == 1:
            return np.asarray(values[:, 0])
        is_known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.where(is_known, values, 0).sum(axis=1) / is_known.sum(axis=1))

    def is_adaptive(self, rows: Floats) -> Floats:
        """1 for an optimiser such as Adam, 0 for another, and NaN if nothing tells."""
        found = self._matches("optimizer", rows, f".*({ADAPTIVE_OPTIMIZER.pattern}).*")
        hints = {*self._columns, *self._fixed}
        guess = 1.0 if hints & {"beta", "epsilon"} else 0.0 if "momentum" in hints else math.nan
        guess = self._fixed.get("adaptive", guess)
        return np.where(np.isnan(found), guess, found)

    def _shifted_rates(self, rows: Floats) -> Floats:
        """The log of the learning rate, less how far its range lies from the usual one.

        Of several, as ``adam_lr`` and ``sgd_lr``, it is the plainest one that each row has.
        """
        rates = np.full(len(rows), math.nan)
        for column, shift in zip(self.lr_columns, self._rate_shifts, strict=True):
            own = np.log10(np.maximum(rows[:, column], 1e-12)) - shift
            rates = np.where(np.isnan(rates), own, rates)
        return rates

    def _best_rate(self, momentum: Floats, is_adaptive: Floats) -> Floats:
        """The log of the learning rate that usually suits each row's optimiser."""
        # Among a choice of optimisers, SGD is mostly left at torch's default of no momentum.
        usual = 0.0 if "optimizer" in self._columns else -math.log10(1 - _USUAL_MOMENTUM)
        momentum = np.where(np.isnan(momentum), usual, momentum)
        for_sgd = self._rate["sgd"] - self._rate["per_momentum"] * momentum
        share = np.where(np.isnan(is_adaptive), 0.5, is_adaptive)
        return share * self._rate["adaptive"] + (1 - share) * for_sgd

    def _shift_for_range(self, column: int, rows: Floats) -> float:
        """People search around what has worked for them, so the range is evidence too.

        One that leaves out the usual rate, and lies around that of fine-tuning, is for that.
        """
        dimension, rate = self._dimensions[column], self._rate
        high = math.log10(max(dimension.high, 1e-12))
        low = math.log10(dimension.low) if dimension.low > 0 else high - 3
        usual = float(self._best_rate(self._momentum(rows), self.is_adaptive(rows)).mean())
        guesses = np.array([low + rate["place"] * (high - low), usual, rate["fine_tuning"]])
        is_usual = math.exp(-((max(low - usual, usual + 0.3 - high, 0) / 0.5) ** 2))
        is_around = math.exp(-(((2 * guesses[2] - low - high) / (high - low + 1e-9) / 0.5) ** 2))
        trust = rate["trust"] / (4 if np.isnan(self.is_adaptive(rows)).all() else 1)
        weights = [1, trust * is_usual, 4 * (1 - is_usual) * is_around]
        return float(np.average(guesses, weights=weights)) - usual

    def _momentum(self, rows: Floats) -> Floats:
        """The log of the number of steps that it averages over."""
        return -np.log10(1 - self.number("momentum", rows).clip(0, 0.995))

    def _numeric(self, role: str) -> list[int]:
        return [c for c in self._columns.get(role, ()) if self._dimensions[c].categories is None]

    def _first(self, role: str) -> tuple[int, Dimension | None]:
        column = self._columns.get(role, [-1])[0]
        return column, self._dimensions[column] if column >= 0 else None

    def _place(self, role: str, rows: Floats) -> Floats:
        column, dimension = self._first(role)
        if dimension is None or dimension.categories is not None:
            return self._matches(role, rows, "true")
        return (rows[:, column] / (dimension.high or 1)).clip(0, 1)

    def _matches(self, role: str, rows: Floats, pattern: str) -> Floats:
        """1 where the role's category is spelled so, 0 where it is not, and NaN if it is absent."""
        column, dimension = self._first(role)
        if dimension is None or dimension.categories is None:
            fixed = self._fixed.get(role)
            found = float(bool(re.fullmatch(pattern, str(fixed), re.IGNORECASE)))
            return np.full(len(rows), math.nan if fixed is None else found)
        found_for = [bool(re.fullmatch(pattern, str(c), re.I)) for c in dimension.categories]
        return np.array([*found_for, math.nan])[dimension.position(rows[:, column]).astype(int)]
