"""What our tuner and our assessor share inside NNI's dispatcher, which builds them apart."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

from nas_surrogate.logs import nni_database
from nas_surrogate.logs.nni_metrics import Cargo, plain, sample_of, value_of
from nas_surrogate.logs.nni_store import LEDGER, Entry
from nas_surrogate.nni._search import Search
from nas_surrogate.nni._space import n_points


def curve_of(metrics: Sequence[Any]) -> list[float]:
    """Their values, or none if one lacks a value: the rest would pass for a shorter run."""
    values = [value for metric in metrics if (value := value_of(metric)) is not None]
    return values if len(values) == len(metrics) else []


class Session:
    """One run of an experiment, from its start or its resumption.

    Args:
        checkpoints: The experiment's folder for checkpoints, or None outside an experiment.

    Attributes:
        proposals: What the tuner sent out in this run, by NNI's parameter id.
    """

    def __init__(self, checkpoints: str | None) -> None:
        self.search = Search()
        if checkpoints:
            self.search.keep_in(Path(checkpoints, LEDGER))
        self.proposals: dict[int, Entry] = {}
        self._trials = {e.trial_id: e for e in self.search.entries if e.trial_id is not None}
        self._interrupted = [entry for entry in self.search.entries if entry.state == "running"]
        self._roles: set[str] = set()
        self._database: Path | None = None
        if checkpoints and (path := Path(checkpoints).parent / nni_database.DATABASE).is_file():
            self._database = path

    @classmethod
    def join(cls, checkpoints: str | None, role: Literal["tuner", "assessor"]) -> Session:
        """The session that the other of the two has opened, or else a new one."""
        session = _open.get(checkpoints) if checkpoints else None
        if session is None or role in session._roles:
            session = cls(checkpoints)
            if checkpoints:
                _open[checkpoints] = session
        session._roles.add(role)
        return session

    @property
    def code_folder(self) -> Path | None:
        """The experiment's ``trialCodeDirectory``. The dispatcher itself runs in its log folder."""
        folder = self._config().get("trialCodeDirectory")
        return Path(folder) if folder else None

    @property
    def length(self) -> tuple[float, bool]:
        """The most trials that the config allows, and whether the experiment will run so many."""
        config = self._config()
        space, n_trials = config.get("searchSpace"), config.get("maxTrialNumber")
        most = min(n_trials or math.inf, n_points(space) if space else math.inf)
        return most, bool(n_trials) and not config.get("maxExperimentDuration")

    def locate(self, name: Any) -> Any:
        """A relative path from the config as the trial would see it. Anything else is unchanged."""
        folder = self.code_folder if isinstance(name, str | os.PathLike) else None
        return folder / name if folder and (folder / name).is_file() else name

    def trial(self, trial_id: str, cargo: Cargo | None = None) -> Entry:
        """A trial's entry: the tuner's if it came from our tuner, or else one of its own."""
        if trial_id not in self._trials:
            self._catch_up()
        entry = self._trials.get(trial_id)
        if entry is not None:
            return entry
        entry = self._proposal_behind(trial_id, cargo)
        if entry is None:
            if cargo and not self.proposals:
                self.search.space = self._config().get("searchSpace") or self.search.space
            entry = self.search.add(cargo.parameters if cargo else {})
        self.name(entry, trial_id)
        return entry

    def name(self, entry: Entry, trial_id: str) -> None:
        """Note which trial runs an entry."""
        entry.trial_id, self._trials[trial_id] = trial_id, entry

    def take_in(self, records: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Learn the imported results that are news. Returns them with their true parameters."""
        self._catch_up()
        unmatched = [entry for entry in self.search.entries if not entry.is_turned_away]
        corrected = []
        for record in records:
            entry = self._trials.get(record.get("trialJobId", ""))
            if entry is not None and entry.parameters:
                record = {**record, "parameter": entry.parameters}
            parameters = plain(sample_of(record["parameter"]))
            entry = entry or next((e for e in unmatched if e.parameters == parameters), None)
            if entry in unmatched:
                unmatched.remove(entry)
            entry = entry or self.search.add(parameters)
            if entry.state == "running":
                # The reports that were heard of it would pass for a short, finished run.
                entry.curve, entry.result = [], value_of(record["value"])
                self.search.end(entry, success=True)
            corrected.append(record)
        return corrected

    def received_id(self, submitted_id: int) -> int:
        """The parameters that a trial ran with. NNI reports its end under those it was sent for."""
        if self._database is not None and submitted_id is not None:
            return nni_database.received_id(self._database, submitted_id)
        return submitted_id

    def _catch_up(self) -> None:
        """Read in NNI's database what its dispatcher does not pass on.

        That is all about a trial that was running at a stop, which a resume runs again, and for
        an assessor, the end of one that never reported. Those count towards ``finish_by``.
        """
        has_deadline = "tuner" not in self._roles and not any(
            entry.state == "complete" for entry in self.search.entries
        )
        if self._database is None or not (self._interrupted or has_deadline):
            return
        with self.search.surviving("read the experiment's database"):
            jobs, waiting = nni_database.read_jobs(self._database), self._interrupted
            known = {name for name, entry in self._trials.items() if entry not in waiting}
            self._interrupted = []
            for job in (job for job in jobs if job.name not in known):
                is_over = job.end is not None or job.final is not None
                if (entry := self._entry_of(job, waiting)) is not None:
                    waiting.remove(entry)
                    self.name(entry, job.name)
                    if is_over:
                        self._settle(entry, job)
                    else:
                        self._interrupted.append(entry)
                elif has_deadline and is_over and not job.reports:
                    self.name(entry := self.search.add(job.parameters), job.name)
                    self._settle(entry, job)

    def _entry_of(self, job: nni_database.Job, entries: Sequence[Entry]) -> Entry | None:
        """By parameters first: a trial that NNI gave another's is run again with its own."""
        alike = [e for e in entries if e.parameters and e.parameters == job.parameters]
        # Only a tuner is sure to know the parameters as NNI does.
        unsure = [e for e in entries if not (e.parameters and "tuner" in self._roles)]
        return next(iter(alike + [e for e in unsure if e.trial_id == job.name]), None)

    def _settle(self, entry: Entry, job: nni_database.Job) -> None:
        entry.curve = curve_of([metric for _, metric in sorted(job.reports.items())])
        entry.result = value_of(job.final)
        self.search.end(entry, success=job.end == "SUCCEEDED")

    def _proposal_behind(self, trial_id: str, cargo: Cargo | None) -> Entry | None:
        if self._database is not None and self.proposals:
            with suppress(ValueError):
                parameter_id = nni_database.reported_id(self._database, trial_id)
                return None if parameter_id is None else self.proposals.get(parameter_id)
        waiting = [e for e in self.proposals.values() if e.state == "running" and not e.trial_id]
        if cargo and cargo.parameters:
            return next((e for e in waiting if e.parameters == plain(cargo.parameters)), None)
        return waiting[0] if len(waiting) == 1 else None

    def _config(self) -> Mapping[str, Any]:
        if self._database is not None:
            with suppress(ValueError):
                return nni_database.read_config(self._database)[1]
        return {}


_open: WeakValueDictionary[str, Session] = WeakValueDictionary()
