"""Python source that trains some of a search's trials again, and holds no secret."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nas_surrogate.logs.trial import LoggedTrial

_FOR_NNI = """from nni.experiment import AlgorithmConfig
again = [
{trials}
]
{filling}config.search_space = {{'combine_params': {{'_type': 'choice', '_value': again}}}}
config.search_space_file = config.assessor = config.advisor = None
config.max_trial_number = len(again)  # Or the experiment waits for more.
config.tuner = AlgorithmConfig(name='Batch')"""
_FILLING = """def filled(given, space):  # A fixed text may be a secret, so it is read here.
    options = space.get('_value', [space]) if isinstance(space, dict) else [space]
    if given is ...:
        [given] = options  # Of several, write the one that you mean in place of the dots.
    if not isinstance(given, dict):
        return given
    alike = (o for o in options if isinstance(o, dict) and o.get('_name') == given.get('_name'))
    space = next(option for option in alike if option.keys() >= given.keys())
    return {name: filled(value, space[name]) for name, value in given.items()}
again = [filled(one, config.canonical_copy().search_space) for one in again]
"""
_FOR_OPTUNA = """{trials}
from optuna.pruners import NopPruner
study.pruner = NopPruner()  # Or they may be stopped again.
study.optimize(objective, n_trials={n_trials})"""
_BY_PLACE = """from optuna.samplers import PartialFixedSampler
class ByPlace(PartialFixedSampler):  # A database would queue a tuple as a list.
    def sample_independent(self, study, trial, name, distribution):
        if name in trial.user_attrs.get('places', ()):
            return distribution.choices[trial.user_attrs['places'][name]]
        return sampler.sample_independent(study, trial, name, distribution)
sampler, study.sampler = study.sampler, ByPlace(dict.fromkeys({names}), study.sampler)
{code}
study.sampler = sampler"""


def without_fixed_texts(trials: Sequence[LoggedTrial]) -> list[LoggedTrial]:
    """Leave out each text that cannot vary, which tells nothing and may be a secret.

    Where the log lacks a parameter's choices, that is a text which every trial has.
    """
    first, *others = [trial.params for trial in trials if trial.params] or [{}]
    texts = {name: value for name, value in first.items() if isinstance(value, str)}
    constant = {k: v for k, v in texts.items() if all(one.get(k) == v for one in others)}

    def bare(trial: LoggedTrial) -> LoggedTrial:
        is_fixed = dict.fromkeys(constant, True)
        is_fixed |= {name: one.single() for name, one in trial.distributions.items()}
        fixed = {k for k, v in trial.params.items() if isinstance(v, str) and is_fixed.get(k)}
        params = {name: value for name, value in trial.params.items() if name not in fixed}
        nested = trial.nested_params and _blanked(trial.nested_params, fixed)
        return replace(trial, params=params, nested_params=nested)

    return [bare(trial) for trial in trials]


def _blanked(value: Any, names: Container[str], path: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _blanked(one, names, f"{path}{key}.") for key, one in value.items()}
    return ... if path[:-1] in names else value


def code_to_rerun(trials: Sequence[LoggedTrial]) -> str:
    """Lines for the script that has Optuna's ``study`` and ``objective``, or NNI's ``config``."""
    if not (trials := [trial for trial in trials if trial.params or trial.nested_params]):
        return ""
    if trials[0].nested_params is not None:
        lines = _lines(trials, lambda trial: f"    {source_of(trial)},")
        return _FOR_NNI.format(trials=lines, filling=_FILLING * ("': ..." in lines))
    code = _FOR_OPTUNA.format(trials=_lines(trials, _enqueued), n_trials=len(trials))
    names = sorted({name for trial in trials for name in _places(trial)})
    return _BY_PLACE.format(names=names, code=code) if names else code


def _lines(trials: Sequence[LoggedTrial], line: Callable[[LoggedTrial], str]) -> str:
    names = (one.name if one.name.isprintable() else ascii(one.name) for one in trials)
    return "\n".join(f"{line(one)}  # trial {n}" for one, n in zip(trials, names, strict=True))


def _enqueued(trial: LoggedTrial) -> str:
    places = _places(trial)
    rest = replace(trial, params={k: v for k, v in trial.params.items() if k not in places})
    attrs = f", user_attrs={{'places': {places}}}" if places else ""
    return f"study.enqueue_trial({source_of(rest)}{attrs})"


def _places(trial: LoggedTrial) -> dict[str, int]:
    """Where among its choices each list is, as it may have been a tuple before it was stored."""
    choices = {name: getattr(one, "choices", ()) for name, one in trial.distributions.items()}
    lists = {name: value for name, value in trial.params.items() if type(value) is list}
    return {k: choices[k].index(v) for k, v in lists.items() if v in choices.get(k, ())}


def source_of(trial: LoggedTrial) -> str:
    """Its parameters, with every digit."""
    return _source(trial.nested_params or trial.params, f"study.trials[{trial.number}].params")


def _source(value: Any, place: str) -> str:
    """A class, an enum or another object has no literal, so it is fetched from its ``place``."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is ...:
        return "..."
    if isinstance(value, Mapping):
        items = (f"{key!r}: {_source(one, f'{place}[{key!r}]')}" for key, one in value.items())
        return "{" + ", ".join(items) + "}"
    if type(value) in (list, tuple):
        text = ", ".join(_source(one, f"{place}[{index}]") for index, one in enumerate(value))
        return f"[{text}]" if type(value) is list else f"({text}{',' * (len(value) == 1)})"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float, str) else place
