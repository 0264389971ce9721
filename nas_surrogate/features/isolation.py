"""Keeps a count from changing anything: it runs a private copy, with private random generators.

``copy.deepcopy`` would copy every weight, is slower than the whole count, and refuses models that
hold a lock or a tensor with a gradient history.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import random
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from nas_surrogate.features import _compat
from nas_surrogate.features.operators import Args
from nas_surrogate.features.shapes import META

# By name, because importing some of these classes takes seconds.
_WRAPPERS = (
    "DataParallel",
    "DistributedDataParallel",
    "AveragedModel",
    "OptimizedModule",
    "ActivationWrapper",
)
_SHARDED = {"FullyShardedDataParallel": "FSDP", "FSDPModule": "fully_shard", "DTensor": "DTensor"}
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, collections.OrderedDict, set, list})
_TABLES = frozenset(vars(nn.Module()))
# Far enough to reach a cache that a helper object keeps, but not a whole trainer or study.
_MAX_OBJECT_NESTING = 2


class ShardedModelError(ValueError):
    """A model's weights are spread over several processes, so one alone cannot run it."""

    def __str__(self) -> str:
        return (
            f"The model is sharded by {self.args[0]}, so it cannot be counted or exported. "
            "Pass it before it is sharded, or one built under torch.device('meta')."
        )


class ModelCopier:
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
        clone: nn.Module = self.copy(model)
        for module in self._custom_modes:
            module.eval()
        cls: type = type(model)
        is_parallel = _is_wrapper(cls) and getattr(model, "device_ids", None)
        if is_parallel and self._device is None:
            # The wrapper would have moved the inputs, which are copied next, to its GPU.
            self._device = next((weight.device for weight in clone.parameters()), None)
        return clone

    def copy(self, value: Any) -> Any:
        """Return a copy of ``value``, or itself if running a model is not expected to change it."""
        if type(value) in _ATOMS:
            return value
        clone = self._copies.get(id(value))
        if clone is not None:
            return clone
        if type(value) in _CONTAINERS:
            return self._container(value)
        if isinstance(value, Tensor):
            return self._remember(value, self._tensor(value))
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | set | collections.deque):
            return self._container(value)
        if type(value) is PackedSequence:
            # Its batch sizes are read, so they keep their values and stay on the CPU.
            return value._replace(data=self.copy(value.data))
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

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Have copies hold ``new`` wherever the original holds ``old``."""
        self._remember(old, new)

    def _remember(self, value: Any, clone: Any) -> Any:
        self._originals.append(value)
        self._copies[id(value)] = clone
        return clone

    def _tensor(self, tensor: Tensor) -> Tensor:
        _refuse_sharded(type(tensor))
        if _compat.FLAT_PARAMETER in vars(tensor):
            raise ShardedModelError("FSDP")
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
            clone = torch.empty(size=tensor.shape, dtype=tensor.dtype, device=META)
        elif tensor.is_meta:
            # There are no values to copy. These are valid as variances, masks and indices.
            value = 0.01 if tensor.is_floating_point() else 0
            clone = torch.full(tensor.shape, value, dtype=tensor.dtype, device="cpu")
        else:
            clone = tensor.detach().to(self._device, copy=True)
        if isinstance(tensor, nn.Parameter):
            clone = nn.Parameter(clone, requires_grad=False)
        if type(tensor) in (Tensor, nn.Parameter) or not self.real:
            vars(clone).update(vars(tensor))
        return clone

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            # Its state lives in C++, where only its own deep copy reaches.
            return self._remember(module, copy.deepcopy(module).eval())
        cls: Any = type(module)
        _refuse_sharded(cls)
        if _is_wrapper(cls):
            wrapped, child = next(module.named_children())
            clone = self._remember(module, self.copy(child))
            if not hasattr(clone, wrapped):
                # The parent may reach through the wrapper that is no longer there.
                vars(clone)[wrapped] = clone
            return clone

        clone = self._remember(module, object.__new__(cls))
        state = vars(clone)
        nesting, self._object_nesting = self._object_nesting, 0
        state.update(vars(module))
        state.pop(_compat.COMPILED_CALL, None)
        for name, value in tuple(state.items()):
            kind = type(value)
            # Shortcuts for what nearly every attribute is: an empty table, a number or a size.
            if kind in _CONTAINERS and not value and name in _TABLES:
                state[name] = kind()
            elif not (kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, value)))):
                state[name] = self.copy(value)
        self._object_nesting = nesting
        state["training"] = False
        if cls.train is not nn.Module.train:
            self._custom_modes.append(clone)
        return clone

    def _container(self, container: Any) -> Any:
        clone = self._remember(container, copy.copy(container))
        if isinstance(clone, dict):
            for key, item in tuple(clone.items()):
                new = self.copy(item)
                if new is not item:
                    clone[key] = new
        elif not isinstance(clone, set):
            items = [self.copy(item) for item in clone]
            clone.clear()
            clone.extend(items)
        return clone

    def _function(self, function: types.FunctionType) -> Any:
        """Point a function, such as a hook or a patched ``forward``, at the copies."""
        uncompiled = getattr(function, _compat.UNCOMPILED_FUNCTION, None)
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
        clone = types.FunctionType(
            function.__code__,
            scope,
            function.__name__,
            function.__defaults__,
            tuple(self._copies[id(cell)] for cell in cells),
        )
        clone.__kwdefaults__ = function.__kwdefaults__
        vars(clone).update(vars(function))
        self._remember(function, clone)
        for name in named:
            scope[name] = self.copy(scope[name])
        for cell in unseen:
            try:
                contents = cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                continue
            self._copies[id(cell)].cell_contents = self.copy(contents)
        return clone

    def _handle(self, handle: RemovableHandle) -> RemovableHandle:
        """Copy a hook's handle. A lazy module removes its own hook, and must not remove ours."""
        clone = self._remember(handle, object.__new__(RemovableHandle))
        tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
        references = [
            weakref.ref(self.copy(table or collections.OrderedDict())) for table in tables
        ]
        clone.id = handle.id
        clone.hooks_dict_ref, clone.extra_dict_ref = references[0], tuple(references[1:])
        return clone

    def _object(self, value: Any) -> Any:
        cls: Any = type(value)
        if self._object_nesting >= _MAX_OBJECT_NESTING or not _is_plain(cls):
            return value
        clone = self._remember(value, cls.__new__(cls))
        self._object_nesting += 1
        vars(clone).update({name: self.copy(item) for name, item in vars(value).copy().items()})
        self._object_nesting -= 1
        return clone


