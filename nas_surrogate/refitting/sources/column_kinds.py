"""Telling a table's identifiers, outcomes and model features from its settings."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd

from nas_surrogate.features.record import Features
from nas_surrogate.logs.columns import (
    FALLING,
    HELD_OUT,
    LATENCY_WORDS,
    RISING,
    RUN_NAMES,
    SECONDS_NAMES,
    words_in_order,
    words_of,
)
from nas_surrogate.refitting.sources.copies import repeats, resembles
from nas_surrogate.tables import find_column, numeric_column

_IDENTIFIER_WORDS = {"id", "uid", "uuid", "run", "trial", "index", "idx", "unnamed", "seed", "hash"}
_ID_NAMES = [*RUN_NAMES, "fold", "repetition", "rep", "row", "row_number", "level_0", "pid"]
_ROW_NUMBER_NAMES = ["#", "no", "nr", "num", "i", "iter", "iteration", "step"]
_REMARK_WORDS = {
    *("note", "notes", "remark", "remarks", "comment", "comments", "description", "tags", "path"),
    *("file", "filename", "dir", "logdir", "url", "host", "hostname", "user", "author", "commit"),
}
_OUTCOME_WORDS = {
    *("final", "best", "last", "rank", "result", "objective", "state", "status", "complete"),
    *("completed", "finished", "pruned", "stopped", "diverged", "failed", "duration", "time"),
    *("seconds", "elapsed", "runtime", "timestamp", "date", "datetime", "created", "trained"),
}
_ENDING_NAMES = ["outcome", "success", "is_success", "succeeded", "crashed", "is_crashed"]
_MEASURE_WORDS = {
    *(*RISING, *FALLING, *HELD_OUT, *LATENCY_WORDS, "test", "value", "values", "top5", "metric"),
    *("metrics", "recall", "bleu", "ms", "sec", "secs", "minutes", "hours", "fps", "throughput"),
    *("energy", "stdev", "stddev", "stderr", "reported", "predicted", "forecast", "intermediate"),
}
# They make a setting of a name that would be an outcome, as in loss_scale, lora_rank or val_split.
_SETTING_WORDS = {
    *("weight", "scale", "threshold", "split", "size", "lr", "channels", "dim", "steps", "layer"),
    *("layers", "units", "decay", "clip", "coef", "lora", "hidden", "alpha", "beta", "lambda"),
    *("gamma", "margin", "fn", "dropout", "width", "depth", "filters", "activation", "fraction"),
    *("interval", "freq", "every", "patience", "smoothing", "init", "kernel", "stride", "batch"),
}
_INPUT_WORDS = {"x", "feature", "momentum", "params", "macs", "flops", "gmacs", "gflops", "mflops"}
_TIME_WORDS = {*LATENCY_WORDS, "ms", "sec", "seconds", "duration"}
_MOMENT_NAMES = ["ts", "when", "day", "started", "ended", "logged", "started_at", "ended_at"]
# Narrow enough that layer sizes such as 1024-64-10 are no date.
_YEAR, _DAY, _MONTH = r"(?:199|20[0-3])\d", r"[0-3]?\d", r"(?:[0-3]?\d|[^\W\d]{3,9})"
_DATE = re.compile(
    rf"(?:{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|(?:{_DAY}[-/. ]+{_MONTH}|{_MONTH} {_DAY})[-/., ]+{_YEAR})"
    r"(?:,?[T ]\d\d?:\d\d.*)?"
)

COUNT_NAMES = {"nn_total_params": ["params", "n_params", "num_params"], "true_macs": ["macs"]}
SHAPE_NAMES = ["channels", "height", "width"]
_LEMUR = ["nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention", "nn_has_residual"]
_LEMUR += ["nn_dropout_count"]


def is_identifier(cells: pd.Series[Any]) -> bool:
    """Whether a column names, numbers or annotates the rows."""
    table = cells.to_frame()
    words = words_of(str(cells.name))
    if (words & _IDENTIFIER_WORDS and not words & _SETTING_WORDS) or find_column(table, *_ID_NAMES):
        return True
    if words & _REMARK_WORDS and not pd.api.types.is_numeric_dtype(cells):
        return True
    is_whole = pd.api.types.is_integer_dtype(cells) and find_column(table, *_ROW_NUMBER_NAMES)
    return bool(is_whole) and cells.is_unique


def is_outcome(cells: pd.Series[Any], siblings: pd.DataFrame) -> bool:
    """Whether a column's name or type says that it is known only after training."""
    name = str(cells.name)
    if _holds_times(cells):
        return True
    words = words_of(name)
    if is_in_a_series(name, siblings) or (words & _SETTING_WORDS and not _is_measured(name)):
        return False
    if words & _OUTCOME_WORDS or find_column(cells.iloc[:0].to_frame(), *_ENDING_NAMES):
        return True
    # As text, "loss" is the choice of a loss function.
    if not pd.api.types.is_numeric_dtype(cells):
        return False
    return bool(words & _MEASURE_WORDS or find_column(cells.to_frame(), *SECONDS_NAMES))


def _holds_times(cells: pd.Series[Any]) -> bool:
    """Whether a column has durations or dates, which a file keeps as text or as plain numbers."""
    if cells.dtype.kind in "mM" or find_column(cells.iloc[:0].to_frame(), *_MOMENT_NAMES):
        return True
    if pd.api.types.is_numeric_dtype(cells):
        return False
    some = cells.dropna().head(20)
    return len(some) > 0 and all(_DATE.fullmatch(str(cell)) for cell in some)


def is_named_as_input(name: str) -> bool:
    """Whether a name is surely that of a setting or a count, however well it explains a result."""
    return bool(words_of(name) & (_SETTING_WORDS | _INPUT_WORDS))


def _is_measured(name: str) -> bool:
    """Whether a name such as ``batch_loss`` is a measurement, despite the setting in it."""
    last = words_in_order(name)[-1]
    return last in {*RISING, *FALLING, "time"} or bool(words_of(name) & _TIME_WORDS)


def is_in_a_series(name: str, siblings: pd.DataFrame) -> bool:
    """Whether ``f1`` is the first of several features, and so no F1 score."""
    return bool(re.fullmatch("[fF]1", name) and find_column(siblings, "f0", "f2"))


def is_copy(cells: pd.Series[Any], results: pd.DataFrame, *, or_near: bool = False) -> bool:
    """Whether a column repeats one of the results, or with ``or_near`` comes close to one."""
    if not pd.api.types.is_numeric_dtype(cells) or is_named_as_input(str(cells.name)):
        return False
    numbers = numeric_column(cells.to_frame("cells"), "cells")
    matches = resembles if or_near else repeats
    return any(matches(numbers, results[name].to_numpy(float)) for name in results)


def find_feature_columns(table: pd.DataFrame) -> dict[str, str]:
    """The column of each model feature that the table has."""
    names = [*Features(params=0, macs=0).columns(), *_LEMUR, *SHAPE_NAMES, *COUNT_NAMES]
    numeric = table.iloc[:0].select_dtypes(["number", "bool"], exclude="timedelta")
    found = {n: c for n in names if (c := find_column(numeric, n, *COUNT_NAMES.get(n, ())))}
    # These are also common names of hyperparameters, so they count only in their usual company.
    doubtful = [] if found.keys() >= set(SHAPE_NAMES) else [*SHAPE_NAMES]
    if find_column(numeric, "true_macs") is None:
        doubtful.append("depth")
    return {name: column for name, column in found.items() if name not in doubtful}
