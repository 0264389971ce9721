"""The table of operators: what kind each is, and how many multiply-accumulates it does."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from nas_surrogate.features import _compat
from nas_surrogate.features.record import Convolution, Kind

Args = Sequence[Any]
# A "free" operator passes its input on and a "factory" makes a new tensor: neither is work.
Role = Kind | Literal["free", "factory"]

CONVOLUTIONS = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "convolution _convolution"
)
ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh hardtanh hardswish "
    "hardsigmoid softplus softshrink hardshrink threshold log_sigmoid"
)
DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"
RECURRENCES = "lstm gru rnn_tanh rnn_relu"

_ATTENTIONS = (
    "scaled_dot_product_attention _scaled_dot_product_flash_attention "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention flex_attention"
)
_PRODUCTS = "matmul mm bmm mv dot vdot _int_mm _scaled_mm"
_PRODUCTS_WITH_BIAS = "addmm baddbmm addmv"
_GROUPED_PRODUCTS = "_grouped_mm _scaled_grouped_mm"
_BATCH_NORMS = (
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
)
# What runtimes fold into the operator before it.
FOLDABLE = frozenset(f"{ACTIVATIONS} {_BATCH_NORMS} prelu rrelu clamp clamp_min".split())

# Operators that are not named here take their role from their schema and tags: see `describe`.
_NAMES: dict[Role, str] = {
    "dense_conv": CONVOLUTIONS,
    "linear": "linear bilinear",
    "matmul": f"{_PRODUCTS} {_PRODUCTS_WITH_BIAS} addbmm {_GROUPED_PRODUCTS}",
    "attention": _ATTENTIONS,
    "recurrent": RECURRENCES,
    "embedding": "embedding embedding_bag _embedding_bag _embedding_bag_forward_only",
    "norm": (
        f"{_BATCH_NORMS} layer_norm native_layer_norm group_norm native_group_norm "
        "instance_norm rms_norm _weight_norm renorm embedding_renorm"
    ),
    "activation": f"{ACTIVATIONS} prelu rrelu glu softmax _softmax log_softmax _log_softmax",
    "pooling": " ".join(
        f"max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d adaptive_avg_pool{n}d "
        f"_adaptive_avg_pool{n}d adaptive_max_pool{n}d fractional_max_pool{n}d"
        for n in (1, 2, 3)
    ),
    "reduction": (
        "sum nansum mean prod std var var_mean std_mean max min amax amin aminmax argmax argmin "
        "any all norm linalg_vector_norm logsumexp cumsum cumprod cummax cummin logcumsumexp "
        "median mode kthvalue topk sort count_nonzero nonzero bincount histc _unique2 unique_dim "
        "unique_consecutive searchsorted bucketize trace"
    ),
    "elementwise": (
        "where masked_fill fill zero tril triu floor_divide complex polar lerp isin "
        "bernoulli normal uniform exponential random multinomial native_dropout "
        "__lshift__ __rshift__"
    ),
    # Transposing and slicing are views to torch, but inference runtimes copy the data.
    "movement": (
        "permute transpose t slice select split split_with_sizes unsafe_split unbind unfold "
        "cat stack copy repeat repeat_interleave flip roll rot90 pad constant_pad_nd "
        "index index_select index_put _index_put_impl index_add index_copy index_fill gather take "
        "scatter scatter_add scatter_reduce slice_scatter select_scatter masked_select "
        "masked_scatter diag_embed im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle "
        "max_unpool2d max_unpool3d grid_sampler affine_grid_generator "
        "_pack_padded_sequence _pad_packed_sequence"
    ),
    "free": (
        f"{DROPOUTS} clone _to_copy _unsafe_view _local_scalar_dense equal allclose resize set "
        "_assert_async _assert_scalar _assert_tensor_metadata _nested_tensor_from_mask_left_aligned"
    ),
    "factory": (
        "lift_fresh lift_fresh_copy empty_like zeros_like ones_like full_like rand_like "
        "randn_like randint_like new_empty new_empty_strided new_zeros new_ones new_full "
        "_cudnn_rnn_flatten_weight"
    ),
}
_ROLES: dict[str, Role] = {name: role for role, names in _NAMES.items() for name in names.split()}


def _is_transposed(name: str, args: Args) -> bool:
    return bool(args[6]) if name.endswith("convolution") else "transpose" in name


def _convolution_macs(name: str, args: Args, output: Tensor) -> int:
    # A transposed convolution applies its filters once per input element, not per output element.
    positions = args[0] if _is_transposed(name, args) else output
    return positions.numel() * math.prod(args[1].shape[1:])


def _attention_macs(name: str, args: Args, output: Tensor) -> int:
    query, key, value = args[:3]
    return math.prod(output.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent_macs(name: str, args: Args, output: Tensor) -> int:
    weights = args[3] if _is_packed(args) else args[2]
    return math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def _grouped_macs(name: str, args: Args, output: Tensor) -> int:
    # With two plain matrices the groups share out the inner dimension, and each has an output.
    n_groups = len(output) if args[0].dim() == args[1].dim() == 2 else 1
    return output.numel() // n_groups * args[0].shape[-1]


def _is_packed(args: Args) -> bool:
    """A packed sequence adds a tensor of batch sizes, which moves the flags one place along."""
    return not isinstance(args[3], bool)


MacRule = Callable[[str, Args, Tensor], int]
_MAC_RULES_BY_NAMES: dict[str, MacRule] = {
    CONVOLUTIONS: _convolution_macs,
    _ATTENTIONS: _attention_macs,
    RECURRENCES: _recurrent_macs,
    _GROUPED_PRODUCTS: _grouped_macs,
    f"linear {_PRODUCTS}": lambda _, args, output: output.numel() * args[0].shape[-1],
    _PRODUCTS_WITH_BIAS: lambda _, args, output: output.numel() * args[1].shape[-1],
    "addbmm": lambda _, args, output: args[1].numel() * output.shape[-1],
    "bilinear": lambda _, args, output: output.numel() * math.prod(args[2].shape[1:]),
}
_MAC_RULES = {name: rule for names, rule in _MAC_RULES_BY_NAMES.items() for name in names.split()}


@dataclass(frozen=True, slots=True)
class OperatorInfo:
    """What is known about one overload of an operator, whatever its arguments.

    Attributes:
        name: The name without ``aten::`` or the underscore of an in-place variant.
        role: Its kind of work; ``"other"`` if there is no rule.
        macs: Its rule for multiply-accumulates, if it does any.
        parts: Runs the simpler operators that it is made of, if they are to be counted instead.
        is_view: Whether it only reinterprets the memory of its first argument.
        is_mutating: Whether it writes to an argument.
        returns_argument: Whether its one result is that argument.
        is_random: Whether it may draw random numbers.
        is_higher_order: Whether it takes functions, and so has no schema.
    """

    name: str
    role: Role
    macs: MacRule | None = None
    parts: Callable[..., Any] | None = None
    is_view: bool = False
    is_mutating: bool = False
    returns_argument: bool = False
    is_random: bool = False
    is_higher_order: bool = False


@functools.cache
def describe(func: Any) -> OperatorInfo:
    """Look up an operator overload."""
    if not hasattr(func, "overloadpacket"):
        name = func.name()
        macs = _MAC_RULES.get(name)
        return OperatorInfo(name, _ROLES.get(name, "other"), macs=macs, is_higher_order=True)
    schema = _compat.schema(func)
    name = func.name().partition(".")[0].removeprefix("aten::")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    # Helpers that are not in the dispatcher, such as TorchScript's, have no kernels to ask about.
    is_composite = False
    with contextlib.suppress(RuntimeError):
        is_composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    role = _ROLES.get(name)
    if role is None and is_composite and not name.startswith(("upsample_", "_upsample_")):
        return OperatorInfo(name, "other", parts=_compat.decomposition(func))
    if role is None:
        reads_tensors = any("Tensor" in str(a.type) and not a.is_out for a in schema.arguments)
        if is_view or func.namespace in ("profiler", "prim"):
            role = "free"
        elif name.startswith(("upsample_", "_upsample_", "reflection_pad", "replication_pad")):
            role = "movement"
        elif torch.Tag.pointwise in func.tags:
            role = "elementwise"
        elif func.namespace == "aten" and not reads_tensors:
            role = "factory"
        else:
            role = "other"
    return OperatorInfo(
        name,
        role,
        macs=_MAC_RULES.get(name),
        is_view=is_view,
        is_mutating=schema.is_mutable,
        returns_argument=[str(r.type) for r in schema.returns if r.alias_info] == ["Tensor"],
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
    )


def describe_convolution(name: str, args: Args, output: Tensor) -> tuple[Kind, Convolution]:
    """Return the kind and the geometry of one call of a convolution."""
    kernel = tuple(args[1].shape[2:])
    n_dims = len(kernel)
    position = 8 if name.endswith("convolution") else 6
    groups = args[position] if len(args) > position else 1
    in_channels = args[0].shape[-n_dims - 1]
    kind: Kind
    if _is_transposed(name, args):
        kind = "transposed_conv"
    elif groups > 1:
        kind = "depthwise_conv" if groups == in_channels else "grouped_conv"
    else:
        kind = "pointwise_conv" if max(kernel) == 1 else "dense_conv"
    return kind, Convolution(
        in_channels,
        output.shape[-n_dims - 1],
        kernel,
        per_dimension(args, 3, 1, n_dims),
        groups,
        math.prod(output.shape[-n_dims:]),
    )


def window_of(name: str, args: Args) -> list[tuple[int, int, int, int]]:
    """A convolution's or a pooling's kernel, stride, padding and dilation, for each dimension."""
    is_conv = "conv" in name
    kernel = args[1].shape[2:] if is_conv else per_dimension(args, 1, 1, int(name[8]))
    n, at = len(kernel), 2 + is_conv
    is_padded = len(args) > at + 1 and not isinstance(args[at + 1], str)
    strides = per_dimension(args, at, 1, n) if is_conv or (len(args) > at and args[at]) else kernel
    pads = per_dimension(args, at + 1, 0, n) if is_padded else (0,) * n
    gaps = (1,) * n if name.startswith("avg") else per_dimension(args, at + 2, 1, n)
    return list(zip(kernel, strides, pads, gaps, strict=True))


def channels_and_hidden(operator: OperatorInfo, args: Args, output: Tensor) -> tuple[int, int]:
    """Return those two fields of the ``Step`` of a product or a pooling."""
    name, shape, channels = operator.name, output.shape, 0
    if operator.role == "attention":
        return 0, math.prod(shape[:-1]) * args[1].shape[-2]
    if operator.role == "dense_conv":
        channels = shape[1 - args[1].dim()]
        if len(args) < 5 or isinstance(args[4], str) or _is_transposed(name, args):
            return channels, 0
    elif not name.startswith(("max_pool", "avg_pool")):
        return shape[-1] if shape and operator.role != "pooling" else 0, 0
    n = len(window := window_of(name, args))
    sizes, padded, is_same = args[0].shape, 1, not name.startswith("avg")
    for size, count, (k, step, pad, gap) in zip(sizes[-n:], shape[-n:], window, strict=True):
        reach = (count - 1) * step + gap * (k - 1) + 1
        padded *= max(reach, size + 2 * pad)
        is_same = is_same and count == -(-size // step) and 2 * pad == max(reach - size, 0)
    is_unpadded = padded == math.prod(sizes[-n:])
    return channels, 0 if is_same or is_unpadded else padded * math.prod(sizes[:-n])


def n_recurrent_layers(args: Args) -> int:
    """Return the number of stacked layers in one call of a recurrent operator."""
    return int(args[5] if _is_packed(args) else args[4])


def per_dimension(args: Args, position: int, default: int, n_dims: int) -> tuple[int, ...]:
    """Read a stride, padding or the like, which may be omitted or given once for all dimensions."""
    values = args[position] if len(args) > position else (default,)
    return tuple(values) * n_dims if len(values) == 1 else tuple(values)
