"""A limit on latency: decided by a device profile where it is sure, and by measuring where not."""

from __future__ import annotations

import dataclasses
import logging
import math
import numbers
import re
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nas_surrogate._internal.checks import check_choice, check_limit
from nas_surrogate.features import Features
from nas_surrogate.latency import fitting
from nas_surrogate.latency.profile import (
    Device,
    DeviceProfile,
    LatencyEstimate,
    Precision,
    as_profile,
)
from nas_surrogate.latency.settings import CPU, TimingSettings, machine_name
from nas_surrogate.latency.timing import Measurement, is_doubtful, pace
from nas_surrogate.limits.constraints import Constraint, ConstraintResult
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    from torch import nn

# The profile decides alone when the limit lies outside the interval of this probability.
_SURE_LEVEL = 0.98
# A profile that is fitted from nothing needs this many measurements before it decides any model.
_MIN_FRESH_TIMINGS = 8
# A disturbance can double a timing, but hardly more.
_MAX_SLOWDOWN = 2.0
# Dropout does nothing at inference, so models that differ only in its rate share one timing.
_DROPOUT_RATE = re.compile(r"(?<=\(p=)[\d.e-]+(?=, inplace=)")

_logger = logging.getLogger("nas_surrogate")


class LatencyConstraint(Constraint):
    """A limit on a model's latency on one device.

    A model that is surely under the limit passes, and one that is surely over is rejected. The
    rest are measured if the device is this machine, and each measurement improves the profile.
    It can be pickled, and shared between threads.

    Args:
        max_ms: The limit, for one run of the profile's batch size.
        device: A profile from ``calibrate_device``, its file, or a built-in name.
        risk: For a model in range that is too close to call and cannot be measured: the greatest
            chance of being over the limit at which it still passes. 0.5 goes by the prediction.
        on_unknown: What becomes of any other model that can be neither predicted nor measured.
        measure: Whether to measure on this machine. By default, if the profile was made on it.
        threads: The threads that the limit is for. By default the profile's.
        precision: The precision that the limit is for. By default the profile's, or FP32.

    Example:
        >>> LatencyConstraint(20.0, "sm-f926b-gpu", risk=0.2)
        LatencyConstraint(max_ms=20.0, device='sm-f926b-gpu')
    """

    _may_measure = True

    def __init__(
        self,
        max_ms: float,
        device: Device,
        *,
        risk: float | None = None,
        on_unknown: Literal["keep", "reject"] = "keep",
        measure: bool | None = None,
        threads: int | None = None,
        precision: Precision | None = None,
    ) -> None:
        check_limit("max_ms", max_ms)
        if risk is not None and not (isinstance(risk, numbers.Real) and 0 < risk < 1):
            raise ValueError(f"risk must be between 0 and 1, such as 0.1, but got {risk!r}.")
        if measure not in (None, True, False):
            raise TypeError(f"measure must be True, False or None, but got {measure!r}.")
        check_choice("on_unknown", on_unknown, ("keep", "reject"))
        wanted = TimingSettings(threads=threads, precision=precision)
        for caution in self._set_up(max_ms, as_profile(device), risk, on_unknown, measure, wanted):
            warnings.warn(caution, stacklevel=2)

    def _set_up(
        self,
        max_ms: float,
        profile: DeviceProfile,
        risk: float | None,
        on_unknown: str,
        measure: bool | None,
        wanted: TimingSettings,
    ) -> list[str]:
        self.max_ms = float(max_ms)
        self._base = self._profile = profile
        self._risk = risk
        self._on_unknown = on_unknown
        self._measure = measure
        self._wanted = wanted
        self._timed: dict[tuple[Features, str], Measurement] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._check_inputs()
        return list(self._find_device())

    @property
    def profile(self) -> DeviceProfile:
        """The profile, improved by the measurements so far. Save it to keep them."""
        return self._profile

    def _check_inputs(self) -> None:
        example = Features(params=0, macs=0, input_shape=(1, 1, 1))
        known = self._base.columns(example)
        if missing := [n for n in self._base.inputs if n not in known and not n.startswith("nn_")]:
            raise ValueError(
                f"{self._base.card.name!r} reads {', '.join(missing)}, which a model's features do "
                "not have. Calibrate again with terms such as macs, params and layers."
            )

    def _find_device(self) -> Iterator[str]:
        """Decide whether to measure here and whether the profile applies. Yield any cautions."""
        made, name = self._base.settings, self._base.card.name
        is_ours = made.machine is not None and (made.runtime or "").startswith("onnxruntime")
        self._here: TimingSettings | None = None
        if self._measure or (self._measure is None and is_ours and made.machine == machine_name()):
            try:
                self._here = TimingSettings.here(
                    provider=(made.provider if is_ours else None) or CPU,
                    threads=self._wanted.threads or made.threads or 1,
                    batch_size=made.batch_size or 1,
                    precision=self._wanted.precision or made.precision or "fp32",
                )
            except (ImportError, ValueError) as error:
                if self._measure:
                    raise
                yield f"Latency will be predicted but not measured: {error}"
        elif self._measure is None and is_ours:
            yield (
                f"{name!r} was made on {made.machine}, but this is {machine_name()}, so nothing "
                "will be measured. Pass measure=False if that is the device, or calibrate here."
            )
        wanted = self._here or self._wanted
        if differences := made.differences(wanted):
            yield f"{name!r} was timed with {'; '.join(differences)}. Calibrate again."
        # Another release of the runtime moves costs a little, which measurements then correct.
        self._mismatch = "; ".join(dataclasses.replace(made, runtime=None).differences(wanted))
        if not self._base._model.n_timings:
            self._mismatch = "another device"
            yield self._base._not_calibrated()

    def _check(self, features: Features, model: nn.Module | None) -> list[ConstraintResult]:
        if self._here is not None:
            pace.sample()  # The more often, the better a measurement can tell a slow spell.
        # Features leave out a few things that cost time, such as the size of a pooling window.
        can_measure = self._here is not None and model is not None
        key = (features, _DROPOUT_RATE.sub("", repr(model))) if can_measure else None
        if key is not None and key in self._timed:
            return [self._measured(self._timed[key])]
        estimate = self._estimate(features)
        if not estimate.unreliable_reason:
            low, high = estimate.interval(_SURE_LEVEL)
            if high <= self.max_ms or low > self.max_ms:
                return [self._finding(estimate.ms, low > self.max_ms, self._describe(estimate))]
        absent = "the device is remote or measuring is off"
        note = "the model was not at hand to measure" if self._here else absent
        if key is not None and model is not None:
            try:
                return [self._measured(self._time(key, model))]
            except ValueError as error:
                note = f"it could not be measured: {str(error).partition('. ')[0]}"
                self._warn_once("measure", f"{error} Such models are judged without measuring.")
        return [self._unsure(estimate, note)]

    def _estimate(self, features: Features) -> LatencyEstimate:
        profile = self._profile
        if profile is self._base and self._mismatch:
            estimate = profile._estimate(
                features, None if profile.settings.precision else self._wanted.precision
            )
            reason = estimate.unreliable_reason or f"it was timed with {self._mismatch}"
            return dataclasses.replace(estimate, unreliable_reason=reason)
        return profile._estimate(features, self._wanted.precision)

    def _time(self, key: tuple[Features, str], model: nn.Module) -> Measurement:
        from nas_surrogate.latency.export import CountedModel
        from nas_surrogate.latency.measure import measure

        assert self._here is not None
        subject = CountedModel.of(model, key[0].input_shape, batch_size=self._here.batch_size)
        result = measure(subject, self._here)
        if is_doubtful(result) and self.max_ms < result.ms < _MAX_SLOWDOWN * self.max_ms:
            result = min(result, measure(subject, self._here), key=lambda one: one.ms)
        # A drifting clock would otherwise give one model a verdict that its twin does not get.
        slowdown = pace.slowdown(result._pace) if self._here.provider == CPU else 1.0
        result = dataclasses.replace(result, ms=result.ms / slowdown)
        if result.busy:
            self._warn_once("busy", "The machine is busy, so measured latencies may be too high.")
        with self._lock:
            self._timed[key] = result
            self._learn(self._here)
        return result

    def _learn(self, here: TimingSettings) -> None:
        """Fit all measurements again from the first profile, so that their order is immaterial."""
        calm = [(key[0], one.ms) for key, one in self._timed.items() if not is_doubtful(one)]
        calm = [(features, ms) for features, ms in calm if features.calls]
        features, ms = [pair[0] for pair in calm], np.array([pair[1] for pair in calm])
        base, name = self._base, self._base.card.name
        if base._channel_block is not None and not self._mismatch:
            if calm:
                table = fitting.as_table(features, base._channel_block, here.precision)
                self._profile = fitting.update(base, table, ms, here, name, features)
        elif len(calm) >= _MIN_FRESH_TIMINGS:
            self._profile = fitting.fit_operators(features, ms, here, "calibrated")

    def _measured(self, result: Measurement) -> ConstraintResult:
        broken = result.ms > self.max_ms
        if broken and result.busy and result.ms < _MAX_SLOWDOWN * self.max_ms:
            return self._finding(
                result.ms, self._on_unknown == "reject", f"measured {result}", "it may be less"
            )
        return self._finding(result.ms, broken, f"measured {result}")

    def _unsure(self, estimate: LatencyEstimate, note: str) -> ConstraintResult:
        if estimate.unreliable_reason:
            broken = self._on_unknown == "reject"
            name = self._profile.card.name
            why = f"{name!r} cannot be trusted here, as {estimate.unreliable_reason}; {note}"
            if self._here is None and not self._mismatch:
                self._warn_once("range", f"A model's latency is unverified: {why}.")
        else:
            chance = estimate.chance_over(self.max_ms)
            broken = self._on_unknown == "reject" if self._risk is None else chance > self._risk
            why = f"a {chance:.0%} chance of being over; {note}"
            if self._risk is None and not broken and chance > 0.5 and self._is_news("risk"):
                _logger.warning(
                    "A model that is probably over %.4g ms was kept, as the profile cannot be "
                    "sure. Pass risk=0.5 to go by the prediction, or less to be stricter.",
                    self.max_ms,
                )
        return self._finding(estimate.ms, broken, self._describe(estimate), why)

    def _describe(self, estimate: LatencyEstimate) -> str:
        if math.isnan(estimate.ms):
            return "no predicted latency"
        if estimate.unreliable_reason:
            return f"predicted {estimate.ms:.3g} ms"
        low, high = estimate.interval(_SURE_LEVEL)
        return f"predicted {estimate.ms:.3g} ms ({low:.3g} to {high:.3g})"

    def _finding(
        self, ms: float, broken: bool, evidence: str, unverified: str = ""
    ) -> ConstraintResult:
        limit = f"the limit of {self.max_ms:.4g} ms"
        if unverified:
            verdict = (
                f"{'rejected' if broken else 'kept'} against {limit} (unverified: {unverified})"
            )
        else:
            verdict = f"{'over' if broken else 'within'} {limit}"
        return ConstraintResult(
            name=LATENCY,
            value=ms,
            limit=self.max_ms,
            broken=bool(broken),
            verified=not unverified,
            reason=f"{evidence}, {verdict}",
        )

    def _is_news(self, topic: str) -> bool:
        with self._lock:
            is_new = topic not in self._warned
            self._warned.add(topic)
        return is_new

    def _warn_once(self, topic: str, message: str) -> None:
        if self._is_news(topic):
            warnings.warn(message, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        """The arguments, with the profile as it has been improved."""
        return {
            "max_ms": self.max_ms,
            "device": self._profile,
            "risk": self._risk,
            "on_unknown": self._on_unknown,
            "measure": self._measure,
            "threads": self._wanted.threads,
            "precision": self._wanted.precision,
            "machine": self._here and self._here.machine,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_profile" in state:  # The first release pickled its attributes.
            state = {name.removeprefix("_"): value for name, value in state.items()}
            machine = state["here"] and state["here"].machine
            state |= {**vars(state["wanted"]), "device": state["profile"], "machine": machine}
        measure = state["measure"]
        if measure and state["machine"] != machine_name():
            # A worker on another machine must not take its own timings for the device's.
            measure = False
        wanted = TimingSettings(threads=state["threads"], precision=state["precision"])
        options = [state[name] for name in ("max_ms", "device", "risk", "on_unknown")]
        self._set_up(*options, measure, wanted)  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return f"LatencyConstraint(max_ms={self.max_ms!r}, device={self._base.card.name!r})"
