"""The built-in probes: small random networks that between them use every common operator."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from random import Random

import torch
from torch import Tensor, nn

Block = Callable[[Random, int], nn.Module]

ACTIVATIONS: tuple[type[nn.Module], ...] = (
    *(nn.ReLU,) * 5,
    *(nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU) * 2,
    *(nn.LeakyReLU, nn.Tanh, nn.ELU, nn.Mish),
)


class Apply(nn.Module):
    """A function of the input and of some child modules, as a module."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def conv(
    n_in: int,
    n_out: int,
    kernel: int = 1,
    activation: type[nn.Module] = nn.ReLU,
    *,
    stride: int = 1,
    groups: int = 1,
) -> nn.Module:
    """Convolution, batch normalisation and an activation."""
    layer = nn.Conv2d(n_in, n_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(n_out), activation())


def _skip(*layers: nn.Module) -> nn.Module:
    return Apply(lambda x, body: x + body(x), nn.Sequential(*layers))


def _excite(width: int, activation: type[nn.Module], gate: type[nn.Module]) -> nn.Module:
    narrow = max(width // 16, 1) * 4
    squeeze = nn.Conv2d(width, narrow, 1), activation(), nn.Conv2d(narrow, width, 1), gate()
    return Apply(lambda x, body: x * body(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), *squeeze))


def plain(rng: Random, width: int) -> nn.Module:
    """One convolution."""
    return conv(width, width, rng.choice([1, 3, 3, 3, 5]), rng.choice(ACTIVATIONS))


def residual(rng: Random, width: int) -> nn.Module:
    """Two convolutions and a skip connection."""
    body = _skip(conv(width, width, 3), conv(width, width, 3, nn.Identity))
    return nn.Sequential(body, nn.ReLU())


