"""Propose, limit, gate and stop the trials of an NNI experiment."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal.imports import import_extra

if TYPE_CHECKING:
    from nas_surrogate.nni._assessor import SurrogateAssessor
    from nas_surrogate.nni._middleware import LatencyProfiler, SurrogateGate, constraint_filter
    from nas_surrogate.nni._proposing import SurrogateTuner
    from nas_surrogate.nni._report import report
    from nas_surrogate.nni._state import explain
    from nas_surrogate.nni._tuner import GatedTuner

__all__ = [
    "GatedTuner",
    "LatencyProfiler",
    "SurrogateAssessor",
    "SurrogateGate",
    "SurrogateTuner",
    "constraint_filter",
    "explain",
    "report",
]

# Each name's module, and what that needs. NNI gives a tuner ten seconds to start, and nni.nas
# takes most of them to import, so each is imported on first use.
_MODULES = {
    "GatedTuner": ("_tuner", ["nni"]),
    "LatencyProfiler": ("_middleware", ["nni", "pytorch_lightning"]),
    "SurrogateAssessor": ("_assessor", ["nni"]),
    "SurrogateGate": ("_middleware", ["nni", "pytorch_lightning"]),
    "SurrogateTuner": ("_proposing", ["nni"]),
    "constraint_filter": ("_middleware", ["nni", "pytorch_lightning"]),
    "explain": ("_state", []),
    "report": ("_report", ["nni"]),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, needs = _MODULES[name]
    for needed in needs:
        import_extra(needed, extra="nni")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
