"""The report's five answers, as facts and in sentences. ``--json`` prints these."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nas_surrogate._internal.page import duration
from nas_surrogate.decisions.space import key_of
from nas_surrogate.limits.standings import why_none
from nas_surrogate.logs.reading import cautions
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import Direction
from nas_surrogate.reporting.advice import Advice, advise, why_few_trained
from nas_surrogate.reporting.forecasts import Prospect, evenly, prospects
from nas_surrogate.reporting.leaders import SECONDS, Entry, JudgedSearch, TradeOff
from nas_surrogate.reporting.rerun import code_to_rerun
from nas_surrogate.reporting.savings import Fate, Savings, dry_stop, fate_of

# From this chance to win, one more run of a stopped trial is a better bet than a new trial.
PROMISING = 0.2

_N_LISTED = 5
_N_OF_FRONT = 10
# A cheaper choice saves this share of the cost, which is more than timings scatter.
_MIN_BARGAIN = 0.1
_NO_COSTS = (
    "No model's size or latency was recorded. To have them, give the sampler a build_model, or "
    "call gate."
)


@dataclass(frozen=True, kw_only=True)
class Best:
    """The best model that meets the limits. With several objectives, the rest of the front too."""

    summary: list[str]
    winner: Entry | None
    is_verified: bool
    runners_up: list[Entry]


@dataclass(frozen=True, kw_only=True)
class TradeOffs:
    """The score against each cost."""

    summary: list[str]
    fronts: list[TradeOff]


@dataclass(frozen=True, kw_only=True)
class Saved(Savings):
    """The training that was avoided."""

    summary: list[str]


@dataclass(frozen=True, kw_only=True)
class Candidate(Entry):
    """A trial that was cut short.

    Attributes:
        chance: That no finished trial would have beaten it, or NaN if none has finished.
        forecast: Its final report as ``low``, ``value`` and ``high``, which span 90%.
    """

    chance: float
    forecast: Mapping[str, float] | None


@dataclass(frozen=True, kw_only=True)
class DryRun(Saved):
    """What a dry run would have saved, and the trials that it would have lost, best first."""

    n_cut_short: int
    n_lost: int
    lost: list[Entry]
    best_kept: Entry | None


@dataclass(frozen=True, kw_only=True)
class Lost:
    """The likeliest winners among the trials cut short, and the code that runs them again."""

    summary: list[str]
    candidates: list[Candidate]
    code: str
    dry_run: DryRun | None


@dataclass(frozen=True, kw_only=True)
class Answers:
    """All that a report says."""

    name: str
    source: str
    objectives: Mapping[str, Direction | None]
    n_trials: dict[Fate, int]
    best: Best
    trade_off: TradeOffs
    saved: Saved
    lost: Lost
    next: Advice
    notes: list[str]


def answer(search: JudgedSearch) -> Answers:
    """Work everything out."""
    log, lost = search.log, _lost(search)
    likely = [one.trial for one in lost.candidates if one.chance >= PROMISING or not search.front]
    by_name = {trial.name: trial for trial in search.trials}
    notes = [*cautions(log), *log.notes]
    if not log.is_direction_recorded:
        ways = (f"{name} is to be {way}d" for name, way in log.objectives.items())
        notes.append(f"The log records no direction. Going by the name, {' and '.join(ways)}.")
    return Answers(
        name=log.name,
        source=log.origin,
        objectives=log.objectives,
        n_trials=dict(Counter(map(fate_of, log.trials))),
        best=_best(search, lost),
        trade_off=_trade_offs(search),
        saved=_saved(search, is_dry=lost.dry_run is not None),
        lost=lost,
        next=advise(search, [by_name[name] for name in likely]),
        notes=notes,
    )


def chance_in_words(chance: float) -> str:
    """A chance, to no more digits than it deserves."""
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"


def count(number: int, noun: str) -> str:
    """A number of things."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _best(search: JudgedSearch, lost: Lost) -> Best:
    if not search.front:
        has_misses = search.ranked or any(t.record.is_infeasible for t in search.log.trials)
        has_fits = not search.ranked and any(t.is_feasible and t.curve for t in search.trials)
        is_misses = has_misses and not has_fits
        why = why_none(search.log, search.ranked) if is_misses else "No trial has finished."
        over = [search.entry(one.trial) for one in search.ranked[:_N_LISTED]]
        return Best(summary=[why], winner=None, is_verified=False, runners_up=over)
    winner, main = search.front[0], search.main
    standing = next(one for one in search.ranked if one.trial.number == winner.number)
    is_limited = bool(standing.found.findings) or len(search.leaders) < len(search.ranked)
    entry = search.entry(winner)
    score = f"{search.label(main)} {search.result(entry, main)}"
    summary = [f"Trial {winner.name} is the best{' that meets the limits' * is_limited}: {score}."]
    others = [trial for trial in search.leaders[: _N_LISTED + 1] if trial is not winner]
    if len(search.signs) > 1:
        others = evenly(search.front[1:], _N_OF_FRONT)
        summary = [
            f"The front, where no other trial is better on every objective, has "
            f"{count(len(search.front), 'trial')}{' within the limits' * is_limited}.",
            f"Trial {winner.name} leads it with {score}.",
        ]
    elif n_ties := sum(trial.results == winner.results for trial in search.leaders) - 1:
        summary.append(f"It ties with {count(n_ties, 'later trial')}.")
    if len(search.signs) == 1 and lost.candidates and lost.candidates[0].chance > 0.5:
        summary.append(f"But trial {lost.candidates[0].trial}, which was cut short, probably wins.")
    summary += [f"Its {search.label(name)} is predicted, not measured." for name in entry.predicted]
    if not standing.found.is_verified:
        summary.append("Its fit is not verified, so measure it before you rely on it.")
    if (top := search.ranked[0]).value != standing.value:
        score = search.result(search.entry(top.trial), main)
        summary.append(f"Trial {top.trial.name} reached {score}, but is out: {top.reason}.")
    return Best(
        summary=summary,
        winner=entry,
        is_verified=standing.found.is_verified,
        runners_up=[search.entry(trial) for trial in others],
    )


