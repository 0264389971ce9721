"""A limit on latency: decided by a device profile where it is sure, and by measuring where not."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nas_surrogate._internal.checks import check_choice, check_limit
from nas_surrogate.features import Features
from nas_surrogate.features.record import Call, unpack_calls
from nas_surrogate.latency import fitting
from nas_surrogate.latency.profile import (
    ORIGIN,
    TIMED,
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
from nas_surrogate.limits.constraints import Constraint, ConstraintResult, Subject, worded
from nas_surrogate.logs.record import Record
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


@dataclass(eq=False, repr=False)
class LatencyConstraint(Constraint):
    """A limit on a model's latency on one device.

    A model that is surely under the limit passes, and one that is surely over is rejected. The
    rest are measured if the device is this machine or there is a timer, and each measurement
    improves the profile. Failing that, the prediction decides, and shows as unverified. A model
    that has no prediction either is rejected. It can be pickled, and shared between threads.

    Args:
        max_ms: The limit, for one run of the profile's batch size.
        device: A profile from ``calibrate_device``, its file, or a built-in name.
        risk: For a model in range that is too close to call and cannot be measured: the greatest
            chance of being over the limit at which it still passes. By default 0.5.
        on_unknown: ``"keep"`` passes a model that can be neither predicted nor measured.
            ``"reject"`` is stricter than the default: it also rejects an unmeasured model that is
            out of range or, without ``risk``, too close to call.
        measure: Whether to measure on this machine. By default, if the profile was made on it.
        threads: The threads that the limit is for. By default the profile's.
        precision: The precision that the limit is for. By default the profile's, or FP32.
        timer: Measures in place of ONNX Runtime, as for ``calibrate_device``.

    Example:
        >>> LatencyConstraint(20.0, "sm-f926b-gpu", risk=0.2)
        LatencyConstraint(max_ms=20.0, device='sm-f926b-gpu')
    """

    max_ms: float
    device: Device
    _: KW_ONLY
    risk: float | None = None
    on_unknown: Literal["keep", "reject"] | None = None
    measure: bool | None = None
    threads: int | None = None
    precision: Precision | None = None
    timer: Timer | None = None

    _cost_rank = 2

    def __post_init__(self) -> None:
        check_limit("max_ms", self.max_ms)
        self.max_ms, risk = float(self.max_ms), self.risk
        if risk is not None and not (isinstance(risk, numbers.Real) and 0 < risk < 1):
            raise ValueError(f"risk must be between 0 and 1, such as 0.1, but got {risk!r}.")
        if self.measure not in (None, True, False):
            raise TypeError(f"measure must be True, False or None, but got {self.measure!r}.")
        if self.on_unknown is not None:
            check_choice("on_unknown", self.on_unknown, ("keep", "reject"))
        check_timer(self.timer)
        if self.timer is not None and self.measure is False:
            raise ValueError("With measure=False the timer would never be called. Drop one.")
        cautions = self._set_up()
        if self._mismatch and self._here is None and self.on_unknown != "keep":
            raise ValueError(
                f"This limit could check no model. {cautions[-1]} Or pass a timer, measure=True "
                "if this machine is the device, or on_unknown='keep'."
            )
        for caution in cautions:
            warnings.warn(caution, stacklevel=3)

    def _set_up(self) -> list[str]:
        """Derive the rest from the arguments, and return any cautions."""
        self._wanted = TimingSettings(threads=self.threads, precision=self.precision)
        self._base = self._profile = as_profile(self.device)
        if refusal := self._base._why_no_limit():
            raise ValueError(refusal)
        self._timed: dict[str, tuple[Features, Measurement]] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        cautions = list(self._find_device())
        self._key = f"{LATENCY}@{self._device_hash}"
        return cautions

    @property
    def profile(self) -> DeviceProfile:
        """The profile, improved by the measurements so far. Save it to keep them."""
        return self._profile

    def _find_device(self) -> Iterator[str]:
        """Decide whether to measure here and whether the profile applies. Yield any cautions."""
        made, name = self._base.settings, self._base.card.name
        is_ours = made.machine is not None and (made.runtime or "").startswith("onnxruntime")
        self._here: TimingSettings | None = None
        is_local = is_ours and made.machine == machine_name(made.provider)
        how: dict[str, Any] = {
            "threads": self._wanted.threads or made.threads or 1,
            "batch_size": made.batch_size or 1,
            "precision": self.precision or made.precision or "fp32",
        }
        if self.timer is not None:
            self._here = TimingSettings(provider=TIMER, **how)
            # A profile is taken to be of the timer's device, unless we made it without the timer.
            made = made if is_local else replace(made, provider=None)
        elif self.measure or (self.measure is None and is_local):
            try:
                provider = (made.provider if is_ours else None) or CPU
                self._here = TimingSettings.here(provider=provider, **how)
            except (ImportError, ValueError) as error:
                if self.measure:
                    raise
                yield f"Latency will be predicted but not measured: {error}"
        elif self.measure is None and is_ours:
            yield (
                f"{name!r} was made on {made.machine}, but this is {machine_name(made.provider)}, "
                "so nothing will be measured. Pass measure=False if that is the device, or "
                "calibrate here."
            )
        wanted = self._here or self._wanted
        if differences := made.differences(wanted):
            yield f"{name!r} was timed with {'; '.join(differences)}. Calibrate again."
        # Another release of the runtime moves costs a little, which measurements then correct.
        self._mismatch = "; ".join(replace(made, runtime=None).differences(wanted))
        if not self._base._model.n_timings:
            self._mismatch = "another device"
            yield self._base._not_calibrated()
        # It is alike in every process, and as the profile learns.
        if self.timer is None and (known := self._here or made).machine:
            self._device_hash = _hash(replace(known, runtime=None))[:8]
        else:  # Only their profiles tell one timer's device, or one remote device, from another.
            self._device_hash = _hash(self._origin(), how["threads"], how["precision"])[:8]

    def _origin(self) -> str:
        model = self._base._model
        first = _hash(list(map(str, model.terms)), model.costs.tolist())
        return self._base.card.provenance.get(ORIGIN, first)

    def _check(self, subject: Subject) -> Iterator[ConstraintResult]:
        if subject.stored is not None:
            yield self._from_record(subject.features, subject.stored)
        elif self._here is not None:
            yield self._timing_if_needed(subject, self._here)
        else:
            estimate = self._estimate(subject.features)
            is_gated = subject.model is not None and subject.timing != "never"
            if estimate.unreliable_reason and is_gated and not self._mismatch:
                self._warn_once(
                    "range", f"A model's latency is unverified: {self._doubt(estimate)}."
                )
            yield self._by_prediction(estimate)

    def _timing_if_needed(self, subject: Subject, here: TimingSettings) -> ConstraintResult:
        features, model, timing = subject.features, subject.model, subject.timing
        self._learn_from(subject.measured(), here)
        key = "" if model is None else self._timing_key(features, model)
        if key in self._timed and not (self._timed[key][1].busy and timing == "always"):
            return self._measured(key, *self._timed[key])
        if model is not None and timing != "never" and self.timer is None:
            pace.sample()  # The more often, the better a measurement can tell a slow spell.
        estimate = self._estimate(features)
        is_wanted = timing == "always" or not self._is_sure(estimate)
        if is_wanted and timing == "never":
            # The gate will time it, so only a prediction that is over counts against it.
            return self._predicted(estimate, self._is_over(estimate), "it was not timed")
        if model is None or not is_wanted:
            return self._by_prediction(estimate)
        if timing == "later":
            now = functools.partial(self._timing_if_needed, replace(subject, timing="unsure"), here)
            return replace(self._predicted(estimate, False, "it was not timed"), settle=now)
        try:
            return self._measured(key, features, self._time(key, features, model, here))
        except ValueError as error:
            self._warn_once("measure", f"{error} Such models are judged without measuring.")
            cause = str(error).partition(". ")[0]
            return self._by_prediction(estimate, f"it could not be measured: {cause}")

    def _from_record(self, features: Features, record: Record) -> ConstraintResult:
        estimate, figure = self._estimate(features), record.figure(self._key)
        if figure is not None and figure.error == 0:
            return self._measured(None, features, Measurement._of_one(figure.value, self._wanted))
        if figure is not None and self._key in record.figures:
            doubt = "" if figure.error else "the model was out of its range"
            estimate = LatencyEstimate(figure.value, figure.error or math.nan, doubt, True)
        elif figure is not None and math.isnan(estimate.ms):
            doubt = "the study does not say which device this figure is for"
            estimate = LatencyEstimate(figure.value, math.nan, doubt, True)
        return self._by_prediction(estimate)

    def _is_over(self, estimate: LatencyEstimate) -> bool:
        return estimate.is_usable and estimate.ms > self.max_ms

    def _is_sure(self, estimate: LatencyEstimate) -> bool:
        if estimate.unreliable_reason:
            return False
        low, high = estimate.interval(_SURE_LEVEL)
        return high <= self.max_ms or low > self.max_ms

    def _by_prediction(self, estimate: LatencyEstimate, failure: str = "") -> ConstraintResult:
        if self._is_sure(estimate):
            return self._predicted(estimate, estimate.ms > self.max_ms)
        broken, doubt = self._rejects(estimate), self._doubt(estimate, failure)
        if broken and not estimate.is_usable:
            how = "give the limit a model that it can time" if self._here else "give a timer"
            doubt += f"; calibrate on models like it, {how}, or pass on_unknown='keep'"
        return self._predicted(estimate, broken, doubt)

    def _doubt(self, estimate: LatencyEstimate, failure: str = "") -> str:
        """Why the prediction settles nothing, and why the model was not measured instead."""
        note = failure or "the model was not at hand to measure"
        note = note if self._here else "the device is remote or measuring is off"
        if reason := estimate.unreliable_reason:
            return f"{self._profile.card.name!r} cannot be trusted here, as {reason}; {note}"
        return f"a {estimate.chance_over(self.max_ms):.0%} chance of being over; {note}"

    def _rejects(self, estimate: LatencyEstimate) -> bool:
        """The verdict of a prediction that is not sure."""
        if self.risk is not None and not estimate.unreliable_reason:
            return estimate.chance_over(self.max_ms) > self.risk
        if not estimate.is_usable:
            return self.on_unknown != "keep"
        return self.on_unknown == "reject" or self._is_over(estimate)

    def _estimate(self, features: Features) -> LatencyEstimate:
        profile = self._profile
        estimate = profile._estimate(
            features, None if profile.settings.precision else self.precision
        )
        if profile is self._base and self._mismatch:
            reason = f"it was timed with {self._mismatch}"
            reason = reason if profile._model.n_timings else estimate.unreliable_reason
            return LatencyEstimate(estimate.ms, estimate.log_scale, reason)
        if estimate.ms <= self.max_ms and profile._has_no_price(features):
            # Work that has no price can only add to it, so this shows nothing.
            return replace(estimate, is_extrapolated=False)
        return estimate

    def _timing_key(self, features: Features, model: nn.Module) -> str:
        """Names the model and how it would be timed, alike in every process."""
        # Features leave out a few things that cost time, such as the size of a pooling window.
        layers = _IMMATERIAL.sub("", repr(model))
        return (
            f"{self._device_hash}_{_hash(self._here, features.input_shape, features.calls, layers)}"
        )

    def _learn_from(self, records: Sequence[Record], here: TimingSettings) -> None:
        """Take in what other workers and earlier runs timed on this device."""
        new = {}
        for record in records:
            for key, ms in record.timings.items():
                if (
                    key.startswith(self._device_hash)
                    and key not in self._timed
                    and 0 < ms < math.inf
                ):
                    calls: tuple[Call, ...] = ()
                    with suppress(ValueError):  # The timing still holds for its own model.
                        calls = unpack_calls(record.timed_calls)
                    features = Features(params=0, macs=0, calls=calls)
                    new[key] = features, Measurement._of_one(ms, here)
        if new:
            self._remember(new, here)

    def _time(
        self, key: str, features: Features, model: nn.Module, here: TimingSettings
    ) -> Measurement:
        from nas_surrogate.features.counting import CountedModel
        from nas_surrogate.latency.measure import measure

        subject = CountedModel.of(model, features.input_shape, batch_size=here.batch_size)
        result = self._steadied(functools.partial(measure, subject, here, self.timer))
        if result.busy:
            self._warn_once("busy", "The machine is busy, so measured latencies may be too high.")
        self._remember({key: (features, result)}, here)
        return result

    def _steadied(self, time: Callable[[], Measurement]) -> Measurement:
        result = time()
        if is_doubtful(result) and self.max_ms < result.ms < _MAX_SLOWDOWN * self.max_ms:
            result = min(result, time(), key=lambda one: one.ms)
        # A drifting clock would otherwise give one model a verdict that its twin does not get.
        slowdown = pace.slowdown(result._pace) if result.settings.provider == CPU else 1.0
        return replace(result, ms=result.ms / slowdown)

    def _at(self, precision: str) -> LatencyConstraint:
        """The same limit, on a file of this precision."""
        state = self.__getstate__() | {"precision": precision}
        if self.timer is not None and self._here and self._here.precision != precision:
            state |= {"timer": None, "measure": False}  # It would time another kind of file.
        limit = object.__new__(LatencyConstraint)
        limit.__setstate__(state)
        return limit

    def _remember(
        self, new: Mapping[str, tuple[Features, Measurement]], here: TimingSettings
    ) -> None:
        """Fit all measurements again from the first profile, so that their order is immaterial."""
        with self._lock:
            self._timed.update(new)
            base = self._base
            is_update = base._channel_block is not None and not self._mismatch
            # A profile that was saved or pickled during this search has learned from some already.
            old = set(base.card.provenance.get(TIMED, "").split() if is_update else ())
            calm = {
                key: (features, one.ms)
                for key, (features, one) in sorted(self._timed.items())
                if features.calls and key not in old and not is_doubtful(one)
            }
            if len(calm) < (1 if is_update else _MIN_FRESH_TIMINGS):
                return
            timed, ms = zip(*calm.values(), strict=True)
            name, start = (base.card.name, base) if is_update else ("calibrated", None)
            profile = fitting.fit_models(timed, np.array(ms), here, name, start)
            notes = {ORIGIN: self._origin(), TIMED: " ".join(sorted({*old, *calm}))}
            provenance = {**profile.card.provenance, **notes}
            profile.card = replace(profile.card, provenance=provenance)
            self._profile = profile

    def _measured(
        self, key: str | None, features: Features, result: Measurement
    ) -> ConstraintResult:
        broken, doubt = result.ms > self.max_ms, ""
        if broken and result.busy and result.ms < _MAX_SLOWDOWN * self.max_ms:
            estimate = self._estimate(features)
            broken = bool(estimate.unreliable_reason) or self._rejects(estimate)
            doubt = "it may be less"
        found = worded(self._key, f"measured {result}", result.ms, self.max_ms, broken, doubt)
        error, timing_key = None if doubt else 0.0, None if result.busy else key
        return replace(found, source="measured", error=error, timing_key=timing_key)

    def _predicted(
        self, estimate: LatencyEstimate, broken: bool, doubt: str = ""
    ) -> ConstraintResult:
        evidence = f"predicted {estimate.ms:.3g} ms"
        if math.isnan(estimate.ms):
            evidence = "no predicted latency"
        elif not estimate.unreliable_reason:
            evidence += " ({:.3g} to {:.3g})".format(*estimate.interval(_SURE_LEVEL))
        return replace(
            worded(self._key, evidence, estimate.ms, self.max_ms, broken, doubt),
            source="predicted" if estimate.is_usable else "unknown",
            error=None if estimate.unreliable_reason else estimate.log_scale,
        )

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            is_new = topic not in self._warned
            self._warned.add(topic)
        if is_new:
            warnings.warn(message, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        """The arguments, with the profile as it has been improved, and what it measures on."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        where = {name: getattr(self._here, name, None) for name in ("machine", "provider")}
        return {**arguments, **where, "device": self._profile, "version": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_profile" in state:  # The first release pickled its attributes.
            state = {name.removeprefix("_"): value for name, value in state.items()}
            machine = state["here"] and state["here"].machine
            state |= {**vars(state["wanted"]), "device": state["profile"], "machine": machine}
        vars(self).update({field.name: state.get(field.name) for field in fields(self)})
        if "version" not in state and self.on_unknown == "keep":
            self.on_unknown = None  # That was the default, so no sign that the user wanted it.
        if self.measure and state["machine"] != machine_name(state.get("provider")):
            # A worker on another machine must not take its own timings for the device's.
            self.measure = False
        self._set_up()

    def __repr__(self) -> str:
        return f"LatencyConstraint(max_ms={self.max_ms!r}, device={self._base.card.name!r})"


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
