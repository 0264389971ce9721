"""From a torch module to an ONNX file, in FP32 or quantised to INT8."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nas_surrogate._internal.extras import import_extra
from nas_surrogate.features import Features
from nas_surrogate.features.counting import count_operators
from nas_surrogate.features.inputs import Inputs, check_model, tensors_in
from nas_surrogate.features.isolation import ModelCopier, restore_global_generators

Feeds = dict[str, NDArray[Any]]

# Layer normalisation is one operator from 17 on, and runtimes of the last years all read it.
_OPSET = 17
# The exporter keeps its state in globals.
_EXPORTING = threading.Lock()


class MeasurementError(ValueError):
    """A model works in torch, but could not be exported, quantised or run by ONNX Runtime."""


@dataclasses.dataclass(frozen=True)
class CountedModel:
    """A model, with inputs that it accepts and its features on them."""

    model: nn.Module
    inputs: Inputs
    features: Features

    @classmethod
    def of(
        cls,
        model: nn.Module,
        input_shape: Sequence[int] | None,
        *,
        args: Any = None,
        kwargs: Any = None,
        batch_size: int | None = None,
    ) -> CountedModel:
        """Check the arguments as ``extract_features`` does, with the same errors."""
        check_model(model)
        asked = Inputs.checked(input_shape, args, kwargs, batch_size)
        with restore_global_generators():
            features, inputs = count_operators(model, asked)
        if asked.shape is not None:
            # Counting may have doubled the batch, which must not double the latency.
            inputs = dataclasses.replace(inputs, batch_size=asked.batch_size)
        return cls(model, inputs, features)


def export(subject: CountedModel, path: Path, precision: str) -> Feeds:
    """Write a copy of the model, in eval mode, to ``path``, and return inputs to run it on.

    Weights over 2 GB go to files beside ``path``.
    """
    import_extra("onnx", extra="latency")
    with _EXPORTING, restore_global_generators(), warnings.catch_warnings():
        # They are about other input shapes and about the exporter's future: neither applies.
        warnings.simplefilter("ignore")
        step = "exported to ONNX"
        try:
            feeds = _trace_on_some_device(subject, path)
            if precision == "int8":
                step = "quantised to INT8"
                with _root_logger_left_alone():
                    _quantize(path, feeds)
        except Exception as error:
            raise MeasurementError(
                f"{type(subject.model).__name__} could not be {step}: {first_line(error)}. "
                "Replace that operator with one that ONNX supports."
            ) from error
    return feeds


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
        self.training = False

    def example_tensors(self) -> list[Tensor]:
        return list({id(tensor): tensor for tensor in tensors_in(self.example)}.values())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        copier = ModelCopier(real=True)
        for old, new in zip(self.example_tensors(), tensors, strict=True):
            copier.substitute(old, new)
        args, kwargs = copier.copy(self.example)
        return tuple(tensors_in(self.model(*args, **kwargs)))


def _trace_on_some_device(subject: CountedModel, path: Path) -> Feeds:
    """On the CPU, which spares an accelerator's memory, unless the model's code is tied to one."""
    try:
        return _trace(subject, path, torch.device("cpu"))
    except RuntimeError:
        state = itertools.chain(subject.model.parameters(), subject.model.buffers())
        own = next((t.device for t in state if t.device.type not in ("cpu", "meta")), None)
        if own is None:
            raise
    return _trace(subject, path, own)


def _trace(subject: CountedModel, path: Path, device: torch.device) -> Feeds:
    # The caller's modes must not shape the graph. Leaving `autocast` also switches its cache back
    # on, which a failed export would leave off.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        device if torch.get_default_device() != device else contextlib.nullcontext(),
    ):
        return _trace_copy(subject, path, device)


def _trace_copy(subject: CountedModel, path: Path, device: torch.device) -> Feeds:
    copier = ModelCopier(real=True, device=device)
    clone = copier.model(subject.model).to(device, torch.float32)
    if any(parameter.is_meta for parameter in subject.model.parameters()):
        _randomize(clone)
    flat = _Flat(clone, subject.inputs.build(clone, copier))
    tensors = tuple(
        (one.float() if one.is_floating_point() else one).to(device)
        for one in flat.example_tensors()
    )
    if copier.has_lazy:
        flat(*tensors)
    for module in clone.modules():
        if isinstance(module, nn.MultiheadAttention):
            # Without gradients it takes a fused path that has no ONNX form.
            module.requires_grad_(True)
    names = [f"input_{index}" for index in range(len(tensors))]
    # Scripted modules cannot be traced from inside a plain one.
    root = clone if isinstance(clone, torch.jit.ScriptModule) else flat
    # The tracing exporter is 7 to 55 times quicker than the default one.
    torch.onnx.export(
        root, tensors, str(path), input_names=names, opset_version=_OPSET, dynamo=False
    )
    return {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}


def _randomize(clone: nn.Module) -> None:
    """The exporter merges equal weights, which would then stay in the cache from layer to layer."""
    generator = torch.Generator().manual_seed(0)
    for weight in clone.parameters():
        if weight.dim() > 1 and weight.numel():
            bound = weight[0].numel() ** -0.5
            weight.uniform_(-bound, bound, generator=generator)


def _quantize(path: Path, feeds: Feeds) -> None:
    """Quantise weights and activations. Their ranges affect accuracy only, so one input will do."""
    tools = import_extra("onnxruntime.quantization", extra="latency")
    tools.quant_pre_process(str(path), str(path), skip_symbolic_shape=True)
    used = {value.name for value in import_extra("onnx", extra="latency").load(path).graph.input}
    batches = iter([{name: array for name, array in feeds.items() if name in used}])

    class Reader:
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    tools.quantize_static(
        str(path),
        str(path),
        Reader(),
        activation_type=tools.QuantType.QUInt8,
        weight_type=tools.QuantType.QInt8,
    )


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """The quantiser's ``logging.warning`` would configure logging for the user's whole program."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
