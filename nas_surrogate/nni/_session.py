"""What our tuner and our assessor share inside NNI's dispatcher, which builds them apart."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

from nas_surrogate.nni._search import Search
from nas_surrogate.nni._space import n_points
from nas_surrogate.refitting.sources import nni_database
from nas_surrogate.refitting.sources.nni_ledger import LEDGER, Entry
from nas_surrogate.refitting.sources.nni_metrics import Cargo, plain, sample_of, value_of


class Session:
    """One run of an experiment, from its start or its resumption.

    Args:
        checkpoints: The experiment's folder for checkpoints, or None outside an experiment.

    Attributes:
        proposals: What the tuner sent out in this run, by NNI's parameter id.
    """

    def __init__(self, checkpoints: str | None) -> None:
        self.search = Search(None if checkpoints is None else Path(checkpoints, LEDGER))
        self.proposals: dict[int, Entry] = {}
        self._trials = {e.trial_id: e for e in self.search.entries if e.trial_id is not None}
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
    def n_planned(self) -> int | None:
        """How many trials the experiment is going to run, if its config settles that."""
        config = self._config()
        if not config.get("maxTrialNumber") or config.get("maxExperimentDuration"):
            return None
        return int(min(config["maxTrialNumber"], n_points(config.get("searchSpace") or {})))

    def locate(self, name: Any) -> Any:
        """A relative path from the config as the trial would see it. Anything else is unchanged."""
        folder = self.code_folder if isinstance(name, str | os.PathLike) else None
        return folder / name if folder and (folder / name).is_file() else name

    def trial(self, trial_id: str) -> Entry | None:
        """The entry of a trial that has been heard from."""
        return self._trials.get(trial_id)

    def meet(self, trial_id: str, cargo: Cargo | None) -> Entry:
        """The entry for a trial's first report: the tuner's, if it came from our tuner."""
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
                entry.result = value_of(record["value"])
                self.search.end(entry, success=True)
            corrected.append(record)
        return corrected

    def received_id(self, submitted_id: int) -> int:
        """The parameters that a trial ran with. NNI reports its end under those it was sent for."""
        if self._database is not None and submitted_id is not None:
            with suppress(ValueError):
                return nni_database.received_id(self._database, submitted_id)
        return submitted_id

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
