"""What a model occupies once deployed: its live activations, and the weights in its file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nas_surrogate.features.operators import OperatorInfo
from nas_surrogate.features.record import StoredWeights

# A tensor, with the number that it shares with its views.
Located = tuple[int, Tensor]


class _Step(NamedTuple):
    reads: list[int]
    writes: range
    is_foldable: bool
    layer: str


class Liveness:
    """Follows each activation from the operator that writes it to the last that reads it.

    Activations are numbered as they appear. Writing in place makes a new one, as it does in an
    exported graph, so that ``x += y`` and ``x = x + y`` need the same memory.

    Args:
        inputs: The model's inputs.
        locate: Names the layer that is running.
    """

    def __init__(self, inputs: Sequence[Located], locate: Callable[[], str] | None = None) -> None:
        self._locate = locate
        self._sizes: list[int] = []
        self._in_storage: dict[int, int] = {}
        self._steps = [_Step([], self._write(list(dict(inputs).items())), False, "the input")]

    def _write(self, outputs: Sequence[Located]) -> range:
        first = len(self._sizes)
        for storage, tensor in outputs:
            self._in_storage[storage] = len(self._sizes)
            self._sizes.append(tensor.numel())
        return range(first, len(self._sizes))

    def add(
        self, operator: OperatorInfo, inputs: Sequence[Located], outputs: Sequence[Located]
    ) -> None:
        """Note an operator that depends on the model's inputs."""
        reads = [self._in_storage[storage] for storage, _ in inputs if storage in self._in_storage]
        if reads and (operator.is_view or operator.role == "free"):
            is_no_larger = all(tensor.numel() <= self._sizes[reads[0]] for _, tensor in outputs)
            if operator.is_view or is_no_larger:
                self._in_storage.update((storage, reads[0]) for storage, _ in outputs)
                return
        if operator.is_mutating and outputs and outputs[0][1].layout is torch.strided:
            storage, tensor = outputs[0]
            whole = tensor.untyped_storage().nbytes() // tensor.element_size()
            if tensor.numel() < whole:  # It fills part of a larger tensor.
                is_new = storage not in self._in_storage
                outputs = [(storage, tensor.new_empty(whole, device="meta"))] if is_new else []
        layer = self._locate() if self._locate else ""
        self._steps.append(_Step(reads, self._write(outputs), operator.is_foldable, layer))

    def peak(self, results: Sequence[int]) -> tuple[int, str]:
        """The most elements that are live at once and where, given the results' storages."""
        end = len(self._steps)
        last_read = {one: index for index, step in enumerate(self._steps) for one in step.reads}
        last_read.update((self._in_storage[s], end) for s in results if s in self._in_storage)
        changes = [0] * (end + 2)
        n_inputs = len(self._steps[0].writes)
        for index, step in enumerate(self._steps):
            for one in step.writes:
                if index and one != step.writes[0] and one not in last_read:
                    continue  # Such as a pooling's indices, which a runtime does not make.
                # A folded operator takes over its operand's memory, if nothing else needs that.
                is_folded = step.is_foldable and any(
                    old >= n_inputs and last_read[old] == index for old in step.reads[:1]
                )
                changes[index + is_folded] += self._sizes[one]
                changes[last_read.get(one, index) + 1] -= self._sizes[one]
        live = list(itertools.accumulate(changes[:end]))
        return max(live), self._steps[live.index(max(live))].layer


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
