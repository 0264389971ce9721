"""Counts that come from the tree of modules, in the conventions of the LEMUR data set."""

from __future__ import annotations

import collections
import inspect
import math
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nas_surrogate.features import _compat
from nas_surrogate.features.inputs import tensors_in
from nas_surrogate.features.operators import Args, describe_convolution
from nas_surrogate.features.record import StoredWeights
from nas_surrogate.features.tracer import storage_id

_RESIDUAL_NAME = re.compile("residual|resnet|skip|shortcut", re.IGNORECASE)
_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SEQUENCES = (nn.RNNBase, nn.MultiheadAttention)
_WATCHED = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, *_SEQUENCES)


class ModuleCounter:
    """Watches a private copy of a model while it runs. Its hooks are never removed.

    Attributes:
        on_operator: For a model with TorchScript in it, to be called with every operator.
        sequence_first: The first two dimensions of each input to a layer that takes the
            sequence before the batch.
    """

    def __init__(self, model: nn.Module) -> None:
        self._root = model
        self._classes: dict[nn.Module, type] = {}
        self._nesting: dict[nn.Module, int] = {}
        self._scripted: dict[nn.Module, type] = {}
        self._depthwise: set[nn.Module] = set()
        self._sizes: dict[int, int] = {}
        self._flops = 0
        self._elements = 0
        self.sequence_first: set[tuple[int, ...]] = set()
        self._visit(model)
        self._scripts = ScriptWatcher(self._scripted)
        self.on_operator = self._on_scripted if self._scripted else None

    def _visit(self, module: nn.Module) -> int:
        if module in self._classes:
            return self._nesting.get(module, 0)
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        self._classes[module] = original_class(module) if is_scripted else type(module)
        children, parameters = _compat.members(module)
        self._sizes.update({id(one): one.numel() for one in parameters if not is_lazy(one)})
        below = [self._visit(child) for child in children]
        nesting = self._nesting[module] = 1 + max(below, default=-1)
        if is_scripted:
            self._scripted[module] = self._classes[module]
        elif nesting == 0 or isinstance(module, _WATCHED):
            _compat.add_hook(module, self._on_module)
            if isinstance(module, _CONVS) and 1 < module.groups == module.in_channels:
                self._depthwise.add(module)
        return nesting

    def _on_module(self, module: Any, args: Args, output: Any) -> None:
        x = args[0] if args and isinstance(args[0], Tensor) else output
        if isinstance(module, _SEQUENCES) and not module.batch_first and isinstance(x, Tensor):
            self.sequence_first.add(tuple(x.shape[:2]))
        if self._nesting[module] == 0:
            tensors = [output] if isinstance(output, Tensor) else tensors_in(output)
            self._elements += sum(map(Tensor.numel, tensors))
        if not isinstance(output, Tensor):
            return
        if isinstance(module, nn.Conv2d):
            self._flops += 2 * math.prod(module.kernel_size) * module.in_channels * output.numel()
        elif isinstance(module, nn.Linear):
            self._flops += 2 * module.in_features * module.out_features * x.shape[0]
        elif isinstance(module, nn.BatchNorm2d):
            self._flops += 2 * output.numel()

    def _on_scripted(self, name: str, args: Args, output: Tensor) -> None:
        if "quantized" in name and self._scripts.n_open:
            given = (one for arg in args for one in (arg if isinstance(arg, list) else [arg]))
            packs = (one for one in given if isinstance(one, torch.ScriptObject))
            self._sizes.update({hash(pack): _n_packed_elements(pack) for pack in packs})
        if (module := self._scripts.layer_of(name, args)) is None:
            return
        cls = self._classes[module]
        self._elements += output.numel()
        if issubclass(cls, _CONVS) and "conv" in name:
            kind, conv = describe_convolution(name, args, output)
            if issubclass(cls, nn.Conv2d):
                self._flops += 2 * math.prod(conv.kernel) * conv.in_channels * output.numel()
            if kind == "depthwise_conv":
                self._depthwise.add(module)
        elif issubclass(cls, nn.Linear) and name == "linear":
            self._flops += 2 * args[1].numel() * args[0].shape[0]
        elif issubclass(cls, nn.BatchNorm2d):
            self._flops += 2 * output.numel()

    def fields(self, batch_size: int, weights: StoredWeights) -> dict[str, Any]:
        """Return the fields of ``Features`` that modules determine, once the model has run."""
        classes = list(self._classes.values())
        n_of_class = collections.Counter(classes)
        params = sum(self._sizes.values()) + sum(map(_n_packed_params, self._classes))
        if self._scripted:
            # Freezing turns parameters into constants of the graph.
            params = max(params, weights.matrix_elements)

        def count(kinds: type | tuple[type, ...]) -> int:
            return sum([n for cls, n in n_of_class.items() if issubclass(cls, kinds)])

        # LEMUR calls every root class "Net", so the root's name must not matter.
        has_residual = count(nn.Identity) or any(
            _RESIDUAL_NAME.search(cls.__name__) for cls in set(classes[1:])
        )
        return {
            "params": params,
            "layers": sum(nesting == 0 for nesting in self._nesting.values()),
            "conv_count": count(_CONVS),
            "depthwise_conv_count": len(self._depthwise),
            "linear_count": count(nn.Linear),
            "norm_count": count((_compat.NORM_BASE, nn.LayerNorm, nn.GroupNorm)),
            "activation_elements": self._elements // batch_size,
            "lemur": {
                "nn_total_params": params,
                "nn_flops": self._flops // batch_size,
                "nn_total_layers": len(classes),
                "nn_max_depth": self._nesting[self._root],
                "nn_has_attention": int(count(nn.MultiheadAttention) > 0),
                "nn_has_residual": int(bool(has_residual)),
                "nn_dropout_count": count(_DROPOUTS),
            },
        }


