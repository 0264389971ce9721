"""Runs a copy of the model in the cheapest way that works, and gathers the counts."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Iterator

from torch import nn

from nas_surrogate.features.inputs import Inputs, tensors_in
from nas_surrogate.features.modules import ModuleCounter
from nas_surrogate.features.record import Features
from nas_surrogate.features.shadow import Shadow
from nas_surrogate.features.shapes import FloatIndicesError, ShapeError
from nas_surrogate.features.tracer import Tracer


class _ForwardError(Exception):
    """The model raised ``error``, in ``layer``."""

    def __init__(self, error: Exception, layer: str) -> None:
        super().__init__(error, layer)
        self.error = error
        self.layer = layer


def count_operators(model: nn.Module, inputs: Inputs) -> tuple[Features, Inputs]:
    """Return the model's features, and the inputs that it accepted, with their batch size.

    Shapes alone come first. Code that reads values, and operators with no meta kernel, need a
    real run, whose error is then the one to report.
    """
    failures: list[_ForwardError] = []
    for real in (False, True):
        failures.clear()
        for attempt in _variants(inputs, failures):
            try:
                doubled = attempt.batch_size != inputs.batch_size
                return _count(model, attempt, real=real, check_batch=doubled)
            except _ForwardError as failure:
                failures.append(failure)
        if all(isinstance(f.error, ShapeError | FloatIndicesError) for f in failures):
            break

    first = next((f for f in failures if not _wants_tokens(f.error)), failures[0])
    advice = (
        "Check that the model accepts these inputs."
        if inputs.shape is None
        else "Check input_shape, which has no batch dimension, or pass example inputs as args."
    )
    raise ValueError(
        f"The model failed on {inputs} in {first.layer}: "
        f"{type(first.error).__name__}: {str(first.error).rstrip('.')}. {advice}"
    ) from first.error


def _variants(inputs: Inputs, failures: list[_ForwardError]) -> Iterator[Inputs]:
    """Yield the inputs, then what the ``failures`` so far suggest for a made-up one."""
    yield inputs
    if inputs.shape is None:
        return
    if _wants_tokens(failures[-1].error):
        inputs = dataclasses.replace(inputs, tokens=True)
        yield inputs
    if inputs.batch_size == 1:
        # Batch statistics and a bare `squeeze()` need more than one sample.
        yield dataclasses.replace(inputs, batch_size=2)


def _wants_tokens(error: Exception) -> bool:
    # Torch's own embedding errors have no class of their own.
    text = str(error).lower()
    return "indices" in text and any(word in text for word in ("float", "double", "half"))


def _count(
    model: nn.Module, inputs: Inputs, *, real: bool, check_batch: bool
) -> tuple[Features, Inputs]:
    shadow = Shadow(real=real)
    twin = model
    try:
        twin = shadow.model(model)
        args, kwargs = inputs.build(twin, shadow)
        if shadow.has_lazy:
            # The first call sizes and initialises lazy layers, which is not the model's work.
            with Tracer(()).recording(real=real):
                twin(*args, **kwargs)
            args, kwargs = inputs.build(twin, Shadow(real=real))
        modules = ModuleCounter(twin)
        tracer = Tracer(tensors_in((args, kwargs)), modules.on_operator)
        with tracer.recording(real=real):
            output = twin(*args, **kwargs)
        # `view(-1, n)` can turn two samples of the wrong size into one of the right size.
        if check_batch and any(t.shape[:1] == (1,) for t in tensors_in(output)):
            raise ShapeError("the model merged two samples into one")
    except Exception as error:
        raise _ForwardError(error, _failed_layer(twin, error)) from error

    batch_size, input_shape = inputs.split_batch(modules.sequence_first)
    calls = tracer.calls(batch_size)
    features = Features(
        macs=sum(call.macs for call in calls),
        depth=tracer.depth,
        uncounted=tuple(sorted(tracer.uncounted)),
        input_shape=input_shape,
        calls=tuple(calls),
        **modules.fields(batch_size),
    )
    return features, dataclasses.replace(inputs, batch_size=batch_size)


def _failed_layer(model: nn.Module, error: Exception) -> str:
    """Name the innermost module on the traceback."""
    names = {id(module): name for name, module in model.named_modules() if name}
    layer = f"the forward of {type(model).__name__}"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if id(module) in names:
            layer = f"layer {names[id(module)]!r} ({type(module).__name__})"
    return layer
