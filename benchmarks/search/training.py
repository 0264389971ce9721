"""Compare samplers and pruners by real training, at equal CPU seconds.

    python -m benchmarks.search.training DATA cnn text front [--ours sampler-fast pruner-safe]

cnn trains small CNNs from scratch. text fine-tunes a pretrained encoder on WordNet's nouns, which
Debian's wordnet-base installs. front is cnn with measured latency as a second objective.

The searches' clock is the process's CPU time, with the sampler's and the pruner's own, so other
work on the machine hardly counts. Only a trial that ends within the budget does. sampler-fast is
told the budget. After a plus comes another prior: none, a built-in surrogate's name, or dataset.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
import time_machine
import torch
from optuna.samplers import NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState
from scipy import stats

from benchmarks.output import print_table
from benchmarks.search import store
from benchmarks.search.problems import Cnn, Text
from nas_surrogate import dataset_surrogate, describe_dataset
from nas_surrogate import optuna as ours
from nas_surrogate.replay.arena import START
from nas_surrogate.replay.peers import make_peer

SECONDS = {"cnn": 14, "text": 14, "front": 14}
PEERS = {"cnn": ("median", "halving"), "text": ("median", "halving"), "front": ("tpe", "nsga2")}
OURS = {"front": ("sampler-fast",)}
# By default NSGA-II would spend so short a search on its first, random generation.
_POPULATION = 4


class Job(NamedTuple):
    problem: str
    contender: str
    seed: int
    seconds: float


@functools.cache
def problem_of(name: str, data: Path, nouns: Path) -> Cnn | Text:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "nas-surrogate could not")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return Text(nouns) if name == "text" else Cnn(data)


def contend(job: Job, problem: Any) -> dict[str, Any]:
    """The sampler and the pruner."""
    name, _, prior = job.contender.partition("+")
    if name == "nsga2":
        return {"sampler": NSGAIISampler(population_size=_POPULATION, seed=job.seed)}
    sampler = (RandomSampler if name == "random" else TPESampler)(seed=job.seed)
    kind, _, mode = name.partition("-")
    if not mode:
        peer = "none" if name in ("tpe", "random") else name
        return {"sampler": sampler, "pruner": make_peer(peer, problem.n_steps or 5)}
    if prior == "dataset":
        images = problem.images
        prior = dataset_surrogate(describe_dataset((images.x_train, images.y_train)))
    if kind == "sampler":
        models = (problem.build, problem.shape) if problem.shape else ()
        sampler = ours.SurrogateSampler(*models, seed=job.seed)
    plan = {"time_budget": job.seconds} if mode == "fast" else {"mode": mode}
    pruner = ours.SurrogatePruner(prior or None, max_steps=problem.n_steps, **plan)
    return {"sampler": sampler, "pruner": pruner}


def search(problem: Any, job: Job) -> optuna.Study:
    is_front = job.problem == "front"
    study = optuna.create_study(
        study_name=f"s{job.seed}",
        directions=["maximize", *["minimize"] * is_front],
        **contend(job, problem),
    )
    is_ours = isinstance(study.pruner, ours.SurrogatePruner)

    def tick() -> None:
        clock.move_to(START + (spent := time.process_time() - started))
        if spent > job.seconds:
            raise TimeoutError

    def objective(trial: optuna.Trial) -> list[float]:
        trial = ours.prunable(trial) if is_front and is_ours else trial
        try:
            problem.suggest(trial)
            torch.manual_seed(1000 * job.seed + trial.number)
            model = problem.build(params := trial.params)
            tick()
            if is_ours and problem.shape:
                ours.gate(trial, model, problem.shape)
            n_steps = problem.n_steps or params["num_train_epochs"]
            for step, accuracy in enumerate(problem.train(params, model), start=1):
                tick()
                if is_ours or not is_front:
                    trial.report(accuracy, step)
                    if step < n_steps and trial.should_prune():
                        raise optuna.TrialPruned
            return [accuracy, *([problem.latency_ms(model)] if is_front else [])]
        finally:
            clock.move_to(START + time.process_time() - started)

    started = time.process_time()
    with time_machine.travel(START, tick=False) as clock:
        study.optimize(objective, timeout=job.seconds, catch=[TimeoutError])
    return study


@functools.cache
def _warm_up(problem: Any, name: str, contender: str) -> None:
    """Imports on first use take seconds, which are no search's."""
    params = _random_params(problem, 0)
    next(problem.train(params, problem.build(params)))
    for seconds in (1, 2):
        search(problem, Job(name, contender, 0, seconds))


def _random_params(problem: Any, seed: int) -> dict[str, Any]:
    problem.suggest(trial := optuna.create_study(sampler=RandomSampler(seed)).ask())
    return trial.params


