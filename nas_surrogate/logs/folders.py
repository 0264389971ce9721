"""The folders that training tools leave: Lightning's as a table, and KerasTuner's refused."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from nas_surrogate.logs.nni_metrics import flatten
from nas_surrogate.names import find_name
from nas_surrogate.tables import read_table
from nas_surrogate.tables.records import from_records

_MAX_HPARAMS_BYTES = 2**20
KERAS_TUNER = (
    "is KerasTuner's, whose files cannot be read. Give a table with a row per trial, and the "
    "objective's own name as its column: pandas.DataFrame({**t.hyperparameters.values, 'val_loss': "
    "t.score, 'status': t.status} for t in tuner.oracle.trials.values()).to_csv('trials.csv')"
)


class _PlainLoader(yaml.SafeLoader):
    """Builds none of the Python objects that Lightning may have dumped."""


def _plain(loader: _PlainLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode) and re.search("Namespace|AttributeDict", tag):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode) and (tag == "tuple" or len(node.value) == 1):
        items = loader.construct_sequence(node, deep=True)
        return items if tag == "tuple" else items[0]  # An enum's value, or a path.
    return tag.rpartition(":")[2]


_PlainLoader.add_multi_constructor("tag:yaml.org,2002:python/", _plain)


def is_keras_tuners(path: Path) -> bool:
    """Whether it is a project's folder, the one above, a trial's folder, or one of their files."""
    if path.is_dir():
        return any(any(path.glob(one)) for one in ("oracle.json", "*/oracle.json", "trial.json"))
    return path.name in ("oracle.json", "trial.json") and any(
        (folder / "oracle.json").is_file() for folder in path.resolve().parents[:2]
    )


def lightning_runs(folder: Path) -> pd.DataFrame | None:
    """A row per run and epoch, if ``CSVLogger`` wrote to this folder or to some within it."""
    found = (
        path.parent for depth in range(4) for path in folder.glob("*/" * depth + "metrics.csv")
    )
    runs = [run for run in found if run.match("version_*") or (run / "hparams.yaml").is_file()]
    # So that version_10 follows version_9.
    runs.sort(key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(run)))
    # A run that failed at once has logged nothing.
    if not (runs := [run for run in runs if (run / "metrics.csv").stat().st_size > 1]):
        return None
    params = from_records([_hparams(run) for run in runs]).add_prefix("params.")
    params.insert(0, "run", [str(run.relative_to(folder)) for run in runs])
    tables, spellings = [], set[str]()
    for table in map(_metrics, runs):
        # Between runs, val_acc may have become val/acc.
        tables.append(table.rename(columns=lambda name: find_name(spellings, name) or name))
        spellings.update(map(str, tables[-1]))
    owners = params.take(np.repeat(params.index, [*map(len, tables)])).reset_index(drop=True)
    return pd.concat([owners, pd.concat(tables, ignore_index=True)], axis=1)


def _metrics(run: Path) -> pd.DataFrame:
    metrics = read_table(run / "metrics.csv")
    # With on_step and on_epoch, a metric is logged under two longer names.
    stems = {
        name: name.removesuffix("_epoch") for name in map(str, metrics) if name[-5:] != "_step"
    }
    metrics = metrics[list(stems)].rename(
        columns={n: s for n, s in stems.items() if s not in metrics}
    )
    # Testing comes after the last epoch, and is none of its own.
    tests = metrics.filter(regex="^test")
    is_training = tests.isna().all(axis=1)
    if (step := find_name(metrics, "epoch", "step")) and is_training.any():
        epochs = metrics[is_training].groupby(step, as_index=False).last()
        metrics = epochs.assign(**{str(name): x for name, x in tests.ffill().iloc[-1].items()})
    return metrics


def _hparams(run: Path) -> dict[str, Any]:
    if not (path := run / "hparams.yaml").is_file():
        return {}
    if path.stat().st_size > _MAX_HPARAMS_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_HPARAMS_BYTES:,} bytes.")
    try:
        hparams = yaml.load(path.read_bytes(), _PlainLoader)
        return flatten(hparams if isinstance(hparams, dict) else {})
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
