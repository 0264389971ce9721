"""Which finished trials of a search meet the limits now, best first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nas_surrogate.limits.constraints import Constraint, ConstraintResult, Source
from nas_surrogate.limits.feasibility import (
    N_UNCOUNTED,
    FeasibilityResult,
    Miss,
    examine_record,
    nearest_miss,
)
from nas_surrogate.logs.record import Figure, Record, name_in
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import LATENCY

_PREDICTED = (LATENCY, "file_bytes")


@dataclass(frozen=True)
class Standing:
    """A finished trial, and how it stands against the limits.

    Attributes:
        trial: The trial.
        value: Its result.
        found: A finding for each limit. Its ``source`` tells a measurement from a prediction.
        is_checked: False if the log lacks a figure that a limit needs, and that only building
            the model could give. Such a trial does not count as meeting the limits.
    """

    trial: LoggedTrial
    value: float
    found: FeasibilityResult
    is_checked: bool = True

    @property
    def meets(self) -> bool:
        """Whether it meets every limit."""
        return self.is_checked and self.found.is_feasible

    @property
    def reason(self) -> str:
        """The limits that it breaks, or else all that it meets, without a full stop."""
        return "; ".join(self.found.reasons) or (
            "no limits were set" if self.is_checked else "nothing is stored of its model"
        )


def standings(
    log: TrialLog, constraints: Sequence[Constraint] = (), objective: int = 0
) -> list[Standing]:
    """Every trial with a real result, best first, judged by what the log holds of its model.

    Args:
        log: The search.
        constraints: The limits. With none, a trial must have met those that it ran under, and must
            not be known to break those of the latest trial that had any.
        objective: Which objective ranks them. One of unknown direction is maximised.
    """
    name, direction = list(log.objectives.items())[objective]
    finished = [trial for trial in log.trials if _has_real_result(trial, name)]
    finished.sort(key=lambda trial: trial.results[name], reverse=direction != "minimize")
    latest = next((t.record.limits for t in reversed(log.trials) if t.record.limits), {})
    return [
        _against(trial, trial.results[name], constraints)
        if constraints
        else Standing(trial, trial.results[name], _as_recorded(trial.record, latest))
        for trial in finished
    ]


def why_none(log: TrialLog, ranked: Sequence[Standing]) -> str:
    """What to tell a user when none of a search's standings meets the limits."""
    misses = [
        Miss(f"trial {one.trial.name}", _worst(one.found), f"{one.reason}.")
        for one in ranked
        if not one.found.is_feasible
    ]
    if ranked:
        parts = [f"No finished trial is known to meet the limits, of {len(ranked)}."]
        if n_unchecked := len(ranked) - len(misses):
            parts.append(
                f"The study lacks the figures to check {n_unchecked} of them: give build_model "
                "and input_shape."
            )
    else:
        parts = [f"No trial has finished with a result that counts, of {len(log.trials)}."]
        misses = [
            Miss(
                f"trial {t.name}", max(t.record.violations.values()), t.decision.partition(": ")[2]
            )
            for t in log.trials
            if t.record.is_infeasible
        ]
    return " ".join([*parts, nearest_miss(misses)] if misses else parts)


def _has_real_result(trial: LoggedTrial, objective: str) -> bool:
    breaks_users_own = not trial.is_feasible and not trial.record.is_infeasible
    is_made_up = trial.record.gate == "infeasible" and not trial.curve
    return not (
        math.isnan(trial.results.get(objective, math.nan)) or breaks_users_own or is_made_up
    )


def _against(trial: LoggedTrial, value: float, constraints: Sequence[Constraint]) -> Standing:
    found = examine_record(trial.record, constraints)
    # A figure that the gate could not get from the model either is left to the limit's own rule.
    lacking = [
        f for f in found.findings if f.source == "unknown" and f.key not in trial.record.limits
    ]
    return Standing(trial, value, found, bool(found.findings) and not lacking)


def _as_recorded(record: Record, latest: Mapping[str, float]) -> FeasibilityResult:
    loosest_first = sorted([*record.limits.items(), *latest.items()], key=lambda item: -item[1])
    findings = [
        _finding(record, key, figure, limit)
        for key, limit in dict(loosest_first).items()
        if (figure := record.figure(key)) is not None
    ]
    rest = [name for name in record.violations if name not in {one.name for one in findings}]
    return FeasibilityResult(None, [*findings, *(_verdict(record, name) for name in rest)])


def _finding(record: Record, key: str, figure: Figure, limit: float) -> ConstraintResult:
    name, is_measured = name_in(key), figure.error == 0 or key.endswith("@custom")
    source: Source = "measured" if is_measured else "predicted" if name in _PREDICTED else "counted"
    is_exact = is_measured or (source == "counted" and N_UNCOUNTED not in record.figures)
    side = "over" if figure.value > limit else "within"
    return ConstraintResult(
        key=key,
        value=figure.value,
        limit=limit,
        broken=bool(record.breaks({key: limit})) or record.violations.get(name, 0) > 0,
        verified=is_exact or (record.is_verified and record.limits.get(key) == limit),
        reason=f"{name} {source} at {_number(figure.value)}, {side} the limit of {_number(limit)}",
        source=source,
        error=figure.error,
    )


def _verdict(record: Record, name: str) -> ConstraintResult:
    """A limit of which the record has the violation alone, as a share."""
    violation = record.violations[name]
    return ConstraintResult(
        key=name,
        value=1 + violation,
        limit=1.0,
        broken=violation > 0,
        verified=record.is_verified,
        reason=f"it {'broke' if violation > 0 else 'passed'} the limit on {name} when it ran",
        source="unknown",
    )


def _worst(found: FeasibilityResult) -> float:
    return max(finding.violation for finding in found.findings)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
