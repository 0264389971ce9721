"""NNI's search space as flat parameters with Optuna's distributions, and back.

A nested parameter is named by its path, as ``layer.kernel``, and a choice holds the
:func:`choice_label` of each option. Of two nested options named ``conv``, one is ``conv (2)``.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from nas_surrogate._internal.checks import check_mapping, is_number
from nas_surrogate.logs.nni_metrics import choice_label
from nas_surrogate.logs.trial import LoggedTrial

# Each type, and what its _value lists.
_TYPES = {
    "choice": "at least one option",
    "randint": "[lower, upper], without upper itself",
    "uniform": "[low, high]",
    "quniform": "[low, high, q], with q above 0",
    "loguniform": "[low, high], above 0",
    "qloguniform": "[low, high, q], above 0",
    "normal": "[mu, sigma]",
    "qnormal": "[mu, sigma, q], with q above 0",
    "lognormal": "[mu, sigma]",
    "qlognormal": "[mu, sigma, q], with q above 0",
}
# Optuna has no unbounded distribution. So many sigmas either side hold 99.7% of a normal one.
_N_SIGMAS = 3


class FlatSpace:
    """Every parameter of a search space, active or not, each with a name and a range of its own.

    Where two options give one name different ranges, the second is ``layer.kernel (2)``.
    Parameters of a type that only some tuner knows are left out.
    """

    def __init__(self, space: Mapping[str, Any]) -> None:
        self._space = space
        self._ranges: dict[str, list[BaseDistribution]] = {}
        for name, spec in _specs(space):
            with suppress(ValueError):
                distribution = _distribution(name, spec)
                if distribution not in self._ranges.setdefault(name, []):
                    self._ranges[name].append(distribution)
        self.distributions = {
            self._name(name, one): one for name, ranges in self._ranges.items() for one in ranges
        }

    def nested(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """What a trial receives, from a value for each of the distributions."""
        return draw_parameters(self._space, lambda name, one: params[self._name(name, one)])

    def rename(self, trial: LoggedTrial, *, keeps_others: bool) -> LoggedTrial:
        """The trial with these names and today's ranges, with or without its other parameters."""
        params, distributions = {}, {}
        labels = {key: label for key, _, label in _chosen(self._space, trial.nested_params or {})}
        for name, value in trial.params.items():
            own = trial.distributions.get(name)
            if (key := self._name(name, own)) in self.distributions or keeps_others:
                params[key] = labels.get(name, value)
                if (distribution := self.distributions.get(key, own)) is not None:
                    distributions[key] = distribution
        return dataclasses.replace(trial, params=params, distributions=distributions)

    def _name(self, name: str, distribution: BaseDistribution | None) -> str:
        later = self._ranges.get(name, [])[1:]
        return f"{name} ({later.index(distribution) + 2})" if distribution in later else name


def check_space(space: Any) -> None:
    """Raise unless parameters can be drawn from it, whichever options are chosen."""
    if not check_mapping("The search space", space):
        raise ValueError("The search space is empty. Set searchSpace, or call update_search_space.")
    for name, spec in _specs(space):
        _distribution(name, spec)


