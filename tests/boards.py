"""An imaginary board, so slow, at seconds a model, that any real timing is far under it."""

import functools

import numpy as np
from torch import nn

import nas_surrogate as ns

SHAPE = (3, 8, 8)


def cnn(width):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3))


def build(params):
    return cnn(params["width"])


def true_ms(width):
    return 1e3 + 0.01 * (36 * 27 * width + 16 * 9 * width**2)


class Board:
    """Its timer, which notes the widths that it is asked about."""

    def __init__(self, factor=1.0):
        self.factor = factor
        self.widths = []

    def __call__(self, model, example):
        assert example.shape[1:] == SHAPE
        self.widths.append(model[0].out_channels)
        return self.factor * true_ms(model[0].out_channels)


@functools.cache
def board_profile(factor=1.0, precision="fp32"):
    """From 20 timings with 3% of noise."""
    widths = range(8, 168, 8)
    ms = factor * true_ms(np.array(widths)) * np.random.default_rng(0).lognormal(0, 0.03, 20)
    features = [ns.extract_features(cnn(width), SHAPE) for width in widths]
    return ns.calibrate_device(features, timings=ms, name="slow", precision=precision)
