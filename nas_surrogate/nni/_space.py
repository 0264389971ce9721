"""NNI's search space as flat parameters with Optuna's distributions, and back.

A nested parameter is named by its path, as ``layer.kernel``, and a choice holds the
:func:`choice_label` of each option. Of two nested options named ``conv``, one is ``conv (2)``.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from nas_surrogate._internal.checks import is_number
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


@dataclasses.dataclass
class _Parameter:
    """What stands in place of a ``_type`` and a ``_value`` in a space that has been read.

    Attributes:
        path: Its name in a stored trial.
        key: Its name for the model. Where two options give one path different ranges, the second
            is ``layer.kernel (2)``.
        options: Those of a choice, each with its label.
    """

    path: str
    key: str
    spec: Mapping[str, Any]
    distribution: Any
    options: list[tuple[Any, Any]]


class SearchSpace:
    """A search space, read once.

    Attributes:
        given: As the user wrote it.
        distributions: That of every parameter, active or not.
        problems: Why each of the others is left out. Some tuners have types of their own.
        n_points: How many different trials it holds. A continuous parameter makes that infinite.
    """

    def __init__(self, given: Any) -> None:
        self.given = given if isinstance(given, Mapping) else {}
        self.distributions: dict[str, BaseDistribution] = {}
        self.problems: list[str] = []
        self._root = self._read(self.given, "")
        self.n_points = _n_values(self._root) if self._root and not self.problems else math.inf

    def check(self) -> None:
        """Raise unless parameters can be drawn from it, whichever options are chosen."""
        empty = "The search space is empty. Set searchSpace, or call update_search_space."
        if self.problems or not self.given:
            raise ValueError(next(iter(self.problems), empty))

    def nested(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """What a trial receives, from a value for each active one of the distributions.

        A value with a ``q`` is rounded as NNI rounds it.
        """
        return dict(_nested(self._root, params))

    def distributions_of(self, parameters: Mapping[str, Any]) -> dict[str, BaseDistribution]:
        """By path, the distribution of each of a trial's parameters that it describes.

        A value may lie outside its own: an imported one, one far out in a normal's tail, or a
        ``qlognormal`` that was rounded to 0.
        """
        return {one.path: one.distribution for one, _ in _chosen(self._root, parameters)}

    def renamed(self, trial: LoggedTrial, *, keeps_others: bool) -> LoggedTrial:
        """The trial with these names and today's ranges, with or without its other parameters."""
        chosen = [*_chosen(self._root, trial.nested_params or {})]
        others = trial.params.keys() - {one.path for one, _ in chosen} if keeps_others else ()
        params = {name: value for name, value in trial.params.items() if name in others}
        distributions = {name: one for name, one in trial.distributions.items() if name in others}
        for one, value in chosen:
            params[one.key], distributions[one.key] = value, one.distribution
        return dataclasses.replace(trial, params=params, distributions=distributions)

    def _read(self, space: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        found = dict(space)
        for name, spec in space.items():
            if prefix and not (isinstance(spec, Mapping) and "_type" in spec):
                continue  # The option's _name, or a constant.
            try:
                own = _distribution(path := f"{prefix}{name}", spec)
            except ValueError as error:
                self.problems.append(str(error))
                continue
            keys = (f"{path} ({n})" if n > 1 else path for n in itertools.count(1))
            key = next(key for key in keys if self.distributions.setdefault(key, own) == own)
            options = [
                (label, self._read(option, f"{path}.") if _is_nested(option) else option)
                for label, option in zip(getattr(own, "choices", ()), spec["_value"], strict=False)
            ]
            found[name] = _Parameter(path, key, spec, own, options)
        return found


def _nested(part: Any, params: Mapping[str, Any]) -> Any:
    if type(part) is dict:
        return {name: _nested(one, params) for name, one in part.items()}
    if not isinstance(part, _Parameter):
        return copy.deepcopy(part)
    value = params[part.key]
    if not part.options:
        return _rounded(value, part.spec)
    # To Python, True is 1.
    alike = (pair for pair in part.options if pair[0] == value)
    _, option = max(alike, key=lambda pair: isinstance(pair[0], bool) == isinstance(value, bool))
    return _nested(option, params)


def _chosen(
    space: Mapping[str, Any], parameters: Mapping[str, Any]
) -> Iterator[tuple[_Parameter, Any]]:
    """Each of a trial's parameters that the space describes, with its value or its label."""
    for name, value in parameters.items():
        if isinstance(one := space.get(name), _Parameter):
            label, options = choice_label(value), one.options if _is_nested(value) else []
            alike = [o for o in options if _is_nested(o[1]) and choice_label(o[1]) == label]
            label, option = max(alike, key=lambda o: _can_give(o[1], value), default=(label, None))
            yield one, label
            yield from _chosen(option, value) if option else ()


def _can_give(part: Any, value: Any) -> bool:
    """Whether a value can have come from this part of a space."""
    if _is_nested(part):
        is_alike = isinstance(value, Mapping) and part.keys() == value.keys()
        return is_alike and all(_can_give(part[name], value[name]) for name in part)
    if not isinstance(part, _Parameter):
        return bool(choice_label(part) == choice_label(value))
    if part.options:
        return any(_can_give(option, value) for _, option in part.options)
    return is_number(value) and bool(part.distribution.low <= value <= part.distribution.high)


def _n_values(part: Any) -> float:
    if not isinstance(part, _Parameter):
        return math.prod(map(_n_values, part.values())) if isinstance(part, dict) else 1
    if part.options:
        return sum(_n_values(option) for _, option in part.options)
    kind, span = part.spec["_type"], float(part.distribution.high - part.distribution.low)
    if kind in ("quniform", "qloguniform"):
        return span // float(part.spec["_value"][2]) + 1
    return span + 1 if kind == "randint" else math.inf


def _labels(options: Sequence[Any]) -> list[Any]:
    names = [choice_label(option) for option in options]
    return [
        f"{name} ({names[:at].count(name) + 1})" if _is_nested(one) and name in names[:at] else name
        for at, (name, one) in enumerate(zip(names, options, strict=True))
    ]


def _distribution(name: str, spec: Any) -> BaseDistribution:
    if not isinstance(spec, Mapping) or str(spec.get("_type")) not in _TYPES:
        raise ValueError(
            f"The search space's {name!r} needs a _value and a _type among {', '.join(_TYPES)}, "
            f"but is {spec!r:.80}."
        )
    kind, values = spec["_type"], spec.get("_value")
    try:
        if not isinstance(values, Sequence) or isinstance(values, str):
            raise TypeError("It is not a list.")
        if kind == "choice":
            return CategoricalDistribution(_labels(values))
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


def _is_nested(option: Any) -> bool:
    return isinstance(option, Mapping) and "_name" in option