def bottleneck(rng: Random, width: int) -> nn.Module:
    """A narrow convolution between two pointwise ones."""
    inner = max(width // rng.choice([2, 4]), 2)
    body = _skip(conv(width, inner), conv(inner, inner, 3), conv(inner, width, 1, nn.Identity))
    return nn.Sequential(body, nn.ReLU())


def grouped(rng: Random, width: int) -> nn.Module:
    """A grouped convolution between two pointwise ones."""
    per_group = rng.choice([n for n in (2, 4, 4, 8, 8, 12, 16, 24, 32, 64) if n <= max(width, 2)])
    groups = max(width // per_group, 2)
    inner = groups * per_group
    gate = [_excite(inner, nn.ReLU, nn.Sigmoid)] if rng.random() < 0.3 else []
    middle = conv(inner, inner, 3, groups=groups)
    return _skip(conv(width, inner), middle, *gate, conv(inner, width, 1, nn.Identity))


def separable(rng: Random, width: int) -> nn.Module:
    """A depthwise and a pointwise convolution."""
    activation = rng.choice([nn.ReLU, nn.ReLU6])
    depthwise = conv(width, width, rng.choice([3, 3, 5, 7]), activation, groups=width)
    return nn.Sequential(depthwise, conv(width, width, 1, activation))


def inverted(rng: Random, width: int) -> nn.Module:
    """A wide depthwise convolution between two pointwise ones, perhaps with a gate."""
    inner = width * rng.choice([2, 3, 4, 6])
    activation = rng.choice([nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
    gate = _excite(inner, activation, rng.choice([nn.Sigmoid, nn.Hardsigmoid]))
    return _skip(
        conv(width, inner, 1, activation),
        conv(inner, inner, rng.choice([3, 3, 5]), activation, groups=inner),
        gate if rng.random() < 0.5 else nn.Identity(),
        conv(inner, width, 1, nn.Identity),
    )


def growing(rng: Random, width: int) -> nn.Module:
    """Layers that normalise first and append their output to their input."""
    growth = rng.choice([12, 16, 32])
    layers: list[nn.Module] = []
    for n_in in range(width, width + 3 * growth, growth):
        last = nn.Conv2d(2 * growth, growth, 3, padding=1)
        body = nn.Sequential(nn.BatchNorm2d(n_in), nn.ReLU(), conv(n_in, 2 * growth), last)
        layers.append(Apply(lambda x, body: torch.cat([x, body(x)], 1), body))
    return nn.Sequential(*layers, conv(width + 3 * growth, width))


def branching(rng: Random, width: int) -> nn.Module:
    """Convolutions and pooling side by side."""
    part = max(width // 4, 1)
    pool = rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, 1, 1)
    return Apply(
        lambda x, *branches: torch.cat([branch(x) for branch in branches], 1),
        conv(width, width - 2 * part),
        nn.Sequential(conv(width, part), conv(part, part, rng.choice([3, 5]))),
        nn.Sequential(pool, conv(width, part)),
    )


def pooling(rng: Random, width: int) -> nn.Module:
    """Mostly pooling."""
    pool = rng.choice([nn.MaxPool2d, nn.AvgPool2d])
    return nn.Sequential(conv(width, width), _skip(pool(3, 1, 1)), pool(3, 1, 1))


def shuffling(rng: Random, width: int) -> nn.Module:
    """Works on half of the channels, then interleaves the halves."""
    half = width // 2

    def forward(x: Tensor, body: nn.Module) -> Tensor:
        kept, changed = x.split([width - half, half], 1)
        x = torch.cat([kept, body(changed)], 1)
        return x if width % 2 else x.unflatten(1, (2, half)).transpose(1, 2).flatten(1, 2)

    depthwise = conv(half, half, 3, nn.Identity, groups=half)
    return Apply(forward, nn.Sequential(conv(half, half), depthwise, conv(half, half)))


def normalized(rng: Random, width: int) -> nn.Module:
    """A convolution with a normalisation that cannot be folded into it."""
    norm = nn.GroupNorm(rng.choice([1, width]), width)
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), norm, rng.choice(ACTIVATIONS)())


def resampling(rng: Random, width: int) -> nn.Module:
    """Doubles the resolution and halves it again."""
    up = rng.choice(
        [
            nn.ConvTranspose2d(width, width, 2, 2),
            nn.ConvTranspose2d(width, width, 4, 2, 1),
            nn.Upsample(scale_factor=2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ]
    )
    return nn.Sequential(up, nn.ReLU(), nn.AvgPool2d(2), conv(width, width))


def _feed_forward(rng: Random, width: int) -> list[nn.Module]:
    inner = width * rng.choice([2, 4])
    return [nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)]


def channels_last(rng: Random, width: int) -> nn.Module:
    """A large depthwise kernel, then a perceptron at each pixel."""
    kernel = rng.choice([5, 7, 9])
    return _skip(
        nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width),
        Apply(lambda x: x.permute(0, 2, 3, 1)),
        *_feed_forward(rng, width),
        Apply(lambda x: x.permute(0, 3, 1, 2)),
    )


def encoder(rng: Random, width: int) -> nn.Module:
    """torch's transformer layer, on (batch, tokens, width)."""
    return nn.TransformerEncoderLayer(
        width,
        max(width // rng.choice([32, 64]), 1) if width % 64 == 0 else 2,
        width * rng.choice([1, 2, 4]),
        activation=rng.choice(["relu", "gelu"]),
        batch_first=True,
    )


def local_attention(rng: Random, width: int) -> nn.Module:
    """Attention from plain operators, within short runs of tokens, on (batch, tokens, width)."""
    n_heads, span, shift = max(width // 32, 1), rng.choice([16, 32, 64]), rng.choice([0, 5])
    is_cosine = rng.random() < 0.3

    def attend(x: Tensor, project: nn.Module) -> Tensor:
        heads = project(x.roll(shift, 1) if shift else x).reshape(
            -1, span, 3, n_heads, width // n_heads
        )
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        if is_cosine:
            query, key = (nn.functional.normalize(part, dim=-1) for part in (query, key))
        scores = (0.2 * query) @ key.transpose(-1, -2) + torch.eye(span, device=x.device)
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(x.shape)

    attention = Apply(attend, nn.Linear(width, 3 * width))
    return nn.Sequential(
        _skip(nn.LayerNorm(width), attention, nn.Linear(width, width)),
        _skip(*_feed_forward(rng, width)),
    )


Probe = tuple[nn.Module, tuple[int, ...]]

_Maker = Callable[[Random], Probe]

N_PROBES = 240

_COMMON: tuple[Block, ...] = (
    plain,
    inverted,
    residual,
    grouped,
    separable,
    channels_last,
    bottleneck,
    growing,
    shuffling,
    branching,
)
_RARE: tuple[Block, ...] = (pooling, normalized, resampling)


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
    widest = 3600 / side / (2 if block in (inverted, channels_last) else 1)
    widest *= 2 if block in (bottleneck, grouped, separable) else 1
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
        if block in (inverted, separable, shuffling):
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
    layers = [encoder(rng, width) for _ in range(rng.randint(1, 2))]
    return nn.Sequential(*layers), (n_tokens, width)


def _windows(rng: Random) -> Probe:
    width = rng.choice([32, 64, 96, 192, 384])
    n_tokens = 64 * _log_uniform(rng, 1, 4000 / width)
    return local_attention(rng, width), (n_tokens, width)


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
