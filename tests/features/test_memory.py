import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate.features import extract_features


@pytest.mark.parametrize("reference", MODELS.values(), ids=MODELS)
def test_the_peak_is_the_arena_of_tflite_micro(reference):
    features = extract_features(reference.build(), reference.input_shape)
    assert features.peak_activation_elements == reference.packed_tensor_bytes


def fill(m, x):
    result = x.new_zeros(len(x), 200)
    result[:, :100] = m.wide(x)
    result[:, 100:] = m.wide(x)
    return result


PEAKS = {
    "nothing": (lambda m, x: x.flatten(1), 10),
    "input and output": (lambda m, x: m.wide(x), 10 + 100),
    "folded": (lambda m, x: F.gelu(m.norm(m.wide(x))), 10 + 100),
    "folded past a view": (lambda m, x: m.wide(x).view(-1, 4, 25).relu_(), 10 + 100),
    "the input has no producer": (lambda m, x: x.relu(), 10 + 10),
    "softmax is not element-wise": (lambda m, x: m.wide(x).softmax(1), 100 + 100),
    "a chain frees its input": (lambda m, x: m.narrow(m.same(m.wide(x))), 100 + 100),
    "a skip keeps it": (lambda m, x: x + m.narrow(m.same(m.wide(x))), 10 + 100 + 100),
    "a sum in place": (lambda m, x: m.same(y := m.wide(x)).add_(y), 3 * 100),
    "a skip prevents folding": (lambda m, x: m.narrow((y := m.wide(x)).relu()) + y[:, :10], 210),
    "results stay": (lambda m, x: (m.wide(x), m.wide(x), m.wide(x)), 10 + 3 * 100),
    "concatenation": (lambda m, x: torch.cat([m.wide(x), m.wide(x)], 1), 2 * 200),
    "filled in parts": (fill, 10 + 100 + 200),
    "unused indices": (lambda m, x: F.adaptive_max_pool1d(m.wide(x), 50), 100 + 50),
    "weights are not activations": (lambda m, x: x @ (2 * m.wide.weight).T, 10 + 100),
}


@pytest.mark.parametrize(("forward", "expected"), PEAKS.values(), ids=PEAKS)
def test_what_is_live(module, forward, expected):
    layers = {"wide": nn.Linear(10, 100), "same": nn.Linear(100, 100), "narrow": nn.Linear(100, 10)}
    model = module(forward, norm=nn.BatchNorm1d(100), **layers)
    needs_values = module(lambda self, x: self.a(x) if x[0, 0].item() < 9 else None, a=model)
    for one, batch_size in ((model, 1), (model, 3), (needs_values, 1)):
        features = extract_features(one, (10,), batch_size=batch_size)
        assert features.peak_activation_elements == expected


def test_stored_weights_fold_norms_and_count_a_shared_layer_once():
    shared = nn.Conv2d(4, 4, 3, padding=1)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), shared, nn.GroupNorm(1, 4), shared
    )
    assert extract_features(model, (3, 8, 8))._weights == (4 * 27 + 4 * 36, 4 + 4, 4 + 4 + 8)
