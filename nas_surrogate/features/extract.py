"""The entry point."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nas_surrogate.features.record import Features

if TYPE_CHECKING:
    from torch import nn


def extract_features(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Features:
    """Count a copy of ``model`` on one sample of ``input_shape``, or on example inputs."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from nas_surrogate.features.modules import ModuleCounter

    model = copy.deepcopy(model).eval()
    modules = ModuleCounter(model)
    inputs = args or () if input_shape is None else (torch.zeros(1, *input_shape),)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*inputs, **(kwargs or {}))
    return Features(
        macs=counter.get_total_flops() // 2,
        input_shape=None if input_shape is None else tuple(input_shape),
        **modules.fields(batch_size=1),
    )
