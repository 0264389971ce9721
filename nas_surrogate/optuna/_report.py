"""A study's report."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from optuna import Study

from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna._study import builder_of


def report(
    study: Study,
    path: str | os.PathLike[str],
    *,
    constraints: Constraint | Iterable[Constraint] | None = None,
) -> dict[str, Any]:
    """Write one HTML page, which needs no network, on what a study found, saved and may have lost.

    It only reads the storage, so the study may be running, and may have any sampler and pruner.

    Args:
        study: The study.
        path: The file to write. An old one is replaced whole or not at all.
        constraints: The limits to judge by. By default our sampler's, or else those that the
            latest trial ran under.

    Returns:
        The page's facts, as ``nas-surrogate report --json`` prints them.
    """
    if not isinstance(study, Study):
        raise TypeError(
            f"report needs a study, but got a {type(study).__name__}. Pass "
            "optuna.load_study(study_name=..., storage=...), or run `nas-surrogate report`."
        )
    if constraints is None:
        constraints = builder.constraints if (builder := builder_of(study)) else ()
    # Matplotlib is slow to import, and a search does not need it.
    from nas_surrogate.reporting.report import paused_collection, write_report

    with paused_collection():
        log = dataclasses.replace(read_study(study), origin=f"study {study.study_name}")
        return write_report(log, path, as_constraints(constraints))
