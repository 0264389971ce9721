import copy
import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import nas_surrogate as ns
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency import time_probes
from nas_surrogate.latency.export import export
from nas_surrogate.latency.measure import load
from nas_surrogate.latency.probes import Apply
from nas_surrogate.latency.settings import TimingSettings, machine_name
from tests.manual import ROOT
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:The machine was busy")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)

    def forward(self, tokens, *, extra, unused, scale):
        return {"out": self.embed(tokens) * scale + extra["bias"]}


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x)


def exported(tmp_path, model, shape=None, precision="fp32", **options):
    path = tmp_path / "model.onnx"
    feeds = export(CountedModel.of(model, shape, **options), path, precision)
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    return onnx.load(path).graph, feeds, outputs[0]


def test_reports_the_time_its_spread_and_the_settings():
    result = ns.measure_latency(nn.Conv2d(3, 8, 3), (3, 8, 8), batch_size=4, provider="CPU")
    assert min(result.rounds_ms) <= result.ms <= max(result.rounds_ms)
    assert result.ms > 0 and result.spread_ms >= 0 and len(result.rounds_ms) >= 3
    settings = result.settings
    assert (settings.threads, settings.batch_size, settings.precision) == (1, 4, "fp32")
    assert settings.provider == "CPUExecutionProvider"
    assert settings.runtime == f"onnxruntime {onnxruntime.__version__}"


def test_the_model_and_the_random_state_are_left_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()).half()
    model[1].eval()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    ns.measure_latency(model, (3, 8, 8))
    assert [module.training for module in model] == [True, False, True]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert np.float32(1e-38) / np.float32(100) > 0


def test_the_export_computes_what_the_model_does_in_eval_mode(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())
    _, feeds, output = exported(tmp_path, model, (3, 8, 8), batch_size=5)
    expected = model.eval()(torch.from_numpy(feeds["input_0"])).detach()
    assert output.shape == (5, 4, 6, 6)
    np.testing.assert_allclose(output, expected, atol=1e-5)


def test_int8_runs_integer_kernels(tmp_path, cnn):
    exported(tmp_path, cnn(0), (3, 16, 16), "int8")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    operators = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node}
    assert "QLinearConv" in operators and not operators & {"Conv", "FusedConv"}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("build", "shape", "output_shape"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (8, 16), (1, 8, 16)),
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), (6,), (1, 6, 2)),
        (lambda: nn.LSTM(4, 5, batch_first=True), (6, 4), (1, 6, 5)),
        (lambda: nn.LazyLinear(3), (7,), (1, 3)),
        (lambda: nn.Linear(7, 3, device="meta"), (7,), (1, 3)),
        (lambda: nn.DataParallel(nn.Linear(7, 3).double()), (7,), (1, 3)),
        (lambda: jit().trace(nn.Linear(7, 3), torch.ones(1, 7)), (7,), (1, 3)),
    ],
    ids=["transformer", "tokens", "lstm", "lazy", "meta", "wrapped", "scripted"],
)
def test_awkward_models_export(tmp_path, build, shape, output_shape, precision):
    model = build()
    with torch.inference_mode():
        assert exported(tmp_path, model, shape, precision)[2].shape == output_shape


def test_example_inputs_set_the_batch_size():
    kwargs = {"extra": {"bias": torch.ones(3, 5, 8)}, "unused": torch.ones(2), "scale": 2.0}
    result = ns.measure_latency(TwoInputs(), args=(torch.ones(3, 5).long(),), kwargs=kwargs)
    assert result.settings.batch_size == 3


def test_an_export_failure_names_the_operator_and_spoils_nothing(capfd):
    with pytest.raises(ValueError, match=r"Spectrum could not be exported.*svd") as raised:
        ns.measure_latency(Spectrum(), (4, 4))
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")
    assert not torch.onnx.is_in_onnx_export()
    assert ns.measure_latency(nn.Linear(4, 4), (4,)).ms > 0


def test_a_provider_that_runs_no_operator_is_refused():
    # It comes with the usual build, starts without fault, and has no kernels for a network.
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs a provider without kernels")
    with pytest.raises(ValueError, match=r"took none of the model's operators.*CPU"):
        ns.measure_latency(nn.Linear(4, 4), (4,), provider="azure")


