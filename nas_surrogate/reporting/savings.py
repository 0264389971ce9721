"""What a search spent, and what it would have cost to train every trial to the end."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nas_surrogate._internal.checks import is_number
from nas_surrogate.decisions.space import key_of
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import name_for

Fate: TypeAlias = Literal[
    "finished", "stopped", "rejected", "infeasible", "unreported", "failed", "running"
]
CUT_SHORT: tuple[Fate, ...] = ("stopped", "rejected", "infeasible")

# A reason is all that tells when a dry run would have stopped a trial.
_PROGRESS = re.compile(r"(\d+) of (\d+)")


@dataclass(frozen=True, kw_only=True)
class Savings:
    """Training that was done, against training every trial once and to the end.

    Attributes:
        unit: What is counted. Without reports, a trial costs all or nothing.
        full_run: The usual length of a finished trial, or None if nothing tells.
        avoided: By the fate of the trials that it was avoided in.
        repeated: What was spent on stopped trials that were later trained again, to the end.
        seconds_spent: Summed over the trials, or None if the log has no times.
        seconds_avoided: An estimate, less the time of those trials, or None without a ground.
        seconds_to_start: What a usual trial takes however soon it stops. If that cannot be told
            it is None, and the time that stopping saved is an upper bound.
    """

    unit: Literal["epoch", "report", "trial"]
    full_run: int | None
    spent: int
    avoided: dict[Fate, int]
    repeated: int
    seconds_spent: float | None
    seconds_avoided: float | None
    seconds_to_start: float | None

    @property
    def total(self) -> int:
        """What it would have cost to cut no trial short."""
        return self.spent - self.repeated + sum(self.avoided.values())

    @property
    def share(self) -> float:
        """The part of that which was avoided."""
        return 1 - self.spent / self.total if self.total else 0.0

    @property
    def share_of_time(self) -> float:
        """The same by the clock."""
        saved = self.seconds_avoided
        return saved / ((self.seconds_spent or 0) + saved) if saved else 0.0


class Cut(NamedTuple):
    """What cutting one trial short saved, which is negative if it was trained again."""

    fate: Fate
    n_units: int
    seconds: float


def fate_of(trial: LoggedTrial) -> Fate:
    """How it ended. One that broke a limit but trained all the same is finished or stopped.

    One that other code than ours pruned before any report is unreported. That saved nothing which
    is known: it may have run out of memory, or have trained in silence.
    """
    if trial.state in ("failed", "running"):
        return "failed" if trial.state == "failed" else "running"
    if trial.curve:
        return "finished" if trial.state == "complete" else "stopped"
    if trial.record.gate == "infeasible" or (trial.state == "pruned" and not trial.is_feasible):
        return "infeasible"
    if trial.state == "complete":
        return "finished"
    return "rejected" if trial.record.gate == "rejected" else "unreported"


def dry_stop(trial: LoggedTrial) -> int | None:
    """The reports after which a dry run would have ended it, or None if it would not have."""
    if trial.decision.startswith("would be rejected"):
        return 0
    if not trial.decision.startswith("would be stopped"):
        return None
    found = _PROGRESS.search(trial.decision)
    return min(int(found[1]), len(trial.curve)) if found else len(trial.curve)


class Ledger:
    """The length and the pace of a search's trials.

    A usual trial takes a start-up, and a time for each report. Each trial is taken to be slower or
    quicker than that throughout, so that the scatter of start-ups is not multiplied by the epochs.

    Attributes:
        length_name: The parameter that sets a run's length, if there is one.
    """

    def __init__(self, trials: Sequence[LoggedTrial]) -> None:
        self._trials, self._has_curves = trials, any(trial.curve for trial in trials)
        finished = [trial for trial in trials if fate_of(trial) == "finished"]
        stopped = [trial for trial in trials if fate_of(trial) == "stopped"]
        self._last_finished = {key_of(t.params): t.number for t in finished if t.params}
        lengths = [len(trial.curve) for trial in finished if trial.curve]
        told = (int(found[2]) for t in stopped if (found := _PROGRESS.search(t.decision)))
        self.full_run = statistics.median_low(lengths) if lengths else next(told, None)
        self.length_name, self._reports_per_epoch = _length_rule(finished)
        self._start, self._pace = self._usual_times(stopped, finished)

    def spent(self, trial: LoggedTrial) -> int:
        """What it cost."""
        return len(trial.curve) if self._has_curves else int(fate_of(trial) == "finished")

    def cut(self, trial: LoggedTrial) -> Cut:
        """What it would have cost to go on, if it was cut short."""
        fate, spent = fate_of(trial), self.spent(trial)
        if fate not in CUT_SHORT:
            return Cut(fate, 0, 0.0)
        if self._last_finished.get(key_of(trial.params), -1) > trial.number:
            return Cut(fate, -spent, -(trial.seconds or 0))
        length = (self.full_run or 0) if self._has_curves else 1
        if is_number(epochs := trial.params.get(self.length_name or "", "")):
            length = round(epochs * self._reports_per_epoch)
        n_left = max(length - spent, 0)
        return Cut(fate, n_left, self._seconds(trial, n_left))

    def savings(self) -> Savings:
        """Those that were made."""
        return self._add_up(list(map(self.cut, self._trials)), is_dry=False)

    def dry_savings(self) -> Savings:
        """The further ones that a dry run would have made."""
        cuts = []
        for trial in self._trials:
            if (stop := dry_stop(trial)) is not None and (n := self.spent(trial) - stop) > 0:
                cuts.append(Cut("stopped" if stop else "rejected", n, self._seconds(trial, n)))
        return self._add_up(cuts, is_dry=True)

    def _add_up(self, cuts: Sequence[Cut], *, is_dry: bool) -> Savings:
        avoided = {f: sum(max(n, 0) for fate, n, _ in cuts if fate == f) for f in CUT_SHORT}
        seconds = sum(trial.seconds or 0 for trial in self._trials)
        saved = sum(cut.seconds for cut in cuts)
        steps = sorted(max(self._trials, key=self.spent).curve) if self._has_curves else []
        is_epoch = bool(steps) and steps[-1] - steps[0] < len(steps)
        return Savings(
            unit="epoch" if is_epoch else "report" if steps else "trial",
            full_run=self.full_run,
            spent=sum(map(self.spent, self._trials)) - is_dry * sum(avoided.values()),
            avoided={fate: n for fate, n in avoided.items() if n},
            repeated=sum(max(-cut.n_units, 0) for cut in cuts),
            seconds_spent=seconds - is_dry * saved if seconds else None,
            seconds_avoided=None if self._pace is None else saved,
            seconds_to_start=self._start,
        )

    def _seconds(self, trial: LoggedTrial, n_units: int) -> float:
        """What so many units of its training take. An untrained trial saves its start-up too."""
        start, pace, own = self._start or 0, self._pace or 0, trial.seconds or 0
        if not (spent := self.spent(trial)):
            return max(start + n_units * pace - own, 0)
        return n_units * pace * (own / (start + spent * pace) if own and pace else 1)

    def _usual_times(self, *groups: Sequence[LoggedTrial]) -> tuple[float | None, float | None]:
        """The start-up and the pace, by the reports' times or the median short and full trials."""
        timed = [own for g in groups if (own := [t for t in g if t.seconds and self.spent(t)])]
        if not timed:
            return None, None
        (n_short, short), (n_full, full) = (
            np.median([(self.spent(trial), trial.seconds or 0) for trial in own], axis=0).tolist()
            for own in (timed[0], timed[-1])
        )
        if paces := [
            np.diff([*t.elapsed.values()]).mean() for t in timed[-1] if len(t.elapsed) > 1
        ]:
            pace = float(np.median(paces))
        elif n_short < n_full:
            pace = (full - short) / (n_full - n_short)
        else:
            return None, full / n_full
        pace = min(max(pace, 0), full / n_full)
        return full - n_full * pace, pace


def _length_rule(finished: Sequence[LoggedTrial]) -> tuple[str | None, float]:
    """The parameter that the lengths of finished trials follow, and the reports to one of it."""
    name = name_for("epochs", finished[0].params) if finished else None
    pairs = [(trial.params.get(name or "", 0), len(trial.curve)) for trial in finished]
    if not pairs or not all(is_number(epochs) and epochs > 0 and n for epochs, n in pairs):
        return None, 1
    ratio = statistics.median(n / epochs for epochs, n in pairs)
    return (name, ratio) if all(abs(n - epochs * ratio) <= 1 for epochs, n in pairs) else (None, 1)