def _specs(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, spec in space.items():
        is_typed = isinstance(spec, Mapping) and "_type" in spec
        if is_typed or not prefix:
            yield f"{prefix}{name}", spec
        if is_typed and spec["_type"] == "choice" and isinstance(spec.get("_value"), Sequence):
            for option in filter(_is_nested, spec["_value"]):
                yield from _specs(option, f"{prefix}{name}.")


def distributions_of(
    space: Mapping[str, Any], parameters: Mapping[str, Any]
) -> dict[str, BaseDistribution]:
    """The distribution of each of a trial's parameters that the space describes, by flat name.

    ``flatten(parameters, distributions)`` gives the values. One may lie outside its distribution:
    an imported one, one far out in a normal's tail, or a ``qlognormal`` that was rounded to 0.
    """
    return {key: _distribution(key, spec) for key, spec, _ in _chosen(space, parameters)}


def _chosen(
    space: Mapping[str, Any], parameters: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Each described parameter's flat name, its part of the space, and its value or label."""
    for name, value in parameters.items():
        spec, key = space.get(name), f"{prefix}{name}"
        # Some tuners have types of their own.
        if not (isinstance(spec, Mapping) and spec.get("_type") in _TYPES):
            continue
        if spec["_type"] != "choice" or not _is_nested(value):
            yield key, spec, choice_label(value)
            continue
        name, options = choice_label(value), zip(_labels(spec), spec["_value"], strict=True)
        alike = [pair for pair in options if _is_nested(pair[1]) and choice_label(pair[1]) == name]
        label, option = max(alike, key=lambda pair: _can_give(pair[1], value), default=(name, {}))
        yield key, spec, label
        yield from _chosen(option, value, f"{key}.")


def _can_give(spec: Any, value: Any) -> bool:
    """Whether a value can have come from this part of a space."""
    if _is_nested(spec):
        is_alike = isinstance(value, Mapping) and spec.keys() == value.keys()
        return is_alike and all(_can_give(spec[name], value[name]) for name in spec)
    if not (isinstance(spec, Mapping) and spec.get("_type") in _TYPES):
        return bool(choice_label(spec) == choice_label(value))
    if spec["_type"] == "choice":
        return any(_can_give(option, value) for option in spec["_value"])
    bounds: Any = _distribution("", spec)
    return is_number(value) and bool(bounds.low <= value <= bounds.high)


def _labels(spec: Mapping[str, Any]) -> list[Any]:
    names = [choice_label(option) for option in spec["_value"]]
    return [
        f"{name} ({names[:at].count(name) + 1})" if _is_nested(one) and name in names[:at] else name
        for at, (name, one) in enumerate(zip(names, spec["_value"], strict=True))
    ]


def draw_parameters(
    space: Mapping[str, Any], suggest: Callable[[str, BaseDistribution], Any], prefix: str = ""
) -> dict[str, Any]:
    """A trial's parameters as NNI nests them, from one call of ``suggest`` for each active one.

    Options of one choice may give the same flat name different distributions. A value with a ``q``
    is rounded as NNI rounds it, so it may differ from the one that was suggested.
    """
    parameters = {}
    for name, spec in space.items():
        if prefix and not (isinstance(spec, Mapping) and "_type" in spec):
            parameters[name] = copy.deepcopy(spec)  # The option's _name, or a constant.
            continue
        key = f"{prefix}{name}"
        value = suggest(key, _distribution(key, spec))
        if spec["_type"] != "choice":
            parameters[name] = _rounded(value, spec)
        elif _is_nested(option := _option(spec, value)):
            parameters[name] = draw_parameters(option, suggest, f"{key}.")
        else:
            parameters[name] = copy.deepcopy(option)
    return parameters


def n_points(space: Mapping[str, Any]) -> float:
    """How many different trials the space holds, which is infinite if a parameter is continuous."""
    return math.prod(_n_values(spec) for spec in space.values() if isinstance(spec, Mapping))


def _n_values(spec: Mapping[str, Any]) -> float:
    kind, values = spec.get("_type"), spec.get("_value", ())
    if kind == "choice":
        return sum(n_points(one) if isinstance(one, Mapping) else 1 for one in values)
    if kind == "randint":
        return float(values[1]) - float(values[0])
    if kind in ("quniform", "qloguniform"):
        return (float(values[1]) - float(values[0])) // float(values[2]) + 1
    return math.inf if kind else 1


def _distribution(name: str, spec: Any) -> BaseDistribution:
    if not isinstance(spec, Mapping) or spec.get("_type") not in _TYPES:
        raise ValueError(
            f"The search space's {name!r} needs a _value and a _type among {', '.join(_TYPES)}, "
            f"but is {spec!r:.80}."
        )
    kind, values = spec["_type"], spec.get("_value")
    try:
        if not isinstance(values, Sequence) or isinstance(values, str):
            raise TypeError("It is not a list.")
        if kind == "choice":
            return CategoricalDistribution(_labels(spec))
        if kind == "randint":
            return IntDistribution(math.ceil(float(values[0])), math.ceil(float(values[1])) - 1)
        return _float_distribution(spec)
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"The search space's {name!r} is a {kind}, whose _value must list {_TYPES[kind]}, "
            f"but is {values!r:.80}."
        ) from error


def _float_distribution(spec: Mapping[str, Any]) -> BaseDistribution:
    kind, values = spec["_type"], spec["_value"]
    is_log, q = "log" in kind, float(values[2]) if kind.startswith("q") else None
    low, high = float(values[0]), float(values[1])
    if kind.endswith("normal"):
        mu, reach = low, _N_SIGMAS * high
        low, high = map(math.exp if is_log else float, (mu - reach, mu + reach))
        rounded = _rounded(low, spec)
        low = min(low, rounded or low) if is_log else rounded
        high = max(high, _rounded(high, spec)) if is_log else _rounded(high, spec)
    # NNI clips multiples of q to the bounds, so the steps are even only if those are multiples too.
    is_even = q is not None and not any(_decimal(end) % _decimal(q) for end in (low, high))
    return FloatDistribution(low, high, log=is_log, step=q if is_even and not is_log else None)


def _rounded(value: float, spec: Mapping[str, Any]) -> float:
    kind, values = spec["_type"], spec["_value"]
    if kind == "randint":
        return int(value)
    if kind.startswith("q"):
        value = float(round(value / float(values[2])) * _decimal(values[2]))
    if kind.endswith("uniform"):
        value = min(max(value, float(values[0])), float(values[1]))
    return float(value)


def _decimal(number: Any) -> Decimal:
    """As it was written, so that 3 times 0.1 is 0.3."""
    return Decimal(str(float(number)))


def _option(spec: Mapping[str, Any], label: Any) -> Any:
    alike = [one for own, one in zip(_labels(spec), spec["_value"], strict=True) if own == label]
    # To Python, True is 1.
    same = [option for option in alike if isinstance(option, bool) == isinstance(label, bool)]
    return next(iter(same + alike), None)


def _is_nested(option: Any) -> bool:
    return isinstance(option, Mapping) and "_name" in option
