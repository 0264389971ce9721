"""Our RAM and file sizes against the arena and the files of the real TFLite Micro runtime.

    pip install tflite-micro
    python -m benchmarks.features.tflite_micro [--convert] [--models N] [SPACE ...]

Each model is written as an INT8 ``.tflite`` file in the manner of two converters, run to read its
arena, and loaded into an arena of exactly our figure. Weights and ranges are arbitrary, as they
change no size. ``--convert`` has litert-torch itself write the files, which needs that package and
takes ten seconds a model. Our constants were fitted on the spaces whose names begin ``other-``.
"""

from __future__ import annotations

import argparse
import bisect
import itertools
import multiprocessing
import operator
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import pandas as pd
import torch
from tflite_micro.python.tflite_micro import runtime
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from benchmarks.features.mlperf_tiny import MODELS
from benchmarks.latency.spaces import Sample, convnet, mobile
from nas_surrogate.features import extract_features
from nas_surrogate.latency.probes import Apply, conv
from nas_surrogate.limits.memory import file_bytes, ram_bytes

SCALE = 1 / 16
ACTIVATIONS = {nn.Hardswish: "HARD_SWISH", nn.Sigmoid: "LOGISTIC", nn.Hardsigmoid: "LOGISTIC"}


def resnet(rng: Random) -> Sample:
    """Small networks whose blocks add or concatenate, with strides, on odd sizes too."""
    activation = rng.choice([nn.ReLU, nn.ReLU6, nn.SiLU])
    width, size = rng.choice([4, 8, 12, 16, 24]), rng.choice([28, 32, 48, 49, 64, 96])
    n_colours = rng.choice([1, 3])
    layers = [conv(n_colours, width, rng.choice([3, 5, 7]), activation, stride=rng.choice([1, 2]))]
    layers += [nn.MaxPool2d(3, 2, 1)] * (rng.random() < 0.5)
    for stride in (1, 2, 2):
        wider = width * rng.choice([1, 2])
        first = conv(width, wider, 3, activation, stride=stride)
        body = nn.Sequential(first, conv(wider, wider, 3, nn.Identity))
        skip = conv(width, wider, 1, nn.Identity, stride=stride)
        layers += [Apply(lambda x, body, skip: body(x) + skip(x), body, skip), activation()]
        width = wider
        if rng.random() < 0.4:
            layers.append(Apply(lambda x, more: torch.cat([x, more(x)], 1), conv(width, 8, 3)))
            width += 8
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*layers, *head), (n_colours, size, size)


SPACES = {"convnet": convnet, "mobile": mobile, "resnet": resnet}


def samples(space: str) -> Iterator[Sample]:
    """The models of a space that the runtime can run. It has no GELU."""
    if space == "mlperf":
        yield from ((one.build(), one.input_shape) for one in MODELS.values())
        return
    for index in itertools.count():
        with torch.device("meta"):
            model, shape = SPACES[space.removeprefix("other-")](Random(f"{space} {index}"))
        if nn.GELU not in map(type, model.modules()):
            yield model, shape


class Tensor(NamedTuple):
    index: int
    shape: list[int]


