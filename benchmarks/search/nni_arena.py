"""Compare our tuner and assessor with NNI's, called in this process as its dispatcher calls them.

    python -m benchmarks.search.nni_arena DATA [--seeds 16] [--tasks NAME ...]

Gain and cost are those of benchmarks.search.arena, against NNI's TPE with Medianstop.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from nni.algorithms.hpo.medianstop_assessor import MedianstopAssessor
from nni.algorithms.hpo.tpe_tuner import TpeTuner
from nni.assessor import Assessor, AssessResult
from nni.tuner import Tuner
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FixedTrial

from benchmarks.search import tasks
from benchmarks.search.suites import SUITES
from nas_surrogate.features import Features, extract_features
from nas_surrogate.features.record import feature_columns
from nas_surrogate.logs.nni_metrics import DEFAULT, MetricMetadata
from nas_surrogate.nni import SurrogateAssessor, SurrogateTuner
from nas_surrogate.replay.arena import N_TRIALS
from nas_surrogate.replay.task import Task

CONTENDERS = ("TPE, Medianstop", "TPE, SurrogateAssessor", "SurrogateTuner, SurrogateAssessor")


def spec_of(distribution: BaseDistribution) -> dict[str, Any]:
    if isinstance(distribution, CategoricalDistribution):
        return {"_type": "choice", "_value": list(distribution.choices)}
    low, high, log = distribution.low, distribution.high, "log" * distribution.log
    if not isinstance(distribution, IntDistribution):
        return {"_type": f"{log}uniform", "_value": [low, high]}
    if log or distribution.step > 1:
        return {"_type": f"q{log}uniform", "_value": [low, high, distribution.step]}
    return {"_type": "randint", "_value": [low, high + 1]}


def used_by(task: Task, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """NNI gives a trial every parameter of a flat space, and stepped integers as floats."""
    is_whole = {name: isinstance(d, IntDistribution) for name, d in task.pool.distributions.items()}
    trial = FixedTrial({name: round(v) if is_whole[name] else v for name, v in parameters.items()})
    task.suggest(trial)
    return trial.params


def contend(name: str, task: Task, seed: int) -> tuple[Tuner, Assessor]:
    space = {name: spec_of(one) for name, one in task.pool.distributions.items()}
    tuner = TpeTuner(task.pool.direction, seed=seed)
    assessor = MedianstopAssessor(task.pool.direction)
    if name != CONTENDERS[0]:
        max_steps = None if task.pool.is_ragged else task.pool.n_steps
        assessor = SurrogateAssessor(task.pool.direction, max_steps=max_steps, search_space=space)
    if name == CONTENDERS[2]:
        build = (
            (lambda parameters: task.model(used_by(task, parameters))) if task.has_models else None
        )
        tuner = SurrogateTuner(
            task.pool.direction, build, task.input_shape, seed=seed, assessor=assessor
        )
    tuner.update_search_space(space)
    return tuner, assessor


def metadata_of(task: Task, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """What ``report`` sends beside each value."""
    columns = {}
    if task.has_models:
        model = task.model(used_by(task, parameters))
        is_counted = isinstance(model, Features)
        columns = feature_columns(
            model if is_counted else extract_features(model, task.input_shape)
        )
    return MetricMetadata(parameters, columns).packed()


def search(data: Path, name: str, case: str, seed: int) -> tuple[float, float]:
    """The score of the best finished trial, and the cost in mean full runs."""
    logging.disable(logging.INFO)
    task = tasks.load(data, case)
    task.begin(seed)
    tuner, assessor = contend(name, task, seed)
    scores, cost = [0.0], 0.0
    for number in range(N_TRIALS):
        if not (proposed := tuner.generate_multiple_parameters([number])):
            break
        job, params = f"job{number}", used_by(task, proposed[0])
        metadata, answer = metadata_of(task, proposed[0]), task.answer(params)
        task.start(params, answer)
        metrics = [{DEFAULT: value, **metadata} for value in answer.values]
        for step in range(1, len(metrics) + 1):
            if assessor.assess_trial(job, metrics[:step]) is AssessResult.Bad:
                break
        cost += answer.cost * step / len(metrics)
        if is_finished := step == len(metrics):
            tuner.receive_trial_result(number, proposed[0], answer.result, trial_job_id=job)
            scores.append(task.score(answer.result))
        else:
            task.stop(params, answer)
        assessor.trial_end(job, is_finished)
        tuner.trial_end(number, is_finished)
    return max(scores), cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=SUITES["curves"])
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--n-jobs", type=int, default=2)
    args = parser.parse_args()

    def means(name: str, case: str) -> np.ndarray:
        jobs = (delayed(search)(args.data, name, case, seed) for seed in range(args.seeds))
        return np.mean(Parallel(args.n_jobs)(jobs), axis=0)

    peer = {case: means(CONTENDERS[0], case) for case in args.tasks}
    for name in CONTENDERS[1:]:
        gains, costs = [], []
        for case in args.tasks:
            score, cost = means(name, case)
            gains.append(score - peer[case][0])
            costs.append(cost / peer[case][1])
            print(f"  {case:32} gain {gains[-1]:+.2f} at cost {costs[-1]:.2f}", flush=True)
        cost = np.exp(np.log(costs).mean())
        print(f"{name}: gain {np.mean(gains):+.2f}, {min(gains):+.2f}; cost {cost:.2f}")


if __name__ == "__main__":
    main()
