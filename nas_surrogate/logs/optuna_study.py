"""An Optuna study as a trial log. Pruners read through it, so it imports nothing slow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.logs.record import (
    DECISION_KEY,
    MEASURED_PREFIX,
    Record,
    breaks_a_constraint,
    is_own_key,
    read_curve,
    users_miss,
)
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import Direction, State

_STATES: dict[TrialState, State] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


def read_study(study: Study) -> TrialLog:
    """All trials of a study. Its own attributes, such as a dataset's name, apply to each."""
    objectives = objectives_of(study)
    trials = [read_trial(trial, list(objectives)) for trial in study.get_trials(deepcopy=False)]
    attrs = study.user_attrs
    for index, trial in enumerate(trials):
        if (key := f"{MEASURED_PREFIX}{trial.number}") in attrs:
            record = trial.record.with_facts(Record.from_attrs(attrs, key))
            trials[index] = dataclasses.replace(trial, record=record)
    if shared := users_attrs(attrs):
        trials = [dataclasses.replace(trial, attrs={**shared, **trial.attrs}) for trial in trials]
    return TrialLog(name=study.study_name, objectives=objectives, trials=trials)


def objectives_of(study: Study) -> dict[str, Direction | None]:
    """Each objective's direction, by its name in ``metric_names`` or ``trials_dataframe()``."""
    names = study.metric_names or [f"values_{i}" for i in range(len(study.directions))]
    names = ["value"] if names == ["values_0"] else names
    return {
        name: "maximize" if direction == StudyDirection.MAXIMIZE else "minimize"
        for name, direction in zip(names, study.directions, strict=True)
    }


def read_trial(trial: FrozenTrial, objective_names: Sequence[str]) -> LoggedTrial:
    """One trial. It holds copies, since Optuna changes a running trial's dicts in place."""
    state = _STATES.get(trial.state, "running")
    user_attrs, system_attrs = trial.user_attrs, trial.system_attrs
    record = Record.from_attrs(user_attrs)
    # A pruned trial's value is only its last report.
    values = trial.values if state == "complete" else None
    return LoggedTrial(
        name=str(trial.number),
        number=trial.number,
        state=state,
        params=dict(trial.params),
        distributions=dict(trial.distributions),
        features=record.features,
        curve=dict(trial.intermediate_values) or read_curve(user_attrs),
        results=dict(zip(objective_names, values or (), strict=False)),
        attrs=users_attrs(user_attrs),
        started=trial.datetime_start.timestamp() if trial.datetime_start else None,
        seconds=_seconds(trial),
        is_feasible=not record.is_infeasible and not breaks_a_constraint(system_attrs),
        miss=users_miss(system_attrs, record),
        is_enqueued="fixed_params" in system_attrs,
        record=record,
        decision=str(user_attrs.get(DECISION_KEY, "")),
    )


def users_attrs(attrs: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The attributes that are not ours, with nested ones joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in attrs.items():
        if not is_own_key(name := f"{prefix}{key}"):
            flat |= users_attrs(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _seconds(trial: FrozenTrial) -> float | None:
    """``trial.duration`` subtracts local times, and so is an hour off when the clocks change."""
    start, end = trial.datetime_start, trial.datetime_complete
    if start is None or end is None:
        return None
    seconds = (end.replace(fold=1) if end < start else end).timestamp() - start.timestamp()
    return round(seconds, 6) if seconds > 0 else None
