"""``calibrate_device``: from models, probes or a table of timings to a device profile."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from nas_surrogate._internal.columns import Floats, read_columns
from nas_surrogate.features import Features, extract_features
from nas_surrogate.latency import fitting, remote
from nas_surrogate.latency.profile import (
    USABLE,
    Device,
    DeviceProfile,
    Precision,
    as_profile,
    model_column,
)
from nas_surrogate.latency.remote import TimingsTable, check_ms
from nas_surrogate.latency.settings import TIMER, Timer, TimingSettings, check_timer
from nas_surrogate.latency.timing import Measurement
from nas_surrogate.tables import TableSource

# Leaves room within five minutes for imports, the last group of probes and the fit.
_PROBE_SECONDS = 270.0


def calibrate_device(
    models: Iterable[Any] | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    threads: int = 1,
    batch_size: int = 1,
    precision: Precision = "fp32",
    provider: str = "cpu",
    timings: TableSource | Mapping[str, Any] | Sequence[float | Measurement] | None = None,
    probes: str | os.PathLike[str] | None = None,
    terms: Sequence[str] | None = None,
    base: Device | None = None,
    name: str = "calibrated",
    resume: str | os.PathLike[str] | None = None,
    time_budget: float | None = None,
    progress: bool = True,
    timer: Timer | None = None,
    n_timings: int | None = None,
) -> DeviceProfile:
    """Fit a device profile, to timings made now or to ones made elsewhere.

    Args:
        models: Samples of the search space, each a module or a ``(module, input_shape)`` pair;
            20 to 60 are enough. By default the built-in probes are timed, within five minutes.
        input_shape: Shape of one sample of the models' input.
        threads: As for ``measure_latency``, like the next three.
        batch_size: Samples in one run.
        precision: ``"fp32"`` or ``"int8"``.
        provider: An installed execution provider.
        timings: Timings made elsewhere, so that nothing is measured. With ``models``, which may
            then be ``Features``, the ms or the ``measure_latency`` result of each. Otherwise a
            table or its file, with a column ``ms``, and either columns of features or the names
            of exported probes.
        probes: The folder of exported probes. By default it is the one that holds ``timings``.
        terms: For a table of features, the columns or formulas to put a price on, such as
            ``["macs", "layers*width"]``. By default every numeric column.
        base: A profile or a published formula to correct, instead of starting afresh.
        name: What messages call the profile.
        resume: A file that keeps the timings as they are made. A later call skips those models.
        time_budget: Seconds after which no more models are timed.
        progress: Whether to show a progress bar.
        timer: Times each model in place of ONNX Runtime. It is called with a copy of the model, in
            eval mode on the CPU, and one batch of input, and returns ms. ``threads`` and
            ``precision`` then only describe what it does.
        n_timings: Time only this many of the models, chosen to tell the most about the others.
            Ten out of 50 or more usually do.

    Returns:
        A profile with ``predict_ms``, ``interval_ms`` and ``save``. ``str()`` shows its formula,
        and ``card.scores`` its held-out error.

    Raises:
        ValueError: If an argument is invalid, or fewer than three models could be timed.

    Example:
        >>> table = {"macs": [1e6, 2e6, 4e6, 8e6], "ms": [0.6, 1.1, 2.1, 4.1]}
        >>> profile = calibrate_device(timings=table)
        >>> round(profile.predict_ms(Features(params=1000, macs=6_000_000)))
        3
    """
    start = None if base is None else as_profile(base)
    is_table = timings is not None and models is None
    if not is_table and (probes is not None or terms is not None):
        raise ValueError("probes and terms go with a table of timings. Pass timings, not models.")
    if terms is not None and (base is not None or probes is not None):
        raise ValueError("terms cannot go with base or probes, which have their own. Drop one.")
    if time_budget is not None and not (isinstance(time_budget, int | float) and time_budget > 0):
        raise ValueError(f"time_budget must be a positive number of seconds, got {time_budget!r}.")
    if is_table and not isinstance(timings, str | os.PathLike | pd.DataFrame | Mapping):
        raise TypeError(
            f"Without models, timings must be a table or its file, but got {timings!r:.80}. "
            "Pass the models that were timed too."
        )
    check_timer(timer)
    if timer is not None and (timings is not None or provider != "cpu"):
        raise ValueError("timer makes the timings, so timings and provider do not apply. Drop one.")
    if n_timings is not None and timings is not None:
        raise ValueError("n_timings chooses what to time, so it cannot go with timings. Drop one.")
    how: dict[str, Any] = {"threads": threads, "batch_size": batch_size, "precision": precision}
    settings = TimingSettings(provider=None if timer is None else TIMER, **how)
    if timings is None:
        from nas_surrogate.latency import measure

        settings = TimingSettings.here(provider=provider, **how) if timer is None else settings
        subjects, total = measure.as_subjects(models, input_shape, settings, n_timings)
        seconds = time_budget or (_PROBE_SECONDS if models is None else math.inf)
        file = None if resume is None else Path(resume).expanduser()
        with tqdm(total=total, desc="Timing", unit="model", disable=not progress) as bar:
            features, ms = measure.time_models(subjects, settings, timer, seconds, file, bar)
        return fitting.fit_models(features, np.array(ms), settings, name, start)
    # Defaults say nothing about timings made elsewhere.
    stated = dataclasses.replace(settings, **{key: None for key in how if how[key] == 1})
    if models is not None:
        return fitting.fit_models(*_pair_up(models, input_shape, timings, stated), name, start)
    return _fit_file(timings, probes, terms, stated, start, name)


def _pair_up(
    models: Iterable[Any], input_shape: Sequence[int] | None, timings: Any, settings: TimingSettings
) -> tuple[list[Features], Floats, TimingSettings]:
    from nas_surrogate.latency.measure import with_shapes

    features = [
        model if isinstance(model, Features) else extract_features(model, shape)
        for model, shape in with_shapes(models, input_shape)
    ]
    if isinstance(timings, list | tuple) and {*map(type, timings)} == {Measurement}:
        settings = timings[0].settings
        if differences := [d for one in timings for d in one.settings.differences(settings)]:
            raise ValueError(f"One measurement has {differences[0]}. Use those of one setting.")
        timings = [one.ms for one in timings]
    ms = read_columns({"timings": timings}, ["timings"])[0]["timings"]
    if len(ms) != len(features):
        raise ValueError(
            f"There are {len(features)} models but {len(ms)} timings. Give one for each, in order."
        )
    return features, check_ms(ms), settings


def _fit_file(
    source: Any,
    probes: str | os.PathLike[str] | None,
    texts: Sequence[str] | None,
    stated: TimingSettings,
    base: DeviceProfile | None,
    name: str,
) -> DeviceProfile:
    timings = TimingsTable.read(pd.DataFrame(source) if isinstance(source, Mapping) else source)
    if probes is None and texts is None and isinstance(source, str | os.PathLike):
        beside = Path(source).expanduser().parent
        if remote.probe_column(timings) and (beside / remote.MANIFEST).is_file():
            probes = beside
    if probes is not None:
        features, settings = remote.match_probes(timings, Path(probes).expanduser())
        return fitting.fit_models(features, timings.ms, settings.filled_from(stated), name, base)

    terms = [] if base else timings.terms(texts)
    inputs = list(base.inputs if base else {n: None for term in terms for n in term.inputs})
    settings = timings.settings(may_vary=inputs).filled_from(stated)
    table = timings.columns(inputs, settings.precision)
    if "fp32" in table and np.ptp(table["fp32"]) > 0:
        settings = dataclasses.replace(settings, precision=None)
    if base is None:
        profile = fitting.fit_table(table, timings.ms, terms, settings, name)
        if profile._why_no_limit():
            # For the message of a limit that refuses it, when the table is no longer at hand.
            usable = [column for column in timings.work_columns() if model_column(column)]
            provenance = {**profile.card.provenance, USABLE: ", ".join(usable)}
            profile.card = dataclasses.replace(profile.card, provenance=provenance)
        return profile
    return fitting.update(base, table, timings.ms, settings, name)