def _trade_offs(search: JudgedSearch) -> TradeOffs:
    fronts = search.trade_offs()
    first = next((one for one in fronts if one.front), None)
    if not search.front:
        summary = ["There is no front until a trial has finished within the limits."]
    elif first is None:
        summary = [_NO_COSTS]
    elif first.against in search.signs:
        ends = [
            f"{search.label(search.main)} {search.result(one, search.main)} at "
            f"{first.noun} {search.result(one, first.against)}"
            for one in (first.front[0], first.front[-1])
        ]
        start = "is one trial, with" if len(first.front) == 1 else f"runs from {ends[1]} to"
        summary = [f"The front {start} {ends[0]}."]
    else:
        summary = [_bargain(search, first), *[_NO_COSTS] * (first.against == SECONDS)]
    return TradeOffs(summary=summary, fronts=fronts)


def _bargain(search: JudgedSearch, trade_off: TradeOff) -> str:
    """The knee of a front, where the share of the cost saved most exceeds that of the lead lost."""
    main, key, (best, *others) = search.main, trade_off.against, trade_off.front
    cost, top = best.costs[key], best.results[main]
    lead = abs(top - statistics.median(trial.results[main] for trial in search.leaders))

    def gain(one: Entry) -> float:
        saved = 1 - one.costs[key].value / cost.value if cost.value > 0 else 0.0
        return saved - abs(top - one.results[main]) / (lead or abs(top) or 1)

    cheaper = [one for one in others if one.costs[key].value <= (1 - _MIN_BARGAIN) * cost.value]
    if not cheaper:
        return f"No finished trial is much below trial {best.trial} in {trade_off.noun}."
    knee = max(cheaper, key=gain)
    how = "predicted " * ("predicted" in (cost.source, knee.costs[key].source))
    return (
        f"A cheaper choice is trial {knee.trial}: {search.label(main)} "
        f"{search.result(knee, main)} against {search.result(best, main)}, for "
        f"{how}{trade_off.noun} {knee.costs[key].show()} against {cost.show()}."
    )


def _saved(search: JudgedSearch, *, is_dry: bool) -> Saved:
    savings = search.ledger.savings()
    if (few := why_few_trained(search)) or not savings.spent:
        # Trials that never trained are then the search's trouble, and no saving.
        nothing = dataclasses.replace(savings, avoided={}, seconds_avoided=None)
        return Saved(**vars(nothing), summary=few or ["No trial has trained."])
    n_unreported = sum(fate_of(trial) == "unreported" for trial in search.trials)
    spent, start = count(savings.spent, savings.unit), savings.seconds_to_start
    time = f", in {duration(savings.seconds_spent)}" if savings.seconds_spent else ""
    summary = [f"The search trained{' for' * (savings.unit != 'trial')} {spent}{time}."]
    if savings.avoided or savings.repeated:
        summary.insert(0, f"Cutting trials short saved {_gain(savings)}.")
    elif savings.full_run is None and savings.unit != "trial":
        summary.insert(0, "The saving is unknown until a trial shows the length of a full run.")
    elif not n_unreported:
        why = "this was a dry run" if is_dry else "no trial was cut short"
        summary.insert(0, f"Nothing was saved, as {why}.")
    if savings.repeated:
        again = count(savings.repeated, savings.unit)
        summary.append(f"The saving is less the {again} of stopped trials that were trained again.")
    elif start and "stopped" in savings.avoided and savings.share_of_time < savings.share / 2:
        summary.append(f"A trial takes about {duration(start)} however soon it stops.")
    if n_unreported:
        pruned = count(n_unreported, "trial")
        summary.append(f"The log cannot tell what was saved in {pruned} pruned with no report.")
    return Saved(**vars(savings), summary=summary)


