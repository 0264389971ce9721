"""NNI's search space as flat parameters with Optuna's distributions, and back.

A nested parameter is named by its path, as ``layer.kernel``, and a choice holds the
:func:`choice_label` of each option. Optuna is imported on first use, as a tuner must start quickly.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from nas_surrogate.logs.nni_metrics import choice_label

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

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


def distributions_of(
    space: Mapping[str, Any], parameters: Mapping[str, Any], prefix: str = ""
) -> dict[str, BaseDistribution]:
    """The distribution of each of a trial's parameters that the space describes, by flat name.

    ``flatten(parameters, distributions)`` gives the values. One may lie outside its distribution:
    an imported one, one far out in a normal's tail, or a ``qlognormal`` that was rounded to 0.
    """
    found = {}
    for name, value in parameters.items():
        spec = space.get(name)
        # Some tuners have types of their own.
        if isinstance(spec, Mapping) and spec.get("_type") in _TYPES:
            key = f"{prefix}{name}"
            found[key] = _distribution(key, spec)
            if spec["_type"] == "choice" and _is_nested(value):
                found |= distributions_of(
                    _option(spec, choice_label(value)) or {}, value, f"{key}."
                )
    return found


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
    from optuna.distributions import CategoricalDistribution, IntDistribution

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
            return CategoricalDistribution([choice_label(option) for option in values])
        if kind == "randint":
            return IntDistribution(math.ceil(float(values[0])), math.ceil(float(values[1])) - 1)
        return _float_distribution(spec)
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"The search space's {name!r} is a {kind}, whose _value must list {_TYPES[kind]}, "
            f"but is {values!r:.80}."
        ) from error


def _float_distribution(spec: Mapping[str, Any]) -> BaseDistribution:
    from optuna.distributions import FloatDistribution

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
    alike = [option for option in spec["_value"] if choice_label(option) == label]
    # To Python, True is 1.
    same = [option for option in alike if isinstance(option, bool) == isinstance(label, bool)]
    return next(iter(same + alike), None)


def _is_nested(option: Any) -> bool:
    return isinstance(option, Mapping) and "_name" in option
