"""Tasks that answer any parameters with a learning curve, so that a sampler's choices count.

A *recorded* task answers with the nearest real run that the search has not trained yet. A
*simulated* one answers with a regression over our own recorded runs, plus the noise of one of them.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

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

from nas_surrogate.replay.arena import Task, normal_scores
from nas_surrogate.replay.pool import Pool, Run

RECORDED = Path(__file__).parents[1] / "recorded"

# Figures are reported on these. Nothing is fitted or tuned on them, or on their search spaces.
REPORTED = [
    *("cnn-cifar10", "cnn-fashion_mnist", "mixed-sign_digits", "annealed-sign_digits"),
    *("metaqnn_cifar10", "resnets_cifar10", "lstm_ptb", "naap440", "nb201"),
    "patch32_GRU64_avg_bs128",
]
# The prior is fitted on these, and the constants of the decisions were chosen on them.
TUNING = [
    *("dense-animal_mnist", "adam-mnist", "vit-animal_mnist", "letters-mnist"),
    *("blocks-animal_mnist", "recurrent-mnist", "lcbench_blood", "mnist_cnn_6hp", "mlpf"),
    "alexnet",
]

_MAX_REPORTS = 50
_COLOUR = ("cifar10", "sign_digits")
_LOSSES = ("adam", "letters", "recurrent")
_ARCHITECTURES = ("blocks", "recurrent")

Params = Mapping[str, Any]


def curves_of(task: Task) -> np.ndarray:
    return np.array([run.values for run in task.pool.runs])


@cache
def small(task: Task) -> int:
    """A number of parameters that a fifth of the runs stay within."""
    task.begin(0)
    return int(np.quantile([task.n_params(run.params) for run in task.pool.runs[:200]], 0.2))


class Simulated(Task):
    """The curves' three main components are regressed on the parameters."""

    budget = 20

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        # The nearest run's size would not be that of the candidate.
        self.max_trials, self.has_models = 200, False

    def train(self, params: Params) -> Run:
        mean, axes, forest, noise, scale = self._fitted
        draw = zlib.crc32(repr((self.seed, sorted(params.items()))).encode()) % len(noise)
        scores = mean + _predict(forest, self.encode(params)[None])[0] @ axes + 0.6 * noise[draw]
        return Run(params=params, steps=range(len(mean)), values=np.interp(scores, *scale).tolist())

    @cached_property
    def _fitted(self) -> tuple[Any, ...]:
        curves = np.nan_to_num(curves_of(self), nan=self.pool.sign * self._worst)
        scores = normal_scores(curves)
        centred = scores - scores.mean(axis=0)
        axes = np.linalg.svd(centred, full_matrices=False).Vh[:3]
        targets, fold = centred @ axes.T, np.arange(len(scores)) % 4
        held_out = np.empty_like(targets)
        for left_out in (fold == k for k in range(4)):
            forest = _fit(self.points[~left_out], targets[~left_out])
            held_out[left_out] = _predict(forest, self.points[left_out])
        scale = np.sort(scores, axis=None), np.sort(curves, axis=None)
        forest = _fit(self.points, targets)
        return scores.mean(axis=0), axes, forest, centred - held_out @ axes, scale


class WithModules(Simulated):
    """A simulated task whose candidates are real torch modules."""

    def __init__(self, space: str, channels: int, pool: Pool) -> None:
        from benchmarks.search.cnn_spaces import SIDE

        super().__init__(pool)
        self.input_shape, self.has_models, self._space = (channels, SIDE, SIDE), True, space

    def suggest(self, trial: BaseTrial) -> None:
        from benchmarks.search.cnn_spaces import SPACES

        SPACES[self._space].suggest(trial)

    def model(self, params: Params) -> Any:
        from benchmarks.search.cnn_spaces import SPACES

        return SPACES[self._space].build(params, self.input_shape, 10)

    def n_params(self, params: Params) -> int:
        return sum(tensor.numel() for tensor in self.model(params).parameters())


