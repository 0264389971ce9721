"""What a formula is compared with: standard models, shipped surrogates and latency baselines."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from nas_surrogate import catalog
from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.formula.expression import Expression
from nas_surrogate.latency.profile import as_profile
from nas_surrogate.names import RUN_NAMES, find_name
from nas_surrogate.refitting.observations import RefitRows
from nas_surrogate.refitting.problem import Problem, to_scale
from nas_surrogate.surrogates.base import Surrogate
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.shapes import spans_decades

MEAN = "Mean"
MEAN_BY_EPOCH = "Mean at each epoch"
TRIAL_ORDER = "Trial order"
SHIPPED = "Shipped: "

_MAX_ROWS_PER_TREE = 4000
_SORTED = 0.99

Columns = Mapping[str, Floats]

PUBLISHED = "Published, recalibrated"

_PUBLISHED_INPUTS = {"nn_total_params", "nn_total_layers", "height", "width", "channels"}
# Nominal GFLOPS and GB/s.
_NOMINAL = {"cpu": (350, 50), "gpu": (5000, 400), "npu": (1000, 100)}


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
    models = {"Linear": LinearRegression(), "Ridge": RidgeCV(alphas=np.logspace(-2, 4, 13))}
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


def trial_order(problem: Problem) -> Floats | None:
    """Each row's place in time, by the log's own numbers or else by where its trial stands.

    None if the log was sorted by its results, which then say nothing of time.
    """
    rows = problem.rows
    name = find_name(rows.context, "number", *RUN_NAMES)
    is_numbered = name is not None and np.isfinite(rows.context[name]).all()
    order = rows.context[str(name)] if is_numbered else rows.run.astype(float)
    table = pd.DataFrame({"order": order, "y": problem.y})
    for _, trials in table.groupby([problem.group, rows.run]).last().groupby(level=0):
        # Only neighbours with different results are in or out of order.
        steps = np.sign(np.diff(trials.sort_values("order")["y"]))
        if abs(steps.sum()) < _SORTED * np.abs(steps).sum():
            return order
    return None


def predict_by_order(problem: Problem, order: Floats, train: Rows, test: Rows) -> Floats:
    """The mean at each epoch, plus by how much the trials just before and after were above it."""
    known = problem.take(train)
    if (usual := _mean_by_epoch(known, problem)) is None:
        usual = np.zeros(len(problem))
    residuals = pd.Series((problem.y - usual)[train]).groupby(order[train]).mean()
    neighbours = KNeighborsRegressor(int(np.sqrt(len(residuals) / 2)) or 1)
    neighbours.fit(residuals.index.to_numpy()[:, None], residuals.to_numpy())
    return np.asarray(usual[test] + neighbours.predict(order[test, None]))


def _mean_by_epoch(train: Problem, test: Problem) -> Floats | None:
    if train.rows.epoch is None or test.rows.epoch is None:
        return None
    epochs, codes = np.unique(np.nan_to_num(train.rows.epoch), return_inverse=True)
    means = np.bincount(codes, train.weights * train.y) / np.bincount(codes, train.weights)
    return np.interp(np.nan_to_num(test.rows.epoch), epochs, means) if len(epochs) > 1 else None


def _shipped(train: Problem, test: Problem) -> Iterator[tuple[str, Floats]]:
    """They only rank, so each gets a fitted line, with a term for the epoch."""
    for name in ("lemur-prior", "universal"):
        surrogate, context = catalog.built_in(name), train.rows.context
        # It has a say only if something that it reads, apart from the epoch, varies in the log.
        read = (context[n] for n in surrogate.inputs if n in context and n != "epoch")
        if any(len(np.unique(x[np.isfinite(x)])) > 1 for x in read):
            known, unknown = _scores(surrogate, train.rows), _scores(surrogate, test.rows)
            if np.isfinite(known).all() and np.isfinite(unknown).all():
                yield SHIPPED + name, rescaled(known, train, unknown)


def _scores(surrogate: Surrogate, rows: RefitRows) -> Floats:
    last = surrogate.card.ranges["epoch"][1]
    epoch = np.full(len(rows), last) if rows.epoch is None else np.nan_to_num(rows.epoch, nan=last)
    table = {column: rows.context.get(column, np.nan) for column in surrogate.inputs}
    epoch = np.maximum(epoch, 1)
    return np.column_stack([surrogate.predict({**table, "epoch": epoch}), np.log(epoch)])


def _latency(train: Problem, test: Problem) -> Iterator[tuple[str, Floats]]:
    ms, seen, unseen = train.rows.target, train.rows.inputs.values(), test.rows.inputs.values()
    predicted = {"Linear in all inputs, in ms": _linear([*seen], ms, [*unseen])}
    known, unknown = _work(train), _work(test)
    if known and known.keys() == unknown.keys():
        predicted.update(predict_latency_baselines(known, ms, unknown))
    for name, values in predicted.items():
        # A line may go below zero, which has no logarithm.
        shown = SHIPPED + "published formula" if name == PUBLISHED else name
        yield shown, to_scale(np.clip(np.nan_to_num(values), ms.min() / 2, 1e12), train.link)


def _work(problem: Problem) -> dict[str, Floats]:
    """The columns that the article's baselines read, or none if the log has no count of work."""
    known = {name: x for name, x in problem.rows.context.items() if np.isfinite(x).all()}
    if "true_macs" not in known and "nn_flops" not in known:
        return {}
    macs = np.maximum(known["true_macs"] if "true_macs" in known else known["nn_flops"] / 2, 1)
    return {"nn_flops": 2 * macs, "fp32": np.ones(len(problem)), **known, "true_macs": macs}


