"""Kernel ridge regression, for what follows from a candidate with little luck, such as its size."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import Kernel


class Regression:
    """A trend in each input and a smooth function of all, fitted to each column of ``targets``.

    Args:
        usual: Any kernel, whose scales are not used.
        is_category: For each input, whether its values are merely equal or not.
        inputs: Places from 0 to 1, and the indices of categories. After these columns come any
            further trends, each times the standard deviation of its weight.
        targets: A row for each row of the inputs. Far from all of them it predicts 0.
        noise: The variance of what it cannot explain, where that of all trends together is 1.

    Attributes:
        misses: For each target, its error when its row is left out.
    """

    def __init__(
        self, usual: Kernel, is_category: Any, inputs: Floats, targets: Floats, noise: float
    ) -> None:
        scales = np.full(len(is_category), math.sqrt(len(is_category)) / 2)
        self._kernel = dataclasses.replace(usual, scales=scales, is_category=is_category)
        self._inputs, self._noise = inputs, noise
        covariance = self._covariance(inputs, inputs) + noise * np.eye(len(inputs))
        self._precision = np.linalg.inv(covariance)
        self._weights = self._precision @ targets
        self.misses = self._weights / self._precision.diagonal()[:, None]

    @property
    def errors(self) -> Floats:
        """Each column's root mean square miss."""
        return np.asarray(np.sqrt(np.square(self.misses).mean(axis=0)))

    def predict(self, inputs: Floats) -> Floats:
        """A row of targets for each row."""
        return self._covariance(inputs, self._inputs) @ self._weights

    def errors_at(self, inputs: Floats) -> Floats:
        """The errors to expect of :meth:`predict`, which grow far from the rows that it knows."""
        between = self._covariance(inputs, self._inputs)
        explained = (between @ self._precision * between).sum(axis=1)
        variances = self._covariance(inputs, inputs).diagonal() - explained + self._noise
        return np.sqrt(np.outer(variances, (self.misses * self._weights).mean(axis=0)))

    def _covariance(self, a: Floats, b: Floats) -> Floats:
        n = len(self._kernel.scales)
        trends = self._kernel.linear(a[:, :n], b[:, :n]) + a[:, n:] @ b[:, n:].T
        return np.asarray(trends + 0.3 * self._kernel.matern(a[:, :n], b[:, :n]))