_OPERATOR_OF_CLASS = {"relu6": "hardtanh", "dropout2d": "featuredropout"}


def _n_packed_params(module: nn.Module) -> int:
    """A quantised layer keeps its weights out of its parameters, and hands them out by methods."""
    if not type(module).__module__.startswith("torch.ao."):
        return 0
    getters = (getattr(module, name, None) for name in ("weight", "bias", "get_weight", "get_bias"))
    return sum(t.numel() for get in getters if inspect.ismethod(get) for t in tensors_in(get()))


def _n_packed_elements(value: Any) -> int:
    """The weights in what TorchScript hands a quantised operator. Integers are its settings."""
    if isinstance(value, Tensor):
        return value.numel() * (value.is_quantized or value.is_floating_point())
    if isinstance(value, torch.ScriptObject):
        return _n_packed_elements(value.__getstate__())
    return sum(map(_n_packed_elements, value)) if isinstance(value, list | tuple) else 0


def original_class(module: Any) -> type:
    """Return the class that a script module was compiled from, or a stand-in with its name."""
    *path, name = _compat.original_class_name(module)
    cls = getattr(sys.modules.get(".".join(path) or "__main__"), name, None)
    return cls if isinstance(cls, type) else type(name, (), {})


class ScriptWatcher:
    """Attributes the operators that run inside script modules to their layers.

    An operator belongs to the layer whose weight or statistics it reads. Failing that, it belongs
    to a layer without weights that is named like it, if there is one.

    Args:
        classes: Every script module of the model, with its original class.
    """

    def __init__(self, classes: dict[nn.Module, type]) -> None:
        self.n_open = 0
        self._owners: dict[int, nn.Module] = {}
        self._namesakes: dict[str, nn.Module] = {}
        for module, cls in classes.items():
            _compat.add_hook(module, self._enter, before=True)
            _compat.add_hook(module, self._leave)
            if not list(module.children()):
                state = [getattr(module, name, None) for name in ("weight", "running_mean")]
                tensors = [tensor for tensor in state if isinstance(tensor, Tensor)]
                self._owners.update({storage_id(tensor): module for tensor in tensors})
                if not tensors:
                    name = cls.__name__.lower()
                    self._namesakes[_OPERATOR_OF_CLASS.get(name, name)] = module

    def _enter(self, *_: Any) -> None:
        self.n_open += 1

    def _leave(self, *_: Any) -> None:
        self.n_open -= 1

    def layer_of(self, name: str, args: Args) -> nn.Module | None:
        """The scripted layer that is running this operator, if any."""
        if not self.n_open:
            return None
        layer = self._namesakes.get(name.replace("_", ""))
        for arg in args[:1] if name == "embedding" else args[1:]:
            if isinstance(arg, Tensor):
                layer = self._owners.get(storage_id(arg), layer)
        return layer
