"""A search's decisions as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nas_surrogate.logs.record import Record
from nas_surrogate.pruning.trial import Curve

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = [
    *("number", "state", "gate", "decision", "prediction", "low", "high", "value", "steps"),
    *("params", "macs", "ms", "verified", "ahead_of_best", "reason"),
]


@dataclass(frozen=True, kw_only=True)
class Account:
    """What is stored about one trial.

    Attributes:
        state: As Optuna names it, such as ``"PRUNED"``.
        outcome: The decision in one word, or an empty string if there was none.
        value: Its result, if it completed with one.
    """

    number: int
    state: str
    record: Record
    outcome: str
    reason: str
    reports: Mapping[int, float]
    value: float | None
    is_feasible: bool


def decision_table(accounts: Sequence[Account], sign: int) -> pd.DataFrame:
    """A row per trial. ``sign`` is 1 if the value is maximised and -1 if it is minimised."""
    import pandas as pd  # Slow to import, and a search does not need it.

    finished = [
        (sign * one.value, one)
        for one in accounts
        if one.value is not None and not math.isnan(one.value) and one.is_feasible
    ]
    best = max(finished, key=lambda pair: pair[0], default=None)
    pace = Curve(best[1].reports if best else {}, sign)
    return pd.DataFrame([_row(account, pace, sign) for account in accounts], columns=_COLUMNS)


def _row(account: Account, pace: Curve, sign: int) -> dict[str, Any]:
    record = account.record
    low, prediction, high = record.forecast or (math.nan,) * 3
    curve = Curve(account.reports, sign)
    to_beat = pace.best_at(curve.steps[-1]) if curve and account.state == "PRUNED" else None
    return {
        "number": account.number,
        "state": account.state,
        "gate": record.gate,
        "decision": account.outcome or "kept",
        "prediction": prediction,
        "low": low,
        "high": high,
        "value": math.nan if account.value is None else account.value,
        "steps": len(curve),
        "params": record.features.get("nn_total_params", math.nan),
        "macs": record.features.get("true_macs", math.nan),
        "ms": record.features.get("latency_ms", math.nan),
        "verified": record.is_verified,
        "ahead_of_best": to_beat is not None and curve.values[-1] > to_beat,
        "reason": account.reason or "nas-surrogate neither gated nor stopped it.",
    }
