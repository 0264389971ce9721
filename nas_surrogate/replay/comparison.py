"""Our sampler and pruner beside Optuna's, on a user's own runs."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.study import StudyDirection
from tqdm import tqdm

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler
from nas_surrogate.replay.arena import N_TRIALS, Attempt, run_search
from nas_surrogate.replay.peers import make_peer
from nas_surrogate.replay.summary import front_limits, outcome_of, resampled_speed_ups, speed_up
from nas_surrogate.replay.task import Task

OURS = "surrogate"


def compare(
    task: Task,
    make_pruner: Callable[[], SurrogatePruner],
    *,
    budget: float,
    n_seeds: int,
    winning_result: float,
    use_gate: bool,
) -> dict[str, dict[str, Any]]:
    """The figures of each sampler and pruner. Costs are in the pool's seconds or epochs."""
    pool, limits = task.pool, front_limits(task.pool.prices)
    # The first is what Optuna does by default.
    pruners = ["none", "front-halving"] if len(limits) > 1 else ["median", "halving", "hyperband"]
    usual = "TPE" if pool.distributions else "random"
    peers = [(usual, pruner) for pruner in pruners]
    rows = [("random", "none"), *peers, ("random", OURS), (usual, OURS)]
    rows += [(OURS, OURS)] if pool.distributions else []
    searches: dict[tuple[str, str], list[list[Attempt]]] = {row: [] for row in rows}
    jobs = list(itertools.product(range(n_seeds), searches))
    for seed, (sampler, pruner) in tqdm(jobs, desc="Replaying", leave=False, disable=None):
        study = optuna.create_study(
            directions=[pool.direction, *(StudyDirection.MINIMIZE for _ in pool.prices.T)],
            sampler=_sampler(sampler, task, seed),
            pruner=make_pruner() if pruner == OURS else make_peer(pruner, pool.n_steps),
            study_name=f"s{seed}",  # Hyperband draws its brackets from the name.
        )
        # Optuna warns of choices that cannot be stored, but replay stores nothing.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            attempts = run_search(task, study, seed, budget=budget, use_gate=use_gate)
        searches[sampler, pruner].append(attempts)

    progress, best, cost = {}, {}, {}
    for row, found in searches.items():
        outcomes = (outcome_of(task, one, budget, limits=limits) for one in found)
        progress[row], best[row], cost[row] = map(np.array, zip(*outcomes, strict=True))
    theirs = np.array([progress[peer] for peer in peers])
    return {
        ", ".join(row): {
            "value": _best_value(found, pool.sign),
            "gain": best[row].mean() - best[peers[0]].mean(),
            "cost": cost[row].mean() * pool.costs.mean(),
            "speed_up": speed_up(progress[row].mean(axis=0), theirs.mean(axis=1)),
            "interval": np.quantile(resampled_speed_ups(progress[row], theirs), [0.025, 0.975]),
            "winners_lost": _winners_lost(found, pool.sign, winning_result),
            "progress": progress[row].mean(axis=0),
        }
        for row, found in searches.items()
    }


def _sampler(name: str, task: Task, seed: int) -> BaseSampler:
    if name == OURS:
        return SurrogateSampler(task.model if task.has_models else None, seed=seed)
    return TPESampler(seed=seed) if name == "TPE" else RandomSampler(seed)


def _best_value(searches: Sequence[Sequence[Attempt]], sign: int) -> float:
    """The median search's best result in its first trials."""
    bests = [
        max((sign * a.answer.result for a in one[:N_TRIALS] if a.is_finished), default=-math.inf)
        for one in searches
    ]
    return sign * float(np.median(bests))


def _winners_lost(searches: Sequence[Sequence[Attempt]], sign: int, winning: float) -> float:
    """Of the winners that a search was offered, the share that it never finished."""
    n_offered = n_finished = 0
    for attempts in searches:
        winners = [one for one in attempts if sign * one.answer.result >= sign * winning]
        n_offered += len({one.answer.run for one in winners})
        n_finished += len({one.answer.run for one in winners if one.is_finished})
    return 1 - n_finished / n_offered if n_offered else math.nan
