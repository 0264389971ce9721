"""A small Gaussian process over candidates: what the study shows about its own parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.names import role_of
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.pruning.rule import Rule

_SIZES = ("true_macs", "nn_total_params", "leaf_layers")
# A position from 0 to 1 times this has unit variance if it was drawn uniformly.
_UNIFORM_SCALE = math.sqrt(12)
_MIN_LOG_SIZE_SPREAD = 0.5
_LEVEL_VARIANCE = 4.0

Axis = tuple[str, str | None]  # A parameter's name, and a category if it has them.


class Process:
    """The covariance between candidates, given those that have been observed.

    Two candidates are alike if their parameters and sizes are, and more so if they share a model.
    The variances are fixed, since a search's first few trials are too few to fit them.

    Args:
        observed: The candidates that have a score.
        noise: The variance of each score's error.
        rule: The variances and weights.

    Attributes:
        precision: The inverse of the observed scores' covariance.
    """

    def __init__(self, observed: Sequence[Candidate], noise: Floats, rule: Rule) -> None:
        self._rule = rule
        axes = {
            (name, place if isinstance(place, str) else None)
            for candidate in observed
            for name, place in candidate.position.items()
        }
        self._axes: list[Axis] = sorted(axes, key=lambda axis: (axis[0], axis[1] or ""))
        self._sizes = []
        for name in _SIZES:
            if logs := [math.log1p(c.features[name]) for c in observed if name in c.features]:
                mean = sum(logs) / len(logs)
                spread = math.sqrt(sum((log - mean) ** 2 for log in logs) / len(logs))
                self._sizes.append((name, mean, max(spread, _MIN_LOG_SIZE_SPREAD)))

        weights = [rule.lr_weight if role_of(name) == "lr" else 1.0 for name, _ in self._axes]
        weights += [rule.size_weight] * len(self._sizes)
        self._is_numeric = np.array(
            [category is None for _, category in self._axes] + [True] * len(self._sizes), dtype=bool
        )
        # An indicator of a category varies a quarter as much as a scaled number does.
        total = float(np.dot(weights, np.where(self._is_numeric, 1, 0.25)))
        self._weights = np.array(weights) / (total or 1.0)

        self._points = self._locate(observed)
        self._keys, self._architectures = _identities(observed)
        covariance = self._covariance(self._points, observed)
        self._rows = dict(zip(observed, covariance, strict=True))
        self.precision = np.linalg.inv(covariance + _LEVEL_VARIANCE + np.diag(noise))

    def covariance(self, candidates: Sequence[Candidate]) -> Floats:
        """A row per candidate and a column per observed one, without the level that all share."""
        rows = self._rows
        if new := [candidate for candidate in candidates if candidate not in rows]:
            rows.update(zip(new, self._covariance(self._locate(new), new), strict=True))
        return np.array([rows[candidate] for candidate in candidates])

    def predict(self, candidate: Candidate, scores: Floats) -> tuple[Floats, float]:
        """The mean of each column of ``scores`` at ``candidate``, and its variance."""
        covariance = self.covariance([candidate])[0] + _LEVEL_VARIANCE
        point = self._locate([candidate])
        alike = self._similarity(point, point).item() + _LEVEL_VARIANCE
        own = alike + self._rule.architecture_variance + self._rule.candidate_variance
        blend = covariance @ self.precision
        return blend @ scores, max(own - float(blend @ covariance), 0.0)

    def _locate(self, candidates: Sequence[Candidate]) -> Floats:
        """Centred coordinates. What a candidate lacks, such as a conditional parameter, is 0."""
        rows = []
        for candidate in candidates:
            row = []
            for name, category in self._axes:
                place = candidate.position.get(name)
                if category is not None:
                    row.append(float(place == category))
                else:
                    row.append((place - 0.5) * _UNIFORM_SCALE if isinstance(place, float) else 0.0)
            for name, mean, spread in self._sizes:
                size = candidate.features.get(name)
                row.append(0.0 if size is None else (math.log1p(size) - mean) / spread)
            rows.append(row)
        return np.array(rows).reshape(len(candidates), len(self._weights)).clip(-2.5, 2.5)

    def _covariance(self, points: Floats, candidates: Sequence[Candidate]) -> Floats:
        keys, architectures = _identities(candidates)
        return (
            self._similarity(points, self._points)
            + self._rule.architecture_variance * (architectures[:, None] == self._architectures)
            + self._rule.candidate_variance * (keys[:, None] == self._keys)
        )

    def _similarity(self, a: Floats, b: Floats) -> Floats:
        rule, weights = self._rule, self._weights
        slope = (a * weights) @ b.T
        bend = ((a * a - 1) * (weights * self._is_numeric)) @ (b * b - 1).T
        distance = ((a * a) @ weights)[:, None] + (b * b) @ weights - 2 * slope
        similarity: Floats = (
            rule.slope_variance * slope
            + rule.bend_variance * bend
            + rule.local_variance * np.exp(-distance / rule.local_reach)
        )
        return similarity


def _identities(candidates: Sequence[Candidate]) -> tuple[Floats, Floats]:
    return np.array([c.key for c in candidates]), np.array([c.architecture for c in candidates])
