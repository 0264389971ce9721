"""Lets pickles of earlier releases find the classes that have since moved or gone.

A module that is gone is made up on import. One that is still there, but has lost a name, sets
``__getattr__ = former_names(__name__)``. Each class converts its own old state in ``__setstate__``.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

_PACKAGE = "nas_surrogate."

# For each former module and name, where it is now. None means that only its state is still read.
_ALIASES: dict[str, dict[str, str | None]] = {
    "accuracy.dataset.correction": {
        "Axis": "dataset.correction:KernelAxis",
        "Correction": "dataset.correction:Correction",
    },
    "accuracy.dataset.curve": {
        "LearningCurve": "dataset.offset:LearningCurve",
        "Term": "dataset.offset:CurveTerm",
    },
    "accuracy.dataset.description": {
        "DatasetDescription": "dataset.description:DatasetDescription"
    },
    "accuracy.dataset.surrogate": {
        "DatasetSurrogate": "dataset.surrogate:DatasetSurrogate",
        "Stage2": "dataset.offset:OffsetModel",
        "Task": "dataset.offset:DatasetSummary",
    },
    "accuracy.leaf_tables": {"LeafTables": None},
    "accuracy.trees": {"TreeEnsemble": "surrogates.trees:TreeEnsemble"},
    "formula.formula": {"Formula": "surrogates.formula:Formula"},
    "formula.grouped": {"GroupedFormula": "surrogates.formula:GroupedFormula"},
    "formula.surrogate": {"Card": "surrogates.base:Card"},
    "latency.settings": {"Settings": "latency.settings:TimingSettings"},
    "limits.constraints": {"MemoryConstraint": "limits.memory:MemoryConstraint"},
    "nni._inner": {"InnerTuner": None},
    "nni._profiler": {"LatencyProfiler": "nni._middleware:LatencyProfiler"},
    "nni._screen": {"Screen": None},
    "nni._search": {"Lock": None, "Search": None},
    "nni._session": {"Session": None},
    "pruning.constraints": {"SizeConstraint": "limits.constraints:SizeConstraint"},
    "pruning.forecast": {"Forecast": "logs.record:Forecast"},
    "pruning.latency_constraint": {"LatencyConstraint": "limits.latency:LatencyConstraint"},
    "pruning.record": {"Record": "logs.record:Record"},
    "pruning.rule": {"Rule": None},
    "pruning.settings": {"Settings": None},
    "refitting.sources.nni_ledger": {"Entry": None},
}


class Retired:
    """Holds the state of an object whose class is gone, for its owner to read."""

    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls)


def former_names(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of a module, which finds the names that it once had."""
    aliases = _ALIASES.get(module.removeprefix(_PACKAGE), {})

    def find(name: str) -> Any:
        if name not in aliases:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if (place := aliases[name]) is None:
            return Retired
        new_module, _, new_name = place.partition(":")
        return getattr(importlib.import_module(_PACKAGE + new_module), new_name)

    return find


class _FormerModules:
    """The last of the import system's finders, so it is asked only for what does not exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A former module's packages may be gone too.
        if name.startswith(_PACKAGE) and any(
            f"{_PACKAGE}{m}.".startswith(f"{name}.") for m in _ALIASES
        ):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = former_names(module.__name__)


def install() -> None:
    """Make the former modules importable."""
    sys.meta_path.append(_FormerModules())
