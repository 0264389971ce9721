"""Device profiles, which predict latency, and the ways in which a user names one."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np

from nas_surrogate._internal.checks import check_choice, check_record, read_as, wrong_field
from nas_surrogate._internal.columns import Floats, Table
from nas_surrogate.features.record import Features, Kind
from nas_surrogate.latency.cost_model import (
    DEGREES_OF_FREEDOM,
    MIN_NOISE,
    CostModel,
    amounts_in_row,
    amounts_of_work,
)
from nas_surrogate.latency.settings import PRECISIONS, TimingSettings
from nas_surrogate.latency.terms import CHANNEL_BLOCKS, DEFAULT_MS, Int8TermCounter, TermCounter
from nas_surrogate.names import count_of, find_name
from nas_surrogate.surrogates.base import Card, Surrogate, read_surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula

Precision = Literal["fp32", "int8"]

# A model is out of range if this much of its time is work that the timings did not cover.
_MAX_NOVEL_SHARE = 0.15
# A sum of costs holds this factor beyond its columns' ranges, which a few timings understate.
_RANGE_MARGIN = 2.0
# In the provenance of a profile made from a searched formula, which holds only within its ranges.
SEARCHED = "formula"
# In the provenance of a profile that no limit can use: its table's columns that one could.
USABLE = "model_columns"
# In the provenance of a profile that a limit has improved: a hash of the one that it began as, and
# the keys of the timings that it has learned from.
ORIGIN, TIMED = "first_profile", "timed_models"
_NOT_CALIBRATED = "it is not calibrated"


@dataclasses.dataclass(frozen=True)
class LatencyEstimate:
    """A prediction with its error distribution.

    Attributes:
        ms: The median, or NaN if the profile is undefined for the model.
        log_scale: The scale of Student's t distribution of the error in log ms.
        unreliable_reason: Why the profile cannot be trusted on this model, or an empty string.
        is_extrapolated: Whether that is only because the model's work goes beyond what was timed.
            The prediction is then still the best guess.
    """

    ms: float
    log_scale: float
    unreliable_reason: str
    is_extrapolated: bool = False

    @property
    def is_usable(self) -> bool:
        """Whether ``ms`` is better than no guess at all."""
        return self.is_extrapolated or not self.unreliable_reason

    def interval(self, level: float) -> tuple[float, float]:
        """The central interval that holds the latency with this probability."""
        from scipy.special import stdtrit  # Loading the catalog should not pay for scipy.

        half_width = self.log_scale * stdtrit(DEGREES_OF_FREEDOM, (1 + level) / 2)
        factor = math.exp(min(half_width, 700.0))
        return self.ms / factor, self.ms * factor

    def chance_over(self, max_ms: float) -> float:
        """The probability that the latency is over a limit."""
        from scipy.special import stdtr

        return float(stdtr(DEGREES_OF_FREEDOM, math.log(self.ms / max_ms) / self.log_scale))


class DeviceProfile(Surrogate):
    """Predicts the latency of models on one device. ``calibrate_device`` and ``load`` return one.

    Attributes:
        card: Its name, its held-out scores, its limits and its origin.
        settings: What its timings were made with.
    """

    kind = "device"

    def __init__(
        self,
        card: Card,
        model: CostModel,
        settings: TimingSettings,
        *,
        channel_block: int | None = None,
        unseen_kinds: tuple[str, ...] = (),
    ) -> None:
        self.card = card
        self.settings = settings
        self._model = model
        # Set only if the terms are those that a `TermCounter` counts.
        self._channel_block = channel_block
        self._unseen_kinds = unseen_kinds

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that ``predict`` reads."""
        return self._model.inputs

    def predict(self, table: Table) -> Floats:
        """The ms of each row, or NaN where undefined. ``columns`` makes a row from features."""
        predicted = self._model.parts(amounts_of_work(self._model.terms, table)).sum(axis=1)
        if not self._model.n_timings:
            warnings.warn(self._not_calibrated(), stacklevel=2)
            given = [name for name in self.card.ranges if name in table]
            if len(given) == len(self.card.ranges) and (n_out := (~self.in_range(table)).sum()):
                warnings.warn(
                    f"{n_out} of {len(predicted)} rows are outside the domain of "
                    f"{self.card.name!r}: see its card.ranges.",
                    stacklevel=2,
                )
        return predicted

    def predict_ms(self, features: Features, *, precision: Precision | None = None) -> float:
        """The latency of one model, or NaN where undefined. Warns if the model is out of range.

        Args:
            features: From ``extract_features``.
            precision: For the built-in profiles, which cover both. By default FP32.
        """
        return self._estimate_aloud(features, precision).ms

    def interval_ms(
        self, features: Features, *, level: float = 0.9, precision: Precision | None = None
    ) -> tuple[float, float]:
        """The range that a measurement falls in with probability ``level``.

        For a model that is out of range, or an uncalibrated formula, it is 0 to infinity.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, but got {level!r}.")
        estimate = self._estimate_aloud(features, precision)
        return (0.0, math.inf) if estimate.unreliable_reason else estimate.interval(level)

    def columns(self, features: Features, *, precision: str | None = None) -> dict[str, float]:
        """One row for ``predict``."""
        if not isinstance(features, Features):
            raise TypeError(
                f"features must be Features, but got a {type(features).__name__}. "
                "Call extract_features(model, input_shape) first."
            )
        if precision is not None:
            check_choice("precision", precision, PRECISIONS)
            if self.settings.precision not in (None, precision):
                raise ValueError(
                    f"{self.card.name!r} was timed in {self.settings.precision}, not {precision}. "
                    f"Calibrate with precision={precision!r}."
                )
        row = model_columns(features, self._channel_block, precision or self.settings.precision)
        for name in self.inputs:
            if name not in row and (column := model_column(name)) in row:
                row[name] = row[column]
        return row

    def _why_no_limit(self) -> str:
        """Why a limit cannot use this profile and what to do, or an empty string."""
        example = Features(params=0, macs=0, input_shape=(1, 1, 1))
        known = self.columns(example)
        missing = [name for name in self.inputs if name not in known and not model_column(name)]
        if not missing:
            return ""
        usable = [name for name in self.inputs if name not in missing]
        usable = [*filter(None, self.card.provenance.get(USABLE, "").split(", "))] or usable
        flags = " ".join(f"--term {shlex.quote(name)}" for name in usable)
        cure = (
            f"Calibrate again with {flags}, or terms={usable!r}."
            if usable
            else "Add a column such as macs, params or layers to the table, and fit on that."
        )
        return (
            f"{self.card.name!r} reads {', '.join(missing)}, which a model's features do not have, "
            f"so no limit can use it. {cure}"
        )

    def _estimate(self, features: Features, precision: str | None = None) -> LatencyEstimate:
        row = self.columns(features, precision=precision)
        ms = log_scale = math.nan
        reason = self._outside(features, row)
        if missing := [name for name in self.inputs if name not in row]:
            reason = reason or f"it reads {', '.join(missing[:3])}, which these features lack"
        else:
            [parts] = self._model.parts(amounts_in_row(self._model.terms, row)[None])
            ms, log_scale = float(parts.sum()), self._model.log_scale(parts)
            novel = self._model.novel_shares(parts)
            if math.isnan(ms):
                reason = reason or "it is undefined for this model"
            elif novel.sum() > _MAX_NOVEL_SHARE:
                term = self._model.terms[int(novel.argmax())]
                reason = reason or f"no timed model had so much of {term}"
        if not self._model.n_timings:
            reason = "; ".join(filter(None, [_NOT_CALIBRATED, reason]))
        is_extrapolated = bool(reason) and self._extends and math.isfinite(ms)
        if self._has_no_price(features):
            # Costs that were never timed mean nothing, unless no timed model came near this one.
            is_extrapolated = is_extrapolated and ms > self._model.ms_range[1]
        return LatencyEstimate(ms, log_scale, reason, is_extrapolated)

    def _has_no_price(self, features: Features) -> bool:
        """Whether some of the model's operators were not counted, or are of a kind never timed."""
        return bool(features.uncounted) or any(kind in features.work for kind in self._unseen_kinds)

    @property
    def _extends(self) -> bool:
        """Whether it is a calibrated sum of costs, which holds some way beyond its ranges."""
        return self._model.n_timings > 0 and SEARCHED not in self.card.provenance

    def _outside(self, features: Features, row: Mapping[str, float]) -> str:
        for kind in self._unseen_kinds:
            if kind in features.work:
                return f"no timed model had {kind} operators"
        if features.uncounted:
            return f"{', '.join(features.uncounted)} could not be counted"
        margin = _RANGE_MARGIN if self._extends else 1.0
        for name, (low, high) in self.card.ranges.items():
            if name in row and not low / margin <= row[name] <= high * margin:
                return f"{name} is {row[name]:g}, outside its range of {low:g} to {high:g}"
        return ""

    def _estimate_aloud(self, features: Features, precision: Precision | None) -> LatencyEstimate:
        estimate = self._estimate(features, precision)
        if not self._model.n_timings:
            warnings.warn(self._not_calibrated(), stacklevel=3)
        if reason := estimate.unreliable_reason.removeprefix(_NOT_CALIBRATED).removeprefix("; "):
            warnings.warn(
                f"This model is out of range for {self.card.name!r}: {reason}. Measure it, or "
                "calibrate on models like it.",
                stacklevel=3,
            )
        return estimate

    def _not_calibrated(self) -> str:
        return (
            f"{self.card.name!r} is not calibrated: it describes another device, and can be ten "
            f"times off on yours. Use calibrate_device(), with base={self.card.name!r} to keep "
            "this formula."
        )

    def __str__(self) -> str:
        return str(self._model)

    def __repr__(self) -> str:
        return (
            f"<DeviceProfile {self.card.name!r}: {self._model.n_timings} timings, {self.settings}>"
        )

    def _body(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self.settings),
            "channel_block": self._channel_block,
            "unseen_kinds": list(self._unseen_kinds),
            "sum": self._model.to_json(),
        }

    @classmethod
    def _from_body(cls, card: Card, body: Mapping[str, Any]) -> Self:
        check_record("model", body, required=("settings", "channel_block", "unseen_kinds", "sum"))
        block = body["channel_block"]
        if block is not None and (type(block) is not int or block not in CHANNEL_BLOCKS):
            raise wrong_field("channel_block", f"null or one of {CHANNEL_BLOCKS}", block)
        kinds = read_as(list[str], "unseen_kinds", body["unseen_kinds"])
        return cls(
            card,
            CostModel.from_json(body["sum"]),
            TimingSettings.from_json(body["settings"]),
            channel_block=block,
            unseen_kinds=tuple(check_choice("An unseen kind", k, get_args(Kind)) for k in kinds),
        )


