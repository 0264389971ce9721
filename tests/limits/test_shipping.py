import copy
import dataclasses
import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nas_surrogate as ns
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency import timing
from nas_surrogate.latency.export import exported_bytes
from nas_surrogate.latency.probes import Apply
from nas_surrogate.latency.settings import TimingSettings
from tests.boards import board_profile

SHAPE = (3, 8, 8)
# Far from the made-up input of a timing, so ranges that ignored them would clip.
X = 5 * torch.randn(24, *SHAPE, generator=torch.Generator().manual_seed(0))
Y = torch.arange(24)


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(timing, "_N_ROUNDS", 3)
    monkeypatch.setattr(timing, "_PATIENCE_SECONDS", 0.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16 * 36, 10))
    model(X)
    return model


def errors(path, model, x=X):
    """The file's largest error, and torch's largest output."""
    session = onnxruntime.InferenceSession(path)
    got = np.concatenate([session.run(None, {"input_0": row[None]})[0] for row in x.numpy()])
    wanted = copy.deepcopy(model).eval()(x).detach().numpy()
    return np.abs(got - wanted).max(), np.abs(wanted).max()


def profile(**settings):
    made = copy.copy(board_profile())
    made.settings = dataclasses.replace(TimingSettings.here(), **settings)
    return made


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1e-5), ("int8", 0.05)])
def test_the_figures_are_the_file_s_and_the_model_is_as_it_was(
    model, path, precision, share, one_thread
):
    model[3].eval()
    loader = DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True)
    weights, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    result = ns.export_model(model, SHAPE, path, precision=precision, samples=loader)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert [layer.training for layer in model] == [True, True, True, False, True, True]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    error, largest = errors(path, model)
    assert result.max_error == pytest.approx(error, abs=1e-5) and error < share * largest
    assert result.file_bytes == path.stat().st_size and result.ms > 0 and result.feasible
    assert list(path.parent.iterdir()) == [path]
    # So the size that `best_trial` measured holds for the file.
    assert result.file_bytes == pytest.approx(
        exported_bytes(CountedModel.of(model, SHAPE), precision), rel=0.01
    )


def test_samples_in_any_form_give_the_same_file(model, path):
    forms = [
        X,
        X.double().numpy(),
        list(X),
        TensorDataset(X, Y),
        ((x.numpy(), None) for x in X.split(5)),
        [{"label": Y, "pixels": X.clone().requires_grad_()}],
        itertools.cycle([X]),
    ]
    files = set()
    for samples in forms:
        ns.export_model(model, SHAPE, path, precision="int8", samples=samples)
        files.add(path.read_bytes())
    assert len(files) == 1


@pytest.mark.parametrize(
    "form", [lambda x: x, list, lambda x: DataLoader(TensorDataset(x), batch_size=64)]
)
def test_sorted_samples_give_the_ranges_of_them_all(path, form):
    model, x = nn.Linear(4, 4), torch.randn(1500, 4).clamp(-1, 1)
    x[1000:] *= 20
    ns.export_model(model, (4,), path, precision="int8", samples=form(x))
    error, largest = errors(path, model, x[-50:])
    assert error < 0.2 * largest


class Causal(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.embed, self.fill = nn.Embedding(30, 16), fill
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, tokens):
        x, is_later = self.embed(tokens), torch.ones(6, 6).triu(1) > 0
        x = (x @ x.transpose(1, 2) / 4).masked_fill(is_later, self.fill).softmax(-1) @ x
        return self.layer(x, torch.zeros(6, 6).masked_fill(is_later, self.fill))


@pytest.mark.parametrize("fill", [-1e9, -float("inf")])
def test_int8_survives_an_attention_mask(path, fill):
    torch.manual_seed(0)
    model, tokens = Causal(fill), torch.randint(30, (32, 6))
    ns.export_model(model, (6,), path, precision="int8", samples=tokens.int())
    error, largest = errors(path, model, tokens)
    assert error < 0.05 * largest