@functools.lru_cache
def _refuse_sharded(cls: type) -> None:
    for base in cls.__mro__:
        if base.__name__ in _SHARDED and base.__module__.startswith("torch."):
            raise ShardedModelError(_SHARDED[base.__name__])


@functools.lru_cache
def _is_wrapper(cls: type) -> bool:
    """Whether it is a wrapper of torch's, or a subclass of one that keeps its ``forward``."""
    for base in cls.__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
            return True
        if "forward" in vars(base) and not base.__module__.startswith("torch.distributed"):
            break
    return False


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


class PrivateGenerators:
    """Runs torch's random operators on generators of its own, one for each device.

    Saving and restoring the global generator instead would rewind other threads' draws.
    """

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def run(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        """Call a random operator, with a private generator if it can take one."""
        seeded = _seeded_overload(func)
        if seeded is None:
            return func(*args, **kwargs)
        devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        named = dict(zip(_argument_types(func), args, strict=False))
        return seeded(**{**named, **kwargs, "generator": self._generators[device]})


@functools.cache
def _seeded_overload(func: Any) -> Any:
    """Find the overload with the same arguments as ``func`` and a generator."""
    wanted = {**_argument_types(func), "generator": "Optional[Generator]"}
    packet = func.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((one for one in overloads if _argument_types(one) == wanted), None)


def _argument_types(func: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in _compat.schema(func).arguments}


@contextlib.contextmanager
def restore_global_generators(*, in_main_thread: bool = False) -> Iterator[None]:
    """Undo draws from ``random`` and ``numpy.random``, and reseeding, which cannot be redirected.

    With other threads alive this does nothing, as it could make them repeat their draws. With
    ``in_main_thread`` it acts in that thread all the same, for callers whose rivals run in pools.
    """
    is_main = in_main_thread and threading.current_thread() is threading.main_thread()
    if threading.active_count() > 1 and not is_main:
        yield
        return
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        # Numpy reads the key item by item, which is twenty times quicker from a list.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    # Asking any sooner would start CUDA, which takes seconds and rules out a later fork.
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        torch.cuda.set_rng_state_all(cuda_states)


_stance_lock = threading.Lock()
_stance = contextlib.ExitStack()
_n_holders = 0


@contextlib.contextmanager
def compiler_held_back() -> Iterator[None]:
    """Run compiled functions as plain ones, in every thread, until the last holder has left."""
    global _n_holders
    with _stance_lock:
        if not _n_holders:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _n_holders += 1
    try:
        yield
    finally:
        with _stance_lock:
            _n_holders -= 1
            if not _n_holders:
                _stance.close()
