"""What a search spent, and what it would have cost to train every trial to the end."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import name_for

Fate: TypeAlias = Literal["finished", "stopped", "rejected", "infeasible", "failed", "running"]
CUT_SHORT: tuple[Fate, ...] = ("stopped", "rejected", "infeasible")

# A reason is all that tells when a dry run would have stopped a trial.
_PROGRESS = re.compile(r"(\d+) of (\d+)")


@dataclass(frozen=True, kw_only=True)
class Savings:
    """Training that was done, and training that was not.

    Attributes:
        unit: What is counted. Without reports, a trial costs all or nothing.
        full_run: The usual length of a finished trial, or None if nothing tells.
        avoided: By the fate of the trials that it was avoided in.
        seconds_spent: Summed over the trials, or None if the log has no times.
        seconds_avoided: An estimate, or None if there is no ground for one.
    """

    unit: Literal["epoch", "report", "trial"]
    full_run: int | None
    spent: int
    avoided: dict[Fate, int]
    seconds_spent: float | None
    seconds_avoided: float | None

    @property
    def total(self) -> int:
        """What it would have cost to cut no trial short."""
        return self.spent + sum(self.avoided.values())

    @property
    def share(self) -> float:
        """The part of that which was avoided."""
        return 1 - self.spent / self.total if self.total else 0.0


def fate_of(trial: LoggedTrial) -> Fate:
    """How it ended. One that broke a limit but trained all the same is finished or stopped."""
    if trial.state in ("failed", "running"):
        return "failed" if trial.state == "failed" else "running"
    if trial.curve:
        return "finished" if trial.state == "complete" else "stopped"
    if trial.record.gate == "infeasible" or (trial.state == "pruned" and not trial.is_feasible):
        return "infeasible"
    return "finished" if trial.state == "complete" else "rejected"


def dry_stop(trial: LoggedTrial) -> int | None:
    """The reports after which a dry run would have ended it, or None if it would not have."""
    if trial.decision.startswith("would be rejected"):
        return 0
    if not trial.decision.startswith("would be stopped"):
        return None
    found = _PROGRESS.search(trial.decision)
    return min(int(found[1]), len(trial.curve)) if found else len(trial.curve)


class Ledger:
    """The length and the pace of a search's trials."""

    def __init__(self, trials: Sequence[LoggedTrial]) -> None:
        self._trials = trials
        finished = [trial for trial in trials if fate_of(trial) == "finished"]
        self._has_curves = any(trial.curve for trial in trials)
        lengths = [len(trial.curve) for trial in finished if trial.curve]
        stopped = (trial.decision for trial in trials if "stopped: " in trial.decision)
        told = (int(found[2]) for text in stopped if (found := _PROGRESS.search(text)))
        self.full_run = statistics.median_low(lengths) if lengths else next(told, None)
        self._epochs = name_for("epochs", finished[0].params) if lengths else None
        if any(trial.params.get(self._epochs or "") != len(trial.curve) for trial in finished):
            self._epochs = None
        self._setup_seconds = self._setup(finished)
        paces = [self._pace(trial) for trial in finished if trial.seconds]
        self._usual_pace = statistics.median(paces) if paces else None

    def spent(self, trial: LoggedTrial) -> int:
        """What it cost."""
        return len(trial.curve) if self._has_curves else int(fate_of(trial) == "finished")

    def avoided(self, trial: LoggedTrial) -> int:
        """What it would have cost to go on, if it was cut short."""
        if fate_of(trial) not in CUT_SHORT:
            return 0
        usual = (self.full_run or 0) if self._has_curves else 1
        length = int(trial.params.get(self._epochs, usual)) if self._epochs else usual
        return max(length - self.spent(trial), 0)

    def savings(self) -> Savings:
        """Those that were made."""
        return self._add_up([(t, fate_of(t), self.avoided(t)) for t in self._trials], is_dry=False)

    def dry_savings(self) -> Savings:
        """The further ones that a dry run would have made."""
        cuts: list[tuple[LoggedTrial, Fate, int]] = []
        for trial in self._trials:
            stop = dry_stop(trial)
            n_cut = 0 if stop is None else max(self.spent(trial) - stop, 0)
            cuts.append((trial, "stopped" if stop else "rejected", n_cut))
        return self._add_up(cuts, is_dry=True)

    def _add_up(self, cuts: Sequence[tuple[LoggedTrial, Fate, int]], *, is_dry: bool) -> Savings:
        avoided = {fate: sum(n for _, own, n in cuts if own == fate) for fate in CUT_SHORT}
        seconds = sum(trial.seconds or 0 for trial in self._trials)
        paces = [(self._pace(trial) or self._usual_pace, n) for trial, _, n in cuts if n]
        saved = sum(pace * n for pace, n in paces if pace)
        steps = sorted(max(self._trials, key=self.spent).curve) if self._has_curves else []
        is_epoch = bool(steps) and steps[-1] - steps[0] < len(steps)
        return Savings(
            unit="epoch" if is_epoch else "report" if steps else "trial",
            full_run=self.full_run,
            spent=sum(map(self.spent, self._trials)) - is_dry * sum(avoided.values()),
            avoided={fate: n for fate, n in avoided.items() if n},
            seconds_spent=seconds - is_dry * saved if seconds else None,
            seconds_avoided=saved or None,
        )

    def _pace(self, trial: LoggedTrial) -> float:
        """Its seconds for each unit of training, or 0 if it does not tell."""
        if not (trial.seconds and self.spent(trial)):
            return 0.0
        return max(trial.seconds - self._setup_seconds, trial.seconds / 10) / self.spent(trial)

    def _setup(self, finished: Sequence[LoggedTrial]) -> float:
        """What a trial takes however soon it stops, from the times of short and of full ones."""
        short = [trial for trial in self._trials if fate_of(trial) == "stopped"]
        timed = [[t for t in group if t.seconds and t.curve] for group in (short, finished)]
        if not all(timed):
            return 0.0
        (n, seconds), (n_full, seconds_full) = (
            (
                statistics.median(len(trial.curve) for trial in group),
                statistics.median(trial.seconds or 0 for trial in group),
            )
            for group in timed
        )
        pace = max(seconds_full - seconds, 0) / max(n_full - n, 1)
        return max(seconds - n * pace, 0) if n < n_full else 0.0
