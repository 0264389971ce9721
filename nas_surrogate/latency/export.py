"""From a torch module to an ONNX file, in FP32 or quantised to INT8."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import io
import itertools
import logging
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from nas_surrogate._internal.imports import import_extra
from nas_surrogate.features import _compat
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.features.inputs import tensors_in
from nas_surrogate.features.isolation import ModelCopier, restore_global_generators
from nas_surrogate.latency.settings import CPU, import_runtime, is_nvidia

Feeds = dict[str, NDArray[Any]]

# Layer normalisation is one operator from 17 on, and runtimes of the last years all read it.
_OPSET = 17
# The exporter keeps its state in globals.
_EXPORTING = threading.Lock()
_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
_thread = threading.local()


class MeasurementError(ValueError):
    """A model works in torch, but could not be exported, quantised, run or timed."""


def export(
    subject: CountedModel,
    path: Path,
    precision: str,
    *,
    provider: str = CPU,
    samples: Sequence[Feeds] = (),
    load: Callable[[Feeds], Any] = lambda feeds: feeds,
) -> Any:
    """Write a copy of the model, in eval mode, to ``path``. Weights over 2 GB go beside it.

    Torch's tracing exporter goes first. It is 7 to 55 times quicker than the newer one, but knows
    fewer operators, and writes some graphs that the quantiser or ``load`` then refuses.
    INT8 is of the kind that ``provider`` runs. Its ranges come from ``samples``, which a timing
    can do without. Returns what ``load`` makes of inputs that the file can be run on.
    """
    import_runtime()
    import_extra("onnx", extra="latency")
    from nas_surrogate.latency.time_probes import IdleProviderError

    # The CPU spares an accelerator's memory, but the model's code may be tied to its own device.
    devices = dict.fromkeys([_CPU, _device_of(subject.model)])
    failures = []
    with _EXPORTING, restore_global_generators(), _this_thread_silenced():
        for dynamo, device in itertools.product((False, True), devices):
            step = "exported to ONNX"
            try:
                with _own_modes(device):
                    feeds = _export_copy(subject, path, device, dynamo)
                if precision == "int8":
                    step = "quantised to INT8"
                    _quantize(path, samples or [feeds], is_nvidia(provider))
                step = f"run in {precision} with {provider}"
                return load(feeds)
            except IdleProviderError as error:
                raise MeasurementError(str(error)) from None
            except Exception as error:
                failures.append((step, error))
    # The first exporter's, on the model's own device. It names the operator in its first line.
    step, cause = failures[len(devices) - 1]
    cure = "Replace that operator with one that ONNX Runtime supports."
    if importlib.util.find_spec("onnxscript") is None:
        cure = "Install onnxscript, so that torch's newer exporter can try."
    name = type(subject.model).__name__
    raise MeasurementError(f"{name} could not be {step}: {first_line(cause)}. {cure}") from cause


def torch_outputs(subject: CountedModel, batches: Sequence[Tensor]) -> Iterator[list[NDArray[Any]]]:
    """What the model that is exported, in FP32 and eval mode, gives for each batch."""
    flat, _ = runnable_copy(subject, device := _device_of(subject.model))
    for batch in batches:
        with _own_modes(device), torch.no_grad():
            outputs = flat(batch.to(device, copy=True))
        yield [output.numpy(force=True) for output in outputs]


def _device_of(model: nn.Module) -> torch.device:
    state = itertools.chain(model.parameters(), model.buffers())
    return next((t.device for t in state if t.device.type not in ("cpu", "meta")), _CPU)


def exported_bytes(subject: CountedModel, precision: str) -> int:
    """The size of the model's ONNX file, as it will be after training."""
    with restore_global_generators():
        clone = runnable_copy(subject)[0].model
    # The exporter stores equal tensors once, such as the scales of fresh normalisations.
    generator = torch.Generator().manual_seed(0)
    for tensor in clone.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            tensor.add_(1e-3 * torch.rand(tensor.shape, generator=generator, device=_CPU))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        export(dataclasses.replace(subject, model=clone), Path(folder, "model.onnx"), precision)
        return sum(path.stat().st_size for path in Path(folder).iterdir())


def first_line(error: Exception) -> str:
    """The cause of an error, without the graph that the exporter and the runtime append to it."""
    line = next(iter(str(error).strip().splitlines()), "").partition(" Please feel free")[0]
    return f"{type(error).__name__}: {line[:300].rstrip('. ')}"


class _Flat(nn.Module):
    """Takes and returns plain tensors, whatever the model's own signature."""

    def __init__(self, model: nn.Module, example: tuple[Any, Any]) -> None:
        super().__init__()
        self.model = model
        self.example = example
        self.tensors = list({id(tensor): tensor for tensor in tensors_in(example)}.values())
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        _compat.silence_tracing_exporter()
        copier = ModelCopier(real=True)
        for old, new in zip(self.tensors, tensors, strict=True):
            copier.substitute(old, new)
        args, kwargs = copier.copy(self.example)
        with _InFloat32():
            return tuple(tensors_in(self.model(*args, **kwargs)))


