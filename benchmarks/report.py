"""The report's time and size at 5,000 trials, and how good its hindsight and its advice are.

    python -m benchmarks.report speed
    python -m benchmarks.report advice
    python -m benchmarks.report losses DATA

Times are CPU seconds. A command's include starting Python and reading the SQLite file.
"""

from __future__ import annotations

import argparse
import datetime
import json
import math
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from benchmarks.output import print_table
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.record import Record
from nas_surrogate.optuna import SurrogatePruner, report
from nas_surrogate.replay.arena import Task
from nas_surrogate.reporting.answers import Answers, answer
from nas_surrogate.reporting.leaders import JudgedSearch

_N_TRIALS, _N_EPOCHS, _N_PARAMS = 5000, 30, 8
_N_SEEDS = 20
_RANGE = FloatDistribution(0, 1)


def large_study(finished_share: float) -> optuna.Study:
    """Computed curves, of which the better ones finish, each with a model's size and a limit."""
    rng, study = np.random.default_rng(0), optuna.create_study(direction="maximize")
    points = rng.random((_N_TRIALS, _N_PARAMS))
    finals = 0.9 - np.square(points[:, :3] - [0.3, 0.6, 1]) @ [0.8, 0.4, 0.2]
    places = (-finals).argsort().argsort() / _N_TRIALS
    start = datetime.datetime.now()
    for point, final, place in zip(points.tolist(), finals, places, strict=True):
        is_finished = place < finished_share
        n_epochs = _N_EPOCHS if is_finished else int(rng.integers(1, 2 + 10 * (1 - place)))
        rise = 1 - np.exp(-np.arange(1, n_epochs + 1) / rng.uniform(2, 6))
        curve = (final * rise + rng.normal(0, 0.004, n_epochs)).tolist()
        size = round(10 ** (4 + 2 * point[2]))
        record = Record(
            gate="passed",
            features={"nn_total_params": size, "true_macs": 20 * size},
            limits={"params": 2e6},
            violations={"params": size / 2e6 - 1},
        )
        trial = optuna.trial.create_trial(
            state=TrialState.COMPLETE if is_finished else TrialState.PRUNED,
            value=curve[-1],
            params={f"x{i}": x for i, x in enumerate(point)},
            distributions={f"x{i}": _RANGE for i in range(_N_PARAMS)},
            intermediate_values=dict(enumerate(curve, 1)),
            user_attrs={**record.to_attrs(), "ns_decision": "passed: it is within the limit."},
        )
        trial.datetime_start = start
        trial.datetime_complete = start + datetime.timedelta(seconds=5 + 20 * n_epochs)
        study.add_trial(trial)
    return study


def save(trials: list[FrozenTrial], path: Path) -> None:
    """Write Optuna's tables directly, as ``copy_study`` would take minutes."""
    optuna.create_study(storage=f"sqlite:///{path}", study_name="large", direction="maximize")
    distribution = distribution_to_json(_RANGE)
    tables = {
        "trials (trial_id, number, study_id, state, datetime_start, datetime_complete)": lambda t: [
            (t.number, 1, t.state.name, str(t.datetime_start), str(t.datetime_complete))
        ],
        "trial_values (trial_id, objective, value, value_type)": lambda t: [(0, t.value, "FINITE")],
        "trial_params (trial_id, param_name, param_value, distribution_json)": lambda t: [
            (*item, distribution) for item in t.params.items()
        ],
        "trial_intermediate_values (trial_id, step, intermediate_value, intermediate_value_type)": (
            lambda t: [(*item, "FINITE") for item in t.intermediate_values.items()]
        ),
        "trial_user_attributes (trial_id, key, value_json)": lambda t: [
            (key, json.dumps(value)) for key, value in t.user_attrs.items()
        ],
    }
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows_of in tables.items():
            rows = [(trial.number + 1, *row) for trial in trials for row in rows_of(trial)]
            database.executemany(f"insert into {table} values (?{', ?' * table.count(',')})", rows)


def speed() -> None:
    rows = []
    for share in (0.2, 1.0):
        study = large_study(share)
        with tempfile.TemporaryDirectory() as folder:
            database, page = Path(folder, "study.db"), Path(folder, "report.html")
            save(trials := study.get_trials(deepcopy=False), database)
            started = time.process_time()
            report(study, page)
            in_python, started = time.process_time() - started, sum(os.times()[2:4])
            command = ["-m", "nas_surrogate.cli.main", "report", database, "-o", page]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            seconds = [f"{in_python:.1f}", f"{sum(os.times()[2:4]) - started:.1f}"]
            n_reports = sum(len(trial.intermediate_values) for trial in trials)
            rows.append(
                [f"{share:.0%}", f"{n_reports:,}", *seconds, f"{page.stat().st_size / 1e6:.2f}"]
            )
    print_table(["Finished", "Reports", "`report()`, s", "Command, s", "Page, MB"], rows)


