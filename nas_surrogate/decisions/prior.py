"""What is believed of a candidate before it trains, as terms whose weights the search learns."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import GaussianProcess, Kernel, Points
from nas_surrogate.decisions.knowledge import TERMS, Hyperparameters, Knowledge
from nas_surrogate.decisions.space import Space
from nas_surrogate.names import effect_of

FeatureColumns: TypeAlias = Mapping[str, Floats]

DEFAULT_NAME = "the default prior"

_N_REFERENCE = 96
# Beyond so many standard deviations, a term or a source says no more.
_MAX_STANDARD_SCORE = 2.5
_MIN_SIZE_SPREAD = 0.25
_SIZE = TERMS.index("size")
# In scores: what one standard deviation of a fully believed source is worth. An earlier search
# says half as much after so many trials, or it would hold the search at its own lucky peak.
_SOURCE_WEIGHT, _N_TO_HALVE = 0.7, 10


def feature_table(records: Sequence[Mapping[str, float]]) -> dict[str, Floats]:
    """Models' features as columns, with NaN for those that a model lacks."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: np.array([record.get(name, math.nan) for record in records]) for name in names}


class Source(ABC):
    """Knowledge that the user brought: a surrogate or an earlier search.

    Attributes:
        name: What reasons call it.
        share: The chance that a search starts with, that it is the right one among the sources.
        is_chosen: False if it is there by default. It then protects no candidate that it cannot
            score, since the rest of the default prior still can.
        is_search: Whether it is a model like the search's own, whose details are partly luck.
    """

    name: str
    share: float
    is_chosen: bool = True
    is_search: bool = False

    def leaders(self, space: Space) -> Sequence[Mapping[str, Any]]:
        """The parameters that it recommends, best first."""
        return ()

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
        n_trials: How many the search has trained.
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
        n_trials: int = 0,
    ) -> None:
        self.space, self.columns, self.n_steps = space, columns, n_steps
        self._share, self._sources, self._usual = share, sources, knowledge.kernel
        self._fades = [1 / (1 + one.is_search * n_trials / _N_TO_HALVE) for one in sources]
        rows = space.draw(_N_REFERENCE, np.random.default_rng(0))
        self.hyperparameters = Hyperparameters(space, columns, knowledge.rate, rows)
        features = {k: np.resize(v, _N_REFERENCE) for k, v in feature_table(models).items()}
        self._feature_names = list(features)

        terms, _ = self.hyperparameters.terms(rows, features)
        self._centre, spread = _moments(terms)
        if models:  # A few models understate how much sizes vary.
            spread[_SIZE] = math.hypot(spread[_SIZE], 1 / math.sqrt(len(models)))
        self._reach = _MAX_STANDARD_SCORE * spread
        weights = np.array([knowledge.weights[name] for name in TERMS], dtype=float)
        # People vary a model's size over the range that matters, however narrow that is.
        weights[_SIZE] /= max(spread[_SIZE], _MIN_SIZE_SPREAD)
        # Scores have a variance of 1, so an effect counts for less beside stronger ones.
        self._weights = weights / math.sqrt(np.square(spread * weights[:, 0]).sum() + 0.5)
        self._is_used = (spread > 1e-9) & (share is not None)
        self._size_range = 4 * spread[_SIZE] if spread[_SIZE] > 1e-9 else math.inf
        self._cost = np.array([[name == "epochs", knowledge.cost.get(name, 0)] for name in TERMS])
        # People choose a range around what has worked, so its ends are less likely to be best.
        is_epochs = np.array([effect_of(name) == "epochs" for name in space.dimensions], bool)
        is_inner = ~space.is_category & ~is_epochs
        is_inner[self.hyperparameters.lr_columns] = False
        self._edges = is_inner * self._usual["edge"] * (share or 0) / math.sqrt(is_inner.sum() or 1)

        scores = [source.scores(self, rows, features) for source in sources]
        self._moments = [_moments(one) for one in scores]
        # A source adds only what the default prior does not say, so a wrong one leaves that whole.
        usual = (share or 0.0) * np.nan_to_num(terms - self._centre) @ self._weights[:, 0]
        self._overlaps = [
            min(usual @ self._advice(one, moments)[:, 0] / (usual @ usual + 1e-9), 1)
            for one, moments in zip(scores, self._moments, strict=True)
        ]
        shares = (
            source.share * self._advice(one, moments).any()
            for source, one, moments in zip(sources, scores, self._moments, strict=True)
        )
        self.kernel = self._kernel(tuple(shares))

    def points(self, rows: Floats, features: FeatureColumns) -> Points:
        """The points for some rows, given whatever is known of their models' features."""
        unknown = np.full(len(rows), math.nan)
        features = {name: features.get(name, unknown) for name in self._feature_names}
        raw, excess = self.hyperparameters.terms(rows, features)
        centred = np.where(np.isnan(raw), 0, raw - self._centre)
        terms = centred.clip(-self._reach, self._reach)
        inputs = self.space.positions(rows)
        edges = np.where(np.isnan(rows), 0, 12 * np.square(inputs - 0.5) - 1) @ self._edges
        for column in self.hyperparameters.lr_columns[:1]:
            inputs[:, column] = 0.5 + np.where(np.isnan(excess), 0, excess) / 4
        used, weights = terms[:, self._is_used], self._weights[self._is_used]
        own = used @ weights[:, :2]
        mean = (self._share or 0.0) * own
        advice = [
            fade * (self._advice(source.scores(self, rows, features), moments) - overlap * mean)
            for source, moments, overlap, fade in zip(
                self._sources, self._moments, self._overlaps, self._fades, strict=True
            )
        ]
        doubts = self._usual["prior_doubt"] * own[:, :1], used * weights[:, 2]
        return Points(
            np.column_stack([inputs, 0.5 + terms[:, _SIZE] / self._size_range]),
            np.hstack(doubts) * _doubt_left(self.kernel.shares),
            mean - edges[:, None],
            np.hstack([own[:, :0], *advice]),
            centred @ self._cost,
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
            weights[DEFAULT_NAME] = self._share + error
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

    @staticmethod
    def _advice(scores: Floats, moments: tuple[Floats, Floats]) -> Floats:
        """A source's scores on the search's scale. One that scores all alike gives none."""
        centre, spread = moments
        standard = np.nan_to_num((scores - centre) / np.maximum(spread, 1e-9))
        standard = standard.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        return np.asarray(_SOURCE_WEIGHT * standard * (spread > 1e-9 * np.abs(centre)))

    def _kernel(self, shares: tuple[float, ...]) -> Kernel:
        usual: dict[str, Any] = dict(self._usual)
        dimensions = self.space.dimensions.values()
        breadth = math.sqrt(len(dimensions) or 1)
        # Among very many categories, few trials share one, so it can explain little.
        scales = [math.sqrt(max(len(one.categories or ()) / 5, 1)) for one in dimensions]
        scales = usual.pop("scale") * breadth * np.array([*scales, 1])
        scales[self.hyperparameters.lr_columns[:1]] = usual.pop("lr_scale")
        del usual["prior_doubt"], usual["edge"]
        of_searches = compress(shares, (source.is_search for source in self._sources))
        usual["shared_variance"] *= _doubt_left(of_searches)
        is_category = np.append(self.space.is_category, False)
        return Kernel(scales=scales, is_category=is_category, shares=shares, **usual)


def _doubt_left(shares: Iterable[float]) -> float:
    """What a source has settled is in less doubt."""
    return 1 - max(shares, default=0) / 2


def _moments(values: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation, where an unknown value counts as the mean."""
    is_known = ~np.isnan(values)
    centre = np.where(is_known, values, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    return centre, np.sqrt(np.square(np.where(is_known, values - centre, 0)).mean(axis=0))
