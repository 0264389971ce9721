"""The benchmarks' tasks by name. docs/benchmarks.md says how each kind answers a proposal."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import BaseTrial, FixedTrial
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.linear_model import Ridge

from benchmarks.search.pools import RECORDED, lemur_pool, pool_of, run_of
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import name_for
from nas_surrogate.replay.pool import Pool
from nas_surrogate.replay.task import Answer, Params, RaggedTask, Task, normal_scores, resampled

# Fitted tasks and earlier studies. Delete the folder when the code that makes them changes.
on_disk = joblib.Memory(os.environ.get("ARENA_CACHE", "build/arena-cache"), verbose=0).cache

_MAX_REPORTS = 50
_COLOUR = ("cifar10", "sign_digits")
_LOSSES = ("adam", "letters", "recurrent")
_WITH_MODULES = ("cnn", "mixed", "annealed")
_ARCHITECTURES = ("blocks", "recurrent")


@cache
def sizes_of(task: Task) -> np.ndarray:
    """The numbers of parameters of a sample of the runs."""
    task.begin(0)
    sample = np.random.default_rng(0).permutation(len(task.pool.runs))[:200]
    return np.array([task.n_params(task.pool.runs[index].params) for index in sample])


class _Regression:
    """A blend of extra trees and boosting."""

    def __init__(self, points: np.ndarray, targets: np.ndarray) -> None:
        forest = ExtraTreesRegressor(30, min_samples_leaf=2, random_state=0)
        self._trees = [tree.tree_ for tree in forest.fit(points, targets.squeeze())]
        options = {"learning_rate": 0.08, "max_depth": 4, "subsample": 0.7, "max_features": 0.6}
        self._boosted = [
            GradientBoostingRegressor(n_estimators=120, random_state=0, **options).fit(points, one)
            for one in targets.T
        ]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        # Asking each tree is many times quicker, for one row, than asking the forest.
        by_tree = [tree.predict(points.astype(np.float32)) for tree in self._trees]
        by_boosting = np.column_stack([model.predict(points) for model in self._boosted])
        return 0.4 * np.mean(by_tree, axis=0).reshape(len(points), -1) + 0.6 * by_boosting


class _Fit(NamedTuple):
    mean: np.ndarray
    axes: np.ndarray
    components: _Regression
    noise: np.ndarray
    scale: tuple[np.ndarray, np.ndarray]
    cost_trend: Ridge
    cost_rest: _Regression


@on_disk
def _fit(points: np.ndarray, curves: np.ndarray, log_costs: np.ndarray) -> _Fit:
    scores = normal_scores(curves)
    centred = scores - scores.mean(axis=0)
    axes = np.linalg.svd(centred, full_matrices=False).Vh[:3]
    targets, fold = centred @ axes.T, np.arange(len(scores)) % 4
    held_out = np.empty_like(targets)
    for left_out in (fold == k for k in range(4)):
        held_out[left_out] = _Regression(points[~left_out], targets[~left_out])(points[left_out])
    # Trees cannot go past the dearest run that they saw, so a line carries the cost's trend.
    trend = Ridge(0.1).fit(points, log_costs)
    return _Fit(
        mean=scores.mean(axis=0),
        axes=axes,
        components=_Regression(points, targets),
        noise=centred - held_out @ axes,
        scale=(np.sort(scores, axis=None), np.sort(curves, axis=None)),
        cost_trend=trend,
        cost_rest=_Regression(points, (log_costs - trend.predict(points))[:, None]),
    )


class Simulated(Task):
    """The curves' three main components and the cost are regressed on the parameters."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        # The nearest run's size would not be that of the candidate.
        self.budget, self.max_trials, self.has_models = 20, 200, False

    def answer(self, params: Params) -> Answer:
        fit, point = self._fitted, self.encode(params)[None]
        draw = zlib.crc32(repr((self.seed, sorted(params.items()))).encode()) % len(fit.noise)
        scores = fit.mean + fit.components(point)[0] @ fit.axes + 0.6 * fit.noise[draw]
        values = np.interp(scores, *fit.scale).tolist()
        trend = point[0] @ fit.cost_trend.coef_ + fit.cost_trend.intercept_
        return Answer(values, values[-1], math.exp(trend + fit.cost_rest(point).item()))

    @cached_property
    def _fitted(self) -> _Fit:
        worst = self.pool.sign * (self.pool.sign * self.results).min()
        return _fit(self.points, np.nan_to_num(self.pool.curves, nan=worst), np.log(self.costs))


