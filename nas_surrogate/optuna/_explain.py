"""A study's decisions as a table."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.logs.record import Record, breaks_a_constraint, split_decision
from nas_surrogate.optuna._mirror import signs_of
from nas_surrogate.pruning.explanation import Account, decision_table

if TYPE_CHECKING:
    import pandas as pd


def explain(study: Study) -> pd.DataFrame:
    """A row per trial, with what was predicted, what was decided and why.

    It reads only the storage, so the study may be loaded with any pruner.

    Returns:
        A table with these columns.

        - ``number`` and ``state``: as in Optuna.
        - ``gate``: ``passed``, ``audited`` (doubtful, but let through as a check), ``forced``,
          ``rejected`` or ``infeasible``. It is missing if the trial never met the gate.
        - ``decision``: ``stopped`` if the pruner stopped it, else as ``gate``, else ``kept``.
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
    accounts = [_account(trial) for trial in study.get_trials(deepcopy=False)]
    return decision_table(accounts, signs_of(study)[0])


def _account(trial: FrozenTrial) -> Account:
    record = Record.from_attrs(trial.user_attrs)
    outcome, reason = split_decision(trial.user_attrs)
    is_complete = trial.state == TrialState.COMPLETE
    is_infeasible = is_complete and breaks_a_constraint(trial.system_attrs)
    return Account(
        number=trial.number,
        state=trial.state.name,
        record=record,
        outcome=outcome,
        reason=reason,
        reports=trial.intermediate_values,
        value=trial.values[0] if is_complete else None,
        is_feasible=not (record.is_infeasible or is_infeasible),
    )
