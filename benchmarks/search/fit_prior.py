"""Fit the default prior on the tuning tasks, and write it into the package.

    python -m benchmarks.search.fit_prior DATA

First the terms' weights, by least squares on each run's normal score at three ages. They start
from, and are pulled towards, the rules of thumb in ``START``. Then the Gaussian process's
hyperparameters, by how well it foresees which trials of half-done searches beat the best ones.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.special import log_ndtr
from scipy.stats import spearmanr

from benchmarks.search import tasks
from nas_surrogate.decisions.gp import Points, earliness
from nas_surrogate.decisions.knowledge import FILE, TERMS, Knowledge
from nas_surrogate.decisions.model import Posterior
from nas_surrogate.decisions.prior import Prior, feature_table
from nas_surrogate.decisions.space import Space
from nas_surrogate.decisions.timeline import Timeline
from nas_surrogate.logs.trial import LoggedTrial

START = Knowledge(
    # At the end of a run; at its start; and how far the first may differ in another space.
    weights={
        "lr": [1, 1, 0.3],
        "lr_side": [0, 0.2, 0.3],
        "size": [0.5, 0.35, 0.2],
        "depth": [0.1, -0.3, 0.3],
        "norm": [0.2, 0.4, 0.3],
        "dropout": [-1, -1.5, 1],
        "batch": [-0.15, -0.35, 0.15],
        "momentum": [0, 0, 0.15],
        "adaptive": [0.2, 0.4, 0.3],
        "weight_decay": [-0.2, -0.1, 0.15],
        "l1": [-0.2, -0.1, 0.1],
        "epsilon": [-0.2, -0.2, 0.1],
        "warmup": [0, -0.7, 0.3],
        "annealing": [0, 0, 0.2],
        "epochs": [0.5, 0, 0.2],
    },
    rate={
        **{"adaptive": -2.6, "sgd": -0.8, "per_momentum": 0.8, "place": 0.68, "trust": 0.5},
        **{"width_below": 0.9, "width_above": 0.7},
    },
    kernel={
        **{"scale": 0.75, "scale_growth": 0.5, "size_scale": 1.0, "lr_scale": 0.3},
        **{"prior_doubt": 0.35, "term_doubt": 0.9, "linear_variance": 0.15},
        **{"shared_variance": 0.5, "own_variance": 0.2, "shared_memory": 3.0, "own_memory": 3.0},
        **{"offset_variance": 0.1, "noise_variance": 0.02, "smoothness": 1.5, "doubt": 0.9},
    },
    provenance="Fitted by python -m benchmarks.search.fit_prior DATA on the project's own runs, "
    "and on those of Baker et al. 2018 (AlexNet), Zimmer et al. 2021 (LCBench) and García "
    "Amboage 2022.",
)
# Each task counts as this many runs against the rules of thumb, which are held to within a spread.
_RUNS_PER_TASK = 25
_RATE_SPREADS = {"adaptive": 0.15, "sgd": 0.2, "place": 0.06}
_MAX_RUNS = 400
_N_SNAPSHOTS = 30
_N_UNTRIED = 20
# The others were chosen in whole searches. Fitted here, they make the sampler explore too little.
_FITTED = (
    *("linear_variance", "shared_variance", "own_variance", "offset_variance", "noise_variance"),
    *("shared_memory", "own_memory"),
)

Snapshot = tuple[np.ndarray, np.ndarray]


class Runs(NamedTuple):
    """A task's runs, as the model reads them."""

    space: Space
    rows: np.ndarray
    models: list[Mapping[str, float]]
    rungs: Sequence[int]
    values: np.ndarray

    def prior(self, knowledge: Knowledge) -> tuple[Prior, Points]:
        prior = Prior(knowledge, 1.0, [], {}, self.space, self.models[:64], self.rungs[-1])
        return prior, prior.points(self.rows, feature_table(self.models))


def runs_of(task: tasks.Task, *, with_models: bool = True) -> Runs:
    pool = task.pool
    order = np.random.default_rng(0).permutation(len(pool.runs))
    runs = [pool.runs[index] for index in order[:_MAX_RUNS]]
    space, timeline, values = Space(), Timeline(pool.n_steps, "report", {}), []
    for run in runs:
        space.learn(run.params, pool.distributions)
        trial = LoggedTrial(name="", state="complete", params={}, curve=dict(enumerate(run.values)))
        timeline.learn(trial)
        values.append(timeline.at_rungs(trial, pool.sign))
    models = [run.features for run in runs if with_models and run.features]
    rows = space.encode(run.params for run in runs)
    return Runs(space, rows, models, timeline.rungs, np.array(values))


