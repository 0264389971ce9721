"""A limit on the bytes that a model takes once deployed: its file, and its RAM."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from nas_surrogate._internal.checks import check_choice, check_number, wrong_field
from nas_surrogate.features.record import Features, StoredWeights
from nas_surrogate.limits.constraints import (
    Constraint,
    ConstraintResult,
    OnUnknown,
    Subject,
    check_limits,
    judge,
)
from nas_surrogate.limits.tflite_micro import Program
from nas_surrogate.logs.record import Figure

_ELEMENT_BYTES = {"fp32": 4, "int8": 1}
# What a .tflite file and an INT8 ONNX file spend on a call, mostly on names, and in INT8 on an
# output channel's scales and zero points. An FP32 ONNX file is smaller than its .tflite.
_FILE_BYTES = {
    "attention": (7000, 16_000),
    "recurrent": (7000, 8000),
    "norm": (4000, 4000),
    "reduction": (450, 3000),
    "product": (1700, 2400),
    "activation": (450, 2000),
    "relu": (450, 200),
    "other": (450, 1200),
    "channel": (24, 13),
}
# A file that is predicted at this many times its limit is not worth an export.
_HOPELESS_FILE = 2.0
# No arena has more than this many times the bare activations in its tensors.
_MAX_RAM_FACTOR = 4


@dataclass(frozen=True)
class MemoryConstraint(Constraint):
    """A limit on the bytes of a model's file, of its RAM, or both.

    Args:
        max_file_bytes: The limit on the exported model, as ONNX or as ``.tflite``.
        max_ram_bytes: The limit on the arena that TFLite Micro needs. Weights can stay in flash.
        precision: ``"fp32"`` or ``"int8"``, for weights and activations alike.
        ram_factor: For another runtime: RAM is then the perfectly packed activations times this.
        extra_ram_bytes: For another runtime: RAM is then those activations plus this.
        on_unknown: What becomes of a model that cannot be checked: ``"reject"`` or ``"keep"``.

    Example:
        >>> MemoryConstraint(max_ram_bytes=256_000, precision="int8").max_ram_bytes
        256000
    """

    max_file_bytes: float | None = None
    max_ram_bytes: float | None = None
    _: KW_ONLY
    precision: Literal["fp32", "int8"] = "fp32"
    ram_factor: float | None = None
    extra_ram_bytes: float | None = None
    on_unknown: OnUnknown = "reject"

    def __post_init__(self) -> None:
        check_limits(self, "max_file_bytes", "max_ram_bytes")
        check_choice("precision", self.precision, _ELEMENT_BYTES)
        for name, least in (("ram_factor", 1), ("extra_ram_bytes", 0)):
            if (value := getattr(self, name)) is not None and check_number(name, value) < least:
                raise wrong_field(name, f"at least {least}", value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "on_unknown" not in state and (state["ram_factor"], state["extra_ram_bytes"]) == (1, 0):
            state = {**state, "ram_factor": None, "extra_ram_bytes": None}  # The former defaults.
        vars(self).update(state)

    def _check(self, subject: Subject) -> Iterator[ConstraintResult]:
        # The figures of a record that lacks this are the ONNX file and the bare activations.
        tflite = subject.figure(f"tflite_bytes@{self.precision}")
        if self.max_file_bytes is not None:
            yield self._check_file(self.max_file_bytes, subject, tflite)
        if self.max_ram_bytes is not None:
            yield self._check_ram(self.max_ram_bytes, subject, tflite)

    def _check_file(
        self, limit: float, subject: Subject, tflite: Figure | None
    ) -> ConstraintResult:
        features, gap = subject.features, subject.uncounted
        key, noun = f"file_bytes@{self.precision}", f"bytes of {self.precision} file"
        size, error = subject.figure(key) or Figure(file_bytes(features, self.precision))
        if (
            subject.timing == "always"
            and subject.model is not None
            and size < _HOPELESS_FILE * limit
        ):
            from nas_surrogate.features.counting import CountedModel
            from nas_surrogate.latency.export import exported_bytes

            # The prediction stands if the model has no ONNX form, or the exporter is missing.
            with suppress(ImportError, ValueError):
                counted = CountedModel.of(subject.model, features.input_shape)
                size, error = exported_bytes(counted, self.precision), 0.0
        if subject.stored is not None and tflite is None:
            if not subject.figure(key):
                error, gap = None, gap or f"only its weights are known; {subject.cure}"
            elif size + 3 * _most_state_bytes(subject) > limit:
                error, gap = None, gap or f"that is as ONNX, not as .tflite; {subject.cure}"
        if error is None:
            return judge(key, noun, size, limit, gap, self.on_unknown, "predicted")
        noun = f"bytes of exported {self.precision} file"
        other = tflite.value if tflite else _file_sizes(features, self.precision)[0]
        if other > size:
            noun = f"bytes as .tflite and {size:,.0f} {noun}"
            return judge(key, noun, other, limit, source="predicted")
        return replace(judge(key, noun, size, limit, source="measured"), error=error)

    def _check_ram(self, limit: float, subject: Subject, tflite: Figure | None) -> ConstraintResult:
        features = subject.features
        key, noun = f"ram_bytes@{self.precision}", f"bytes of RAM in {self.precision}"
        peak = _ELEMENT_BYTES[self.precision] * features.peak_activation_elements or math.nan
        gap = "" if peak > 0 else f"there is no peak_activation_elements; {subject.cure}"
        if self.ram_factor is not None or self.extra_ram_bytes is not None:
            factor, extra = self.ram_factor or 1, self.extra_ram_bytes or 0
            size = peak if gap else math.ceil(factor * peak + extra)
            return judge(f"{key}*{factor:g}+{extra:.0f}", noun, size, limit, gap, self.on_unknown)
        if features._graph is not None or tflite:
            size = (subject.figure(key) or Figure(ram_bytes(features, self.precision))).value
            if not size:
                gap = "TFLite Micro has no known form of it; give ram_factor for your runtime"
            return judge(key, noun, size or math.nan, limit, gap, self.on_unknown, "predicted")
        most = _MAX_RAM_FACTOR * peak + _most_state_bytes(subject)
        if most <= limit and not features.uncounted:
            return judge(key, f"{noun} at most", most, limit, source="predicted")
        gap = gap or f"that leaves out what the runtime adds; {subject.cure}"
        return judge(key, noun, peak, limit, gap, self.on_unknown, "predicted")


def file_bytes(features: Features, precision: str) -> int:
    """The size of the model's file, as ``.tflite`` or as ONNX, whichever is larger."""
    tflite, onnx = _file_sizes(features, precision)
    return max(tflite, onnx) if precision == "int8" else tflite


