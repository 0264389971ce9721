"""A study's decisions as a table."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.optuna._compat import breaks_a_constraint
from nas_surrogate.optuna._mirror import signs_of
from nas_surrogate.pruning.record import Record, split_decision
from nas_surrogate.pruning.trial import Curve

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = [
    *("number", "state", "gate", "decision", "prediction", "low", "high", "value", "steps"),
    *("params", "macs", "ms", "verified", "ahead_of_best", "reason"),
]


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
    import pandas as pd  # Slow to import, and a search does not need it.

    sign = signs_of(study)[0]
    trials = study.get_trials(deepcopy=False)
    records = [Record.from_attrs(trial.user_attrs) for trial in trials]
    finished = [
        trial
        for trial, record in zip(trials, records, strict=True)
        if trial.state == TrialState.COMPLETE
        and not (record.is_infeasible or breaks_a_constraint(trial))
    ]
    best = max(finished, key=lambda trial: sign * trial.values[0], default=None)
    pace = Curve(best.intermediate_values if best else {}, sign)
    rows = [_row(trial, record, pace, sign) for trial, record in zip(trials, records, strict=True)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _row(trial: FrozenTrial, record: Record, pace: Curve, sign: int) -> dict[str, Any]:
    outcome, reason = split_decision(trial.user_attrs)
    low, prediction, high = record.forecast or (math.nan,) * 3
    curve = Curve(trial.intermediate_values, sign)
    to_beat = pace.best_at(curve.steps[-1]) if curve and trial.state == TrialState.PRUNED else None
    return {
        "number": trial.number,
        "state": trial.state.name,
        "gate": record.gate,
        "decision": outcome or "kept",
        "prediction": prediction,
        "low": low,
        "high": high,
        "value": trial.values[0] if trial.state == TrialState.COMPLETE else math.nan,
        "steps": len(curve),
        "params": record.features.get("nn_total_params", math.nan),
        "macs": record.features.get("true_macs", math.nan),
        "ms": record.features.get("latency_ms", math.nan),
        "verified": record.is_verified,
        "ahead_of_best": to_beat is not None and curve.values[-1] > to_beat,
        "reason": reason or "nas-surrogate neither gated nor stopped it.",
    }
