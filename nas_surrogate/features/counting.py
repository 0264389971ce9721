"""Runs a copy of the model in the cheapest way that works, and gathers the counts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from nas_surrogate._internal.checks import check_choice
from nas_surrogate._internal.imports import import_extra
from nas_surrogate.features.inputs import Inputs, tensors_in
from nas_surrogate.features.isolation import (
    ModelCopier,
    ShardedModelError,
    compiler_held_back,
    restore_global_generators,
)
from nas_surrogate.features.modules import ModuleCounter
from nas_surrogate.features.record import Features, to_record
from nas_surrogate.features.shapes import ShapeError
from nas_surrogate.features.tracer import Tracer, storage_id


@dataclasses.dataclass(eq=False)
class _ForwardError(Exception):
    """The model raised ``error``, in ``layer``."""

    error: Exception
    layer: str


@dataclasses.dataclass(frozen=True)
class CountedModel:
    """A model, inputs that it accepts, its features on them, and where its activations peak."""

    model: nn.Module
    inputs: Inputs
    features: Features
    peak_layer: str

    @classmethod
    def of(
        cls,
        model: nn.Module,
        input_shape: Sequence[int] | None,
        *,
        args: Any = None,
        kwargs: Any = None,
        batch_size: int | None = None,
        counter: str = "operators",
        locate: bool = False,
    ) -> CountedModel:
        """As ``extract_features``. ``peak_layer`` needs ``locate``, which is slower."""
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, but got {model!r:.80}. "
                "If that builds a model, call it first."
            )
        check_choice("counter", counter, ("operators", "thop"))
        asked = Inputs.checked(input_shape, args, kwargs, batch_size)
        with restore_global_generators():
            counted = _count_somehow(model, asked, locate)
            if counter == "thop":
                vars(counted.features).update(
                    macs=_thop_macs(model, counted.inputs), counter=counter
                )
        # Counting may have doubled the batch, which must not double the latency.
        size = asked.batch_size or counted.inputs.batch_size
        inputs = dataclasses.replace(counted.inputs, batch_size=size)
        return dataclasses.replace(counted, inputs=inputs)

    @functools.cached_property
    def key(self) -> str:
        """Names it by its operators, so that a resumed calibration knows it in any order."""
        text = json.dumps(to_record(self.features), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _count_somehow(model: nn.Module, inputs: Inputs, locate: bool) -> CountedModel:
    """Count a model on the first variant of the inputs that it accepts.

    Shapes alone come first. Code that reads values, and operators with no meta kernel, need a
    real run, whose error is then the one to report.
    """
    failures: list[_ForwardError] = []
    with contextlib.ExitStack() as switches:
        for real in (False, True):
            failures.clear()
            for attempt in _variants(inputs, failures, switches):
                try:
                    doubled = attempt.batch_size != inputs.batch_size
                    return _count(model, attempt, real=real, check_batch=doubled, locate=locate)
                except _ForwardError as failure:
                    failures.append(failure)
            if all(isinstance(f.error, ShapeError) for f in failures):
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


def _variants(
    inputs: Inputs, failures: list[_ForwardError], switches: contextlib.ExitStack
) -> Iterator[Inputs]:
    """Yield the inputs, then what the ``failures`` so far suggest."""

    def tries(inputs: Inputs) -> Iterator[Inputs]:
        yield inputs
        if "fullgraph" in str(failures[-1].error):
            # Such code refuses to run uncompiled, short of a switch that other threads feel too.
            switches.enter_context(compiler_held_back())
            failures.pop()
            yield inputs

    yield from tries(inputs)
    if inputs.shape is None:
        return
    if _wants_tokens(failures[-1].error):
        inputs = dataclasses.replace(inputs, tokens=True)
        yield from tries(inputs)
    if inputs.batch_size == 1:
        # Batch statistics and a bare `squeeze()` need more than one sample.
        yield from tries(dataclasses.replace(inputs, batch_size=2))


def _wants_tokens(error: Exception) -> bool:
    # Torch's own embedding errors have no class of their own.
    text = str(error).lower()
    return "indices" in text and any(word in text for word in ("float", "double", "half"))


def _count(
    model: nn.Module, inputs: Inputs, *, real: bool, check_batch: bool, locate: bool
) -> CountedModel:
    copier = ModelCopier(real=real)
    clone = model
    try:
        clone = copier.model(model)
        args, kwargs = inputs.build(clone, copier)
        if copier.has_lazy:
            # The first call sizes and initialises lazy layers, which is not the model's work.
            with Tracer(()).recording(real=real):
                clone(*args, **kwargs)
            args, kwargs = inputs.build(clone, ModelCopier(real=real))
        modules = ModuleCounter(clone)
        names = _layer_names(clone) if locate else {}
        where = (lambda: _innermost(names, traceback.walk_stack(None))) if locate else None
        tracer = Tracer(tensors_in((args, kwargs)), modules.on_operator, where)
        with tracer.recording(real=real):
            output = clone(*args, **kwargs)
        # `view(-1, n)` can turn two samples of the wrong size into one of the right size.
        if check_batch and any(t.shape[:1] == (1,) for t in tensors_in(output)):
            raise ShapeError("the model merged two samples into one")
    except ShardedModelError:
        raise
    except Exception as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        raise _ForwardError(error, _innermost(_layer_names(clone), frames)) from error

    batch_size, input_shape = inputs.split_batch(modules.sequence_first, tracer.first_conv_input)
    calls, weights = tracer.calls(batch_size), tracer.weights.total()
    graph = tracer.liveness.graph([(storage_id(t), t) for t in tensors_in(output)], batch_size)
    peak, peak_layer = tracer.liveness.peak(graph)
    features = Features(
        macs=sum(call.macs for call in calls),
        depth=tracer.depth,
        uncounted=tracer.uncounted,
        input_shape=input_shape,
        calls=tuple(calls),
        peak_activation_elements=peak,
        **modules.fields(batch_size, weights),
    )
    if real or features.uncounted:
        # Another input may take a branch with other weights, and a quantised layer hides its own.
        every = max(weights.matrix_elements, features.params - weights.other_elements)
        weights = weights._replace(matrix_elements=every)
    vars(features).update(_weights=weights, _graph=graph)
    return CountedModel(
        model, dataclasses.replace(inputs, batch_size=batch_size), features, peak_layer
    )


def _layer_names(model: nn.Module) -> dict[int, str]:
    """What messages call each module, by its id. The root comes first."""
    return {
        id(module): f"layer {name!r} ({kind})" if name else f"the forward of {kind}"
        for name, module in model.named_modules()
        for kind in [type(module).__name__]
    }


def _innermost(names: dict[int, str], frames: Iterable[tuple[FrameType, int]]) -> str:
    """Name the first module whose method is among the frames, or else the root."""
    running = (id(frame.f_locals.get("self")) for frame, _ in frames)
    return names[next((one for one in running if one in names), next(iter(names)))]


def _thop_macs(model: nn.Module, inputs: Inputs) -> int:
    """The MACs of one sample, as thop counts them on a real copy."""
    thop = import_extra("thop", extra="thop")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError(
            "counter='thop' needs module hooks, which TorchScript does not run. "
            "Pass the original model, or use the default counter."
        )
    copier = ModelCopier(real=True)
    clone = copier.model(model)
    args, kwargs = inputs.build(clone, copier)
    # The tracer's counts are not used: it keeps random operators off the global generator.
    with Tracer(()).recording(real=True):
        if copier.has_lazy:
            clone(*args, **kwargs)
        clone.forward = functools.partial(clone.forward, **kwargs)  # thop cannot pass keywords.
        total, _ = thop.profile(clone, args, verbose=False)
    return int(total) // (inputs.batch_size or 1)
