"""Score the published accuracy formulas on the LEMUR tables.

    python -m benchmarks.surrogates.formula_scores DATA_FOLDER [--write]

The folder holds lemur_trials.parquet and lemur_models.parquet. The exit code is 1 if a packaged
file's ranges or scores differ from those measured; --write stores the measured ones instead.
"""

from __future__ import annotations

import argparse
import dataclasses
import decimal
from pathlib import Path

import numpy as np
import pandas as pd

from nas_surrogate import catalog
from nas_surrogate.surrogates.formula import Formula

UNIVERSAL_EPOCHS = (1, 5, 50)
# The replacements that turn a fitted formula into the one that the article prints.
MISPRINTS = {
    "universal": {"log(epoch)": "log(epoch + 1)", "+ 2.9465007": "- 2.9465007"},
    "svhn": {"(lr^0.07261351)^": "(lr^0.07261351)*"},
}


def read_records(folder: Path) -> pd.DataFrame:
    """Each epoch record beside its model's features."""
    models = pd.read_parquet(folder / "lemur_models.parquet").drop(columns="family")
    trials = pd.read_parquet(folder / "lemur_trials.parquet")
    records = trials[trials["epoch"].isin(UNIVERSAL_EPOCHS)].merge(
        models, on=["model", "channels", "height", "width", "classes"]
    )
    accuracy = records["accuracy"].astype(float).groupby(records["dataset"], observed=True)
    z = accuracy.transform(lambda values: (values - values.mean()) / values.std())
    return records.assign(z=z)


def rows_for(formula: Formula, records: pd.DataFrame) -> pd.DataFrame:
    """The records that a formula describes, with its target in the column ``actual``."""
    if formula.card.name == "universal":
        return records.assign(actual=records["z"])
    chosen = (records["dataset"] == formula.card.provenance["dataset"]) & (
        records["epoch"] == formula.card.epoch
    )
    return records[chosen].assign(actual=records["accuracy"][chosen].astype(float))


def score(formula: Formula, rows: pd.DataFrame) -> dict[str, float]:
    """R^2 without recalibration, and Spearman's rho, on the rows where the formula is defined."""
    pairs = rows[["actual"]].assign(predicted=formula.predict(rows)).dropna()
    actual, predicted = pairs["actual"], pairs["predicted"]
    return {
        "r2_measured": round(1 - np.mean((actual - predicted) ** 2) / actual.var(ddof=0), 3),
        "spearman_measured": round(actual.corr(predicted, method="spearman"), 3),
        "n_rows_measured": len(pairs),
    }


def outer_range(values: pd.Series) -> tuple[float, float]:
    """The least and greatest value, rounded outwards to four significant digits."""
    down = decimal.Context(prec=4, rounding=decimal.ROUND_FLOOR)
    up = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    return (
        float(down.create_decimal(float(values.min()))),
        float(up.create_decimal(float(values.max()))),
    )


def as_printed(formula: Formula) -> Formula:
    """The formula with the article's misprints."""
    text = str(formula)
    for fitted, printed in MISPRINTS[formula.card.name].items():
        text = text.replace(fitted, printed)
    return Formula(text, formula.card)


def describe_universal(formula: Formula, rows: pd.DataFrame) -> None:
    """Print what the pooled score hides."""
    print(f"\n{'dataset':<16}{'mean':>8}{'sd':>8}  Spearman at epochs {UNIVERSAL_EPOCHS}")
    for dataset, group in rows.groupby("dataset", observed=True):
        within = [score(formula, part)["spearman_measured"] for _, part in group.groupby("epoch")]
        print(
            f"{dataset:<16}{group['accuracy'].mean():>8.4f}{group['accuracy'].std():>8.4f}  "
            + " ".join(f"{rho:>6.2f}" for rho in within)
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with the LEMUR tables")
    parser.add_argument("--write", action="store_true", help="update the packaged files")
    args = parser.parse_args()

    records = read_records(args.data)
    formulas, stale = {}, []
    print(f"{'formula':<18}{'published':>10}{'R^2':>8}{'Spearman':>10}{'rows':>8}{'undefined':>11}")
    for name, file in catalog.BUILT_IN.items():
        if not file.startswith("surrogates/published/"):
            continue
        formula = catalog.load(name)
        assert isinstance(formula, Formula)
        formulas[name] = formula
        rows = rows_for(formula, records)
        scores = {**formula.card.scores, **score(formula, rows)}
        ranges = {column: outer_range(rows[column]) for column in formula.inputs}
        print(
            f"{name:<18}{scores['r2_published']:>10}{scores['r2_measured']:>8.3f}"
            f"{scores['spearman_measured']:>10.3f}{len(rows):>8}"
            f"{len(rows) - scores['n_rows_measured']:>11}"
        )
        card = dataclasses.replace(formula.card, ranges=ranges, scores=scores)
        if args.write:
            Formula(formula.expression, card).save(Path(catalog.__file__).parent / file)
        elif card != formula.card:
            stale.append(name)
    describe_universal(formulas["universal"], rows_for(formulas["universal"], records))
    print("\nR^2 as printed in the article")
    for name in MISPRINTS:
        printed = as_printed(formulas[name])
        print(f"{name:<16}{score(printed, rows_for(printed, records))['r2_measured']:>10.3f}")
    if stale:
        print(f"\nThe packaged ranges or scores differ from these for: {', '.join(stale)}")
    return 1 if stale else 0


if __name__ == "__main__":
    raise SystemExit(main())
