"""Accuracy and latency surrogates that gate and prune PyTorch architecture searches."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal import legacy as _legacy

if TYPE_CHECKING:
    from nas_surrogate.catalog import load as load
    from nas_surrogate.dataset.description import describe_dataset as describe_dataset
    from nas_surrogate.dataset.surrogate import dataset_surrogate as dataset_surrogate
    from nas_surrogate.features import Features as Features
    from nas_surrogate.features import extract_features as extract_features
    from nas_surrogate.latency.calibrate import calibrate_device as calibrate_device
    from nas_surrogate.latency.measure import measure_latency as measure_latency
    from nas_surrogate.limits.constraints import CustomConstraint as CustomConstraint
    from nas_surrogate.limits.constraints import SizeConstraint as SizeConstraint
    from nas_surrogate.limits.latency import LatencyConstraint as LatencyConstraint
    from nas_surrogate.limits.memory import MemoryConstraint as MemoryConstraint
    from nas_surrogate.limits.shipping import export_model as export_model
    from nas_surrogate.refitting.run import refit as refit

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
__all__ = list(_MODULES)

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
