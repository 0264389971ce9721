"""The inputs that a model is run on: made from a shape, or copied from the user's examples."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nas_surrogate.features.isolation import ModelCopier


@dataclasses.dataclass(frozen=True)
class Inputs:
    """How to call a model.

    Attributes:
        shape: One sample's shape, if the first argument is to be made up.
        args: Example positional arguments, otherwise.
        kwargs: Example keyword arguments.
        batch_size: Samples in the inputs; ``None`` to read it from the examples.
        tokens: Whether a made-up input holds integers.
    """

    shape: tuple[int, ...] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch_size: int | None
    tokens: bool = False

    @classmethod
    def checked(cls, input_shape: Any, args: Any, kwargs: Any, batch_size: Any) -> Inputs:
        """Validate the arguments of ``extract_features``."""
        if input_shape is None and args is None and kwargs is None:
            raise ValueError(
                "No inputs were given. Pass input_shape, such as (3, 32, 32), or example inputs "
                "as args or kwargs."
            )
        if args is not None and type(args) not in (tuple, list):
            raise TypeError(
                f"args must be a tuple of the model's arguments, but got a {type(args).__name__}. "
                "For one input, write args=(x,)."
            )
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, but got a {type(kwargs).__name__}.")
        if batch_size is not None and not _is_size(batch_size):
            raise ValueError(f"batch_size must be a positive integer, but got {batch_size!r}.")
        if input_shape is None:
            return cls(None, tuple(args or ()), dict(kwargs or {}), batch_size and int(batch_size))
        if callable(input_shape):
            raise TypeError("input_shape is a function. Call it with this model's parameters.")
        if isinstance(input_shape, Tensor):
            raise TypeError("input_shape is a tensor. Pass an example input as args=(x,).")
        if not isinstance(input_shape, Sequence) or not all(map(_is_size, input_shape)):
            raise ValueError(
                "input_shape must be a tuple of positive integers with no batch dimension, such "
                f"as (3, 32, 32), but got {input_shape!r}. For several inputs, use args."
            )
        if args:
            raise ValueError(
                f"Both input_shape={input_shape!r} and args were given. Put the first input in "
                "args too, or pass the other inputs as kwargs."
            )
        return cls(tuple(map(int, input_shape)), (), dict(kwargs or {}), int(batch_size or 1))

    def build(
        self, model: nn.Module, copier: ModelCopier
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return arguments for the copy of a model that ``copier`` made."""
        kwargs = copier.copy(self.kwargs)
        if self.shape is None:
            return copier.copy(self.args), kwargs
        state = itertools.chain(model.parameters(), model.buffers())
        like = next((tensor for tensor in state if tensor.dtype.is_floating_point), None)
        dtype = torch.long if self.tokens else None if like is None else like.dtype
        size = (self.batch_size or 1, *self.shape)
        if not copier.real:
            return (torch.empty(size, dtype=dtype, device="meta"),), kwargs
        # Zeros would be padding as tokens, and would send every position down the same branch.
        x = torch.ones(size, device="cpu")
        if not self.tokens:
            x.uniform_(generator=torch.Generator().manual_seed(0))
        return (x.to(device=None if like is None else like.device, dtype=dtype),), kwargs

    def split_batch(
        self,
        sequence_first: Collection[tuple[int, ...]],
        first_conv_input: tuple[int, tuple[int, ...]] | None,
    ) -> tuple[int, tuple[int, ...] | None]:
        """Return the batch size and one sample's shape.

        Args:
            sequence_first: Leading dimensions that some layer read as (sequence, batch).
            first_conv_input: The batch size and the sample's shape that a convolution first saw.
        """
        if self.shape is not None:
            return self.batch_size or 1, self.shape
        examples = [*self.args, *self.kwargs.values()]
        first = next((one for one in examples if any(t.dim() > 1 for t in tensors_in(one))), None)
        if packed := next((one for one in examples if isinstance(one, PackedSequence)), None):
            n_sequences, length = int(packed.batch_sizes[0]), len(packed.batch_sizes)
            return self.batch_size or n_sequences, (length, *packed.data.shape[1:])
        shapes = [tuple(tensor.shape) for tensor in tensors_in(examples)]
        shape = next((shape for shape in shapes if len(shape) > 1), None)
        if shape is None:
            return self.batch_size or 1, shapes[0] if shapes else None
        if first_conv_input is not None and len(first_conv_input[1]) == len(shape):
            # The tensor may be one sample: alone, or in a list that the model stacks.
            n_samples, sample = first_conv_input
            is_listed = isinstance(first, list | tuple) and len(first) == n_samples
            is_sample = is_listed or (sample == shape and shape[0] > 1)
            if is_sample and self.batch_size in (None, n_samples):
                return n_samples, shape
        axis = int(shape[:2] in sequence_first and len(shape) > 2)
        if self.batch_size not in (None, shape[axis]):
            axis = 1 - axis
            if shape[axis] != self.batch_size:
                return self.batch_size or 1, shape
        return max(shape[axis], 1), shape[:axis] + shape[axis + 1 :]

    def __str__(self) -> str:
        if self.shape is not None:
            return f"input_shape {self.shape}"
        shapes = [tuple(tensor.shape) for tensor in tensors_in((self.args, self.kwargs))]
        return f"example inputs of shapes {shapes}"


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested containers and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        yield from tensors_in(getattr(value, "__dict__", {}))


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
