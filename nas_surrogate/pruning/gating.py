"""Whether a feasible candidate is worth training at all."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.pruning.history import History
from nas_surrogate.pruning.ranking import Assessment
from nas_surrogate.pruning.rule import Rule


def n_rejections_left(n_gated: int, n_rejected: int, max_reject_rate: float) -> int:
    """How many trials in a row may be rejected now without the share ever passing the cap."""
    return math.floor((max_reject_rate * n_gated - n_rejected) / (1 - max_reject_rate) + 1e-9)


def reason_to_try(
    candidate: Candidate, recent: Sequence[Candidate], history: History
) -> str | None:
    """Why it must be trained whatever its rank: it has something that no trained trial had.

    TPE avoids what is rejected, so an optimiser or a model that was unlucky at first, or that the
    prior dislikes, might otherwise never run at all.
    """
    if untried := sorted(candidate.choices - history.choices):
        name = untried[0][0]
        return f"no trial with {name}={candidate.params[name]!r} has been trained yet"
    if candidate.architecture in history.architectures:
        return None
    n_proposed = sum(other.architecture == candidate.architecture for other in recent)
    if n_proposed >= max(2, len(recent) / 10):
        return "this model keeps being proposed and has not been trained"
    return None


def lowest_percentile(
    assessment: Assessment, n_left: int, max_reject_rate: float, rule: Rule
) -> float:
    """The percentile that a candidate must reach.

    The bar falls when the ranking says little or has not borne out, and when few candidates have
    been seen. It also falls when few rejections are left, since a middling candidate now is better
    than whichever one the cap forces next.
    """
    strength = (assessment.signal - rule.chance_signal) / (rule.full_signal - rule.chance_signal)
    confidence = assessment.skill * min(max(strength, 0.0), 1.0) ** 2
    cap_odds = max_reject_rate / (1 - max_reject_rate)
    odds = rule.gate_strength * confidence * cap_odds
    odds /= 1 + odds * rule.gate_thrift / n_left
    odds = min(odds, rule.max_gate_strength * cap_odds, 2.0 * assessment.n_compared)
    return odds / (1 + odds)


def describe(assessment: Assessment) -> str:
    """The rank and the evidence behind it, in words."""
    sources = [
        f"{name} at weight {weight:.2f}" if weight > 0 else f"{name} dropped"
        for index, (name, weight) in enumerate(assessment.weights.items())
        if weight >= 0.005 or index == 0
    ]
    n_trials = assessment.n_evidence
    sources.append(f"{n_trials} trained trial{'' if n_trials == 1 else 's'}")
    return (
        f"expected to beat {assessment.percentile:.0%} of the last {assessment.n_compared} "
        f"candidates (from {', '.join(sources)})"
    )
