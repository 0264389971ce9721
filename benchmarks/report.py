"""The report's time and size at 5,000 trials or 500 parameters, and how true its findings are.

    python -m benchmarks.report speed
    python -m benchmarks.report advice
    python -m benchmarks.report hindsight

Times are CPU seconds. A command's include starting Python and reading the SQLite file.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, distribution_to_json
from optuna.pruners import SuccessiveHalvingPruner
from optuna.trial import FrozenTrial, TrialState

from benchmarks.output import print_table
from nas_surrogate._internal.checks import is_number
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.optuna import SurrogatePruner, report
from nas_surrogate.reporting.answers import Answers, answer
from nas_surrogate.reporting.leaders import JudgedSearch
from nas_surrogate.reporting.savings import Ledger

_N_EPOCHS = 30
_N_SEEDS = 20
_RANGE = FloatDistribution(0, 1)


def large_study(finished_share: float, n_trials: int = 5000, n_params: int = 8) -> optuna.Study:
    """Computed curves, of which the better ones finish, each with a model's size and a limit."""
    rng, study = np.random.default_rng(0), optuna.create_study(direction="maximize")
    points = rng.random((n_trials, n_params))
    finals = 0.9 - np.square(points[:, :3] - [0.3, 0.6, 1]) @ [0.8, 0.4, 0.2]
    places = (-finals).argsort().argsort() / n_trials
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
            distributions={f"x{i}": _RANGE for i in range(n_params)},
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
    study = large_study(0.2, n_trials=200, n_params=500)
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        report(study, Path(folder, "report.html"))
    print(f"200 trials of 500 parameters: {time.process_time() - started:.1f} s")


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
                        is_right = "edge" in effect.name and change.high is None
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


def hindsight() -> None:
    """Real runs in random order, where it is known how a stopped one would have ended, and when."""
    rows = []
    for name in ("halving", "ours"):
        found: dict[str, list[float]] = defaultdict(list)
        for path in sorted(Path(__file__).with_name("recorded").glob("*.jsonl")):
            recorded = [json.loads(line) for line in path.read_text().splitlines()]
            if np.median([run["curve"][-1] - run["curve"][0] for run in recorded]) < 0:  # A loss.
                recorded = [{**run, "curve": [-v for v in run["curve"]]} for run in recorded]
            for seed in range(3):
                rng = np.random.default_rng(seed)
                runs = [recorded[i] for i in rng.choice(len(recorded), 40, replace=False)]
                log = _replay(runs, name)
                listed = answer(JudgedSearch(log)).lost.candidates
                stopped = [trial for trial in log.trials if trial.state == "pruned"]
                stopped.sort(key=lambda t: (-len(t.curve), -t.curve[len(t.curve)]))
                best = max(trial.results["value"] for trial in log.trials if trial.results)
                winners = {t.name for t in stopped if runs[t.number]["curve"][-1] > best}
                found["chance"] += [one.chance for one in listed]
                found["won"] += [one.trial in winners for one in listed]
                if winners:
                    found["report"].append(any(one.trial in winners for one in listed))
                    found["last"].append(any(t.name in winners for t in stopped[:5]))
                for n_runs in (0, 1):
                    found[f"time {n_runs}"].append(_time_ratio(log, runs, n_runs, rng))
        means = [f"{np.mean(found[key]):.0%}" for key in ("report", "last", "chance", "won")]
        times = (np.quantile(found[f"time {n_runs}"], [0.5, 0.1, 0.9]) for n_runs in (0, 1))
        ratios = ["{:.2f} ({:.2f} to {:.2f})".format(*quantiles) for quantiles in times]
        rows.append([name, str(len(found["report"])), *means, *ratios])
    header = ["Searches that lost a winner", "Our five hold one", "The five that went furthest do"]
    header += ["Mean stated chance", "Share that won", "Time saved / truth", "With start-ups"]
    print_table(["Pruner", *header], rows)


def _replay(runs: list[dict[str, Any]], name: str) -> TrialLog:
    n_steps = len(runs[0]["curve"])
    pruner = SurrogatePruner(max_steps=n_steps) if name == "ours" else SuccessiveHalvingPruner(1)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    ranges = {}
    for key in dict.fromkeys(key for run in runs for key in run["params"]):
        values = [run["params"][key] for run in runs if key in run["params"]]
        if all(map(is_number, values)):
            low, high = min(values), max(values)
            ranges[key] = FloatDistribution(low, high, log=0 < 20 * low < high)
        else:
            ranges[key] = CategoricalDistribution(list(dict.fromkeys(values)))
    for run in runs:
        study.enqueue_trial(run["params"])
        trial = study.ask({key: ranges[key] for key in run["params"]})
        for step, value in enumerate(run["curve"], 1):
            trial.report(value, step)
            if step < n_steps and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                break
        else:
            study.tell(trial, value)
    return read_study(study)


def _time_ratio(
    log: TrialLog, runs: list[dict[str, Any]], n_runs: int, rng: np.random.Generator
) -> float:
    """Stated over true time saved, if starting takes as long as ``n_runs`` usual runs, ± 20%."""
    start = n_runs * np.median([run["cpu_s"] for run in runs])
    trained = [
        run["cpu_s"] * len(t.curve) / len(run["curve"])
        for t, run in zip(log.trials, runs, strict=True)
    ]
    trials = [
        dataclasses.replace(trial, seconds=seconds + start * rng.uniform(0.8, 1.2))
        for trial, seconds in zip(log.trials, trained, strict=True)
    ]
    truth = sum(run["cpu_s"] for run in runs) - sum(trained)
    return (Ledger(trials).savings().seconds_avoided or 0) / truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "advice", "hindsight"))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    {"speed": speed, "advice": advice, "hindsight": hindsight}[args.part]()


if __name__ == "__main__":
    main()
