"""What TFLite Micro needs for a model: the operators that it is converted to, and their arena.

``python -m benchmarks.features.tflite_micro`` holds this against the runtime itself.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from nas_surrogate.features.record import Graph, Step

# What a converter makes of an operator that the runtime lacks: how many operators, and how many
# tensors of the output's size are then live beside the input and the output.
_PARTS = {
    "silu": (2, 1),
    "batch_norm": (5, 0),
    **dict.fromkeys(("prelu", "elu", "selu", "celu", "softplus", "mish", "glu"), (8, 2)),
    **dict.fromkeys(("layer_norm", "group_norm", "instance_norm", "rms_norm"), (14, 1)),
}
# Each operator that is fused, with those that it is fused into.
_RELU_HOSTS = ("conv1d", "conv2d", "linear", "batch_norm", "add", "sub", "mul")
_HOSTS = {
    "batch_norm": ("conv2d", "linear"),
    **dict.fromkeys(("relu", "relu6", "hardtanh"), _RELU_HOSTS),
}
# These add up in a scratch buffer of 32-bit numbers.
_SUMMING = ("conv_transpose", "mean", "sum", "adaptive_avg_pool")
_ALIGNMENT = 16
# The runtime's own state on a 64-bit host: once, per operator, per weighted layer on top of that,
# and per output channel. Dense layers count too, as today's converters scale them per channel.
_STATE_BYTES = (900, 185, 55, 8)
# While it loads, it borrows the tensors' space: once, per operator and per channel of one layer.
_LOADING_BYTES = (600, 100, 8)
# For converters that order or fuse a little differently.
_MARGIN = 1.03


@dataclass(slots=True)
class _Buffer:
    """A tensor or scratch space, which is live from one operator to another."""

    elements: int
    first: int
    last: int
    is_sum: bool = False


class Program:
    """A graph as a converter writes it. Every reshape and every padding is a copy."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._now, self._n_operators = graph, 0, 0
        self._buffers: list[_Buffer] = []
        self._n_readers = collections.Counter(one for step in graph.steps for one in step.reads)
        # By activation: its buffer, and the operator that wrote it.
        self._places = {one: self._new(graph.sizes[one]) for one in graph.steps[0].writes}
        self._writers: dict[int, str] = {}
        self._channels_last: set[int] = set()
        for step in graph.steps[1:]:
            self._convert(step)

    def _convert(self, step: Step) -> None:
        name, role, reads, writes, _, hidden = step
        is_sole_reader = len(reads) == len(writes) == 1 == self._n_readers[reads[0]]
        if is_sole_reader and (host := self._writers.get(reads[0], "")) in _HOSTS.get(name, ()):
            self._places[writes[0]] = self._places[reads[0]]
            self._writers[writes[0]] = host if name == "batch_norm" else name
            self._channels_last.update(writes if reads[0] in self._channels_last else ())
            return
        is_spatial = role in ("dense_conv", "pooling")
        sizes, inputs = self._graph.sizes, [self._places[one] for one in reads]
        for index, one in enumerate(reads):
            # The runtime has the channels last, and torch has them first.
            if (is_spatial or name == "output") and is_spatial != (one in self._channels_last):
                inputs[index] = self._run([inputs[index]], sizes[one])
        if role == "attention":
            scores = self._run(inputs[:2], hidden)
            inputs[:2] = [self._run([scores, *inputs[:2]], hidden, n_parts=8)]
        elif hidden:
            inputs[:1] = [self._run(inputs[:1], hidden)]
        size, (n_parts, n_temporary) = sizes[writes[0]] if writes else 0, _PARTS.get(name, (1, 0))
        self._run(inputs, 0, 0 if name == "output" else n_parts)
        for _ in range(n_temporary):
            self._new(size)
        if name.startswith(_SUMMING):
            self._new(size).is_sum = True
        for one in writes:
            self._places[one], self._writers[one] = self._new(sizes[one]), name
        if is_spatial or (role not in ("view", "reduction") and self._channels_last & set(reads)):
            self._channels_last.update(writes)

    def _run(self, inputs: list[_Buffer], elements: int, n_parts: int = 1) -> _Buffer:
        self._now += 1
        self._n_operators += n_parts
        for buffer in inputs:
            buffer.last = self._now
        return self._new(elements)

    def _new(self, elements: int) -> _Buffer:
        buffer = _Buffer(elements // self._graph.batch_size, self._now, self._now)
        if elements:
            self._buffers.append(buffer)
        return buffer

    def arena_bytes(self, element_bytes: int) -> int:
        """The smallest arena that it loads and runs in."""
        channels = [step.channels for step in self._graph.steps if step.channels]
        counts = (1, self._n_operators, len(channels), sum(channels))
        state = sum(size * count for size, count in zip(_STATE_BYTES, counts, strict=True))
        once, per_operator, per_channel = _LOADING_BYTES
        loading = once + max(per_operator * self._n_operators, per_channel * max([0, *channels]))
        return math.ceil(_MARGIN * max(self._planned_bytes(element_bytes), loading)) + state

    def _planned_bytes(self, element_bytes: int) -> int:
        """As its greedy planner does: largest first, then latest, each in the lowest gap."""
        sized = [
            (math.ceil(b.elements * (4 if b.is_sum else element_bytes) / _ALIGNMENT), order, b)
            for order, b in enumerate(self._buffers)
        ]
        taken: list[list[tuple[int, int]]] = [[] for _ in range(self._now + 1)]
        top = 0
        for size, _, buffer in sorted(sized, reverse=True):
            offset, moments = 0, taken[buffer.first : buffer.last + 1]
            for start, end in sorted({span for spans in moments for span in spans}):
                if start - offset >= size:
                    break
                offset = max(offset, end)
            for spans in moments:
                spans.append((offset, offset + size))
            top = max(top, offset + size)
        return top * _ALIGNMENT
