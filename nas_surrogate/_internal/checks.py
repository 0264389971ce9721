"""Checks on arguments and stored fields, with errors that name the value."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


def wrong_field(name: str, expected: str, value: object) -> ValueError:
    """The error for a field that holds something else than ``expected``."""
    return ValueError(f"{name} must be {expected}, but got {reprlib.repr(value)}.")


def check_text(name: str, value: object) -> str:
    """Return ``value`` if it is a string."""
    if not isinstance(value, str):
        raise wrong_field(name, "text", value)
    return value


def check_number(name: str, value: object) -> float:
    """Return ``value`` as a plain float if it is a finite number."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if math.isfinite(value):
                return float(value)
    raise wrong_field(name, "a finite number", value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise wrong_field(name, " or ".join(map(repr, choices)), value)
    return value


def check_mapping(name: str, value: object) -> Mapping[str, Any]:
    """Return ``value`` if it maps names to values."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise wrong_field(name, "a mapping with text keys", value)
    return value


def check_record(
    name: str, value: object, *, required: Collection[str], optional: Collection[str] = ()
) -> Mapping[str, Any]:
    """Return ``value`` if it has the required fields and no unknown one, which may be a typo."""
    record = check_mapping(name, value)
    if missing := [key for key in required if key not in record]:
        raise ValueError(f"{name} lacks the field {', '.join(map(repr, missing))}.")
    known = [*required, *optional]
    if unknown := [key for key in record if key not in known]:
        raise ValueError(
            f"{name} has the unknown field {reprlib.repr(unknown[0])}. "
            f"Its fields are {', '.join(known)}."
        )
    return record


def check_count(name: str, value: object) -> int:
    """Return ``value`` as a plain int if it is an integer from 1. A float is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise wrong_field(name, "a whole number from 1", value)
    return int(value)


def check_whole_number(name: str, value: object, least: int = 1) -> int:
    """As ``check_count``, but for JSON, in which 3.0 is 3."""
    number = check_number(name, value)
    if number < least or not number.is_integer():
        raise wrong_field(name, f"a whole number from {least}", value)
    return int(number)


def is_number(value: object) -> bool:
    """Whether ``value`` is a finite number, which a flag is not."""
    if type(value) is float:  # The common case, without the slow abstract check.
        return math.isfinite(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_limit(name: str, value: object) -> None:
    """Raise unless ``value`` is a positive, finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, but got {value!r}.")


def read_as(kind: Any, name: str, value: Any) -> Any:
    """A value from JSON, checked against an annotation, which may be nested.

    A record is a class with annotated fields, or a dict from its fields to their annotations.
    """
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else read_as(parts[0], name, value)
    if origin in (list, Sequence):
        if not isinstance(value, list):
            raise wrong_field(name, "a list", value)
        return [read_as(parts[0], f"Each of {name.removeprefix('Each of ')}", v) for v in value]
    if origin is Mapping:
        items = check_mapping(name, value).items()
        return {key: read_as(parts[1], f"{name}[{key!r}]", one) for key, one in items}
    if kind in (float, str):
        return check_number(name, value) if kind is float else check_text(name, value)
    if kind is bool and not isinstance(value, bool):
        raise wrong_field(name, "true or false", value)
    if kind in (bool, Any):
        return value
    fields = kind if isinstance(kind, dict) else get_type_hints(kind)
    record = check_record(name, value, required=fields)
    read = {key: read_as(one, f"{name}.{key}", record[key]) for key, one in fields.items()}
    return read if fields is kind else kind(**read)
