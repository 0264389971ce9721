"""``export_model``: a trained model as a file, compared with torch and held to the limits."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import default_convert

from nas_surrogate._internal.files import write_atomically
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.features.inputs import Inputs, tensors_in
from nas_surrogate.features.isolation import restore_global_generators
from nas_surrogate.latency.export import torch_outputs
from nas_surrogate.latency.measure import export_and_load, load, time_runs
from nas_surrogate.latency.profile import Precision
from nas_surrogate.latency.settings import TIMER, TimingSettings
from nas_surrogate.latency.timing import Measurement
from nas_surrogate.limits.constraints import (
    Constraint,
    ConstraintResult,
    Subject,
    as_constraints,
    judge,
)
from nas_surrogate.limits.feasibility import FeasibilityResult
from nas_surrogate.limits.latency import LatencyConstraint
from nas_surrogate.limits.memory import MemoryConstraint

# More samples hardly move the ranges, and a generator may have no end.
_MAX_SAMPLES = 512
# The errors, as shares of torch's largest output, beyond which a file is not the same model.
_MAX_ERROR = {"fp32": 0.01, "int8": 0.25}

_logger = logging.getLogger("nas_surrogate")


@dataclasses.dataclass(frozen=True)
class ExportedModel:
    """The figures of a written file.

    Attributes:
        path: The file.
        file_bytes: Its size.
        ms: One run of it on this machine: as a latency limit runs it, or else on one CPU thread.
        max_error: The largest absolute difference between one of its outputs and torch's.
        feasible: Whether it meets every limit.
        verified: False if a prediction could not settle some limit.
        reason: The limits that it breaks, or else all that it meets.
    """

    path: Path
    file_bytes: int
    ms: float
    max_error: float
    feasible: bool
    verified: bool
    reason: str


def export_model(
    model: nn.Module,
    input_shape: Sequence[int],
    path: str | os.PathLike[str],
    *,
    precision: Precision = "fp32",
    samples: Iterable[Any] | None = None,
    constraints: Constraint | Iterable[Constraint] = (),
) -> ExportedModel:
    """Write a trained model as ONNX, and check that very file. Needs the ``latency`` extra.

    Args:
        model: Any module. It is left as it was.
        input_shape: Shape of one sample. The file takes one, or a latency limit's batch of them.
        path: The file. It is written even if it breaks a limit, and left as it was on an error.
        precision: ``"fp32"``, or ``"int8"``, which needs ``samples``.
        samples: Real inputs: a tensor or an array, or an iterable of those or of batches that hold
            one, such as a ``DataLoader`` of ``(x, y)``. 512 are taken from all over it, or from
            the start if it has no length.
        constraints: The limits. Each is applied at ``precision``, whatever its own.

    Raises:
        ValueError: If an argument is invalid, or no file computes what the model does.

    Example:
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export_model(nn.Linear(8, 2), (8,), f"{folder}/model.onnx").max_error < 1e-5
        True
    """
    target, limits = Path(path).expanduser(), as_constraints(constraints)
    made = [one.profile.settings for one in limits if isinstance(one, LatencyConstraint)]
    batch_size, *others = {one.batch_size or 1 for one in made} or {1}
    here = TimingSettings.here(batch_size=batch_size, precision=precision)
    if others:
        raise ValueError("The latency limits differ in batch size. Export a file for each.")
    if precision == "int8" and samples is None:
        raise ValueError("INT8 takes its ranges from real inputs. Pass some as samples.")
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"path must be a file in a folder that exists, not {str(target)!r}.")
    with restore_global_generators(), tempfile.TemporaryDirectory() as folder:
        subject = CountedModel.of(model, input_shape, batch_size=batch_size)
        if any(is_lazy(weight) or weight.is_meta for weight in model.parameters()):
            raise ValueError("The model has lazy or meta weights. Load its trained ones first.")
        batches = _batches(samples, subject.inputs)
        if samples is not None:  # The exporter follows the branches that its example takes.
            inputs = Inputs.checked(None, batches[:1], None, batch_size)
            subject = dataclasses.replace(subject, inputs=inputs)
        draft, feeds = Path(folder, "model.onnx"), [{"input_0": x.numpy()} for x in batches]
        provider = made[0].provider if made else None
        # FP32 comes first in any case, as rounding to INT8 could hide a graph that is wrong.
        for step in dict.fromkeys(["fp32", precision]):
            how = dataclasses.replace(here, precision=step)
            run = export_and_load(subject, draft, how, feeds, made_for=provider)
            max_error = _max_error(map(run, feeds), torch_outputs(subject, batches), step)
        if len(os.listdir(folder)) > 1:
            raise ValueError("The weights pass the 2 GB of one ONNX file. Use torch.onnx.export.")
        data = draft.read_bytes()

        def time(settings: TimingSettings) -> Measurement:
            return time_runs([load(draft, settings, feeds[0])], settings)[0]

        held = [_hold(one, subject, precision, len(data), time) for one in limits]
        ms = next((ms for _, ms in held if ms), None) or time(here).ms
    write_atomically(target, data)
    found = FeasibilityResult(subject.features, [one for findings, _ in held for one in findings])
    reason = "; ".join(found.reasons) or "no limits were set"
    if not found.is_feasible:
        _logger.warning("%s is written, but does not meet the limits: %s.", target, reason)
    return ExportedModel(
        target, len(data), ms, max_error, found.is_feasible, found.is_verified, reason
    )


def _batches(samples: Any, inputs: Inputs) -> list[Tensor]:
    """The samples, or made-up ones, in batches of the file's size."""
    shape, size = inputs.shape or (), inputs.batch_size or 1
    if samples is None:
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(4 * size, *shape, generator=generator, device="cpu")
        samples = (noise > 0).long() if inputs.tokens else noise
    rows = list(itertools.islice(_rows(samples, shape, inputs.tokens), _MAX_SAMPLES))
    if not rows:
        raise ValueError("samples is empty. A generator can be used only once.")
    rows += itertools.islice(itertools.cycle(rows.copy()), -len(rows) % size)
    return [torch.stack(rows[start : start + size]) for start in range(0, len(rows), size)]


