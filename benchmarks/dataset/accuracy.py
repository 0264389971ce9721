"""Score baseline plus offset on sources that it has not seen.

    python -m benchmarks.dataset.accuracy DATA

Each source is left out in turn, with its variants and its LEMUR runs, and everything is fitted
again without it. A figure is the mean over sources of the mean over their datasets. The digits
are outside the corpus. ``fit`` copies the main figures.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.dataset import fit as dataset_fit
from benchmarks.dataset.corpus import read_corpus
from benchmarks.dataset.fit import FOREST_TERMS, MODEL_TERMS, SCORES, Fitted, without_unseen
from nas_surrogate.dataset.baseline import BASELINE_EPOCHS
from nas_surrogate.dataset.columns import INPUTS
from nas_surrogate.dataset.measures import MEASURES
from nas_surrogate.dataset.surrogate import DatasetSurrogate
from nas_surrogate.refitting.observations import RefitRows
from nas_surrogate.refitting.update import update

_TRIALS = (5, 15)
_PARTS = {"small sets": "/(?!full|lemur)", "whole sets": "/full", "LEMUR": "/lemur"}
# The one-shot model gets what the two stages get, or only what the method's source gave it.
_ONE_SHOT = {"one_shot": list(MEASURES), "one_shot_probe": FOREST_TERMS}


def peers(datasets: pd.DataFrame, runs: pd.DataFrame, source: str) -> pd.DataFrame:
    """What single models, and the mean, predict for the runs of the source that is left out."""
    columns = dataset_fit.training_rows(datasets, runs, datasets["chance"])
    columns = columns.drop(columns="linear_error")
    extra = datasets[[name for name in FOREST_TERMS if name not in columns]]
    train = columns[columns["source"] != source].join(extra, on="variant")
    parts = []
    for name, rows in runs[runs["source"] == source].groupby("variant"):
        summary = dataset_fit.summary_of(datasets.loc[name], 1.0)
        derived = summary.columns({n: rows[n].to_numpy(float) for n in INPUTS})
        parts.append(pd.DataFrame(derived, rows.index).assign(**extra.loc[name]))
    test, weight = pd.concat(parts), train["weight"] / train["weight"].mean()
    predicted = {"mean": np.average(train["actual"], weights=weight)}
    for name, measures in _ONE_SHOT.items():
        terms = list(dict.fromkeys([*MODEL_TERMS, *measures]))
        model = dataset_fit.boosting().fit(train[terms], train["actual"], sample_weight=weight)
        predicted[name] = model.predict(test[terms]).clip(0, 1)
    return pd.DataFrame(predicted, test.index)


def after_trials(surrogate: DatasetSurrogate, rows: pd.DataFrame, n: int) -> dict[str, float]:
    """The error on the other runs, before and after an update from ``n`` random ones."""
    runs = rows["run"].unique()
    if len(runs) < n + 3:
        return {}
    is_seen = rows["run"].isin(np.random.default_rng(n).choice(runs, n, replace=False))
    seen, rest = rows[is_seen], rows[~is_seen]
    observations = RefitRows(
        inputs={},
        context={name: seen[name].to_numpy(float) for name in INPUTS},
        target=seen["accuracy"].to_numpy(),
        target_name="accuracy",
        direction="maximize",
        is_final=np.ones(len(seen), bool),
        run=seen["run"].to_numpy(),
    )
    updated = update(surrogate, observations).surrogate
    return {
        f"before_{n}": _mse(surrogate.predict(rest), rest),
        f"after_{n}": _mse(updated.predict(rest), rest),
        f"coverage_{n}": _coverage(updated, rest),
    }


def score(fitted: Fitted, dataset: pd.Series, rows: pd.DataFrame) -> dict[str, float]:
    estimate, surrogate = (
        fitted.baseline_model.estimate(dataset.to_dict()),
        fitted.surrogate(dataset),
    )
    last = rows[rows["epoch"] == min(rows["epoch"].max(), BASELINE_EPOCHS)]
    low, high = surrogate.interval(rows)
    miss = abs(estimate.value - dataset["actual"])
    return {
        "mse": _mse(surrogate.predict(rows), rows),
        "mse_last_epoch": _mse(surrogate.predict(last), last),
        "mse_lr_only": _mse(surrogate.predict(rows[["lr", "epoch"]]), rows),
        "coverage": _coverage(surrogate, rows),
        "width": float(np.mean(high - low)),
        "spearman": last["accuracy"].corr(
            pd.Series(surrogate.predict(last), last.index), "spearman"
        ),
        "baseline_mse": miss**2,
        "probe_mse": (dataset["probe_accuracy"] - dataset["actual"]) ** 2,
        "baseline_coverage": np.nan if np.isnan(miss) else float(miss <= estimate.half_width),
        "baseline_half_width": estimate.half_width,
        "unfamiliar": float(bool(estimate.outliers)),
        **{key: x for n in _TRIALS for key, x in after_trials(surrogate, rows, n).items()},
    }


def _mse(predicted: np.ndarray, rows: pd.DataFrame) -> float:
    return float(np.mean((predicted - rows["accuracy"]) ** 2))


def _coverage(surrogate: DatasetSurrogate, rows: pd.DataFrame) -> float:
    return float(rows["accuracy"].between(*surrogate.interval(rows)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    datasets, runs = read_corpus(parser.parse_args().data)
    scores = {}
    for source in datasets["source"].unique():
        known = [
            without_unseen(t).pipe(lambda t, s=source: t[t["source"] != s])
            for t in (datasets, runs)
        ]
        fitted = dataset_fit.fit(*known)
        held_out = [table[table["source"] == source] for table in (datasets, runs)]
        others = peers(*(pd.concat(pair) for pair in zip(known, held_out, strict=True)), source)
        for name, rows in held_out[1].groupby("variant"):
            scores[name] = score(fitted, datasets.loc[name], rows)
            scores[name] |= {peer: _mse(others.loc[rows.index, peer], rows) for peer in others}
        print(f"{source} done", flush=True)
    table = pd.DataFrame.from_dict(scores, orient="index").join(datasets["source"])
    by_source = table.groupby("source").mean()
    overall = without_unseen(table).groupby("source").mean().mean()
    by_source.loc["mean of the corpus"] = overall
    for label, pattern in _PARTS.items():
        part = without_unseen(table).filter(regex=pattern, axis=0)
        by_source.loc[label] = part.groupby("source").mean().mean()
    print(by_source.T.round(4).to_string())
    chosen = {"mse_unseen_source": overall["mse"], "coverage_unseen_source": overall["coverage"]}
    SCORES.write_text(json.dumps({k: round(x, 4) for k, x in chosen.items()}, indent=2) + "\n")


if __name__ == "__main__":
    main()
