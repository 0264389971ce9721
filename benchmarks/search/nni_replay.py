"""Replay the LEMUR pools to our assessor and to NNI's, as NNI's dispatcher would call them.

    python -m benchmarks.search.nni_replay DATA [--seeds 100]
        [--curvefitting-seeds 20] [--only lemur50]

The peers' searches are kept in build/nni, so an interrupted run goes on. Ours are made afresh.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nni
import numpy as np
from nni.algorithms.hpo.curvefitting_assessor import CurvefittingAssessor
from nni.algorithms.hpo.medianstop_assessor import MedianstopAssessor
from nni.assessor import Assessor, AssessResult
from nni.runtime.trial_command_channel import TrialCommandChannel, set_default_trial_command_channel
from nni.tuner import Tuner

from benchmarks.search import pools
from benchmarks.search.nni_curvefitting import check_against_nni, quickened
from benchmarks.search.replay import _mean, load_pool, print_table
from benchmarks.search.variants import _prior
from nas_surrogate import nni as ours
from nas_surrogate.replay.pool import Pool, Run
from nas_surrogate.replay.search import MAX_FULL_RUNS, Search, _features
from nas_surrogate.replay.summary import (
    Unit,
    against_best_peer,
    costs,
    geometric_mean,
    winners_lost,
)

CACHE = Path("build/nni")
PEERS: dict[str, Callable[[Pool], Assessor]] = {
    "Medianstop": lambda pool: MedianstopAssessor(),
    "Curvefitting": lambda pool: CurvefittingAssessor(epoch_num=pool.n_steps),
}
KINDS = ["curves alone", "with report", "with GatedTuner"]
# The assessor chooses 30 in an experiment of 60 trials or more, and 5 if it is not told the length.
OURS = {f"{kind}, finish_by={n}": (kind, n) for n in (30, 5) for kind in KINDS}
Results = Mapping[str, Mapping[str, list[Search]]]  # By pool, and then by assessor.
_GROUPS = ["lemur5", "lemur50"]
_TOP = 0.05
_SEEDS_PER_SAVE = 10


class Draws(Tuner):
    """Proposes a pool's runs, in the order in which the Optuna replay draws them."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self._pool = pool
        self._random = np.random.default_rng(seed)
        self.drawn: list[int] = []

    @property
    def run(self) -> Run:
        return self._pool.runs[self.drawn[-1]]

    def build_model(self, _parameters: object) -> Any:
        return _features(self.run.features) if self.run.features else None

    def generate_parameters(self, parameter_id: int, **kwargs: Any) -> Mapping[str, Any]:
        self.drawn.append(int(self._random.integers(len(self._pool.runs))))
        return self.run.params

    def update_search_space(self, search_space: object) -> None:
        pass

    def receive_trial_result(self, *args: Any, **kwargs: Any) -> None:
        pass


class Metrics(TrialCommandChannel):
    """Collects what a trial sends to NNI."""

    def __init__(self) -> None:
        self.sent: list[Any] = []

    def send_metric(self, *, value: Any, **kwargs: Any) -> None:
        self.sent.append(value)


def search(pool: Pool, name: str, seed: int) -> Search:
    """Offer runs until one in the pool's best 5% has trained to the end."""
    tuner = draws = Draws(pool, seed)
    kind, finish_by = OURS.get(name, (name, None))
    if name in PEERS:
        assessor = PEERS[name](pool)
    else:
        space = None if kind == "curves alone" else _search_space(pool)
        prior = _prior(pool.name, False)
        assessor = ours.SurrogateAssessor(
            surrogate=prior,
            max_steps=pool.n_steps,
            seed=seed,
            finish_by=finish_by,
            search_space=space,
        )
        if kind == "with GatedTuner":
            tuner = ours.GatedTuner(draws, draws.build_model, None, assessor=assessor)
    is_winner = pool.scores >= pool.winning_score(_TOP)
    steps, seconds, n_stopped = 0, 0.0, 0
    for number in itertools.count():
        parameters = tuner.generate_parameters(number)
        n_steps = _train(str(number), draws, assessor, uses_report=kind in KINDS[1:])
        is_finished = n_steps == pool.n_steps
        if is_finished:
            tuner.receive_trial_result(number, parameters, draws.run.values[-1])
        assessor.trial_end(str(number), is_finished)
        tuner.trial_end(number, is_finished)
        steps, seconds = steps + n_steps, seconds + draws.run.seconds[n_steps - 1]
        is_reached = bool(is_finished and is_winner[draws.drawn[-1]])
        n_stopped += bool(not is_finished and is_winner[draws.drawn[-1]])
        if is_reached or steps >= MAX_FULL_RUNS * pool.n_steps:
            break
    return Search(
        steps=steps,
        seconds=seconds,
        n_trials=len(draws.drawn),
        is_reached=is_reached,
        n_winners_rejected=int(is_winner[draws.drawn].sum()) - n_stopped - is_reached,
        n_winners_stopped=n_stopped,
        improvements=[],
    )


