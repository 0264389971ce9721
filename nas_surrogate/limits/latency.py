"""A limit on latency: decided by a device profile where it is sure, and by measuring where not."""

from __future__ import annotations

import dataclasses
import hashlib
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
from nas_surrogate.latency.settings import (
    CPU,
    TIMER,
    Timer,
    TimingSettings,
    check_timer,
    machine_name,
)
from nas_surrogate.latency.timing import Measurement, is_doubtful, pace
from nas_surrogate.limits.constraints import CheckOptions, Constraint, ConstraintResult
from nas_surrogate.names import LATENCY

if TYPE_CHECKING:
    from torch import nn

# The profile decides alone when the limit lies outside the interval of this probability.
_SURE_LEVEL = 0.98
# A profile that is fitted from nothing needs this many measurements before it decides any model.
_MIN_FRESH_TIMINGS = 8
# A disturbance can double a timing, but hardly more.
_MAX_SLOWDOWN = 2.0
# Dropout does nothing at inference, and an object's address differs from process to process.
_IMMATERIAL = re.compile(r"(?<=\(p=)[\d.e-]+(?=, inplace=)| at 0x[\da-fA-F]+")
_REMOTE = "the device is remote or measuring is off"


class LatencyConstraint(Constraint):
    """A limit on a model's latency on one device.

    A model that is surely under the limit passes, and one that is surely over is rejected. The
    rest are measured if the device is this machine or there is a timer, and each measurement
    improves the profile. Failing that, the prediction decides, and shows as unverified.
    It can be pickled, and shared between threads.

    Args:
        max_ms: The limit, for one run of the profile's batch size.
        device: A profile from ``calibrate_device``, its file, or a built-in name.
        risk: For a model in range that is too close to call and cannot be measured: the greatest
            chance of being over the limit at which it still passes. By default 0.5.
        on_unknown: What becomes of a model that can be neither predicted nor measured. With
            ``"reject"`` and no ``risk``, every model that is not surely under the limit is out.
        measure: Whether to measure on this machine. By default, if the profile was made on it.
        threads: The threads that the limit is for. By default the profile's.
        precision: The precision that the limit is for. By default the profile's, or FP32.
        timer: Measures in place of ONNX Runtime, as for ``calibrate_device``.

    Example:
        >>> LatencyConstraint(20.0, "sm-f926b-gpu", risk=0.2)
        LatencyConstraint(max_ms=20.0, device='sm-f926b-gpu')
    """

    _cost_rank = 2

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
        timer: Timer | None = None,
    ) -> None:
        check_limit("max_ms", max_ms)
        if risk is not None and not (isinstance(risk, numbers.Real) and 0 < risk < 1):
            raise ValueError(f"risk must be between 0 and 1, such as 0.1, but got {risk!r}.")
        if measure not in (None, True, False):
            raise TypeError(f"measure must be True, False or None, but got {measure!r}.")
        check_choice("on_unknown", on_unknown, ("keep", "reject"))
        wanted = TimingSettings(threads=threads, precision=precision)
        check_timer(timer)
        if timer is not None and measure is False:
            raise ValueError("With measure=False the timer would never be called. Drop one.")
        profile = as_profile(device)
        if refusal := profile._why_no_limit():
            raise ValueError(refusal)
        for caution in self._set_up(max_ms, profile, risk, on_unknown, timer, measure, wanted):
            warnings.warn(caution, stacklevel=2)

    def _set_up(
        self,
        max_ms: float,
        profile: DeviceProfile,
        risk: float | None,
        on_unknown: str,
        timer: Timer | None,
        measure: bool | None,
        wanted: TimingSettings,
    ) -> list[str]:
        self.max_ms = float(max_ms)
        self._base = self._profile = profile
        self._risk = risk
        self._on_unknown = on_unknown
        self._timer = timer
        self._measure = measure
        self._wanted = wanted
        self._timed: dict[str, tuple[Features, Measurement]] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        return list(self._find_device())

    @property
    def profile(self) -> DeviceProfile:
        """The profile, improved by the measurements so far. Save it to keep them."""
        return self._profile

    def _find_device(self) -> Iterator[str]:
        """Decide whether to measure here and whether the profile applies. Yield any cautions."""
        made, name = self._base.settings, self._base.card.name
        is_ours = made.machine is not None and (made.runtime or "").startswith("onnxruntime")
        self._here: TimingSettings | None = None
        is_local = is_ours and made.machine == machine_name()
        how: dict[str, Any] = {
            "threads": self._wanted.threads or made.threads or 1,
            "batch_size": made.batch_size or 1,
            "precision": self._wanted.precision or made.precision or "fp32",
        }
        if self._timer is not None:
            self._here = TimingSettings(provider=TIMER, **how)
            # A profile is taken to be of the timer's device, unless we made it without the timer.
            made = made if is_local else dataclasses.replace(made, provider=None)
        elif self._measure or (self._measure is None and is_local):
            try:
                provider = (made.provider if is_ours else None) or CPU
                self._here = TimingSettings.here(provider=provider, **how)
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

    def _check(
        self, features: Features, model: nn.Module | None, options: CheckOptions
    ) -> list[ConstraintResult]:
        key = None if model is None else self._timing_key(features, model)
        if key is not None and (known := self._recall(key, features, options)):
            return [self._measured(key, features, known)]
        may_time = model is not None and options.timing != "never"
        if may_time and self._here is not None and self._timer is None:
            pace.sample()  # The more often, the better a measurement can tell a slow spell.
        estimate = self._estimate(features)
        sure = None
        if not estimate.unreliable_reason:
            low, high = estimate.interval(_SURE_LEVEL)
            if high <= self.max_ms or low > self.max_ms:
                sure = self._finding(estimate.ms, low > self.max_ms, self._describe(estimate))
        note = "the model was not at hand to measure" if self._here else _REMOTE
        if may_time and key and model is not None and (not sure or options.timing == "always"):
            try:
                return [self._measured(key, features, self._time(key, features, model))]
            except ValueError as error:
                note = f"it could not be measured: {str(error).partition('. ')[0]}"
                self._warn_once("measure", f"{error} Such models are judged without measuring.")
        if sure:
            return [sure]
        if estimate.unreliable_reason:
            name = self._profile.card.name
            why = f"{name!r} cannot be trusted here, as {estimate.unreliable_reason}; {note}"
            if may_time and self._here is None and not self._mismatch:
                self._warn_once("range", f"A model's latency is unverified: {why}.")
        else:
            why = f"a {estimate.chance_over(self.max_ms):.0%} chance of being over; {note}"
        return [self._finding(estimate.ms, self._rejects(estimate), self._describe(estimate), why)]

    def _rejects(self, estimate: LatencyEstimate) -> bool:
        """The verdict of a prediction that is not sure."""
        if self._risk is not None and not estimate.unreliable_reason:
            return estimate.chance_over(self.max_ms) > self._risk
        is_usable = estimate.is_extrapolated or not estimate.unreliable_reason
        return self._on_unknown == "reject" or (is_usable and estimate.ms > self.max_ms)

    def _estimate(self, features: Features) -> LatencyEstimate:
        profile = self._profile
        if profile is self._base and self._mismatch:
            estimate = profile._estimate(
                features, None if profile.settings.precision else self._wanted.precision
            )
            reason = estimate.unreliable_reason or f"it was timed with {self._mismatch}"
            return LatencyEstimate(estimate.ms, estimate.log_scale, reason)
        return profile._estimate(features, self._wanted.precision)

    def _timing_key(self, features: Features, model: nn.Module) -> str | None:
        """Names the model and how it would be timed, alike in every process."""
        if self._here is None:
            return None
        # Features leave out a few things that cost time, such as the size of a pooling window.
        layers = _IMMATERIAL.sub("", repr(model))
        # Only their profiles tell one timer's device from another's.
        device = None if self._timer is None else self._base._model.costs.tolist()
        text = repr((self._here, device, features.input_shape, features.calls, layers))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _recall(self, key: str, features: Features, options: CheckOptions) -> Measurement | None:
        if key not in self._timed and key in options.measured and self._here is not None:
            ms = options.measured[key]
            self._remember(key, features, Measurement._of_one(ms, self._here))
        known = self._timed[key][1] if key in self._timed else None
        return None if known and known.busy and options.timing == "always" else known

    def _time(self, key: str, features: Features, model: nn.Module) -> Measurement:
        from nas_surrogate.latency.export import CountedModel
        from nas_surrogate.latency.measure import measure

        assert self._here is not None
        subject = CountedModel.of(model, features.input_shape, batch_size=self._here.batch_size)
        result = measure(subject, self._here, self._timer)
        if is_doubtful(result) and self.max_ms < result.ms < _MAX_SLOWDOWN * self.max_ms:
            result = min(result, measure(subject, self._here, self._timer), key=lambda one: one.ms)
        # A drifting clock would otherwise give one model a verdict that its twin does not get.
        slowdown = pace.slowdown(result._pace) if self._here.provider == CPU else 1.0
        result = dataclasses.replace(result, ms=result.ms / slowdown)
        if result.busy:
            self._warn_once("busy", "The machine is busy, so measured latencies may be too high.")
        self._remember(key, features, result)
        return result

    def _remember(self, key: str, features: Features, result: Measurement) -> None:
        """Fit all measurements again from the first profile, so that their order is immaterial."""
        with self._lock:
            self._timed[key] = features, result
            calm = [
                (f, one.ms) for f, one in self._timed.values() if f.calls and not is_doubtful(one)
            ]
            timed, ms = [pair[0] for pair in calm], np.array([pair[1] for pair in calm])
            base, here = self._base, result.settings
            if calm and base._channel_block is not None and not self._mismatch:
                table = fitting.as_table(timed, base._channel_block, here.precision)
                self._profile = fitting.update(base, table, ms, here, base.card.name, timed)
            elif len(calm) >= _MIN_FRESH_TIMINGS:
                self._profile = fitting.fit_operators(timed, ms, here, "calibrated")

    def _measured(self, key: str, features: Features, result: Measurement) -> ConstraintResult:
        broken, unverified = result.ms > self.max_ms, ""
        if broken and result.busy and result.ms < _MAX_SLOWDOWN * self.max_ms:
            estimate = self._estimate(features)
            broken = bool(estimate.unreliable_reason) or self._rejects(estimate)
            unverified = "it may be less"
        finding = self._finding(result.ms, broken, f"measured {result}", unverified)
        return dataclasses.replace(finding, timing_key=None if result.busy else key)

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

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            is_new = topic not in self._warned
            self._warned.add(topic)
        if is_new:
            warnings.warn(message, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        """The arguments, with the profile as it has been improved."""
        return {
            "max_ms": self.max_ms,
            "device": self._profile,
            "risk": self._risk,
            "on_unknown": self._on_unknown,
            "timer": self._timer,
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
            state["timer"] = None
        measure = state["measure"]
        if measure and state["machine"] != machine_name():
            # A worker on another machine must not take its own timings for the device's.
            measure = False
        wanted = TimingSettings(threads=state["threads"], precision=state["precision"])
        options = [state[name] for name in ("max_ms", "device", "risk", "on_unknown", "timer")]
        self._set_up(*options, measure, wanted)  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return f"LatencyConstraint(max_ms={self.max_ms!r}, device={self._base.card.name!r})"
