"""Time our decisions and proposals beside Optuna's, late in long studies.

    python -m benchmarks.search.decision_time DATA [--trials 1000 10000] [--gp]

Every contender goes on from the same trials, which a random search under MedianPruner made on one
simulated task. They take turns, and are timed in CPU time after their first call, which reads the
whole study. A decision is one call of should_prune, and a proposal all of a trial's suggestions.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import optuna
from optuna.pruners import MedianPruner
from optuna.samplers import GPSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from benchmarks.output import print_table
from benchmarks.search import tasks
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler
from nas_surrogate.replay.task import Task

_N_TURNS = 40
_N_GP_TURNS = 4


def one_trial(task: Task, study: optuna.Study, times: dict[str, list[float]]) -> None:
    started = time.process_time()
    task.suggest(trial := study.ask())
    times["proposal"].append(time.process_time() - started)
    run = task.answer(trial.params)
    for step, value in enumerate(run.values[:-1], start=1):
        trial.report(value, step)
        started = time.process_time()
        is_pruned = trial.should_prune()
        times["decision"].append(time.process_time() - started)
        if is_pruned:
            study.tell(trial, state=TrialState.PRUNED)
            return
    trial.report(run.values[-1], len(run.values))
    study.tell(trial, run.values[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, nargs="+", default=[1000])
    parser.add_argument("--gp", action="store_true", help="also time GPSampler, which is slow")
    args = parser.parse_args()
    task = tasks.load(args.data, "cnn-cifar10")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    first = optuna.create_study(direction="maximize", sampler=RandomSampler(0))
    for _ in range(1000):
        one_trial(task, first, defaultdict(list))

    def ours() -> SurrogatePruner:
        return SurrogatePruner(max_steps=task.pool.n_steps)

    rows = []
    for n_trials in args.trials:
        contenders = {
            "TPE, Median": (TPESampler(seed=0), MedianPruner()),
            "TPE, ours": (TPESampler(seed=0), ours()),
            "Ours, ours": (SurrogateSampler(seed=0), ours()),
            **({"GPSampler, Median": (GPSampler(seed=0), MedianPruner())} if args.gp else {}),
        }
        studies, times = {}, {name: defaultdict(list) for name in contenders}
        for name, (sampler, pruner) in contenders.items():
            studies[name] = optuna.create_study(
                direction="maximize", sampler=sampler, pruner=pruner
            )
            studies[name].add_trials(itertools.islice(itertools.cycle(first.trials), n_trials))
            one_trial(task, studies[name], defaultdict(list))
        for turn, name in itertools.product(range(_N_TURNS), contenders):
            if turn < _N_GP_TURNS or not name.startswith("GP"):
                one_trial(task, studies[name], times[name])
        for name, own in times.items():
            rows.append([f"{n_trials:,}", name])
            for kind in ("decision", "proposal"):
                mean, theirs = np.mean(own[kind]), np.mean(times["TPE, Median"][kind])
                rows[-1] += [f"{1000 * mean:.2f}", f"{mean / theirs:.2f}"]
    header = ["Decision, ms", "Over Median's", "Proposal, ms", "Over TPE's"]
    print_table(["Trials", "Sampler and pruner", *header], rows)


if __name__ == "__main__":
    main()
