"""From timings to a profile: on operator terms, on a table's columns, or on another profile."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from nas_surrogate._internal.columns import Floats, Table, read_columns
from nas_surrogate.features import Features
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.latency.cost_model import CostFit, CostModel, Terms, amounts_of_work, fit_costs
from nas_surrogate.latency.profile import ORIGIN, TIMED, DeviceProfile, model_columns, scores
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.latency.terms import CHANNEL_BLOCKS, DEFAULT_MS, GROUP_OF
from nas_surrogate.surrogates.base import Card

MIN_TIMINGS = 3

# All of these are standard deviations of log costs. The timings choose among the spreads.
_SCALE_SD = 3.0
_OPERATOR_SPREADS = (0.25, 0.6, 1.5)
_COLUMN_SPREADS = (1.0, 2.0)
# How far a device may have moved since a profile was made: as a whole, and term by term.
_DRIFTS = (
    (0.02, 0.0),
    (0.1, 0.1),
    (0.5, 0.0),
    (0.5, 0.4),
    (_SCALE_SD, 0.0),
    (_SCALE_SD, 1.0),
)
# The error expected of a new fit, which counts as much as two timings.
_OPERATOR_NOISE, _COLUMN_NOISE, _NOISE_WEIGHT = 0.05, 0.1, 2.0
_DESIGN_NOISE = 0.03
# An old profile's error counts as at most this many timings, as new models may be another kind.
_MAX_NOISE_WEIGHT = 8
# Work that is nothing like a convolutional network's, by the kinds that would show it was timed.
_DISTINCT_KINDS = (("attention", "matmul"), ("recurrent",))


def fit_models(
    features: Sequence[Features],
    ms: Floats,
    settings: TimingSettings,
    name: str,
    base: DeviceProfile | None = None,
) -> DeviceProfile:
    """Correct the base, or else price every operator term, starting from the default costs."""
    if base is not None and features:
        if base._channel_block is not None and base.settings.precision != settings.precision:
            raise ValueError(
                f"{base.card.name!r} was timed in {base.settings.precision}, whose kernels are not "
                f"those of {settings.precision}. Use that precision, or leave out base."
            )
        table = as_table(features, base._channel_block, settings.precision)
        return update(base, table, ms, settings, name, features)
    _check_enough(len(ms))
    if any(one.macs and not one.calls for one in features):
        raise ValueError(
            "These Features list no operator calls. Get them from extract_features, or fit a "
            "table of counts with calibrate_device(timings=table)."
        )
    terms, defaults, shape = _operator_prior(settings.precision)
    covariances = [_SCALE_SD**2 + spread**2 * shape for spread in _OPERATOR_SPREADS]
    fits = {}
    for block in CHANNEL_BLOCKS:
        amounts = amounts_of_work(terms, as_table(features, block, settings.precision))
        fits[block] = _fit_afresh(terms, amounts, ms, defaults, covariances, _OPERATOR_NOISE)
    block, fit = max(fits.items(), key=lambda pair: pair[1].evidence)
    unseen = _still_unseen([kind for kinds in _DISTINCT_KINDS for kind in kinds], features)
    card = _card(name, fit, {})
    return DeviceProfile(card, fit.model, settings, channel_block=block, unseen_kinds=unseen)


def most_telling(features: Sequence[Features], precision: str | None, n_models: int) -> list[int]:
    """The places of the models to time, each the one that leaves the least doubt about them all.

    This is a greedy I-optimal design, under the prior that :func:`fit_models` starts from.
    """
    if len(features) <= n_models:
        return list(range(len(features)))
    terms, defaults, shape = _operator_prior(precision)
    # One factor for each block size, since the device's is not known yet.
    factors = []
    for block in CHANNEL_BLOCKS:
        parts = defaults * amounts_of_work(terms, as_table(features, block, precision))
        factors.append(parts / parts.sum(axis=1, keepdims=True))
    prior = _SCALE_SD**2 + _OPERATOR_SPREADS[1] ** 2 * shape
    covariances = [prior.copy() for _ in factors]
    chosen: list[int] = []
    for _ in range(n_models):
        gains, updates = np.zeros(len(features)), []
        for shares, covariance in zip(factors, covariances, strict=True):
            pulls = shares @ covariance
            pulls /= np.sqrt((pulls * shares).sum(axis=1, keepdims=True) + _DESIGN_NOISE**2)
            gains += ((pulls @ (shares.T @ shares)) * pulls).sum(axis=1)
            updates.append(pulls)
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        for covariance, pulls in zip(covariances, updates, strict=True):
            covariance -= np.outer(pulls[best], pulls[best])
    return chosen


def fit_table(
    table: Table, ms: Floats, terms: Sequence[Expression], settings: TimingSettings, name: str
) -> DeviceProfile:
    """Price a constant and the given terms, starting from equal shares of the time."""
    _check_enough(len(ms))
    terms = tuple(dict.fromkeys([Expression((1.0,)), *terms]))
    amounts = amounts_of_work(terms, table)
    for term, column in zip(terms, amounts.T, strict=True):
        if not (column >= 0).all():
            row = int(np.argmin(column >= 0))
            raise ValueError(
                f"A term is an amount of work, from 0 up, but {term} is {column[row]:g} for "
                f"timing {row + 1}. Correct that row, or choose other terms."
            )
    is_used = np.asarray(amounts.any(axis=0))
    ranges = _ranges(table, [name for term in terms for name in term.inputs])
    terms = tuple(term for term, used in zip(terms, is_used, strict=True) if used)
    amounts = amounts[:, is_used]
    equal_shares = 1 / (amounts / ms[:, None]).mean(axis=0)
    covariances = [_SCALE_SD**2 + spread**2 * np.eye(len(terms)) for spread in _COLUMN_SPREADS]
    fit = _fit_afresh(terms, amounts, ms, equal_shares, covariances, _COLUMN_NOISE)
    return DeviceProfile(_card(name, fit, ranges), fit.model, settings)


def update(
    base: DeviceProfile,
    table: Table,
    ms: Floats,
    settings: TimingSettings,
    name: str,
    features: Sequence[Features] = (),
) -> DeviceProfile:
    """Correct a profile with new timings. Rows on which it is undefined are left out.

    Args:
        base: A profile or a published formula. It is left as it was.
        table: The columns that it reads, with a row per timing.
        ms: The timings.
        settings: What they were made with.
        name: The new profile's name.
        features: The timed models, if known.
    """
    old = base._model
    amounts = amounts_of_work(old.terms, table)
    is_defined = np.isfinite(old.parts(amounts).sum(axis=1))
    amounts, ms = amounts[is_defined], ms[is_defined]
    if len(ms) < (1 if old.n_timings else MIN_TIMINGS):
        raise ValueError(
            f"{base.card.name!r} is defined for {len(ms)} of the {len(is_defined)} timed models, "
            f"which is too few. {' '.join(base.card.limits)} Time other models, or leave out base."
        )
    fit = (_move if old.n_timings else _recalibrate)(old, amounts, ms)
    ranges = dict(base.card.ranges)
    timed = _ranges(table, [column for column in ranges if column in table], is_defined)
    for column, (low, high) in timed.items():
        # A published formula is only known to fit this device where it has been timed.
        old_low, old_high = ranges[column] if old.n_timings else (low, high)
        ranges[column] = (min(low, old_low), max(high, old_high))
    card = _card(name, fit, ranges)
    # The timings may be another device's.
    origin = {key: text for key, text in base.card.provenance.items() if key not in (ORIGIN, TIMED)}
    origin.setdefault("base", base.card.name)
    return DeviceProfile(
        dataclasses.replace(card, provenance={**origin, **card.provenance}),
        fit.model,
        settings,
        channel_block=base._channel_block,
        unseen_kinds=_still_unseen(base._unseen_kinds, features),
    )


def as_table(
    features: Sequence[Features], channel_block: int | None, precision: str | None
) -> dict[str, Floats]:
    """The models' columns, with NaN for those that one lacks, as a perceptron does a height."""
    rows = [model_columns(one, channel_block, precision) for one in features]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, np.nan) for row in rows], dtype=float) for name in names}


