"""Everything that differs between Optuna 4 and 5, or that its public API does not offer."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optuna import Study, Trial
from optuna.samplers import BaseSampler, CmaEsSampler, PartialFixedSampler
from optuna.trial import FrozenTrial

HAS_TRIAL_CONSTRAINTS = hasattr(Trial, "set_constraint")
_PREFIX = "constraints:ns_"


def set_user_attr(study: Study, trial: FrozenTrial, key: str, value: str) -> None:
    """Save an attribute from a pruner or a sampler, which are handed only a copy of the trial."""
    study._storage.set_trial_user_attr(trial._trial_id, key, value)
    # The live trial shares this dict, so its user_attrs show the attribute too.
    trial.user_attrs[key] = value


def set_constraints(study: Study, trial: FrozenTrial, violations: Mapping[str, float]) -> None:
    """Store a trial's violations of our limits. Optuna 4 asks for them by ``constraints_func``.

    ``Trial.set_constraint`` will not do: it writes once, and a retried trial starts with the
    constraints of the one that failed.
    """
    if HAS_TRIAL_CONSTRAINTS:
        for name, value in {**dict.fromkeys(constraint_names(trial), 0.0), **violations}.items():
            if trial.system_attrs.get(_PREFIX + name) != value:
                study._storage.set_trial_system_attr(trial._trial_id, _PREFIX + name, value)


def set_final_constraints(
    study: Study, trial: FrozenTrial, violations: Mapping[str, float]
) -> None:
    """The same as a trial ends, when Optuna 4's samplers store what ``constraints_func`` gives."""
    if violations and HAS_TRIAL_CONSTRAINTS:
        set_constraints(study, trial, violations)
    elif violations:
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", [*violations.values()])


def constraint_names(trial: FrozenTrial) -> list[str]:
    """The names of our limits among the constraints that Optuna holds for a trial."""
    return [key.removeprefix(_PREFIX) for key in trial.system_attrs if key.startswith(_PREFIX)]


def stored_copy(trial: Trial) -> FrozenTrial:
    """A live trial as its storage has it."""
    return trial.study._storage.get_trial(trial._trial_id)


def latest_copy(trial: Trial) -> FrozenTrial:
    """A live trial as Optuna hands it to a pruner."""
    return trial._get_latest_trial()


def was_queued(trial: FrozenTrial) -> bool:
    """Whether it was enqueued or is a retry, and so may have come with another's attributes."""
    return bool({"fixed_params", "failed_trial"} & trial.system_attrs.keys())


def without_fixed(sampler: BaseSampler) -> tuple[BaseSampler, dict[str, Any]]:
    """The sampler inside any ``PartialFixedSampler``, and the values that it is never asked for."""
    fixed: dict[str, Any] = {}
    while isinstance(sampler, PartialFixedSampler):
        fixed = {**sampler._fixed_params, **fixed}
        sampler = sampler._base_sampler
    return sampler, fixed


def running_optimize(study: Study) -> tuple[float, float, float]:
    """Of the ``optimize`` that this thread is in: its Unix start, timeout and further trials.

    Optuna tells these to no sampler or pruner, so they are read from its loop's variables. Each is
    infinite if it is unknown: as under ask-and-tell, or in a release whose loop has changed.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_optimize_sequential":
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                if (loop := frame.f_locals)["study"] is study:
                    # With n_jobs, each thread is reseeded, and is given its trials one by one.
                    is_counted = loop["n_trials"] and not loop["reseed_sampler_rng"]
                    n_left = loop["n_trials"] - loop["i_trial"] if is_counted else math.inf
                    timeout = float(loop["timeout"] or math.inf)
                    return loop["time_start"].timestamp(), timeout, n_left
    return math.inf, math.inf, math.inf


def whole_study(study: Study) -> Study:
    """The study itself, where ``HyperbandPruner`` shows a sampler only one bracket of it."""
    return getattr(study, "_study", study)


def ignores_pruned_trials(sampler: BaseSampler) -> bool:
    """Whether it is a ``CmaEsSampler`` whose generations wait for trials that complete."""
    return isinstance(sampler, CmaEsSampler) and not sampler._consider_pruned_trials


def is_auto(sampler: BaseSampler) -> bool:
    """Whether it is OptunaHub's ``AutoSampler``, which adapts, and which cannot be imported."""
    return type(sampler).__name__ == "AutoSampler"