def answers_of(study: optuna.Study) -> Answers:
    return answer(JudgedSearch(read_study(study)))


def advice() -> None:
    """Two parameters have their optimum at an end, one has it inside, and three have no effect."""
    rows = []
    for sampler in (optuna.samplers.RandomSampler, optuna.samplers.TPESampler):
        for n_trials in (20, 60):
            counts: Counter[str] = Counter()
            for seed in range(100, 100 + _N_SEEDS):
                rng = np.random.default_rng(seed)

                def objective(trial: optuna.Trial, rng: np.random.Generator = rng) -> float:
                    edge, inside, *_ = (
                        trial.suggest_float(name, 1, 2)
                        for name in ("edge", "inside", "idle1", "idle2", "idle3")
                    )
                    steps = trial.suggest_int("edge2", 1, 4)
                    return edge + 0.15 * steps - 4 * (inside - 1.7) ** 2 + rng.normal(0, 0.05)

                study = optuna.create_study(direction="maximize", sampler=sampler(seed=seed))
                study.optimize(objective, n_trials=n_trials)
                for effect in answers_of(study).next.effects["value"]:
                    counts["idle" if "idle" in effect.name else "real"] += effect.importance > 0
                    for change in (one for one in effect.changes if one.action == "widen"):
                        is_right = "edge" in effect.name and change.side == "above"
                        counts["right" if is_right else "wrong"] += 1
            totals = {"real": 3, "idle": 3, "right": 2, "wrong": 4}
            shares = [f"{counts[key] / (n * _N_SEEDS):.0%}" for key, n in totals.items()]
            rows.append([sampler.__name__, str(n_trials), *shares])
    header = [
        "Effects found",
        "Idle ones taken for effects",
        "Edges found",
        "Others taken for edges",
    ]
    print_table(["Sampler", "Trials", *header], rows)


def losses(data: Path) -> None:
    """Real curves under TPE, where it is known how each stopped trial would have ended."""
    from benchmarks.search import tasks

    rows = []
    for name in ("halving", "ours"):
        found: dict[str, list[float]] = {key: [] for key in ("report", "last", "chance", "won")}
        for task in (tasks.load(data, name) for name in tasks.REPORTED[4:]):
            for seed in range(4):
                task.begin(seed)
                pruner = SurrogatePruner(max_steps=task.pool.n_steps, mode="fast")
                study = optuna.create_study(
                    direction=task.pool.direction,
                    sampler=optuna.samplers.TPESampler(seed=seed),
                    pruner=pruner if name == "ours" else optuna.pruners.SuccessiveHalvingPruner(1),
                )
                finals = [_replay(task, study) for _ in range(40)]
                sign, listed = task.pool.sign, answers_of(study).lost.candidates
                stopped = study.get_trials(states=[TrialState.PRUNED])
                stopped.sort(key=lambda t: (-len(t.intermediate_values), -sign * (t.value or 0)))
                winners = {t.number for t in stopped if finals[t.number] > sign * study.best_value}
                found["chance"] += [one.chance for one in listed]
                found["won"] += [int(one.trial) in winners for one in listed]
                if winners:
                    found["report"].append(any(int(one.trial) in winners for one in listed))
                    found["last"].append(any(t.number in winners for t in stopped[:5]))
        means = [f"{np.mean(values) if values else math.nan:.0%}" for values in found.values()]
        rows.append([name, str(len(found["report"])), *means])
    header = ["Searches that lost a winner", "Our five hold one", "The five that went furthest do"]
    print_table(["Pruner", *header, "Mean stated chance", "Share that won"], rows)


def _replay(task: Task, study: optuna.Study) -> float:
    """Run one trial, and return how it would have ended, with greater as better."""
    task.suggest(trial := study.ask())
    run = task.train(trial.params)
    for step, value in enumerate(run.values, 1):
        trial.report(value, step)
        if step < len(run.values) and trial.should_prune():
            study.tell(trial, state=TrialState.PRUNED)
            break
    else:
        study.tell(trial, task.result(run))
    return task.pool.sign * task.result(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "advice", "losses"))
    parser.add_argument("data", type=Path, nargs="?")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    {"speed": speed, "advice": advice, "losses": lambda: losses(args.data)}[args.part]()


if __name__ == "__main__":
    main()