class Writer:
    """Builds the one subgraph of a file, with channels last.

    Args:
        like_litert: Whether to write as litert-torch does, which transposes the input, takes a
            ``MEAN`` and scales dense layers per channel, or as MLPerf Tiny's files were written.
    """

    def __init__(self, like_litert: bool) -> None:
        self.like_litert = like_litert
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def tensor(
        self, shape: list[int], scales: list[float], data: Any = None, axis: int = 0, zero: int = 0
    ) -> Tensor:
        tensor, quantization = schema.TensorT(), schema.QuantizationParametersT()
        quantization.scale, quantization.zeroPoint = scales, [zero] * len(scales)
        quantization.quantizedDimension = axis
        tensor.shape, tensor.quantization, tensor.type = shape, quantization, schema.TensorType.INT8
        if data is not None:
            tensor.type = getattr(schema.TensorType, data.dtype.name.upper())
            tensor.buffer, buffer = len(self.model.buffers), schema.BufferT()
            buffer.data = data.reshape(-1).view(np.uint8)
            self.model.buffers.append(buffer)
        self.graph.tensors.append(tensor)
        return Tensor(len(self.graph.tensors) - 1, shape)

    def add(
        self, name: str, inputs: list[Tensor], shape: list[int], kind: str = "", **options: Any
    ) -> Tensor:
        code, codes = getattr(schema.BuiltinOperator, name), self.model.operatorCodes
        if code not in [one.builtinCode for one in codes]:
            codes.append(schema.OperatorCodeT())
            codes[-1].builtinCode, codes[-1].deprecatedBuiltinCode = code, min(code, 127)
        is_share = name in ("SOFTMAX", "LOGISTIC")
        output = self.tensor(shape, [1 / 256 if is_share else SCALE], zero=-128 * is_share)
        step = schema.OperatorT()
        step.opcodeIndex = [one.builtinCode for one in codes].index(code)
        step.inputs, step.outputs = [one.index for one in inputs], [output.index]
        if kind:
            step.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            step.builtinOptions = getattr(schema, f"{kind}OptionsT")()
            vars(step.builtinOptions).update(options)
        self.graph.operators.append(step)
        return output

    def weights(self, shape: list[int], n_out: int, n_scales: int, axis: int = 0) -> list[Tensor]:
        return [
            self.tensor(shape, [SCALE] * n_scales, np.ones(shape, np.int8), axis),
            self.tensor([n_out], [SCALE**2] * n_scales, np.ones(n_out, np.int32)),
        ]

    def integers(self, values: list[Any]) -> Tensor:
        array = np.array(values, np.int32)
        return self.tensor(list(array.shape), [], array)

    def transposed(self, x: Tensor, order: list[int]) -> Tensor:
        return self.add("TRANSPOSE", [x, self.integers(order)], [x.shape[axis] for axis in order])

    def padded(self, layer: Any, x: Tensor) -> tuple[Tensor, dict[str, int]]:
        """A layer's input and its options. ``SAME`` pads less before than after, unlike torch."""
        kernel, stride, pads = (
            np.broadcast_to(one, 2) for one in (layer.kernel_size, layer.stride, layer.padding)
        )
        options = {"strideH": stride[0], "strideW": stride[1], "padding": schema.Padding.VALID}
        area = np.array(x.shape[1:3])
        if not pads.any():
            return x, options
        if (2 * pads == (np.ceil(area / stride) - 1) * stride + kernel - area).all():
            return x, {**options, "padding": schema.Padding.SAME}
        amounts = self.integers([[pad, pad] for pad in (0, *pads, 0)])
        return self.add("PAD", [x, amounts], [1, *(area + 2 * pads), x.shape[3]]), options

    def layer(self, layer: nn.Module, x: Tensor, shape: list[int]) -> Tensor:
        if isinstance(layer, nn.Conv2d):
            n_out, (x, options) = layer.out_channels, self.padded(layer, x)
            if layer.groups == 1:
                weights = self.weights([n_out, *layer.kernel_size, x.shape[3]], n_out, n_out)
                return self.add("CONV_2D", [x, *weights], shape, "Conv2D", **options)
            weights = self.weights([1, *layer.kernel_size, n_out], n_out, n_out, axis=3)
            name, kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
            return self.add(name, [x, *weights], shape, kind, depthMultiplier=1, **options)
        if isinstance(layer, nn.Linear):
            n_scales = layer.out_features if self.like_litert else 1
            weights = self.weights(list(layer.weight.shape), layer.out_features, n_scales)
            return self.add("FULLY_CONNECTED", [x, *weights], shape, "FullyConnected")
        if isinstance(layer, nn.AdaptiveAvgPool2d):
            if self.like_litert and shape[1:3] == [1, 1]:
                return self.add("MEAN", [x, self.integers([1, 2])], shape, "Reducer", keepDims=True)
            layer = nn.AvgPool2d((x.shape[1] // shape[1], x.shape[2] // shape[2]))
        if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d):
            x, options = self.padded(layer, x)
            options["filterHeight"], options["filterWidth"] = np.broadcast_to(layer.kernel_size, 2)
            name = "MAX_POOL_2D" if isinstance(layer, nn.MaxPool2d) else "AVERAGE_POOL_2D"
            return self.add(name, [x], shape, "Pool2D", **options)
        if isinstance(layer, nn.Flatten):
            if self.like_litert:
                if x.shape[1:3] == [1, 1]:
                    return x
                x = self.transposed(x, [0, 3, 1, 2])
            return self.add("RESHAPE", [x], shape, "Reshape", newShape=shape)
        if isinstance(layer, nn.Softmax):
            return self.add("SOFTMAX", [x], shape, "Softmax", beta=1.0)
        if isinstance(layer, nn.LeakyReLU):
            return self.add("LEAKY_RELU", [x], shape, "LeakyRelu", alpha=0.01)
        if isinstance(layer, nn.SiLU):
            return self.add("MUL", [x, self.add("LOGISTIC", [x], shape)], shape, "Mul")
        if isinstance(layer, nn.Hardsigmoid) and self.like_litert:
            sixth = self.tensor([1], [SCALE], np.ones(1, np.int8))
            return self.add("MUL", [x, sixth], shape, "Mul")
        if isinstance(layer, nn.ReLU | nn.ReLU6):
            fused = getattr(schema.ActivationFunctionType, type(layer).__name__.upper())
            self.graph.operators[-1].builtinOptions.fusedActivationFunction = fused
            return x
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.Identity):
            return x
        return self.add(ACTIVATIONS[type(layer)], [x], shape)


