"""How trials really ended, where a log calls them all complete: with a penalty, or cut short."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import Direction, State, listing, name_for

_SIGNS = {"maximize": 1, "minimize": -1, None: 0}
# How many times the usual result a round number must be, if it recurs and if it does not.
_FAR, _FAR_ALONE = 10, 100
# No model's result is that large, but the greatest integers and floats are.
_HUGE = 1e18
# A smaller penalty is one of these, in so many trials, beside so many different results.
_SMALL, _MIN_TRIALS, _MIN_RESULTS = (0, 1, 10, 100), 3, 5
# The share of its whole rise that a run which has levelled off gains in its last quarter.
_LEVEL = 0.05


def settled(log: TrialLog) -> TrialLog:
    """With penalties as failures and short runs as stopped. The directions must be final."""
    log = with_stops(log)
    trials, notes = list(log.trials), list(log.notes)
    for name in log.objectives:
        if penalties := _penalties_in(log, name):
            results = np.array([trial.results.get(name, math.nan) for trial in trials], float)
            notes.append(describe_penalties(name, results, penalties))
            trials = [_without(penalties, name, trial) for trial in trials]
    return replace(log, trials=trials, notes=notes)


def _penalties_in(log: TrialLog, name: str) -> list[float]:
    results = np.array([trial.results.get(name, math.nan) for trial in log.trials], float)
    reports = [x for t in log.trials for x in [*t.curve.values()][: -1 if t.results else None]]
    return find_penalties(results, log.objectives[name], reports)


def find_penalties(
    results: Floats, direction: Direction | None, reports: ArrayLike = ()
) -> list[float]:
    """The values that an objective returned in place of a result, such as 1e6, -1 or 0.

    They are round, on the bad side, and far from all but a few real results. A score can really
    be 0 or 1, and is if that is among the ``reports`` that came before any result.
    """
    values, counts = np.unique(results[~np.isnan(results)], return_counts=True)
    if not values.any():
        return []
    sizes, is_bad = np.abs(values), np.sign(values) != _SIGNS[direction]
    usual = np.quantile(np.minimum(sizes[sizes > 0], _HUGE), 0.25, method="lower")
    is_suspect = is_bad & (sizes >= max(100, _FAR * usual))
    is_suspect[is_suspect] = [_is_round(size) for size in sizes[is_suspect].tolist()]
    is_penalty = is_bad & (sizes >= _HUGE) & (usual < _HUGE)
    is_real = ~is_suspect & ~is_penalty
    real = np.sort(np.repeat(sizes[is_real], counts[is_real]))
    n_near = len(real) - real.searchsorted(sizes / np.where(counts > 1, _FAR, _FAR_ALONE))
    is_penalty |= is_suspect & (n_near < np.minimum(counts, len(real) / 4))
    if direction == "maximize" and values[~is_penalty & (values != -1)].min(initial=1) > 0:
        is_penalty |= (values == -1) & (len(values) > 1)
    is_reached = np.isin(values, (0, 1)) & np.isin(values, reports)
    is_small = is_bad & np.isin(sizes, _SMALL) & (counts >= _MIN_TRIALS) & ~is_reached
    scores = _SIGNS[direction] * values
    others = scores[~is_penalty & ~is_small & np.isfinite(values)]
    # Whole results, such as counts, recur and leave gaps by themselves.
    if len(others) >= _MIN_RESULTS and (others % 1).any():
        gap = max(0.1, 3 / len(others)) * np.ptp(others)
        is_penalty |= is_small & (scores < others.min() - gap)
    return [float(value) for value in values[is_penalty]]


def describe_penalties(name: str, results: Floats, penalties: Sequence[float]) -> str:
    """The note on them."""
    n_trials, shown = np.isin(results, penalties).sum(), dict.fromkeys(f"{x:g}" for x in penalties)
    return (
        f"{name} is {listing([*shown], 3)} in {n_trials:,} of the trials. That is taken as a "
        "penalty and not as a result, so they count as failed."
    )


def _is_round(size: float) -> bool:
    """As 1e6, 999 and 1e6 plus a small excess are, and the greatest integer of 32 bits."""
    return math.isclose(size, float(f"{size:.0e}"), rel_tol=1.5e-3) or size == 2**31 - 1


def _without(penalties: Sequence[float], name: str, trial: LoggedTrial) -> LoggedTrial:
    curve = {step: math.nan if x in penalties else x for step, x in trial.curve.items()}
    if trial.results.get(name) not in penalties:
        return replace(trial, curve=curve)
    # One that broke a limit has a cause of its own.
    state: State = "failed" if trial.is_feasible else "pruned"
    return replace(trial, curve=curve, results={}, state=state)


def with_stops(log: TrialLog) -> TrialLog:
    """With the complete trials that a scheduler cut short as pruned."""
    done = {i: t for i, t in enumerate(log.trials) if t.state == "complete"}
    curves = {i: t.curve for i, t in done.items() if t.curve}
    if not curves or any(trial.state == "pruned" and trial.curve for trial in log.trials):
        return log
    # Ray leaves out a trial's last report, so one that it stopped at once has only its result.
    first, longest = min(map(min, curves.values())), max(done[i].seconds or 0 for i in curves)
    # One that took far less than any report did not train, as when a guard returns at once.
    least = min((done[i].seconds or 0) / (len(curve) + 1) for i, curve in curves.items()) / 4
    for i, trial in done.items():
        if not trial.curve and trial.results and least < (trial.seconds or 0) < longest / 2:
            curves[i] = {first: next(iter(trial.results.values()))}
    for name in log.objectives:
        penalties = _penalties_in(log, name)
        curves = {i: own for i, own in curves.items() if done[i].results.get(name) not in penalties}
    if len({*map(len, curves.values())}) < 2:
        return log
    cells = [{**done[i].attrs, **done[i].params} for i in curves]
    names = dict.fromkeys(name for own in cells for name in own)
    is_stopped = find_stopped(
        [np.array([x for _, x in sorted(curve.items())], float) for curve in curves.values()],
        {name: [own.get(name) for own in cells] for name in names},
        next(iter(log.objectives.values()), None),
    )
    trials = list(log.trials)
    for i in compress(curves, is_stopped):
        trials[i] = replace(trials[i], state="pruned", curve=curves[i], results={})
    notes = [*log.notes, describe_stops(is_stopped)]
    return replace(log, trials=trials, notes=notes) if is_stopped.any() else log


def find_stopped(
    curves: Sequence[Floats], params: Mapping[str, Sequence[Any]], direction: Direction | None
) -> NDArray[np.bool_]:
    """Which runs a scheduler ended, as Ray's do without saying so.

    It is all of the short runs or none. A scheduler ends those that trail, while most are still
    improving. A run that ends itself has levelled off, or has the length that a parameter gave it.
    """
    lengths = np.array([len(curve) for curve in curves])
    none, is_short = np.zeros(len(curves), bool), lengths < lengths.max(initial=0)
    # One run that is longer than all the others is the winner, trained again.
    if not is_short.any() or ((~is_short).sum() == 1 and len({*lengths}) == 2):
        return none
    numbers = {n: np.array(x, float) for n, x in params.items() if all(map(is_number, x))}
    if (epochs := name_for("epochs", numbers)) and numbers[epochs].min() > 0:
        # A run may report once before it trains, and Ray leaves out its last report.
        is_short = lengths + 1 < numbers[epochs] * np.max((lengths - 1) / numbers[epochs])
    elif any(_go_together(values, lengths) for values in params.values()):
        return none
    curves = [
        np.nan_to_num(curve, nan=np.nan_to_num(curve[0])).clip(-_HUGE, _HUGE) for curve in curves
    ]
    full = [curve for curve, short in zip(curves, is_short, strict=True) if not short]
    rise = np.median([curve[-1] - curve[0] for curve in full])
    sign = _SIGNS[direction] or np.sign(rise)
    short = [sign * curves[i] for i in np.flatnonzero(is_short)]
    usual = {
        n: sign * np.median([curve[n - 1] for curve in full if len(curve) >= n] or [math.nan])
        for n in set(lengths[is_short])
    }
    n_behind = sum(curve[-1] < usual[len(curve)] for curve in short)
    n_level = sum(map(_has_levelled_off, short)) if rise else 0
    return is_short if n_behind >= 0.7 * len(short) and n_level <= len(short) / 2 else none


def describe_stops(is_stopped: NDArray[np.bool_]) -> str:
    """The note on them."""
    return (
        f"{is_stopped.sum():,} of the trials are logged as complete, but ended early while behind "
        "the others, as a scheduler such as Ray's leaves them. They count as stopped."
    )


def _go_together(values: Sequence[Any], lengths: NDArray[np.int_]) -> bool:
    """Whether each value has one length, and not merely because few runs share a value."""
    texts = [*map(repr, values)]
    n_pairs, n_values = len({*zip(texts, lengths, strict=True)}), len({*texts})
    return n_pairs == n_values <= max(len({*lengths}), len(lengths) / 3)


def _has_levelled_off(scores: Floats) -> bool:
    best = np.maximum.accumulate(scores)
    before = best[: -max(len(best) // 4, 1)]
    return bool(len(before) and best[-1] - before[-1] <= _LEVEL * (best[-1] - best[0]))
