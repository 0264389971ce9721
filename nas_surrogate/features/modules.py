"""Counts that come from the tree of modules, in the conventions of the LEMUR data set."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

_RESIDUAL_NAME = re.compile("residual|resnet|skip|shortcut", re.IGNORECASE)
_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
_NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)


class ModuleCounter:
    """Watches the modules of a private copy of a model while it runs."""

    def __init__(self, model: nn.Module) -> None:
        self._root = model
        self._modules = list(model.modules())
        self._flops = 0
        self._elements = 0
        for module in self._modules:
            module.register_forward_hook(self._on_call)

    def _on_call(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, torch.Tensor):
            return
        if not module._modules:
            self._elements += output.numel()
        if isinstance(module, nn.Conv2d):
            self._flops += 2 * math.prod(module.kernel_size) * module.in_channels * output.numel()
        elif isinstance(module, nn.Linear):
            self._flops += 2 * module.in_features * module.out_features * output.shape[0]
        elif isinstance(module, nn.BatchNorm2d):
            self._flops += 2 * output.numel()

    def fields(self, batch_size: int) -> dict[str, Any]:
        """Return the fields of ``Features`` that modules determine."""
        modules = self._modules
        params = sum(p.numel() for p in self._root.parameters() if not is_lazy(p))
        convs = [m for m in modules if isinstance(m, nn.Conv2d)]
        return {
            "params": params,
            "layers": sum(not m._modules for m in modules),
            "conv_count": len(convs),
            "depthwise_conv_count": sum(1 < m.groups == m.in_channels for m in convs),
            "linear_count": sum(isinstance(m, nn.Linear) for m in modules),
            "norm_count": sum(isinstance(m, _NORMS) for m in modules),
            "activation_elements": self._elements // batch_size,
            "lemur": {
                "nn_total_params": params,
                "nn_flops": self._flops // batch_size,
                "nn_total_layers": len(modules),
                "nn_max_depth": _nesting(self._root),
                "nn_has_attention": int(any(isinstance(m, nn.MultiheadAttention) for m in modules)),
                "nn_has_residual": int(
                    any(
                        isinstance(m, nn.Identity) or _RESIDUAL_NAME.search(type(m).__name__)
                        for m in modules[1:]
                    )
                ),
                "nn_dropout_count": sum(isinstance(m, _DROPOUTS) for m in modules),
            },
        }


def _nesting(module: nn.Module) -> int:
    return max((1 + _nesting(child) for child in module.children()), default=0)
