"""What is believed of a candidate before it trains, as terms whose weights the search learns."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import GaussianProcess, Kernel, Points
from nas_surrogate.decisions.knowledge import TERMS, Hyperparameters, Knowledge
from nas_surrogate.decisions.space import Space

FeatureColumns: TypeAlias = Mapping[str, Floats]

DEFAULT_NAME = "the default prior"

_N_REFERENCE = 96
_MAX_STANDARD_SCORE = 3.0
_MIN_SIZE_SPREAD = 0.25
_SIZE = TERMS.index("size")
# In scores: what one standard deviation of a fully believed source is worth.
_SOURCE_WEIGHT = 0.7
# The chance that none of the user's sources applies, and the default prior is the one to believe.
_DEFAULT_CHANCE = 0.15
# An earlier search whose scores correlate less than this with the default prior's has to earn its
# weight. It is more often of the wrong direction, or of another problem, than a discovery.
_CONTRARY = -0.3


def feature_table(records: Sequence[Mapping[str, float]]) -> dict[str, Floats]:
    """Models' features as columns, with NaN for those that a model lacks."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: np.array([record.get(name, math.nan) for record in records]) for name in names}


class Source(ABC):
    """Knowledge that the user brought: a surrogate or an earlier search.

    Attributes:
        name: What reasons call it.
        share: The belief that a search starts with, that it is the right one among the sources.
        is_chosen: False if it is there by default. It then protects no candidate that it cannot
            score, since the rest of the default prior still can.
        leaders: Parameters that it recommends, best first.
    """

    name: str
    share: float
    is_chosen: bool = True
    leaders: Sequence[Mapping[str, Any]] = ()

    @abstractmethod
    def scores(self, prior: Prior, rows: Floats, features: FeatureColumns) -> Floats:
        """For each row, a score at the end of a run and one at its start, or two NaNs."""

    def unreliable_reason(self, prior: Prior, row: Floats, features: FeatureColumns) -> str:
        """Why it has no score for a single row."""
        return f"{self.name} has no prediction here"


