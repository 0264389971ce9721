"""What our tuner and our assessor share inside NNI's dispatcher, which builds them apart."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

from nas_surrogate.logs import nni_log
from nas_surrogate.logs.nni_metrics import DEFAULT, MetricMetadata, plain, sample_of, value_of
from nas_surrogate.logs.nni_store import STORE, StoredProposal
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.nni._space import n_points
from nas_surrogate.nni._state import ExperimentState


class DispatcherState(ExperimentState):
    """One run of an experiment, which also knows which proposal each of NNI's ids stands for.

    Args:
        checkpoints: The experiment's folder for checkpoints, or None outside an experiment.

    Attributes:
        proposals: What the tuner sent out in this run, by NNI's parameter id.
    """

    def __init__(self, checkpoints: str | None = None) -> None:
        super().__init__()
        if checkpoints:
            self.keep_in(Path(checkpoints, STORE))
        self.proposals: dict[int, StoredProposal] = {}
        self._by_id = {t.trial_id: t for t in self.trials if t.trial_id is not None}
        self._interrupted = [trial for trial in self.trials if trial.state == "running"]
        self._roles: set[str] = set()
        self._database: Path | None = None
        self._last_row = 0
        self._last_end = time.time()
        if checkpoints and (path := Path(checkpoints).parent / nni_log.DATABASE).is_file():
            self._database = path
            with suppress(ValueError):  # Ids recur after a resume, so earlier metrics are not ours.
                self._last_row = nni_log.reporters(path, 0)[0]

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

    def snapshot(self) -> dict[str, Any]:
        """Its form in a pickle, with trials by their numbers."""
        with self.lock:
            snapshot = super().snapshot()
            snapshot.update(
                proposals={key: trial.number for key, trial in self.proposals.items()},
                trial_ids={key: trial.number for key, trial in self._by_id.items()},
                interrupted=[trial.number for trial in self._interrupted],
                roles=sorted(self._roles),
                database=self._database and str(self._database),
            )
        return snapshot

    @property
    def code_folder(self) -> Path | None:
        """The experiment's ``trialCodeDirectory``. The dispatcher itself runs in its log folder."""
        folder = self._config().get("trialCodeDirectory")
        return Path(folder) if folder else None

    @property
    def length(self) -> float:
        """The most trials that the config allows, and that its search space holds."""
        config = self._config()
        space, n_trials = config.get("searchSpace"), config.get("maxTrialNumber")
        return min(n_trials or math.inf, n_points(space) if space else math.inf)

    def locate(self, name: Any) -> Any:
        """A relative path from the config as the trial would see it. Anything else is unchanged."""
        folder = self.code_folder if isinstance(name, str | os.PathLike) else None
        return folder / name if folder and (folder / name).is_file() else name

    def locate_history(self, history: Any) -> Any:
        """The same for earlier searches, which may be several, and may be folders."""
        if isinstance(history, list | tuple):
            return [self.locate_history(one) for one in history]
        folder = self.code_folder if isinstance(history, str | os.PathLike) else None
        return folder / history if folder and os.path.exists(folder / history) else history

    def trial(self, trial_id: str, metadata: MetricMetadata | None = None) -> StoredProposal:
        """The proposal that a trial runs if it came from our tuner, or else a new stored trial."""
        if trial_id not in self._by_id:
            self._catch_up()
        if trial_id in self._by_id:
            return self._by_id[trial_id]
        trial = self._proposal_behind(trial_id, metadata)
        if trial is None:
            if metadata and not self.proposals:
                self.set_space(self._config().get("searchSpace") or self.space)
            trial = self.add(metadata.parameters if metadata else {})
            trial.started = self._last_end  # It has trained for a while, since a place was free.
        self.name(trial, trial_id)
        return trial

    def name(self, trial: StoredProposal, trial_id: str) -> None:
        """Note which trial runs a proposal."""
        trial.trial_id, self._by_id[trial_id] = trial_id, trial
        if self._database is not None:
            with suppress(ValueError):
                trial.started = nni_log.started_at(self._database, trial_id) or trial.started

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
        """Take the proposals' curves from NNI's database, if no assessor of ours hears them."""
        if self._database is None or self.options is None or "assessor" in self._roles:
            return
        with self.lock, self.notices.surviving("read the experiment's database"):
            self._last_row, reporters = nni_log.reporters(self._database, self._last_row)
            for trial_id, parameter_id in reporters.items():
                if parameter_id is not None and (trial := self.proposals.get(parameter_id)):
                    self.name(trial, trial_id)
                    trial.curve = nni_log.read_curve(self._database, trial_id)
                    self.save(trial)

    def end(self, trial: StoredProposal, *, success: bool) -> None:
        """As in the base class. To a tuner, NNI shows a trial that another stopped as failed."""
        is_doubtful = self.sampling == "ours" and not success and trial.state == "running"
        if is_doubtful and self._database and trial.trial_id and trial.outcome != "stopped":
            with self.notices.surviving("read the experiment's database"):
                if nni_log.was_stopped(self._database, trial.trial_id):
                    self.decide(trial, "stopped", "another assessor or the user cancelled it")
        self._last_end = time.time()
        super().end(trial, success=success)

    def received_id(self, submitted_id: int) -> int:
        """The parameters that a trial ran with. NNI reports its end under those it was sent for."""
        if self._database is not None and submitted_id is not None:
            return nni_log.received_id(self._database, submitted_id)
        return submitted_id

    def _catch_up(self) -> None:
        """Read in NNI's database how the trials went that a stop cut short and a resume reran."""
        if self._database is None or not self._interrupted:
            return
        with self.notices.surviving("read the experiment's database"):
            logged, _ = nni_log.read_trials(self._database, ends_at_result=True)
            waiting, self._interrupted = self._interrupted, []
            known = {name for name, trial in self._by_id.items() if trial not in waiting}
            for job in (job for job in logged if job.name not in known):
                if (trial := self._match(job.name, job.nested_params or {}, waiting)) is not None:
                    waiting.remove(trial)
                    self.name(trial, job.name)
                    if job.state == "running":
                        self._interrupted.append(trial)
                    else:
                        self._settle(trial, job)

    def _match(
        self, trial_id: str, parameters: Mapping[str, Any], trials: Sequence[StoredProposal]
    ) -> StoredProposal | None:
        """By parameters first: a trial that NNI gave another's is run again with its own."""
        alike = [t for t in trials if t.parameters and t.parameters == parameters]
        # Only a tuner is sure to know the parameters as NNI does.
        unsure = [t for t in trials if not (t.parameters and "tuner" in self._roles)]
        return next(iter(alike + [t for t in unsure if t.trial_id == trial_id]), None)

    def _settle(self, trial: StoredProposal, job: LoggedTrial) -> None:
        # With a step missing, the rest would pass for a shorter run.
        is_whole = len(job.curve) == max(job.curve, default=0)
        trial.curve = list(job.curve.values()) if is_whole else []
        trial.result, trial.seconds = job.results.get(DEFAULT), job.seconds
        self.end(trial, success=job.state == "complete")

    def _load(self, snapshot: Mapping[str, Any]) -> None:
        super()._load(snapshot)
        self.proposals, self._by_id = (
            dict(zip(numbers, self.numbered(numbers.values()), strict=True))
            for numbers in (snapshot["proposals"], snapshot["trial_ids"])
        )
        self._interrupted = self.numbered(snapshot["interrupted"])
        self._roles = set(snapshot["roles"])
        self._database = Path(snapshot["database"]) if snapshot["database"] else None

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
        if self._database is not None:
            with suppress(ValueError):
                return nni_log.read_config(self._database)[1]
        return {}


_open: WeakValueDictionary[str, DispatcherState] = WeakValueDictionary()
