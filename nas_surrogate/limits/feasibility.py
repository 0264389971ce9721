"""One model, counted and held against all the limits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nas_surrogate.features import Features, extract_features
from nas_surrogate.features.record import feature_columns, from_columns, pack_calls
from nas_surrogate.limits.constraints import Constraint, ConstraintResult, Subject, Timing
from nas_surrogate.limits.memory import memory_figures
from nas_surrogate.logs.record import Figure, Record
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    from torch import nn

# Figures that no limit is on, but that a later one may need.
_PEAK, N_UNCOUNTED = "peak_activation_elements", "n_uncounted"
# Limits that let it pass unverified. Records from when that was the default lack this figure.
N_KEPT = "n_kept_unverified"


@dataclass(frozen=True)
class FeasibilityResult:
    """A model's features, or None if there was no model, and a finding for each limit.

    ``caution`` is what to tell, once, a user who gave ``Features`` where a limit needs more.
    """

    features: Features | None = None
    findings: Sequence[ConstraintResult] = ()
    caution: str = ""

    @property
    def is_feasible(self) -> bool:
        """Whether it meets every limit."""
        return not any(finding.broken for finding in self.findings)

    @property
    def is_verified(self) -> bool:
        """Whether every limit could be settled."""
        return all(finding.verified for finding in self.findings)

    @property
    def ms(self) -> float | None:
        """Its latency, if a limit predicted or measured one."""
        timed = (f.value for f in self.findings if f.key.startswith(f"{LATENCY}@"))
        return next(filter(math.isfinite, timed), None)

    @property
    def limits(self) -> dict[str, float]:
        """The tightest limit on each figure, by its key."""
        loosest_first = sorted(self.findings, key=lambda finding: -finding.limit)
        return {finding.key: finding.limit for finding in loosest_first}

    @property
    def reasons(self) -> list[str]:
        """The limits that it breaks in words, or else all that it meets."""
        broken = [finding for finding in self.findings if finding.broken]
        return [finding.reason for finding in broken or self.findings]

    def settled(self) -> FeasibilityResult:
        """With the timings that were left for later, as far as one that rules it out."""
        findings = list(self.findings)
        for index, finding in enumerate(findings):
            if finding.settle and not any(one.broken for one in findings):
                findings[index] = finding.settle()
        return FeasibilityResult(self.features, findings)

    def added_to(self, record: Record) -> Record:
        """A trial's record, with these findings beside any earlier ones."""
        timings = {f.timing_key: f.value for f in self.findings if f.timing_key}
        calls = pack_calls(self.features.calls) if timings and self.features else ""
        columns = {} if self.features is None else feature_columns(self.features)
        columns |= {} if self.ms is None else {LATENCY: self.ms}
        facts = Record(features=columns, timings=timings, timed_calls=calls)
        facts = replace(facts, figures=self._figures(facts))
        limits = {key: min(v, record.limits.get(key, v)) for key, v in self.limits.items()}
        return replace(
            record.with_facts(facts),
            violations=self._violations(record.violations),
            is_verified=record.is_verified and self.is_verified,
            limits={**record.limits, **limits},
        )

    def _figures(self, counted: Record) -> dict[str, Figure]:
        if (features := self.features) is None:
            return {}
        counts = {_PEAK: features.peak_activation_elements, N_UNCOUNTED: len(features.uncounted)}
        counts[N_KEPT] = sum(not (one.verified or one.broken) for one in self.findings)
        counts |= memory_figures(features)
        return {key: Figure(count) for key, count in counts.items() if count} | {
            finding.key: finding.figure
            for finding in self.findings
            if finding.source != "unknown"
            and (finding.source != "counted" or counted.figure(finding.key) != finding.figure)
        }

    def _violations(self, earlier: Mapping[str, float]) -> dict[str, float]:
        """The earlier violations and these. A second limit of one kind gets a numbered key."""
        new: dict[str, float] = {}
        for finding in self.findings:
            name, value = finding.name, finding.violation
            keys = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            new[next(k for k in keys if k not in new and earlier.get(k, value) == value)] = value
        return {**earlier, **new}


def examine(
    subject: nn.Module | Features,
    input_shape: Sequence[int] | None,
    constraints: Sequence[Constraint],
    *,
    timing: Timing = "unsure",
    measured: Callable[[], Sequence[Record]] = tuple,
) -> FeasibilityResult:
    """Count a model, unless it comes counted, and check it.

    Args:
        subject: A model, or its features. Those alone give a pure prediction, with no warnings.
        input_shape: The shape of one sample, for a model.
        constraints: The limits.
        timing: When to time it, as in ``Subject``.
        measured: Gives the records of the search's timed models. They are not timed again, and
            teach the profile.
    """
    if not isinstance(subject, Features):
        features = extract_features(subject, input_shape)
        return hold(Subject(features, subject, timing, measured), constraints)
    found = hold(Subject(subject, None, timing, measured), constraints)
    doubts = "; ".join(finding.reason for finding in found.findings if not finding.verified)
    caution = f"A limit cannot be verified from Features alone, and lets them pass: {doubts}."
    return replace(found, caution=caution) if doubts and found.is_feasible else found


def examine_record(record: Record, constraints: Sequence[Constraint]) -> FeasibilityResult:
    """Check a model of which only its record is left. Without features there are no findings."""
    if not {"nn_total_params", "true_macs"} <= record.features.keys():
        return FeasibilityResult()
    features = replace(
        from_columns(record.features),
        peak_activation_elements=int(record.figures.get(_PEAK, Figure(0)).value),
        uncounted=("some operators",) * (N_UNCOUNTED in record.figures),
    )
    return hold(Subject(features, timing="never", stored=record), constraints)


def hold(subject: Subject, constraints: Iterable[Constraint]) -> FeasibilityResult:
    """Every limit's findings, in an order that is the same for every model."""
    findings: list[ConstraintResult] = []
    for limit in sorted(constraints, key=lambda limit: limit._cost_rank):
        is_spared = subject.model is not None and any(one.broken for one in findings)
        for one in limit._check(replace(subject, model=None) if is_spared else subject):
            if is_spared and limit._cost_rank and one.is_unchecked:
                reason = f"{one.name} was not checked, as the model is out already"
                one = replace(one, broken=False, reason=reason)
            findings.append(one)
    return FeasibilityResult(subject.features, findings)
