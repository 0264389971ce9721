"""Our RAM and file sizes against the arena and the files of the real TFLite Micro runtime.

    pip install tflite-micro
    python -m benchmarks.features.tflite_micro

Each model is written as an INT8 ``.tflite`` file, with the operators and fusions that TensorFlow's
converter would use, and then loaded and run. Weights and ranges are arbitrary, as they change no
size. The runtime is built for this 64-bit host, so its fixed part is larger than on a 32-bit board.
"""

from __future__ import annotations

import operator
import os
import re
import tempfile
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
from benchmarks.latency.spaces import sample
from nas_surrogate.features import extract_features
from nas_surrogate.limits.constraints import file_bytes, ram_bytes

N_MODELS = 25
SCALE = 1 / 16
# Only ReLU and ReLU6 are fused. The gate of a squeeze-and-excitation block is tiny in any form.
ACTIVATIONS = {nn.Hardswish: "HARD_SWISH", nn.Sigmoid: "LOGISTIC", nn.Hardsigmoid: "LOGISTIC"}


class Tensor(NamedTuple):
    index: int
    shape: list[int]


class Writer:
    """Builds the one subgraph of a file, with channels last."""

    def __init__(self) -> None:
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

    def layer(self, layer: nn.Module, x: Tensor, shape: list[int]) -> Tensor:
        if isinstance(layer, nn.Conv2d):
            n_out, (height, width) = layer.out_channels, layer.stride
            options = {"strideH": height, "strideW": width, "padding": schema.Padding.SAME}
            if layer.groups == 1:
                weights = self.weights([n_out, *layer.kernel_size, x.shape[3]], n_out, n_out)
                return self.add("CONV_2D", [x, *weights], shape, "Conv2D", **options)
            weights = self.weights([1, *layer.kernel_size, n_out], n_out, n_out, axis=3)
            name, kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
            return self.add(name, [x, *weights], shape, kind, depthMultiplier=1, **options)
        if isinstance(layer, nn.Linear):
            weights = self.weights(list(layer.weight.shape), layer.out_features, 1)
            return self.add("FULLY_CONNECTED", [x, *weights], shape, "FullyConnected")
        if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d | nn.AdaptiveAvgPool2d):
            height, width = x.shape[1] // shape[1], x.shape[2] // shape[2]
            window = {"filterHeight": height, "filterWidth": width, "padding": schema.Padding.VALID}
            name = "MAX_POOL_2D" if isinstance(layer, nn.MaxPool2d) else "AVERAGE_POOL_2D"
            return self.add(name, [x], shape, "Pool2D", strideH=height, strideW=width, **window)
        if isinstance(layer, nn.Flatten):
            return self.add("RESHAPE", [x], shape, "Reshape", newShape=shape)
        if isinstance(layer, nn.Softmax):
            return self.add("SOFTMAX", [x], shape, "Softmax", beta=1.0)
        if isinstance(layer, nn.LeakyReLU):
            return self.add("LEAKY_RELU", [x], shape, "LeakyRelu", alpha=0.01)
        if isinstance(layer, nn.SiLU):
            return self.add("MUL", [x, self.add("LOGISTIC", [x], shape)], shape, "Mul")
        if isinstance(layer, nn.ReLU):
            fused = schema.ActivationFunctionType.RELU
            self.graph.operators[-1].builtinOptions.fusedActivationFunction = fused
            return x
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.Identity):
            return x
        return self.add(ACTIVATIONS[type(layer)], [x], shape)


def as_tflite(model: nn.Module, input_shape: tuple[int, ...]) -> bytes:
    traced = fx.symbolic_trace(model.to_empty(device="cpu").eval())
    with torch.no_grad():
        ShapeProp(traced).propagate(torch.zeros(1, *input_shape))
    writer, tensors = Writer(), {}
    for node in traced.graph.nodes:
        batch, channels, *area = node.meta["tensor_meta"].shape
        shape, inputs = [batch, *area, channels], [tensors[one] for one in node.all_input_nodes]
        if node.op == "placeholder":
            tensors[node] = writer.tensor(shape, [SCALE])
            writer.graph.inputs = [tensors[node].index]
        elif node.op == "output":
            writer.graph.outputs = [inputs[0].index]
        elif node.op == "call_module":
            tensors[node] = writer.layer(traced.get_submodule(node.target), *inputs, shape)
        elif node.target == "relu":
            tensors[node] = writer.layer(nn.ReLU(), *inputs, shape)
        else:
            kind = {operator.add: "Add", operator.mul: "Mul"}[node.target]
            tensors[node] = writer.add(kind.upper(), inputs, shape, kind)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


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


def compare(model: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    features, file = extract_features(model, input_shape), as_tflite(model, input_shape)
    tensors, fixed = arena_bytes(file)
    unfused = {type(one) for one in model.modules()} & {nn.Hardswish, nn.LeakyReLU, nn.SiLU}
    return {
        "our RAM": ram_bytes(features, "int8"),
        "tensors": tensors,
        "fixed": fixed,
        "our file": file_bytes(features, "int8"),
        "file": len(file),
        "activation": next((kind.__name__ for kind in unfused), "ReLU"),
    }


def main() -> None:
    tiny = {name: compare(one.build(), one.input_shape) for name, one in MODELS.items()}
    print(pd.DataFrame(tiny).T.to_string())
    rows = []
    for space in ("convnet", "mobile"):
        drawn = (sample(space, index) for index in range(2 * N_MODELS))
        # The runtime has no GELU.
        runnable = [one for one in drawn if nn.GELU not in map(type, one[0].modules())]
        rows += [{"space": space, **compare(*one)} for one in runnable[:N_MODELS]]
    table = pd.DataFrame(rows)
    table["tensors / ours"] = table["tensors"] / table["our RAM"]
    table["file / ours"] = table["file"] / table["our file"]
    groups = table.groupby(["space", "activation"])
    print(groups.size().to_string())
    spans = groups[["tensors / ours", "fixed", "file / ours"]].agg(["min", "median", "max"])
    print(spans.round(2).to_string())


if __name__ == "__main__":
    main()
