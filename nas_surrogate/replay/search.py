"""Pruners compared on runs drawn at random from a pool, and offered to a real Optuna study."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.optuna import SurrogatePruner, gate
from nas_surrogate.replay.pool import Pool, Run, features_of

MAX_FULL_RUNS = 100


class Offer(NamedTuple):
    """What became of one drawn run. ``n_steps`` is 0 if it was rejected."""

    run_index: int
    n_steps: int
    is_finished: bool
    trial: optuna.Trial


@dataclass(frozen=True, kw_only=True)
class Search:
    """The outcome of one search.

    Attributes:
        steps: The steps spent until a winner had finished, or until the search gave up.
        seconds: The same cost in seconds, or NaN if the pool has no times.
        n_trials: The trials that it took, rejected ones included.
        is_reached: Whether a winner finished.
        n_winners_rejected: The winners that were drawn before then, and rejected.
        n_winners_stopped: Those that were stopped.
        improvements: For each finished run that was the best so far: steps, seconds and its score.
    """

    steps: int
    seconds: float
    n_trials: int
    is_reached: bool
    n_winners_rejected: int
    n_winners_stopped: int
    improvements: list[tuple[int, float, float]]


class _GivenParams(RandomSampler):
    """Proposes the parameters of the run that was drawn."""

    def __init__(self) -> None:
        super().__init__()
        self.params: Mapping[str, Any] = {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self.params[param_name]


def offer_runs(
    pool: Pool,
    pruner: BasePruner,
    seed: int,
    *,
    use_gate: bool = True,
    storage: str | optuna.storages.BaseStorage | None = None,
) -> Iterator[Offer]:
    """Draw runs for ever, with replacement and in an order that only ``seed`` decides."""
    sampler = _GivenParams()
    study = optuna.create_study(
        direction=pool.direction,
        sampler=sampler,
        pruner=pruner,
        storage=storage,
        study_name=f"replay-{seed}",  # Hyperband draws its brackets from the name.
    )
    draws = np.random.default_rng(seed)
    while True:
        index = int(draws.integers(len(pool.runs)))
        run = pool.runs[index]
        sampler.params = run.params
        trial = study.ask({name: pool.distributions[name] for name in run.params})
        n_steps = _train(trial, run, use_gate and isinstance(pruner, SurrogatePruner))
        is_finished = n_steps == len(run.values)
        if is_finished:
            # Optuna would warn and fail a trial that returns NaN. It is the worst result.
            study.tell(trial, pool.sign * float(pool.scores[index]))
        else:
            study.tell(trial, state=TrialState.PRUNED)
        yield Offer(index, n_steps, is_finished, trial)


def _train(trial: optuna.Trial, run: Run, use_gate: bool) -> int:
    """Report the run's curve for as long as it is allowed to, and return the number of reports."""
    if use_gate:
        try:
            gate(trial, features_of(run))
        except optuna.TrialPruned:
            return 0
    # Reports are numbered from 1, as the peers' rungs assume, whatever the recorded steps were.
    for step, value in enumerate(run.values, start=1):
        trial.report(value, step)
        if step < len(run.values) and trial.should_prune():
            return step
    return len(run.values)


def search(
    pool: Pool,
    pruner: BasePruner,
    seed: int,
    *,
    top: float = 0.05,
    min_steps: int = 0,
    use_gate: bool = True,
) -> Search:
    """Search until a run among the pool's best ``top`` share has finished.

    It gives up at the cost of 100 full runs. It goes on to ``min_steps`` in any case, so that the
    best value is known at every cost up to there.
    """
    winning_score = pool.winning_score(top)
    steps, seconds = 0, 0.0 if pool.has_seconds else math.nan
    cost: tuple[int, float, int] | None = None
    is_reached = False
    n_rejected = n_stopped = 0
    improvements: list[tuple[int, float, float]] = []
    for n_trials, offer in enumerate(offer_runs(pool, pruner, seed, use_gate=use_gate), start=1):
        times, score = pool.runs[offer.run_index].seconds, float(pool.scores[offer.run_index])
        steps += offer.n_steps
        seconds += times[offer.n_steps - 1] if times is not None and offer.n_steps else 0.0
        if offer.is_finished and score > (improvements[-1][2] if improvements else -math.inf):
            improvements.append((steps, seconds, score))
        if cost is None and score >= winning_score:
            is_reached = offer.is_finished
            n_rejected += offer.n_steps == 0
            n_stopped += offer.n_steps > 0 and not offer.is_finished
        if cost is None and (is_reached or steps >= MAX_FULL_RUNS * pool.n_steps):
            cost = (steps, seconds, n_trials)
        if cost is not None and steps >= min_steps:
            break
    assert cost is not None
    return Search(
        steps=cost[0],
        seconds=cost[1],
        n_trials=cost[2],
        is_reached=is_reached,
        n_winners_rejected=n_rejected,
        n_winners_stopped=n_stopped,
        improvements=improvements,
    )
