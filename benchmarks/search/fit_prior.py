"""Fit the default prior on sweeps that no suite scores, and write it into the package.

    python -m benchmarks.search.fit_prior DATA

The terms' weights are fitted by least squares on each run's normal score at three ages, and those
of its cost on the log of its seconds. Both start from, and are pulled towards, the rules of thumb
in ``START``. Those, and the Gaussian process's constants, were chosen in searches on ``curves``.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from benchmarks.search import tasks
from benchmarks.search.suites import SUITES
from nas_surrogate.decisions.gp import Points, earliness
from nas_surrogate.decisions.knowledge import FILE, TERMS, Knowledge
from nas_surrogate.decisions.prior import Prior, feature_table
from nas_surrogate.decisions.space import Space
from nas_surrogate.replay.task import normal_scores

START = Knowledge(
    # At the end of a run; at its start; and how far the first may differ in another space.
    weights={
        "lr": [1.2, 0.8, 0.33],
        "lr_side": [0, 0.25, 0.45],
        "size": [0.5, 0.35, 0.22],
        "depth": [-0.1, -0.4, 0.33],
        "norm": [0.25, 0.4, 0.33],
        "dropout": [-0.7, -1.1, 1.1],
        "batch": [-0.12, -0.35, 0.17],
        "momentum": [0, 0, 0.17],
        "adaptive": [0.2, 0.4, 0.33],
        "weight_decay": [-0.25, -0.1, 0.25],
        "l1": [-0.2, -0.1, 0.11],
        "epsilon": [-0.2, -0.2, 0.11],
        "warmup": [0, -0.7, 0.33],
        "annealing": [0, 0, 0.22],
        "epochs": [0.9, 0.2, 0.22],
    },
    rate={
        **{"adaptive": -2.5, "sgd": -0.8, "per_momentum": 0.8, "fine_tuning": -4.85},
        **{"place": 0.68, "trust": 1.2, "width_below": 0.9, "width_above": 0.75},
    },
    cost={"size": 0.25, "depth": 0.3, "batch": -0.35},
    kernel={
        **{"scale": 0.52, "lr_scale": 0.33, "edge": 0.2, "prior_doubt": 0.35, "doubt": 1.0},
        **{"linear_variance": 0.17, "shared_variance": 0.48, "own_variance": 0.16},
        **{"offset_variance": 0.04, "noise_variance": 0.02},
        **{"shared_memory": 5.5, "own_memory": 5.0, "smoothness": 1.3},
    },
    provenance="Fitted by python -m benchmarks.search.fit_prior DATA on the project's own runs, "
    "and on those of Pineda Arango et al. 2024, Klein and Hutter 2019, Eggensperger et al. 2021 "
    "and Salinas et al. 2020.",
)
OWN = ("dense-animal_mnist", "adam-mnist")
SWEEPS = ("quicktune", "fcnet", "hpobench_mlp", "deepar")
# Each family counts as this many runs against the rules of thumb, which are held within a spread.
_RUNS_PER_FAMILY = 10
_RATE_SPREADS = {"place": 0.06, "trust": 0.4}
# These sweeps record no counts, and train to convergence, which favours low rates.
_SAY = {"size": 0, "lr_side": 0.25}
_MAX_RUNS, _MAX_TASKS = 300, 6


class Runs(NamedTuple):
    """A task's runs, as the model reads them, and what each counts for."""

    space: Space
    rows: np.ndarray
    models: list[Mapping[str, float]]
    ages: np.ndarray
    scores: np.ndarray
    seconds: np.ndarray
    weight: float

    def points(self, knowledge: Knowledge) -> Points:
        prior = Prior(knowledge, 1.0, [], {}, self.space, self.models[:64], None)
        return prior.points(self.rows, feature_table(self.models))


def runs_of(data: Path, name: str, n_in_family: int = 1) -> Runs:
    pool, space = tasks.load(data, name).pool, Space()
    order = np.random.default_rng(0).permutation(len(pool.runs))[:_MAX_RUNS]
    runs, curves = [pool.runs[i] for i in order], [pool.curves[i] for i in order]
    space.learn(dict.fromkeys(pool.distributions), pool.distributions)
    shares = np.clip([0.02, 0.2, 1, 1], 1 / pool.n_steps, 1)
    values = np.array([[one[math.ceil(s * len(one)) - 1] for s in shares] for one in curves])
    values = np.nan_to_num(pool.sign * values, nan=-math.inf)
    return Runs(
        space,
        space.encode(run.params for run in runs),
        [run.features for run in runs if run.features],
        -np.log(shares),
        np.transpose([normal_scores(column) for column in values.T]),
        np.array([run.seconds or math.nan for run in runs]),
        math.sqrt(_RUNS_PER_FAMILY / n_in_family / len(runs)),
    )


def fit(corpus: Sequence[Runs]) -> Knowledge:
    start = np.array([START.weights[name] for name in TERMS], dtype=float)
    spreads = np.array([_RATE_SPREADS.get(name, 0.15) for name in START.rate])
    ends = np.cumsum([2 * len(TERMS), len(START.rate), len(START.cost)])

    def knowledge_at(shift: np.ndarray) -> Knowledge:
        weights, (of_terms, of_rate, of_cost) = start.copy(), np.split(shift, ends[:-1])
        of_terms = of_terms * np.repeat([_SAY.get(name, 1) for name in TERMS], 2)
        of_cost = of_cost * [_SAY.get(name, 1) for name in START.cost]
        weights[:, :2] += start[:, 2:] * of_terms.reshape(-1, 2)
        rate, cost = (
            [*START.rate.values()] + spreads * of_rate,
            [*START.cost.values()] + of_cost / 5,
        )
        return dataclasses.replace(
            START,
            weights=dict(zip(TERMS, weights.tolist(), strict=True)),
            rate=dict(zip(START.rate, rate.tolist(), strict=True)),
            cost=dict(zip(START.cost, cost.tolist(), strict=True)),
        )

    def misses(shift: np.ndarray) -> np.ndarray:
        parts = [shift]
        for runs in corpus:
            points = runs.points(knowledge_at(shift))
            final, first = points.mean.T
            miss = runs.scores - final[:, None] - np.outer(first - final, earliness(runs.ages))
            slowness = np.nan_to_num(np.log(runs.seconds) - points.cost.sum(axis=1))
            parts += [
                runs.weight * (one - one.mean(axis=0)).ravel() for one in (miss / 2, slowness)
            ]
        return np.concatenate(parts)

    return knowledge_at(least_squares(misses, np.zeros(ends[-1]), ftol=1e-3).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    corpus = [runs_of(data, name) for name in OWN]
    for family in SWEEPS:
        names = [*json.loads((data / "sweeps" / f"{family}.space.json").read_text())][:_MAX_TASKS]
        corpus += [runs_of(data, name, len(names)) for name in names]
    found = fit(corpus)
    parts = (found.weights, found.rate, found.cost, found.kernel)
    rounded = ({name: np.round(one, 3).tolist() for name, one in part.items()} for part in parts)
    Knowledge(*rounded, found.provenance).write(FILE)
    print("Rank correlation of the prior with final values, and with seconds:")
    for name in SUITES["curves"]:
        points = (runs := runs_of(data, name)).points(found)
        pairs = (points.mean[:, 0], runs.scores[:, -1]), (points.cost.sum(axis=1), runs.seconds)
        print(f"  {name:28}", *(f"{spearmanr(*pair).statistic:5.2f}" for pair in pairs))


if __name__ == "__main__":
    main()
