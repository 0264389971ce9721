"""Python source that trains some of a search's trials again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nas_surrogate.logs.trial import LoggedTrial


def code_to_rerun(trials: Sequence[LoggedTrial]) -> str:
    """Lines for the script that has Optuna's ``study`` and ``objective``, or NNI's ``config``."""
    if not (trials := [trial for trial in trials if trial.params or trial.nested_params]):
        return ""
    is_nni = trials[0].nested_params is not None
    form = "    {},  # trial {}" if is_nni else "study.enqueue_trial({})  # trial {}"
    lines = [
        form.format(source_of(one), one.name if one.name.isprintable() else ascii(one.name))
        for one in trials
    ]
    if is_nni:
        lines = ["from nni.experiment import AlgorithmConfig", "again = [", *lines, "]"]
        lines += [
            "config.search_space = {'combine_params': {'_type': 'choice', '_value': again}}",
            "config.search_space_file = config.assessor = config.advisor = None",
            "config.max_trial_number = len(again)  # Or the experiment waits for more.",
            "config.tuner = AlgorithmConfig(name='Batch')",
        ]
    else:
        lines += [
            "from optuna.pruners import NopPruner",
            "study.pruner = NopPruner()  # Or they may be stopped again.",
            f"study.optimize(objective, n_trials={len(trials)})",
        ]
    return "\n".join(lines)


def source_of(trial: LoggedTrial) -> str:
    """Its parameters, with every digit."""
    return _source(trial.nested_params or trial.params, f"study.trials[{trial.number}].params")


def _source(value: Any, place: str) -> str:
    """A class, an enum or another object has no literal, so it is fetched from its ``place``."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping):
        items = (f"{key!r}: {_source(one, f'{place}[{key!r}]')}" for key, one in value.items())
        return "{" + ", ".join(items) + "}"
    if type(value) in (list, tuple):
        text = ", ".join(_source(one, f"{place}[{index}]") for index, one in enumerate(value))
        return f"[{text}]" if type(value) is list else f"({text}{',' * (len(value) == 1)})"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float, str) else place
