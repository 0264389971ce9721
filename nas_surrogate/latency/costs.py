"""What each term is expected to cost before a device has been timed.

Only the proportions matter, and only until timings overrule them. They were fitted on one AVX2
core by ``python -m benchmarks.latency.defaults``.
"""

from __future__ import annotations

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
        "tail_outputs": (None, 2.8),
        "ragged_input_rows": (None, 9.8),
        "ragged_output_rows": (None, 3.2),
        "output_rows": (None, 0.9),
        "pool_tail_reads": (None, 0.23),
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
