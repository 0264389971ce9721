"""What a model occupies once deployed: its live activations, and the weights in its file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nas_surrogate.features.operators import FOLDABLE, Args, OperatorInfo, channels_and_hidden
from nas_surrogate.features.record import Graph, Step, StoredWeights

# A tensor, with the number that it shares with its views.
Located = tuple[int, Tensor]
# The attribute in which a view keeps its own number.
_VIEW = "nas_surrogate_view"


class Liveness:
    """Follows each activation from the operator that writes it to the last that reads it.

    Activations are numbered as they appear. Writing in place makes a new one, as it does in an
    exported graph, so that ``x += y`` and ``x = x + y`` need the same memory. A view has a
    number too, as some runtimes copy it.

    Args:
        inputs: The model's inputs.
        locate: Names the layer that is running.
    """

    def __init__(self, inputs: Sequence[Located], locate: Callable[[], str] | None = None) -> None:
        self._locate = locate
        self._sizes: list[int] = []
        self._in_storage: dict[int, int] = {}
        # For each view, the activation whose memory it shares.
        self._bases: dict[int, int] = {}
        self._steps = [Step("input", "free", [], self._write(list(dict(inputs).items())))]
        self._layers = {0: "the input"}

    def _write(self, outputs: Sequence[Located]) -> range:
        first = len(self._sizes)
        for storage, tensor in outputs:
            self._in_storage[storage] = len(self._sizes)
            self._sizes.append(tensor.numel())
        return range(first, len(self._sizes))

    def _read(self, inputs: Sequence[Located]) -> list[int]:
        reads = []
        for storage, tensor in inputs:
            if (base := self._in_storage.get(storage)) is not None:
                # A view is out of date once its storage has been written to.
                view = getattr(tensor, _VIEW, base)
                reads.append(view if self._bases.get(view) == base else base)
        return reads

    def _alias(self, name: str, source: int, shape: torch.Size, outputs: Sequence[Located]) -> None:
        base, first = self._bases.get(source, source), len(self._sizes)
        for storage, tensor in outputs:
            self._in_storage[storage], number = base, source
            if tensor.shape != shape:
                number = len(self._sizes)
                self._bases[number] = base
                self._sizes.append(tensor.numel())
            setattr(tensor, _VIEW, number)
        if writes := range(first, len(self._sizes)):
            self._steps.append(Step(name, "view", [source], writes))

    def add(
        self,
        operator: OperatorInfo,
        args: Args,
        inputs: Sequence[Located],
        outputs: Sequence[Located],
    ) -> None:
        """Note an operator that depends on the model's inputs."""
        reads = self._read(inputs)
        if reads and (operator.is_view or operator.role == "free"):
            size = self._sizes[self._bases.get(reads[0], reads[0])]
            if operator.is_view or all(tensor.numel() <= size for _, tensor in outputs):
                self._alias(operator.name, reads[0], inputs[0][1].shape, outputs)
                return
        if operator.is_mutating and outputs and outputs[0][1].layout is torch.strided:
            storage, tensor = outputs[0]
            whole = tensor.untyped_storage().nbytes() // tensor.element_size()
            if tensor.numel() < whole:  # It fills part of a larger tensor.
                is_new = storage not in self._in_storage
                outputs = [(storage, tensor.new_empty(whole, device="meta"))] if is_new else []
        if self._locate:
            self._layers[len(self._steps)] = self._locate()
        name, role, channels, hidden = operator.name, operator.role, 0, 0
        if outputs and (operator.macs or role == "pooling"):
            channels, hidden = channels_and_hidden(operator, args, outputs[0][1])
        self._steps.append(Step(name, role, reads, self._write(outputs), channels, hidden))

    def graph(self, results: Sequence[Located], batch_size: int) -> Graph:
        """All the steps, given what the model returned."""
        end = Step("output", "free", self._read(results), range(0))
        return Graph([*self._steps, end], self._sizes, batch_size)

    def peak(self, graph: Graph) -> tuple[int, str]:
        """The most elements of a sample that are live at once, views aside, and where."""
        steps = [(index, step) for index, step in enumerate(graph.steps) if step.role != "view"]
        last_read = {self._bases.get(n, n): index for index, step in steps for n in step.reads}
        changes = [0] * (len(graph.steps) + 1)
        n_inputs = len(graph.steps[0].writes)
        for index, step in steps:
            # A folded operator takes over its operand's memory, if nothing else needs that.
            old = self._bases.get(step.reads[0], step.reads[0]) if step.reads else -1
            is_folded = old >= n_inputs and last_read[old] == index and step.operator in FOLDABLE
            for one in step.writes:
                if index and one != step.writes[0] and one not in last_read:
                    continue  # Such as a pooling's indices, which a runtime does not make.
                changes[index + is_folded] += self._sizes[one]
                changes[last_read.get(one, index) + 1] -= self._sizes[one]
        live = list(itertools.accumulate(changes))
        top = max(steps[:-1], key=lambda pair: live[pair[0]])[0]
        return live[top] // graph.batch_size, self._layers.get(top, "")


class WeightCounter:
    """Adds up the constants that the operators read, each once, as an exported file holds them."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int, int]] = set()
        self._matrices = self._channels = self._floats = 0
        # By the storage of a convolution's output, whether that convolution has a bias.
        self._has_bias: dict[int, bool] = {}

    def add(
        self, name: str, kind: str, source: int, constants: Sequence[Located], output: Located
    ) -> None:
        """Note an operator that read the activation in ``source`` and these constants."""
        sizes = [
            (tensor.dim(), self._unseen_size(storage, tensor)) for storage, tensor in constants
        ]
        if "batch_norm" in name and source in self._has_bias:
            # It is folded into the convolution, which then needs a bias.
            self._floats += 0 if self._has_bias[source] else sizes[0][1]
            return
        is_conv = kind.endswith("_conv")
        n_spatial = sizes[0][0] - 2 if is_conv else 0
        is_product = is_conv or kind in ("linear", "embedding")
        matrices = sum(size for n_dims, size in sizes if n_dims > 1) if is_product else 0
        self._matrices += matrices
        self._floats += sum(size for _, size in sizes) - matrices
        storage, tensor = output
        if is_conv:
            self._has_bias[storage] = len(constants) > 1
        if matrices and tensor.dim():
            self._channels += tensor.shape[-1 - n_spatial]

    def _unseen_size(self, storage: int, tensor: Tensor) -> int:
        if tensor.layout is not torch.strided:
            return tensor.numel()
        key = (storage, int(tensor.storage_offset()), tensor.numel())
        if key in self._seen:
            return 0
        self._seen.add(key)
        # An expanded tensor is stored once.
        return min(key[2], tensor.untyped_storage().nbytes() // tensor.element_size())

    def total(self) -> StoredWeights:
        """The counts so far."""
        return StoredWeights(self._matrices, self._channels, self._floats)