def _linear(train: list[Floats], ms: Floats, test: list[Floats]) -> Floats:
    """The test rows' ms by the least-squares line through some columns."""
    known, unknown = (np.column_stack([np.ones(len(own[0])), *own]) for own in (train, test))
    scales = np.where(known.any(axis=0), np.abs(known).max(axis=0), 1.0)
    return np.asarray(unknown / scales @ np.linalg.lstsq(known / scales, ms, rcond=None)[0])


@functools.cache
def _formula(backend: str) -> Expression:
    return as_profile(f"latency-{backend}")._model.terms[0]


def _published(backend: str, table: Columns) -> Floats:
    """log(1 + ms) by the published formula. Below its domain, at the domain's edge."""
    raised = {name: np.maximum(table[name], 1.01e6) for name in ("nn_total_params", "nn_flops")}
    return np.log1p(_formula(backend).evaluate({**table, **raised}))


def predict_latency_baselines(
    train: Columns, ms: Floats, test: Columns, backend: str | None = None
) -> dict[str, Floats]:
    """The test rows' ms by the article's four baselines, and by its formula recalibrated.

    FLOPs are the article's, and MACs are true ones.
    """
    three = ("nn_flops", "true_macs", "fp32")
    rates = {p: np.mean((train["nn_flops"] / ms)[train["fp32"] == p]) for p in set(train["fp32"])}
    usual = np.mean(list(rates.values()))
    peak, bandwidth = _NOMINAL[backend or "cpu"]
    intensity = test["nn_flops"] / test["true_macs"]
    predicted = {
        "Linear in FLOPs": _linear([train["nn_flops"]], ms, [test["nn_flops"]]),
        "Linear in FLOPs, MACs, precision": _linear(
            [train[name] for name in three], ms, [test[name] for name in three]
        ),
        "PALEO": test["nn_flops"] / np.array([rates.get(p, usual) for p in test["fp32"]]),
        "Roofline": test["nn_flops"] / np.minimum(peak, intensity * bandwidth) / 1e6,
    }
    if _PUBLISHED_INPUTS.issubset(train.keys() & test.keys()):
        logs, errors = np.log1p(ms), {}
        # By default whichever fits best, as small models are outside the CPU one's domain.
        for unit in [backend] if backend else _NOMINAL:
            if np.isfinite(known := _published(unit, train)).all():
                errors[unit] = np.mean((_linear([known], logs, [known]) - logs) ** 2)
        if best := min(errors, key=errors.__getitem__, default=""):
            known, unknown = _published(best, train), _published(best, test)
            predicted[PUBLISHED] = np.expm1(_linear([known], logs, [unknown]))
    return predicted
