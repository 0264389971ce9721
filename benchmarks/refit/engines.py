"""Operon and PySR at equal time: each alone, and each within our staged search.

    NAS_SURROGATE_PYSR_PYTHON=... python -m benchmarks.refit.engines DATA

Julia's start is not counted. Every search is scored on rows that it did not see.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import nas_surrogate as ns
from benchmarks.lemur import ELEVEN, read_three_epochs
from benchmarks.output import print_table
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.parser import parse
from nas_surrogate.refitting import splits
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scoring import r_squared
from nas_surrogate.symbolic import shapes
from nas_surrogate.symbolic.algebra import simplify, substitute
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Deadline, Engine, EngineTask, OperonEngine
from nas_surrogate.symbolic.front import ParetoFront
from nas_surrogate.symbolic.pysr import PySREngine
from nas_surrogate.symbolic.staged import StagedSearch

_N_SEARCHES = 6
# No ready-made term has this shape.
_UNUSUAL = "a^b/(1 + c*a) + sqrt(abs(b - c))"


class _NoEngine(OperonEngine):
    def search(self, task: EngineTask) -> list[Expression]:
        return []


class _Timed(OperonEngine):
    """Gives each search of an engine a fixed time."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self._engine, self._seconds = engine, seconds

    def search(self, task: EngineTask) -> list[Expression]:
        changes = {"n_iterations": 10**5, "deadline": time.time() + self._seconds}
        return self._engine.search(EngineTask(**{**vars(task), **changes}))


def problems(data: Path) -> Iterator[tuple[str, Problem]]:
    rng = np.random.default_rng(0)
    lemur = read_three_epochs(data).dropna(subset=ELEVEN).sample(2500, random_state=0)
    truth = ns.load("universal")
    lemur["z"] = truth.predict(lemur) + rng.normal(0, 0.1, len(lemur))
    yield "The universal formula", Problem.of(gather(lemur, target="z", features=truth.inputs))
    features = ["epoch", "lr", "batch", "momentum", "nn_total_params"]
    yield "LEMUR", Problem.of(gather(lemur, target="accuracy", features=features, group="dataset"))
    made = pd.DataFrame(rng.uniform(0.2, 2.5, (1250, 3)), columns=list("abc"))
    made["y"] = parse(_UNUSUAL).evaluate(made) + rng.normal(0, 0.03, len(made))
    yield f"`{_UNUSUAL}`", Problem.of(gather(made, target="y"))


def alone(engine: Engine, train: Problem, domain: Domain, seed: int) -> Expression:
    sample = train.sample(1000, seed)
    offered = shapes.engine_inputs(list(sample.columns), sample, domain)
    inputs = {f"x{index}": expression for index, expression in enumerate(offered)}
    columns = {name: sample.predict(expression) for name, expression in inputs.items()}
    task = EngineTask(
        columns=columns, target=sample.target, max_nodes=30, n_iterations=0, seed=seed
    )
    front = ParetoFront(sample, domain, 60)  # Undoing the inputs' scaling adds nodes.
    for found in engine.search(task):
        front.offer(simplify(substitute(found, inputs)) or Expression((0.0,)))
    return front.points()[-1].expression


def staged(engine: Engine, train: Problem, domain: Domain, seed: int) -> Expression:
    names = list(train.rows.inputs)
    search = StagedSearch(
        sample=train.sample(2000, seed),
        domain=domain,
        engine=engine,
        deadline=Deadline(),
        seed=[seed],
        always=[],
        ranked=names,
        kept=names,
        max_nodes=30,
        n_iterations=0,
        n_rounds=4,
    )
    search.run()
    return search.front.points()[-1].expression


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    with closing(PySREngine()) as pysr:
        x = np.linspace(1, 2, 50)
        pysr.search(EngineTask(columns={"x0": x}, target=x, max_nodes=30, n_iterations=1, seed=0))
        ways = {"No engine, staged": (staged, _NoEngine())}
        for name, engine in (("Operon", OperonEngine()), ("PySR", pysr)):
            ways[f"{name} alone"] = (alone, _Timed(engine, args.seconds))
            ways[f"{name}, staged"] = (staged, _Timed(engine, args.seconds / _N_SEARCHES))
        table = []
        for name, problem in problems(args.data):
            split = splits.cross_validation(problem, 0).splits[0]
            train, test = problem.take(split.train), problem.take(split.test)
            domain, row = Domain(problem.rows.inputs), [name]
            for way, engine in ways.values():
                found = (way(engine, train, domain, seed) for seed in range(args.seeds))
                row.append(f"{np.mean([r_squared(test, test.predict(e)) for e in found]):.3f}")
            table.append(row)
        print_table(["Held-out R²", *ways], table)
        print(OperonEngine().describe(), pysr.describe())


if __name__ == "__main__":
    main()
