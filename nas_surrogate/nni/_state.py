"""An experiment's proposals: decided on by the core, saved, pickled and explained."""

from __future__ import annotations

import copy
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from nas_surrogate.decisions.history import read_history
from nas_surrogate.decisions.options import Options, pickled_history
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import Notices, Search, logger
from nas_surrogate.limits.builder import ModelBuilder
from nas_surrogate.logs.nni_metrics import plain
from nas_surrogate.logs.nni_store import (
    Mode,
    StoredProposal,
    find_store,
    next_number,
    read_store,
    write_trial,
)
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.nni._former import upgraded
from nas_surrogate.nni._space import SearchSpace
from nas_surrogate.reporting.explanation import decision_table

if TYPE_CHECKING:
    import pandas as pd


class ExperimentState:
    """The proposals that a tuner shares with an assessor, or a filter with a gate.

    Attributes:
        core: What decides.
        lock: Held while trials are read or changed, since NNI calls from several threads.
        notices: Faults are logged through it, since raising one would freeze the experiment.
        trials: Every proposal in order, whether or not it was trained.
        proposals: What a tuner sent out in this run, by NNI's parameter id.
        builder: That of our tuner, which takes parameters as a trial receives them.
        is_resumed: Whether it began with the trials of a trial store.
    """

    def __init__(self) -> None:
        self.core = Search(Notices())
        self.lock, self.notices = self.core.lock, self.core.notices
        self.trials: list[StoredProposal] = []
        self.proposals: dict[int, StoredProposal] = {}
        self.space = SearchSpace({})
        self.mode: Mode | None = None
        self.builder: ModelBuilder | None = None
        self.is_resumed = False
        self.next_number = 0
        self._store: Path | None = None
        self._snapshot: dict[str, Any] = {}

    def configure(
        self,
        *,
        space: Any = None,
        mode: Mode | None = None,
        options: Options | None = None,
        sampling: Sampling | None = None,
        history: Sequence[TrialLog] = (),
    ) -> None:
        """Change what is given, and tell the core of every trial anew."""
        core = self.core
        if "ours" in (sampling, core.sampling) and mode and self.mode not in (None, mode):
            raise ValueError(
                f"The tuner and the assessor share one model, but one is set to {self.mode} and "
                f"the other to {mode}. Give both the same optimize_mode."
            )
        with self.lock:
            self.space = self.space if space is None else SearchSpace(space)
            self.mode = mode or self.mode
            core.options, core.sampling = options or core.options, sampling or core.sampling
            core.signs, core.history = [sign_of(self.mode)], history or core.history
            core.builder = self.builder and self.builder.through(self.space.nested)
            core.trials = {}
            core.reset()
            for one in self.trials:
                one.distributions = one.distributions or self.space.distributions_of(one.parameters)
                core.tell(self.translated(one))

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
        self.next_number = max([first_free, *(trial.number + 1 for trial in self.trials)])
        self.configure()
        if not self.is_resumed:
            for trial in self.trials:
                self._write(trial)

    def snapshot(self) -> dict[str, Any]:
        """Its form in a pickle, which belongs to no experiment's folder.

        It is always the same dict, so that its owners still share it afterwards.
        """
        with self.lock:
            self._snapshot.clear()
            self._snapshot.update(
                trials=[trial.to_json() for trial in self.trials],
                proposals={key: trial.number for key, trial in self.proposals.items()},
                space=self.space.given,
                mode=self.mode,
                options=self.core.options and self.core.options.arguments(),
                sampling=self.core.sampling,
                history=pickled_history(self.core.history),
            )
        return self._snapshot

    @classmethod
    def from_snapshot(cls, snapshot: dict[str, Any]) -> Self:
        """The state that a :meth:`snapshot` stands for, made once for all its owners."""
        if (state := snapshot.get("loaded")) is None:
            state = snapshot["loaded"] = cls()
            state.configure(
                **{name: snapshot[name] for name in ("space", "mode", "sampling")},
                options=None if (own := snapshot["options"]) is None else Options.from_pickle(own),
                history=read_history(snapshot["history"]),
            )
            state.restore(map(StoredProposal.from_json, snapshot["trials"]))
            sent = snapshot.get("proposals", {})
            state.proposals = dict(zip(sent, state.numbered(sent.values()), strict=True))
        return cast(Self, state)

    def numbered(self, numbers: Iterable[int]) -> list[StoredProposal]:
        """The trials with these numbers."""
        by_number = {trial.number: trial for trial in self.trials}
        return [by_number[number] for number in numbers]

    def translated(self, trial: StoredProposal) -> LoggedTrial:
        """The trial as the core knows it."""
        # What the space does not vary, such as an option's constants, cannot be proposed.
        return self.space.renamed(trial.as_logged(), keeps_others=self.core.sampling != "ours")

    def add(self, parameters: Mapping[str, Any]) -> StoredProposal:
        """A new trial, which counts once it is saved."""
        with self.lock:
            trial = StoredProposal(number=self.next_number, parameters=plain(parameters))
            trial.started = time.time()
            trial.distributions = self.space.distributions_of(trial.parameters)
            self.next_number += 1
            self.trials.append(trial)
        return trial

    def decide(self, trial: StoredProposal, decision: str, record: Record | None = None) -> None:
        """Save a decision, with the facts behind it if they are new."""
        with self.lock:
            is_new, trial.decision = decision != trial.decision, decision
            trial.record = record or trial.record
            if trial.is_turned_away:
                trial.state = "failed" if trial.outcome == "broken" else "pruned"
            self.save(trial)
        if is_new and trial.outcome != "passed":
            name = f"Trial {trial.trial_id}" if trial.trial_id else f"Proposal {trial.number}"
            logger.info("%s %s", name, decision)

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
                n_steps = self.core.policy.model.timeline.n_steps if self.core.options else None
                is_whole = success and n_steps is not None and len(trial.curve) >= n_steps
                trial.state = "complete" if is_whole else "pruned"
            self.save(trial)

    def save(self, trial: StoredProposal) -> None:
        """Let the decision core and the trial store know how the trial stands."""
        with self.lock:
            trial.optimize_mode = self.mode
            with self.notices.surviving("learn from a trial"):
                self.core.tell(self.translated(trial))
            self._write(trial)

    def _write(self, trial: StoredProposal) -> None:
        if self._store is not None:
            with self.notices.surviving(f"save a decision in {self._store}"):
                write_trial(self._store, trial)


class KeepsState:
    """Our tuners, the assessor and the links. Their pickles name no private class."""

    _state: ExperimentState
    _kind_of_state = ExperimentState

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": self._state.snapshot()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = upgraded(pickled)
        vars(self).update(pickled, _state=self._kind_of_state.from_snapshot(pickled["_state"]))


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
        with experiment._state.lock:
            stored = [copy.copy(trial) for trial in experiment._state.trials]
    else:
        stored = _stored(experiment)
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