def _operator_prior(precision: str | None) -> tuple[Terms, Floats, Floats]:
    """The terms, their default costs, and the shape of the covariance of the log costs."""
    default_ms = DEFAULT_MS[precision or "fp32"]
    groups = np.array([GROUP_OF[term] for term in default_ms])
    shape = (groups[:, None] == groups) + np.eye(len(groups))
    return tuple(Expression((t,)) for t in default_ms), np.array([*default_ms.values()]), shape


def _check_enough(n_timings: int) -> None:
    if n_timings < MIN_TIMINGS:
        raise ValueError(
            f"Calibration needs at least {MIN_TIMINGS} timings, but got {n_timings}. "
            "Time more models: 20 to 60 make a good profile."
        )


def _fit_afresh(
    terms: Terms,
    amounts: Floats,
    ms: Floats,
    costs: Floats,
    covariances: Sequence[Floats],
    noise: float,
) -> CostFit:
    start = np.log(costs) + np.median(np.log(ms / (amounts @ costs)))
    fits = (fit_costs(terms, amounts, ms, start, one, noise, _NOISE_WEIGHT) for one in covariances)
    return max(fits, key=lambda fit: fit.evidence)


def _move(old: CostModel, amounts: Floats, ms: Floats) -> CostFit:
    fits = []
    shift = np.median(np.log(ms / (amounts @ old.costs)))
    weight = min(old.n_timings, _MAX_NOISE_WEIGHT)
    for whole, each in _DRIFTS:
        covariance = old.root @ old.root.T + whole**2 + each**2 * np.eye(len(old.terms))
        # Where any scale is as likely as another, start from the right one.
        start = np.log(old.costs) + (shift if whole == _SCALE_SD else 0.0)
        fits.append(fit_costs(old.terms, amounts, ms, start, covariance, old.noise, weight))
    new, evidence, errors = max(fits, key=lambda fit: fit.evidence)
    ratio = float(np.median((amounts @ new.costs) / (amounts @ old.costs)))
    low, high = (ratio * bound for bound in old.ms_range)
    model = dataclasses.replace(
        new,
        max_shares=np.maximum(new.max_shares, old.max_shares),
        n_timings=old.n_timings + len(ms),
        ms_range=(min(low, new.ms_range[0]), max(high, new.ms_range[1])),
    )
    return CostFit(model, evidence, errors)


