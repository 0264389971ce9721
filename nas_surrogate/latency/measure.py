"""``measure_latency``: export a model and time it with ONNX Runtime."""

from __future__ import annotations

import dataclasses
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from nas_surrogate.latency.export import MeasurementError, Subject, export, first_line
from nas_surrogate.latency.settings import CPU, TimingSettings, n_usable_cores
from nas_surrogate.latency.timing import Measurement, time_interleaved

# Two measurements at once would slow each other down.
_MEASURING = threading.Lock()


def measure_latency(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    threads: int = 1,
    batch_size: int | None = None,
    precision: Literal["fp32", "int8"] = "fp32",
    provider: str = "cpu",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Measurement:
    """Export a copy of a model to ONNX and time it with ONNX Runtime. Needs the ``latency`` extra.

    Args:
        model: Any module, trained or not. It is left as it was.
        input_shape: Shape of one sample, with no batch dimension.
        threads: Threads within one operator.
        batch_size: Samples in one run: by default 1, or as many as the example inputs hold.
        precision: ``"int8"`` quantises weights and activations, which is not always faster.
        provider: An installed execution provider, such as ``"cpu"`` or ``"CUDAExecutionProvider"``.
        args: Example positional inputs, with their batch dimension, instead of ``input_shape``.
        kwargs: Example keyword inputs.

    Returns:
        The time of one run as ``.ms``, with ``.spread_ms``, ``.busy`` and ``.settings``.

    Raises:
        ValueError: If an argument is invalid, or the model cannot be exported or run.

    Example:
        >>> measure_latency(nn.Conv2d(3, 8, 3), (3, 32, 32)).ms < 100
        True
    """
    settings = TimingSettings.here(provider=provider, threads=threads, precision=precision)
    subject = Subject.of(model, input_shape, args=args, kwargs=kwargs, batch_size=batch_size)
    settings = dataclasses.replace(settings, batch_size=subject.inputs.batch_size)
    warn_of_too_few_cores(settings)
    measurement = measure(subject, settings)
    if measurement.busy:
        warnings.warn(
            "The machine was busy during a latency measurement, so the result may be too high. "
            "Stop other work and measure again.",
            stacklevel=2,
        )
    return measurement


def warn_of_too_few_cores(settings: TimingSettings) -> None:
    """Warn if the threads will have to take turns."""
    if (settings.threads or 1) > n_usable_cores():
        warnings.warn(
            f"threads is {settings.threads}, but this process may use {n_usable_cores()} of the "
            "machine's cores, so timings will be too high. Lower threads.",
            stacklevel=3,
        )


def measure(subject: Subject, settings: TimingSettings) -> Measurement:
    """Time one model. Raises ``MeasurementError`` if it cannot be exported or run."""
    [result] = measure_together([subject], settings)
    if isinstance(result, MeasurementError):
        raise result
    return result


def measure_together(
    subjects: Sequence[Subject], settings: TimingSettings
) -> list[Measurement | MeasurementError]:
    """Time some models in turns. One that fails gets its error in place of a measurement."""
    results: dict[int, Measurement | MeasurementError] = {}
    runs = {}
    with _MEASURING:
        for index, subject in enumerate(subjects):
            try:
                runs[index] = _load(subject, settings)
            except MeasurementError as error:
                results[index] = error
        with _denormals_flushed():
            results.update(zip(runs, time_interleaved(list(runs.values()), settings), strict=True))
    return [results[index] for index in range(len(subjects))]


def _load(subject: Subject, settings: TimingSettings) -> Callable[[], object]:
    """Return a function that runs the model once."""
    # Imported late, as it needs the runtime, whose absence `TimingSettings.here` explains.
    from nas_surrogate.latency.time_probes import IdleProviderError, load_model

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        feeds = export(subject, path, settings.precision or "fp32")
        try:
            with _denormals_flushed():
                return load_model(path, settings.provider or CPU, settings.threads or 1, feeds)
        except IdleProviderError as error:
            raise MeasurementError(str(error)) from None
        except Exception as error:
            raise MeasurementError(
                f"ONNX Runtime could not run {type(subject.model).__name__} with "
                f"{settings.provider}: {first_line(error)}. Replace that operator, or choose "
                "another provider or precision."
            ) from error


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """An untrained network's activations can fade to denormals, which many CPUs are slow on."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
