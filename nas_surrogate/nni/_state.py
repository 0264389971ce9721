"""An experiment's proposals: checked against the limits, decided on, saved and explained."""

from __future__ import annotations

import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nas_surrogate._internal.checks import check_count
from nas_surrogate.decisions.history import read_history
from nas_surrogate.decisions.options import Options, pickled_history
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import Notices, Search, logger
from nas_surrogate.limits.builder import InputShape, ModelBuilder, shape_for
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.limits.feasibility import FeasibilityResult, Miss, examine, nearest_miss
from nas_surrogate.logs.nni_metrics import plain
from nas_surrogate.logs.nni_store import (
    Mode,
    StoredProposal,
    find_store,
    next_number,
    read_store,
    write_trial,
)
from nas_surrogate.logs.record import Record, decision_text
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.nni._space import FlatSpace, distributions_of
from nas_surrogate.reporting.explanation import decision_table

if TYPE_CHECKING:
    import pandas as pd

# Once some model has fitted, a long run of misses is more likely bad luck than a limit too low.
_PATIENCE_AFTER_A_FIT = 5


class ExperimentState:
    """The proposals that a tuner shares with an assessor, or a filter with a gate.

    Attributes:
        lock: Held while trials are read or changed, since NNI calls from several threads.
        trials: Every proposal in order, whether or not it was trained.
        space: The search space, in the form of NNI's configs.
        options: Those of the assessor or the gate. With None, only the limits have a say.
        sampling: How the proposals are chosen, which tells whether one may be rejected.
        is_resumed: Whether it began with the trials of a trial store.
        builder: That of our tuner, for the core to try out candidates with.
        notices: Faults are logged through it, since raising one would freeze the experiment.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.trials: list[StoredProposal] = []
        self.space: Mapping[str, Any] = {}
        self.mode: Mode | None = None
        self.options: Options | None = None
        self.sampling: Sampling = "blind"
        self.is_resumed = False
        self.builder: ModelBuilder | None = None
        self.notices = Notices()
        self._history: Sequence[TrialLog] = ()
        self._store: Path | None = None
        self._next_number = 0
        self._flat = FlatSpace({})
        self._core: Search | None = None
        self._began: float | None = None
        self._snapshot: dict[str, Any] = {}

    @property
    def core(self) -> Search:
        """What decides. It is made anew when the options, the sampling or the space change."""
        with self.lock:
            if self._core is None:
                self._core = Search(
                    self.options,
                    [sign_of(self.mode)],
                    self.sampling,
                    builder=self.builder and self.builder.through(self._flat.nested),
                    history=self._history,
                    notices=self.notices,
                    lock=self.lock,
                    began=self._began,
                )
                for trial in self.trials:
                    self._core.tell(self.translated(trial))
            return self._core

    @property
    def is_out_of_time(self) -> bool:
        """Whether the time budget is spent."""
        return time.time() >= (self.core.deadline or math.inf)

    def snapshot(self) -> dict[str, Any]:
        """Its form in a pickle. It is always the same dict, so its owners still share it after."""
        with self.lock:
            self._snapshot.clear()
            self._snapshot.update(
                trials=[trial.to_json() for trial in self.trials],
                space=self.space,
                mode=self.mode,
                is_resumed=self.is_resumed,
                store=self._store and str(self._store),
                options=self.options and self.options.arguments(),
                sampling=self.sampling,
                history=pickled_history(self._history),
            )
        return self._snapshot

    @classmethod
    def from_snapshot(cls, snapshot: dict[str, Any]) -> Self:
        """The state that a :meth:`snapshot` stands for, made once for all its owners."""
        if "loaded" not in snapshot:
            snapshot["loaded"] = cls()
            snapshot["loaded"]._load(snapshot)
        state: Self = snapshot["loaded"]
        return state

    def numbered(self, numbers: Iterable[int]) -> list[StoredProposal]:
        """The trials with these numbers."""
        by_number = {trial.number: trial for trial in self.trials}
        return [by_number[number] for number in numbers]

    def keep_in(self, store: Path) -> None:
        """Go on from what this folder holds, and save there. Until then, nothing is written."""
        trials, problems = read_store(store)
        for problem in problems:
            logger.warning(problem)
        self._store, self.is_resumed = store, bool(trials)
        self.restore(trials or self.trials)

    def restore(self, trials: Iterable[StoredProposal]) -> None:
        """Start from the trials of an earlier run."""
        self.trials = list(trials)
        first_free = next_number(self._store) if self._store else 0
        self._next_number = max([first_free, *(trial.number + 1 for trial in self.trials)])
        self._refresh()
        if not self.is_resumed:
            for trial in self.trials:
                self._write(trial)

    def set_space(self, space: Mapping[str, Any]) -> None:
        """Use this search space for the coming trials, and for earlier ones that had none."""
        with self.lock:
            is_new, self.space = space != self.space, space
            if is_new:
                self._refresh()

    def decide_by(self, mode: Mode, options: Options) -> None:
        """From now on the model has a say, and not only the limits."""
        if self.sampling == "ours":
            self._check_mode(mode)
        self.mode, self.options = mode, options
        self._drop_core()

    def sample_by(self, sampling: Sampling) -> None:
        """Note how the coming proposals are chosen."""
        with self.lock:
            self.sampling = sampling
            self._drop_core()

    def propose_by(self, mode: Mode, history: Sequence[TrialLog]) -> None:
        """From now on the model chooses the proposals, with the assessor's options if any."""
        self._check_mode(mode)
        self.sampling, self._history = "ours", history
        self.decide_by(mode, self.options or Options())

    def add(self, parameters: Mapping[str, Any]) -> StoredProposal:
        """A new trial, which counts once it is saved."""
        with self.lock:
            trial = StoredProposal(number=self._next_number, parameters=plain(parameters))
            trial.started = time.time()
            self._find_distributions(trial)
            self._next_number += 1
            self.trials.append(trial)
        return trial

    def propose(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """The next candidate's flat parameters."""
        return self.core.propose(rng, self._next_number, {}, self._flat.distributions).params

    def decide(self, trial: StoredProposal, outcome: str, reason: str) -> None:
        """Record and save a decision that is not the core's."""
        self._keep(trial, trial.record, decision_text(outcome, reason))

    def gate(
        self, trial: StoredProposal, found: FeasibilityResult, *, asks_model: bool
    ) -> FeasibilityResult:
        """Put a proposal to the core's gate, and save the outcome."""
        return self.core.gate(
            self.translated(trial),
            found,
            lambda decided: self._keep(trial, decided.record, decided.decision),
            asks_model=asks_model,
        )

    def should_stop(self, trial: StoredProposal) -> bool:
        """Judge and save a trial whose curve has grown."""
        # Reports keep coming until NNI has ended the process. The first reason is the cause.
        if trial.state == "running" and trial.outcome != "stopped":
            self.core.tell(told := self.translated(trial))
            _, decided = self.core.stop(told)
            self._keep(trial, decided.record, decided.decision)
        else:
            self.save(trial)
        return trial.outcome == "stopped" and trial.state != "complete"

    def end(self, trial: StoredProposal, *, success: bool) -> None:
        """Note that a trial is over. NNI may say so more than once, and before its last reports."""
        with self.lock:
            success = success or trial.result is not None
            if trial.state == "running" and trial.started is not None and trial.seconds is None:
                trial.seconds = max(time.time() - trial.started, 0.0)
            if trial.outcome != "stopped":
                trial.state = "complete" if success else "failed"
            else:
                # A quick trial may finish before it is killed, and a killed one may exit with 0.
                n_steps = self.core.policy.model.timeline.n_steps if self.options else None
                is_whole = success and n_steps is not None and len(trial.curve) >= n_steps
                trial.state = "complete" if is_whole else "pruned"
            self.save(trial)

    def save(self, trial: StoredProposal) -> None:
        """Let the decision core and the trial store know how the trial stands."""
        with self.lock:
            trial.optimize_mode = self.mode
            if self._core is not None:
                with self.notices.surviving("learn from a trial"):
                    self._core.tell(self.translated(trial))
            self._write(trial)

    def timed(self) -> list[Record]:
        """The records of the proposals that were timed, in this run or an earlier one."""
        with self.lock:
            return [trial.record for trial in self.trials if trial.record.timings]

    def mention_untrained(self) -> None:
        """For a search that has run out of proposals, since none of the rejected will return."""
        if count := sum(trial.outcome == "rejected" for trial in self.trials):
            self.notices.once(
                "untrained",
                f"The search ends with trials to spare, and {count} feasible proposals stay "
                "untrained, as they were unpromising. To train them all, set max_reject_rate=0.",
            )

    def _drop_core(self) -> None:
        self._began, self._core = self._core.began if self._core else self._began, None

    def _check_mode(self, mode: Mode) -> None:
        if self.mode not in (None, mode):
            raise ValueError(
                f"The tuner and the assessor share one model, but one is set to {self.mode} and "
                f"the other to {mode}. Give both the same optimize_mode."
            )

    def translated(self, trial: StoredProposal) -> LoggedTrial:
        """The trial as the core knows it."""
        # What the space does not vary, such as an option's constants, cannot be proposed.
        return self._flat.rename(trial.as_logged(), keeps_others=self.sampling != "ours")

    def _keep(self, trial: StoredProposal, record: Record, decision: str) -> None:
        with self.lock:
            is_new, trial.record, trial.decision = decision != trial.decision, record, decision
            if trial.is_turned_away:
                trial.state = "failed" if trial.outcome == "broken" else "pruned"
            self.save(trial)
        if is_new and trial.outcome != "passed":
            name = f"Trial {trial.trial_id}" if trial.trial_id else f"Proposal {trial.number}"
            logger.info("%s %s", name, decision)

    def _write(self, trial: StoredProposal) -> None:
        if self._store is not None:
            with self.notices.surviving(f"save a decision in {self._store}"):
                write_trial(self._store, trial)

    def _load(self, snapshot: Mapping[str, Any]) -> None:
        self.space, self.mode = snapshot["space"], snapshot["mode"]
        self.sampling, self._history = snapshot["sampling"], read_history(snapshot["history"])
        if snapshot["options"] is not None:
            self.options = Options.from_pickle(snapshot["options"])
        self.restore(map(StoredProposal.from_json, snapshot["trials"]))
        # Only now, as the store may have moved on since.
        self._store = Path(snapshot["store"]) if snapshot["store"] else None
        self.is_resumed = snapshot["is_resumed"]

    def _refresh(self) -> None:
        for trial in self.trials:
            if not trial.distributions:
                self._find_distributions(trial)
        self._drop_core()
        with self.notices.surviving("place the parameters in the search space"):
            self._flat = FlatSpace(self.space)

    def _find_distributions(self, trial: StoredProposal) -> None:
        with self.notices.surviving("place the parameters in the search space"):
            trial.distributions = distributions_of(self.space, trial.parameters)


class KeepsState:
    """Our tuners, the assessor and the links."""

    _state: ExperimentState


class ConstraintChecker:
    """Builds each proposed model, checks it against the limits, and knows when to give up.

    Attributes:
        futile: The proposals that were infeasible or broken since the last that was neither.
        has_built: Whether any model could be built and run.
        has_passed: Whether any met the limits.
        n_expected: So many futile proposals in a row would say nothing about the others.
    """

    def __init__(
        self,
        constraints: Sequence[Constraint],
        input_shape: InputShape,
        max_infeasible: int,
    ) -> None:
        self.constraints = constraints
        self._input_shape = input_shape
        self._max_infeasible = check_count("max_infeasible", max_infeasible)
        self.futile: list[StoredProposal] = []
        self.has_built = False
        self.has_passed = False
        self.n_expected = 0

    def snapshot(self) -> dict[str, Any]:
        """Its form in a pickle."""
        return {**vars(self), "futile": [trial.number for trial in self.futile]}

    @classmethod
    def from_snapshot(cls, snapshot: Mapping[str, Any], state: ExperimentState) -> Self:
        """The inverse of :meth:`snapshot`."""
        checker = cls.__new__(cls)
        vars(checker).update(snapshot, futile=state.numbered(snapshot["futile"]))
        return checker

    def builder(self, build_model: Callable[[Any], Any] | None) -> ModelBuilder | None:
        """What tries out candidates against the same limits, and records nothing."""
        return ModelBuilder.of(build_model, self._input_shape, self.constraints)

    @property
    def is_hopeless(self) -> bool:
        """Whether so many proposals in a row were futile that the search should end."""
        factor = _PATIENCE_AFTER_A_FIT if self.has_passed else 1
        return len(self.futile) >= self.n_expected + factor * self._max_infeasible

    def recall(self, trials: Sequence[StoredProposal]) -> None:
        """Go on from an earlier run. A resumed tuner may propose all its misses again, in a row."""
        n_futile = sum(trial.outcome in ("infeasible", "broken") for trial in trials)
        self.has_passed, self.n_expected = n_futile < len(trials), n_futile

    def admits(
        self,
        state: ExperimentState,
        trial: StoredProposal,
        build: Callable[[], Any],
        *,
        asks_model: bool,
    ) -> bool:
        """Examine the proposal's model, and record the outcome.

        With ``asks_model``, it may also be rejected for low promise.
        """
        try:
            model, found = build(), FeasibilityResult()
            if model is not None or self.constraints:
                shape = shape_for(self._input_shape, trial.parameters)
                limits = self.constraints
                found = examine(model, shape, limits, timing="later", measured=state.timed)
            if caution := found.caution(model):
                state.notices.once("features", caution)
            found = state.gate(trial, found, asks_model=asks_model)
        except Exception as error:
            reason = f"its model cannot be built or run: {type(error).__name__}: {error}"
            state.notices.once("broken", f"Proposal {trial.number} is skipped, as {reason}")
            state.decide(trial, "broken", reason.rstrip("."))
        else:
            self.has_built = True
            patience = self.n_expected + self._max_infeasible
            state.core.insist_on_checks(state.translated(trial), found, patience)
        if trial.outcome in ("infeasible", "broken"):
            self.futile.append(trial)
        else:
            self.has_passed, self.futile = True, []
        return not trial.is_turned_away

    def why_it_stops(self) -> str:
        """The message for a search that has only futile proposals left."""
        misses = [
            Miss(
                f"proposal {e.number}, {e.parameters}", max(e.record.violations.values()), e.reason
            )
            for e in self.futile
            if e.outcome == "infeasible"
        ]
        start = f"The search stops, as {len(self.futile)} proposals in a row"
        if not misses:
            return f"{start} were broken. For the last, {self.futile[-1].reason}"
        broken = " or were broken" if len(misses) < len(self.futile) else ""
        return f"{start} broke a limit{broken}. {nearest_miss(misses)}"


def sign_of(mode: Mode | None) -> int:
    """What turns a value into one where greater is better."""
    return -1 if mode == "minimize" else 1


def explain(experiment: Any) -> pd.DataFrame:
    """A row per proposal, with what was predicted, what was decided and why.

    Args:
        experiment: An experiment's folder, running or not, or an ``Experiment``. Outside an
            experiment, the assessor, tuner, filter or gate itself.

    Returns:
        The columns of ``nas_surrogate.optuna.explain``, then ``trial_id``, NNI's name for the
        trial if it is known, and ``parameters``. A ``decision`` may also be ``broken``, for a
        model that could not be built or run.
    """
    if isinstance(experiment, KeepsState):
        state = experiment._state
    else:
        state = ExperimentState()
        state.trials = _stored(experiment)
    with state.lock:
        stored = list(state.trials)
        trials = [trial.as_logged() for trial in stored]
    table = decision_table(trials, sign_of(stored[-1].optimize_mode if stored else None))
    table["trial_id"] = [trial.trial_id for trial in stored]
    table["parameters"] = np.array([dict(trial.parameters) for trial in stored], dtype=object)
    return table


def folder_of(experiment: Any) -> Path:
    """Where NNI keeps an ``Experiment``."""
    return Path(experiment.config.canonical_copy().experiment_working_directory, experiment.id)


def _stored(experiment: Any) -> list[StoredProposal]:
    if isinstance(experiment, str | os.PathLike):
        folder = Path(experiment).expanduser()
    elif hasattr(experiment, "config") and hasattr(experiment, "id"):
        folder = folder_of(experiment)
    else:
        raise TypeError(
            "explain needs an experiment's folder, an Experiment, or one of our NNI classes, "
            f"but got {experiment!r:.80}."
        )
    if (store := find_store(folder)) is None:
        raise ValueError(
            f"{folder} holds no decisions of nas-surrogate. Give the folder of an experiment that "
            "used it, such as ~/nni-experiments/ID."
        )
    trials, problems = read_store(store)
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return trials
