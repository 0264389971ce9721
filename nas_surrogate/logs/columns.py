"""The usual names of a trial log's columns, and what a name says about its values."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, TypeAlias

import pandas as pd

from nas_surrogate.tables import find_column

Direction: TypeAlias = Literal["maximize", "minimize"]

RISING = ["accuracy", "acc", "top1", "auc", "auroc", "f1", "iou", "miou", "reward", "score"]
FALLING = ["loss", "error", "err", "mse", "rmse", "mae", "perplexity", "ppl"]
HELD_OUT = ["val", "valid", "validation", "eval"]
LATENCY_WORDS = {"latency", "latencies", "lat"}
_COSTS = {*LATENCY_WORDS, "time", "duration", "seconds", "runtime", "energy", "memory", "cost"}
_COSTS |= {"params", "parameters", "macs", "flops"}

# The usual names for each role, the likeliest first.
RUN_NAMES = ["run_id", "run", "trial_id", "trial", "trial_number", "run_name", "config_id"]
RUN_NAMES += ["config", "number", "id"]
STEP_NAMES = ["epoch", "step", "iteration", "training_iteration", "global_step"]
VALUE_NAMES = [
    f"{split}_{metric}"
    for splits in (HELD_OUT, [""], ["test"])
    for metric in RISING + FALLING
    for split in splits
] + ["value", "values", "curve"]
SECONDS_NAMES = ["seconds", "duration_s", "duration", "elapsed_s", "elapsed", "elapsed_time"]
SECONDS_NAMES += ["time_s", "time_total_s", "runtime", "wall_s", "cpu_s", "epoch_time"]
SECONDS_NAMES += ["epoch_seconds"]
LENGTH_NAMES = ["run_epochs", "epochs", "n_epochs", "num_epochs", "max_epochs"]
TASK_NAMES = ["dataset", "dataset_name", "task", "task_name"]
DEVICE_NAMES = ["device", "device_name", "hardware", "machine", "setup", "platform", "backend"]
MODEL_NAMES = ["architecture", "arch", "arch_id", "architecture_id", "arch_str", "model"]
MODEL_NAMES += ["model_name", "model_id", "network"]

PARAMS_GROUP = re.compile(r"(params|parameters|hparams|hyperparameters|config)[./]", re.IGNORECASE)


def words_in_order(name: str) -> list[str]:
    """The words of a name in lower case and without accents, each with the digits after it."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.findall(r"[^\W\d_]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain).lower())


def words_of(name: str) -> set[str]:
    """The words of a name, with and without their digits."""
    return {form for word in words_in_order(name) for form in (word, word.rstrip("0123456789"))}


def direction_of(name: str) -> Direction | None:
    """Which way a value of this name is better, if the name tells."""
    words = words_of(name)
    rises, falls = bool(words & {*RISING}), bool(words & {*FALLING})
    if rises and falls:
        # A top-1 error is an error.
        return "minimize" if words & {*RISING} == {"top1"} else None
    return "maximize" if rises else "minimize" if falls or words & _COSTS else None


def names_table(names: Sequence[str]) -> pd.DataFrame:
    """A table without rows, in which ``find_column`` can look these names up."""
    return pd.DataFrame(columns=list(dict.fromkeys(names)))


def named_column(table: pd.DataFrame, option: str, name: str) -> str:
    """The column that an option names, with or without the prefix of its group."""
    bare = re.sub(rf"^(?:(?:params|user_attrs)[_.]|{PARAMS_GROUP.pattern})", "", name)
    column = find_column(table, name, f"params.{name}", bare)
    if column is None:
        hint = " Give each name separately, with no commas." if "," in name else ""
        raise ValueError(
            f"{option} names {name!r}, but the columns are {listing(list(table))}.{hint}"
        )
    return column


def listing(values: Sequence[object], limit: int = 30) -> str:
    """Some values for a message."""
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + more
