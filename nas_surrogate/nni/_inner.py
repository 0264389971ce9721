"""The wrapped tuner, and what it is told about proposals that did not run to the end."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import nni

from nas_surrogate.logs.nni_store import MODES, Entry, Mode
from nas_surrogate.nni._search import Lock, Search, sign_of

_IN_ORDER = ("GridSearchTuner", "BatchTuner")


class InnerTuner:
    """Calls a tuner from one thread at a time, and in the order that tuners expect.

    Attributes:
        mode: The direction that the tuner optimises in, if it shows it or was given one.
    """

    def __init__(self, tuner: Any, search: Search, mode: Mode | None) -> None:
        self.tuner = tuner
        shown = getattr(tuner, "optimize_mode", getattr(tuner, "_optimize_mode", None))
        shown = getattr(shown, "value", shown)
        self.mode: Mode | None = shown if shown in MODES else mode
        if mode not in (None, self.mode):
            raise ValueError(
                f"optimize_mode is {mode!r}, but the inner tuner's is {self.mode!r}. "
                "Give both the same."
            )
        self._search = search
        self._lock = Lock()
        self._answered: set[int] = set()
        self._ended: set[int] = set()
        self._proposed: dict[int, Any] = {}
        # On a resume NNI imports the results, but knows nothing of what was turned away.
        self._untaught = list(search.entries)

    @property
    def goes_in_order(self) -> bool:
        """Whether its proposals come sorted, so that those which miss a limit come together."""
        return any(kind.__name__ in _IN_ORDER for kind in type(self.tuner).__mro__)

    def note(self, entry: Entry, parameters: Any) -> None:
        """Keep a proposal as it was made, since an entry holds only what JSON can."""
        self._proposed[entry.number] = copy.deepcopy(parameters)

    def call(self, method: str, *args: Any) -> None:
        """Pass a call on, if the tuner has that method."""
        with self._lock:
            if hasattr(self.tuner, method):
                getattr(self.tuner, method)(*args)

    def propose(self, parameter_id: int, kwargs: Mapping[str, Any], *, in_batch: bool) -> Any:
        """The next proposal. Raises ``NoMoreTrialError`` if there is none, for now or for good."""
        with self._lock:
            self._catch_up()
            self._answered.discard(parameter_id)
            self._ended.discard(parameter_id)
            if not (in_batch and hasattr(self.tuner, "generate_multiple_parameters")):
                return self.tuner.generate_parameters(parameter_id, **kwargs)
            # Evolution, PBT and PPO keep their books in this method.
            for parameters in self.tuner.generate_multiple_parameters([parameter_id], **kwargs):
                return parameters
            raise nni.NoMoreTrialError

    def result(self, parameter_id: int, parameters: Any, value: Any, **kwargs: Any) -> None:
        """Pass a result on. It may come after the trial's end, which has another thread."""
        with self._lock:
            try:
                self.tuner.receive_trial_result(parameter_id, parameters, value, **kwargs)
            except Exception:
                if parameter_id not in self._ended:
                    raise
                self._import([(parameters, value)])  # TPE has forgotten the id by now.
            self._answered.add(parameter_id)

    def end(self, parameter_id: int, success: bool, entry: Entry | None) -> None:
        """Pass an end on. One that we caused comes with a value, or TPE would learn nothing."""
        with self._lock:
            if entry is None:
                return self.call("trial_end", parameter_id, success)
            if parameter_id in self._ended:
                return None
            if _is_lesson(entry) and parameter_id not in self._answered:
                if (value := self._lesson(entry, self._scores())) is None:
                    self._untaught.append(entry)
                else:
                    with self._search.surviving("tell the inner tuner of a rejection"):
                        self.result(parameter_id, self._parameters(entry), value)
            self._ended.add(parameter_id)
            return self.call("trial_end", parameter_id, success or parameter_id in self._answered)

    def _catch_up(self) -> None:
        """Teach what had to wait until a result showed the metric's scale."""
        if self._untaught and (scores := self._scores()):
            untaught, self._untaught = list(filter(_is_lesson, self._untaught)), []
            if untaught:
                self._import([(self._parameters(e), self._lesson(e, scores)) for e in untaught])

    def _parameters(self, entry: Entry) -> Any:
        return self._proposed.get(entry.number, entry.parameters)

    def _import(self, results: Sequence[tuple[Any, Any]]) -> None:
        with self._search.surviving("import results into the inner tuner"):
            self.call("import_data", [{"parameter": p, "value": value} for p, value in results])

    def _scores(self) -> list[float]:
        """The values seen so far, with greater as better. Empty if the direction is unknown."""
        if (mode := self.mode or self._search.mode) is None:
            return []
        with self._search.lock:
            values = [_outcome_value(entry) for entry in self._search.entries]
        return [sign_of(mode) * value for value in values if value is not None]

    def _lesson(self, entry: Entry, scores: Sequence[float]) -> float | None:
        """A stopped trial's last report. Else worse than any, the more so the further it missed."""
        if (value := _outcome_value(entry)) is not None or not scores:
            return value
        worst, best = min(scores), max(scores)
        # A margin on the metric's own scale: a huge one would flatten a Gaussian process.
        margin = max(best - worst, abs(worst), abs(best)) or 1.0
        miss = max([0.0, *entry.record.violations.values()])
        return sign_of(self.mode or self._search.mode) * (worst - margin * (1 + miss / (1 + miss)))


def _is_lesson(entry: Entry) -> bool:
    return entry.is_turned_away or (entry.outcome == "stopped" and entry.state == "pruned")


def _outcome_value(entry: Entry) -> float | None:
    value = entry.curve[-1] if entry.state == "pruned" and entry.curve else entry.value
    return value if value is not None and math.isfinite(value) else None
