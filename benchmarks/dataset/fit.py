"""Fit both stages of baseline plus offset on the corpus, and write them into the package.

    python -m benchmarks.dataset.fit DATA

Whatever a later part learns from was predicted without its source: Stage 2 trains on out-of-fold
baselines, and both intervals are fitted to out-of-fold errors.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge

from benchmarks.dataset.corpus import read_corpus
from benchmarks.dataset.variants import UNSEEN
from benchmarks.surrogates.export_trees import export_boosting, export_forest
from benchmarks.surrogates.formula_scores import outer_range
from nas_surrogate.dataset import baseline
from nas_surrogate.dataset.baseline import BaselineModel, error_scale
from nas_surrogate.dataset.columns import FEATURES, INPUTS, SETTINGS
from nas_surrogate.dataset.measures import MEASURES
from nas_surrogate.dataset.offset import (
    NO_DATASET,
    CurveTerm,
    DatasetSummary,
    LearningCurve,
    OffsetModel,
    add_offset,
)
from nas_surrogate.dataset.surrogate import SHIPPED, DatasetSurrogate
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.surrogates.trees import TreeEnsemble, evaluate_terms

SCORES = Path(__file__).parents[1] / "recorded" / "dataset-scores.json"
# Each is 0 for a probe that is at chance or never wrong, where a CNN does no differently.
# The squares keep a large training set from carrying a good probe all the way to 1.
ANCHOR_TERMS = [
    "skill*(1 - skill)",
    "skill*(1 - skill)^2*log(n_train/1000)",
    "skill*(1 - skill)^2*log(growth)",
    "gain*(1 - skill)*log(growth)",
]
FOREST_TERMS = [*MEASURES, "skill", "gain", "growth", "n_train", "n_classes", "smoothness"]
_DEPTH = "log(conv_count + linear_count)"
CURVE_TERMS = [
    *("log(steps)", "log(rate)", "log(epoch)", "log(batch)", "log(1 - momentum)", "dropout"),
    *("adaptive", "adaptive*log(rate)", "adaptive*norms_per_conv"),
    *("norms_per_conv", "norms_per_conv*log(rate)", _DEPTH, f"(1 - norms_per_conv)*{_DEPTH}"),
    *("log(nn_total_params)", "log(macs_per_pixel)", "log(macs_per_param)"),
    *("log(n_classes)", "baseline_skill", "linear_skill"),
]
# So that no prediction falls as a run goes on.
_CURVE_RISING = ("log(steps)", "log(epoch)")
# On the squared weights of each part. The ceiling has no logistic to hold it.
_CURVE_PENALTIES = np.array([[3e-5], [3e-5], [3e-3]])
MODEL_TERMS = [
    *INPUTS,
    *("rate", "steps", "progress", "macs_per_pixel", "macs_per_param", "n_train", "n_classes"),
    *("progress_per_layer", "norms_per_conv"),
]
# With the two counts, the trees would learn the corpus's datasets by heart.
OFFSET_TERMS = [t for t in MODEL_TERMS if t not in ("n_train", "n_classes")]
OFFSET_TERMS += ["baseline_skill", "linear_skill"]
_RISING = ("epoch", "steps", "progress", "progress_per_layer")
SPREAD_TERMS = ["accuracy", "height_above_chance", "span", "n_train", "rate", "epoch"]
SPREAD_TERMS += ["norm_count", "true_macs", "adaptive"]
# Users' studies lack some of the inputs, so the trees must have met each of them unknown.
UNKNOWN_SHARES = {
    **{(name,): share for name, share in zip(SETTINGS, (0.08, 0.2, 0.2, 0.3, 0.3), strict=True)},
    ("adaptive", "momentum"): 0.2,
    FEATURES: 0.15,
    FEATURES[2:]: 0.1,
}
# A dataset of LEMUR's, or a recorded search, counts for as much as this many variants.
_MANY_RUNS_WEIGHT = 3.0
# LEMUR has the only big models, which the trees would otherwise hardly split off.
_BIG_MODELS_WEIGHT = 3.0
_CARD = Card(
    name="baseline-plus-offset",
    target="accuracy",
    direction="maximize",
    units="share of held-out images",
    limits=(
        "Fitted on image classifiers trained from scratch at a constant learning rate, mostly "
        "small CNNs without augmentation. It knows nothing of pretraining or schedules.",
    ),
    provenance={
        "method": "After Yen-Chia Chen's two-stage accuracy forecaster",
        "fitted_on": "Our runs on subsets of MNIST, Fashion-MNIST, Animal-MNIST, Omniglot, "
        "PneumoniaMNIST, sign-language digits, CIFAR-10 and CIFAR-100; and LEMUR (Goodarzi et al. "
        "2025, arXiv 2504.10552, MIT, ABrain One and contributors)",
        "command": "python -m benchmarks.dataset.fit DATA",
    },
)


class Fitted(NamedTuple):
    """Both stages."""

    baseline_model: BaselineModel
    offset_model: OffsetModel

    def surrogate(self, dataset: pd.Series) -> DatasetSurrogate:
        estimate = self.baseline_model.estimate(dataset.to_dict())
        summary = summary_of(dataset, estimate.value)._replace(widening=estimate.widening)
        return DatasetSurrogate(summary, self.offset_model, self.offset_model.trees.card)


def summary_of(dataset: pd.Series, value: float) -> DatasetSummary:
    return DatasetSummary(value, *dataset[["chance", "linear_error", "n_train", "n_classes"]], 1.0)


def fit(datasets: pd.DataFrame, runs: pd.DataFrame) -> Fitted:
    sources, chance = datasets["source"], datasets["chance"]
    skill = pd.Series(np.nan, datasets.index)
    for source in sources.unique():
        model = _fit_baseline(datasets[sources != source], 0.0)
        for name, dataset in datasets[sources == source].iterrows():
            skill[name] = model.skill(dataset.to_dict())
    baselines = chance + (1 - chance) * skill
    misses = (datasets["actual"] - baselines).abs() / error_scale(skill, chance)
    baseline_model = _fit_baseline(datasets, float(misses.quantile(0.9, interpolation="higher")))

    rows = training_rows(datasets, runs, baselines)
    ranged = [name for name in INPUTS if name not in ("height", "adaptive") and "count" not in name]
    card = dataclasses.replace(_CARD, ranges={n: outer_range(runs[n].dropna()) for n in ranged})
    curve, trees = fit_offset(rows)
    return Fitted(
        baseline_model,
        OffsetModel(curve, export_boosting(trees, OFFSET_TERMS, card), _fit_spread(rows)),
    )


def training_rows(datasets: pd.DataFrame, runs: pd.DataFrame, baselines: pd.Series) -> pd.DataFrame:
    """Each run as recorded, and at half the weight with some of its inputs unknown."""
    rng, parts = np.random.default_rng(0), []
    for name, whole in runs.groupby("variant"):
        masked = whole.sample(frac=0.5, random_state=rng)
        for names, share in UNKNOWN_SHARES.items():
            hidden = rng.random(len(masked)) < share
            masked = masked.assign(**{n: masked[n].mask(hidden) for n in names})
        both = pd.concat([whole, masked])
        summary = summary_of(datasets.loc[name], baselines[name])
        columns = summary.columns({n: both[n].to_numpy(float) for n in INPUTS})
        weight = (_MANY_RUNS_WEIGHT if whole["run"].nunique() > 100 else 1.0) / len(both)
        extra = {"actual": both["accuracy"].to_numpy(), "source": both["source"].to_numpy()}
        extra |= {"variant": name, "weight": weight, "span": summary.span}
        extra["is_whole"] = np.arange(len(both)) < len(whole)
        parts.append(pd.DataFrame({**summary._asdict(), **columns, **extra}))
    return pd.concat(parts, ignore_index=True)


def boosting() -> HistGradientBoostingRegressor:
    return HistGradientBoostingRegressor(
        max_iter=200,
        learning_rate=0.08,
        max_depth=6,
        max_leaf_nodes=12,
        min_samples_leaf=80,
        max_bins=63,
        max_features=0.4,
        early_stopping=False,
        random_state=0,
    )


def fit_offset(rows: pd.DataFrame) -> tuple[LearningCurve, HistGradientBoostingRegressor]:
    """The learning curve, and the trees for what it leaves."""
    curve = _fit_curve(rows[rows["is_whole"]])
    left = (rows["actual"] - rows["baseline"]) / rows["span"] - (curve(rows) - 1)
    is_big = rows["variant"].str.endswith("/lemur")
    weight = rows["weight"] * rows["span"] ** 2 * np.where(is_big, _BIG_MODELS_WEIGHT, 1)
    directions = [int(term in _RISING) for term in OFFSET_TERMS]
    model = boosting().set_params(max_iter=100, learning_rate=0.1, monotonic_cst=directions)
    return curve, model.fit(rows[OFFSET_TERMS].to_numpy(), left, weight / weight.mean())


def _fit_curve(rows: pd.DataFrame) -> LearningCurve:
    """By least squares, on rows from ``DatasetSummary.columns`` with no input hidden."""
    # By the span once: its square would be the plain squared error, but lets hard sets vanish.
    weight = (rows["weight"] * rows["span"]).to_numpy()
    weight = weight / weight.sum()
    heights = ((rows["actual"] - rows["baseline"]) / rows["span"]).to_numpy() + 1
    values = evaluate_terms([parse(text) for text in CURVE_TERMS], rows)
    terms = [_curve_term(text, x, weight) for text, x in zip(CURVE_TERMS, values.T, strict=True)]
    standard = np.nan_to_num(LearningCurve(terms, [0, 0, 0]).standardise(rows))
    design = np.column_stack([np.ones(len(rows)), standard])
    penalty = _CURVE_PENALTIES * (np.arange(design.shape[1]) > 0)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(3, -1)
        sums = weights @ design.T
        (learned, stable), ceiling = expit(sums[:2]), sums[2]
        errors = learned * stable * ceiling - heights
        slopes = [(1 - learned) * ceiling, (1 - stable) * ceiling, np.ones(len(rows))]
        gradient = (weight * errors * learned * stable * slopes) @ design + penalty * weights
        return weight @ errors**2 + (penalty * weights**2).sum(), 2 * gradient.ravel()

    # The start tells the two logistics apart: one rises with steps and rate, one falls with rate.
    start = np.zeros((3, design.shape[1]))
    start[:, :3] = [[0, 1, 1], [2, 0, -1], [1.1, 0, 0]]
    bounds = [(0 if text in _CURVE_RISING else None, None) for text in ["base", *CURVE_TERMS]] * 3
    best = minimize(loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds)
    base, *weights = best.x.reshape(3, -1).T.round(4).tolist()
    return LearningCurve([CurveTerm(*t[:5], *w) for t, w in zip(terms, weights, strict=True)], base)


def _curve_term(text: str, values: np.ndarray, weight: np.ndarray) -> CurveTerm:
    is_known = ~np.isnan(values)
    values, weight = values[is_known], weight[is_known]
    mean = np.average(values, weights=weight)
    sd = np.average((values - mean) ** 2, weights=weight) ** 0.5
    return CurveTerm(text, *(round(float(x), 4) for x in (values.min(), values.max(), mean, sd)))


def _fit_baseline(datasets: pd.DataFrame, half_width: float) -> BaselineModel:
    datasets = datasets.dropna(subset="actual")
    actual = ((datasets["actual"] - datasets["chance"]) / (1 - datasets["chance"])).clip(0)
    weight = np.where(datasets.index.str.endswith("/lemur"), _MANY_RUNS_WEIGHT, 1.0)
    terms = np.column_stack([parse(term).evaluate(datasets) for term in ANCHOR_TERMS])
    ridge = Ridge(0.05, fit_intercept=False).fit(terms, actual - datasets["skill"], weight)
    text = "skill" + "".join(
        f" + {c:.4f}*{t}" for c, t in zip(ridge.coef_, ANCHOR_TERMS, strict=True)
    )

    def card(names: list[str], **scores: float) -> Card:
        ranges = {name: (datasets[name].min(), datasets[name].max()) for name in names}
        return dataclasses.replace(_CARD, units="skill", ranges=ranges, scores=scores)

    anchor = Formula(text.replace("+ -", "- "), card(["n_train", "growth"]))
    forest = RandomForestRegressor(100, min_samples_leaf=4, max_features=1 / 3, random_state=0)
    forest.fit(datasets[FOREST_TERMS].to_numpy(), actual - anchor.predict(datasets), weight)
    forest_card = card(list(baseline.FAMILIAR), **{baseline.HALF_WIDTH: half_width})
    return BaselineModel(anchor, export_forest(forest, FOREST_TERMS, forest_card))


def _fit_spread(rows: pd.DataFrame) -> TreeEnsemble:
    """The size of the errors on an unseen source, scaled until it covers 90% of them."""
    rows = rows.assign(accuracy=np.nan)
    sources = rows["source"].unique()
    # Two sources at a time: a little pessimistic, at half the cost.
    for left_out in np.array_split(np.asarray(sources), 4):
        is_out = rows["source"].isin(left_out)
        curve, trees = fit_offset(rows[~is_out])
        out = rows[is_out]
        offsets = curve(out) - 1 + trees.predict(out[OFFSET_TERMS].to_numpy())
        rows.loc[is_out, "accuracy"] = add_offset(out["baseline"], out["span"].to_numpy() * offsets)
    rows["height_above_chance"] = (rows["accuracy"] - rows["chance"]) / rows["span"]
    errors, values = (rows["actual"] - rows["accuracy"]).abs(), rows[SPREAD_TERMS].to_numpy()
    model = HistGradientBoostingRegressor(
        max_iter=40, max_depth=3, min_samples_leaf=200, early_stopping=False, random_state=0
    ).fit(values, errors, sample_weight=rows["weight"] / rows["weight"].mean())
    ratios = errors / model.predict(values).clip(0.005)
    factor = np.quantile(ratios, 0.9, weights=rows["weight"], method="inverted_cdf")
    return export_boosting(model, SPREAD_TERMS, _CARD, factor=float(factor))


def without_unseen(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["source"] != UNSEEN.source]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    datasets, runs = map(without_unseen, read_corpus(parser.parse_args().data))
    baseline_model, offset_model = fit(datasets, runs)
    for name, part in baseline_model._asdict().items():
        part.card = dataclasses.replace(part.card, name=name)
        part.save(baseline.FITTED / f"{name}.json")
    card = dataclasses.replace(offset_model.trees.card, scores=json.loads(SCORES.read_text()))
    DatasetSurrogate(NO_DATASET, offset_model, card).save(SHIPPED)
    print(
        f"{len(datasets)} datasets, {runs['run'].nunique():,} runs. Anchor: {baseline_model.anchor}"
    )


if __name__ == "__main__":
    main()
