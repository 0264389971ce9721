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


class TermCounter:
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
        """The amount of each term that is not zero, per sample. A counter counts one model."""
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


# The output's range does the clamping.
_INT8_FREE = frozenset(("relu", "relu6", "hardtanh"))
_INT8_TERMS = {
    "sigmoid": "lookup_elements",
    "leaky_relu": "lookup_elements",
    "silu": "silu_elements",
    "hardsigmoid": "sigmoid_elements",
}


class Int8TermCounter(TermCounter):
    """The terms of a model that has been quantised to INT8.

    Integer kernels keep channels last and treat a convolution as a matrix product, one row per
    pixel. Their arithmetic is cheap, so packing the rows and rescaling the outputs matter more,
    above all in the channels left over after the last whole vector. After the last convolution the
    channels come first again, where pooling is slower: each convolution clears the planar terms.
    """

    is_planar = True

    def _is_fused(self, call: Call) -> bool:
        return call.operator in _INT8_FREE or (
            "norm" in self.absorbs and "batch_norm" in call.operator
        )

    def _use_layout(self, blocked: bool, n_elements: int) -> None:
        pass

    def _add(self, call: Call) -> None:
        if not self.n_elements:
            self.terms["reordered_elements"] += call.input_elements
        super()._add(call)

    def _convolution(self, call: Call, conv: Convolution) -> None:
        if call.kind == "transposed_conv":
            super()._convolution(call, conv)
            return
        self._kernel(call, "conv_calls")
        self.n_weights += call.weight_elements
        self.channels, self.absorbs = conv.out_channels, {"norm"}
        self.terms.update(planar_pool_reads=0.0, planar_average_pool_outputs=0.0)
        self.is_planar = False
        terms, taps = self.terms, math.prod(conv.kernel)
        if call.kind == "depthwise_conv":
            n_out, rows = conv.out_channels, conv.output_area
            terms["depthwise_macs"] += call.macs
            terms["depthwise_taps"] += rows * taps
            terms["ragged_depthwise_macs"] += call.macs * (n_out % self.block > 0)
            tail = n_out % min(self.block, 8)
            terms["depthwise_tail_macs"] += rows * taps * tail
        else:
            n_out, rows = conv.out_channels // conv.groups, conv.output_area * conv.groups
            depth = taps * conv.in_channels // conv.groups
            terms["conv_macs"] += rows * depth * self._padded(n_out)
            is_ragged = any(n % min(self.block, 4) for n in (conv.in_channels, n_out))
            terms["ragged_conv_macs"] += call.macs * is_ragged
            terms["conv_weights"] += call.weight_elements
            terms["packed_elements"] += rows * depth
            terms["ragged_input_rows"] += rows * (depth % self.block > 0)
            if taps > 1 or max(conv.stride) > 1:
                # Without groups, a whole row of the kernel is copied at once.
                terms["unrolled_rows"] += rows * (
                    taps if conv.groups > 1 else taps / conv.kernel[-1]
                )
        terms["conv_outputs"] += call.output_elements
        terms["output_rows"] += rows
        terms["ragged_output_rows"] += rows * (n_out % self.block > 0)
        terms["tail_outputs"] += rows * (n_out % min(self.block, 4))

    def _other(self, call: Call) -> None:
        # Only max pooling can run before the change of layout.
        self.is_planar |= not call.operator.startswith("max_pool")
        if call.operator in _INT8_TERMS:
            self._kernel(call)
            self.terms[_INT8_TERMS[call.operator]] += call.output_elements
        else:
            super()._other(call)

    def _pooling(self, call: Call, fits: bool) -> None:
        if call.operator == "mean" or call.output_elements <= self.channels:
            self.terms["global_pool_inputs"] += call.input_elements
        elif "max" not in call.operator:
            self.terms["average_pool_reads"] += self._reads(call)
            self.terms["planar_average_pool_outputs"] += call.output_elements
        else:
            self.terms["planar_pool_reads"] += self._reads(call) * self.is_planar
            self.terms["pool_reads"] += self._reads(call)
            tail = self.channels % min(self.block, 8) / max(self.channels, 1)
            self.terms["pool_tail_reads"] += self._reads(call) * tail