def model_columns(
    features: Features, channel_block: int | None, precision: str | None
) -> dict[str, float]:
    """Every column that a profile can read from a model."""
    row = {"nn_total_params": float(features.params), **features.columns()}
    row.update(
        params=features.params,
        macs=row["true_macs"],
        flops=2 * row["true_macs"],
        layers=features.layers,
        fp32=float(precision != "int8"),
    )
    # Features that were typed in have MACs but no calls, and must not look like an empty model.
    if channel_block is not None and (features.calls or not features.macs):
        row.update(dict.fromkeys(DEFAULT_MS[precision or "fp32"], 0.0))
        counter = Int8TermCounter if precision == "int8" else TermCounter
        row.update(counter(channel_block).count(features.calls))
    return row


@functools.lru_cache(maxsize=1024)
def model_column(name: str) -> str | None:
    """The column of ``model_columns`` that a table's column stands for, however it is spelled."""
    if name.startswith("nn_"):
        return name
    known = model_columns(Features(params=0, macs=0, input_shape=(1, 1, 1)), None, None)
    count, unit = count_of(name) or (None, None)
    plain = {"true_macs": "macs", "nn_total_params": "params", "nn_flops": "flops"}
    return find_name(known, name) or (plain[count] if count and unit is None else None)


def scores(log_errors: Floats) -> dict[str, float]:
    """A card's scores, from the log errors of predictions for models that were not fitted on."""
    errors = np.abs(np.expm1(np.clip(-log_errors, -50, 50)))
    return {
        "held_out_median_error": round(float(np.median(errors)), 4),
        "held_out_within_10_percent": round(float(np.mean(errors <= 0.1)), 4),
        "held_out_within_20_percent": round(float(np.mean(errors <= 0.2)), 4),
    }


