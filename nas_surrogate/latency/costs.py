"""What each term is expected to cost before a device has been timed.

Only the proportions matter, and only until timings overrule them. They were fitted on one AVX2
core by ``python -m benchmarks.latency_defaults``.
"""

from __future__ import annotations

# Nanoseconds per unit. On another device the costs of one group tend to move together.
GROUPS: dict[str, dict[str, float]] = {
    "overhead": {
        "runs": 8800,
        "conv_calls": 770,
        "linear_calls": 3800,
        "attention_calls": 1000,
        "other_calls": 940,
    },
    "arithmetic": {
        "conv_macs": 0.021,
        "pointwise_macs": 0.021,
        "stem_macs": 0.023,
        "unblocked_macs": 0.021,
        "transposed_conv_macs": 0.025,
        "linear_macs": 0.02,
        "attention_macs": 0.049,
        "recurrent_macs": 0.047,
        "depthwise_macs": 0.026,
    },
    "awkward shapes": {
        "conv_edge_macs": 0.0056,
        "stem_edge_macs": 0.011,
        "depthwise_edge_macs": 0.11,
        "strided_pointwise_macs": 0.0072,
        "idle_macs": 0.011,
    },
    "unblocked convolutions": {
        "unblocked_groups": 120,
        "unblocked_columns": 0.22,
        "unblocked_outputs": 0.13,
        "unblocked_weights": 0.25,
        "unblocked_depthwise_macs": 0.16,
        "unrolled_rows": 4.2,
        "unrolled_strided_elements": 0.58,
    },
    "weights": {
        "conv_weights": 0.013,
        "linear_weights": 0.062,
        "vector_macs": 0.041,
        "weights_beyond_l2": 0.011,
        "weights_beyond_l3": 0.2,
    },
    "memory": {
        "conv_outputs": 0.14,
        "depthwise_outputs": 0.044,
        "linear_outputs": 0.2,
        "transposed_conv_columns": 0.26,
        "attention_elements": 0.097,
        "fused_elements": 0.2,
        "simple_elements": 0.07,
        "elementwise_elements": 0.086,
        "batch_norm_elements": 0.48,
        "copied_elements": 0.053,
        "transposed_elements": 0.34,
        "reordered_elements": 0.1,
        "pool_reads": 0.036,
        "unblocked_pool_reads": 0.1,
        "global_pool_inputs": 0.16,
        "elements_beyond_l2": 0.014,
        "elements_beyond_l3": 0.029,
    },
    "functions": {
        "hardswish_elements": 0.98,
        "sigmoid_elements": 0.45,
        "gelu_elements": 1.0,
        "softmax_elements": 0.14,
        "softplus_elements": 14,
        "exponential_elements": 2.6,
        "layer_norm_elements": 1.1,
        "group_norm_elements": 0.27,
        "reduced_elements": 1.3,
        "interpolated_elements": 1.4,
        "recurrent_outputs": 5.0,
        "other_elements": 0.3,
    },
}

DEFAULT_MS = {term: 1e-6 * ns for group in GROUPS.values() for term, ns in group.items()}
GROUP_OF = {term: name for name, group in GROUPS.items() for term in group}
