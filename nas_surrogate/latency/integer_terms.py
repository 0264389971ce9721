"""The terms of a model that has been quantised to INT8.

Integer kernels keep channels last and treat a convolution as a matrix product, one row per pixel.
Their arithmetic is cheap, so packing the rows and rescaling the outputs matter more, above all in
the channels left over after the last whole vector.
"""

from __future__ import annotations

import math

from nas_surrogate.features.record import Call, Convolution
from nas_surrogate.latency.terms import Tally

# The output's range does the clamping.
_FREE = frozenset(("relu", "relu6", "hardtanh"))
_TERMS = {
    "sigmoid": "lookup_elements",
    "leaky_relu": "lookup_elements",
    "silu": "silu_elements",
    "hardsigmoid": "sigmoid_elements",
}


class IntegerTally(Tally):
    """Counts the terms of integer kernels."""

    def _is_fused(self, call: Call) -> bool:
        return call.operator in _FREE or ("norm" in self.absorbs and "batch_norm" in call.operator)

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
        terms, taps = self.terms, math.prod(conv.kernel)
        if call.kind == "depthwise_conv":
            n_out, rows = conv.out_channels, conv.output_area
            terms["depthwise_macs"] += call.macs
            terms["depthwise_taps"] += rows * taps
            tail = n_out % min(self.block, 8)
            terms["depthwise_tail_macs"] += rows * taps * tail
        else:
            n_out, rows = conv.out_channels // conv.groups, conv.output_area * conv.groups
            depth = taps * conv.in_channels // conv.groups
            terms["conv_macs"] += rows * depth * self._padded(n_out)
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
        if call.operator in _TERMS:
            self._kernel(call)
            self.terms[_TERMS[call.operator]] += call.output_elements
        else:
            super()._other(call)

    def _pooling(self, call: Call, fits: bool) -> None:
        if call.operator == "mean" or call.output_elements <= self.channels:
            self.terms["global_pool_inputs"] += call.input_elements
        elif "max" not in call.operator:
            self.terms["average_pool_reads"] += self._reads(call)
        else:
            self.terms["pool_reads"] += self._reads(call)
            tail = self.channels % min(self.block, 8) / max(self.channels, 1)
            self.terms["pool_tail_reads"] += self._reads(call) * tail