# A formula's card has no range of ms. The ranges of its inputs bound it instead.
_ANY_MS = (1e-9, 1e9)


def profile_from_formula(formula: Formula) -> DeviceProfile:
    """A profile whose one term is the formula, and whose error is the formula's held-out one.

    A formula that was never validated counts as not calibrated, so it decides no limit.
    """
    card = formula.card
    error_sd = card.scores.get("log_error_sd")
    n_rows = max(int(card.scores.get("n_rows", 1)), 1)
    # Student's t with this scale has that standard deviation.
    noise = 1.0 if error_sd is None else error_sd * math.sqrt(1 - 2 / DEGREES_OF_FREEDOM)
    noise = max(noise, MIN_NOISE)
    model = CostModel(
        terms=(formula._prediction,),
        costs=np.ones(1),
        max_shares=np.ones(1),
        root=np.full((1, 1), noise / math.sqrt(n_rows)),
        noise=noise,
        n_timings=0 if error_sd is None else n_rows,
        ms_range=_ANY_MS,
    )
    card = dataclasses.replace(card, provenance={**card.provenance, SEARCHED: card.name})
    return DeviceProfile(card, model, TimingSettings())


Device: TypeAlias = Surrogate | str | os.PathLike[str]

PHONES = ("23106rn0da", "redmi-note-9-pro", "sm-f926b", "sm-p613", "stk-l21")
BACKENDS = ("cpu", "gpu", "npu")

