import random

import pytest
import torch
from torch import nn

import nas_surrogate as ns

SHAPE = (3, 16, 16)


def build_cnn(seed):
    rng = random.Random(seed)
    layers, n_in = [], 3
    for _ in range(rng.randint(2, 5)):
        width, kernel = 8 * rng.randint(1, 10), rng.choice([1, 3, 5])
        layers += [nn.Conv2d(n_in, width, kernel, padding=kernel // 2), nn.ReLU()]
        n_in = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(n_in, 10))


@pytest.fixture(scope="session")
def cnn():
    return build_cnn


@pytest.fixture(scope="session")
def samples():
    """Features of 120 small convolutional networks."""
    with torch.device("meta"):
        models = [build_cnn(seed) for seed in range(120)]
    return [ns.extract_features(model, SHAPE) for model in models]


@pytest.fixture(scope="session")
def device_ms():
    """An imaginary device, whose costs are in quite other proportions than the defaults."""
    return lambda f: 0.3 + 0.05 * f.conv_count + 2e-7 * f.macs + 4e-6 * f.params


@pytest.fixture(scope="session")
def transformer():
    return ns.extract_features(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), (50, 64))
