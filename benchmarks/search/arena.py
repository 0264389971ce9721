"""Compare samplers and pruners on whole Optuna searches. docs/benchmarks.md has the method.

    python -m benchmarks.search.arena DATA sampler-safe pruner-fast [--tasks SUITE | CASE ...]

A contender is pruner-MODE (ours under TPE), sampler-MODE (both ours), or a peer: median, halving,
hyperband, gp, random, tpe, evolution, front-halving. After a plus comes what to leave out of ours:
+no-prior, +no-models, or +median in place of our pruner. With +refit the history comes as a
refitted surrogate. With no contender, only the peers and the earlier studies are made ready.

Each search's result is kept, so an interrupted run goes on. When our code changes, give another
--store. suites.py has the suites and cases.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.samplers import GPSampler, RandomSampler, TPESampler
from optuna.samplers._tpe import _truncnorm
from optuna.trial import TrialState
from scipy import special

from benchmarks.search import store, tasks
from benchmarks.search.evolution import EvolutionSampler
from benchmarks.search.histories import history_of, refitted
from benchmarks.search.suites import SUITES, peers_of, warm_peers_of
from nas_surrogate import SizeConstraint
from nas_surrogate.logs.record import DECISION_KEY, Record
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler
from nas_surrogate.replay.arena import N_TRIALS, Attempt, run_search
from nas_surrogate.replay.peers import make_peer
from nas_surrogate.replay.summary import front_limits, outcome_of, resampled_speed_ups, speed_up
from nas_surrogate.replay.task import Task

_STATED = re.compile(
    r"^stopped.* (?P<word>under|about) an? (?P<percent>\d+)% chance of ending \w+ (?P<goal>\S+\d)"
)


class Job(NamedTuple):
    contender: str
    case: str
    seed: int
    workers: int


def is_ours(contender: str) -> bool:
    return contender.startswith(("pruner-", "sampler-"))


def prepare_process() -> None:
    """Silence all but our own faults, and give TPE SciPy's quicker forms of three functions."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("nas_surrogate").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "nas-surrogate could not")
    for name in ("log_ndtr", "ndtr", "ndtri_exp"):
        setattr(_truncnorm, f"_{name}", getattr(special, name))


def contend(job: Job, task: Task, max_params: int | None, history: Any) -> dict[str, Any]:
    """The sampler and the pruner."""
    name, _, variant = job.contender.partition("+")
    samplers = {"gp": GPSampler, "random": RandomSampler, "evolution": EvolutionSampler}
    sampler = samplers.get(name, RandomSampler if "@random" in job.case else TPESampler)
    sampler = sampler(seed=job.seed)
    if not is_ours(name):
        pruner = {"gp": "median", "random": "none", "tpe": "none", "evolution": "none"}
        return {"sampler": sampler, "pruner": make_peer(pruner.get(name, name), task.pool.n_steps)}
    kind, mode = name.split("-")
    prior = "none" if variant == "no-prior" else None
    if variant == "refit":
        prior, history = refitted(history), None
    if kind == "sampler":
        has_models = task.has_models and variant != "no-models"
        sampler = SurrogateSampler(
            *((task.model, task.input_shape) if has_models else ()),
            constraints=[SizeConstraint(max_params=max_params)] if max_params else [],
            seed=job.seed,
            history=history,
        )
    if variant == "median":
        return {"sampler": sampler, "pruner": make_peer(variant, task.pool.n_steps)}
    max_steps = None if task.pool.is_ragged else task.pool.n_steps
    history = history if kind == "pruner" else None
    pruner = SurrogatePruner(prior, max_steps=max_steps, mode=mode, history=history)
    return {"sampler": sampler, "pruner": pruner}