def _recalibrate(old: CostModel, amounts: Floats, ms: Floats) -> CostFit:
    """Fit a scale and a power, which is an affine map between the logarithms."""
    formula, values = old.terms[0], amounts[:, 0]
    x, y = np.log(values) - np.log(values).mean(), np.log(ms) - np.log(ms).mean()
    plain = x @ y / (x @ x) if x @ x > 1e-12 else 1.0
    # The power stays near 1, give or take a half, unless the timings are clear about it.
    weight = (np.sum((y - plain * x) ** 2) / (len(ms) - 2) + 1e-6) / 0.5**2
    power = round(float(max((x @ y + weight) / (x @ x + weight), 0.05)), 3)
    term = formula if power == 1 else Expression((*formula.nodes, power, Operator.POWER))
    prior = np.ones(1), [np.full((1, 1), _SCALE_SD**2)], 0.3
    model, evidence, errors = _fit_afresh((term,), values[:, None] ** power, ms, *prior)
    # The power was fitted too, which the errors above do not pay for.
    inflation = float(np.sqrt((len(ms) - 1) / (len(ms) - 2)))
    model = dataclasses.replace(model, noise=round(model.noise * inflation, 5))
    return CostFit(model, evidence, errors * inflation)


def _card(name: str, fit: CostFit, ranges: Mapping[str, tuple[float, float]]) -> Card:
    return Card(
        name=name,
        target="latency",
        direction="minimize",
        units="ms",
        ranges=ranges,
        scores=scores(fit.held_out_errors),
        limits=("It holds for the device and the settings that it was timed with.",),
        provenance={"validation": "Each timing left out in turn, to first order"},
    )


def _ranges(
    table: Table, names: Sequence[str], rows: slice | np.typing.NDArray[np.bool_] = slice(None)
) -> dict[str, tuple[float, float]]:
    columns, _ = read_columns(table, dict.fromkeys(names))
    return {name: (column[rows].min(), column[rows].max()) for name, column in columns.items()}


def _still_unseen(kinds: Sequence[str], features: Sequence[Features]) -> tuple[str, ...]:
    seen = {kind for one in features for kind in one.work}
    seen.update(kind for alike in _DISTINCT_KINDS if seen.intersection(alike) for kind in alike)
    return tuple(kind for kind in kinds if kind not in seen)
