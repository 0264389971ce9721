"""Our shape rules and memoised shapes against torch's real kernels."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nas_surrogate.features import extract_features
from nas_surrogate.features.tracer import Tracer, _tensors

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def outcome(function, tensors):
    try:
        return [(t.shape, t.dtype) for t in _tensors([function(*tensors)])]
    except (RuntimeError, IndexError):
        return "error"


def assert_like_torch(function, *tensors):
    expected = outcome(function, tensors)
    meta = [tensor.to("meta") for tensor in tensors]
    for _ in ("inferred", "remembered"):
        with Tracer(meta).recording(real=False):
            assert outcome(function, meta) == expected
    return expected != "error"


def window_case(rng):
    n = rng.randint(1, 3)
    kernel, stride, dilation = ([rng.randint(1, 3) for _ in range(n)] for _ in range(3))
    padding = [rng.randint(0, k // 2) for k in kernel]
    ceil_mode = rng.random() < 0.5
    x = torch.ones(*rng.choice([(1, 4), (2, 4), (4,)]), *(rng.randint(2, 8) for _ in range(n)))
    weight = torch.ones(6, 2, *kernel)
    name, *options = rng.choice(
        [
            ("conv", None, stride, padding, dilation, rng.choice([1, 2, 2])),
            ("conv", None, 1, rng.choice(["same", "valid"]), dilation, 2),
            ("max_pool", kernel, stride, padding, dilation, ceil_mode),
            ("max_pool", kernel),
            ("avg_pool", kernel, stride, padding, ceil_mode),
            ("adaptive_avg_pool", kernel),
        ]
    )
    function = getattr(F, f"{name}{n}d")
    return lambda *tensors: function(*tensors, *options), [x, weight] if name == "conv" else [x]


def test_sliding_windows():
    rng = random.Random(0)
    cases = [window_case(rng) for _ in range(600)]
    n_valid = sum(assert_like_torch(function, *tensors) for function, tensors in cases)
    assert 300 < n_valid < 600


OPERATIONS = {
    "add": torch.add,
    "add_": lambda a, b: a.clone().add_(b),
    "matmul": torch.matmul,
    "cat": lambda a, b: torch.cat([a, b], -2),
    "mean": lambda a, _: a.mean((0, -1), keepdim=True) if a.dim() > 1 else a.mean(),
    "sum": lambda a, _: a.sum(1),
    "pad": lambda a, _: F.pad(a, (1, 2, 0, -1)),
    "softmax": lambda a, _: a.softmax(1),
    "layer_norm": lambda a, b: F.layer_norm(a, b.shape),
    "max": lambda a, _: tuple(a.max(0)),
}


@pytest.mark.parametrize("function", OPERATIONS.values(), ids=OPERATIONS)
def test_every_pair_of_shapes(function):
    shapes = [(3,), (2, 3), (3, 3), (3, 1), (2, 3, 3), (1, 2, 3), (4, 1, 3, 2)]
    valid = [
        assert_like_torch(function, torch.ones(a), torch.ones(b)) for a in shapes for b in shapes
    ]
    assert any(valid)


@pytest.mark.parametrize("dtype", [torch.long, torch.half, torch.bool])
@pytest.mark.parametrize("other", [1, 1.0, True, 1j, torch.ones(2, dtype=torch.double)])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_type_promotion(dtype, other):
    assert assert_like_torch(lambda x: x * other, torch.ones(2, dtype=dtype))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_outputs():
    lstm = nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3, batch_first=True)
    assert assert_like_torch(lstm, torch.ones(2, 5, 4))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x,
        lambda x: x.to("cpu"),
        lambda x: x + torch.arange(3).tolist()[1] + torch.tensor(2).item(),
        lambda x: x.permute(0, 2, 3, 1).relu().permute(0, 3, 1, 2).view(1, -1),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: x + torch.randn_like(x),
        lambda x: torch.utils.checkpoint.checkpoint(torch.relu, x, use_reentrant=False),
    ],
)
def test_an_input_too_large_for_any_memory(module, step):
    side = 10**7
    model = module(lambda self, x: step(self.conv(x)), conv=nn.Conv2d(3, 4, 1))
    assert extract_features(model, (3, side, side)).macs == 3 * 4 * side**2
