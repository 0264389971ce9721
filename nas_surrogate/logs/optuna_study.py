"""An Optuna study as a trial log. Pruners read through it, so it imports nothing slow."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.logs.nni_metrics import flatten
from nas_surrogate.logs.record import DECISION_KEY, MEASURED_PREFIX, Record, is_own_key, read_curve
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
    if shared := _users_attrs(attrs):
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
    return logged_trial(
        trial.user_attrs,
        trial.system_attrs,
        name=str(trial.number),
        number=trial.number,
        state=_STATES.get(trial.state, "running"),
        params=dict(trial.params),
        distributions=dict(trial.distributions),
        curve=dict(trial.intermediate_values),
        results=dict(zip(objective_names, trial.values or (), strict=False)),
        started=trial.datetime_start.timestamp() if trial.datetime_start else None,
        seconds=_seconds(trial),
    )


def logged_trial(
    user_attrs: Mapping[str, Any], system_attrs: Mapping[str, Any], **fields: Any
) -> LoggedTrial:
    """A study's or an export's trial with these fields, and with all that its attributes tell."""
    record = Record.from_attrs(user_attrs)
    fields["curve"] = fields["curve"] or read_curve(user_attrs)
    if fields["state"] != "complete":  # A pruned trial's value is only its last report.
        fields["results"] = {}
    constraints = list(_constraints(system_attrs))
    misses = [value for name, value in constraints if not name.startswith("ns_")]
    if len(misses) == len(constraints) > 0:  # Optuna 4's one list may hold our violations too.
        misses = list(Counter(misses) - Counter(record.violations.values()))
    return LoggedTrial(
        **fields,
        features=record.features,
        attrs=_users_attrs(user_attrs),
        is_feasible=not (record.is_infeasible or any(value > 0 for _, value in constraints)),
        miss=max(misses, default=None),
        is_enqueued="fixed_params" in system_attrs,
        record=record,
        decision=str(user_attrs.get(DECISION_KEY, "")),
    )


def _constraints(system_attrs: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Each one's name, if any, and value.

    It goes by the attributes, as those are all that Optuna 4 or an export has: a list under one
    key, which a file holds as text, or a key for each constraint.
    """
    for key, value in system_attrs.items():
        kind, _, name = key.partition(":")
        if kind.lower() == "constraints" and value is not None:
            if isinstance(value, str):
                value = re.findall(r"[^\s,()\[\]]+", value)
            for one in value if isinstance(value, Iterable) else [value]:
                yield name, float(one)


def _users_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that are not ours, with nested ones joined by dots."""
    return flatten({key: value for key, value in attrs.items() if not is_own_key(str(key))})


def _seconds(trial: FrozenTrial) -> float | None:
    """``trial.duration`` subtracts local times, and so is an hour off when the clocks change."""
    start, end = trial.datetime_start, trial.datetime_complete
    if start is None or end is None:
        return None
    seconds = (end.replace(fold=1) if end < start else end).timestamp() - start.timestamp()
    return round(seconds, 6) if seconds > 0 else None
