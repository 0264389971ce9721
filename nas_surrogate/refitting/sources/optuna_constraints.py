"""Optuna's constraints. The adapter reads them too, so this imports nothing heavy."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any


def breaks_a_constraint(system_attrs: Mapping[str, Any]) -> bool:
    """Whether Optuna holds a trial to be infeasible, by our limits or the user's own.

    It goes by the attributes, as those are all that Optuna 4 or an export has: a list under one
    key, which a file holds as text, or a key for each constraint.
    """
    for key, value in system_attrs.items():
        if key.partition(":")[0].lower() == "constraints" and value is not None:
            if isinstance(value, str):
                value = re.findall(r"[^\s,()\[\]]+", value)
            if any(float(one) > 0 for one in (value if isinstance(value, Iterable) else [value])):
                return True
    return False
