"""Predicted file sizes against exported ONNX files, and against MLPerf Tiny's ``.tflite`` files.

python -m benchmarks.features.file_size [SPACE ...]

The graph's bytes per operator were fitted on the spaces ``assorted`` and ``probes``, and on
litert-torch's files of five small models that are in no space.
"""

from __future__ import annotations

import sys

import numpy as np

from benchmarks.features.mlperf_tiny import MODELS
from benchmarks.latency.spaces import HELD_OUT, Sample, sample
from nas_surrogate.features import extract_features
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency.export import exported_bytes
from nas_surrogate.latency.probes import built_in_probes
from nas_surrogate.latency.settings import PRECISIONS
from nas_surrogate.limits.memory import file_bytes

N_MODELS = 18


def samples(space: str) -> list[Sample]:
    if space == "probes":
        return list(built_in_probes(N_MODELS))
    return [sample(space, index) for index in range(N_MODELS)]


def main() -> None:
    print("| Space | Precision | Under by 2% | Predicted / exported | kB |\n|---|---|---|---|---|")
    for space in sys.argv[1:] or HELD_OUT:
        subjects = [CountedModel.of(model, shape) for model, shape in samples(space)]
        for precision in PRECISIONS:
            actual = np.array([exported_bytes(one, precision) for one in subjects])
            ratios = [file_bytes(one.features, precision) for one in subjects] / actual
            print(
                f"| {space} | {precision} | {(ratios < 0.98).sum()} of {len(ratios)} "
                f"| {ratios.min():.3f} to {ratios.max():.3f} "
                f"| {actual.min() / 1e3:,.0f} to {actual.max() / 1e3:,.0f} |"
            )
    for name, reference in MODELS.items():
        ours = file_bytes(extract_features(reference.build(), reference.input_shape), "int8")
        print(f"{name}: {ours:,} bytes predicted, {reference.file_bytes:,} as .tflite")


if __name__ == "__main__":
    main()
