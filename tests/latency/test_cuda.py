"""Models on a GPU are counted, gated and measured like their twins on the CPU."""

import copy
import threading

import onnxruntime
import optuna
import pytest
import torch
from torch import nn

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, gate

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The machine was busy", "ignore:::thop"),
]


class Noisy(nn.Module):
    """Draws on its input's device, and reads a value if asked, which forces a run for real."""

    def __init__(self, inner, reads):
        super().__init__()
        self.inner, self.reads = inner, reads

    def forward(self, x):
        assert not self.reads or x.isfinite().all()
        return self.inner(x + torch.randn(x.shape, device=x.device, dtype=x.dtype))


class TiedToTheGpu(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves = moves
        self.linear = nn.Linear(4, 2).cuda()
        self.mean = torch.ones(4, device="cuda")  # Not a buffer, so `to` leaves it behind.

    def forward(self, x):
        x = x.cuda() + torch.randn(4, device="cuda") if self.moves else x
        return self.linear(x - self.mean)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())


MODELS = {
    "cnn": (convnet, (3, 8, 8)),
    "lstm": (lambda: nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True), (5, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (8, 16)),
}
PLACES = {
    "cuda": lambda model: model.cuda(),
    "half": lambda model: model.cuda().half(),
    "parallel": lambda model: nn.DataParallel(model.cuda()),
}


@pytest.fixture(autouse=True)
def _random_state_is_kept(one_thread):
    before = torch.cuda.get_rng_state()
    yield
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("reads", [False, True], ids=["shapes", "values"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("build", "shape"), MODELS.values(), ids=MODELS)
def test_the_device_changes_no_count_and_the_model_is_untouched(build, shape, place, reads):
    model = Noisy(build(), reads)
    expected = ns.extract_features(model, shape)
    model = place(model)
    weights = copy.deepcopy(model.state_dict())
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert ns.extract_features(model, shape) == expected
    assert ns.extract_features(model, shape, counter="thop").params == expected.params
    assert ns.measure_latency(model, shape).settings.provider == "CPUExecutionProvider"
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert all(module.training for module in model.modules())


def test_counting_draws_nothing_even_beside_other_threads(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert ns.extract_features(Noisy(nn.Linear(4, 2), reads=True).cuda(), (4,)).macs == 8


def test_counting_and_measuring_take_no_gpu_memory():
    model = convnet().cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    ns.measure_latency(model, (3, 64, 64), precision="int8")
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize("moves", [False, True])
def test_a_model_that_is_tied_to_the_gpu(moves):
    model = TiedToTheGpu(moves)
    assert ns.extract_features(model, (4,)).macs == 8
    assert ns.measure_latency(model, (4,)).ms > 0
    assert ns.measure_latency(model, args=(torch.ones(3, 4).cuda(),)).settings.batch_size == 3


def test_cuda_as_the_default_device():
    model = Noisy(convnet(), reads=True)
    expected = ns.extract_features(model, (3, 8, 8))
    model.cuda()
    with torch.device("cuda"):
        assert ns.extract_features(model, (3, 8, 8)) == expected
        assert ns.measure_latency(model, (3, 8, 8)).ms > 0


def test_the_gate_measures_a_cuda_model_against_a_limit():
    with pytest.warns(UserWarning, match="not calibrated"):
        limit = ns.LatencyConstraint(1000, "latency-gpu", measure=True)
    trial = optuna.create_study(pruner=SurrogatePruner(max_steps=3)).ask()
    decision = gate(trial, convnet().cuda().half(), (3, 8, 8), constraints=[limit])
    assert decision.feasible and decision.verified and "measured" in decision.reason


def test_the_cuda_provider_runs_or_refuses():
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        result = ns.measure_latency(convnet().cuda(), (3, 8, 8), provider="cuda")
        assert result.settings.provider == "CUDAExecutionProvider"
    else:
        with pytest.raises(ValueError, match=r"'cuda' is not installed.*onnxruntime-gpu"):
            ns.measure_latency(convnet().cuda(), (3, 8, 8), provider="cuda")
