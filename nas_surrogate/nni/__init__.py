"""Propose, limit, gate and stop the trials of an NNI experiment."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal.imports import import_extra

if TYPE_CHECKING:
    from nas_surrogate.nni._assessor import SurrogateAssessor as SurrogateAssessor
    from nas_surrogate.nni._middleware import LatencyProfiler as LatencyProfiler
    from nas_surrogate.nni._middleware import SurrogateGate as SurrogateGate
    from nas_surrogate.nni._middleware import constraint_filter as constraint_filter
    from nas_surrogate.nni._proposing import SurrogateTuner as SurrogateTuner
    from nas_surrogate.nni._report import report as report
    from nas_surrogate.nni._state import explain as explain
    from nas_surrogate.nni._tuner import GatedTuner as GatedTuner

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
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, needs = _MODULES[name]
    for needed in needs:
        import_extra(needed, extra="nni")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