def as_tflite(model: nn.Module, input_shape: tuple[int, ...], like_litert: bool = False) -> bytes:
    traced = fx.symbolic_trace(model.to_empty(device="cpu").eval())
    with torch.no_grad():
        ShapeProp(traced).propagate(torch.zeros(1, *input_shape))
    writer, tensors = Writer(like_litert), {}
    for node in traced.graph.nodes:
        batch, channels, *area = node.meta["tensor_meta"].shape
        shape, inputs = [batch, *area, channels], [tensors[one] for one in node.all_input_nodes]
        if node.op == "placeholder":
            is_planar = like_litert and bool(area)
            x = writer.tensor([batch, channels, *area] if is_planar else shape, [SCALE])
            writer.graph.inputs = [x.index]
            tensors[node] = writer.transposed(x, [0, 2, 3, 1]) if is_planar else x
        elif node.op == "output":
            writer.graph.outputs = [inputs[0].index]
        elif node.op == "call_module":
            tensors[node] = writer.layer(traced.get_submodule(node.target), *inputs, shape)
        elif node.target == "relu":
            tensors[node] = writer.layer(nn.ReLU(), *inputs, shape)
        elif node.target is torch.cat:
            tensors[node] = writer.add("CONCATENATION", inputs, shape, "Concatenation", axis=3)
        else:
            kind = {operator.add: "Add", operator.mul: "Mul"}[node.target]
            tensors[node] = writer.add(kind.upper(), inputs, shape, kind)
    return packed(writer.model)


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def converted(model: nn.Module, input_shape: tuple[int, ...]) -> bytes:
    """The INT8 file that litert-torch and its quantiser write."""
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    # Equal tensors would be stored once.
    for tensor in model.to_empty(device="cpu").eval().state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1)
        elif tensor.dim():
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    x = torch.randn(1, *input_shape)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.tflite"))
        litert_torch.convert(model, (x,)).export(path)
        tool = quantizer.Quantizer(path, recipe.static_wi8_ai8())
        ranges = tool.calibrate({"serving_default": [{"args_0": x.numpy()}]})
        file = bytes(tool.quantize(ranges).quantized_model)
    # It puts the weights of a larger model behind the flatbuffer, where this runtime never looks.
    unpacked = schema.ModelT.InitFromPackedBuf(file, 0)
    outside = [buffer for buffer in unpacked.buffers if buffer.offset > 1]
    for buffer in outside:
        buffer.data = np.frombuffer(file, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    return packed(unpacked) if outside else file


def runs_in(file: bytes, arena_size: int) -> bool:
    """Whether the model loads. In a child process, as too small an arena can crash the runtime."""
    child = multiprocessing.get_context("fork").Process(
        target=runtime.Interpreter.from_bytes, args=(file,), kwargs={"arena_size": arena_size}
    )
    child.start()
    child.join()
    return child.exitcode == 0


def least_arena(file: bytes) -> int:
    """What the runtime reports, or more if it needs more while it loads, as tiny models do."""
    tensors, fixed = arena_bytes(file)
    sizes = range(tensors + fixed, fixed + 2**14, 16)
    if not sizes or runs_in(file, sizes[0] + 64):
        return tensors + fixed
    return sizes[bisect.bisect_left(sizes, True, key=lambda size: runs_in(file, size))]


def arena_bytes(file: bytes) -> tuple[int, int]:
    """For tensors, and the fixed part, after one run. The runtime only prints them."""
    interpreter = runtime.Interpreter.from_bytes(file, arena_size=2**24)
    interpreter.invoke()
    with tempfile.TemporaryFile("w+") as printed:
        stderr = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            interpreter.print_allocations()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        printed.seek(0)
        sizes = dict(re.findall(r"Arena allocation (head|tail) (\d+)", printed.read()))
    return int(sizes["head"]), int(sizes["tail"])


def compare(model: nn.Module, input_shape: tuple[int, ...], convert: bool) -> list[dict[str, Any]]:
    features = extract_features(model, input_shape)
    ram, size = ram_bytes(features, "int8"), file_bytes(features, "int8")
    if convert:
        files = {"litert-torch": converted(model, input_shape)}
    else:
        files = {"like MLPerf": as_tflite(model, input_shape)}
        files["like litert-torch"] = as_tflite(model, input_shape, like_litert=True)
    return [
        {"files": style, "our RAM": ram, "arena": least_arena(file)}
        | {"runs": runs_in(file, ram), "our file": size, "file": len(file)}
        for style, file in files.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="*", default=["mlperf", *SPACES])
    parser.add_argument("--models", type=int, default=25)
    parser.add_argument("--convert", action="store_true")
    args = parser.parse_args()
    rows = []
    for space in args.spaces:
        drawn = itertools.islice(samples(space), len(MODELS) if space == "mlperf" else args.models)
        if args.convert:  # Its quantiser leaves a leaky ReLU in FP32.
            drawn = (one for one in drawn if nn.LeakyReLU not in map(type, one[0].modules()))
        rows += [{"space": space, **row} for one in drawn for row in compare(*one, args.convert)]
    table = pd.DataFrame(rows)
    print(table[table["space"] == "mlperf"].to_string())
    table["RAM / arena"] = table["our RAM"] / table["arena"]
    table["ours / file"] = table["our file"] / table["file"]
    table["within 15%"] = table["RAM / arena"].between(1, 1.15)
    counts = {"runs": ["size", "sum"], "within 15%": "sum"}
    spans = dict.fromkeys(["RAM / arena", "ours / file"], ("min", "median", "max"))
    summary = table.groupby(["space", "files"]).agg(counts | spans)
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