class _InFloat32(TorchFunctionMode):
    """Overrules a forward's own casts to half precision and its autocast, as the copy is FP32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def full(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        with contextlib.ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            return func(*map(full, args), **{k: full(v) for k, v in (kwargs or {}).items()})


@contextlib.contextmanager
def _own_modes(device: torch.device) -> Iterator[None]:
    # The caller's modes must not shape the graph. Leaving `autocast` also switches its cache back
    # on, which a failed export would leave off.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        device if torch.get_default_device() != device else contextlib.nullcontext(),
    ):
        yield


def runnable_copy(subject: CountedModel, device: torch.device = _CPU) -> tuple[_Flat, list[Tensor]]:
    """A copy with values, in FP32 and eval mode, and the tensors of a batch to call it with."""
    with _own_modes(device):
        copier = ModelCopier(real=True, device=device)
        clone = copier.model(subject.model).to(device, torch.float32)
        if any(parameter.is_meta for parameter in subject.model.parameters()):
            _randomize(clone)
        flat = _Flat(clone, subject.inputs.build(clone, copier))
        tensors = [(t.float() if t.is_floating_point() else t).to(device) for t in flat.tensors]
        if copier.has_lazy:
            flat(*tensors)
    return flat, tensors


def _export_copy(subject: CountedModel, path: Path, device: torch.device, dynamo: bool) -> Feeds:
    flat, tensors = runnable_copy(subject, device)
    for module in flat.modules():
        if isinstance(module, nn.MultiheadAttention):
            # Without gradients it takes a fused path that has no ONNX form.
            module.requires_grad_(True)
    names = [f"input_{index}" for index in range(len(tensors))]
    # Scripted modules cannot be traced from inside a plain one.
    root = flat.model if isinstance(flat.model, torch.jit.ScriptModule) else flat
    job = functools.partial(torch.onnx.export, root, tuple(tensors), str(path), input_names=names)
    newer = functools.partial(job, dynamo=True, external_data=False, verbose=False)
    if not dynamo:
        job(opset_version=_OPSET, dynamo=False)
    elif all(one.daemon or one is threading.current_thread() for one in threading.enumerate()):
        newer()
    else:
        # That exporter patches `nn.Module` for the whole process, which breaks others' training.
        _run_in_child_process(newer)
    return {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}


class _ModelPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and is_parametrized(value):  # Its own method refuses.
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _run_in_child_process(job: Callable[[], object]) -> None:
    data = io.BytesIO()
    for part in (sys.path, job):
        _ModelPickler(data).dump(part)
    code = "import pickle, sys; sys.path = pickle.load(f := sys.stdin.buffer); pickle.load(f)()"
    command = [sys.executable, "-c", code]
    subprocess.run(command, input=data.getvalue(), capture_output=True, check=True)


def _randomize(clone: nn.Module) -> None:
    """The exporter merges equal weights, which would then stay in the cache from layer to layer."""
    generator = torch.Generator().manual_seed(0)
    for weight in clone.parameters():
        if weight.dim() > 1 and weight.numel():
            bound = weight[0].numel() ** -0.5
            weight.uniform_(-bound, bound, generator=generator)


def _quantize(path: Path, samples: Sequence[Feeds], is_for_gpu: bool) -> None:
    """Quantise each channel's weights, and the activations over the ranges that they take."""
    tools = import_extra("onnxruntime.quantization", extra="latency")
    tools.quant_pre_process(str(path), str(path), skip_symbolic_shape=True)
    graph = import_extra("onnx", extra="latency").load(path).graph
    batches = ({value.name: feeds[value.name] for value in graph.input} for feeds in samples)
    # An attention mask adds a huge negative number, beside which every score would round to 0.
    scores = {node.input[0] for node in graph.node if node.op_type == "Softmax"}
    masks = [n for n in graph.node if n.op_type in ("Add", "Where") and n.output[0] in scores]
    masked = {node.output[0] for node in masks}
    tools.quantize_static(
        str(path),
        str(path),
        SimpleNamespace(get_next=lambda: next(batches, None)),
        per_channel=True,
        # Weights of 7 bits keep the sums from saturating on x86 processors without VNNI.
        reduce_range=not is_for_gpu,
        activation_type=tools.QuantType.QInt8 if is_for_gpu else tools.QuantType.QUInt8,
        weight_type=tools.QuantType.QInt8,
        nodes_to_exclude=[n.name for n in graph.node if masked & {*n.input, *n.output}],
        extra_options={"ActivationSymmetric": is_for_gpu},
    )


class _RaisedHere(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_silenced()


class _WhileExporting(Warning, metaclass=_RaisedHere):
    """As a filter's category, matches any warning of a thread that is exporting, and no other."""


class _OthersOnly:
    """A stream that drops what an exporting thread writes to it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_silenced() else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _is_silenced() -> bool:
    return getattr(_thread, "is_silenced", False)


@contextlib.contextmanager
def _this_thread_silenced() -> Iterator[None]:
    """Drop the exporters' warnings, logs and graph dumps, while other threads are still heard.

    They are about other input shapes, the exporter's future, or a failure that we report.
    ``catch_warnings`` would swap the filters of the whole process.
    """

    def is_heard(record: logging.LogRecord) -> bool:
        return not _is_silenced()

    with contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore", _WhileExporting)
        # From this very list, which another thread's `catch_warnings` may put back afterwards.
        filters, ours = warnings.filters, warnings.filters[0]
        undo.callback(lambda: ours in filters and filters.remove(ours))  # type: ignore[attr-defined]
        # The quantiser's `logging.warning` would configure logging for the user's whole program.
        logging.root.addHandler(placeholder := logging.NullHandler())
        undo.callback(logging.root.removeHandler, placeholder)
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
            for handler in getattr(logger, "handlers", ()):
                handler.addFilter(is_heard)
                undo.callback(handler.removeFilter, is_heard)
        undo.enter_context(contextlib.redirect_stderr(_OthersOnly(sys.stderr)))
        _thread.is_silenced = True
        undo.callback(setattr, _thread, "is_silenced", False)
        yield
