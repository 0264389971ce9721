"""NNI's Curvefitting assessor, made quick enough to replay.

As shipped, one prediction costs from a fifth of a second at step 6 to many seconds at step 50,
because its likelihood is quadratic in the curve's length. Here the same likelihood is computed on
arrays, and each curve's prediction is kept. The assessor class itself is NNI's, unchanged.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import ClassVar
from unittest import mock

import numpy as np
from nni.algorithms.hpo.curvefitting_assessor import curvefitting_assessor
from nni.algorithms.hpo.curvefitting_assessor.model_factory import CurveModel


class QuickCurveModel(CurveModel):
    known: ClassVar[dict[str, float | None]] = {}

    @cached_property
    def _fitted(self) -> np.ndarray:
        """A row per curve family: its value at each step so far, and then at the last step."""
        steps = [*range(1, self.point_num + 1), self.target_pos]
        return np.array([[self.predict_y(m, step) for step in steps] for m in self.effective_model])

    def likelihood(self, samples: np.ndarray) -> np.ndarray:
        squares = np.square(np.array(self.trial_history) - samples @ self._fitted[:, :-1])
        variance = squares.mean(axis=1, keepdims=True)
        return (np.exp(squares / (-2 * variance)) / np.sqrt(2 * np.pi * np.sqrt(variance))).prod(1)

    def prior(self, samples: np.ndarray) -> np.ndarray:
        first, last = (samples @ self._fitted[:, [0, -1]]).T
        return ((samples > 0).all(axis=1) & ~(first >= last)).astype(float)

    def predict(self, trial_history: Sequence[float]) -> float | None:
        key = hashlib.sha256(repr((self.target_pos, trial_history)).encode()).hexdigest()[:16]
        if key not in self.known:
            np.random.seed(0)  # It draws from numpy's global generator.
            self.known[key] = super().predict(trial_history)
        return self.known[key]


def check_against_nni(curves: Sequence[Sequence[float]], n_steps: int) -> None:
    """Raise unless both models predict the same for each curve."""
    for curve in curves:
        np.random.seed(0)
        theirs = CurveModel(n_steps).predict(curve)
        with mock.patch.object(QuickCurveModel, "known", {}):
            ours = QuickCurveModel(n_steps).predict(curve)
        if theirs != ours:
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)


@contextmanager
def quickened(cache: Path) -> Iterator[None]:
    """Let the assessor use the quick model, whose predictions are kept in a file."""
    QuickCurveModel.known = json.loads(cache.read_text()) if cache.exists() else {}
    with (
        mock.patch.object(curvefitting_assessor, "CurveModel", QuickCurveModel),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
    cache.parent.mkdir(parents=True, exist_ok=True)
    cache.write_text(json.dumps(QuickCurveModel.known))