def _pace() -> float:
    """The CPU ms of a fixed product, which shows if some searches ran on a slower machine."""
    matrix, started = torch.ones(384, 384), time.process_time()
    for _ in range(20):
        matrix @ matrix
    return 1000 * (time.process_time() - started)


def play(args: argparse.Namespace, job: Job) -> store.Row:
    problem = problem_of(job.problem, args.data, args.nouns)
    _warm_up(problem, job.problem, job.contender)
    before, study = _pace(), search(problem, job)
    return {
        "key": list(job),
        "n_trials": len(study.trials),
        "n_finished": len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])),
        "best": [{"values": one.values, "params": one.params} for one in study.best_trials],
        "pace": round((before + _pace()) / 2, 1),
    }


def hypervolumes(problem: Any, rows: list[store.Row]) -> np.ndarray:
    """The area under each front, in percent of accuracy times the range of log latency.

    The models are timed again, all in one go, so that neither luck nor the hour counts.
    """

    def point(trial: store.Row) -> tuple[float, float]:
        return trial["values"][0], problem.latency_ms(problem.build(trial["params"]), n_repeats=40)

    fronts = [list(map(point, row["best"])) for row in rows]
    every = [ms for front in fronts for _, ms in front]
    limits = np.geomspace(min(every), max(every), 500)
    best = [
        np.max([0 * limits, *(value * (ms <= limits) for value, ms in front)], axis=0)
        for front in fronts
    ]
    return 100 * np.mean(best, axis=1)


def _paired(differences: np.ndarray) -> str:
    if not differences.any():
        return ""
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    return f"{differences.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def compare(name: str, args: argparse.Namespace) -> None:
    others = OURS.get(name, ("sampler-fast", "sampler-safe"))
    contenders = dict.fromkeys([*PEERS[name], *(others if args.ours is None else args.ours)])
    seconds = args.seconds or SECONDS[name]
    keys = itertools.product(range(args.seeds), contenders)
    jobs = [Job(name, contender, seed, seconds) for seed, contender in keys]
    known = store.read(args.peers, args.store)
    store.fill(
        functools.partial(play, args),
        [job for job in jobs if job not in known],
        lambda key: args.store if "-" in key[1] else args.peers,
        args.n_jobs,
    )
    known = store.read(args.peers, args.store)
    rows = [known[job] for job in jobs]
    if name == "front":
        scores = hypervolumes(problem_of(name, args.data, args.nouns), rows)
    else:
        scores = [100 * row["best"][0]["values"][0] if row["best"] else 0 for row in rows]
    counts = [[row[field] for field in ("n_trials", "n_finished", "pace")] for row in rows]
    scores = np.reshape(scores, (args.seeds, -1)).T
    counts = np.reshape(counts, (args.seeds, len(contenders), -1)).mean(axis=0)
    header = [f"{name}, {seconds:g} s", "Hypervolume" if name == "front" else "Best accuracy, %"]
    header += [*(f"Over {peer}" for peer in PEERS[name]), "Trials", "Finished", "Fixed work, ms"]
    table = [
        [
            *(contender, f"{own.mean():.1f}"),
            *(_paired(own - theirs) for theirs in scores[: len(PEERS[name])]),
            *(f"{count:.1f}" for count in own_counts),
        ]
        for contender, own, own_counts in zip(contenders, scores, counts, strict=True)
    ]
    print_table(header, table)


def print_costs(name: str, args: argparse.Namespace) -> None:
    problem, seconds, results = problem_of(name, args.data, args.nouns), [], []
    _warm_up(problem, name, "random")
    for seed in range(args.costs):
        params, started = _random_params(problem, seed), time.process_time()
        results.append([*problem.train(params, problem.build(params))][-1])
        seconds.append(time.process_time() - started)
    print(
        f"{name}: {args.costs} random runs took {min(seconds):.2f} to {max(seconds):.2f} s, with a "
        f"mean of {np.mean(seconds):.2f}, and reached {min(results):.2f} to {max(results):.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path)
    add("problems", nargs="+", choices=list(SECONDS))
    add("--ours", nargs="*", metavar="CONTENDER", help="who runs beside the peers; may be nobody")
    add("--seeds", type=int, default=10)
    add("--seconds", type=float, help="each search's budget (default: about ten mean runs)")
    add("--costs", type=int, metavar="N", help="only time N random runs")
    add("--nouns", type=Path, default=Path("/usr/share/wordnet/data.noun"))
    add("--n-jobs", type=int, default=2)
    add("--store", type=Path, default=Path("build/training.jsonl"), help="keeps our results")
    add("--peers", type=Path, default=Path("build/training-peers.jsonl"), help="keeps the peers'")
    args = parser.parse_args()
    for name in args.problems:
        (print_costs if args.costs else compare)(name, args)


if __name__ == "__main__":
    # Workers cannot unpickle the cached functions of a script, only those of a module.
    from benchmarks.search import training

    training.main()