def _file_sizes(features: Features, precision: str) -> list[int]:
    weights = features._weights or StoredWeights(features.params, 0, 0)
    parts = collections.Counter(channel=weights.channels * (precision == "int8"))
    for call in features.calls:
        if call.kind != "constant" and "batch_norm" not in call.operator:
            names = (call.operator, call.kind, "product" if call.macs else "other")
            parts[next(name for name in names if name in _FILE_BYTES)] += 1
    numbers = _ELEMENT_BYTES[precision] * weights.matrix_elements + 4 * weights.other_elements
    return [numbers + sum(n * _FILE_BYTES[part][at] for part, n in parts.items()) for at in (0, 1)]


def ram_bytes(features: Features, precision: str) -> int:
    """The model's arena in TFLite Micro, or 0 if we cannot tell what it is converted to."""
    if features._graph is None or features.uncounted or "recurrent" in features.work:
        return 0
    return Program(features._graph).arena_bytes(_ELEMENT_BYTES[precision])


def memory_figures(features: Features) -> dict[str, int]:
    """What a record keeps of a counted model, for a limit that comes later."""
    if features._graph is None:
        return {}
    figures = {f"file_bytes@{one}": file_bytes(features, one) for one in _ELEMENT_BYTES}
    figures |= {f"ram_bytes@{one}": ram_bytes(features, one) for one in _ELEMENT_BYTES}
    return figures | {f"tflite_bytes@{p}": _file_sizes(features, p)[0] for p in _ELEMENT_BYTES}


def limits_of_key(key: str, limit: float) -> list[Constraint]:
    """The limit with default options that a record's key stands for, if it is one on memory."""
    name, _, precision = key.partition("@")
    if name not in ("file_bytes", "ram_bytes") or precision not in _ELEMENT_BYTES:
        return []
    options: dict[str, Any] = {f"max_{name}": limit, "precision": precision}
    return [MemoryConstraint(**options)]


def _most_state_bytes(subject: Subject) -> float:
    """A bound on what TFLite Micro keeps per operator and channel, for a model with no graph."""
    fp32, int8 = (subject.figure(f"file_bytes@{one}") for one in _ELEMENT_BYTES)
    # The weights cancel out, and leave at least 16 bytes a channel and 2,000 an operator.
    rest = 4 * int8.value - fp32.value if fp32 and int8 else 2000 * subject.features.layers
    return 2000 + max(rest, 0) / 2
