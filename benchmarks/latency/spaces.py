"""Search spaces for the latency benchmarks, as functions from a seed to a model and its input.

The cost terms and their default costs were developed on ``DEVELOPMENT`` and the built-in probes.
``HELD_OUT`` is only reported on.
"""

from __future__ import annotations

from collections.abc import Callable
from random import Random

import torch
from torch import nn

from nas_surrogate.latency import probes as blocks
from nas_surrogate.latency.probes import Apply, conv

Sample = tuple[nn.Module, tuple[int, ...]]


def _head(width: int, n_classes: int = 10) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, n_classes)]


def assorted(rng: Random) -> Sample:
    """Three stages at 32 pixels, each with its own kind of block and any width."""
    kinds = [blocks.plain, blocks.residual, blocks.separable, blocks.inverted, blocks.bottleneck]
    width = rng.randint(8, 48)
    layers = [conv(3, width, 3)]
    for stage in range(3):
        kind = rng.choice(kinds)
        layers += [kind(rng, width) for _ in range(rng.randint(1, 2))]
        if stage < 2:
            wider = rng.randint(width, 2 * width)
            layers += [conv(width, wider, 3), nn.MaxPool2d(2)]
            width = wider
    return nn.Sequential(*layers, *_head(width)), (3, 32, 32)


def deep(rng: Random) -> Sample:
    """Networks at 224 pixels, several times deeper and heavier than any probe."""
    kind = rng.choice(
        [
            *(blocks.inverted, blocks.inverted, blocks.grouped, blocks.bottleneck, blocks.residual),
            *(blocks.channels_last, blocks.growing, blocks.shuffling, blocks.branching),
        ]
    )
    width = rng.choice([16, 24, 32, 40] if kind is blocks.inverted else [32, 48, 64, 96])
    layers = [conv(3, 32, 3, stride=2), conv(32, width, 3, stride=2)]
    seed = rng.random()
    for stage in range(4):
        layers += [kind(Random(seed), width) for _ in range(rng.randint(2, 4))]
        if stage < 3:
            layers.append(conv(width, 2 * width, 1, stride=2))
            width *= 2
    return nn.Sequential(*layers, *_head(width, 1000)), (3, 224, 224)


def convnet(rng: Random) -> Sample:
    """What a first Optuna study builds: free widths, kernels and activations, and a dense head."""
    activation = rng.choice([nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU])
    has_norm, n_in, side = rng.random() < 0.5, 3, 32
    layers: list[nn.Module] = []
    for _ in range(rng.randint(2, 6)):
        width, kernel = rng.randint(16, 128), rng.choice([3, 5])
        if n_in > 3 and rng.random() < 0.3:
            layers.append(nn.Conv2d(n_in, n_in, kernel, padding=kernel // 2, groups=n_in))
            kernel = 1
        layers.append(nn.Conv2d(n_in, width, kernel, padding=kernel // 2))
        layers += [nn.BatchNorm2d(width), activation()] if has_norm else [activation()]
        if side > 4 and rng.random() < 0.6:
            layers.append(rng.choice([nn.MaxPool2d, nn.AvgPool2d])(2))
            side //= 2
        n_in = width
    units = rng.randint(32, 256)
    head = nn.Flatten(), nn.Linear(n_in * 16, units), activation(), nn.Linear(units, 10)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), *head), (3, 32, 32)


def mobile(rng: Random) -> Sample:
    """torchvision's MobileNetV3 block, with a searched width, depth, kernel and resolution."""
    from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

    scale, size = rng.uniform(0.5, 1.5), rng.choice([64, 96, 128])
    layers = [conv(3, InvertedResidualConfig.adjust_channels(16, scale), 3, nn.Hardswish, stride=2)]
    n_in = 16
    for width in (24, 40, 80, 112):
        has_gate, activation = rng.random() < 0.5, rng.choice(["RE", "HS"])
        for index in range(rng.randint(1, 3)):
            kernel, inner = rng.choice([3, 5, 7]), n_in * rng.choice([3, 4, 6])
            stride = 2 if index == 0 else 1
            config = InvertedResidualConfig(
                n_in, kernel, inner, width, has_gate, activation, stride, 1, scale
            )
            layers.append(InvertedResidual(config, nn.BatchNorm2d))
            n_in = width
    return nn.Sequential(*layers, *_head(config.out_channels, 100)), (3, size, size)


def vit(rng: Random) -> Sample:
    """Small vision transformers at 32 pixels."""
    n_heads, patch = rng.choice([2, 3, 4, 6]), rng.choice([2, 4, 4, 8])
    width, ratio = n_heads * rng.choice([16, 24, 32, 48]), rng.choice([2, 3, 4])
    layers = [
        nn.TransformerEncoderLayer(
            width, n_heads, ratio * width, activation="gelu", batch_first=True, norm_first=True
        )
        for _ in range(rng.randint(1, 4))
    ]
    tokens = nn.Conv2d(3, width, patch, patch), Apply(lambda x: x.flatten(2).transpose(1, 2))
    head = nn.LayerNorm(width), Apply(lambda x: x.mean(1)), nn.Linear(width, 10)
    return nn.Sequential(*tokens, *layers, *head), (3, 32, 32)


DEVELOPMENT: dict[str, Callable[[Random], Sample]] = {"assorted": assorted, "deep": deep}
# Other draws from two of the spaces below. INT8's two planar terms came from profiling these.
OTHERS: dict[str, Callable[[Random], Sample]] = {"other-convnet": convnet, "other-mobile": mobile}
HELD_OUT: dict[str, Callable[[Random], Sample]] = {"convnet": convnet, "mobile": mobile, "vit": vit}


def sample(space: str, index: int) -> Sample:
    """One model of a space, or a torchvision classifier by its place in their list."""
    if space == "torchvision":
        return _classifier(classifier_names()[index])
    with torch.device("meta"):
        return {**DEVELOPMENT, **OTHERS, **HELD_OUT}[space](Random(f"{space} {index}"))


def classifier_names() -> list[str]:
    """Every classifier in torchvision."""
    from torchvision import models

    return models.list_models(module=models)


def _classifier(name: str) -> Sample:
    from torchvision import models

    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    size = 299 if name == "inception_v3" else 224
    # These two read tensors' values while they are built.
    with torch.device("cpu" if name.startswith(("regnet", "maxvit")) else "meta"):
        return models.get_model(name, weights=None, **options), (3, size, size)