class _WithModules(Task):
    def n_params(self, params: Params) -> int:
        return sum(tensor.numel() for tensor in self.model(params).parameters())


class SimulatedCnn(Simulated, _WithModules):
    """A simulated task whose candidates are real torch modules."""

    def __init__(self, pool: Pool, space: str, channels: int) -> None:
        from benchmarks.search.cnn_spaces import SIDE, SPACES

        super().__init__(pool)
        self.input_shape, self.has_models, self._space = (channels, SIDE, SIDE), True, SPACES[space]

    def suggest(self, trial: BaseTrial) -> None:
        self._space.suggest(trial)

    def model(self, params: Params) -> Any:
        return self._space.build(params, self.input_shape, 10)


class Tabulated(_WithModules):
    """Every architecture has a final result and no curve. A repeat costs as much again."""

    input_shape = (3, 16, 16)

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self.budget, self.max_trials, self.has_models = 60, 150, True
        self._rows = {frozenset(run.params.items()): row for row, run in enumerate(pool.runs)}

    def model(self, params: Params) -> Any:
        from benchmarks.search import architectures

        return getattr(architectures, self.pool.name.partition("-")[0])(params)

    def answer(self, params: Params) -> Answer:
        row = self._rows[frozenset(params.items())]
        return Answer(self.pool.curves[row], float(self.results[row]), float(self.costs[row]))


class Unrelated(Task):
    """Another task on the same space, which scores a random smooth function of the parameters."""

    def __init__(self, original: Task, seed: int) -> None:
        super().__init__(original.pool)
        self.suggest, self.has_models = original.suggest, False
        rng, n_inputs = np.random.default_rng(seed), self.points.shape[1]
        self._centre, self._steepness = rng.random(n_inputs), rng.exponential(size=n_inputs) ** 2
        self._usual = self._bowl(self.points).mean(), self._bowl(self.points).std()
        self._scores = np.array([self.score(result) for result in self.results])

    def answer(self, params: Params) -> Answer:
        score = (self._usual[0] - self._bowl(self.encode(params))) / self._usual[1]
        row = np.abs(self._scores - score).argmin()
        return Answer(self.pool.curves[row], float(self.results[row]), float(self.costs[row]))

    def _bowl(self, points: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(points - self._centre) @ self._steepness)


@cache
def load(data: Path, name: str) -> Task:
    """One of our spaces as ``space-dataset``, a table of architectures, or a public task."""
    if (path := RECORDED / f"{name}.jsonl").exists():
        return _own(name, [json.loads(line) for line in path.read_text().splitlines()])
    if name.startswith("cells-"):
        return _cells(data, name)
    if name == "channel_resnet":
        return _channel_resnet(data, name)
    if name.startswith("lemur"):
        return Task(lemur_pool(data, name))
    for path in sorted(data.glob("*/*.space.json")):
        if space := json.loads(path.read_text()).get(name):
            return _public(path.with_name(path.name.replace("space.json", "parquet")), name, space)
    raise ValueError(f"No task is called {name!r}.")


