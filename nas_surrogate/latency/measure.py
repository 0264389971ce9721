"""Times models on this machine: one with ``measure_latency``, or many for a calibration."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from nas_surrogate._internal.checks import check_whole_number, read_as, wrong_field
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.features import Features
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.features.isolation import restore_global_generators
from nas_surrogate.latency.export import Feeds, MeasurementError, export, first_line, runnable_copy
from nas_surrogate.latency.fitting import MIN_TIMINGS, most_telling
from nas_surrogate.latency.probes import N_PROBES, built_in_probes
from nas_surrogate.latency.settings import CPU, Timer, TimingSettings, current_gpu
from nas_surrogate.latency.timing import Measurement, is_doubtful, time_interleaved

# Two measurements at once would slow each other down. A user's timer may itself measure.
_MEASURING = threading.RLock()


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
    subject = CountedModel.of(model, input_shape, args=args, kwargs=kwargs, batch_size=batch_size)
    settings = dataclasses.replace(settings, batch_size=subject.inputs.batch_size)
    measurement = measure(subject, settings)
    if measurement.busy:
        warnings.warn(
            "The machine was busy during a latency measurement, so the result may be too high. "
            "Stop other work and measure again.",
            stacklevel=2,
        )
    return measurement


def measure(
    subject: CountedModel, settings: TimingSettings, timer: Timer | None = None
) -> Measurement:
    """Time one model. Raises ``MeasurementError`` if it cannot be exported or run."""
    [result] = measure_together([subject], settings, timer)
    if isinstance(result, MeasurementError):
        raise result
    return result


def measure_together(
    subjects: Sequence[CountedModel], settings: TimingSettings, timer: Timer | None = None
) -> list[Measurement | MeasurementError]:
    """Time some models in turns. One that fails gets its error in place of a measurement."""
    results: dict[int, Measurement | MeasurementError] = {}
    runs = {}
    with _MEASURING:
        for index, subject in enumerate(subjects):
            try:
                if timer is None:
                    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                        runs[index] = export_and_load(subject, Path(folder, "model.onnx"), settings)
                else:
                    results[index] = _ask(timer, subject, settings)
            except MeasurementError as error:
                results[index] = error
        results.update(zip(runs, time_runs(list(runs.values()), settings), strict=True))
    return [results[index] for index in range(len(subjects))]


def time_runs(runs: Sequence[Callable[[], object]], settings: TimingSettings) -> list[Measurement]:
    """Time loaded models, while this process times no others."""
    with _MEASURING, _denormals_flushed():
        return time_interleaved(runs, settings)


def _ask(timer: Timer, subject: CountedModel, settings: TimingSettings) -> Measurement:
    """Have the user's timer time a copy of the model."""
    name = type(subject.model).__name__
    with restore_global_generators():
        flat, [example] = runnable_copy(subject)
        try:
            ms = timer(flat.model, example)
        except Exception as error:
            raise MeasurementError(
                f"The timer failed on {name}: {first_line(error)}. Check the timer and its device."
            ) from error
    if isinstance(ms, bool) or not isinstance(ms, numbers.Real):
        raise TypeError(f"The timer must return a number of ms, but returned {ms!r:.80}.")
    if not 0 < (ms := float(ms)) < math.inf:
        raise MeasurementError(
            f"The timer gave {ms} ms for {name}. It must be positive and finite."
        )
    return Measurement._of_one(ms, settings)


def export_and_load(
    subject: CountedModel,
    path: Path,
    settings: TimingSettings,
    samples: Sequence[Feeds] = (),
    made_for: str | None = None,
) -> Callable[..., Any]:
    """Write a file that the runtime accepts, and return a function that runs it once.

    ``made_for`` is the provider that the file is meant for, if another one is to run it.
    """
    precision, provider = settings.precision or "fp32", made_for or settings.provider or CPU
    loader = functools.partial(load, path, settings)
    return export(subject, path, precision, provider=provider, samples=samples, load=loader)


