"""Foresees what building a candidate would show, so that only a few need to be built."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import comb, expit, ndtr

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.front import figures_in
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.regression import Regression
from nas_surrogate.decisions.space import Space, key_of
from nas_surrogate.logs.record import Record

_N_REMEMBERED = 96
# What is regressed beside the figures: the log of the share used of the tightest limit, the miss of
# the user's own constraints, and whether the candidate failed or ended untrained.
_EXCESS, _MISS, _FAULT = "excess", "miss", "fault"
# Trials also fail by chance, so for faults the noise that predicts best is taken.
_NOISES, _FAULT_NOISES = (0.01,), (0.03, 0.3, 3.0, 30.0)
# Where more than this share of the trials fail, the chance of a proposal falls steeply.
_TOLERATED_FAULTS, _FAULT_MARGIN = 0.3, 0.04
_TRIALS_PER_RETRY = 7
_MIN_ERROR = 0.02
_MAX_LOG_COUNT, _TINY = 60, 1e-3


class SizeRegression:
    """Kernel ridge regression of the logs of a model's features on its parameters.

    Args:
        model: The search.
        is_limited: Whether its models must meet limits.
    """

    def __init__(self, model: SearchModel, *, is_limited: bool) -> None:
        self._model, self._is_limited = model, is_limited
        self._seen: OrderedDict[object, tuple[Mapping[str, Any], dict[str, float]]] = OrderedDict()
        self._rows: tuple[int, dict[object, Floats]] = (-1, {})

    def learn(
        self,
        params: Mapping[str, Any],
        record: Record,
        *,
        miss: float | None = None,
        is_fault: bool = False,
    ) -> None:
        """Take in a candidate's figures and violations, as far as they are known."""
        outcomes = {name: math.log(max(v, 0) + _TINY) for name, v in figures_in(record).items()}
        if miss is not None and math.isfinite(miss):
            outcomes[_MISS] = math.asinh(miss)
        if record.violations:
            outcomes[_EXCESS] = math.log(max(1 + max(record.violations.values()), 1e-6))
        self._seen[key_of(params)] = params, {**outcomes, _FAULT: float(is_fault)}
        if len(self._seen) > _N_REMEMBERED:
            self._seen.popitem(last=False)

    def predict(self, rows: Floats) -> tuple[dict[str, Floats], Floats]:
        """Each row's features, and its chance of fitting the limits and running."""
        table = feature_table([outcomes for _, outcomes in self._seen.values()])
        if _FAULT in table and not table[_FAULT].any():
            del table[_FAULT]
        predicted, errors = self._regress(table, rows) if table else ({}, {})
        faults = predicted.pop(_FAULT, np.zeros(len(rows)))
        # A few failures by chance could close a region for good, so now and then it is tried again.
        if self._model.n_trials % _TRIALS_PER_RETRY == 0:
            faults[:] = 0
        chance = np.maximum(ndtr((_TOLERATED_FAULTS - faults) / _FAULT_MARGIN), 1e-100)
        # A model is built before it is proposed, but a miss costs a trial, so those get room.
        for name, caution in ((_EXCESS, 0), (_MISS, 1)):
            if name in predicted:
                room = -predicted.pop(name) / errors[name] - caution
                chance *= expit((2 + 2 * caution) * room) + 1e-100
        if _FAULT in table:
            seen = np.vstack(self._seen_rows())
            chance *= _chance_within_bounds(seen, table[_FAULT] > 0, rows, self._model.space)
        if self._is_limited and _EXCESS not in table:
            # No model could be built yet, and a small one is likeliest to fit.
            columns = self._model.prior.hyperparameters.size_columns
            chance *= np.exp(-10 * self._model.space.positions(rows)[:, columns].sum(axis=1))
        return {k: np.exp(v.clip(max=_MAX_LOG_COUNT)) for k, v in predicted.items()}, chance

    def _regress(
        self, table: Mapping[str, Floats], rows: Floats
    ) -> tuple[dict[str, Floats], dict[str, float]]:
        """Each column's predictions, and its error when a model is left out."""
        space, kernel = self._model.space, self._model.prior.kernel
        seen, asked = np.split(space.positions(np.vstack([*self._seen_rows(), rows])), [-len(rows)])
        # Columns that are known for the same models share one fit.
        groups: dict[tuple[bytes, bool], list[str]] = {}
        for name, values in table.items():
            groups.setdefault((np.isnan(values).tobytes(), name == _FAULT), []).append(name)
        predicted: dict[str, Floats] = {}
        errors: dict[str, float] = {}
        for (_, is_fault), names in groups.items():
            known = np.flatnonzero(~np.isnan(table[names[0]]))
            targets = np.column_stack([table[name][known] for name in names])
            # Far from every failure none is expected, even if all trials so far have failed.
            centre = 0 if is_fault else targets.mean(axis=0)
            fits = (
                Regression(kernel, space.is_category, seen[known], targets - centre, noise)
                for noise in (_FAULT_NOISES if is_fault else _NOISES)
            )
            fit = min(fits, key=lambda one: one.errors.sum())
            predicted |= zip(names, (centre + fit.predict(asked)).T, strict=True)
            errors |= zip(names, (fit.errors + _MIN_ERROR).tolist(), strict=True)
        return predicted, errors

    def _seen_rows(self) -> list[Floats]:
        space = self._model.space
        before = self._rows[1] if self._rows[0] == space.version else {}
        rows = {
            key: before[key]
            if key in before
            else (space.completed(params) if outcomes[_FAULT] else space.encode([params])[0])
            for key, (params, outcomes) in self._seen.items()
        }
        self._rows = space.version, rows
        return list(rows.values())


def _chance_within_bounds(seen: Floats, is_fault: Any, rows: Floats, space: Space) -> Floats:
    """A smooth fit misses a sharp bound, such as a width beyond which the memory runs out.

    Each parameter, each way, may have one past the last value at which a candidate was sound. It is
    believed by how seldom chance would put so many faults there.
    """
    places, asked = (space.positions(one)[:, ~space.is_category] for one in (seen, rows))
    places, asked = np.hstack([places, -places]), np.hstack([asked, -asked])
    last_sound = places[~is_fault].max(axis=0, initial=-math.inf)
    is_past = places[is_fault] > last_sound
    n_past, first_fault = is_past.sum(axis=0), np.where(is_past, places[is_fault], 2).min(axis=0)
    odds = comb(len(places), n_past) / comb(is_fault.sum(), n_past) * (n_past > 1) * ~is_fault.all()
    with np.errstate(invalid="ignore"):
        past = np.nan_to_num((asked - last_sound) / (first_fault - last_sound)).clip(0, 1)
    return np.asarray((1 - past @ odds / (odds.sum() + len(odds) + 1)) ** 8)