def test_int8_survives_channels_of_unlike_sizes(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, bias=False))
    model[0].weight.data[0] *= 300
    x = X * torch.tensor([1 / 300, 1, 1]).view(3, 1, 1)
    ns.export_model(model, SHAPE, path, precision="int8", samples=x)
    weights = [onnx.numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer]
    [kernel] = [one for one in weights if one.ndim == 4]
    assert np.abs(kernel).max(axis=(1, 2, 3)).min() >= 63


def test_the_real_bytes_decide_and_a_file_that_is_over_is_still_written(model, path, caplog):
    options = {"precision": "int8", "samples": X}
    size = ns.export_model(model, SHAPE, path, **options).file_bytes
    for limit, is_feasible in ((size, True), (size - 1, False)):
        path.unlink()
        limits = [ns.MemoryConstraint(limit), ns.CustomConstraint("layers", len, 6)]
        result = ns.export_model(model, SHAPE, path, constraints=limits, **options)
        assert (result.feasible, result.verified, path.exists()) == (is_feasible, True, True)
        assert f"{size:,} bytes" in result.reason
    assert len(caplog.messages) == 1 and "does not meet the limits" in caplog.text


@pytest.mark.parametrize(("max_ms", "is_feasible"), [(1e-6, False), (1e3, True)])
def test_a_limit_on_this_machine_times_the_file(model, path, max_ms, is_feasible, monkeypatch):
    monkeypatch.setattr(timing.pace, "slowdown", lambda _: 1.1)  # The limit corrects for this.
    limit = ns.LatencyConstraint(max_ms, profile(batch_size=5))
    result = ns.export_model(model, SHAPE, path, precision="int8", samples=X, constraints=limit)
    assert result.feasible == is_feasible and f"measured {result.ms:.3g} ms" in result.reason
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [5, *SHAPE]


@pytest.mark.filterwarnings("ignore:A model's latency is unverified")
def test_another_device_is_asked_only_about_the_precision_that_it_knows(model, path):
    board = profile(machine=None, runtime=None)
    limit = ns.LatencyConstraint(1e6, board, timer=lambda *_: 7.0)
    result = ns.export_model(model, SHAPE, path, constraints=limit)
    assert result.feasible and result.reason.startswith("measured 7 ms")
    result = ns.export_model(model, SHAPE, path, precision="int8", samples=X, constraints=limit)
    assert not result.feasible and "precision 'fp32', not 'int8'" in result.reason


def test_a_search_s_function_of_shapes_is_named(model, path):
    with pytest.raises(TypeError, match="input_shape is a function"):
        ns.export_model(model, lambda params: SHAPE, path)


BRANCHING = Apply(lambda x: x if x[0, 0, 0, 0] > 0 else -x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Pass some as samples"),
        ({"precision": "fp16"}, "'fp32' or 'int8'"),
        ({"samples": iter([])}, "samples is empty"),
        ({"samples": X.permute(0, 2, 3, 1)}, r"shape \(3, 8, 8\), but one holds \[\(24, 8, 8, 3\)"),
        ({"samples": X.byte()}, "takes floats, but samples holds torch.uint8"),
        ({"samples": X.log()}, "NaN"),
        ({"samples": "images/"}, "holds a str"),
        ({"path": "missing/model.onnx"}, "a folder that exists"),
        ({"model": nn.Conv2d(3, 4, 3, device="meta")}, "meta weights"),
        ({"model": Apply(lambda x: x * torch.nan)}, "no finite output"),
        ({"model": BRANCHING}, "not written.*branches"),
        ({"model": BRANCHING, "precision": "int8", "samples": X}, "not written.*branches"),
        ({"constraints": ns.CustomConstraint("x", lambda _: int("x"), 1)}, "invalid literal"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_earlier_file(model, path, options, message):
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=message):
        ns.export_model(**{"model": model, "input_shape": SHAPE, "path": path, **options})
    assert path.read_bytes() == b"earlier" and list(path.parent.iterdir()) == [path]
