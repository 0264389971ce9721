"""Runs one operator on shapes alone: by rule, from memory, or through torch's meta kernel."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nas_surrogate.features.operators import Args, Operator
from nas_surrogate.features.shapes import META, RULES, ShapeError

_MAX_REMEMBERED = 4096
_remembered: dict[Hashable, Any] = {}
# Meta kernels import parts of torch that import each other, which fails from two threads at once.
_kernel_lock = threading.RLock()


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def run_on_meta(func: Any, operator: Operator, args: Args, kwargs: dict[str, Any]) -> Any:
    """Return what the operator would, as meta tensors. No real tensor is read or written."""
    rule = RULES.get(operator.name)
    if rule is not None and "out" not in kwargs and kwargs.get("dtype") is None:
        output = rule(args)
        if output is not None:
            if not operator.is_mutating:
                return output
            if output.shape != args[0].shape:
                raise ShapeError(f"cannot write shape {tuple(output.shape)} into {args[0].shape}")
            return args[0]

    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": META}
    if operator.is_mutating:
        return _run_kernel(func, args, kwargs)

    key = (func, torch.get_default_dtype(), _key(args), _key(tuple(kwargs.items())))
    layouts = _remembered.get(key)
    if layouts is not None:
        return _rebuild(layouts)
    output = _run_kernel(func, args, kwargs)
    outputs = output if isinstance(output, list | tuple) else [output]
    # A custom operator's shapes may depend on more than its arguments.
    if func.namespace == "aten" and all(isinstance(item, Tensor) for item in outputs):
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        layouts = [_Layout(item.shape, item.stride(), item.dtype) for item in outputs]
        _remembered[key] = layouts[0] if isinstance(output, Tensor) else type(output)(layouts)
    return output


def _run_kernel(func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    with _kernel_lock:
        return func(*_to_meta(args), **{name: _to_meta(value) for name, value in kwargs.items()})


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    if isinstance(value, list | tuple):
        return [_to_meta(item) for item in value]
    return value


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    # 1, 1.0 and True are equal, but promote to different dtypes.
    return type(value), value


def _rebuild(layouts: Any) -> Any:
    if isinstance(layouts, _Layout):
        return torch.empty_strided(layouts.shape, layouts.stride, dtype=layouts.dtype, device=META)
    return type(layouts)(map(_rebuild, layouts))
