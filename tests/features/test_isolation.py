import copy
import functools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from nas_surrogate.features import extract_features

pytestmark = pytest.mark.filterwarnings("ignore:::thop")


class Cache:
    last = None


class Meddler(nn.Module):
    """Changes everything that it can reach."""

    def __init__(self, fail):
        super().__init__()
        self.fail = fail
        self.linear = nn.Linear(4, 4)
        self.frozen = nn.BatchNorm1d(4).eval()
        self.register_buffer("steps", torch.zeros(1))
        self.history = []
        self.cache = Cache()
        self.linear.register_forward_hook(lambda *_: self.history.append("hook"))
        self.graph = self.linear.weight * 2
        self.lock = threading.Lock()

    def forward(self, x):
        x += torch.rand(4) + torch.randn_like(x) + random.random() + np.random.rand()
        x = F.dropout(x, training=True)[:, torch.randperm(4)] + torch.randint(3, (1,))
        self.steps += 1
        self.linear.weight.data.clamp_(0, 0.01)
        self.linear.bias.data = self.linear.bias.data * 2
        self.frozen.register_forward_pre_hook(lambda *_: None)
        self.cache.last = self.last = self.frozen(self.linear(x))
        if self.fail:
            raise KeyError("broken")
        return self.last


def snapshot(model):
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [parameter.requires_grad for parameter in model.parameters()],
        [
            (m.training, set(vars(m)), dict(m._forward_hooks), dict(m._forward_pre_hooks))
            for m in model.modules()
        ],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize("counter", ["operators", "thop"])
@pytest.mark.parametrize("fail", [False, True])
def test_nothing_changes(run_on, one_thread, counter, fail):
    meddler = Meddler(fail)
    model, x = run_on(meddler), torch.ones(1, 4)
    before = snapshot(model)
    if fail:
        with pytest.raises(ValueError, match="broken") as raised:
            extract_features(model, args=(x,), counter=counter)
        assert isinstance(raised.value.__cause__, KeyError)
    else:
        assert extract_features(model, args=(x,), counter=counter).uncounted == ()
    assert snapshot(model) == before
    assert (meddler.history, meddler.cache.last, x.tolist()) == ([], None, [[1] * 4])
    assert torch.is_grad_enabled()


def test_lazy_layers_stay_lazy(run_on):
    lazy = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))
    model = run_on(lazy)
    features = extract_features(model, (3, 8, 8))
    assert features.params == 112 + 8 + 290
    assert all(nn.parameter.is_lazy(parameter) for parameter in model.parameters())
    assert model(torch.ones(2, 3, 8, 8)).shape == (2, 2)
    assert extract_features(model, (3, 8, 8)) == features


def test_a_global_cache_stays_fit_for_training(module):
    @functools.cache
    def ramp(n):
        return torch.arange(n) / n

    model = module(lambda self, x: self.a(x) * ramp(2), a=nn.Linear(4, 2))
    extract_features(model, (4,))
    model(torch.ones(1, 4)).sum().backward()
    assert model.a.bias.grad.tolist() == [0, 0.5]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="rand_like takes no generator")
def test_other_threads_see_nothing_during_a_count(module, run_on):
    inside, resume = threading.Event(), threading.Event()

    def forward(self, x):
        x = self.a(F.dropout(x, training=True) + torch.randn(4)) + torch.rand_like(x)
        inside.set()
        assert resume.wait(30)
        return x

    model = module(forward, a=nn.Linear(4, 4))
    torch.manual_seed(0)
    expected = torch.rand(2), torch.rand(2)
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(extract_features, run_on(model), (4,))
        assert inside.wait(30)
        during = torch.rand(2)
        state = (model.training, is_in_torch_dispatch_mode(), model.a(torch.ones(4)).requires_grad)
        resume.set()
    assert future.result().macs == 16
    assert state == (True, False, True)
    assert torch.equal(torch.stack([during, torch.rand(2)]), torch.stack(expected))


def test_counting_from_four_threads_does_not_alter_training(cnn, run_on):
    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(4, 3, 8, 8)).square().mean().backward()
            optimizer.step()
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    model = run_on(cnn)
    undisturbed, expected = train(copy.deepcopy(model)), extract_features(model, (3, 8, 8))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(extract_features, model, (3, 8, 8)) for _ in range(60)]
            assert train(model) == undisturbed
    finally:
        sys.setswitchinterval(interval)
    assert {future.result() for future in futures} == {expected}


def test_a_forward_patched_in_a_script_runs_on_the_copy(cnn, run_on):
    bare = extract_features(cnn, (3, 8, 8))
    cnn.forward = eval("lambda x: nn.Sequential.forward(model, x)", {"nn": nn, "model": cnn})
    before = snapshot(cnn)
    assert extract_features(run_on(cnn), (3, 8, 8)).activation_elements == bare.activation_elements
    assert snapshot(cnn) == before
