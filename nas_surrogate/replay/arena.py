"""Whole Optuna searches on a task, by a clock that moves with the reports."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import optuna
import time_machine
from optuna.trial import TrialState

from nas_surrogate import optuna as ours
from nas_surrogate.limits.constraints import SizeConstraint
from nas_surrogate.replay.peers import FrontHalving
from nas_surrogate.replay.task import Answer, Params, Task

N_TRIALS = 50
# On the clock: when each search begins, and how long a mean full run takes.
START = 1.8e9
_SECONDS_PER_RUN = 600


@dataclass(kw_only=True)
class Attempt:
    """What became of one trial. Costs are in the task's mean full runs.

    Attributes:
        answer: How it would have gone if nothing had rejected or stopped it.
        prices: Its other objectives, with lower as better.
        cost: What it spent.
        ended: What the whole search had spent when it ended, counting idle workers.
    """

    trial: optuna.Trial
    answer: Answer = field(init=False)
    prices: Sequence[float] = ()
    cost: float = 0.0
    ended: float = 0.0
    is_finished: bool = False


def run_search(
    task: Task,
    study: optuna.Study,
    seed: int,
    *,
    budget: float,
    n_trials: int = N_TRIALS,
    n_workers: int = 1,
    use_gate: bool = True,
    max_params: int | None = None,
    prices: Callable[[Params], Sequence[float]] | None = None,
) -> list[Attempt]:
    """Search until both the trials and the budget are used up.

    Meanwhile ``time.time()`` and ``datetime.now()`` tell the search's time, in the whole process.

    Args:
        task: What answers the proposals.
        study: An empty study, whose objectives after the first are minimised.
        seed: The task's.
        budget: In the task's mean full runs.
        n_trials: The fewest trials, rejected ones included.
        n_workers: How many trials train side by side.
        use_gate: Whether trials call ``gate`` under our pruner.
        max_params: A limit on the models' size.
        prices: The study's other objectives, if they are not the task's own.
    """
    task.begin(seed)
    pruner, is_front = study.pruner, len(study.directions) > 1
    is_ours = isinstance(pruner, ours.SurrogatePruner)
    # With several objectives, a trial can report only through prunable.
    has_reports = task.pool.n_steps > 1 and (is_ours or not is_front)

    def admit(trial: optuna.Trial) -> None:
        if is_ours and use_gate:
            model = task.model(trial.params) if task.has_models else None
            limits = [SizeConstraint(max_params=max_params)] if max_params else []
            ours.gate(trial, model, task.input_shape, constraints=limits)
        elif max_params:
            excess = task.n_params(trial.params) / max_params - 1
            if hasattr(trial, "set_constraint"):  # Optuna 4 has none.
                trial.set_constraint("size", excess)
            if excess > 0:
                raise optuna.TrialPruned

    def train(attempt: Attempt) -> Generator[float, None, None]:
        """The objective, which yields the cost of each step."""
        task.suggest(trial := attempt.trial)
        params = trial.params
        attempt.answer = answer = task.answer(params)
        attempt.prices = (prices or task.prices)(params) if is_front else ()
        admit(trial)
        trial = ours.prunable(trial) if is_front and is_ours else trial
        task.start(params, answer)
        for step, value in enumerate(answer.values, start=1):
            yield answer.cost / len(answer.values)
            if has_reports:
                trial.report(value, step)
            if step < len(answer.values) and (
                pruner.stops(step, -task.pool.sign * value, attempt.prices)
                if isinstance(pruner, FrontHalving)
                else has_reports and trial.should_prune()
            ):
                task.stop(params, answer)
                raise optuna.TrialPruned

    attempts: list[Attempt] = []
    running: list[tuple[float, int, Generator[float, None, None]]] = []
    now = 0.0
    with time_machine.travel(START, tick=False) as clock:
        while True:
            is_wanted = len(attempts) < n_trials or now * n_workers < budget
            if is_wanted and len(running) < n_workers and len(attempts) < task.max_trials:
                attempts.append(Attempt(trial=study.ask()))
                heapq.heappush(running, (now, len(attempts) - 1, train(attempts[-1])))
                continue
            if not running:
                return attempts
            now, number, steps = heapq.heappop(running)
            clock.move_to(START + now * _SECONDS_PER_RUN)
            attempt = attempts[number]
            attempt.ended = now * n_workers
            try:
                cost = next(steps)
            except optuna.TrialPruned:
                study.tell(attempt.trial, state=TrialState.PRUNED)
            except StopIteration:
                study.tell(attempt.trial, [attempt.answer.result, *attempt.prices])
                attempt.is_finished = True
            else:
                attempt.cost += cost
                heapq.heappush(running, (now + cost, number, steps))
