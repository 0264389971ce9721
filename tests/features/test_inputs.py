import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from nas_surrogate.features import extract_features


def test_several_inputs_keywords_and_a_dict(module, run_on):
    def forward(self, x, batch, *, scale, repeats):
        return [self.head(x + self.words(batch["ids"]) * scale) for _ in range(repeats)]

    model = run_on(module(forward, words=nn.Embedding(9, 4), head=nn.Linear(4, 2)))
    args = torch.ones(3, 5, 4), {"ids": torch.ones(3, 5, dtype=torch.long)}
    features = extract_features(model, args=args, kwargs={"scale": torch.ones(1), "repeats": 2})
    assert (features.macs, features.input_shape) == (2 * 5 * 4 * 2, (5, 4))


def test_keywords_alone_with_a_shape_and_in_a_dataclass(module):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    model = module(lambda self, x, n=1: self.a(getattr(x, "x", x).repeat(1, n)), a=nn.Linear(4, 2))
    assert extract_features(model, kwargs={"x": torch.ones(3, 4)}).macs == 8
    assert extract_features(model, (2,), kwargs={"n": 2}).macs == 8
    assert extract_features(model, args=(Batch(torch.ones(3, 4)),)).work["linear"].macs == 8


def test_counts_are_per_sample(cnn):
    assert extract_features(cnn, args=(torch.ones(5, 3, 8, 8),)) == extract_features(cnn, (3, 8, 8))


def test_sequence_first_examples():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    features = extract_features(layer, args=(torch.ones(8, 3, 16),))
    assert (features.macs, features.input_shape) == (18432, (8, 16))


def test_an_explicit_batch_size():
    features = extract_features(nn.Linear(4, 2), args=(torch.ones(7, 4),), batch_size=1)
    assert (features.macs, features.input_shape) == (7 * 8, (7, 4))


@pytest.mark.parametrize("to", [torch.half, torch.bfloat16, torch.double, "meta"])
def test_precision_and_device_change_nothing(cnn, run_on, to):
    model = run_on(cnn)
    assert extract_features(model, (3, 8, 8)) == extract_features(
        model.to(to), np.ones((3, 8, 8)).shape
    )


@pytest.mark.parametrize(("value", "macs"), [(1.0, 4 * 2), (-1.0, 4 * 3)])
@pytest.mark.parametrize("style", ["if", "buffer", "cond"])
def test_a_branch_follows_the_values(module, style, value, macs):
    def forward(self, x):
        if style == "cond":
            return torch.cond(
                x.sum() > 0, lambda x: self.a(x).sum(), lambda x: self.b(x).sum(), (x,)
            )
        total = x.sum() if style == "if" else torch.zeros(1).add_(x.sum())
        return self.a(x) if total > 0 else self.b(x)

    model = module(forward, a=nn.Linear(4, 2), b=nn.Linear(4, 3))
    assert extract_features(model, args=(torch.full((1, 4), value),)).macs == macs


def test_a_detour_through_numpy(module):
    def forward(self, x):
        return self.a(torch.from_numpy(np.tanh(self.a(x).numpy())))

    features = extract_features(module(forward, a=nn.Linear(4, 4)), (4,))
    assert (features.work["linear"].macs, features.depth) == (32, 2)


@pytest.mark.parametrize("track_running_stats", [True, False])
def test_batch_norm_on_one_value_per_channel(run_on, track_running_stats):
    model = nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=track_running_stats)
    )
    features = extract_features(run_on(model), (4,))
    assert (features.macs, features.activation_elements) == (24, 12)


def test_a_model_that_squeezes_its_batch_away(module):
    model = module(lambda self, x: self.a(x.squeeze()).softmax(1), a=nn.Linear(4, 2))
    assert extract_features(model, (4, 1)).macs == 8


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((1, 8, 8), r"'0' \(Conv2d\)"),
        ((3, 4, 4), r"'3' \(Conv2d\)"),
        ((3, 16, 16), r"'7' \(Linear\)"),
        ((1, 3, 8, 8), r"'0' \(Conv2d\)"),
        ((3, 10**6, 10**6), r"'7' \(Linear\)"),
    ],
)
def test_a_wrong_shape_names_the_shape_and_the_layer(cnn, shape, layer):
    with pytest.raises(ValueError, match=layer) as raised:
        extract_features(cnn, shape)
    assert f"input_shape {shape}" in str(raised.value)


def test_a_wrong_shape_in_a_real_run(cnn, run_on):
    with pytest.raises(ValueError, match=r"shapes \[\(2, 1, 8, 8\)\] in layer '(inner\.)?0'"):
        extract_features(run_on(cnn), args=(torch.ones(2, 1, 8, 8),))


def test_two_half_samples_do_not_pass_for_one(module):
    model = module(lambda self, x: self.a(x.view(-1, 8)), a=nn.Linear(8, 2))
    with pytest.raises(ValueError, match=r"input_shape \(4,\)"):
        extract_features(model, (4,))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "No inputs"),
        ({"input_shape": 4}, ValueError, "but got 4"),
        ({"input_shape": (None, 4)}, ValueError, r"but got \(None, 4\)"),
        ({"input_shape": (0,)}, ValueError, "positive integers"),
        ({"input_shape": torch.ones(1, 4)}, TypeError, r"args=\(x,\)"),
        ({"args": torch.ones(1, 4)}, TypeError, r"args=\(x,\)"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"input_shape": (4,), "args": (torch.ones(1, 4),)}, ValueError, "Both"),
        ({"input_shape": (4,), "batch_size": 0}, ValueError, "but got 0"),
        ({"input_shape": (4,), "counter": "fvcore"}, ValueError, "but got 'fvcore'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        extract_features(nn.Linear(4, 2), **options)


def test_a_class_is_not_a_model():
    with pytest.raises(TypeError, match="call it first"):
        extract_features(nn.ReLU, (4,))


@pytest.mark.parametrize("n_images", [1, 2, 3])
def test_a_list_of_images_is_a_batch(module, n_images):
    model = module(lambda self, images: self.a(torch.stack(images)), a=nn.Conv2d(3, 4, 3))
    features = extract_features(model, args=([torch.ones(3, 8, 8) for _ in range(n_images)],))
    assert (features.macs, features.input_shape) == (6 * 6 * 4 * 27, (3, 8, 8))


def test_an_image_without_a_batch_is_one_sample():
    features = extract_features(nn.Conv2d(3, 4, 3), args=(torch.ones(3, 8, 8),))
    assert (features.macs, features.input_shape) == (6 * 6 * 4 * 27, (3, 8, 8))


@pytest.mark.parametrize(("lengths", "mean"), [((5, 5), 5), ((3, 5, 4), 4)])
def test_a_packed_sequence_counts_per_sequence(lengths, mean):
    packed = nn.utils.rnn.pack_sequence([torch.ones(n, 4) for n in lengths], enforce_sorted=False)
    features = extract_features(nn.LSTM(4, 8), args=(packed,))
    assert (features.macs, features.input_shape) == (mean * 4 * 8 * 12, (5, 4))
