"""``refit``: the one call from trial logs to a validated surrogate."""

from __future__ import annotations

import numbers
import os
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from nas_surrogate import catalog
from nas_surrogate._internal.checks import check_choice, check_count, check_limit
from nas_surrogate.surrogates.base import Surrogate

if TYPE_CHECKING:
    from nas_surrogate.refitting.result import Refit
    from nas_surrogate.refitting.update import Update

_MIN_NODES, _MAX_NODES = 7, 100


def refit(
    source: Any,
    *,
    target: str | None = None,
    features: Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    seed: int = 42,
    time_budget: float | None = None,
    family: str | None = None,
    direction: Literal["maximize", "minimize"] | None = None,
    study: str | Sequence[str] | None = None,
    engine: Literal["operon", "pysr"] = "operon",
    max_nodes: int = 30,
    n_jobs: int = -1,
    progress: bool | None = None,
    base: Surrogate | str | os.PathLike[str] | None = None,
) -> Refit | Update:
    """Find a formula for accuracy or latency in trial logs, and validate it.

    If nothing beats the mean, the surrogate is that constant, with a warning. Ctrl-C ends the
    search and returns the best formula so far.

    Args:
        source: An Optuna study, its database URL or its file; an NNI experiment's folder, database
            or export; a table or its file; or a list of these. None of them is changed.
        target: The column or objective to predict. A usual name is recognised without it.
        features: The columns that the formula may read. By default, parameters and model features.
        group: The column that names each row's dataset or device. Datasets share one formula,
            and each device gets its own.
        seed: The same log, seed and options give the same formula.
        time_budget: The most seconds to take. The work is scaled to fit, up as well as down.
        family: The column that names each row's family of architectures, to leave one out.
        direction: Which way the target is better, if neither the log nor its name says.
        study: The study or studies to read, if a storage has several.
        engine: The symbolic regression engine.
        max_nodes: The most constants, inputs and operators that the formula may have.
        n_jobs: The number of workers, as for joblib. ``joblib.parallel_config`` picks the backend.
        progress: Whether to show a progress bar. By default, if standard error is a terminal.
        base: A surrogate from ``dataset_surrogate``, or its file, to update in place of a search.

    Raises:
        ValueError: If a source cannot be read, or has too little to fit.
    """
    started = time.time()
    check_choice("engine", engine, ("operon", "pysr"))
    _check_numbers(seed, time_budget, max_nodes, n_jobs)

    from nas_surrogate.refitting.sources.gather import gather

    rows = gather(
        source,
        target=target,
        features=features,
        group=group,
        family=family,
        direction=direction,
        study=study,
    )
    if base is not None:
        from nas_surrogate.refitting.update import update

        updated = update(base if isinstance(base, Surrogate) else catalog.load(base), rows)
        _warn(rows.warnings)
        return updated

    from nas_surrogate.refitting.conduct import Options, conduct

    options = Options(
        engine=engine,
        max_nodes=int(max_nodes),
        seed=int(seed),
        n_jobs=int(n_jobs),
        progress=progress,
        started=started,
        time_budget=time_budget,
    )
    # In threads, scikit-learn's own catch_warnings blocks overlap and leave wrong filters behind.
    with warnings.catch_warnings():
        result = conduct(rows, options)
    _warn(result._account.warnings)
    return result


def _warn(messages: Sequence[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def _check_numbers(seed: object, time_budget: object, max_nodes: int, n_jobs: object) -> None:
    if (
        isinstance(seed, bool)
        or not isinstance(seed, numbers.Integral)
        or not 0 <= int(seed) < 2**31
    ):
        raise ValueError(f"seed must be a whole number from 0 to 2^31 - 1, but got {seed!r}.")
    if time_budget is not None:
        check_limit("time_budget", time_budget)
    check_count("max_nodes", max_nodes)
    if not _MIN_NODES <= max_nodes <= _MAX_NODES:
        raise ValueError(
            f"max_nodes must be from {_MIN_NODES} to {_MAX_NODES}, but got {max_nodes}."
        )
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of workers, or -1 for all, but got {n_jobs!r}.")
