"""Callbacks for ``study.optimize`` and for Optuna 4's samplers."""

from __future__ import annotations

import warnings
from itertools import takewhile

from optuna import Study
from optuna.trial import FrozenTrial

from nas_surrogate._internal.checks import check_count
from nas_surrogate.limits.standings import why_it_stops
from nas_surrogate.logs.record import GAVE_UP_KEY, Record
from nas_surrogate.optuna._study import StudySearch, is_futile

# Far past the point where our pruner finishes a trial, yet an end if the objective never does.
_MAX_EXTRA_TRIALS = 100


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
        # After a stop for futility the user changes something, which deserves a new allowance.
        gave_up_at = study.user_attrs.get(GAVE_UP_KEY, -1)
        with (search := StudySearch.of(study)).lock:
            with search.notices.surviving():
                search.refresh(study)
            latest = (one for one in reversed(search.trials.values()) if one.state != "running")
            futile = list(takewhile(lambda t: t.number > gave_up_at and is_futile(t), latest))
            n_extra = 0 if search.n_trained["complete"] else _MAX_EXTRA_TRIALS
            is_enough = search.n_trained.total() >= self._n + n_extra
        if is_enough:
            study.stop()
        elif len(futile) >= self._max_infeasible:
            study.stop()
            study.set_user_attr(GAVE_UP_KEY, max(one.number for one in futile))
            warnings.warn(why_it_stops(futile, "trial"), stacklevel=2)


def constraints_func(trial: FrozenTrial) -> list[float]:
    """How far the trial missed each limit given to ``gate``, for a sampler of Optuna 4.

    Pass it as in ``TPESampler(constraints_func=constraints_func)``. Optuna 5 needs no such thing.
    """
    return list(Record.from_attrs(trial.user_attrs).violations.values()) or [0.0]
