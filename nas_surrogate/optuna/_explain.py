"""A study's decisions as a table."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from optuna import Study

from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna._study import signs_of
from nas_surrogate.reporting.explanation import decision_table

if TYPE_CHECKING:
    import pandas as pd


def explain(study: Study) -> pd.DataFrame:
    """A row per trial, with what was predicted, what was decided and why.

    It reads only the storage, so the study may be loaded with any pruner.

    Returns:
        A table with these columns.

        - ``number`` and ``state``: as in Optuna.
        - ``gate``: ``passed``, ``forced``, ``rejected`` or ``infeasible``, and in studies of the
          first release ``audited``. It is missing if the trial never met the gate.
        - ``decision``: ``stopped`` if the pruner stopped it, else as ``gate``, else ``kept``.
          In a dry run, ``would be stopped`` and ``would be rejected`` stand in.
        - ``prediction``, ``low``, ``high``: the final value as forecast at the decision, and its
          90% interval. They are NaN until one trial has finished and three have trained.
        - ``value``: the first objective, if the trial completed. ``steps``: its number of reports.
        - ``params``, ``macs``, ``ms``: the model's size and latency, where known.
        - ``verified``: False if some limit could not be settled.
        - ``ahead_of_best``: True for a trial that was stopped while ahead of where the best trial
          stood at that step. These are the ones worth a second run.
        - ``reason``: the decision in words.
    """
    if isinstance(study, str | os.PathLike):
        raise TypeError(
            "explain needs a study, but got a URL or a path. "
            "Pass optuna.load_study(study_name=..., storage=...)."
        )
    return decision_table(read_study(study).trials, signs_of(study)[0])