def test_a_provider_that_runs_the_model_passes_that_check(tmp_path, monkeypatch):
    feeds = export(CountedModel.of(nn.Linear(4, 4), (4,)), tmp_path / "model.onnx", "fp32")
    monkeypatch.setattr(time_probes, "_CPU", "AzureExecutionProvider")  # So the CPU is checked.
    run = time_probes.load_model(tmp_path / "model.onnx", "CPUExecutionProvider", 1, feeds)
    assert run()[0].shape == (1, 4)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_caller_s_modes_do_not_reach_the_export(tmp_path):
    model = nn.Conv2d(3, 4, 3)
    with torch.autocast("cpu"), torch.device("meta"):
        graph, _, _ = exported(tmp_path, model, (3, 8, 8))
    assert [node.op_type for node in graph.node] == ["Conv"]


def test_quantising_does_not_configure_logging(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    exported(tmp_path, nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (8, 16), "int8")
    assert logging.root.handlers == []


def test_threads_may_measure_at_once():
    results = []

    def work():
        results.append(ns.measure_latency(nn.Linear(4, 4), (4,)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be a whole number from 1, but got 0"),
        ({"threads": None}, "threads must be a whole number"),
        ({"batch_size": 1.5}, "batch_size must be a positive integer"),
        ({"precision": "fp16"}, "'fp32' or 'int8', but got 'fp16'"),
        ({"provider": "abacus"}, "'abacus' is not installed.*CPUExecutionProvider"),
        ({"input_shape": (5,)}, r"input_shape \(5,\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ns.measure_latency(nn.Linear(4, 4), **{"input_shape": (4,), **options})


def test_more_threads_than_cores_warns(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    with pytest.warns(UserWarning, match="threads is 2, but this process may use 1"):
        assert ns.measure_latency(nn.Linear(4, 4), (4,), threads=2).settings.threads == 2


def conv(**options):
    return nn.Conv2d(8, 8, 3, **options)


def grouped_attention(x):
    return nn.functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True)


def checkpointed(x, layer):
    return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)


NEWER = {
    "dilated": lambda: conv(dilation=2, padding="same"),
    "shuffle": lambda: nn.Sequential(conv(), nn.ChannelShuffle(2)),
    "pool": lambda: nn.Sequential(conv(), nn.AdaptiveAvgPool2d(5)),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(conv()),
    "checkpoint": lambda: Apply(checkpointed, conv()),
    "rms": lambda: nn.RMSNorm(16),
    "gqa": lambda: Apply(lambda x: grouped_attention(x[:, :4])),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("build", NEWER.values(), ids=NEWER)
def test_what_the_tracing_exporter_cannot_do_is_timed_without_a_word(build, capfd):
    assert ns.measure_latency(build(), (8, 16, 16)).ms > 0
    assert capfd.readouterr() == ("", "")


def test_a_graph_that_the_quantiser_cannot_run_is_exported_again(tmp_path):
    assert exported(tmp_path, NEWER["dilated"](), (8, 16, 16), "int8")[2].shape == (1, 8, 16, 16)


def test_beside_other_threads_the_newer_exporter_runs_in_its_own_process(tmp_path):
    calls = []

    class Local(nn.Sequential):
        def forward(self, x):
            calls.append(torch.compiler.is_exporting())
            return super().forward(x)

    model = Local(NEWER["spectral"](), nn.RMSNorm(14)).eval()
    with ThreadPoolExecutor(1) as pool:
        _, feeds, output = pool.submit(exported, tmp_path, model, (8, 16, 16)).result()
    assert not any(calls)
    np.testing.assert_allclose(output, model(torch.tensor(feeds["input_0"])).detach(), atol=1e-4)


class Branching(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x) if x.sum() > 0 else x


def test_a_failure_of_both_exporters_prints_nothing():
    code = (
        "import nas_surrogate as ns; from tests.latency.test_measure import Branching\n"
        "try: ns.measure_latency(Branching(), (4, 4))\n"
        "except ValueError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    [line] = done.stdout.splitlines()
    assert line.startswith("Branching could not be exported") and not done.stderr


def test_the_newer_exporter_s_graph_is_right_and_can_be_quantised(tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.RMSNorm(16))
    _, feeds, output = exported(tmp_path, model, (8, 16))
    np.testing.assert_allclose(output, model(torch.tensor(feeds["input_0"])).detach(), atol=1e-5)
    graph, _, _ = exported(tmp_path, model, (8, 16), "int8")
    assert "QuantizeLinear" in {node.op_type for node in graph.node}


def test_an_export_leaves_other_threads_warnings_alone(tmp_path, capsys):
    inside, resume = threading.Event(), threading.Event()

    def pause(x):
        if torch.jit.is_tracing():
            warnings.warn("from the export", stacklevel=1)
            inside.set()
            assert resume.wait(60)
        return x + 1

    subject = CountedModel.of(Apply(pause), (4,))
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(export, subject, tmp_path / "model.onnx", "fp32")
            assert inside.wait(60)
            warnings.warn("from training", stacklevel=1)
            print("epoch 1", file=sys.stderr)
            with warnings.catch_warnings():
                resume.set()
                future.result()
        assert warnings.filters == before
    assert [str(one.message) for one in caught] == ["from training"]
    assert capsys.readouterr().err == "epoch 1\n"


def under_autocast(x, layer):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return layer(x).relu()


HALVED = {
    "half": lambda: Apply(lambda x, layer: layer(x.half()), conv().half()),
    "to": lambda: Apply(lambda x, layer: layer(x.to(dtype=torch.bfloat16)), conv().bfloat16()),
    "autocast": lambda: Apply(under_autocast, conv()),
}


@pytest.mark.parametrize("n_refused", [0, 1], ids=["tracing", "newer"])
@pytest.mark.parametrize("build", HALVED.values(), ids=HALVED)
def test_a_forward_s_own_half_precision_is_exported_as_fp32(tmp_path, build, n_refused):
    path, model = tmp_path / "model.onnx", build()
    loaded = []

    def load(feeds):
        loaded.append(feeds)
        return loaded[n_refused]

    feeds = export(CountedModel.of(model, (8, 6, 6)), path, "fp32", load=load)
    assert len(loaded) == 1 + n_refused
    [output] = onnxruntime.InferenceSession(path).run(None, feeds)
    assert output.dtype == np.float32 and not torch.is_autocast_enabled("cpu")
    expected = model(torch.from_numpy(feeds["input_0"])).detach().float()
    np.testing.assert_allclose(output, expected, atol=0.02)


@pytest.mark.parametrize(("chosen", "seen"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize(
    "start",
    [
        "import runpy; runpy.run_path('nas_surrogate/latency/time_probes.py')",
        "from nas_surrogate.latency.settings import TimingSettings; TimingSettings.here()",
    ],
    ids=["timer", "package"],
)
def test_telemetry_is_off_before_the_runtime_starts(monkeypatch, start, chosen, seen):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if chosen:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen)
    # It stops at the import, so that nothing is sent in either case.
    code = (
        "import os, sys\n"
        "class Spy:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'onnxruntime': sys.exit(str(os.getenv('ORT_DISABLE_TELEMETRY')))\n"
        f"sys.meta_path.insert(0, Spy)\n{start}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.stderr.strip() == seen


def test_int8_for_a_gpu_is_symmetric(tmp_path):
    subject = CountedModel.of(nn.Sequential(conv(), nn.ReLU(), conv()), (8, 6, 6))
    export(subject, tmp_path / "model.onnx", "int8", provider="cuda")
    graph = onnx.load(tmp_path / "model.onnx").graph
    values = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    zeros = [values[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert zeros and all(zero.dtype == np.int8 and zero == 0 for zero in zeros)


def test_what_cuda_is_asked_for(tmp_path, monkeypatch):
    asked, session = [], onnxruntime.InferenceSession
    feeds = export(CountedModel.of(conv(), (8, 6, 6)), tmp_path / "model.onnx", "fp32")

    def on_the_cpu(path, options, providers, **_):
        asked.append(providers)
        return session(path, options)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(ValueError, match="uninstall onnxruntime, then pip install onnxruntime-gpu"):
        TimingSettings.here(provider="cuda")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    for name, value in (("is_available", True), ("current_device", 1), ("get_device_name", "L4")):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    settings = TimingSettings.here(provider="cuda")
    assert settings.machine == f"{machine_name()} with L4"
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: asked.append("dlls"), raising=False)
    with pytest.raises(time_probes.IdleProviderError, match="did not start"):
        load(tmp_path / "model.onnx", settings, feeds)
    cuda = ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})
    assert asked == ["dlls", [cuda, ("CPUExecutionProvider", {})]]