class Prior:
    """Turns rows of one search space into points for the Gaussian process.

    Args:
        knowledge: The fitted constants.
        share: The part of the belief that their terms get. At 0 they must earn their weights.
            With None they are left out.
        sources: What the user brought.
        columns: For some inputs, the name of the parameter that holds it, or a fixed value.
        space: The search space.
        models: The features of some of its models, which set the terms' scales.
        n_steps: The length of a full run.

    Attributes:
        believed: The sources, less any earlier search that runs against the default prior.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        share: float | None,
        sources: Sequence[Source],
        columns: Mapping[str, Any],
        space: Space,
        models: Sequence[Mapping[str, float]],
        n_steps: int | None,
    ) -> None:
        self.space, self.columns, self.n_steps = space, columns, n_steps
        self._share, self._sources, self._usual = share, sources, knowledge.kernel
        rows = space.draw(_N_REFERENCE, np.random.default_rng(0))
        self.hyperparameters = Hyperparameters(space, columns, knowledge.rate, rows)
        features = {k: np.resize(v, _N_REFERENCE) for k, v in feature_table(models).items()}
        self._feature_names = list(features)

        terms = self.hyperparameters.terms(rows, features)
        self._centre, spread = _moments(terms)
        if models:  # A few models understate how much sizes vary.
            spread[_SIZE] = math.hypot(spread[_SIZE], 1 / math.sqrt(len(models)))
        weights = np.array([knowledge.weights[name] for name in TERMS], dtype=float)
        # People vary a model's size over the range that matters, however narrow that is.
        weights[_SIZE] /= max(spread[_SIZE], _MIN_SIZE_SPREAD)
        # Scores have a variance of 1, so an effect counts for less beside stronger ones.
        self._weights = weights / math.sqrt(np.square(spread * weights[:, 0]).sum() + 0.5)
        self._is_used = (spread > 1e-9) & (share is not None)
        self._size_range = 4 * spread[_SIZE] if spread[_SIZE] > 1e-9 else math.inf
        scores = [source.scores(self, rows, features) for source in sources]
        self._moments = [_moments(one) for one in scores]
        usual = np.nan_to_num(terms - self._centre) @ self._weights[:, 0]
        self.believed = [
            source
            for source, own in zip(sources, scores, strict=True)
            if not (share and source.leaders and _correlation(own[:, 0], usual) < _CONTRARY)
        ]
        self._rest = 1 - share if share else 0.0
        self.kernel = dataclasses.replace(self._usual_kernel(), shares=self._shares())

    def points(self, rows: Floats, features: FeatureColumns) -> Points:
        """The points for some rows, given whatever is known of their models' features."""
        unknown = np.full(len(rows), math.nan)
        features = {name: features.get(name, unknown) for name in self._feature_names}
        raw = self.hyperparameters.terms(rows, features)
        terms = np.nan_to_num(raw - self._centre, copy=False)
        inputs = self.space.positions(rows)
        for column in self.hyperparameters.lr_columns[:1]:
            inputs[:, column] = 0.5 + self.hyperparameters.rate_excess(rows) / 4
        size = 0.5 + terms[:, _SIZE] / self._size_range
        used = terms[:, self._is_used]
        weights = self._weights[self._is_used]
        own = used @ weights[:, :2]
        advice = []
        for source, (centre, spread) in zip(self._sources, self._moments, strict=True):
            scores = (source.scores(self, rows, features) - centre) / np.maximum(spread, 1e-9)
            scores = np.nan_to_num(scores).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
            advice.append(_SOURCE_WEIGHT * scores * (spread > 1e-9 * np.abs(centre)))
        if self._rest:
            advice.append(self._rest * own)
        terms = self._usual["term_doubt"] * used * weights[:, 2]
        return Points(
            np.nan_to_num(np.column_stack([inputs, size]), nan=0.5),
            np.column_stack([self._usual["prior_doubt"] * own[:, 0], terms]),
            (self._share or 0.0) * own,
            np.hstack([own[:, :0], *advice]),
        )

    def weights(self, process: GaussianProcess) -> dict[str, float]:
        """The weight that a search has learned for each part, by name. Full belief is 1."""
        weights = {
            source.name: float(weight)
            for source, weight, share in zip(
                self._sources, process.source_weights, self.kernel.shares, strict=False
            )
            if share
        }
        if self._share and self._is_used.any():
            error = self._usual["prior_doubt"] * process.term_errors()[0]
            regained = self._rest * process.source_weights[-1] if self._rest else 0
            weights[DEFAULT_NAME] = self._share + error + regained
        return weights

    def unreliable_reason(self, row: Floats, features: FeatureColumns) -> str:
        """Why some source cannot speak for this one row, or an empty string."""
        for source, (centre, _) in zip(self._sources, self._moments, strict=True):
            if (
                source.is_chosen
                and centre.any()
                and np.isnan(source.scores(self, row[None], features)).any()
            ):
                return source.unreliable_reason(self, row[None], features)
        return ""

    def _shares(self) -> tuple[float, ...]:
        """A source that scores all candidates alike leaves its share to the others."""
        given = np.array(
            [one.share * (1 if one in self.believed else _DEFAULT_CHANCE) for one in self._sources]
        )
        shares = given * [spread[0] > 1e-9 * abs(centre[0]) for centre, spread in self._moments]
        if shares.any():
            shares *= min(given.sum(), 1 - _DEFAULT_CHANCE) / shares.sum()
        return (*shares.tolist(), *[1 - shares.sum()] * bool(self._rest))

    def _usual_kernel(self) -> Kernel:
        usual: dict[str, Any] = dict(self._usual)
        dimensions = self.space.dimensions.values()
        breadth = max(len(dimensions), 1) ** usual.pop("scale_growth")
        # Among very many categories, few trials share one, so it can explain little.
        scales = [math.sqrt(max(len(one.categories or ()) / 5, 1)) for one in dimensions]
        scales = usual.pop("scale") * breadth * np.array([*scales, usual.pop("size_scale")])
        scales[self.hyperparameters.lr_columns[:1]] = usual.pop("lr_scale")
        del usual["prior_doubt"], usual["term_doubt"]
        return Kernel(scales=scales, is_category=np.append(self.space.is_category, False), **usual)


def _correlation(a: Floats, b: Floats) -> float:
    """Pearson's, or 0 if either is constant."""
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))


def _moments(values: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation, where an unknown value counts as the mean."""
    is_known = ~np.isnan(values)
    centre = np.where(is_known, values, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    return centre, np.sqrt(np.square(np.where(is_known, values - centre, 0)).mean(axis=0))
