"""With several objectives: whether a finished trial is all but sure to beat a candidate on each."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.pruning.process import Process
from nas_surrogate.pruning.ranking import compare, normal_scores
from nas_surrogate.pruning.rule import Rule
from nas_surrogate.pruning.trial import Trial

MIN_FINISHED = 15
_N_STANDARD_ERRORS = 3.0
_NOISE = 0.02
# Normal scores stretch the gaps among the best few, so the model underrates a new best.
_TOP_TENTH = 1.28


class Dominance:
    """A model of each objective, fitted to finished trials.

    An objective that rises or falls exactly with one of the features, such as size or predicted
    latency, is known before training. For the others, the error is measured by leaving each
    finished trial out.
    """

    def __init__(self, finished: Sequence[Trial], rule: Rule) -> None:
        self._finished = finished
        results = np.array([trial.results for trial in finished])
        self._scores = np.column_stack([normal_scores(compare(v[:, None], v)) for v in results.T])
        candidates = [trial.candidate for trial in finished]
        self._process = Process(candidates, np.full(len(finished), _NOISE), rule)
        precision = self._process.precision
        standard_misses = precision @ self._scores / np.sqrt(precision.diagonal())[:, None]
        self._error_scale = np.sqrt(np.square(standard_misses).mean(axis=0))
        self._known = [_feature_behind(column, candidates) for column in results.T]

    def dominator(self, candidate: Candidate) -> Trial | None:
        """A finished trial that is no worse than the candidate's best case on any objective."""
        mean, variance = self._process.predict(candidate, self._scores)
        error = self._error_scale * math.sqrt(variance + _NOISE)
        outcomes = compare(np.minimum(self._scores, _TOP_TENTH), mean + _N_STANDARD_ERRORS * error)
        for objective, known in enumerate(self._known):
            if known is not None and known[0] in candidate.features:
                name, sign, values = known
                outcomes[:, objective] = np.sign(sign * (values - candidate.features[name]))
        dominates = (outcomes >= 0).all(axis=1) & (outcomes > 0).any(axis=1)
        return self._finished[int(dominates.argmax())] if dominates.any() else None


def _feature_behind(
    results: Floats, candidates: Sequence[Candidate]
) -> tuple[str, int, Floats] | None:
    """A feature that orders the candidates just as ``results`` does: name, direction and values."""
    order = compare(results[:, None], results)
    for name in candidates[0].features if order.any() else ():
        values = np.array([candidate.features.get(name, math.nan) for candidate in candidates])
        for sign in (1, -1):
            if (sign * compare(values[:, None], values) == order).all():
                return name, sign, values
    return None
