"""Foresees what building a candidate would show, so that only a few need to be built."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.front import figures_in
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.regression import Regression
from nas_surrogate.decisions.space import key_of
from nas_surrogate.logs.record import Record

_N_REMEMBERED = 96
# What is regressed beside the figures: the log of the share used of the tightest limit, and the
# miss of the user's own constraints.
_EXCESS, _MISS = "excess", "miss"


class SizeRegression:
    """Kernel ridge regression of the logs of a model's features on its parameters.

    Args:
        model: The search.
        is_limited: Whether its models must meet limits.
    """

    def __init__(self, model: SearchModel, *, is_limited: bool) -> None:
        self._model, self._is_limited = model, is_limited
        self._seen: OrderedDict[object, tuple[Mapping[str, Any], dict[str, float]]] = OrderedDict()

    def learn(self, params: Mapping[str, Any], record: Record, miss: float | None = None) -> None:
        """Take in a candidate's figures and violations, as far as they are known."""
        outcomes = {name: math.log(max(v, 0) + 1e-3) for name, v in figures_in(record).items()}
        if miss is not None and math.isfinite(miss):
            outcomes[_MISS] = miss
        if record.violations:
            outcomes[_EXCESS] = math.log(max(1 + max(record.violations.values()), 1e-6))
        if outcomes:
            self._seen[key_of(params)] = params, outcomes
        if len(self._seen) > _N_REMEMBERED:
            self._seen.popitem(last=False)

    def predict(self, rows: Floats) -> tuple[dict[str, Floats], Floats]:
        """Each row's features, and its chance of fitting the limits."""
        table = feature_table([outcomes for _, outcomes in self._seen.values()])
        if _MISS in table:  # It may be in any unit.
            table[_MISS] = np.arcsinh(table[_MISS] / (np.nanmedian(np.abs(table[_MISS])) or 1) / 4)
        predicted, errors = self._regress(table, rows) if table else ({}, {})
        chance = np.ones(len(rows))
        # A model is built before it is proposed, but a miss costs a trial, so those get room.
        for name, caution in ((_EXCESS, 0), (_MISS, 0.25)):
            if name in predicted:
                room = -predicted.pop(name) / errors[name] - caution
                chance *= expit((2 + 2 * caution) * room) + 1e-100
        if self._is_limited and _EXCESS not in table:
            # No model could be built yet, and a small one is likeliest to fit.
            columns = self._model.prior.hyperparameters.size_columns
            chance *= np.exp(-10 * self._model.space.positions(rows)[:, columns].sum(axis=1))
        return {name: np.exp(logs.clip(max=60)) for name, logs in predicted.items()}, chance

    def _regress(
        self, table: Mapping[str, Floats], rows: Floats
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Each column's predictions, and the errors of those that a limit applies to."""
        space, kernel = self._model.space, self._model.prior.kernel
        seen = space.encode(params for params, _ in self._seen.values())
        seen, asked = np.split(space.positions(np.vstack([seen, rows])), [len(seen)])
        # Columns that are known for the same models share one fit.
        groups: dict[bytes, list[str]] = {}
        for name, values in table.items():
            groups.setdefault(np.isnan(values).tobytes(), []).append(name)
        predicted: dict[str, Floats] = {}
        errors: dict[str, Floats] = {}
        for names in groups.values():
            known = np.flatnonzero(~np.isnan(table[names[0]]))
            targets = np.column_stack([table[name][known] for name in names])
            centre = targets.mean(axis=0)
            fit = Regression(kernel, space.is_category, seen[known], targets - centre, 0.01)
            predicted |= zip(names, (centre + fit.predict(asked)).T, strict=True)
            if {_EXCESS, _MISS} & {*names}:
                errors |= zip(names, fit.errors_at(asked).T + 0.02, strict=True)
        return predicted, errors
