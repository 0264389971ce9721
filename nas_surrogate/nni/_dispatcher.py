"""What our tuner and our assessor share inside NNI's dispatcher, which builds them apart."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

from nas_surrogate.logs import nni_log
from nas_surrogate.logs.nni_metrics import DEFAULT, MetricMetadata, plain, sample_of, value_of
from nas_surrogate.logs.nni_store import STORE, StoredProposal
from nas_surrogate.logs.record import decision_text
from nas_surrogate.nni._space import SearchSpace
from nas_surrogate.nni._state import ExperimentState, KeepsState

_T = TypeVar("_T")


class DispatcherState(ExperimentState):
    """One run of an experiment, which also knows which proposal each of NNI's ids stands for.

    Args:
        checkpoints: The experiment's folder for checkpoints, or None outside an experiment.
    """

    def __init__(self, checkpoints: str | None = None) -> None:
        super().__init__()
        self._by_id: dict[str, StoredProposal] = {}
        self._roles: set[str] = set()
        self._database: Path | None = None
        if checkpoints:
            self.keep_in(Path(checkpoints, STORE))
            path = Path(checkpoints).parent / nni_log.DATABASE
            self._database = path if path.is_file() else None
        self._interrupted = [trial for trial in self.trials if trial.state == "running"]
        self._last_end = time.time()
        # Ids recur after a resume, so earlier metrics are not ours.
        self._last_row, _ = self._read(nni_log.reporters, 0) or (0, {})

    @classmethod
    def join(cls, checkpoints: str | None, role: Literal["tuner", "assessor"]) -> DispatcherState:
        """The state that the other of the two has opened, or else a new one."""
        state = _open.get(checkpoints) if checkpoints else None
        if state is None or role in state._roles:
            state = cls(checkpoints)
            if checkpoints:
                _open[checkpoints] = state
        state._roles.add(role)
        return state

    def restore(self, trials: Iterable[StoredProposal]) -> None:
        """As in the base class, with NNI's names for them."""
        super().restore(trials)
        self._by_id = {trial.trial_id: trial for trial in self.trials if trial.trial_id}

    @property
    def code_folder(self) -> Path | None:
        """The experiment's ``trialCodeDirectory``. The dispatcher itself runs in its log folder."""
        folder = self._config().get("trialCodeDirectory")
        return Path(folder) if folder else None

    @property
    def length(self) -> float:
        """The most trials that the config allows, and that its search space holds."""
        config = self._config()
        n_points = SearchSpace(config.get("searchSpace")).n_points
        return min(config.get("maxTrialNumber") or math.inf, n_points)

    def locate(self, name: Any, exists: Callable[[Path], bool] = os.path.isfile) -> Any:
        """Relative paths from the config as the trial would see them. The rest is unchanged."""
        if isinstance(name, list | tuple):
            return [self.locate(one, exists) for one in name]
        folder = self.code_folder if isinstance(name, str | os.PathLike) else None
        return folder / name if folder and exists(folder / name) else name

    def trial(self, trial_id: str, metadata: MetricMetadata | None = None) -> StoredProposal:
        """The proposal that a trial runs if it came from our tuner, or else a new stored trial."""
        if trial_id not in self._by_id:
            self._catch_up()
        if trial_id in self._by_id:
            return self._by_id[trial_id]
        trial = self._proposal_behind(trial_id, metadata)
        if trial is None:
            space = metadata and not self.proposals and self._config().get("searchSpace")
            if space and space != self.space.given:
                self.configure(space=space)
            trial = self.add(metadata.parameters if metadata else {})
            trial.started = self._last_end  # It has trained for a while, since a place was free.
        self.name(trial, trial_id)
        return trial

    def name(self, trial: StoredProposal, trial_id: str) -> None:
        """Note which trial runs a proposal."""
        trial.trial_id, self._by_id[trial_id] = trial_id, trial
        trial.started = self._read(nni_log.started_at, trial_id) or trial.started

    def take_in(self, records: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Learn the imported results that are news. Returns them with their true parameters."""
        self._catch_up()
        unmatched = [trial for trial in self.trials if not trial.is_turned_away]
        corrected = []
        for record in records:
            trial = self._by_id.get(record.get("trialJobId", ""))
            if trial is not None and trial.parameters:
                record = {**record, "parameter": trial.parameters}
            parameters = plain(sample_of(record["parameter"]))
            trial = trial or next((t for t in unmatched if t.parameters == parameters), None)
            if trial in unmatched:
                unmatched.remove(trial)
            trial = trial or self.add(parameters)
            if trial.state == "running":
                # The reports that were heard of it would pass for a short, finished run.
                trial.curve, trial.result, trial.started = [], value_of(record["value"]), None
                self.end(trial, success=True)
            corrected.append(record)
        return corrected

    def read_reports(self) -> None:
        """Take our proposals' curves from NNI's database, if no assessor of ours hears them."""
        if self.core.sampling != "ours" or "assessor" in self._roles:
            return
        with self.lock:
            found = self._read(nni_log.reporters, self._last_row)
            self._last_row, reporters = found or (self._last_row, {})
            for trial_id, parameter_id in reporters.items():
                if parameter_id is not None and (trial := self.proposals.get(parameter_id)):
                    self.name(trial, trial_id)
                    trial.curve = self._read(nni_log.read_curve, trial_id) or trial.curve
                    self.save(trial)

    def end(self, trial: StoredProposal, *, success: bool) -> None:
        """As in the base class. To a tuner, NNI shows a trial that another stopped as failed."""
        is_doubtful = self.core.sampling == "ours" and not success and trial.state == "running"
        is_doubtful = is_doubtful and trial.outcome != "stopped"
        if is_doubtful and self._read(nni_log.was_stopped, trial.trial_id):
            reason = "another assessor or the user cancelled it"
            self.decide(trial, decision_text("stopped", reason))
        self._last_end = time.time()
        super().end(trial, success=success)

    def received_id(self, submitted_id: int) -> int:
        """The parameters that a trial ran with. NNI reports its end under those it was sent for."""
        found = None if submitted_id is None else self._read(nni_log.received_id, submitted_id)
        return submitted_id if found is None else found

    def _catch_up(self) -> None:
        """Read in NNI's database how the trials went that a stop cut short and a resume reran."""
        read = functools.partial(nni_log.read_trials, ends_at_result=True)
        if not self._interrupted or not (found := self._read(read)):
            return
        waiting, self._interrupted = self._interrupted, []
        known = {name for name, trial in self._by_id.items() if trial not in waiting}
        for job in (job for job in found[0] if job.name not in known):
            # By parameters first: a trial that NNI gave another's is run again with its own.
            alike = [t for t in waiting if t.parameters and t.parameters == job.nested_params]
            # Only a tuner is sure to know the parameters as NNI does.
            unsure = [t for t in waiting if not (t.parameters and "tuner" in self._roles)]
            if not (matches := alike + [t for t in unsure if t.trial_id == job.name]):
                continue
            waiting.remove(trial := matches[0])
            self.name(trial, job.name)
            if job.state == "running":
                self._interrupted.append(trial)
                continue
            # With a step missing, the rest would pass for a shorter run.
            is_whole = len(job.curve) == max(job.curve, default=0)
            trial.curve = list(job.curve.values()) if is_whole else []
            trial.result, trial.seconds = job.results.get(DEFAULT), job.seconds
            self.end(trial, success=job.state == "complete")

    def _proposal_behind(
        self, trial_id: str, metadata: MetricMetadata | None
    ) -> StoredProposal | None:
        if self._database is not None and self.proposals:
            with suppress(ValueError):
                parameter_id = nni_log.reported_id(self._database, trial_id)
                return None if parameter_id is None else self.proposals.get(parameter_id)
        waiting = [t for t in self.proposals.values() if t.state == "running" and not t.trial_id]
        if metadata and metadata.parameters:
            return next((t for t in waiting if t.parameters == plain(metadata.parameters)), None)
        return waiting[0] if len(waiting) == 1 else None

    def _config(self) -> Mapping[str, Any]:
        return found[1] if (found := self._read(nni_log.read_config)) else {}

    def _read(self, reader: Callable[..., _T], *arguments: object) -> _T | None:
        """What it finds in NNI's database. None outside an experiment, or if that fails."""
        with self.notices.surviving("read the experiment's database"):
            return reader(self._database, *arguments) if self._database else None
        return None


class InDispatcher(KeepsState):
    """Our tuners and the assessor."""

    _state: DispatcherState
    _kind_of_state = DispatcherState

    def load_checkpoint(self) -> None:
        """Nothing is left to do: the saved decisions were read at the start."""

    def save_checkpoint(self) -> None:
        """Nothing is left to do: each decision was saved as it was made."""


_open: WeakValueDictionary[str, DispatcherState] = WeakValueDictionary()
