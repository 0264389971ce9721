"""The model space and the evaluator of nni_latency.py. NNI's trials import them from here."""

from __future__ import annotations

import nni
import torch
from latency_digits import train
from nni.nas.nn.pytorch import (
    LayerChoice,
    ModelSpace,
    MutableBatchNorm2d,
    MutableConv2d,
    MutableLinear,
    Repeat,
)
from torch import nn


class DigitsSpace(ModelSpace):
    def __init__(self) -> None:
        super().__init__()
        width = nni.choice("width", [4, 8, 12, 16, 24, 32, 48, 64])

        def block(index: int) -> nn.Module:
            convs = {f"{k}x{k}": MutableConv2d(width, width, k, padding=k // 2) for k in (1, 3, 5)}
            conv = LayerChoice(convs, label=f"conv{index}")
            return nn.Sequential(conv, MutableBatchNorm2d(width), nn.ReLU())

        self.stem = nn.Sequential(MutableConv2d(1, width, 3, padding=1), nn.ReLU())
        self.blocks = Repeat(block, nni.choice("n_blocks", [1, 2, 3]))
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), MutableLinear(width * 16, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(x)))


def evaluate(model: nn.Module, lr: float, n_epochs: int) -> None:
    for accuracy in train(model, lr, n_epochs):
        nni.report_intermediate_result(accuracy)
    nni.report_final_result(accuracy)
