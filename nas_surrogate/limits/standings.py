"""Which finished trials of a search meet the limits now, best first, and why none does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nas_surrogate.limits.constraints import (
    UNCHECKED_VIOLATION,
    Constraint,
    ConstraintResult,
    Source,
)
from nas_surrogate.limits.feasibility import N_KEPT, N_UNCOUNTED, FeasibilityResult, examine_record
from nas_surrogate.limits.memory import limits_of_key
from nas_surrogate.logs.record import Figure, Record, name_in
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import LATENCY

# A model that broke a limit: its name, its greatest violation, and the reason.
Miss = tuple[str, float, str]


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
        constraints: The limits. With none, a trial must meet those that it ran under, and those
            of the latest trial that had any.
        objective: Which one ranks them; the others break ties. An unknown direction is up.
    """
    name = list(log.objectives)[objective]

    def losses(trial: LoggedTrial) -> list[float]:
        values = (
            trial.results.get(one, math.nan) * (1 if log.objectives[one] == "minimize" else -1)
            for one in (name, *log.objectives)
        )
        return [math.inf if math.isnan(value) else value for value in values]

    finished = sorted((one for one in log.trials if _has_real_result(one, name)), key=losses)
    latest = next((t.record.limits for t in reversed(log.trials) if t.record.limits), {})
    return [
        _against(trial, trial.results[name], constraints)
        if constraints
        else _as_recorded(trial, trial.results[name], latest)
        for trial in finished
    ]


def with_other_limits(log: TrialLog, constraints: Sequence[Constraint]) -> TrialLog:
    """The log, in which a broken limit that is not among these rules a result out for good."""

    def held(trial: LoggedTrial) -> LoggedTrial:
        if not (constraints and trial.results and trial.record.is_infeasible):
            return trial
        own = {finding.name for finding in examine_record(trial.record, constraints).findings}
        others = (excess for name, excess in trial.record.violations.items() if name not in own)
        return replace(trial, miss=max([trial.miss or 0, *others]) or trial.miss)

    return replace(log, trials=[held(trial) for trial in log.trials])


def source_of(key: str, error: float | None) -> Source:
    """Where a stored figure is from. RAM with the user's own factor is a count of activations."""
    if error == 0 or key.endswith("@custom"):
        return "measured"
    is_predicted = name_in(key) in (LATENCY, "file_bytes", "ram_bytes") and "*" not in key
    return "predicted" if is_predicted else "counted"


def why_none(log: TrialLog, ranked: Sequence[Standing]) -> str:
    """What to tell a user when none of a search's standings meets the limits."""
    if not ranked:
        start = f"No trial has finished with a result that counts, of {len(log.trials)}."
        return nearest_miss(start, _stored_misses(log.trials, "trial {0.name}"))
    start = f"No finished trial is known to meet the limits, of {len(ranked)}."
    if lacking := [one for one in ranked if one.found.is_feasible]:
        start += (
            f" The study lacks the figures to check {len(lacking)} of them: give build_model "
            f"and input_shape. Trial {lacking[0].trial.name}: {lacking[0].reason}."
        )
    misses = [
        (f"trial {one.trial.name}", max(f.violation for f in one.found.findings), f"{one.reason}.")
        for one in ranked
        if not one.found.is_feasible
    ]
    return nearest_miss(start, misses)


def why_it_stops(futile: Sequence[LoggedTrial], noun: str) -> str:
    """The same for a search whose latest trials, or proposals, all broke a limit or failed."""
    start = f"The search stops, as {len(futile)} {noun}s in a row"
    if misses := _stored_misses(futile, noun + " {0.number}, {0.params}"):
        others = " or failed" * (len(misses) < len(futile))
        return nearest_miss(f"{start} broke a limit{others}.", misses)
    outcome, _, reason = futile[-1].decision.partition(": ")
    return f"{start} failed." + f" For the last, {reason}" * (outcome == "broken")


