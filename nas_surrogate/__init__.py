"""Accuracy and latency surrogates that gate and prune PyTorch architecture searches."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal import legacy as _legacy

if TYPE_CHECKING:
    from nas_surrogate.catalog import load
    from nas_surrogate.dataset.description import describe_dataset
    from nas_surrogate.dataset.surrogate import dataset_surrogate
    from nas_surrogate.features import Features, extract_features
    from nas_surrogate.latency.calibrate import calibrate_device
    from nas_surrogate.latency.measure import measure_latency
    from nas_surrogate.limits.constraints import CustomConstraint, SizeConstraint
    from nas_surrogate.limits.latency import LatencyConstraint
    from nas_surrogate.limits.memory import MemoryConstraint
    from nas_surrogate.limits.shipping import export_model
    from nas_surrogate.refitting.run import refit

__all__ = [
    "CustomConstraint",
    "Features",
    "LatencyConstraint",
    "MemoryConstraint",
    "SizeConstraint",
    "calibrate_device",
    "dataset_surrogate",
    "describe_dataset",
    "export_model",
    "extract_features",
    "load",
    "measure_latency",
    "refit",
]

# Each name is imported on first use, so that importing the package stays quick.
_MODULES = {
    "CustomConstraint": "limits.constraints",
    "Features": "features",
    "LatencyConstraint": "limits.latency",
    "MemoryConstraint": "limits.memory",
    "SizeConstraint": "limits.constraints",
    "calibrate_device": "latency.calibrate",
    "dataset_surrogate": "dataset.surrogate",
    "describe_dataset": "dataset.description",
    "export_model": "limits.shipping",
    "extract_features": "features",
    "load": "catalog",
    "measure_latency": "latency.measure",
    "refit": "refitting.run",
}

_legacy.install()

_IN_OPTUNA = ("MaxTrainedTrials", "SurrogatePruner", "SurrogateSampler", "explain", "gate")


def __getattr__(name: str) -> Any:
    if name in _IN_OPTUNA:
        raise AttributeError(f"{name} is in {__name__}.optuna. Import it from there.")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
