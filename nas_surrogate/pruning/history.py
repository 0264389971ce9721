"""The trials of one search, indexed so that no decision has to read them all."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from itertools import chain, islice

from nas_surrogate.pruning.trial import Status, Trial


class History:
    """What a search has shown so far. It depends on the trials, not on their order of arrival.

    Attributes:
        n_gated: Feasible trials that have been to the gate.
        n_rejected: Those of them that the surrogates rejected.
        lengths: The numbers of reports that finished trials made.
        architectures: The models that have been trained, or are being trained.
        choices: The same for the choices of categorical parameters.
    """

    def __init__(self) -> None:
        self.n_gated = 0
        self.n_rejected = 0
        self.lengths: set[int] = set()
        self._running: dict[int, Trial] = {}
        self._gated: list[Trial] = []
        self._trained: list[Trial] = []
        self._by_peak: list[Trial] = []
        self._by_result: list[Trial] = []
        self.architectures: set[int] = set()
        self.choices: set[tuple[str, str]] = set()

    def update(self, trial: Trial) -> None:
        """Add a trial, or replace its running self. An ended trial is given only once."""
        if before := self._running.pop(trial.number, None):
            self.n_gated -= before.gated_as is not None
            self.n_rejected -= before.is_rejected
        if trial.status is Status.INFEASIBLE:
            return
        self.n_gated += trial.gated_as is not None
        self.n_rejected += trial.is_rejected
        if trial.curve or trial.results:
            self.architectures.add(trial.candidate.architecture)
            self.choices |= trial.candidate.choices
        if trial.status is Status.RUNNING:
            self._running[trial.number] = trial
            return
        if trial.gated_as:
            insort(self._gated, trial, key=_number)
        if trial.curve or trial.results:
            insort(self._trained, trial, key=_number)
            insort(self._by_peak, trial, key=lambda t: (-t.peak, t.number))
            if trial.results:
                insort(self._by_result, trial, key=lambda t: (-t.results[0], t.number))
                self.lengths.add(len(trial.curve))

    @property
    def n_trained(self) -> int:
        """The number of trials that ended after some training."""
        return len(self._trained)

    @property
    def n_finished(self) -> int:
        """The number of trials that ran to the end."""
        return len(self._by_result)

    def last_gated(self, count: int) -> list[Trial]:
        """The latest trials that have been to the gate, running ones included."""
        running = [trial for trial in self._running.values() if trial.gated_as]
        return sorted(self._gated[-count:] + running, key=_number)[-count:]

    def last_trained(self, count: int) -> list[Trial]:
        """The latest trials that ended after training, newest first and each candidate once."""
        return _distinct(reversed(self._trained), count)

    def best_finished(self, count: int) -> list[Trial]:
        """The finished trials with the best results, best first and each candidate once."""
        return _distinct(self._by_result, count)

    def evidence(self, count: int, n_trained: int) -> list[Trial]:
        """Of the first ``n_trained`` trained trials, the best half of ``count`` and the latest."""
        if not n_trained:
            return []
        last = self._trained[n_trained - 1].number
        best = _distinct((trial for trial in self._by_peak if trial.number <= last), count // 2)
        latest = (self._trained[index] for index in reversed(range(n_trained)))
        return _distinct(chain(best, latest), count)

    def running(self) -> list[Trial]:
        """The trials that have not ended, those of killed workers included."""
        return list(self._running.values())


def _number(trial: Trial) -> int:
    return trial.number


def _distinct(trials: Iterable[Trial], count: int) -> list[Trial]:
    """The first ``count`` trials that are no repeats, which are not independent evidence."""
    chosen: dict[int, Trial] = {}
    # The bound keeps a decision quick in a long search over few candidates.
    for trial in islice(trials, 5 * count):
        chosen.setdefault(trial.candidate.key, trial)
        if len(chosen) == count:
            break
    return list(chosen.values())