def load(path: Path, settings: TimingSettings, feeds: Feeds) -> Callable[..., Any]:
    """Return a function that runs the file once, on ``feeds`` unless it is given others."""
    # Imported late, as it needs the runtime, whose absence `TimingSettings.here` explains.
    from nas_surrogate.latency.time_probes import load_model

    gpu, _ = current_gpu(settings.provider)
    with _denormals_flushed():
        return load_model(path, settings.provider or CPU, settings.threads or 1, feeds, gpu)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """An untrained network's activations can fade to denormals, which many CPUs are slow on."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


_FORMAT = FileFormat("nas-surrogate-progress", "a calibration's progress", ("settings", "ms"))
# Models that take turns are in memory together, and are lost together if the run is stopped.
_GROUP_SIZE = 6
_GROUP_PARAMS = 50_000_000
# Disturbed models wait for a second try only while they are few enough to keep.
_RETRY_PARAMS = 200_000_000


def as_subjects(
    models: Iterable[Any] | None,
    input_shape: Sequence[int] | None,
    settings: TimingSettings,
    n_timings: int | None = None,
) -> tuple[Iterator[CountedModel], int | None]:
    """The user's models, or else the built-in probes, and how many there are if that is known.

    With ``n_timings``, only that many of them: those whose timings would tell the most.
    """
    if n_timings is not None:
        n_timings = check_whole_number("n_timings", n_timings, least=MIN_TIMINGS)
        every = list(_distinct(as_subjects(models, input_shape, settings)[0]))
        places = most_telling([one.features for one in every], settings.precision, n_timings)
        return (every[place] for place in places), len(places)
    if models is None and input_shape is not None:
        raise ValueError(
            f"input_shape is {input_shape!r}, but the built-in probes have their own. "
            "Pass models too, or leave input_shape out."
        )
    pairs = with_shapes(built_in_probes() if models is None else models, input_shape)
    subjects = (CountedModel.of(*pair, batch_size=settings.batch_size) for pair in pairs)
    total = len(models) if isinstance(models, Sized) else None
    return subjects, N_PROBES if models is None else total


def with_shapes(models: Any, input_shape: Sequence[int] | None) -> Iterator[tuple[Any, Any]]:
    """Each model and its input shape, from models alone or from such pairs."""
    # A `Sequential` looks like a collection of layers.
    is_one = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    if is_one or isinstance(models, str | Mapping) or not isinstance(models, Iterable):
        raise TypeError(
            f"models must be a list of models, but got a {type(models).__name__}. "
            "Pass 20 or more samples of the search space."
        )
    return (m if isinstance(m, tuple) and len(m) == 2 else (m, input_shape) for m in models)


def time_models(
    subjects: Iterable[CountedModel],
    settings: TimingSettings,
    timer: Timer | None,
    seconds: float,
    resume: Path | None,
    bar: Any,
) -> tuple[list[Features], list[float]]:
    """The features and the ms of each model that could be timed within these seconds."""
    deadline = time.monotonic() + seconds
    if resume is not None and not resume.parent.is_dir():
        raise ValueError(f"resume must be a file in a folder that exists, not {str(resume)!r}.")
    ms = _FORMAT.read(resume, lambda d: _parse(d, settings)) if resume and resume.exists() else {}
    features: dict[str, Features] = {}
    busy: dict[str, bool] = {}
    doubtful: list[tuple[CountedModel, Measurement]] = []

    def time_group(group: list[CountedModel]) -> None:
        for subject, result in zip(group, measure_together(group, settings, timer), strict=True):
            if isinstance(result, MeasurementError):
                warnings.warn(f"A model is left out of the calibration. {result}", stacklevel=2)
                continue
            ms[subject.key] = min(result.ms, ms.get(subject.key, math.inf))
            busy[subject.key] = result.busy
            doubtful.append((subject, result))
        # Keep those most likely to need a second try, as far as memory allows.
        doubtful.sort(key=lambda pair: (pair[1].busy, pair[1]._pace), reverse=True)
        while sum(subject.features.params for subject, _ in doubtful) > _RETRY_PARAMS:
            doubtful.pop()
        if resume is not None:
            # A disturbed timing is not worth resuming from.
            calm = {key: value for key, value in ms.items() if not busy.get(key)}
            _FORMAT.write(resume, {"settings": dataclasses.asdict(settings), "ms": calm})

    longest = 0.0
    for group in _groups(_distinct(subjects)):
        start = time.monotonic()
        features.update((subject.key, subject.features) for subject in group)
        time_group([subject for subject in group if subject.key not in ms])
        bar.update(len(group))
        longest = max(longest, time.monotonic() - start)
        if time.monotonic() + longest > deadline:
            break
    for group in _groups([subject for subject, result in doubtful if is_doubtful(result)]):
        if time.monotonic() + longest < deadline:
            bar.set_description("Timing disturbed models again")
            time_group(group)
    if (n_busy := sum(busy.values())) > len(features) / 10:
        warnings.warn(
            f"The machine was busy while {n_busy} of {len(features)} models were timed, so "
            "the profile may read too high. Stop other work and calibrate again.",
            stacklevel=2,
        )
    timed = [key for key in features if key in ms]
    return [features[key] for key in timed], [ms[key] for key in timed]


def _parse(document: Mapping[str, Any], settings: TimingSettings) -> dict[str, float]:
    if differences := TimingSettings.from_json(document["settings"]).differences(settings):
        raise ValueError(
            f"Its timings were made with {'; '.join(differences)}. Delete it to start again."
        )
    ms = read_as(Mapping[str, float], "ms", document["ms"])
    if min(ms.values(), default=1.0) <= 0:
        raise wrong_field("A timing", "positive", min(ms.values()))
    return ms


def _distinct(subjects: Iterable[CountedModel]) -> Iterator[CountedModel]:
    """A repeat is no new evidence, and would flatter the held-out error."""
    seen: set[str] = set()
    for subject in subjects:
        if subject.key not in seen:
            seen.add(subject.key)
            yield subject


def _groups(subjects: Iterable[CountedModel]) -> Iterator[list[CountedModel]]:
    group: list[CountedModel] = []
    for subject in subjects:
        group.append(subject)
        if len(group) == _GROUP_SIZE or sum(one.features.params for one in group) > _GROUP_PARAMS:
            yield group
            group = []
    if group:
        yield group
