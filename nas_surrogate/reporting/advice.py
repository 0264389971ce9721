"""What to do next, as it follows from the report's other findings."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nas_surrogate._internal.checks import is_number
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import listing
from nas_surrogate.reporting.forecasts import MIN_TRIALS_FOR_EFFECTS, Effect, Effects
from nas_surrogate.reporting.leaders import JudgedSearch
from nas_surrogate.reporting.ranges import RangeChange
from nas_surrogate.reporting.savings import fate_of

Trend: TypeAlias = Literal["paying", "flat", "unknown"]

_N_NAMED = 5
_MIN_TRIALS_FOR_TREND = 15
# A gain counts if it is this share of the best trial's lead over the usual early one.
_MIN_GAIN = 0.05
# The last third of the trials still pays if it found this share of a front.
_MIN_SHARE_OF_FRONT = 0.2
_MIN_SHARE_TRAINED = 0.2
_WHY_UNTRAINED = {
    "unreported": "were pruned before any report, and not by nas-surrogate. Find what prunes them",
    "infeasible": "did not meet the limits. Loosen those, or search smaller models",
    "rejected": "were rejected before training",
    "failed": "failed. Find out why",
}


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What to do next, the most pressing first.

    Attributes:
        effects: For each objective, its parameters with the most important first.
        trend: What the last third of the trials did for the result.
    """

    summary: list[str]
    effects: dict[str, list[Effect]]
    trend: Trend


def advise(search: JudgedSearch, promising: Sequence[LoggedTrial]) -> Advice:
    """``promising`` are the trials that were cut short, but may well have won."""
    trained = [trial for trial in search.trials if fate_of(trial) in ("finished", "stopped")]
    model = Effects(search.trials, list(search.signs.values()))
    effects = {name: model.on(index) for index, name in enumerate(search.signs)}
    trend, verdict = _trend(search, trained)
    summary = why_few_trained(search)
    if promising:
        names = f"trial{'s' * (len(promising) > 1)} {', '.join(t.name for t in promising)}"
        goal = "beat the best" if len(effects) == 1 else "join the front"
        why = f"which may well {goal}" if search.front else "as no trial has a result"
        summary.append(f"First train {names} again, to the end, {why}.")
        if trend == "flat":
            trend, verdict = "unknown", "Only then can it be told whether more trials are paying."
    changes = [change for effect in effects[search.main] for change in effect.changes]
    summary += [one.sentence for one in changes if _keeps(one, [*search.front, *promising])]
    is_cramped = trend == "flat" and any(change.action == "widen" for change in changes)
    summary.append(verdict.replace("More trials", "More trials in these ranges", is_cramped))
    if len(trained) < MIN_TRIALS_FOR_EFFECTS:
        needed = f"{MIN_TRIALS_FOR_EFFECTS} trained trials"
        summary.append(f"It takes {needed} to tell which parameters matter.")
    for name, own in effects.items():
        where = f" for {search.label(name)}" * (len(effects) > 1)
        if shown := [effect.name for effect in own if effect.importance]:
            summary.append(f"What mattered{where}, most first: {listing(shown, _N_NAMED)}.")
        elif len(trained) >= MIN_TRIALS_FOR_EFFECTS:
            summary.append(f"No parameter has shown an effect{where} that chance could not.")
    return Advice(summary=summary, effects=effects, trend=trend)


def why_few_trained(search: JudgedSearch) -> list[str]:
    """A sentence if nearly nothing trained, and otherwise none."""
    fates = Counter(fate_of(trial) for trial in search.trials if trial.state != "running")
    n_ended, n_trained = fates.total(), fates.pop("finished", 0) + fates.pop("stopped", 0)
    if n_trained >= min(MIN_TRIALS_FOR_EFFECTS, _MIN_SHARE_TRAINED * n_ended):
        return []
    [(fate, n)] = fates.most_common(1)
    # Where finished trials have no reports either, the others may have trained without.
    if fate == "unreported" and n_trained and not any(trial.curve for trial in search.trials):
        return []
    trained = f"{n_trained:,} of {n_ended:,} trials"
    return [f"Nearly nothing trained, {trained}, as {n:,} {_WHY_UNTRAINED[fate]}."]


def _keeps(change: RangeChange, trials: Sequence[LoggedTrial]) -> bool:
    """Whether these trials would all lie in the new range."""
    values = [v for trial in trials if is_number(v := trial.params.get(change.name, ""))]
    return change.action == "widen" or all(
        (change.low is None or v >= change.low) and (change.high is None or v <= change.high)
        for v in values
    )


def _trend(search: JudgedSearch, ended: Sequence[LoggedTrial]) -> tuple[Trend, str]:
    if not search.log.is_order_known:
        return (
            "unknown",
            "Whether more trials are paying cannot be told, as their order is unknown.",
        )
    if len(ended) < _MIN_TRIALS_FOR_TREND or not search.front:
        return "unknown", "It is too soon to tell whether more trials are paying."
    n_late, main = len(ended) // 3, search.main
    start, late, sign = ended[-n_late].number, f"the last {n_late:,}", search.signs[main]
    earlier = [trial.results[main] for trial in search.leaders if trial.number < start]
    if len(search.signs) > 1:
        n_new = sum(trial.number >= start for trial in search.front)
        is_paying = n_new >= _MIN_SHARE_OF_FRONT * len(search.front)
        evidence = f"{late} found {n_new:,} of the {len(search.front):,} on the front"
    elif not earlier:
        is_paying, evidence = True, f"the first result that counts came in {late}"
    elif earlier[0] == (best := search.front[0].results[main]):
        is_paying = False
        evidence = f"none of the {sum(t.number > search.front[0].number for t in ended):,} "
        evidence += f"since trial {search.front[0].name} has beaten it"
    else:
        first = sorted(search.leaders, key=lambda trial: trial.number)[:_MIN_TRIALS_FOR_TREND]
        usual = statistics.median(t.results[main] for t in first if t.number < start)
        is_paying = sign * (best - earlier[0]) >= _MIN_GAIN * sign * (best - usual)
        evidence = f"{late} took the best {search.label(main)} {'only ' * (not is_paying)}from "
        evidence += f"{search.show(earlier[0])} to {search.show(best)}"
    if is_paying:
        return "paying", f"More trials are still paying: {evidence}."
    return "flat", f"More trials have stopped paying: {evidence}."