def play(data: Path, job: Job) -> store.Row:
    prepare_process()
    target, _, sources = job.case.partition("<")
    name, _, variant = target.partition("@")
    history = history_of(data, sources, job.seed) if sources else None
    task, is_front = tasks.load(data, name), variant == "front"
    max_params = int(np.quantile(tasks.sizes_of(task), 0.2)) if variant == "small" else None
    limits = front_limits(tasks.sizes_of(task)[:, None]) if is_front else [()]
    budget = task.budget * (2 if is_front else 1) * max(1, job.workers / 4)
    study = optuna.create_study(
        study_name=f"s{job.seed}",  # Hyperband draws its brackets from the name.
        directions=[task.pool.direction, *["minimize"] * is_front],
        **contend(job, task, max_params, history),
    )
    if job.contender.endswith("+top5"):
        completed = history[0].get_trials(states=[TrialState.COMPLETE])
        for trial in sorted(completed, key=lambda one: -task.pool.sign * one.value)[:5]:
            study.enqueue_trial(trial.params)
    attempts = run_search(
        task,
        study,
        job.seed,
        budget=budget,
        n_workers=job.workers,
        use_gate=task.has_models and not job.contender.endswith("+no-models"),
        max_params=max_params,
        prices=lambda params: [task.n_params(params)],
    )
    outcome = outcome_of(task, attempts, budget, limits=limits, is_limited=bool(max_params))
    stated = [] if is_front else list(stops(attempts, task.pool.sign))
    return {"key": list(job), **outcome._asdict(), **({"stops": stated} if stated else {})}


def stops(attempts: Sequence[Attempt], sign: int) -> Iterator[tuple[float, bool, bool | None]]:
    """For each stop: its stated chance, whether it would have won, and if its interval held."""
    for attempt in attempts[:N_TRIALS]:
        attrs, final = attempt.trial.user_attrs, attempt.answer.result
        if found := _STATED.search(attrs.get(DECISION_KEY, "")):
            forecast = Record.from_attrs(attrs).forecast
            chance = 0.005 if found["word"] == "under" else int(found["percent"]) / 100
            is_covered = forecast and forecast.low <= final <= forecast.high
            yield chance, sign * float(f"{final:.4g}") > sign * float(found["goal"]), is_covered


def print_calibration(rows: Iterable[store.Row]) -> None:
    if found := [stop for row in rows for stop in row.get("stops", ())]:
        chance, has_won, is_covered = np.array(found, dtype=float).T
        for low, high in itertools.pairwise([0, 0.01, 0.03, 0.06, 1]):
            if (among := (low <= chance) & (chance < high)).any():
                stated, actual = chance[among].mean(), has_won[among].mean()
                print(f"  {among.sum():6,} stops stated {stated:.1%}, and {actual:.1%} would win")
        print(f"  The 90% intervals of stopped trials held for {np.nanmean(is_covered):.0%}")


class Results:
    """The searches of these contenders and cases, which are played where the stores lack them."""

    def __init__(self, entries: Iterable[tuple[str, str]], args: argparse.Namespace) -> None:
        self._seeds, self._workers = range(args.seeds), args.workers
        stores = [*args.more_peers, args.peers, args.store]
        known = store.read(*stores)
        # Seed by seed, so that a run that is cut short can be read with fewer of them.
        pairs = itertools.product(self._seeds, dict.fromkeys(entries))
        jobs = [Job(*entry, seed, args.workers) for seed, entry in pairs]
        store.fill(
            functools.partial(play, args.data),
            [job for job in jobs if job not in known],
            lambda key: args.store if is_ours(key[0]) else args.peers,
            args.n_jobs,
        )
        self._known = store.read(*stores)

    def rows(self, entry: tuple[str, str]) -> list[store.Row]:
        return [self._known[(*entry, seed, self._workers)] for seed in self._seeds]

    def by_seed(self, entry: tuple[str, str], field: str = "progress") -> np.ndarray:
        return np.array([row[field] for row in self.rows(entry)])

    def figures(self, name: str, case: str) -> dict[str, Any]:
        """How a contender did on one case, beside that case's peers."""
        us, peers = (name, case), peers_of(case)
        ours, theirs = self.by_seed(us), np.array([self.by_seed(peer) for peer in peers])
        mean, their_means = ours.mean(axis=0), theirs.mean(axis=1)
        found = {
            "speed-up": speed_up(mean, their_means),
            "resampled": resampled_speed_ups(ours, theirs),
            "lead": mean[-1] - their_means[:, -1].max(),
            "gain": self.by_seed(us, "best").mean() - self.by_seed(peers[0], "best").mean(),
            "cost": self.by_seed(us, "cost").mean() / self.by_seed(peers[0], "cost").mean(),
        }
        if warm := [self.by_seed(peer).mean(axis=0) for peer in warm_peers_of(case)]:
            found["against the best five enqueued"] = speed_up(mean, [*their_means, *warm])
        if "<" in case:
            cold = self.by_seed((name, peers[0][1])).mean(axis=0)
            found["over no history"] = found["speed-up"] / speed_up(cold, their_means)
        return found