def _gain(savings: Savings) -> str:
    """The time saved, with the epochs beside it."""
    n_saved, seconds = max(savings.total - savings.spent, 0), savings.seconds_avoided
    units = f"{n_saved:,} of {count(savings.total, savings.unit)} ({max(savings.share, 0):.0%})"
    if seconds is None:
        return units
    if seconds <= 0:
        return f"{units}, but no time"
    is_bound = savings.seconds_to_start is None and "stopped" in savings.avoided
    whole = f"{savings.share_of_time:.0%} of the time to train every trial to the end"
    return (
        f"{'at most' if is_bound else 'about'} {duration(seconds)}, which is {whole}, and {units}"
    )


def _lost(search: JudgedSearch) -> Lost:
    finished = {key_of(trial.params) for trial in search.trials if trial.results}
    cut = [
        trial
        for trial in search.trials
        if trial.is_feasible
        and (fate_of(trial) == "stopped" or trial.record.gate == "rejected")
        # One that made its last report, or has since been run again, hides nothing.
        and (not search.front or search.ledger.cut(trial).n_units > 0 or _leads(search, trial))
        and (not trial.params or key_of(trial.params) not in finished)
    ]
    found = prospects(search.trials, list(search.signs.values()), cut, search.front)
    distinct: dict[object, Prospect] = {}
    for one in found:
        distinct.setdefault(key_of(one.trial.params) or one.trial.number, one)
    leading = list(distinct.values())[:_N_LISTED]
    dry_run = _dry_run(search)
    among = f"Of the trials stopped or rejected, {len(cut):,} in all"
    goal = "won" if len(search.signs) == 1 else "joined the front"
    if not leading:
        summary = [] if dry_run else ["No trial that might have won was cut short."]
    elif not search.front:
        summary = [f"{among}, trial {leading[0].trial.name} is the most promising."]
    elif leading[0].chance < 0.01:
        summary = [f"{among}, none had as much as a 1% chance to have {goal}."]
    else:
        summary = [
            f"{among}, trial {leading[0].trial.name} is the most likely to have {goal}. "
            f"Its chance is {chance_in_words(leading[0].chance)}."
        ]
    is_of_main = search.main == next(iter(search.signs))
    candidates = [
        Candidate(
            **vars(search.entry(one.trial)),
            chance=one.chance,
            forecast=one.forecast._asdict() if one.forecast and is_of_main else None,
        )
        for one in leading
    ]
    code = code_to_rerun(
        [one.trial for one in [o for o in leading if o.chance >= PROMISING] or leading]
    )
    summary += dry_run.summary if dry_run else []
    return Lost(summary=summary, candidates=candidates, code=code, dry_run=dry_run)


def _leads(search: JudgedSearch, trial: LoggedTrial) -> bool:
    """Whether its last report is better than the winner's."""
    own, best = (search.entry(one).last_report for one in (trial, search.front[0]))
    return search.signs[search.main] * (own - best) > 0


def _dry_run(search: JudgedSearch) -> DryRun | None:
    n_cut = sum(dry_stop(trial) is not None for trial in search.trials)
    if not n_cut:
        return None
    savings, main = search.ledger.dry_savings(), search.main
    kept = next((trial for trial in search.leaders if dry_stop(trial) is None), None)
    sign = search.signs[main]
    floor = sign * kept.results[main] if kept else -math.inf
    lost = [trial for trial in search.leaders if sign * trial.results[main] > floor]
    if len(search.signs) > 1:
        lost = [trial for trial in search.front if dry_stop(trial) is not None]
    more = " more" * any(fate_of(trial) in ("stopped", "rejected") for trial in search.trials)
    summary = [
        f"Without dry_run, {count(n_cut, 'trial')}{more} would have been cut short, to save "
        f"{_gain(savings)}."
    ]
    if len(search.signs) > 1:
        summary.append(f"The front would have lost {count(len(lost), 'trial')}.")
    elif lost and kept:
        summary.append(
            f"The best trial would have been lost, and the search would have ended at "
            f"{search.show(kept.results[main])} in place of {search.show(lost[0].results[main])}."
        )
    elif lost or kept:
        summary.append("The best score would have been " + ("kept." if kept else "lost."))
    return DryRun(
        **vars(savings),
        summary=summary,
        n_cut_short=n_cut,
        n_lost=len(lost),
        lost=[search.entry(trial) for trial in lost[:_N_LISTED]],
        best_kept=search.entry(kept) if kept else None,
    )
