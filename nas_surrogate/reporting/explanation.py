"""A search's decisions as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = [
    *("number", "state", "gate", "decision", "prediction", "low", "high", "value", "steps"),
    *("params", "macs", "ms", "verified", "ahead_of_best", "reason"),
]
_STATES = {"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL", "running": "RUNNING"}


def decision_table(trials: Sequence[LoggedTrial], sign: int) -> pd.DataFrame:
    """A row per trial. ``sign`` is 1 if the value is maximised and -1 if it is minimised."""
    import pandas as pd  # Slow to import, and a search does not need it.

    finished = [trial for trial in trials if trial.is_feasible and not math.isnan(_value(trial))]
    best = max(finished, key=lambda trial: sign * _value(trial), default=None)
    pace = best.curve if best else {}
    return pd.DataFrame([_row(trial, pace, sign) for trial in trials], columns=_COLUMNS)


def _value(trial: LoggedTrial) -> float:
    return next(iter(trial.results.values()), math.nan)


def _is_ahead(curve: Mapping[int, float], pace: Mapping[int, float], sign: int) -> bool:
    last = max(curve, default=-1)
    so_far = [sign * value for step, value in pace.items() if step <= last and math.isfinite(value)]
    return bool(so_far) and sign * curve[last] > max(so_far)


def _row(trial: LoggedTrial, pace: Mapping[int, float], sign: int) -> dict[str, Any]:
    record = trial.record
    low, prediction, high = record.forecast or (math.nan,) * 3
    outcome, _, reason = trial.decision.partition(": ")
    return {
        "number": trial.number,
        "state": _STATES[trial.state],
        "gate": record.gate,
        "decision": outcome or "kept",
        "prediction": prediction,
        "low": low,
        "high": high,
        "value": _value(trial),
        "steps": len(trial.curve),
        "params": record.features.get("nn_total_params", math.nan),
        "macs": record.features.get("true_macs", math.nan),
        "ms": record.features.get(LATENCY, math.nan),
        "verified": record.is_verified,
        "ahead_of_best": trial.state == "pruned" and _is_ahead(trial.curve, pace, sign),
        "reason": reason or "nas-surrogate neither gated nor stopped it.",
    }