class Relative(Task):
    """Another task on the same space, whose scores have this correlation with the original's.

    The rest of a score is a random smooth function, so at 0 it has an optimum of its own.
    """

    def __init__(self, original: Task, correlation: float, seed: int) -> None:
        self._original, self._correlation = original, correlation
        super().__init__(original.pool)
        self.suggest, self.has_models = original.suggest, False
        self.max_trials = original.max_trials
        rng, n_inputs = np.random.default_rng(seed), self.points.shape[1]
        self._centre, self._weights = rng.random(n_inputs), rng.exponential(size=n_inputs) ** 2
        self._usual = self._bowl(self.points).mean(), self._bowl(self.points).std()
        self._scores = np.array([self.score(self.result(run)) for run in self.pool.runs])

    def begin(self, seed: int) -> None:
        self._original.begin(seed)

    def train(self, params: Params) -> Run:
        shared = self.score(self.result(self._original.train(params)))
        own = (self._usual[0] - self._bowl(self.encode(params))) / self._usual[1]
        score = self._correlation * shared + math.sqrt(1 - self._correlation**2) * own
        return self.pool.runs[np.abs(self._scores - score).argmin()]

    def _bowl(self, points: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(points - self._centre) @ self._weights)


def _fit(points: np.ndarray, targets: np.ndarray) -> tuple[Any, list[Any]]:
    trees = ExtraTreesRegressor(30, min_samples_leaf=2, random_state=0).fit(points, targets)
    options = {"learning_rate": 0.08, "max_depth": 4, "subsample": 0.7, "max_features": 0.6}
    return trees, [
        GradientBoostingRegressor(n_estimators=120, random_state=0, **options).fit(points, column)
        for column in targets.T
    ]


def _predict(forest: tuple[Any, list[Any]], points: np.ndarray) -> np.ndarray:
    trees, boosted = forest
    # Asking each tree is many times quicker, for one row, than asking the forest.
    by_tree = [tree.tree_.predict(points.astype(np.float32))[:, :, 0] for tree in trees]
    by_boosting = np.column_stack([model.predict(points) for model in boosted])
    return 0.4 * np.mean(by_tree, axis=0) + 0.6 * by_boosting


@cache
def load(data: Path, name: str) -> Task:
    """One of our spaces as ``space-dataset``, or a public task in the folder ``curves``."""
    if (path := RECORDED / f"{name}.jsonl").exists():
        return _own(*name.split("-"), [json.loads(line) for line in path.read_text().splitlines()])
    for path in sorted((data / "curves").glob("*.space.json")):
        if space := json.loads(path.read_text()).get(name):
            return _public(path.with_name(path.name.replace("space.json", "parquet")), name, space)
    raise ValueError(f"No task is called {name!r}.")


def _public(path: Path, name: str, space: Mapping[str, Any]) -> Task:
    runs = pd.read_parquet(path, filters=[("task", "==", name)])
    lengths = runs["curve"].map(len)
    runs = runs[lengths == (length := int(lengths.mode()[0]))]
    reports = np.unique(np.linspace(0, length - 1, min(length, _MAX_REPORTS)).round()).astype(int)
    kinds = {"float": FloatDistribution, "int": IntDistribution}
    ranges = {
        k: kinds.get(one.pop("type"), CategoricalDistribution)(**one) for k, one in space.items()
    }
    records = [
        {**run, "params": json.loads(run["params"]), "curve": run["curve"][reports]}
        for run in runs.to_dict("records")
    ]
    return Task(_pool(name, runs["direction"].iloc[0], records, ranges))


def _pool(name: str, direction: Any, records: Sequence[Params], ranges: Params) -> Pool:
    runs = []
    for record in records:
        size, macs = (record.get(count, math.nan) for count in ("n_params", "macs"))
        counts = {"nn_total_params": size, "true_macs": size if pd.isna(macs) else macs}
        values = np.array(record["curve"], dtype=float).tolist()
        features = None if pd.isna(size) else counts
        runs.append(
            Run(params=record["params"], steps=range(len(values)), values=values, features=features)
        )
    return Pool(name=name, direction=direction, runs=runs, distributions=ranges)


def _own(space: str, dataset: str, runs: Sequence[Mapping[str, Any]]) -> Task:
    import torch

    from benchmarks.search import cnn_spaces, prior_spaces

    blank, labels = torch.zeros(1, 1, cnn_spaces.SIDE, cnn_spaces.SIDE), torch.zeros(1)
    distributions: dict[str, BaseDistribution] = {}
    for one in (run["params"] for run in runs):
        if one.keys() - distributions:
            trial = FixedTrial(one)
            if space in cnn_spaces.SPACES:
                cnn_spaces.SPACES[space].suggest(trial)
            else:
                prior_spaces.SPACES[space](
                    trial, cnn_spaces.Images(blank, labels, blank, labels, 10)
                )
            distributions |= trial.distributions
    pool = _pool(space, "minimize" if space in _LOSSES else "maximize", runs, distributions)
    if space in cnn_spaces.SPACES:
        return WithModules(space, 3 if dataset in _COLOUR else 1, pool)
    return Task(pool) if space in _ARCHITECTURES else Simulated(pool)
