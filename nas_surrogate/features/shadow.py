"""Makes the private copy of a model that is run in its place.

``copy.deepcopy`` would copy every weight, is slower than the whole count, and refuses models that
hold a lock or a tensor with a gradient history.
"""

from __future__ import annotations

import collections
import copy
import functools
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from nas_surrogate.features.shapes import META

# By name, because importing some of these classes takes seconds.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AveragedModel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, collections.OrderedDict, set, list})
_TABLES = frozenset(vars(nn.Module()))
# Far enough to reach a cache that a helper object keeps, but not a whole trainer or study.
_MAX_OBJECT_NESTING = 2


class Shadow:
    """Copies modules, the containers and callables that they hold, and example inputs.

    Args:
        real: Whether to copy the tensors' values. If not, they become meta tensors.
        device: Where copied values go. By default each stays on its own device.

    Attributes:
        has_lazy: Whether any tensor copied so far is still waiting for its shape.
    """

    def __init__(self, *, real: bool, device: torch.device | None = None) -> None:
        self.real = real
        self._device = device
        self._copies: dict[int, Any] = {}
        # Keeps the originals alive, so that their ids cannot be reused.
        self._originals: list[Any] = []
        self._object_nesting = 0
        self._custom_modes: list[nn.Module] = []
        self.has_lazy = False

    def model(self, model: nn.Module) -> nn.Module:
        """Return a copy in eval mode, without parallel or compiled wrappers."""
        twin: nn.Module = self.copy(model)
        for module in self._custom_modes:
            module.eval()
        is_parallel = _wrapped_name(type(model)) and getattr(model, "device_ids", None)
        if is_parallel and self._device is None:
            # The wrapper would have moved the inputs, which are copied next, to its GPU.
            self._device = next((weight.device for weight in twin.parameters()), None)
        return twin

    def copy(self, value: Any) -> Any:
        """Return a copy of ``value``, or itself if running a model is not expected to change it."""
        if type(value) in _ATOMS:
            return value
        twin = self._copies.get(id(value))
        if twin is not None:
            return twin
        if type(value) in _CONTAINERS:
            return self._container(value)
        if isinstance(value, Tensor):
            return self._remember(value, self._tensor(value))
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | set | collections.deque):
            return self._container(value)
        if isinstance(value, tuple):
            items = [self.copy(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return tuple.__new__(type(value), items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if type(value) is functools.partial:
            parts = self.copy(value.func), self.copy(value.args), self.copy(value.keywords)
            return functools.partial(parts[0], *parts[1], **parts[2])
        if type(value) is weakref.ref and isinstance(value(), nn.Module):
            return weakref.ref(self.copy(value()))
        if isinstance(value, RemovableHandle):
            return self._handle(value)
        return self._object(value)

    def _remember(self, value: Any, twin: Any) -> Any:
        self._originals.append(value)
        self._copies[id(value)] = twin
        return twin

    def _tensor(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            self.has_lazy = True
            device = (
                (torch.device("cpu") if tensor.is_meta else tensor.device) if self.real else META
            )
            cls: Any = type(tensor)
            return cls(requires_grad=False, device=device, dtype=tensor.dtype)
        if not self.real:
            if tensor.layout != torch.strided or tensor.is_quantized:
                raise NotImplementedError("sparse and quantised tensors need their values")
            twin = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
        elif tensor.is_meta:
            # There are no values to copy. These are valid as variances, masks and indices.
            value = 0.01 if tensor.is_floating_point() else 0
            twin = torch.full(tensor.shape, value, dtype=tensor.dtype, device="cpu")
        else:
            twin = tensor.detach().to(self._device, copy=True)
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, requires_grad=False)
        if type(tensor) in (Tensor, nn.Parameter) or not self.real:
            vars(twin).update(vars(tensor))
        return twin

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            # Its state lives in C++, where only its own deep copy reaches.
            return self._remember(module, copy.deepcopy(module).eval())
        cls = type(module)
        wrapped = _wrapped_name(cls)
        if wrapped is not None:
            twin = self._remember(module, self.copy(module._modules[wrapped]))
            if not hasattr(twin, wrapped):
                # The parent may reach through the wrapper that is no longer there.
                vars(twin)[wrapped] = twin
            return twin

        twin = self._remember(module, object.__new__(cls))
        state = vars(twin)
        nesting, self._object_nesting = self._object_nesting, 0
        for name, value in vars(module).copy().items():
            kind = type(value)
            # Shortcuts for what nearly every attribute is: a number, a size or an empty table.
            if kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, value))):
                state[name] = value
            elif name in _TABLES and kind in _CONTAINERS and not value:
                state[name] = kind()
            elif name != "_compiled_call_impl":
                state[name] = self.copy(value)
        self._object_nesting = nesting
        state["training"] = False
        if cls.train is not nn.Module.train:
            self._custom_modes.append(twin)
        return twin

    def _container(self, container: Any) -> Any:
        twin = self._remember(container, copy.copy(container))
        if isinstance(twin, dict):
            for key, item in tuple(twin.items()):
                new = self.copy(item)
                if new is not item:
                    twin[key] = new
        elif not isinstance(twin, set):
            items = [self.copy(item) for item in twin]
            twin.clear()
            twin.extend(items)
        return twin

    def _function(self, function: types.FunctionType) -> Any:
        """Point a function, such as a hook or a patched ``forward``, at the copies."""
        uncompiled = getattr(function, "_torchdynamo_orig_callable", None)
        if uncompiled is not None:
            return self.copy(uncompiled)
        scope = function.__globals__
        named = [n for n in function.__code__.co_names if isinstance(scope.get(n), nn.Module)]
        cells = function.__closure__ or ()
        if not cells and not named:
            return function
        scope = dict(scope) if named else scope
        unseen = [cell for cell in cells if id(cell) not in self._copies]
        for cell in unseen:
            self._remember(cell, types.CellType())
        twin = types.FunctionType(
            function.__code__,
            scope,
            function.__name__,
            function.__defaults__,
            tuple(self._copies[id(cell)] for cell in cells),
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        self._remember(function, twin)
        for name in named:
            scope[name] = self.copy(scope[name])
        for cell in unseen:
            try:
                contents = cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                continue
            self._copies[id(cell)].cell_contents = self.copy(contents)
        return twin

    def _handle(self, handle: RemovableHandle) -> RemovableHandle:
        """Copy a hook's handle. A lazy module removes its own hook, and must not remove ours."""
        twin = self._remember(handle, object.__new__(RemovableHandle))
        tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
        references = [
            weakref.ref(self.copy(table or collections.OrderedDict())) for table in tables
        ]
        twin.id = handle.id
        twin.hooks_dict_ref, twin.extra_dict_ref = references[0], tuple(references[1:])
        return twin

    def _object(self, value: Any) -> Any:
        cls: Any = type(value)
        if self._object_nesting >= _MAX_OBJECT_NESTING or not _is_plain(cls):
            return value
        twin = self._remember(value, cls.__new__(cls))
        self._object_nesting += 1
        vars(twin).update({name: self.copy(item) for name, item in vars(value).copy().items()})
        self._object_nesting -= 1
        return twin


def _wrapped_name(cls: type) -> str | None:
    """Return the child that a wrapper of torch's runs, unless a subclass changes ``forward``."""
    for base in cls.__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
            return _WRAPPERS[base.__name__]
        if "forward" in vars(base) and not base.__module__.startswith("torch.distributed"):
            break
    return None


def _is_plain(cls: type) -> bool:
    """Whether instances are their ``__dict__`` and nothing more, and a forward might use them."""
    return cls is types.SimpleNamespace or (
        cls.__new__ is object.__new__
        and cls.__dictoffset__ != 0
        and not hasattr(cls, "__del__")
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and not issubclass(cls, torch.optim.Optimizer | torch.utils.data.Dataset)
        and cls.__module__.partition(".")[0] not in ("logging", "threading", "queue", "optuna")
    )
