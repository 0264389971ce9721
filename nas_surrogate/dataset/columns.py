"""What Stage 2 reads from a table, any of which may be unknown, and what it derives from that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from nas_surrogate._internal.columns import Floats, Table, find_values, has_column, read_columns
from nas_surrogate.names import (
    ADAPTIVE_OPTIMIZER,
    COUNT_NAMES,
    EPOCH_NAMES,
    count_of,
    find_name,
    name_for,
    role_of,
)

SETTINGS = ("lr", "batch", "momentum", "dropout", "adaptive")
FEATURES = (
    *("nn_total_params", "true_macs", "leaf_layers", "activation_elements"),
    *("conv_count", "linear_count", "norm_count", "height"),
)
INPUTS = (*SETTINGS, *FEATURES, "epoch")

# A learning rate times these is the rate of plain SGD that makes about as much progress.
_ADAPTIVE_FACTOR, _SGD_FACTOR, _UNKNOWN_FACTOR = 100.0, 5.0, 20.0
_USUAL_BATCH = 64.0


def read_known(table: Table, names: Iterable[str], aliases: Mapping[str, str]) -> dict[str, Floats]:
    """One array per name, all of NaN where the table has it under no name."""
    names = list(names)
    if not hasattr(table, "keys"):
        read_columns(table, ())  # For its message.
    sources = {name: source for name in names if (source := _source(table, name, aliases))}
    optimizer = None if "adaptive" in sources else _source(table, "optimizer", aliases)
    if not sources and not optimizer:
        raise ValueError(
            f"The table has none of the columns {', '.join(names)}. Give it those of "
            "Features.columns(), and the hyperparameters that you have."
        )
    found, n_rows = read_columns(table, sources.values())
    unknown = np.full(n_rows, np.nan)
    columns = {name: found[sources[name]] if name in sources else unknown for name in names}
    for name in COUNT_NAMES.keys() & sources.keys():
        if sources[name] not in (name, aliases.get(name)) and (count := count_of(sources[name])):
            columns[name] = columns[name] * (count[1] or 1)
    if optimizer:
        columns["adaptive"] = np.broadcast_to(is_adaptive(find_values(table, optimizer)), n_rows)
    return columns


def _source(table: Table, name: str, aliases: Mapping[str, str]) -> str | None:
    """The table's column for an input. One that is absent is unknown, so no usual name may be."""
    for known in (name, aliases.get(name)):
        if known and has_column(table, known):
            return known
    like = _similar_names(tuple(table.keys()), name)
    usable = [key for key in like if name == "optimizer" or not _is_choice(table[key])]
    return name_for(name, usable) or next(iter(usable), None)


@lru_cache(maxsize=1024)
def _similar_names(keys: tuple[Any, ...], name: str) -> tuple[str, ...]:
    """Those that may stand for an input. A search asks for every trial."""
    names = [key for key in keys if isinstance(key, str) and "=" not in key]
    if spelled := find_name(names, *(EPOCH_NAMES if name == "epoch" else [name])):
        return (spelled,)
    if name in COUNT_NAMES:
        return tuple(key for key in names if (count := count_of(key)) and count[0] == name)
    role = "epochs" if name == "epoch" else name
    return tuple(key for key in names if role_of(key) == role)


def _is_choice(values: Any) -> bool:
    """Whether it holds words or records, as scikit-learn's ``learning_rate="constant"`` does."""
    first = next(iter(np.ravel(np.asarray(values, dtype=object))), None)
    return isinstance(first, Mapping) or (isinstance(first, str) and first[:1].isalpha())


def is_adaptive(optimizers: Any) -> Floats:
    """For each name, 1 if it is like Adam, 0 if it is another, and NaN if it is no name."""
    names = np.ravel(np.asarray(optimizers, dtype=object))
    return np.array(
        [bool(ADAPTIVE_OPTIMIZER.search(n)) if isinstance(n, str) else np.nan for n in names], float
    )


def derive(columns: Mapping[str, Floats], n_train: Floats | float) -> dict[str, Floats]:
    """Add the products that decide how far a run gets, which trees could not form themselves."""
    adaptive, momentum, batch = columns["adaptive"], columns["momentum"], columns["batch"]
    is_like_adam, has_momentum = adaptive > 0.5, ~np.isnan(momentum)
    with np.errstate(all="ignore"):
        factor = np.where(adaptive <= 0.5, _SGD_FACTOR, _UNKNOWN_FACTOR)
        factor = np.where(has_momentum, 1 / (1 - momentum), factor)
        rate = columns["lr"] * np.where(is_like_adam, _ADAPTIVE_FACTOR, factor)
        steps = columns["epoch"] * n_train / np.where(np.isnan(batch), _USUAL_BATCH, batch)
        return {
            **columns,
            "adaptive": np.where(has_momentum, is_like_adam, adaptive),
            "momentum": np.where(is_like_adam, np.nan, momentum),
            "rate": rate,
            "steps": steps,
            "progress": rate * steps,
            "progress_per_layer": rate * steps / columns["leaf_layers"],
            "norms_per_conv": (columns["norm_count"] / columns["conv_count"].clip(1)).clip(max=1),
            "macs_per_pixel": columns["true_macs"] / columns["height"] ** 2,
            "macs_per_param": columns["true_macs"] / columns["nn_total_params"],
        }
