"""Recovers what module hooks would have seen inside TorchScript, where they do not run."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from nas_surrogate.features.operators import Args
from nas_surrogate.features.tracer import storage_id

_OPERATOR_OF_CLASS = {"relu6": "hardtanh", "dropout2d": "featuredropout"}


def original_class(module: Any) -> type:
    """Return the class that a script module was compiled from, or a stand-in with its name."""
    *path, name = (
        part
        for part in module._c._type().qualified_name().split(".")[1:]
        if not part.startswith("___torch_mangle")
    )
    cls = getattr(sys.modules.get(".".join(path) or "__main__"), name, None)
    return cls if isinstance(cls, type) else type(name, (), {})


class ScriptWatcher:
    """Attributes the operators that run inside script modules to their layers.

    An operator belongs to the layer whose weight or statistics it reads. Failing that, it belongs
    to a layer without weights that is named like it, if there is one.

    Args:
        classes: Every script module of the model, with its original class.
        on_layer: Called with a layer, and its operator's name, arguments and output.
    """

    def __init__(
        self,
        classes: dict[nn.Module, type],
        on_layer: Callable[[nn.Module, str, Args, Tensor], None],
    ) -> None:
        self._on_layer = on_layer
        self._n_open = 0
        self._owners: dict[int, nn.Module] = {}
        self._namesakes: dict[str, nn.Module] = {}
        for module, cls in classes.items():
            # The public way to add hooks refuses script modules, but Python callers do run them.
            vars(module)["_forward_pre_hooks"] = collections.OrderedDict({-1: self._enter})
            vars(module)["_forward_hooks"] = collections.OrderedDict({-1: self._leave})
            if len(module._modules) == 0:
                state = [getattr(module, name, None) for name in ("weight", "running_mean")]
                tensors = [tensor for tensor in state if isinstance(tensor, Tensor)]
                self._owners.update({storage_id(tensor): module for tensor in tensors})
                if not tensors:
                    name = cls.__name__.lower()
                    self._namesakes[_OPERATOR_OF_CLASS.get(name, name)] = module

    def _enter(self, *_: Any) -> None:
        self._n_open += 1

    def _leave(self, *_: Any) -> None:
        self._n_open -= 1

    def on_call(self, name: str, args: Args, output: Tensor) -> None:
        """Take note of one operator."""
        if not self._n_open:
            return
        layer = self._namesakes.get(name.replace("_", ""))
        for arg in args[:1] if name == "embedding" else args[1:]:
            if isinstance(arg, Tensor):
                layer = self._owners.get(storage_id(arg), layer)
        if layer is not None:
            self._on_layer(layer, name, args, output)