def nearest_miss(start: str, misses: Sequence[Miss]) -> str:
    """A message that goes on to the nearest miss, and to those that could not be checked."""
    checked: list[Miss] = []
    unchecked: list[Miss] = []
    for name, violation, reason in misses:
        is_unchecked = violation == UNCHECKED_VIOLATION and "(unverified: " in reason
        (unchecked if is_unchecked else checked).append((name, violation, reason))
    if checked:
        name, violation, reason = min(checked, key=lambda miss: miss[1])
        start += (
            f" The nearest miss, by {violation:.1%}, was {name}: {reason} "
            "Raise the limit, or let the search space hold smaller models."
        )
    if unchecked:
        name, _, reason = unchecked[0]
        start += f" {len(unchecked)} could not be checked, such as {name}: {reason}"
    return start


def _stored_misses(trials: Sequence[LoggedTrial], name: str) -> list[Miss]:
    return [
        (name.format(one), max(one.record.violations.values()), one.decision.partition(": ")[2])
        for one in trials
        if one.record.is_infeasible
    ]


def _has_real_result(trial: LoggedTrial, objective: str) -> bool:
    breaks_users_own = (trial.miss or 0) > 0 or not (
        trial.is_feasible or trial.record.is_infeasible
    )
    is_made_up = trial.record.gate == "infeasible" and not trial.curve
    return not (
        math.isnan(trial.results.get(objective, math.nan)) or breaks_users_own or is_made_up
    )


def _against(trial: LoggedTrial, value: float, constraints: Sequence[Constraint]) -> Standing:
    found = examine_record(trial.record, constraints)
    # A figure that the gate could not get from the model either is left to the limit's own rule.
    tried = trial.record.limits if not trial.record.is_verified else {}
    lacking = [f for f in found.findings if f.source == "unknown" and f.key not in tried]
    findings = [replace(f, broken=False) if f in lacking else f for f in found.findings]
    return Standing(trial, value, replace(found, findings=findings), bool(findings) and not lacking)


def _as_recorded(trial: LoggedTrial, value: float, latest: Mapping[str, float]) -> Standing:
    record = trial.record
    loosest_first = sorted([*record.limits.items(), *latest.items()], key=lambda item: -item[1])
    findings = [_finding(record, key, limit) for key, limit in dict(loosest_first).items()]
    rest = [name for name in record.violations if name not in {one.name for one in findings}]
    findings += [_verdict(record, name) for name in rest]
    # Only a limit whose user asked for that lets a trial pass unchecked.
    waived = record.limits if N_KEPT in record.figures else {}
    is_checked = all(f.verified or f.source != "unknown" or f.key in waived for f in findings)
    return Standing(trial, value, FeasibilityResult(None, findings), is_checked)


def _finding(record: Record, key: str, limit: float) -> ConstraintResult:
    name, (value, error) = name_in(key), record.figure(key) or Figure(math.nan)
    has_broken = record.violations.get(name, 0) > 0
    # What a stored figure of memory means depends on the release that stored it.
    for one in examine_record(record, limits_of_key(key, limit)).findings:
        return replace(one, broken=has_broken or (one.broken and one.verified))
    is_measured = (source := source_of(key, error)) == "measured"
    may_be_low = N_UNCOUNTED in record.figures and name == "macs"
    is_wild = name == LATENCY and error is None and not record.is_verified and bool(record.limits)
    is_over = bool(record.breaks({key: limit}))
    is_unknown = math.isnan(value) or ((may_be_low or is_wild) and not (is_measured or is_over))
    is_sure = source != "predicted" or (record.is_verified and record.limits.get(key) == limit)
    side, bound = "over" if value > limit else "within", f"the limit of {_number(limit)}"
    return ConstraintResult(
        key=key,
        value=value,
        limit=limit,
        broken=is_over or has_broken,
        verified=is_sure and not is_unknown,
        reason=f"{name} was not checked against {bound} (unverified: no sound figure is stored)"
        if is_unknown
        else f"{name} {source} at {_number(value)}, {side} {bound}",
        source="unknown" if is_unknown else source,
        error=error,
    )


def _verdict(record: Record, name: str) -> ConstraintResult:
    """A limit of which the record has the violation alone, as a share."""
    violation = record.violations[name]
    has_figure = violation != 0 or record.is_verified
    return ConstraintResult(
        key=name,
        value=1 + violation,
        limit=1.0,
        broken=violation > 0,
        verified=record.is_verified,
        reason=f"it {'broke' if violation > 0 else 'passed'} the limit on {name} when it ran",
        source="predicted" if has_figure and not record.is_verified else "unknown",
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
