"""One experiment's proposals: kept in step with the decision core, and saved as they change."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nas_surrogate.logs.nni_metrics import flatten, plain
from nas_surrogate.logs.nni_store import (
    Entry,
    Mode,
    next_number,
    read_ledger,
    write_entry,
)
from nas_surrogate.logs.record import decision_text
from nas_surrogate.nni._space import position_in
from nas_surrogate.pruning.candidate import Candidate, identity_of
from nas_surrogate.pruning.judge import Judge
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.pruning.trial import Curve, Status, Trial, as_score

_STATUS = {"running": Status.RUNNING, "complete": Status.FINISHED}

logger = logging.getLogger("nas_surrogate")


def sign_of(mode: Mode | None) -> int:
    """What turns a value into one where greater is better."""
    return -1 if mode == "minimize" else 1


class Lock:
    """A reentrant lock whose copy is a new one, so that its owner can be pickled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type[Lock], tuple[()]]:
        return Lock, ()


class Search:
    """The state that a tuner shares with an assessor, or a filter with a gate.

    Attributes:
        lock: Held while entries are read or changed, since NNI calls from several threads.
        space: The search space, in the form of NNI's configs.
        is_resumed: Whether it began with the entries of a ledger.
    """

    def __init__(self) -> None:
        self.lock = Lock()
        self.entries: list[Entry] = []
        self.space: Mapping[str, Any] = {}
        self.mode: Mode | None = None
        self.is_resumed = False
        self._ledger: Path | None = None
        self._next_number = 0
        self._settings: Settings | None = None
        self._judge: Judge | None = None
        self._candidates: dict[int, Candidate] = {}
        self._ended: dict[int, tuple[object, ...]] = {}
        self._logged: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        # These hold hashes, which differ between processes.
        return {**vars(self), "_judge": None, "_candidates": {}}

    def keep_in(self, ledger: Path) -> None:
        """Go on from what this folder holds, and save there. Until then, nothing is written."""
        entries, problems = read_ledger(ledger)
        for problem in problems:
            logger.warning(problem)
        self._ledger, self.is_resumed = ledger, bool(entries)
        self.restore(entries or self.entries)

    def restore(self, entries: Iterable[Entry]) -> None:
        """Start from the entries of an earlier run."""
        self.entries, self._judge, self._candidates = list(entries), None, {}
        first_free = next_number(self._ledger) if self._ledger else 0
        self._next_number = max([first_free, *(entry.number + 1 for entry in self.entries)])
        if not self.is_resumed:
            for entry in self.entries:
                self._write(entry)

    def judge_by(self, settings: Settings, mode: Mode) -> None:
        """From now on the surrogates have a say, and not only the limits."""
        self._settings, self.mode, self._judge = settings, mode, None

    def add(self, parameters: Mapping[str, Any]) -> Entry:
        """A new entry, which counts once it is saved."""
        with self.lock:
            entry = Entry(number=self._next_number, parameters=plain(parameters))
            with self.surviving("place the parameters in the search space"):
                entry.position = position_in(self.space, entry.parameters)
            self._next_number += 1
            self.entries.append(entry)
        return entry

    def decide(self, entry: Entry, outcome: str, reason: str) -> None:
        """Record and save a decision."""
        with self.lock:
            entry.decision = decision_text(outcome, reason, entry.record.forecast)
            if entry.is_turned_away:
                entry.state = "failed" if outcome == "broken" else "pruned"
            self.save(entry)
        if entry.is_turned_away or outcome == "stopped":
            name = f"Trial {entry.trial_id}" if entry.trial_id else f"Proposal {entry.number}"
            logger.info("%s %s", name, entry.decision)

    def gate(self, entry: Entry) -> None:
        """Put a feasible proposal to the surrogates, if they have a say."""
        if self._settings is None:
            return
        with self.lock, self.surviving("judge a proposal, and keeps such proposals"):
            limits = [entry.reason.rstrip(".")] if entry.record.violations else []
            entry.record = dataclasses.replace(
                entry.record, gate="passed", n_gated_params=len(flatten(entry.parameters))
            )
            judge, waiting = self._up_to_date(), self._trial(entry)
            # Its limits were saved before, but it must not yet count among the gated.
            judge.history.update(dataclasses.replace(waiting, gated_as=None))
            forecast = judge.forecast(waiting)
            outcome, reason = judge.gate(waiting)
            entry.record = dataclasses.replace(entry.record, gate=outcome, forecast=forecast)
            self.decide(entry, outcome, "; ".join([reason, *limits]))

    def should_stop(self, entry: Entry) -> bool:
        """Judge and save a trial whose curve has grown."""
        judge, running = self._up_to_date(), self._trial(entry)
        verdict = judge.stop(running) if entry.state != "complete" else None
        # Reports keep coming until NNI has ended the process. The first verdict is the cause.
        is_news = verdict is not None and entry.outcome != "stopped"
        if is_news or (entry.record.gate is None and len(entry.curve) == 1):
            entry.record = dataclasses.replace(entry.record, forecast=judge.forecast(running))
        if verdict is not None and is_news:
            self.decide(entry, *verdict)
        else:
            self.save(entry)
        return verdict is not None

    def end(self, entry: Entry, *, success: bool) -> None:
        """Note that a trial is over. NNI may say so more than once, and before its last reports."""
        with self.lock:
            success = success or entry.result is not None
            if entry.outcome != "stopped":
                entry.state = "complete" if success else "failed"
            else:
                # A quick trial may finish before it is killed, and a killed one may exit with 0.
                n_steps = self._up_to_date().n_steps() if self._settings else None
                is_whole = success and n_steps is not None and len(entry.curve) >= n_steps
                entry.state = "complete" if is_whole else "pruned"
            self.save(entry)

    def save(self, entry: Entry) -> None:
        """Let the judge and the ledger know how the entry stands."""
        with self.lock:
            entry.optimize_mode = self.mode
            with self.surviving("learn from a trial"):
                self._tell_judge(entry)
            self._write(entry)

    def mention_untrained(self) -> None:
        """For a search that has run out of proposals, since none of the rejected will return."""
        if count := sum(entry.outcome == "rejected" for entry in self.entries):
            self.log_once(
                "untrained",
                f"The search ends with trials to spare, and {count} feasible proposals stay "
                "untrained, as they were unpromising. To train them all, set max_reject_rate=0.",
            )

    @contextmanager
    def surviving(self, doing: str) -> Iterator[None]:
        """Log a fault instead of raising it, which would freeze the experiment."""
        try:
            yield
        except Exception as error:
            self.log_once(doing, f"nas-surrogate could not {doing}: {error!r}")

    def log_once(self, topic: str, message: str) -> None:
        """Warn in the log, unless that has been done for this topic."""
        if topic not in self._logged:
            self._logged.add(topic)
            logger.warning(message)

    def _write(self, entry: Entry) -> None:
        if self._ledger is not None:
            with self.surviving(f"save a decision in {self._ledger}"):
                write_entry(self._ledger, entry)

    def _up_to_date(self) -> Judge:
        if self._judge is None:
            assert self._settings is not None
            self._judge, self._ended = Judge(self._settings, [sign_of(self.mode)]), {}
            for entry in self.entries:
                self._tell_judge(entry)
        assert self._judge is not None
        return self._judge

    def _tell_judge(self, entry: Entry) -> None:
        if self._judge is None:
            return
        standing = (entry.state, len(entry.curve), repr(entry.value))
        if entry.number not in self._ended:
            self._judge.history.update(self._trial(entry))
            if entry.state != "running":
                self._ended[entry.number] = standing
        elif self._ended[entry.number] != standing:
            self._judge = None  # A judge hears of an end only once, so a new one must be made.

    def _trial(self, entry: Entry) -> Trial:
        record, sign, candidate = entry.record, sign_of(self.mode), self._candidate(entry)
        status = _STATUS.get(entry.state, Status.STOPPED)
        is_out = record.is_infeasible or entry.outcome == "broken"
        return Trial(
            number=entry.number,
            status=Status.INFEASIBLE if is_out else status,
            candidate=candidate,
            gated_as=None if record.gate is None else candidate,
            curve=Curve(dict(enumerate(entry.curve, 1)), sign),
            results=() if entry.value is None else (as_score(entry.value, sign),),
            is_limited=bool(record.violations),
            is_rejected=record.gate == "rejected",
        )

    def _candidate(self, entry: Entry) -> Candidate:
        # The core remembers its work by candidate, so an unchanged one must stay the same object.
        known = self._candidates.get(entry.number)
        if known is None or known.features != entry.record.features:
            params = flatten(entry.parameters)
            identity = identity_of(entry.number, params, entry.position, entry.record.features)
            known = Candidate(params, entry.position, entry.record.features, identity)
            self._candidates[entry.number] = known
        return known
