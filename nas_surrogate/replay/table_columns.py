"""Which column of a table of curves holds what, by its name."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from nas_surrogate.logs.columns import (
    FALLING,
    RISING,
    RUN_NAMES,
    SECONDS_NAMES,
    STEP_NAMES,
    VALUE_NAMES,
    Direction,
    direction_of,
    listing,
    named_column,
    words_of,
)
from nas_surrogate.tables import find_column
from nas_surrogate.tables.columns import holds_lists


@dataclass(frozen=True)
class Roles:
    """The column for each part of a curve. With ``has_lists``, each row is a run."""

    value: str
    run: str | None
    step: str | None
    seconds: str | None
    has_lists: bool

    @property
    def columns(self) -> dict[str, str]:
        roles = {"run": self.run, "step": self.step, "value": self.value, "seconds": self.seconds}
        return {role: column for role, column in roles.items() if column is not None}


def find_roles(
    table: pd.DataFrame,
    *,
    run: str | None,
    step: str | None,
    value: str | None,
    seconds: str | None,
) -> Roles:
    given = {"--run": run, "--step": step, "--value": value, "--seconds": seconds}
    named = {
        flag: named_column(table, flag, name) for flag, name in given.items() if name is not None
    }
    if len(set(named.values())) < len(named):
        flags = " ".join(f"{flag} {column}" for flag, column in named.items())
        raise ValueError(f"Two flags name one column in '{flags}'. Give each its own.")
    free = table.drop(columns=list(named.values()))
    run = named.get("--run") or find_column(free, *RUN_NAMES)
    step = named.get("--step") or find_column(free, *STEP_NAMES)
    seconds = named.get("--seconds") or find_column(free, *SECONDS_NAMES)
    value = named.get("--value")
    if value is None:
        # Beside a curve, a column of single accuracies is only its final value.
        lists = [c for c in free if c not in (step, seconds) and holds_lists(free[c])]
        value = find_column(free[lists], *VALUE_NAMES)
        if value is None and step is not None:
            value = find_column(free, *VALUE_NAMES)
        if value is None:
            metrics = [c for c in lists if words_of(str(c)) & {*RISING, *FALLING, "curve"}]
            value = str(metrics[0]) if len(metrics) == 1 else None
        value = value or find_column(free, *VALUE_NAMES)

    def missing(flag: str, what: str) -> ValueError:
        return ValueError(
            f"No column has a usual name for {what}. Name it with {flag}, "
            f"out of: {listing(list(table))}."
        )

    if value is None:
        raise missing("--value", "the reported value")
    if holds_lists(table[value]):
        if step is not None and not holds_lists(table[step]):
            if "--step" in named:
                raise ValueError(f"--step {step} must hold lists, as {value} does. Leave it out.")
            step = None
        return Roles(value, run, step, seconds, has_lists=True)
    if step is None:
        raise missing("--step", f"the epoch, and {value} holds single values instead of curves")
    if run is None:
        raise missing("--run", "the run")
    return Roles(value, run, step, seconds, has_lists=False)


def find_direction(given: str | None, value: str) -> Direction:
    if given is None:
        if (direction := direction_of(value)) is None:
            raise ValueError(
                f"The name {value!r} does not tell whether more is better. "
                "Add --direction maximize or --direction minimize."
            )
        return direction
    if given not in ("maximize", "minimize"):
        raise ValueError(f"--direction must be maximize or minimize, not {given!r}.")
    return "maximize" if given == "maximize" else "minimize"
