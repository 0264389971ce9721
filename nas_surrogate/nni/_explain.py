"""An experiment's decisions as a table."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nas_surrogate.logs.nni_store import Entry, find_ledger, read_ledger
from nas_surrogate.nni._search import sign_of
from nas_surrogate.pruning.explanation import Account, decision_table

if TYPE_CHECKING:
    import pandas as pd


def explain(experiment: Any) -> pd.DataFrame:
    """A row per proposal, with what was predicted, what was decided and why.

    Args:
        experiment: An experiment's folder, running or not, or an ``Experiment``. Outside an
            experiment, the assessor, tuner, filter or gate itself.

    Returns:
        The columns of ``nas_surrogate.optuna.explain``, then ``trial_id``, NNI's name for the
        trial if it is known, and ``parameters``. A ``decision`` may also be ``broken``, for a
        model that could not be built or run.
    """
    if hasattr(experiment, "_search"):
        with experiment._search.lock:
            entries: list[Entry] = list(experiment._search.entries)
    else:
        entries = _stored(experiment)
    sign = sign_of(entries[-1].optimize_mode if entries else None)
    table = decision_table([_account(entry) for entry in entries], sign)
    table["trial_id"] = [entry.trial_id for entry in entries]
    table["parameters"] = np.array([dict(entry.parameters) for entry in entries], dtype=object)
    return table


def folder_of(experiment: Any) -> Path:
    """Where NNI keeps an ``Experiment``."""
    return Path(experiment.config.canonical_copy().experiment_working_directory, experiment.id)


def _stored(experiment: Any) -> list[Entry]:
    if isinstance(experiment, str | os.PathLike):
        folder = Path(experiment).expanduser()
    elif hasattr(experiment, "config") and hasattr(experiment, "id"):
        folder = folder_of(experiment)
    else:
        raise TypeError(
            "explain needs an experiment's folder, an Experiment, or one of our NNI classes, "
            f"but got {experiment!r:.80}."
        )
    if (ledger := find_ledger(folder)) is None:
        raise ValueError(
            f"{folder} holds no decisions of nas-surrogate. Give the folder of an experiment that "
            "used it, such as ~/nni-experiments/ID."
        )
    entries, problems = read_ledger(ledger)
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return entries


def _account(entry: Entry) -> Account:
    return Account(
        number=entry.number,
        state="FAIL" if entry.state == "failed" else entry.state.upper(),
        record=entry.record,
        outcome=entry.outcome,
        reason=entry.reason,
        reports=dict(enumerate(entry.curve, 1)),
        value=entry.value,
        is_feasible=not entry.record.is_infeasible,
    )
