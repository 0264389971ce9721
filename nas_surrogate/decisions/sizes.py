"""Foresees what building a candidate would show, so that only a few need to be built."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtr

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.space import key_of
from nas_surrogate.logs.record import Record

_N_REMEMBERED = 96
# What is regressed beside the features: the log of the share used of the tightest limit, and
# whether the candidate failed or broke a constraint of the user's own.
_EXCESS, _FAULT = "excess", "fault"
# Trials also fail by chance, so for faults the noise that predicts best is taken.
_NOISES, _FAULT_NOISES = (0.01,), (0.03, 0.3, 3.0, 30.0)
# Where more than this share of the trials fail, the chance of a proposal falls steeply.
_TOLERATED_FAULTS, _FAULT_MARGIN = 0.3, 0.04
_MIN_ERROR = 0.02
_MAX_LOG_COUNT = 60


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

    def learn(self, params: Mapping[str, Any], record: Record, *, is_fault: bool = False) -> None:
        """Take in a candidate's features and violations, as far as they are known."""
        outcomes = {name: math.log1p(max(value, 0)) for name, value in record.features.items()}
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
        chance = np.maximum(ndtr((_TOLERATED_FAULTS - faults) / _FAULT_MARGIN), 1e-100)
        if _EXCESS in predicted:
            chance *= np.maximum(ndtr(-predicted.pop(_EXCESS) / errors[_EXCESS]), 1e-100)
        elif self._is_limited:  # No model could be built yet, and a small one is likeliest to fit.
            columns = self._model.prior.hyperparameters.size_columns
            chance *= np.exp(-10 * self._model.space.positions(rows)[:, columns].sum(axis=1))
        return {k: np.expm1(v.clip(0, _MAX_LOG_COUNT)) for k, v in predicted.items()}, chance

    def _regress(
        self, table: Mapping[str, Floats], rows: Floats
    ) -> tuple[dict[str, Floats], dict[str, float]]:
        """Each column's predictions, and its error when a model is left out."""
        space, n_seen = self._model.space, len(self._seen)
        scales = np.full(len(space.dimensions), math.sqrt(len(space.dimensions)) / 2)
        usual = self._model.prior.kernel
        kernel = dataclasses.replace(usual, scales=scales, is_category=space.is_category)
        inputs = space.positions(np.vstack([*self._seen_rows(), rows]))
        covariance = kernel.linear(inputs, inputs[:n_seen]) + 0.3 * kernel.matern(
            inputs, inputs[:n_seen]
        )
        # Columns that are known for the same models share one inverse.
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
                _ridge(covariance[np.ix_(known, known)], targets - centre, noise)
                for noise in (_FAULT_NOISES if is_fault else _NOISES)
            )
            weights, left_out = min(fits, key=lambda fit: fit[1].sum())
            predicted |= zip(names, (centre + covariance[n_seen:, known] @ weights).T, strict=True)
            errors |= zip(names, (left_out + _MIN_ERROR).tolist(), strict=True)
        return predicted, errors

    def _seen_rows(self) -> list[Floats]:
        space = self._model.space
        before = self._rows[1] if self._rows[0] == space.version else {}
        rows = {
            key: before[key] if key in before else space.encode([params])
            for key, (params, _) in self._seen.items()
        }
        self._rows = space.version, rows
        return list(rows.values())


def _ridge(covariance: Floats, targets: Floats, noise: float) -> tuple[Floats, Floats]:
    """Each column's weights, and its root mean square error when a row is left out."""
    precision = np.linalg.inv(covariance + noise * np.eye(len(covariance)))
    weights = precision @ targets
    return weights, np.sqrt(np.square(weights / precision.diagonal()[:, None]).mean(axis=0))
