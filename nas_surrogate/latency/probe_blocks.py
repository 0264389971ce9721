"""The blocks that probes are built from. Each keeps the shape of its input."""

from __future__ import annotations

from collections.abc import Callable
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
