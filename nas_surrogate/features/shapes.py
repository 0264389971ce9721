"""Runs one operator on shapes alone: by rule, from memory, or through torch's meta kernel.

Torch's meta kernels are mostly written in Python and take longer than running a small layer for
real, and a search keeps meeting new shapes. So the layers of plain CNNs and perceptrons have rules
here. A rule returns ``None`` for any case that it does not cover, and torch then decides.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas_surrogate.features.operators import (
    ACTIVATIONS,
    RECURRENCES,
    Args,
    OperatorInfo,
    per_dimension,
    window_of,
)

META = torch.device("meta")


class ShapeError(RuntimeError):
    """The shapes do not fit, so running the model on real values would fail as well."""


def _empty(shape: Sequence[int], like: Tensor) -> Tensor:
    # By keyword, since torch takes three times as long to parse a positional size.
    return torch.empty(size=shape, dtype=like.dtype, device=META)


def _mismatch(expected: str, x: Tensor) -> ShapeError:
    return ShapeError(f"expected {expected}, but got a tensor of shape {tuple(x.shape)}")


def _n_windows(x: Tensor, window: Sequence[Sequence[int]], ceil_mode: bool = False) -> list[int]:
    """Return how many times a sliding window fits along each spatial dimension."""
    counts = []
    for size, (k, step, pad, gap) in zip(x.shape[-len(window) :], window, strict=True):
        count = (size + 2 * pad - gap * (k - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:
            count -= 1
        if count < 1:
            raise _mismatch(f"an input no smaller than the {tuple(w[0] for w in window)} kernel", x)
        counts.append(count)
    return counts


def _convolution(n_dims: int, args: Args) -> Tensor | None:
    x, weight = args[:2]
    if weight.dim() != n_dims + 2 or not weight.numel():
        return None
    channels = weight.shape[1] * (args[6] if len(args) > 6 else 1)
    if x.dim() - n_dims not in (1, 2) or x.shape[-n_dims - 1] != channels:
        raise _mismatch(f"{channels} channels and {n_dims} spatial dimensions", x)
    is_same = len(args) > 4 and args[4] == "same"
    sizes = x.shape[-n_dims:] if is_same else _n_windows(x, window_of("conv", args))
    return _empty((*x.shape[: -n_dims - 1], weight.shape[0], *sizes), x)


def _pool(name: str, args: Args) -> Tensor | None:
    x, window, at = args[0], window_of(name, args), 5 if name.startswith("max") else 4
    if x.dim() - len(window) not in (1, 2) or any(2 * pad > k for k, _, pad, _ in window):
        return None
    sizes = _n_windows(x, window, ceil_mode=len(args) > at and args[at])
    return _empty((*x.shape[: -len(window)], *sizes), x)


def _adaptive_pool(n_dims: int, args: Args) -> Tensor | None:
    x = args[0]
    if x.dim() - n_dims not in (1, 2):
        return None
    return _empty((*x.shape[:-n_dims], *per_dimension(args, 1, 1, n_dims)), x)


def _linear(args: Args) -> Tensor | None:
    x, weight = args[:2]
    if weight.dim() != 2:
        return None
    if x.shape[-1:] != weight.shape[1:]:
        raise _mismatch(f"{weight.shape[1]} features", x)
    return _empty((*x.shape[:-1], weight.shape[0]), x)


def _recurrent(args: Args) -> tuple[Tensor, ...] | None:
    """Torch would go through the sequence step by step."""
    x, state = args[:2]
    if not isinstance(args[3], bool):
        return None
    states = [state] if isinstance(state, Tensor) else state
    width = states[0].shape[-1] * (2 if args[7] else 1)
    return _empty((*x.shape[:-1], width), x), *(_empty(s.shape, x) for s in states)


def _embedding(args: Args) -> None:
    # Some releases' meta kernels let this pass, and it is how we learn that a model wants tokens.
    if args[1].is_floating_point():
        raise ShapeError(f"expected integer indices, but got {args[1].dtype}")


def _channel_norm(args: Args) -> Tensor:
    x = args[0]
    for statistic in args[1:5]:
        if isinstance(statistic, Tensor) and x.shape[1:2] != (statistic.numel(),):
            raise _mismatch(f"{statistic.numel()} channels", x)
    return _empty(x.shape, x)


def _group_norm(args: Args) -> Tensor | None:
    x, n_groups = args[:2]
    return None if x.dim() < 2 or x.shape[1] % n_groups else _channel_norm(args)


def _layer_norm(args: Args) -> Tensor:
    x, shape = args[0], tuple(args[1])
    if x.shape[-len(shape) :] != shape:
        raise _mismatch(f"the last dimensions to be {shape}", x)
    return _empty(x.shape, x)


def _softmax(args: Args) -> Tensor | None:
    x = args[0]
    # Torch's meta kernel lets this pass.
    if x.dim() and not -x.dim() <= args[1] < x.dim():
        raise _mismatch(f"a dimension {args[1]}", x)
    return _empty(x.shape, x) if len(args) == 2 else None


def _broadcast(shapes: Sequence[Sequence[int]]) -> Sequence[int]:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {[tuple(s) for s in shapes]} do not broadcast") from None


def _pointwise(args: Args) -> Tensor | None:
    x = args[0]
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    shapes = []
    for operand in args:
        if isinstance(operand, Tensor) and operand.dtype == x.dtype:
            shapes.append(operand.shape)
        elif isinstance(operand, Tensor | complex):
            return None
    return _empty(_broadcast(shapes), x)


def _reduction(args: Args) -> Tensor | None:
    x = args[0]
    if len(args) < 2 or not args[1] or not x.is_floating_point():
        return None
    if not all(-x.dim() <= axis < x.dim() for axis in args[1]):
        return None
    axes = {axis % x.dim() for axis in args[1]}
    if len(args) > 2 and args[2]:
        return _empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], x)
    return _empty([size for axis, size in enumerate(x.shape) if axis not in axes], x)


def _cat(args: Args) -> Tensor | None:
    parts, axis = args[0], args[1] if len(args) > 1 else 0
    first = parts[0]
    if not -first.dim() <= axis < first.dim():
        return None
    axis %= first.dim()
    if len({(p.dtype, p.dim(), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        return None
    size = sum(part.shape[axis] for part in parts)
    return _empty((*first.shape[:axis], size, *first.shape[axis + 1 :]), first)


def _pad(args: Args) -> Tensor | None:
    x, padding = args[:2]
    # Other modes limit the padding and the number of dimensions.
    if (len(args) > 2 and args[2] != "constant") or len(padding) % 2 or len(padding) > 2 * x.dim():
        return None
    sizes = list(x.shape)
    for index in range(len(padding) // 2):
        sizes[-1 - index] += padding[2 * index] + padding[2 * index + 1]
    return _empty(sizes, x)


_POOLS = "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d"
_ARITHMETIC = "add sub rsub mul div pow neg abs exp log sqrt rsqrt erf sin cos clamp clamp_min"

_RULES: dict[str, Callable[[Args], Any]] = {
    **dict.fromkeys(f"{ACTIVATIONS} {_ARITHMETIC}".split(), _pointwise),
    **dict.fromkeys(RECURRENCES.split(), _recurrent),
    **{f"conv{n}d": functools.partial(_convolution, n) for n in (1, 2, 3)},
    **{name: functools.partial(_pool, name) for name in _POOLS.split()},
    **{f"adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, n) for n in (1, 2, 3)},
    "linear": _linear,
    "embedding": _embedding,
    "batch_norm": _channel_norm,
    "instance_norm": _channel_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _layer_norm,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "mean": _reduction,
    "sum": _reduction,
    "cat": _cat,
    "pad": _pad,
    # Asked of a padding mask only to choose a fused kernel, which we never want.
    "_nested_tensor_from_mask_left_aligned": lambda _: False,
}


_MAX_REMEMBERED = 4096
_remembered: dict[Hashable, Any] = {}
# Meta kernels import parts of torch that import each other, which fails from two threads at once.
_kernel_lock = threading.RLock()


def run_on_meta(func: Any, operator: OperatorInfo, args: Args, kwargs: dict[str, Any]) -> Any:
    """Return what the operator would, as meta tensors. No real tensor is read or written."""
    rule = _RULES.get(operator.name)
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
    if (known := _remembered.get(key)) is not None:
        return _meta_copy(known)
    output = _run_kernel(func, args, kwargs)
    outputs = output if isinstance(output, list | tuple) else [output]
    # A custom operator's shapes may depend on more than its arguments.
    if func.namespace == "aten" and all(isinstance(item, Tensor) for item in outputs):
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _meta_copy(output)
    return output


def _run_kernel(func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    with _kernel_lock:
        return func(*_to_meta(args), **{name: _to_meta(value) for name, value in kwargs.items()})


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return _meta_copy(value)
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


def _meta_copy(value: Any) -> Any:
    """New meta tensors in the layout of one tensor, or of a sequence of them."""
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    return type(value)(map(_meta_copy, value))
