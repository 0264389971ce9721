"""Callbacks for ``study.optimize`` and for Optuna 4's samplers."""

from __future__ import annotations

import warnings
from itertools import takewhile

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.optuna._record import Record, split_decision
from nas_surrogate.pruning.settings import check_count

_MAX_EXTRA_TRIALS = 5


class MaxTrainedTrials:
    """Stops a study after a number of trials that trained, however many were rejected.

    A trial counts if it completed, or was pruned after a report. Those of earlier runs and of
    other workers count too. If none has completed by then, up to five more are run until one has.

    Args:
        n: The number of trials to train.
        max_infeasible: After this many trials in a row that break a limit, the study stops with a
            warning that gives the nearest miss.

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
        states = (TrialState.COMPLETE, TrialState.PRUNED)
        ended = study.get_trials(deepcopy=False, states=states)
        trained = [t for t in ended if t.intermediate_values or t.state == TrialState.COMPLETE]
        trained = [t for t in trained if not _is_infeasible(t)]
        has_result = any(t.state == TrialState.COMPLETE for t in trained)
        if len(trained) >= self._n + (0 if has_result else _MAX_EXTRA_TRIALS):
            study.stop()
            return
        misses = list(takewhile(_is_infeasible, reversed(ended)))
        if len(misses) >= self._max_infeasible:
            study.stop()
            nearest = min(misses, key=lambda t: max(constraints_func(t)))
            warnings.warn(
                f"The study stops, as {len(misses)} trials in a row broke a limit. The nearest "
                f"miss, by {max(constraints_func(nearest)):.1%}, was trial {nearest.number}: "
                f"{split_decision(nearest.user_attrs)[1]} Raise the limit, or let the search "
                "space hold smaller models.",
                stacklevel=2,
            )


def constraints_func(trial: FrozenTrial) -> list[float]:
    """How far the trial missed each limit given to ``gate``, for a sampler of Optuna 4.

    Pass it as in ``TPESampler(constraints_func=constraints_func)``. Optuna 5 needs no such thing.
    """
    return list(Record.from_attrs(trial.user_attrs).violations.values()) or [0.0]


def _is_infeasible(trial: FrozenTrial) -> bool:
    return split_decision(trial.user_attrs)[0] == "infeasible"