def _train(job: str, draws: Draws, assessor: Assessor, *, uses_report: bool) -> int:
    """Report the drawn run for as long as it is allowed to, and return the number of reports."""
    run, model, metrics = draws.run, draws.build_model(None), Metrics()
    set_default_trial_command_channel(metrics)
    for step, value in enumerate(run.values, start=1):
        if uses_report:
            ours.report(value, model, parameters=run.params)
        else:
            nni.report_intermediate_result(value)
        # A stop at the last step is not held against a peer.
        if assessor.assess_trial(job, list(metrics.sent)) is AssessResult.Bad:
            return step
    return len(run.values)


def _search_space(pool: Pool) -> dict[str, Any]:
    return {
        name: {"_type": "loguniform" if one.log else "uniform", "_value": [one.low, one.high]}
        for name, one in pool.distributions.items()
    }


def peer_searches(pool: Pool, name: str, n_seeds: int) -> list[Search]:
    path = CACHE / f"nni-{nni.__version__}" / pool.name / f"{name}.json"
    done = [Search(**row) for row in json.loads(path.read_text())] if path.exists() else []
    while len(done) < n_seeds:
        with quickened(path.with_name("predictions.json")):
            if name == "Curvefitting" and not done and pool.n_steps > 6:
                check_against_nni([run.values[:8] for run in pool.runs[:3]], pool.n_steps)
            seeds = range(len(done), min(len(done) + _SEEDS_PER_SAVE, n_seeds))
            done += [search(pool, name, seed) for seed in seeds]
        path.write_text(json.dumps([dataclasses.asdict(one) for one in done]))
    return done[:n_seeds]


def print_costs(results: Results) -> None:
    names = [*PEERS, *OURS]
    rows = [
        [pool + " *" * (pool in pools.TUNING)]
        + [f"{geometric_mean(costs(by_name[name], 'steps')).value:.0f}" for name in names]
        for pool, by_name in results.items()
    ]
    everyone = {name: [s for by_name in results.values() for s in by_name[name]] for name in names}
    lost = [winners_lost(searches) for searches in everyone.values()]
    rows.append(["Winners rejected + stopped", *(f"{a:.0%} + {b:.0%}" for a, b in lost)])
    rows.append(["Gave up", *(str(sum(not s.is_reached for s in v)) for v in everyone.values())])
    print_table(["Epochs to a winner", *names], rows)


def ratios(results: Results, name: str, peers: list[str], unit: Unit = "steps") -> np.ndarray:
    """The best peer's cost over ours: a row per pool, and a column per seed that all have run."""
    rows = []
    for by_name in results.values():
        n_seeds = min(len(by_name[peer]) for peer in peers)
        mine, theirs = by_name[name][:n_seeds], {peer: by_name[peer][:n_seeds] for peer in peers}
        best, _ = against_best_peer(mine, theirs, unit)
        rows.append(costs(theirs[best], unit) / costs(mine, unit))
    return np.array(rows)


def print_ratios(results: Results) -> None:
    is_unseen = np.array([pool not in pools.TUNING for pool in results])
    rows = []
    for name in OURS:
        steps = ratios(results, name, ["Medianstop"])
        rows.append(
            [
                name,
                _mean(steps, with_interval=True),
                f"{np.exp(np.log(steps).mean(axis=1)).min():.2f}",
                _mean(steps[is_unseen]),
                _mean(ratios(results, name, ["Medianstop"], "seconds")),
                _mean(ratios(results, name, ["Curvefitting"])),
                _mean(ratios(results, name, list(PEERS)), with_interval=True),
            ]
        )
    header = [
        "Medianstop",
        "Worst pool",
        "Not tuned on",
        "In seconds",
        "Curvefitting",
        "The better",
    ]
    print_table(["Their cost over ours", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--curvefitting-seeds", type=int, default=20, help="each takes a minute")
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=_GROUPS)
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)
    n_seeds = {"Medianstop": args.seeds, "Curvefitting": min(args.seeds, args.curvefitting_seeds)}
    for group in args.only:
        results = {}
        for pool in (load_pool(args.data, name) for name in pools.GROUPS[group]):
            results[pool.name] = {name: peer_searches(pool, name, n_seeds[name]) for name in PEERS}
            for name in OURS:
                results[pool.name][name] = [search(pool, name, s) for s in range(args.seeds)]
        print_costs(results)
        print_ratios(results)


if __name__ == "__main__":
    main()
