"""The four models of MLPerf Tiny, written from their published descriptions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from nas_surrogate.latency.probes import Apply, conv


def _head(width: int, n_classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, n_classes), nn.Softmax(1)]


def _separable(n_in: int, n_out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(n_in, n_in, 3, stride=stride, groups=n_in), conv(n_in, n_out))


def autoencoder() -> nn.Module:
    sizes = (640, *(128,) * 4, 8, *(128,) * 4)
    layers = [
        nn.Sequential(nn.Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.ReLU())
        for n_in, n_out in itertools.pairwise(sizes)
    ]
    return nn.Sequential(*layers, nn.Linear(128, 640))


def ds_cnn() -> nn.Module:
    stem = nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU()
    return nn.Sequential(*stem, *(_separable(64, 64) for _ in range(4)), *_head(64, 12))


def resnet8() -> nn.Module:
    def add(x: Tensor, body: nn.Module, skip: nn.Module) -> Tensor:
        return (body(x) + skip(x)).relu()

    layers = [conv(3, 16, 3)]
    for n_in, n_out, stride in ((16, 16, 1), (16, 32, 2), (32, 64, 2)):
        body = conv(n_in, n_out, 3, stride=stride), conv(n_out, n_out, 3, nn.Identity)
        skip = nn.Identity() if stride == 1 else nn.Conv2d(n_in, n_out, 1, stride)
        layers.append(Apply(add, nn.Sequential(*body), skip))
    return nn.Sequential(*layers, *_head(64, 10))


def mobilenet() -> nn.Module:
    widths = (8, 16, 32, 32, 64, 64, *(128,) * 6, 256, 256)
    blocks = [
        _separable(n_in, n_out, 2 if n_out > n_in > 8 else 1)
        for n_in, n_out in itertools.pairwise(widths)
    ]
    return nn.Sequential(conv(3, 8, 3, stride=2), *blocks, *_head(256, 2))


class Reference(NamedTuple):
    """A model, and the bytes of its INT8 ``.tflite`` file and of its arena in TFLite Micro.

    The figures are those of the published files. Perfect packing would leave the last one.
    """

    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    file_bytes: int
    arena_bytes: int
    packed_tensor_bytes: int


MODELS = {
    "autoencoder": Reference(autoencoder, (640,), 276_976, 3984, 768),
    "ds_cnn": Reference(ds_cnn, (1, 49, 10), 53_936, 24_272, 16_000),
    "resnet8": Reference(resnet8, (3, 32, 32), 98_496, 55_984, 49_152),
    "mobilenet": Reference(mobilenet, (3, 96, 96), 333_288, 103_680, 55_296),
}
