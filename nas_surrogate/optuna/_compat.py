"""Everything that differs between Optuna 4 and 5, or that its public API does not offer."""

from __future__ import annotations

from typing import Any

from optuna import Study, Trial
from optuna.storages import GrpcStorageProxy
from optuna.trial import FrozenTrial

HAS_TRIAL_CONSTRAINTS = hasattr(Trial, "set_constraint")


def set_user_attr(study: Study, trial: FrozenTrial, key: str, value: str) -> None:
    """Save an attribute from inside ``prune()``, which is handed only a copy of the trial."""
    study._storage.set_trial_user_attr(trial._trial_id, key, value)
    # The live trial shares this dict, so its user_attrs show the attribute too.
    trial.user_attrs[key] = value


def set_constraint(trial: Trial, key: str, value: float) -> None:
    """Tell the sampler of a violation. Optuna 4 asks for it later, through ``constraints_func``."""
    # A retried trial starts with the constraints of the one that failed.
    if HAS_TRIAL_CONSTRAINTS and f"constraints:{key}" not in _system_attrs(trial):
        trial.set_constraint(key, value)


def was_queued(trial: Trial) -> bool:
    """Whether the trial was enqueued or is a retry, and so may hold another's attributes."""
    return not _system_attrs(trial).keys().isdisjoint(("fixed_params", "failed_trial"))


def _system_attrs(trial: Trial) -> dict[str, Any]:
    return trial._cached_frozen_trial.system_attrs


def loses_order(study: Study) -> bool:
    """Whether the storage gives a trial's parameters back in any order, as protobuf's maps do."""
    return isinstance(study._storage, GrpcStorageProxy)
