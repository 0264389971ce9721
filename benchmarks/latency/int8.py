"""What INT8 costs in accuracy: trains small models on real images, and scores their files.

    python -m benchmarks.latency.int8 IMAGES/mnist.npz IMAGES/fashion_mnist.npz

A file holds ``x`` (uint8, NHWC) and ``y``. A third of the images is held out, and the ranges of
INT8 come from the training images' loader. It exits with 1 if a model loses a point or more.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import nas_surrogate as ns
from nas_surrogate.latency.probes import Apply, conv
from nas_surrogate.latency.settings import import_runtime


def cnn(channels: int, side: int, n_classes: int) -> nn.Module:
    """With a depthwise layer, whose channels differ the most in range."""
    layers = conv(channels, 16, 3, stride=2), conv(16, 16, 3, groups=16), conv(16, 32)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, n_classes)
    return nn.Sequential(*layers, conv(32, 32, 3, stride=2), conv(32, 64, 3, stride=2), *head)


class Transformer(nn.Module):
    """Two layers over 16 patches."""

    def __init__(self, channels: int, side: int, n_classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, 48, side // 4, side // 4)
        self.places = nn.Parameter(0.02 * torch.randn(16, 48))
        layers = [
            nn.TransformerEncoderLayer(48, 4, 96, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        ]
        head = nn.LayerNorm(48), Apply(lambda x: x.mean(1)), nn.Linear(48, n_classes)
        self.body = nn.Sequential(*layers, *head)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.patches(x).flatten(2).transpose(1, 2) + self.places)


def train(model: nn.Module, loader: DataLoader, n_epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, n_epochs * len(loader))
    for _ in range(n_epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()


def score(source: Path, seed: int, n_epochs: int) -> list[dict[str, object]]:
    torch.manual_seed(seed)
    data = np.load(source)
    order = torch.randperm(len(data["y"]))
    x = torch.from_numpy(data["x"]).permute(0, 3, 1, 2)[order].contiguous() / 255
    y, n_test = torch.from_numpy(data["y"]).long()[order], len(order) // 3
    x = (x - x[n_test:].mean()) / x[n_test:].std()
    loader = DataLoader(TensorDataset(x[n_test:], y[n_test:]), 64, shuffle=True)
    x, y, rows = x[:n_test], y[:n_test], []
    for name, build in (("CNN", cnn), ("transformer", Transformer)):
        model = build(x.shape[1], x.shape[2], int(y.max()) + 1)
        train(model, loader, n_epochs)
        with torch.no_grad():
            row = {"torch": 100 * float((model.eval()(x).argmax(1) == y).float().mean())}
        for precision in ("fp32", "int8"):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                file = ns.export_model(
                    model, x.shape[1:], path, precision=precision, samples=loader
                )
                session = import_runtime().InferenceSession(path)
            outputs = [session.run(None, {"input_0": one[None]})[0] for one in x.numpy()]
            row[precision] = 100 * np.mean(np.concatenate(outputs).argmax(1) == y.numpy())
            row[f"{precision} bytes"] = file.file_bytes
        rows.append({"images": source.stem, "model": name, "seed": seed, **row})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    runs = [(path, seed) for path in args.images for seed in range(args.seeds)]
    table = pd.DataFrame([row for run in runs for row in score(*run, args.epochs)])
    table["points lost"] = table["torch"] - table["int8"]
    print(table.round(2).to_string(index=False))
    raise SystemExit(int(table["points lost"].max() >= 1))


if __name__ == "__main__":
    main()
