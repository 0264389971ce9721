"""From a model's operator calls to the amounts of work that a device profile puts a price on.

The terms follow what inference runtimes do. They fold normalisation, activations and additions
into the convolution before them. On a CPU they keep channels in blocks as wide as a vector
register, pad convolutions up to whole blocks, and fall back to slower kernels, with a change of
layout, where the channels do not fit. Stored profiles name these terms, so a term's meaning must
never change: add a new one instead.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from nas_surrogate.features.record import Call, Convolution

# No blocks (accelerators, most phones), AVX2 and AVX-512.
CHANNEL_BLOCKS = (1, 8, 16)

# Elements that fit in a core's own cache, and in its share of the last one.
_NEAR_ELEMENTS = 2**17
_FAR_ELEMENTS = 2**22
# A blocked convolution computes this many blocks of filters at once.
_FILTER_SET = 4

_ACTIVATION_TERMS = {
    name: term
    for term, names in {
        "simple_elements": "relu relu6 hardtanh leaky_relu hardsigmoid threshold",
        "hardswish_elements": "hardswish",
        "sigmoid_elements": "sigmoid tanh silu glu",
        "gelu_elements": "gelu",
        "softmax_elements": "softmax _softmax log_softmax _log_softmax",
        "softplus_elements": "softplus mish log_sigmoid",
    }.items()
    for name in names.split()
}
_FUSABLE = frozenset(
    ("relu", "relu6", "hardtanh", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "tanh")
)
_ANY_LAYOUT = frozenset(("relu", "hardsigmoid", "hardswish", "sigmoid", "tanh", "silu", "gelu"))


class Tally:
    """Walks the calls in order, taking each to read the output of the one before."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.terms: defaultdict[str, float] = defaultdict(float, runs=1.0)
        self.is_blocked = False
        # What the last kernel can still absorb.
        self.absorbs: set[str] = set()
        self.channels = 0
        self.n_elements = 0
        self.n_weights = 0

    def count(self, calls: Iterable[Call]) -> dict[str, float]:
        """The amount of each term that is not zero, per sample. A tally counts one model."""
        for call in calls:
            if call.kind != "constant" and call.output_elements:
                self._add(call)
        return self._finish()

    def _add(self, call: Call) -> None:
        if call.conv is not None:
            self._convolution(call, call.conv)
        elif not self._is_fused(call):
            self.absorbs = set()
            self._other(call)
        self.n_elements = call.output_elements

    def _finish(self) -> dict[str, float]:
        self._use_layout(False, self.n_elements)
        # Weights are read once per run, so all of them together must fit to stay in a cache.
        self.terms["weights_beyond_l2"] = max(self.n_weights - _NEAR_ELEMENTS, 0)
        self.terms["weights_beyond_l3"] = self.n_weights**2 / (self.n_weights + _FAR_ELEMENTS)
        return {name: float(amount) for name, amount in self.terms.items() if amount}

    def _is_fused(self, call: Call) -> bool:
        if call.input_elements not in (self.n_elements, 2 * self.n_elements):
            return False
        if "norm" in self.absorbs and "batch_norm" in call.operator:
            return True
        if "add" in self.absorbs and call.operator == "add":
            self.absorbs = {"activation"}
            self.terms["fused_elements"] += call.output_elements
            return True
        if "activation" in self.absorbs and call.operator in _FUSABLE:
            self.absorbs = set()
            if call.operator != "relu":
                is_smooth = call.operator in ("sigmoid", "tanh")
                self.terms["sigmoid_elements" if is_smooth else "fused_elements"] += self.n_elements
            return True
        return False

    def _kernel(self, call: Call, term: str = "other_calls") -> None:
        self.terms[term] += 1
        touched = call.input_elements + call.output_elements
        self.terms["elements_beyond_l2"] += max(touched - _NEAR_ELEMENTS, 0)
        self.terms["elements_beyond_l3"] += touched**2 / (touched + _FAR_ELEMENTS)

    def _use_layout(self, blocked: bool, n_elements: int) -> None:
        if blocked != self.is_blocked and self.block > 1:
            self.terms["reordered_elements"] += n_elements
            self.terms["other_calls"] += 1
        self.is_blocked = blocked

    def _padded(self, channels: int) -> int:
        return -(-channels // self.block) * self.block

    def _convolution(self, call: Call, conv: Convolution) -> None:
        self._kernel(call, "conv_calls")
        self.n_weights += call.weight_elements
        self.channels = conv.out_channels
        if call.kind == "transposed_conv":
            self._use_layout(False, call.input_elements)
            self.terms["transposed_conv_macs"] += call.macs
            self.terms["transposed_conv_columns"] += call.macs * conv.groups / conv.in_channels
            self.absorbs = set()
            return
        self.absorbs = {"norm", "activation"}
        if self._fits_blocks(call, conv):
            self.absorbs.add("add")
            self._blocked_convolution(call, conv)
        else:
            self._use_layout(False, call.input_elements)
            self._plain_convolution(call, conv)

    def _fits_blocks(self, call: Call, conv: Convolution) -> bool:
        n_in, n_out = conv.in_channels // conv.groups, conv.out_channels // conv.groups
        if len(conv.kernel) != 2:
            return False
        if self.block == 1:
            return True
        if conv.groups == 1:
            return n_in < self.block or n_in % 4 == 0
        if n_in == n_out == 1:
            return conv.groups % 4 == 0
        return n_in % self.block == 0 and n_out % self.block == 0

    def _blocked_convolution(self, call: Call, conv: Convolution) -> None:
        terms = self.terms
        n_in, n_out = conv.in_channels // conv.groups, conv.out_channels // conv.groups
        # Columns at the border, where the kernel overhangs, take a slower path.
        edge = min((conv.kernel[-1] - 1) / conv.stride[-1] / math.sqrt(conv.output_area), 1.0)
        is_stem = conv.groups == 1 and n_in < max(self.block, 4)
        self._use_layout(not is_stem, call.input_elements)
        self.is_blocked = True
        if call.kind == "depthwise_conv":
            macs = call.macs * self._padded(conv.out_channels) / conv.out_channels
            terms["depthwise_macs"] += macs
            terms["depthwise_edge_macs"] += macs * edge
            terms["depthwise_outputs"] += call.output_elements
            return
        per_filter = call.macs / n_out * (1 if is_stem else self._padded(n_in) / n_in)
        macs = per_filter * self._padded(n_out)
        name = "stem" if is_stem else "pointwise" if max(conv.kernel) == 1 else "conv"
        terms[f"{name}_macs"] += macs
        terms["stem_edge_macs" if is_stem else "conv_edge_macs"] += macs * edge
        terms["conv_outputs"] += call.output_elements
        terms["conv_weights"] += macs / conv.output_area
        if name == "pointwise" and max(conv.stride) > 1:
            terms["strided_pointwise_macs"] += macs
        if self.block > 1:
            n_blocks = self._padded(n_out) // self.block % _FILTER_SET
            # A last set of one or two blocks cannot keep the multipliers busy.
            terms["idle_macs"] += per_filter * self.block * (0, 2, 1, 0)[n_blocks]

    def _plain_convolution(self, call: Call, conv: Convolution) -> None:
        """One matrix product per group, on a copy of the input unrolled into columns."""
        terms = self.terms
        terms["unblocked_groups"] += conv.groups
        terms["unblocked_outputs"] += call.output_elements
        columns = call.macs * conv.groups / conv.out_channels
        if call.kind == "depthwise_conv":
            terms["unblocked_depthwise_macs"] += call.macs
        else:
            terms["unblocked_macs"] += call.macs
            terms["unblocked_weights"] += call.weight_elements
            terms["unblocked_columns"] += columns
        if max(conv.kernel) > 1 or max(conv.stride) > 1:
            row_length = conv.output_area ** (1 / len(conv.kernel))
            terms["unrolled_rows"] += columns / row_length
            terms["unrolled_strided_elements"] += columns * (max(conv.stride) > 1)

    def _other(self, call: Call) -> None:
        terms, name = self.terms, call.operator
        n_in, n_out = call.input_elements, call.output_elements
        fits = self.channels > 0 and self.channels % self.block == 0
        if name == "pad" and n_in == n_out:
            return
        self._kernel(call)
        if call.kind == "pooling" or name == "mean":
            self._pooling(call, fits)
            return
        if call.kind == "norm" and "batch_norm" in name:
            terms["batch_norm_elements"] += n_out
            self.absorbs = {"activation"} if self.is_blocked else set()
            return
        keeps_layout = (
            name in _ANY_LAYOUT or (name == "add" and n_in == 2 * n_out) or (name == "cat" and fits)
        )
        if not keeps_layout:
            self._use_layout(False, min(n_in, n_out))
        if call.macs:
            self._product(call)
        elif call.kind == "activation":
            terms[_ACTIVATION_TERMS.get(name, "exponential_elements")] += n_out
        elif call.kind == "norm":
            terms["layer_norm_elements" if "layer" in name else "group_norm_elements"] += n_out
        elif call.kind == "elementwise":
            terms["elementwise_elements"] += n_out
        elif call.kind == "reduction":
            terms["reduced_elements"] += n_in
        elif "upsample" in name:
            terms["copied_elements" if "nearest" in name else "interpolated_elements"] += n_out
        elif name in ("permute", "transpose", "t"):
            terms["transposed_elements"] += n_out
        else:
            terms["other_elements" if call.kind == "other" else "copied_elements"] += n_out

    def _pooling(self, call: Call, fits: bool) -> None:
        n_in, n_out = call.input_elements, call.output_elements
        if call.operator == "mean" or n_out <= self.channels:
            self._use_layout(False, n_in)
            self.terms["global_pool_inputs"] += n_in
            return
        self._use_layout(fits, n_in)
        self.terms["pool_reads" if fits else "unblocked_pool_reads"] += self._reads(call)

    @staticmethod
    def _reads(call: Call) -> int:
        """The window is not recorded. One that does not shrink its input is nearly always 3 x 3."""
        n_in, n_out = call.input_elements, call.output_elements
        return 9 * n_out if n_in < 2 * n_out else n_in

    def _product(self, call: Call) -> None:
        terms = self.terms
        self.n_weights += call.weight_elements
        self.channels = 0
        if call.kind == "recurrent":
            terms["recurrent_macs"] += call.macs
            terms["recurrent_outputs"] += call.output_elements
        elif call.kind != "linear":
            terms["attention_macs"] += call.macs
            terms["attention_elements"] += call.input_elements + call.output_elements
            terms["attention_calls"] += 1
        elif call.macs <= call.weight_elements:
            # A matrix times a vector uses each weight once, so memory sets its pace.
            terms["vector_macs"] += call.macs
        else:
            terms["linear_macs"] += call.macs
            terms["linear_outputs"] += call.output_elements
            terms["linear_weights"] += call.weight_elements
            terms["linear_calls"] += 1
