"""Callbacks for ``study.optimize`` and for Optuna 4's samplers."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate._internal.checks import check_count
from nas_surrogate.limits.feasibility import Miss, nearest_miss
from nas_surrogate.logs.record import GAVE_UP_KEY, Record, read_curve, split_decision

# Far past the point where our pruner finishes a trial, yet an end if the objective never does.
_MAX_EXTRA_TRIALS = 100


class _Tally:
    """One study's trained trials. It looks at each ended trial once."""

    def __init__(self) -> None:
        self._n_seen = self._n_complete = self._n_stopped = 0
        self._open: list[int] = []

    def count(self, trials: Sequence[FrozenTrial]) -> tuple[int, int]:
        """How many have completed, and how many were pruned after a report."""
        unread = [*(trials[number] for number in self._open), *trials[self._n_seen :]]
        self._n_seen = len(trials)
        self._open = [trial.number for trial in unread if not trial.state.is_finished()]
        for trial in unread:
            if trial.state.is_finished() and not _is_futile(trial):
                self._n_complete += trial.state == TrialState.COMPLETE
                has_trained = bool(trial.intermediate_values or read_curve(trial.user_attrs))
                self._n_stopped += trial.state == TrialState.PRUNED and has_trained
        return self._n_complete, self._n_stopped


# Not in the callback, which can then be pickled and shared between studies.
_tallies: WeakKeyDictionary[Study, _Tally] = WeakKeyDictionary()
_tallying = threading.Lock()


class MaxTrainedTrials:
    """Stops a study after a number of trials that trained, however many were rejected.

    A trial counts if it completed, or was pruned after a report. Those of earlier runs and of
    other workers count too. If none has completed by then, it goes on until one has.

    Args:
        n: The number of trials to train.
        max_infeasible: After this many trials in a row that break a limit or fail, the study
            stops with a warning that gives the nearest miss.

    Example:
        >>> import optuna
        >>> study = optuna.create_study()
        >>> study.optimize(lambda t: t.suggest_float("x", 0, 1), callbacks=[MaxTrainedTrials(3)])
        >>> len(study.trials)
        3
    """

    def __init__(self, n: int, *, max_infeasible: int = 200) -> None:
        check_count("n", n)
        check_count("max_infeasible", max_infeasible)
        self._n = n
        self._max_infeasible = max_infeasible

    def __call__(self, study: Study, trial: FrozenTrial) -> None:
        with _tallying:
            trials = study.get_trials(deepcopy=False)
            n_complete, n_stopped = _tallies.setdefault(study, _Tally()).count(trials)
        if n_complete + n_stopped >= self._n + (0 if n_complete else _MAX_EXTRA_TRIALS):
            study.stop()
            return
        # After such a stop the user changes something, which deserves a whole new allowance.
        gave_up_at = study.user_attrs.get(GAVE_UP_KEY, -1)
        latest = (t for t in reversed(trials) if t.state.is_finished())
        futile = list(takewhile(lambda t: t.number > gave_up_at and _is_futile(t), latest))
        if len(futile) >= self._max_infeasible:
            study.stop()
            study.set_user_attr(GAVE_UP_KEY, futile[0].number)
            warnings.warn(_why_it_stops(futile), stacklevel=2)


def constraints_func(trial: FrozenTrial) -> list[float]:
    """How far the trial missed each limit given to ``gate``, for a sampler of Optuna 4.

    Pass it as in ``TPESampler(constraints_func=constraints_func)``. Optuna 5 needs no such thing.
    """
    return list(Record.from_attrs(trial.user_attrs).violations.values()) or [0.0]


def _is_futile(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL or split_decision(trial.user_attrs)[0] == "infeasible"


def _why_it_stops(futile: list[FrozenTrial]) -> str:
    misses = [trial for trial in futile if trial.state != TrialState.FAIL]
    if not misses:
        return f"The study stops, as {len(futile)} trials in a row failed."
    nearest = nearest_miss(
        Miss(f"trial {t.number}", max(constraints_func(t)), split_decision(t.user_attrs)[1])
        for t in misses
    )
    return f"The study stops, as {len(futile)} trials in a row broke a limit or failed. {nearest}"
