"""Compare ``Features.columns()`` with a table of features of LEMUR's models.

    unshare -rn python -m benchmarks.features.lemur WHEEL_FOLDER lemur_models.parquet

WHEEL_FOLDER is the unpacked ``nn-dataset==2.1.2`` wheel. This executes its model files, and some
of them try to download weights, so run it without a network as shown.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib.util
import io
import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from benchmarks.features.torchvision import ZeroInitialisation
from nas_surrogate.features import extract_features

HYPERPARAMETERS = {
    "lr": 0.01,
    "momentum": 0.9,
    "dropout": 0.2,
    "batch": 16,
    "epoch": 1,
    "transform": "",
}


def sample(table: pd.DataFrame, per_family: int, seed: int) -> pd.DataFrame:
    """Pick model files from every family, each at one of the input sizes that it was run on."""
    shuffled = table.sample(frac=1, random_state=seed).drop_duplicates("model")
    return shuffled.groupby("family", observed=True).head(per_family).sort_values("model")


def build(folder: Path, row: Any) -> nn.Module:
    """Build a model as LEMUR does, with 0.5 for any hyperparameter of its own."""
    # TorchScript overloads are registered by module name, so each file needs its own.
    spec = importlib.util.spec_from_file_location(
        f"lemur_{row.Index}", folder / f"ab/nn/nn/{row.model}.py"
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with contextlib.redirect_stdout(io.StringIO()), ZeroInitialisation():
        spec.loader.exec_module(module)
        names = getattr(module, "supported_hyperparameters", set)()
        prm = dict.fromkeys(names, 0.5) | HYPERPARAMETERS
        shape = (1, row.channels, row.height, row.width)
        return module.Net(shape, (row.classes,), prm, torch.device("cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel_folder", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--per-family", type=int, default=50, help="model files from each family")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.path.append(str(options.wheel_folder))

    rows = sample(pd.read_parquet(options.table), options.per_family, options.seed)
    outcomes: collections.Counter[str] = collections.Counter()
    for row in rows.itertuples():
        shape = (row.channels, row.height, row.width)
        try:
            model = build(options.wheel_folder, row)
        except Exception as error:
            outcomes["not built"] += 1
            print(f"{row.model} {shape} not built: {error!r:.150}")
            continue
        try:
            if row.family == "ComplexNet":
                example = torch.ones(1, *shape, dtype=torch.complex64)
                features = extract_features(model, args=(example,))
            else:
                features = extract_features(model, shape)
        except ValueError as error:
            outcomes["failed"] += 1
            print(f"{row.model} {shape} failed: {error}")
            continue
        differences = {
            name: (int(ours), int(getattr(row, name)))
            for name, ours in features.columns().items()
            if name != "depth" and ours != getattr(row, name)
        }
        outcome = "equal"
        if differences:
            outcome = "differs, marked approximate" if row.arch_varies_with_prm else "differs"
            print(f"{row.model} {shape} {outcome} (ours, table): {differences}")
        if features.uncounted:
            print(f"{row.model} {shape} uncounted: {features.uncounted}")
        outcomes[outcome] += 1
    print(f"{len(rows)} model files of {rows.family.nunique()} families: {dict(outcomes)}")


if __name__ == "__main__":
    main()
