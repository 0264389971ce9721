"""Which column of a table of curves holds what, by its name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from nas_surrogate.tables import find_column

RISING = ["accuracy", "acc", "top1", "auc", "auroc", "f1", "iou", "miou", "reward", "score"]
FALLING = ["loss", "error", "err", "mse", "rmse", "mae", "perplexity", "ppl"]
HELD_OUT = ["val", "valid", "validation", "eval"]

# The usual names for each role, the likeliest first.
RUN_NAMES = [
    "run_id",
    "run",
    "trial_id",
    "trial",
    "trial_number",
    "run_name",
    "config_id",
    "config",
]
RUN_NAMES += ["number", "id"]
STEP_NAMES = ["epoch", "step", "iteration", "training_iteration", "global_step"]
_VALUE = [
    f"{split}_{metric}"
    for splits in (HELD_OUT, [""], ["test"])
    for metric in RISING + FALLING
    for split in splits
] + ["value", "values", "curve"]
SECONDS_NAMES = ["seconds", "duration_s", "duration", "elapsed_s", "elapsed", "elapsed_time"]
SECONDS_NAMES += [
    "time_s",
    "time_total_s",
    "runtime",
    "wall_s",
    "cpu_s",
    "epoch_time",
    "epoch_seconds",
]
LENGTH_NAMES = ["run_epochs", "epochs", "n_epochs", "num_epochs", "max_epochs"]


@dataclass(frozen=True)
class Roles:
    """The column for each part of a curve. With ``has_lists``, each row is a run."""

    value: str
    run: str | None
    step: str | None
    seconds: str | None
    has_lists: bool

    @property
    def columns(self) -> dict[str, str]:
        roles = {"run": self.run, "step": self.step, "value": self.value, "seconds": self.seconds}
        return {role: column for role, column in roles.items() if column is not None}


def named_column(table: pd.DataFrame, flag: str, name: str) -> str:
    column = find_column(table, name, f"params.{name}")
    if column is None:
        raise ValueError(f"{flag} names {name!r}, but the columns are {listing(list(table))}.")
    return column


def listing(values: Sequence[object], limit: int = 30) -> str:
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + more


def words_of(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return {*re.findall(r"[a-z]+\d*", spaced), *re.findall("[a-z]+", spaced)}


def holds_lists(cells: pd.Series[Any]) -> bool:
    first = cells.first_valid_index()
    cell = None if first is None else cells[first]
    return isinstance(cell, list | tuple | np.ndarray) or str(cell).startswith("[")


def list_text(cell: Any) -> Any:
    """A list as text, which can be compared and be one of a parameter's choices."""
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return str(cell) if isinstance(cell, list | tuple | dict) else cell


def find_roles(
    table: pd.DataFrame,
    *,
    run: str | None,
    step: str | None,
    value: str | None,
    seconds: str | None,
) -> Roles:
    given = {"--run": run, "--step": step, "--value": value, "--seconds": seconds}
    named = {
        flag: named_column(table, flag, name) for flag, name in given.items() if name is not None
    }
    if len(set(named.values())) < len(named):
        flags = " ".join(f"{flag} {column}" for flag, column in named.items())
        raise ValueError(f"Two flags name one column in '{flags}'. Give each its own.")
    free = table.drop(columns=list(named.values()))
    run = named.get("--run") or find_column(free, *RUN_NAMES)
    step = named.get("--step") or find_column(free, *STEP_NAMES)
    seconds = named.get("--seconds") or find_column(free, *SECONDS_NAMES)
    value = named.get("--value")
    if value is None:
        # Beside a curve, a column of single accuracies is only its final value.
        lists = [c for c in free if c not in (step, seconds) and holds_lists(free[c])]
        value = find_column(free[lists], *_VALUE)
        if value is None and step is not None:
            value = find_column(free, *_VALUE)
        if value is None:
            metrics = [c for c in lists if words_of(str(c)) & {*RISING, *FALLING, "curve"}]
            value = str(metrics[0]) if len(metrics) == 1 else None
        value = value or find_column(free, *_VALUE)

    def missing(flag: str, what: str) -> ValueError:
        return ValueError(
            f"No column has a usual name for {what}. Name it with {flag}, "
            f"out of: {listing(list(table))}."
        )

    if value is None:
        raise missing("--value", "the reported value")
    if holds_lists(table[value]):
        if step is not None and not holds_lists(table[step]):
            if "--step" in named:
                raise ValueError(f"--step {step} must hold lists, as {value} does. Leave it out.")
            step = None
        return Roles(value, run, step, seconds, has_lists=True)
    if step is None:
        raise missing("--step", f"the epoch, and {value} holds single values instead of curves")
    if run is None:
        raise missing("--run", "the run")
    return Roles(value, run, step, seconds, has_lists=False)


def find_direction(given: str | None, value: str) -> Literal["maximize", "minimize"]:
    if given is None:
        rises, falls = (bool(words_of(value) & set(words)) for words in (RISING, FALLING))
        if rises == falls:
            raise ValueError(
                f"The name {value!r} does not tell whether more is better. "
                "Add --direction maximize or --direction minimize."
            )
        return "maximize" if rises else "minimize"
    if given not in ("maximize", "minimize"):
        raise ValueError(f"--direction must be maximize or minimize, not {given!r}.")
    return "maximize" if given == "maximize" else "minimize"
