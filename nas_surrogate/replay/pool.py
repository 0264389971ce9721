"""A pool: the recorded full runs of one task."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from nas_surrogate.features import Features

MIN_RUNS = 10


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run that trained to the end.

    Attributes:
        params: Its hyperparameters.
        steps: The step of each report, rising.
        values: The value of each report.
        result: What the run is judged by, if that is not its last report.
        features: The columns of its model's features, if known.
        seconds: The time from its start to each report, if recorded.
    """

    params: Mapping[str, Any]
    steps: Sequence[int]
    values: Sequence[float]
    result: float | None = None
    features: Mapping[str, float] | None = None
    seconds: Sequence[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Runs that can be compared with each other, and what was left out on the way to them."""

    name: str
    direction: Literal["maximize", "minimize"]
    runs: Sequence[Run]
    distributions: Mapping[str, BaseDistribution]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        n_usable = int(np.isfinite(self.scores).sum())
        if n_usable < MIN_RUNS:
            raise ValueError(
                f"Replay needs at least {MIN_RUNS} runs that trained to the end with a finite "
                f"result, but {self.name} has {n_usable}. {' '.join(self.notes)}".strip()
            )
        if self.n_steps < 2:
            raise ValueError(
                f"Replay needs curves of two or more reports, but those of {self.name} have one."
            )

    @property
    def sign(self) -> int:
        """What turns a value into one where greater is better."""
        return 1 if self.direction == "maximize" else -1

    @cached_property
    def scores(self) -> np.ndarray[Any, np.dtype[np.float64]]:
        """Each run's result, with greater as better and one that is not finite as the worst."""
        last = [run.values[-1] if run.result is None else run.result for run in self.runs]
        return np.array([self.sign * v if math.isfinite(v) else -math.inf for v in last])

    @cached_property
    def n_steps(self) -> int:
        """The number of reports of a full run."""
        return max(len(run.values) for run in self.runs)

    @cached_property
    def has_seconds(self) -> bool:
        """Whether every run was timed."""
        return all(run.seconds is not None for run in self.runs)

    def winning_score(self, top: float) -> float:
        """The lowest score among the best ``top`` share of the runs."""
        ranked = np.sort(self.scores[np.isfinite(self.scores)])[::-1]
        return float(ranked[min(math.ceil(top * len(self.runs)), len(ranked)) - 1])


def infer_distributions(runs: Sequence[Run]) -> dict[str, BaseDistribution]:
    """A search space that holds every run's parameters, for tables that come without one."""
    seen: dict[str, list[Any]] = {}
    for run in runs:
        for name, value in run.params.items():
            seen.setdefault(name, []).append(value)
    distributions: dict[str, BaseDistribution] = {}
    for name, values in seen.items():
        if all(type(value) in (int, float) for value in values):
            low, high = min(values), max(values)
            # Half of a uniform sample lies above the middle of its range, but little of a log one.
            is_log = low > 0 and bool(np.median(values) < low + (high - low) / 3)
            distributions[name] = FloatDistribution(low, high, log=is_log)
        else:
            # A choice may be a list, which cannot be hashed.
            choices = list({repr(v): v for v in values}.values())
            # Optuna warns that a list cannot be stored, but replay stores nothing.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                distributions[name] = CategoricalDistribution(choices)
    return distributions


def features_of(run: Run) -> Features | None:
    """The inverse of ``Features.columns()``, for a row that may lack some of them."""
    if not run.features:
        return None
    counts = {name: int(value) for name, value in run.features.items()}
    shape = tuple(counts.get(name, 0) for name in ("channels", "height", "width"))
    return Features(
        params=counts["nn_total_params"],
        macs=counts["true_macs"],
        layers=counts.get("leaf_layers", 0),
        depth=counts.get("depth", 0),
        lemur={name: count for name, count in counts.items() if name.startswith("nn_")},
        input_shape=shape if all(shape) else None,
        conv_count=counts.get("conv_count", 0),
        depthwise_conv_count=counts.get("depthwise_conv_count", 0),
        linear_count=counts.get("linear_count", 0),
        norm_count=counts.get("norm_count", 0),
        activation_elements=counts.get("activation_elements", 0),
    )
