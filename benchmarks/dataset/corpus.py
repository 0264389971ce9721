"""The corpus as tables: one row of measures per dataset, and one row per run and scored epoch."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.dataset.variants import RUNS, VARIANTS, Variant, build, read_source
from benchmarks.lemur import read_curves
from benchmarks.search.pools import load_pool
from nas_surrogate.dataset.baseline import BASELINE_EPOCHS
from nas_surrogate.dataset.columns import INPUTS, SETTINGS, is_adaptive
from nas_surrogate.dataset.description import inputs_of, read_sample
from nas_surrogate.dataset.images import load_images
from nas_surrogate.dataset.measures import measure
from nas_surrogate.names import name_for

MEASURED = RUNS.with_name("dataset-measures.csv")
# LEMUR's name for a source, and the size of its training set. The shared sets are about a tenth
# of those, and so stand for the sample that Stage 1 would draw.
_LEMUR = {
    "mnist": ("mnist", 60_000),
    "cifar-10": ("cifar10", 50_000),
    "cifar-100": ("cifar100", 50_000),
}
# The pruner's recorded searches with a constant learning rate. They add other kinds of model.
_POOLS = [("cnn", "cifar10"), ("cnn", "fashion_mnist")]
_POOLS += [("mixed", source) for source in ("animal_mnist", "pneumoniamnist", "sign_digits")]
_POOL_EPOCHS = (1, 3, 10, 15)
_POOL_CACHE = Path(__file__).parents[2] / "build" / "dataset-pools.csv"
_LEMUR_EPOCHS = (1, 2, 5, 10, 20, 50)
_LEMUR_RUNS = 250  # Of each length.


def read_corpus(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The datasets, by variant, and the runs. ``actual`` is a dataset's true baseline, if known."""
    runs = pd.concat([_own_runs(), _pool_runs(data), _lemur_runs(data)], ignore_index=True)
    runs["source"] = runs["variant"].str.split("/").str[0]
    last = runs[runs["epoch"] == BASELINE_EPOCHS].groupby("variant")
    sources = runs.groupby("variant")["source"].first()
    datasets = _measures(data, list(sources.index))
    return datasets.assign(source=sources, actual=last["accuracy"].quantile(0.9)), runs


def _own_runs() -> pd.DataFrame:
    wide = pd.read_csv(RUNS).rename_axis("run").reset_index()
    runs = pd.wide_to_long(wide, "accuracy", "run", "epoch", sep="_").dropna(subset="accuracy")
    runs = runs.reset_index().assign(adaptive=lambda t: (t["optimizer"] == "adam").astype(float))
    return runs[["variant", "run", "accuracy", *INPUTS]]


def _pool_runs(data: Path) -> pd.DataFrame:
    if not _POOL_CACHE.exists():  # Counting their models takes half a minute.
        rows = []
        for space, source in _POOLS:
            for number, run in enumerate(load_pool(data, f"{space}/{source}").runs):
                roles = {
                    role: run.params[name]
                    for role in (*SETTINGS, "optimizer")
                    if (name := name_for(role, run.params))
                }
                row = {"variant": f"{source}/{space}", "run": f"{space}/{source}/{number}"}
                row |= {"adaptive": is_adaptive(roles.get("optimizer", "SGD")).item()}
                row |= {"momentum": 0.0, **roles, **run.features}
                curve = run.curve.items()
                rows += [{**row, "epoch": e, "accuracy": a} for e, a in curve if e in _POOL_EPOCHS]
        _POOL_CACHE.parent.mkdir(exist_ok=True)
        pd.DataFrame(rows)[["variant", "run", "accuracy", *INPUTS]].to_csv(_POOL_CACHE, index=False)
    runs = pd.read_csv(_POOL_CACHE)
    return runs.assign(run=10**6 + pd.factorize(runs["run"])[0])


def _lemur_runs(data: Path) -> pd.DataFrame:
    rows = read_curves(data).dropna(subset="true_macs")
    rows = rows[rows["dataset"].isin(_LEMUR) & rows["epoch"].isin(_LEMUR_EPOCHS)]
    first = rows.drop_duplicates("run_id").sample(frac=1, random_state=0)
    chosen = first.groupby(["dataset", "run_epochs"], observed=True).head(_LEMUR_RUNS)
    rows = rows[rows["run_id"].isin(chosen["run_id"])].assign(adaptive=0.0)
    variants = [f"{_LEMUR[name][0]}/lemur" for name in rows["dataset"]]
    numbers = rows[["accuracy", *INPUTS]].astype(float)
    return numbers.assign(variant=variants, run=-1 - rows["run_id"])


def _measures(data: Path, names: list[str]) -> pd.DataFrame:
    """Read from the table, to which any that it lacks are added. Delete it to measure again."""
    table = pd.read_csv(MEASURED, index_col="variant") if MEASURED.exists() else pd.DataFrame()
    if new := dict(_measure(data, set(names) - set(table.index))):
        table = pd.concat([table, pd.DataFrame.from_dict(new, orient="index")]).sort_index()
        table.to_csv(MEASURED, index_label="variant", float_format="%.6g")
    return pd.read_csv(MEASURED, index_col="variant").loc[names]


def _measure(data: Path, names: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for variant in VARIANTS:
        if variant.name in names:
            sample = read_sample(build(data, variant)[:2], None, 0)
            yield variant.name, inputs_of(sample, measure(sample, 0), None)
    for space, source in _POOLS:
        if (name := f"{source}/{space}") in names:
            from benchmarks.search import cnn_spaces

            images = cnn_spaces.load_images(data, source)
            sample = read_sample((images.x_train, images.y_train), None, 0)
            yield name, inputs_of(sample, measure(sample, 0), None)
    for source, n_train in _LEMUR.values():
        if (name := f"{source}/lemur") in names:
            x, y = read_source(data, Variant(source, "whole"))
            sample = load_images((x, y), max_images=len(y), max_side=32, seed=0)
            sample = sample._replace(counts=np.round(sample.counts * n_train / len(y)))
            yield name, inputs_of(sample, measure(sample, 0), None)
