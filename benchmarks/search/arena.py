"""Compare samplers and pruners on whole Optuna searches. docs/benchmarks.md has the method.

    python -m benchmarks.search.arena DATA sampler-safe pruner-fast [--seeds 24] [--workers 8]
        [--tasks tuning | limited | warm | misleading | ten | NAME ...] [--store FILE]

A contender is a peer (median, halving, hyperband, gp), or pruner-MODE or sampler-MODE. After a
plus comes what to leave out of ours: +no-prior, +no-models, or +median in place of our pruner. With
+refit the history comes as a refitted surrogate. Results are kept in the store, so an interrupted
run goes on. Remove ours from it when the code changes.
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from joblib import Parallel, delayed
from optuna.samplers import GPSampler, TPESampler
from optuna.trial import TrialState

from benchmarks.search import tasks
from benchmarks.search.histories import history_of, refitted
from nas_surrogate import SizeConstraint
from nas_surrogate.logs.record import DECISION_KEY, Record
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler
from nas_surrogate.replay.arena import N_TRIALS, WOULD_END_AT, Task, run_search, speed_up
from nas_surrogate.replay.peers import make_peer

PEERS = ("median", "halving", "hyperband")
_PAIRS = [
    ("cnn-cifar10", "cnn-fashion_mnist"),
    ("cnn-fashion_mnist", "cnn-cifar10"),
    ("mixed-sign_digits", "mixed-animal_mnist"),
    ("annealed-sign_digits", "annealed-mnist"),
    ("patch32_GRU64_avg_bs128", "patch32_LSTM128_bs128"),
]
# "a<b" searches a with a study of b as history, and "a<-b" with that study's values reversed.
# "b~0.7" is a task whose scores have that correlation with b's, and "&" joins several studies.
# "a@small" allows only the smallest fifth of the models.
GROUPS = {
    "reported": tasks.REPORTED,
    "tuning": tasks.TUNING,
    "limited": [
        f"{name}@small" for name in ("cnn-cifar10", "mixed-sign_digits", "metaqnn_cifar10")
    ],
    "warm": [f"{target}<{source}" for target, source in _PAIRS],
    "misleading": [f"{target}<-{source}" for target, source in _PAIRS],
    "ten": ["&".join([f"{target}<{source}", *[f"{source}~0"] * 9]) for target, source in _PAIRS],
    "tuning-warm": [f"{name}<{name}~0.8" for name in tasks.TUNING],
}
_STATED = re.compile(
    r"^stopped.* (?P<word>under|about) an? (?P<percent>\d+)% chance of ending \w+ (?P<goal>\S+\d)"
)


class Job(NamedTuple):
    contender: str
    case: str
    seed: int
    workers: int


def contend(
    name: str, task: Task, seed: int, max_params: int | None, history: Any
) -> dict[str, Any]:
    """The sampler and the pruner."""
    name, _, variant = name.partition("+")
    kind, _, mode = name.partition("-")
    sampler = GPSampler(seed=seed) if kind == "gp" else TPESampler(seed=seed)
    if not mode:
        return {
            "sampler": sampler,
            "pruner": make_peer(kind.replace("gp", "median"), task.pool.n_steps),
        }
    if kind == "sampler":
        models = (
            (task.model, task.input_shape) if task.has_models and variant != "no-models" else ()
        )
        limits = [SizeConstraint(max_params=max_params)] if max_params else []
        sampler = SurrogateSampler(*models, constraints=limits, seed=seed)
    if variant == "median":
        return {"sampler": sampler, "pruner": make_peer(variant, task.pool.n_steps)}
    prior = "none" if variant == "no-prior" else None
    if variant == "refit":
        prior, history = refitted(history), None
    pruner = SurrogatePruner(prior, max_steps=task.pool.n_steps, mode=mode, history=history)
    return {"sampler": sampler, "pruner": pruner}


def play(data: Path, job: Job) -> dict[str, Any]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("nas_surrogate").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "nas-surrogate could not")
    target, _, source = job.case.partition("<")
    history = history_of(data, source, job.seed) if source else []
    task = tasks.load(data, target.removesuffix("@small"))
    max_params = tasks.small(task) if target.endswith("@small") else None
    task.begin(job.seed)
    study = optuna.create_study(
        study_name=f"s{job.seed}",  # Hyperband draws its brackets from the name.
        direction=task.pool.direction,
        **contend(job.contender, task, job.seed, max_params, history),
    )
    if job.contender.endswith("+top5"):
        completed = history[0].get_trials(states=[TrialState.COMPLETE])
        for trial in sorted(completed, key=lambda one: -task.pool.sign * one.value)[:5]:
            study.enqueue_trial(trial.params)
    use_gate = not job.contender.endswith("+no-models")
    outcome = run_search(
        task, study, use_gate=use_gate, max_params=max_params, n_workers=job.workers
    )
    return {"key": list(job), **outcome._asdict(), "stops": list(stops(study, task.pool.sign))}


def stops(study: optuna.Study, sign: int) -> Iterator[tuple[float, bool, bool | None]]:
    """For each stop: its stated chance, whether it would have won, and if its interval held."""
    for trial in study.get_trials(deepcopy=False)[:N_TRIALS]:
        if found := _STATED.search(trial.user_attrs.get(DECISION_KEY, "")):
            final, goal = trial.user_attrs[WOULD_END_AT], float(found["goal"])
            forecast = Record.from_attrs(trial.user_attrs).forecast
            chance = 0.005 if found["word"] == "under" else int(found["percent"]) / 100
            is_covered = forecast and forecast.low <= final <= forecast.high
            yield chance, sign * float(f"{final:.4g}") > sign * goal, is_covered


def print_calibration(rows: Iterable[Mapping[str, Any]]) -> None:
    if found := [stop for row in rows for stop in row.get("stops", ())]:
        chance, has_won, is_covered = np.array(found, dtype=float).T
        for low, high in itertools.pairwise([0, 0.01, 0.03, 0.06, 1]):
            if (among := (low <= chance) & (chance < high)).any():
                stated, actual = chance[among].mean(), has_won[among].mean()
                print(f"  {among.sum():6,} stops stated {stated:.1%}, and {actual:.1%} would win")
        print(f"  The 90% intervals of stopped trials held for {np.nanmean(is_covered):.0%}")


def results(data: Path, jobs: Iterable[Job], store: Path, n_jobs: int) -> dict[Job, dict[str, Any]]:
    """Play the jobs that the store lacks."""
    rows = map(json.loads, store.read_text().splitlines()) if store.exists() else ()
    known = {Job(*row["key"]): row for row in rows}
    missing = [delayed(play)(data, job) for job in dict.fromkeys(jobs) if job not in known]
    store.parent.mkdir(exist_ok=True)
    for row in Parallel(n_jobs, return_as="generator")(missing):
        known[Job(*row["key"])] = row
        with store.open("a") as file:
            print(json.dumps(row), file=file)
    return known


def compare(name: str, cases: Sequence[str], args: argparse.Namespace) -> None:
    def entries(case: str) -> list[tuple[str, str]]:
        target, _, source = case.partition("<")
        is_helpful = source and source[0] != "-" and "&" not in source
        warm = [(f"{peer}+top5", case) for peer in PEERS[:2] if is_helpful]
        return [(name, case), *((peer, target) for peer in PEERS), *warm]

    seeds = range(args.seeds)
    jobs = [Job(*who, seed, args.workers) for c in cases for who in entries(c) for seed in seeds]
    known = results(args.data, jobs, args.store, args.n_jobs)

    def mean(who: tuple[str, str], field: str) -> Any:
        return np.mean([known[Job(*who, seed, args.workers)][field] for seed in seeds], axis=0)

    rows = []
    for case in cases:
        us, median, *_ = entries(case)
        ours, *peers = (mean(who, "progress") for who in entries(case))
        gain, cost = (
            mean(us, "best") - mean(median, "best"),
            mean(us, "cost") / mean(median, "cost"),
        )
        rows.append([speed_up(ours, peers[: len(PEERS)]), speed_up(ours, peers), gain, cost])
        print(f"  {case:48} speed-up {rows[-1][0]:.2f}  gain {gain:+.2f} at cost {cost:.2f}")
    print_calibration(known[job] for job in jobs if job.contender == name)
    speed, with_top5, gain, cost = np.array(rows).T
    speeds, against_top5, costs = np.exp(np.log([speed, with_top5, cost]).mean(axis=1))
    warm = f" ({against_top5:.2f}, {with_top5.min():.2f} with the best five enqueued)"
    print(
        f"{name}: speed-up {speeds:.2f}, {speed.min():.2f}{warm * ('<' in cases[0])}; "
        f"gain {gain.mean():+.2f}, {gain.min():+.2f}; cost {costs:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--tasks", nargs="+", default=["reported"])
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--n-jobs", type=int, default=2)
    parser.add_argument("--store", type=Path, default=Path("build/arena.jsonl"))
    args = parser.parse_args()
    for name in args.contenders:
        compare(name, [case for one in args.tasks for case in GROUPS.get(one, [one])], args)


if __name__ == "__main__":
    main()
