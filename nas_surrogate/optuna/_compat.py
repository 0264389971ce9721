"""Everything that differs between Optuna 4 and 5, or that its public API does not offer.

If a private name has moved, each function warns once and does without it.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from optuna import Study, Trial
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

_P = ParamSpec("_P")
_T = TypeVar("_T")

HAS_TRIAL_CONSTRAINTS = hasattr(Trial, "set_constraint")
_PREFIX = "constraints:ns_"


def _private(lost: str) -> Callable[[Callable[_P, _T]], Callable[_P, _T | None]]:
    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        @functools.cache
        def warn() -> None:
            message = f"With this release of Optuna, nas-surrogate cannot {lost}. Upgrade it."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            try:
                return function(*args, **kwargs)
            except AttributeError:
                warn()
                return None

        return guarded

    return decorate


@_private("save the reasons for its decisions")
def set_user_attr(study: Study, trial: FrozenTrial, key: str, value: str) -> None:
    """Save an attribute from a pruner or a sampler, which are handed only a copy of the trial."""
    study._storage.set_trial_user_attr(trial._trial_id, key, value)
    # The live trial shares this dict, so its user_attrs show the attribute too.
    trial.user_attrs[key] = value


@_private("tell the sampler which trials break a limit")
def set_constraints(study: Study, trial: FrozenTrial, violations: Mapping[str, float]) -> None:
    """Store a trial's violations of our limits. Optuna 4 asks for them by ``constraints_func``.

    ``Trial.set_constraint`` will not do: it writes once, and a retried trial starts with the
    constraints of the one that failed.
    """
    if HAS_TRIAL_CONSTRAINTS:
        for name, value in {**dict.fromkeys(constraint_names(trial), 0.0), **violations}.items():
            if trial.system_attrs.get(_PREFIX + name) != value:
                study._storage.set_trial_system_attr(trial._trial_id, _PREFIX + name, value)


@_private("keep a trial that breaks a limit from being the best")
def set_constraint_list(study: Study, trial: FrozenTrial, violations: Mapping[str, float]) -> None:
    """Under Optuna 4, do what its samplers do with the result of ``constraints_func``."""
    if not HAS_TRIAL_CONSTRAINTS:
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", [*violations.values()])


def constraint_names(trial: FrozenTrial) -> list[str]:
    """The names of our limits among the constraints that Optuna holds for a trial."""
    return [key.removeprefix(_PREFIX) for key in trial.system_attrs if key.startswith(_PREFIX)]


@_private("see that a trial was enqueued or retried")
def stored_copy(trial: Trial) -> FrozenTrial | None:
    """A live trial as its storage has it."""
    return trial.study._storage.get_trial(trial._trial_id)


def whole_study(study: Study) -> Study:
    """The study itself, where ``HyperbandPruner`` shows a sampler only one bracket of it."""
    return getattr(study, "_study", study)


def ignores_pruned_trials(sampler: BaseSampler) -> bool:
    """Whether it is a ``CmaEsSampler`` whose generations wait for trials that complete."""
    return type(sampler).__name__ == "CmaEsSampler" and not getattr(
        sampler, "_consider_pruned_trials", True
    )