def fit_terms(corpus: Sequence[Runs]) -> Knowledge:
    start = np.array([START.weights[name] for name in TERMS], dtype=float)
    spreads = [_RATE_SPREADS.get(name, 0.15) for name in START.rate]
    ages, targets = [], []
    for runs in corpus:
        columns = [0, len(runs.rungs) // 2, -1, -1]
        ages.append(earliness(np.log(runs.rungs[-1] / np.array(runs.rungs)[columns])))
        targets.append(np.column_stack([tasks.normal_scores(runs.values[:, c]) for c in columns]))

    def knowledge_at(shift: np.ndarray) -> Knowledge:
        weights = start.copy()
        weights[:, :2] += start[:, 2:] * shift[: 2 * len(TERMS)].reshape(-1, 2)
        rate = np.array([*START.rate.values()]) + spreads * shift[2 * len(TERMS) :]
        return dataclasses.replace(
            START,
            weights=dict(zip(TERMS, weights.tolist(), strict=True)),
            rate=dict(zip(START.rate, rate.tolist(), strict=True)),
        )

    def misses(shift: np.ndarray) -> np.ndarray:
        parts = [shift]
        for runs, age, target in zip(corpus, ages, targets, strict=True):
            final, first = runs.prior(knowledge_at(shift))[1].mean.T
            miss = target - final[:, None] - np.outer(first - final, age)
            parts.append((miss - miss.mean(axis=0)).ravel() * math.sqrt(_RUNS_PER_TASK / miss.size))
        return np.concatenate(parts)

    return knowledge_at(least_squares(misses, np.zeros(2 * len(TERMS) + len(spreads)), ftol=1e-3).x)


def snapshot(runs: Runs, rng: np.random.Generator) -> Snapshot:
    """Some runs, biased to good ones as a sampler's are, and what halving has shown of them."""
    n_trials = min(round(math.exp(rng.uniform(math.log(5), math.log(50)))), len(runs.rows) // 3)
    odds = np.exp(rng.uniform(0, 1) * tasks.normal_scores(runs.values[:, -1]))
    chosen = rng.choice(len(odds), n_trials + _N_UNTRIED, replace=False, p=odds / odds.sum())
    values, strictness = runs.values[chosen], rng.uniform(0.1, 0.4)
    values[n_trials:] = math.nan
    for trial in range(1, n_trials):
        for rung in range(len(runs.rungs) - 1):
            others = values[:trial, rung][~np.isnan(values[:trial, rung])]
            bar = 0.5 if rung == 0 else strictness
            # Some are cut off at random, as a running trial is.
            if (others < values[trial, rung]).mean() < bar or rng.random() < 0.1:
                values[trial, rung + 1 :] = math.nan
                break
    return chosen, values


def foresight(
    knowledge: Knowledge, corpus: Sequence[Runs], searches: Sequence[Sequence[Snapshot]]
) -> np.ndarray:
    """For each task, the log loss on whether unfinished trials beat the best finished ones."""
    losses = []
    for runs, snapshots in zip(corpus, searches, strict=True):
        prior, points = runs.prior(knowledge)
        by_snapshot = []
        for chosen, values in snapshots:
            posterior = Posterior((), values, points.take(chosen), runs.rungs, prior.kernel)
            is_open = np.isnan(values[:, -1])
            mean, deviation = posterior.process.predict_own(np.flatnonzero(is_open))
            top = np.argsort(-values[~is_open, -1])[:2]
            truth = np.sign(runs.values[chosen[is_open], -1, None] - values[~is_open, -1][top])
            lead = (mean[:, None] - posterior.final_scores[top]) / deviation[:, None]
            by_snapshot.append(-log_ndtr(np.nan_to_num(truth) * lead).clip(-7).mean())
        losses.append(np.mean(by_snapshot))
    return np.array(losses)


def fit_kernel(knowledge: Knowledge, corpus: Sequence[Runs]) -> Knowledge:
    rng = np.random.default_rng(0)
    searches = [[snapshot(runs, rng) for _ in range(_N_SNAPSHOTS)] for runs in corpus]

    def knowledge_at(shift: np.ndarray) -> Knowledge:
        moved = {
            name: START.kernel[name] * math.exp(s) for name, s in zip(_FITTED, shift, strict=True)
        }
        return dataclasses.replace(knowledge, kernel={**START.kernel, **moved})

    def loss(shift: np.ndarray) -> float:
        return 300 * foresight(knowledge_at(shift), corpus, searches).mean() + shift @ shift / 2

    options = {"maxiter": 6, "eps": 1e-3}
    return knowledge_at(
        minimize(loss, np.zeros(len(_FITTED)), method="L-BFGS-B", options=options).x
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    corpus = [runs_of(tasks.load(data, name)) for name in tasks.TUNING]
    knowledge = fit_kernel(fit_terms(corpus), corpus)
    Knowledge(
        {name: [round(one, 3) for one in three] for name, three in knowledge.weights.items()},
        {name: round(value, 3) for name, value in knowledge.rate.items()},
        {name: round(value, 3) for name, value in knowledge.kernel.items()},
        knowledge.provenance,
    ).write(FILE)
    print("Rank correlation of the prior with final values, without models:")
    for name in (*tasks.TUNING, *tasks.REPORTED):
        runs = runs_of(tasks.load(data, name), with_models=False)
        prior = runs.prior(knowledge)[1].mean[:, 0]
        found = spearmanr(prior, runs.values[:, -1]).statistic if prior.any() else 0.0
        print(f"  {name:28} {found:5.2f}{' (fitted on)' * (name in tasks.TUNING)}")


if __name__ == "__main__":
    main()
