"""thop's count, for people who compare with figures made by it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from nas_surrogate._internal.extras import import_extra
from nas_surrogate.features.counting import count_operators
from nas_surrogate.features.inputs import Inputs
from nas_surrogate.features.record import Features
from nas_surrogate.features.shadow import Shadow
from nas_surrogate.features.tracer import Tracer


class _WithKeywords(nn.Module):
    """Holds a model's keyword arguments, which thop cannot pass."""

    def __init__(self, model: nn.Module, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.kwargs = kwargs

    def forward(self, *args: Any) -> Any:
        return self.model(*args, **self.kwargs)


def count_with_thop(model: nn.Module, inputs: Inputs) -> Features:
    """Return the usual features, but with ``macs`` as thop counts them on a real copy."""
    thop = import_extra("thop", extra="thop")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError(
            "counter='thop' needs module hooks, which TorchScript does not run. "
            "Pass the original model, or use the default counter."
        )
    features, inputs = count_operators(model, inputs)
    shadow = Shadow(real=True)
    twin = shadow.model(model)
    args, kwargs = inputs.build(twin, shadow)
    # The tracer's counts are not used: it keeps random operators off the global generator.
    with Tracer(()).recording(real=True):
        if shadow.has_lazy:
            twin(*args, **kwargs)
        total, _ = thop.profile(_WithKeywords(twin, kwargs), args, verbose=False)
    return dataclasses.replace(
        features, macs=int(total) // (inputs.batch_size or 1), counter="thop"
    )