def _rows(samples: Any, shape: tuple[int, ...], is_tokens: bool) -> Iterator[Tensor]:
    """Each batch gives its share, since data that is sorted by class begins with only one."""
    batches = [samples] if isinstance(samples, Tensor | np.ndarray | dict) else samples
    n_batches, n_taken = operator.length_hint(batches), 0
    for n_seen, batch in enumerate(batches, 1):
        tensors = list(tensors_in(default_convert(batch)))
        x = next((one for one in tensors if shape in (one.shape[1:], one.shape)), None)
        if x is None:
            found = [tuple(one.shape) for one in tensors[:3]] or f"a {type(batch).__name__}"
            raise ValueError(f"samples must hold inputs of shape {shape}, but one holds {found}.")
        if x.is_floating_point() == is_tokens:
            raise ValueError(
                f"The model takes {'integers' if is_tokens else 'floats'}, but samples holds "
                f"{x.dtype}. Prepare them as for training."
            )
        rows = x.detach().reshape(-1, *shape)
        n_due = min(len(rows), _MAX_SAMPLES * n_seen // max(n_batches, 1) - n_taken)
        n_taken += n_due
        for row in rows[np.linspace(0, len(rows) - 1, n_due).round().astype(int).tolist()]:
            if not row.isfinite().all():
                raise ValueError("A sample holds NaN or infinity. Leave it out.")
            yield row.to("cpu", torch.long if is_tokens else torch.float32, copy=True)


def _max_error(outputs: Iterable[Any], expected: Iterable[Any], precision: str) -> float:
    error, sizes = 0.0, []
    for batch in zip(outputs, expected, strict=True):
        for got, wanted in zip(*batch, strict=True):
            is_finite = np.isfinite(wanted)
            if got.shape != wanted.shape or not np.isfinite(got[is_finite]).all():
                error = np.inf
            elif is_finite.any():
                finite = wanted[is_finite].astype(float)
                error = max(error, np.abs(got[is_finite] - finite).max())
                sizes.append(np.abs(finite).max())
    if not (sizes or error):
        raise ValueError("The model gives no finite output. Check its weights.")
    if error > _MAX_ERROR[precision] * (largest := max(sizes, default=0.0)):
        finding = f"The {precision} file is up to {error:.3g} off outputs of up to {largest:.3g}"
        if precision == "fp32":
            raise ValueError(
                f"{finding}, so it is not written. Make the forward free of random draws in eval "
                "mode, and of branches on its input's values, which an export cannot follow."
            )
        if error == np.inf:
            raise ValueError(f"{finding}, so it is not written. Export this model in FP32.")
        _logger.warning("%s. Check its accuracy, or export in FP32.", finding)
    return float(error)


def _hold(
    limit: Constraint,
    subject: CountedModel,
    precision: Precision,
    n_bytes: int,
    time: Callable[[TimingSettings], Measurement],
) -> tuple[list[ConstraintResult], float | None]:
    """The limit's findings on the file's own figures, and its ms if the limit timed it here."""
    counted = Subject(subject.features, subject.model, "never")
    if isinstance(limit, MemoryConstraint):
        limit = dataclasses.replace(limit, precision=precision)
    elif isinstance(limit, LatencyConstraint):
        limit, counted = limit._at(precision), dataclasses.replace(counted, timing="always")
        if limit._here is not None and limit._here.provider != TIMER:
            result = limit._steadied(functools.partial(time, limit._here))
            return [limit._measured(None, subject.features, result)], result.ms
    return [
        judge(one.key, "bytes of file", n_bytes, one.limit) if one.name == "file_bytes" else one
        for one in limit._check(counted)
    ], None
