"""Counts that describe a PyTorch model. Torch is imported only when a model is counted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from nas_surrogate.features.record import Features

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Features", "extract_features"]


def extract_features(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    counter: Literal["operators", "thop"] = "operators",
) -> Features:
    """Count a model's parameters, layers and work for one sample at inference.

    A copy of the model is run on shapes alone, or on real values if its code needs them. The
    model and the inputs are left as they were, and several threads may call this at once.

    Args:
        model: Any module, in any mode and on any device. Parallel and compiled wrappers are
            looked through.
        input_shape: Shape of one sample of the first input, with no batch dimension.
        args: Example positional inputs, with their batch dimension, instead of ``input_shape``.
        kwargs: Example keyword inputs.
        batch_size: Number of samples in the example inputs. By default it is the first dimension
            of the first tensor that has several, unless the model's layers read it otherwise.
        counter: ``"thop"`` takes ``macs`` from thop, to compare with figures made by it. It
            misses functional code and attention, and needs the ``thop`` extra.

    Raises:
        TypeError: If an argument is of the wrong type.
        ValueError: If an argument is invalid, or the model fails on the inputs. The message then
            names their shape and the layer.

    Example:
        >>> from torch import nn
        >>> features = extract_features(nn.Conv2d(3, 4, 3), (3, 8, 8))
        >>> features.params, features.macs
        (112, 3888)
    """
    from nas_surrogate.features.counting import CountedModel

    return CountedModel.of(
        model, input_shape, args=args, kwargs=kwargs, batch_size=batch_size, counter=counter
    ).features
