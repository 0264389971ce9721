"""The built-in probes: small random networks that between them use every common operator."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from random import Random

import torch
from torch import nn

from nas_surrogate.latency import probe_blocks as blocks
from nas_surrogate.latency.probe_blocks import ACTIVATIONS, Apply, Block, conv

Probe = tuple[nn.Module, tuple[int, ...]]

_Maker = Callable[[Random], Probe]

N_PROBES = 240

_COMMON: tuple[Block, ...] = (
    blocks.plain,
    blocks.inverted,
    blocks.residual,
    blocks.grouped,
    blocks.separable,
    blocks.channels_last,
    blocks.bottleneck,
    blocks.growing,
    blocks.shuffling,
    blocks.branching,
)
_RARE: tuple[Block, ...] = (blocks.pooling, blocks.normalized, blocks.resampling)


def built_in_probes(n_probes: int = N_PROBES, seed: int = 0) -> Iterator[Probe]:
    """Yield models without weights, and their input shapes. The first 40 cover every family."""
    stages: list[_Maker] = [functools.partial(_stage, block=block) for block in (*_COMMON, *_RARE)]
    networks: list[_Maker] = [functools.partial(network, block=block) for block in _COMMON]
    others: list[_Maker] = [
        *(_stem, _transformer, _perceptron, _windows, _small, _sequence, _transformer, _small),
        *(_stem, _small, _recurrent, stages[0], stages[1], stages[3], _windows, _perceptron),
        networks[1],
    ]
    makers = [
        maker
        for trio in itertools.zip_longest(stages, others, networks)
        for maker in trio
        if maker is not None
    ]
    for index in range(n_probes):
        with torch.device("meta"):
            probe = makers[index % len(makers)](Random(f"{seed} {index}"))
        yield probe


def _log_uniform(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _width(rng: Random, low: float, high: float) -> int:
    """Runtimes have quick paths for multiples of 4, 8 or 16 channels, so try each and none."""
    step = rng.choice([1, 2, 4, 8, 8, 16, 16, 32])
    return max(round(_log_uniform(rng, low, high) / step), 1 if step > 2 else 4) * step


def _stage(rng: Random, block: Block) -> Probe:
    side = rng.choice([4, 7, 7, 8, 14, 14, 16, 28, 32, 56, 56, 112])
    widest = 3600 / side / (2 if block in (blocks.inverted, blocks.channels_last) else 1)
    widest *= 2 if block in (blocks.bottleneck, blocks.grouped, blocks.separable) else 1
    width = _width(rng, widest / 8, widest)
    seed = rng.random()
    layers = [block(Random(seed), width) for _ in range(rng.randint(2, 3))]
    return nn.Sequential(*layers), (width, side, side)


def network(rng: Random, block: Block) -> Probe:
    """A whole classifier with one kind of block."""
    size = rng.choice([32, 32, 64, 96, 160, 224])
    width = _width(rng, 12, 48)
    stride = 1 if size < 64 else 2
    layers = [conv(3, width, rng.choice([3, 3, 7]), stride=stride)]
    side, seed = size // stride, rng.random()
    if side > 64:
        layers.append(nn.MaxPool2d(3, 2, 1))
        side //= 2
    while side > 8:
        layers.append(block(Random(seed), width))
        if block in (blocks.inverted, blocks.separable, blocks.shuffling):
            layers += [conv(width, width, 3, stride=2, groups=width), conv(width, 2 * width)]
        else:
            layers.append(conv(width, 2 * width, rng.choice([1, 3]), stride=2))
        width, side = 2 * width, math.ceil(side / 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, rng.choice([10, 100, 1000]))
    return nn.Sequential(*layers, block(Random(seed), width), *head), (3, size, size)


def _small(rng: Random) -> Probe:
    shape = rng.choice([(1, 8, 8), (1, 16, 16), (1, 28, 28), (3, 32, 32), (3, 64, 64)])
    n_in, side = shape[:2]
    activation = rng.choice(ACTIVATIONS)
    layers: list[nn.Module] = []
    while side > 7:
        width = _width(rng, 4, 64)
        layers.append(conv(n_in, width, rng.choice([3, 3, 5]), activation))
        layers.append(rng.choice([nn.MaxPool2d, nn.MaxPool2d, nn.AvgPool2d])(2))
        n_in, side = width, side // 2
    units = _width(rng, 16, 256)
    head = nn.Flatten(), nn.Linear(n_in * side**2, units), activation(), nn.Linear(units, 10)
    return nn.Sequential(*layers, *head), shape


def _stem(rng: Random) -> Probe:
    kernel, stride, padding = rng.choice([(3, 1, 1), (3, 2, 1), (7, 2, 3), (4, 4, 0), (16, 16, 0)])
    width = _width(rng, 16, 64) * (8 if kernel == 16 else 1)
    layers = [nn.Conv2d(3, width, kernel, stride, padding), rng.choice(ACTIVATIONS)()]
    layers.append(rng.choice([nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)]))
    size = rng.choice([96, 160, 224, 256])
    return nn.Sequential(*layers), (3, size, size)


def _perceptron(rng: Random) -> Probe:
    scale = rng.choice([32, 128, 512, 1500, 3000])
    sizes = [_width(rng, scale / 1.5, scale * 1.5) for _ in range(rng.randint(3, 4))]
    activation = rng.choice(ACTIVATIONS)
    layers = [nn.Sequential(nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*layers), (sizes[0],)


def _transformer(rng: Random) -> Probe:
    width = rng.choice([32, 48, 64, 128, 192, 256, 512, 768])
    n_tokens = _log_uniform(rng, 12, min(500, 120_000 / width))
    layers = [blocks.encoder(rng, width) for _ in range(rng.randint(1, 2))]
    return nn.Sequential(*layers), (n_tokens, width)


def _windows(rng: Random) -> Probe:
    width = rng.choice([32, 64, 96, 192, 384])
    n_tokens = 64 * _log_uniform(rng, 1, 4000 / width)
    return blocks.local_attention(rng, width), (n_tokens, width)


def _sequence(rng: Random) -> Probe:
    width, kernel = _width(rng, 16, 192), rng.choice([3, 5, 9])
    layers: list[nn.Module] = []
    for _ in range(3):
        layers += [nn.Conv1d(width, width, kernel, padding=kernel // 2), nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers), (width, _log_uniform(rng, 64, 2048))


def _recurrent(rng: Random) -> Probe:
    width = _width(rng, 24, 384)
    layer = rng.choice([nn.LSTM, nn.GRU])(width, width, rng.randint(1, 2), batch_first=True)
    return Apply(lambda x, layer: layer(x)[0], layer), (_log_uniform(rng, 16, 128), width)