# The prior of each cost. Only the proportions matter, and only until timings overrule them. They
# were fitted on one AVX2 core by `python -m benchmarks.latency.defaults`.
# Nanoseconds per unit in FP32 and in INT8; None where that precision has no such term. On another
# device the costs of one group tend to move together.
_GROUPS: dict[str, dict[str, tuple[float | None, float | None]]] = {
    "overhead": {
        "runs": (8800, 12000),
        "conv_calls": (770, 1500),
        "linear_calls": (3800, 1500),
        "attention_calls": (1000, 900),
        "other_calls": (940, 1600),
    },
    "arithmetic": {
        "conv_macs": (0.021, 0.011),
        "pointwise_macs": (0.021, None),
        "stem_macs": (0.023, None),
        "unblocked_macs": (0.021, None),
        "transposed_conv_macs": (0.025, 0.049),
        "linear_macs": (0.02, 0.008),
        "attention_macs": (0.049, 0.066),
        "recurrent_macs": (0.047, 0.055),
        "depthwise_macs": (0.026, 0.054),
    },
    "awkward shapes": {
        "conv_edge_macs": (0.0056, None),
        "stem_edge_macs": (0.011, None),
        "depthwise_edge_macs": (0.11, None),
        "strided_pointwise_macs": (0.0072, None),
        "idle_macs": (0.011, None),
        "depthwise_tail_macs": (None, 1),
        "depthwise_taps": (None, 0.95),
        # Channels that miss the quickest kernels. Between an AVX2 core's cost and a VNNI core's.
        "ragged_depthwise_macs": (None, 0.02),
        "ragged_conv_macs": (None, 0.001),
        "tail_outputs": (None, 2.8),
        "ragged_input_rows": (None, 9.8),
        "ragged_output_rows": (None, 3.2),
        "output_rows": (None, 0.9),
        "pool_tail_reads": (None, 0.23),
        "planar_pool_reads": (None, 2),
        "planar_average_pool_outputs": (None, 7),
    },
    "unblocked convolutions": {
        "unblocked_groups": (120, None),
        "unblocked_columns": (0.22, None),
        "unblocked_outputs": (0.13, None),
        "unblocked_weights": (0.25, None),
        "unblocked_depthwise_macs": (0.16, None),
        "unrolled_rows": (4.2, 4.4),
        "unrolled_strided_elements": (0.58, None),
    },
    "weights": {
        "conv_weights": (0.013, 0.012),
        "linear_weights": (0.062, 0.14),
        "vector_macs": (0.041, 0.0085),
        "weights_beyond_l2": (0.011, 0.0066),
        "weights_beyond_l3": (0.2, 0.052),
    },
    "memory": {
        "conv_outputs": (0.14, 0.18),
        "depthwise_outputs": (0.044, None),
        "linear_outputs": (0.2, 1.1),
        "transposed_conv_columns": (0.26, 0.41),
        "attention_elements": (0.097, 0.1),
        "fused_elements": (0.2, None),
        "simple_elements": (0.07, None),
        "elementwise_elements": (0.086, 0.19),
        "batch_norm_elements": (0.48, 0.79),
        "copied_elements": (0.053, 0.39),
        "transposed_elements": (0.34, 0.15),
        "reordered_elements": (0.1, 0.47),
        "pool_reads": (0.036, 0.34),
        "unblocked_pool_reads": (0.1, None),
        "global_pool_inputs": (0.16, 0.34),
        "elements_beyond_l2": (0.014, 0.018),
        "elements_beyond_l3": (0.029, 0.033),
        "packed_elements": (None, 0.025),
    },
    "functions": {
        "hardswish_elements": (0.98, 0.99),
        "sigmoid_elements": (0.45, 0.42),
        "gelu_elements": (1, 3.8),
        "softmax_elements": (0.14, 0.2),
        "softplus_elements": (14, 18),
        "exponential_elements": (2.6, 2.5),
        "layer_norm_elements": (1.1, 0.57),
        "group_norm_elements": (0.27, 0.95),
        "reduced_elements": (1.3, 0.28),
        "interpolated_elements": (1.4, 1.4),
        "recurrent_outputs": (5, 0.34),
        "other_elements": (0.3, 0.3),
        "lookup_elements": (None, 0.31),
        "silu_elements": (None, 0.68),
        "average_pool_reads": (None, 1.2),
    },
}

DEFAULT_MS = {
    precision: {
        term: 1e-6 * ns
        for group in _GROUPS.values()
        for term, costs in group.items()
        if (ns := costs[index]) is not None
    }
    for index, precision in enumerate(("fp32", "int8"))
}
GROUP_OF = {term: name for name, group in _GROUPS.items() for term in group}
