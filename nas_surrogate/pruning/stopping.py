"""Whether a running trial's curve gives cause to stop it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nas_surrogate.pruning.history import History
from nas_surrogate.pruning.ranking import Assessment
from nas_surrogate.pruning.rule import Rule
from nas_surrogate.pruning.trial import Curve, Trial

# The rule was fitted on runs of up to this many steps. Longer ones are read at that resolution.
_MAX_LENGTH = 50
_BASE_LENGTH = 5
_MAX_N_FOR_GROWTH = 30
_MAX_N_PACERS = 5
_MIN_LENGTH_FOR_SLOW_STARTS = 10


def reason_to_stop(
    trial: Trial,
    history: History,
    assess: Callable[[], Assessment],
    *,
    n_steps: int,
    n_until_deadline: int | None,
    is_yardstick: bool,
    rule: Rule,
) -> str | None:
    """The reason in words, or None to let the trial go on.

    Args:
        trial: A trial with at least one report, and fewer than ``n_steps``.
        history: The search.
        assess: Gives what was expected of the trial. It is called only if that matters.
        n_steps: The number of reports of a full trial.
        n_until_deadline: While none has finished, the number of trials until one must.
        is_yardstick: Whether it is one of the first trials, which only set a standard.
        rule: The constants.
    """
    curve = trial.curve
    step, value, best = curve.steps[-1], curve.values[-1], curve.best[-1]
    pacers = history.best_finished(min(1 + history.n_finished // 4, _MAX_N_PACERS))
    if value == -math.inf:
        recovered = any(pacer.curve.best_at(step) == -math.inf for pacer in pacers)
        return None if recovered else "its report is not a finite number"
    if len(curve) * _MAX_LENGTH < n_steps:
        return None
    if pacers and value >= pacers[0].last:
        return None
    # Patience costs most while the study still lacks good results, so it begins after a few.
    is_patient = history.n_finished >= rule.n_finished_before_patience
    if is_patient and _may_be_slow_starter(curve, pacers[0], n_steps):
        return None

    rivals = _rivals(trial, history, rule)
    if is_yardstick and len(curve) == math.ceil(rule.yardstick_share * n_steps):
        return "this early trial is cut short, as a yardstick for choosing one to finish"
    standings = [b for rival in rivals if (b := rival.curve.best_at(step)) is not None]
    n_ahead = sum(b > best for b in standings)
    if not n_ahead:
        return None
    if pacers and all(_lags(curve, pacer.curve, rule.max_lag) for pacer in pacers):
        return (
            f"it trails where the best finished trial, number {pacers[0].number}, "
            f"stood after 1/{rule.max_lag} as many steps"
        )

    assessment = assess()
    lead = max(rival.peak for rival in rivals) - best
    share = _allowed_share(curve, lead, assessment, len(standings), n_steps, n_until_deadline, rule)
    n_allowed = max(share * (len(standings) + 1) - rule.margin, 0.0)
    if n_ahead + standings.count(best) / 2 <= n_allowed:
        return None
    n_level = standings.count(best)
    allowed = f"up to {math.floor(n_allowed)}" if n_allowed >= 1 else "none"
    return (
        f"{n_ahead} of {len(standings)} other trials were ahead at this step"
        f"{f' and {n_level} level' if n_level else ''}, where {allowed} may be"
    )


def _may_be_slow_starter(curve: Curve, leader: Trial, n_steps: int) -> bool:
    """Whether it keeps the pace of the best finished trial, or is on course to pass its result."""
    pace = leader.curve.best_at(curve.steps[-1])
    if pace is not None and curve.best[-1] >= pace:
        return True
    if n_steps < _MIN_LENGTH_FOR_SLOW_STARTS:
        return False
    return len(curve) == 1 or _projection(curve, n_steps) >= leader.last


def _projection(curve: Curve, n_steps: int) -> float:
    """Where the curve ends if its gains keep shrinking at their present rate, or do not shrink."""
    best = curve.best
    period = max((len(best) - 1) // 2, 1)
    gain = best[-1] - best[-1 - period]
    earlier = best[-1 - period] - best[-1 - 2 * period] if len(best) > 2 else gain
    n_periods = (n_steps - len(best)) / period
    if not 0 < gain < earlier:
        return best[-1] + gain * n_periods
    ratio = gain / earlier
    return float(best[-1] + gain * ratio * (1 - ratio**n_periods) / (1 - ratio))


def _rivals(trial: Trial, history: History, rule: Rule) -> Sequence[Trial]:
    """Ended trials, which carry their best forward, and running ones that have come this far."""
    step = trial.curve.steps[-1]
    running = [t for t in history.running() if t.curve and t.curve.steps[-1] >= step]
    rivals = history.last_trained(rule.n_rivals) + running[-rule.n_rivals :]
    return [rival for rival in rivals if rival.number != trial.number]


def _lags(curve: Curve, pacer: Curve, max_lag: int) -> bool:
    n_reports = min(len(curve), pacer.n_reports_by(curve.steps[-1])) // max_lag
    return n_reports > 0 and curve.best[-1] < pacer.best[n_reports - 1]


def _allowed_share(
    curve: Curve,
    lead: float,
    assessment: Assessment,
    n_rivals: int,
    n_steps: int,
    n_until_deadline: int | None,
    rule: Rule,
) -> float:
    """The share of rivals that may be ahead, given how far the best of them leads."""
    length = min(n_steps, _MAX_LENGTH)
    step = len(curve) * length / n_steps
    log_length = math.log(length / _BASE_LENGTH)
    unseen = 1 - math.log(step) / math.log(length)
    reach, recent_gain = _climb(curve, lead, n_steps)
    log_share = (
        rule.allowance
        + rule.per_log_step * math.log(step)
        + rule.per_log_length * log_length
        + rule.first_step_per_log_length * log_length * (step < 2)
        + rule.per_log_trials * (math.log1p(min(n_rivals, _MAX_N_FOR_GROWTH)) - 2)
        + rule.per_trust * min(assessment.trust, 1.0)
        + (rule.per_edge * assessment.edge + rule.per_late_gain * assessment.late_gain) * unseen
        + rule.per_reach * (reach - 0.5)
        + rule.per_recent_gain * (recent_gain - 0.5)
        + (rule.per_urgency / n_until_deadline if n_until_deadline else 0.0)
    )
    return math.exp(min(log_share, 1.0))


def _climb(curve: Curve, lead: float, n_steps: int) -> tuple[float, float]:
    """Two shares from 0 to 1, both free of the metric's scale.

    The first is how much of ``lead`` the trial would make up if each doubling of its steps gained
    what the last did. The second is how much of its gain so far came in that last doubling.
    """
    n_reports = len(curve)
    n_half = n_reports // 2
    if not n_half or curve.best[n_half - 1] == -math.inf:
        return 0.5, 1.0
    gain = curve.best[-1] - curve.best[n_half - 1]
    if gain <= 0:
        return 0.0, 0.0
    to_come = gain * math.log(n_steps / n_reports) / math.log(n_reports / n_half)
    return min(to_come / lead, 1.0), gain / (curve.best[-1] - curve.best[0])