def _public(path: Path, name: str, space: Mapping[str, Any]) -> Task:
    rows = pd.read_parquet(path, filters=[("task", "==", name)])
    rows["params"] = rows["params"].map(json.loads)
    kinds = {"float": FloatDistribution, "int": IntDistribution}
    ranges = {k: kinds.get(v.pop("type"), CategoricalDistribution)(**v) for k, v in space.items()}
    if epochs := name_for("epochs", space):
        # A run that diverged has times only up to there, so all are timed by their pace.
        times = rows["report_seconds"].map(lambda own: () if own is None else own)
        pace = times.map(lambda own: own[-1] / len(own) if len(own) else math.nan)
        lengths = [params[epochs] for params in rows["params"]]
        rows["seconds"] = pace.fillna(pace.median()).fillna(1) * lengths
    else:
        length = int(rows["curve"].map(len).mode()[0])
        rows = rows[rows["curve"].map(len) == length].copy()
        rows["curve"] = rows["curve"].map(lambda own: resampled(own, min(length, _MAX_REPORTS)))
    pool = pool_of(name, rows["direction"].iloc[0], _runs(rows.to_dict("records")), ranges)
    return RaggedTask(pool, epochs) if epochs else Task(pool)


def _runs(records: Sequence[Mapping[str, Any]]) -> list[LoggedTrial]:
    runs = []
    for record in records:
        size, macs = record.get("n_params"), record.get("macs")
        counts = {"nn_total_params": size, "true_macs": size if pd.isna(macs) else macs}
        seconds = record.get("cpu_s", record.get("seconds"))
        features = {} if pd.isna(size) else counts
        runs.append(run_of(record["params"], record["curve"], seconds, features))
    return runs


def _own(name: str, records: Sequence[Mapping[str, Any]]) -> Task:
    space, dataset = name.split("-")
    direction = "minimize" if space in _LOSSES else "maximize"
    pool = pool_of(name, direction, _runs(records), _ranges(space, [r["params"] for r in records]))
    if space in _WITH_MODULES:
        return SimulatedCnn(pool, space, 3 if dataset in _COLOUR else 1)
    return Task(pool) if space in _ARCHITECTURES else Simulated(pool)


@on_disk
def _ranges(space: str, settings: Sequence[Params]) -> dict[str, BaseDistribution]:
    import torch

    from benchmarks.search import cnn_spaces, prior_spaces

    blank, labels = torch.zeros(1, 1, cnn_spaces.SIDE, cnn_spaces.SIDE), torch.zeros(1)
    ranges: dict[str, BaseDistribution] = {}
    for params in settings:
        if params.keys() - ranges:
            trial = FixedTrial(params)
            if space in cnn_spaces.SPACES:
                cnn_spaces.SPACES[space].suggest(trial)
            else:
                images = cnn_spaces.Images(blank, labels, blank, labels, 10)
                prior_spaces.SPACES[space](trial, images)
            ranges |= trial.distributions
    return ranges


def _cells(data: Path, name: str) -> Task:
    rows, dataset = pd.read_parquet(data / "nasbench201.parquet"), name.removeprefix("cells-")
    edges = [f"op{edge}" for edge in range(6)]
    columns = rows[edges].to_dict("records"), rows[f"{dataset}_val_acc_0"]
    runs = [
        run_of(params, [accuracy], seconds)
        for params, accuracy, seconds in zip(*columns, rows[f"{dataset}_train_time"], strict=True)
    ]
    operators = CategoricalDistribution(sorted(rows["op0"].unique()))
    return Tabulated(pool_of(name, "maximize", runs, dict.fromkeys(edges, operators)))


def _channel_resnet(data: Path, name: str) -> Task:
    rows = pd.read_parquet(data / "curves" / f"{name}.parquet")
    settings = [json.loads(text) for text in rows["params"]]
    runs = [run_of(one, curve[-1:]) for one, curve in zip(settings, rows["curve"], strict=True)]
    ranges = {}
    for layer in settings[0]:
        low, second, *_, high = sorted({one[layer] for one in settings})
        ranges[layer] = IntDistribution(low, high, step=second - low)
    return Tabulated(pool_of(name, "maximize", runs, ranges))
