import dataclasses
import pickle
import subprocess
import sys

import pytest
from torch import nn

from nas_surrogate.features import Features, extract_features
from nas_surrogate.features.record import Call, Work


def test_features_need_no_torch():
    code = (
        "import sys; from nas_surrogate.features import Features, extract_features;"
        "Features(params=1, macs=2).columns(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_features_are_a_value():
    features = extract_features(nn.Conv2d(3, 4, 3), (3, 8, 8))
    loaded = pickle.loads(pickle.dumps(features))
    assert loaded == features
    assert hash(loaded) == hash(features)
    assert dataclasses.replace(features, macs=1) != features
    assert "conv2d" not in repr(features)


def test_features_cannot_change():
    lemur = {"nn_flops": 4}
    features = Features(params=1, macs=2, lemur=lemur)
    lemur["nn_flops"] = 5
    assert features.lemur == {"nn_flops": 4}
    with pytest.raises(dataclasses.FrozenInstanceError):
        features.macs = 3
    with pytest.raises(TypeError):
        features.lemur["nn_flops"] = 6


def test_work_adds_up_calls():
    calls = [Call("linear", "linear", 6, 2, 3, 9), Call("linear", "mm", 3, 3, 1, 3)]
    assert Features(params=12, macs=9, calls=calls).work == {"linear": Work(2, 9, 5, 4, 12)}


def test_columns():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, groups=4),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(96, 2),
    )
    assert extract_features(model, (4, 8, 6)).columns() == {
        "nn_total_params": 40 + 8 + 194,
        "nn_flops": 2 * 9 * 4 * 96 + 2 * 96 + 2 * 96 * 2,
        "nn_total_layers": 6,
        "nn_max_depth": 1,
        "nn_has_attention": 0,
        "nn_has_residual": 0,
        "nn_dropout_count": 1,
        "true_macs": 9 * 96 + 96 * 2,
        "leaf_layers": 5,
        "conv_count": 1,
        "depthwise_conv_count": 1,
        "linear_count": 1,
        "norm_count": 1,
        "activation_elements": 4 * 96 + 2,
        "depth": 2,
        "channels": 4,
        "height": 8,
        "width": 6,
    }
    assert "height" not in extract_features(nn.Linear(3, 2), (3,)).columns()