def entries_of(names: Sequence[str], cases: Sequence[str]) -> Iterator[tuple[str, str]]:
    """All that ``figures`` reads."""
    for case in cases:
        yield from (*peers_of(case), *warm_peers_of(case))
        yield from itertools.product(names, [case, case.partition("<")[0]])


def summed_up(figures: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Over several cases: the mean of differences, and the geometric mean of ratios."""
    names = [name for name in figures[0] if all(name in one for one in figures)]
    columns = {name: np.array([one[name] for one in figures]) for name in names}
    return {
        name: values.mean() if name in ("lead", "gain") else np.exp(np.log(values).mean(axis=0))
        for name, values in columns.items()
    }


def _described(figures: Mapping[str, Any]) -> str:
    parts = (
        "({:.2f} to {:.2f})".format(*np.quantile(value, [0.025, 0.975]))
        if name == "resampled"
        else f"{name} {value:{'+' if name in ('lead', 'gain') else ''}.2f}"
        for name, value in figures.items()
    )
    return "  ".join(parts)


def compare(name: str, label: str, cases: Sequence[str], args: argparse.Namespace) -> None:
    results = Results(entries_of([name], cases), args)
    figures = [results.figures(name, case) for case in cases]
    for case, found in zip(cases, figures, strict=True):
        print(f"  {case:28} {_described(found)}")
    print_calibration(row for case in cases for row in results.rows((name, case)))
    summary = summed_up(figures)
    shown = [key for key in summary if key not in ("resampled", "cost")]
    worst = {key: min(one[key] for one in figures) for key in shown}
    print(f"{name} on {label}: {_described(summary)}")
    print(f"  Worst task: {_described(worst)}", end="\n\n", flush=True)


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds", type=int, default=16)
    add("--workers", type=int, default=1, help="trials that train side by side in each search")
    add("--n-jobs", type=int, default=2)
    add("--store", type=Path, default=Path("build/arena.jsonl"), help="keeps our results")
    add("--peers", type=Path, default=Path("build/arena-peers.jsonl"), help="keeps the peers'")
    add("--more-peers", type=Path, nargs="+", default=[], help="such files, only to be read")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--tasks", nargs="+", default=["curves"], metavar="SUITE_OR_CASE")
    add_store_arguments(parser)
    args = parser.parse_args()
    groups = {name: SUITES[name] for name in args.tasks if name in SUITES}
    if cases := [name for name in args.tasks if name not in SUITES]:
        groups["these cases"] = cases
    for label, cases in groups.items():
        for name in args.contenders:
            compare(name, label, cases, args)
        if not args.contenders:
            Results(entries_of([], cases), args)
            prepare_process()
            for case, seed in itertools.product(cases, range(args.seeds)):
                if sources := case.partition("<")[2]:
                    history_of(args.data, sources, seed)


if __name__ == "__main__":
    main()
