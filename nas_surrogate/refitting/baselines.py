"""What a formula is compared with: standard models, and the surrogates that are shipped."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, RidgeCV

from nas_surrogate import catalog
from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting import latency_baselines
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scales import to_scale
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.shapes import spans_decades

MEAN = "Mean"
MEAN_BY_EPOCH = "Mean at each epoch"
SHIPPED = "Shipped: "

_MAX_ROWS_PER_TREE = 4000


def predict_baselines(
    train: Problem, test: Problem, domain: Domain, *, n_trees: int, seed: int
) -> dict[str, Floats]:
    """Each baseline's predictions for the test rows, on the fitted scale.

    With no trees, the forest and boosting are left out.
    """
    known, unknown = natural_scales(train, domain), natural_scales(test, domain)
    centre, spread = known.mean(axis=0), known.std(axis=0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf
    known, unknown = (known - centre) / spread, (unknown - centre) / spread
    models = {
        "Linear": LinearRegression(),
        "Ridge": RidgeCV(alphas=np.logspace(-2, 4, 13)),
    }
    if n_trees:
        models |= {
            "Random forest": RandomForestRegressor(
                n_trees,
                min_samples_leaf=2,
                max_features=0.5,
                max_samples=min(len(train), _MAX_ROWS_PER_TREE),
                random_state=seed,
            ),
            "Boosting": HistGradientBoostingRegressor(
                max_iter=2 * n_trees,
                learning_rate=max(0.1, 4 / n_trees),
                min_samples_leaf=min(20, max(len(train) // 20, 2)),
                early_stopping=False,
                random_state=seed,
            ),
        }
    weights = train.weights * len(train)
    predicted = {
        name: model.fit(known, train.y, sample_weight=weights).predict(unknown)
        for name, model in models.items()
    }
    predicted.update(_latency(train, test) if train.rows.is_latency else _shipped(train, test))
    if (by_epoch := _mean_by_epoch(train, test)) is not None:
        predicted[MEAN_BY_EPOCH] = by_epoch
    return predicted


def natural_scales(problem: Problem, domain: Domain) -> Floats:
    """The inputs as a matrix, with the logarithm in place of each skewed one."""
    inputs = problem.rows.inputs.items()
    return np.column_stack([np.log(x) if spans_decades(name, domain) else x for name, x in inputs])


def rescaled(known: Floats, train: Problem, unknown: Floats) -> Floats:
    """Predictions from the least-squares line through one or more columns."""
    line = LinearRegression().fit(known.reshape(len(train), -1), train.y, train.weights)
    return np.asarray(line.predict(unknown.reshape(len(unknown), -1)))


def _mean_by_epoch(train: Problem, test: Problem) -> Floats | None:
    if train.rows.epoch is None or test.rows.epoch is None:
        return None
    epochs, codes = np.unique(np.nan_to_num(train.rows.epoch), return_inverse=True)
    means = np.bincount(codes, train.weights * train.y) / np.bincount(codes, train.weights)
    return np.interp(np.nan_to_num(test.rows.epoch), epochs, means) if len(epochs) > 1 else None


def _shipped(train: Problem, test: Problem) -> Iterator[tuple[str, Floats]]:
    """They only rank, so each gets a fitted line, with a term for the epoch."""
    for name in ("lemur-prior", "universal"):
        known, unknown = _scores(name, train), _scores(name, test)
        if np.isfinite(known).all() and np.isfinite(unknown).all() and _is_told(name, train):
            yield SHIPPED + name, rescaled(known, train, unknown)


def _is_told(name: str, problem: Problem) -> bool:
    """Whether anything that the surrogate reads, apart from the epoch, varies in the log."""
    read = [problem.rows.context.get(n) for n in catalog.built_in(name).inputs if n != "epoch"]
    return any(len(np.unique(x[np.isfinite(x)])) > 1 for x in read if x is not None)


def _scores(name: str, problem: Problem) -> Floats:
    surrogate, rows = catalog.built_in(name), problem.rows
    last = surrogate.card.ranges["epoch"][1]
    epoch = np.full(len(rows), last) if rows.epoch is None else np.nan_to_num(rows.epoch, nan=last)
    table = {column: rows.context.get(column, np.nan) for column in surrogate.inputs}
    epoch = np.maximum(epoch, 1)
    return np.column_stack([surrogate.predict({**table, "epoch": epoch}), np.log(epoch)])


def _latency(train: Problem, test: Problem) -> Iterator[tuple[str, Floats]]:
    ms, inputs = train.rows.target, train.rows.inputs
    predicted = {
        "Linear in all inputs, in ms": latency_baselines.linear(
            list(inputs.values()), ms, [test.rows.inputs[name] for name in inputs]
        )
    }
    known, unknown = _work(train), _work(test)
    if known and known.keys() == unknown.keys():
        predicted.update(latency_baselines.predict_baselines(known, ms, unknown))
    for name, values in predicted.items():
        # A line may go below zero, which has no logarithm.
        shown = SHIPPED + "published formula" if name == latency_baselines.PUBLISHED else name
        yield shown, to_scale(np.clip(np.nan_to_num(values), ms.min() / 2, 1e12), train.link)


def _work(problem: Problem) -> dict[str, Floats]:
    """The columns that the article's baselines read, or none if the log has no count of work."""
    known = {name: x for name, x in problem.rows.context.items() if np.isfinite(x).all()}
    if "true_macs" not in known and "nn_flops" not in known:
        return {}
    macs = np.maximum(known["true_macs"] if "true_macs" in known else known["nn_flops"] / 2, 1)
    return {"nn_flops": 2 * macs, "fp32": np.ones(len(problem)), **known, "true_macs": macs}
