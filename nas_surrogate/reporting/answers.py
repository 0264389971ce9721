"""The report's five answers, as facts and in sentences. ``--json`` prints these."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nas_surrogate._internal.page import duration, quantity
from nas_surrogate.decisions.space import key_of
from nas_surrogate.limits.standings import why_none
from nas_surrogate.logs.nni_metrics import DEFAULT
from nas_surrogate.logs.reading import cautions
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import Direction, listing
from nas_surrogate.reporting.forecasts import (
    MIN_TRIALS_FOR_EFFECTS,
    Effect,
    Effects,
    Prospect,
    evenly,
    prospects,
)
from nas_surrogate.reporting.leaders import SECONDS, Entry, JudgedSearch, TradeOff
from nas_surrogate.reporting.savings import Fate, Ledger, Savings, dry_stop, fate_of

_N_LISTED = 5
_N_OF_FRONT = 10
_MIN_TRIALS_FOR_TREND = 15
# A gain counts if it is this share of the best trial's lead over the usual early one.
_MIN_GAIN = 0.05
# The last third of the trials still pays if it found this share of a front.
_MIN_SHARE_OF_FRONT = 0.2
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
class Advice:
    """What to do next.

    Attributes:
        effects: For each objective, its parameters with the most important first.
        trend: What the last third of the trials did for the result.
    """

    summary: list[str]
    effects: dict[str, list[Effect]]
    trend: Literal["paying", "flat", "unknown"]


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
    log, ledger = search.log, Ledger(search.log.trials)
    lost = _lost(search, ledger)
    notes = [*cautions(log), *log.notes]
    if not log.is_direction_recorded:
        ways = (f"{name} is to be {way}d" for name, way in log.objectives.items())
        notes.append(f"The log records no direction. Going by the name, {' and '.join(ways)}.")
    return Answers(
        name=log.name,
        source=log.origin,
        objectives=log.objectives,
        n_trials=dict(Counter(map(fate_of, log.trials))),
        best=_best(search),
        trade_off=_trade_offs(search),
        saved=_saved(ledger.savings(), is_dry=lost.dry_run is not None),
        lost=lost,
        next=_advice(search),
        notes=notes,
    )


def chance_in_words(chance: float) -> str:
    """A chance, to no more digits than it deserves."""
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"


def count(number: int, noun: str) -> str:
    """A number of things."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _best(search: JudgedSearch) -> Best:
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
    score = f"{search.label(main)} {search.show(winner.results[main])}"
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
    if not standing.found.is_verified:
        summary.append("Its fit is not verified, so measure it before you rely on it.")
    if (top := search.ranked[0]).value != standing.value:
        score = search.show(top.value)
        summary.append(f"Trial {top.trial.name} reached {score}, but is out: {top.reason}.")
    return Best(
        summary=summary,
        winner=search.entry(winner),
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
            f"{search.label(search.main)} {search.show(one.results[search.main])} at "
            f"{first.noun} {quantity(one.results[first.against])}"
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

    if not others:
        return f"No finished trial is below trial {best.trial} in {trade_off.noun}."
    knee = max(others, key=gain)
    return (
        f"A cheaper choice is trial {knee.trial}: {search.label(main)} "
        f"{search.show(knee.results[main])} against {search.show(top)}, for {trade_off.noun} "
        f"{knee.costs[key].show()} against {cost.show()}."
    )


def _saved(savings: Savings, *, is_dry: bool) -> Saved:
    if not savings.spent:
        return Saved(**vars(savings), summary=["No trial has trained."])
    time = f", in {duration(savings.seconds_spent)}" if savings.seconds_spent else ""
    spent = f"The search trained{' for' * (savings.unit != 'trial')} "
    spent += f"{count(savings.spent, savings.unit)}{time}."
    if savings.avoided:
        time = f", and about {duration(more)} more" if (more := savings.seconds_avoided) else ""
        rest = (
            f"Training every trial to the end would have taken {savings.total:,}{time}, so "
            f"{savings.share:.0%} of the {savings.unit}s were saved."
        )
    elif savings.full_run is None and savings.unit != "trial":
        rest = "Until a trial finishes, the length of a full run and so the saving are unknown."
    else:
        why = "this was a dry run" if is_dry else "no trial was cut short"
        rest = f"Nothing was saved, as {why}."
    return Saved(**vars(savings), summary=[spent, rest])


def _lost(search: JudgedSearch, ledger: Ledger) -> Lost:
    finished = {key_of(trial.params) for trial in search.trials if trial.results}
    cut = [
        trial
        for trial in search.trials
        if trial.is_feasible
        and (fate_of(trial) == "stopped" or trial.record.gate == "rejected")
        # One that made its last report, or has since been run again, hides nothing.
        and (not search.front or ledger.avoided(trial) or _leads(search, trial))
        and (not trial.params or key_of(trial.params) not in finished)
    ]
    found = prospects(search.trials, list(search.signs.values()), cut, search.front)
    distinct: dict[object, Prospect] = {}
    for one in found:
        distinct.setdefault(key_of(one.trial.params) or one.trial.number, one)
    leading = list(distinct.values())[:_N_LISTED]
    dry_run = _dry_run(search, ledger)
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
    candidates = [
        Candidate(
            **vars(search.entry(one.trial)),
            chance=one.chance,
            forecast=one.forecast._asdict() if one.forecast and len(search.signs) == 1 else None,
        )
        for one in leading
    ]
    code = _code_to_rerun([one.trial for one in leading], is_nni=DEFAULT in search.signs)
    summary += dry_run.summary if dry_run else []
    return Lost(summary=summary, candidates=candidates, code=code, dry_run=dry_run)


def _leads(search: JudgedSearch, trial: LoggedTrial) -> bool:
    """Whether its last report is better than the winner's."""
    own, best = (search.entry(one).last_report for one in (trial, search.front[0]))
    return search.signs[search.main] * (own - best) > 0


def _dry_run(search: JudgedSearch, ledger: Ledger) -> DryRun | None:
    n_cut = sum(dry_stop(trial) is not None for trial in search.trials)
    if not n_cut:
        return None
    savings, main = ledger.dry_savings(), search.main
    kept = next((trial for trial in search.leaders if dry_stop(trial) is None), None)
    sign = search.signs[main]
    floor = sign * kept.results[main] if kept else -math.inf
    lost = [trial for trial in search.leaders if sign * trial.results[main] > floor]
    if len(search.signs) > 1:
        lost = [trial for trial in search.front if dry_stop(trial) is not None]
    time = f", or about {duration(seconds)}" if (seconds := savings.seconds_avoided) else ""
    more = " more" * any(fate_of(trial) in ("stopped", "rejected") for trial in search.trials)
    summary = [
        f"Without dry_run, {count(n_cut, 'trial')}{more} would have been cut short, to save "
        f"{savings.total - savings.spent:,} of {count(savings.total, savings.unit)} "
        f"({savings.share:.0%}){time}."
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


def _code_to_rerun(trials: Sequence[LoggedTrial], *, is_nni: bool) -> str:
    if not any(trial.params for trial in trials):
        return ""
    names = [trial.name if trial.name.isprintable() else ascii(trial.name) for trial in trials]
    if not is_nni:
        lines = [f"study.enqueue_trial({literal(trial.params)})" for trial in trials]
        return "\n".join(
            [
                *(f"{line}  # trial {name}" for line, name in zip(lines, names, strict=True)),
                "study.pruner = optuna.pruners.NopPruner()  # Or they may be stopped again.",
                f"study.optimize(objective, n_trials={len(trials)})",
            ]
        )
    lines = [literal(_nested(trial.params)) for trial in trials]
    return "\n".join(
        [
            "again = [",
            *(f"    {line},  # trial {name}" for line, name in zip(lines, names, strict=True)),
            "]",
            "config.search_space = {'combine_params': {'_type': 'choice', '_value': again}}",
            "config.tuner = nni.experiment.AlgorithmConfig(name='Batch')",
            "config.assessor = None",
        ]
    )


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """NNI's parameters as a trial gets them: a choice with parameters of its own is a dict."""
    nested = {}
    for name, value in flat.items():
        if not any(name.startswith(f"{other}.") for other in flat):
            prefix = f"{name}."
            own = {n.removeprefix(prefix): v for n, v in flat.items() if n.startswith(prefix)}
            nested[name] = {"_name": value, **_nested(own)} if own else value
    return nested


def literal(value: Any) -> str:
    """As Python source. A number from numpy, or one that is not finite, has no such ``repr``."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {literal(one)}" for key, one in value.items()) + "}"
    value = value.tolist() if hasattr(value, "tolist") else value
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_special else repr(value)


def _advice(search: JudgedSearch) -> Advice:
    model = Effects(search.trials, list(search.signs.values()))
    effects = {name: model.on(index) for index, name in enumerate(search.signs)}
    summary = []
    for name, own in effects.items():
        where = f" for {search.label(name)}" * (len(effects) > 1)
        if shown := [effect.name for effect in own if effect.importance]:
            summary.append(f"What mattered{where}, most first: {listing(shown, _N_LISTED)}.")
        elif own:
            summary.append(f"No parameter has shown an effect{where} that chance could not.")
    if not summary:
        needed = f"{MIN_TRIALS_FOR_EFFECTS} trained trials with different parameters"
        summary.append(f"It takes {needed} to tell which ones matter.")
    changes = [change for effect in effects[search.main] for change in effect.changes]
    summary += [change.sentence for change in changes if change.action == "widen"]
    trend, sentence = _trend(search)
    return Advice(summary=[*summary, sentence], effects=effects, trend=trend)


def _trend(search: JudgedSearch) -> tuple[Literal["paying", "flat", "unknown"], str]:
    ended = [trial for trial in search.trials if trial.state in ("complete", "pruned")]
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
