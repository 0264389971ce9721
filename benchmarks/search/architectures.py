"""The models of two public tables of architectures, scaled down so that they build quickly.

Their wiring, and so the order of their sizes, is that of the originals.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def _normed(n_in: int, n_out: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(n_in, n_out, size, stride, padding=size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(n_out)]


def _preactivated(n_in: int, n_out: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.ReLU(), *_normed(n_in, n_out, size, stride))


def _classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class _NoEdge(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 0


def _edge(operator: str, width: int) -> nn.Module:
    if operator.startswith("nor_conv"):
        return _preactivated(width, width, int(operator[-1]))
    if operator.startswith("avg_pool"):
        return nn.AvgPool2d(3, stride=1, padding=1)
    return nn.Identity() if operator == "skip_connect" else _NoEdge()


class _Cell(nn.Module):
    """An input and three nodes, with an edge into each from all before it."""

    def __init__(self, params: Mapping[str, Any], width: int) -> None:
        super().__init__()
        self.edges = nn.ModuleList(_edge(params[f"op{index}"], width) for index in range(6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        edges = self.edges
        first = edges[0](x)
        second = edges[1](x) + edges[2](first)
        return edges[3](x) + edges[4](first) + edges[5](second)


def cells(params: Mapping[str, Any]) -> nn.Module:
    """NAS-Bench-201, with one cell in each stage in place of five."""
    layers = [*_normed(3, 16, 3), _Cell(params, 16)]
    for narrow, wide in itertools.pairwise([16, 32, 64]):
        body = nn.Sequential(_preactivated(narrow, wide, 3, 2), _preactivated(wide, wide, 3))
        shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(narrow, wide, 1, bias=False))
        layers += [_Residual(body, shortcut), _Cell(params, wide)]
    return nn.Sequential(*layers, nn.BatchNorm2d(64), nn.ReLU(), *_classifier(64))


def channel_resnet(params: Mapping[str, Any]) -> nn.Module:
    """The ResNet of Channel-Bench-Macro, an eighth as wide."""
    early, *inner = (params[f"c_{index}"] // 8 for index in range(7))
    late = inner.pop(3)

    def body(n_in: int, hidden: int, n_out: int, stride: int = 1) -> nn.Module:
        halves = _normed(n_in, hidden, 3, stride), _normed(hidden, n_out, 3)
        return nn.Sequential(*halves[0], nn.ReLU(), *halves[1])

    blocks = [
        *(_Residual(body(early, hidden, early), nn.Identity()) for hidden in inner[:2]),
        body(early, inner[2], late, stride=2),
        *(_Residual(body(late, hidden, late), nn.Identity()) for hidden in inner[3:]),
    ]
    activated = [layer for block in blocks for layer in (block, nn.ReLU())]
    return nn.Sequential(*_normed(3, early, 3, 2), nn.ReLU(), *activated, *_classifier(late))