# Each name, and its file within the package.
PROFILES = {
    **{f"latency-{unit}": f"latency/published/latency-{unit}.json" for unit in BACKENDS},
    **{f"{p}-{unit}": f"latency/phones/{p}-{unit}.json" for p in PHONES for unit in BACKENDS},
}

_KINDS: dict[str, type[Surrogate]] = {c.kind: c for c in (DeviceProfile, Formula, GroupedFormula)}


def as_profile(device: Device) -> DeviceProfile:
    """The profile that a user means by a profile, a formula in ms, a path or a built-in name."""
    if isinstance(device, str) and device in PROFILES:
        device = Path(__file__).parents[1] / PROFILES[device]
    if isinstance(device, str | os.PathLike):
        path = os.path.expanduser(device)
        if not os.path.isfile(path):
            raise ValueError(
                f"{os.fspath(device)!r} is neither a file nor a built-in device. Make a profile "
                f"with `nas-surrogate calibrate`, or give one of: {', '.join(PROFILES)}."
            )
        device = read_surrogate(Path(path), _KINDS)
    if isinstance(device, DeviceProfile):
        return device
    if isinstance(device, Formula) and device.card.units == "ms":
        return profile_from_formula(device)
    if isinstance(device, GroupedFormula) and device.card.units == "ms":
        raise ValueError(
            f"{device.card.name!r} has a formula for each {device.column}, but a limit is for one. "
            f"Pass one of them, such as .formulas[{next(iter(device.formulas))!r}], or its file."
        )
    if isinstance(device, Surrogate):
        raise ValueError(
            f"{device.card.name!r} is a surrogate of {device.card.target}, not a device profile. "
            "Make one with calibrate_device or `nas-surrogate calibrate`."
        )
    raise TypeError(f"A device must be a profile, its path or a built-in name, but got {device!r}.")
