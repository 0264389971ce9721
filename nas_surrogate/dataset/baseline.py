"""Stage 1: from a dataset's measures to its baseline accuracy.

It works in skill: 0 is always naming the largest class, and 1 is no mistake. A formula carries
the probe's skill to the training set's size, and a random forest adds what the measures tell of
the rest. A forest alone could only repeat the accuracies of the few sources that it has seen.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.surrogates.base import Surrogate, read_surrogate
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.surrogates.trees import TreeEnsemble

FITTED = Path(__file__).parent / "fitted"
# The baseline is the accuracy that the best tenth of runs reach after this many epochs.
BASELINE_EPOCHS = 20
# The score of the forest's card that, times ``error_scale``, is half of a 90% interval.
HALF_WIDTH = "half_width_90"

# What is compared with the corpus, in the words of a message.
FAMILIAR = {
    "n_train": "number of training images",
    "n_classes": "number of classes",
    "side": "longer side in pixels",
    "imbalance_ratio": "imbalance ratio",
    "smoothness": "correlation of neighbouring pixels",
    "mean_variance": "pixel variance",
    "max_fisher_ratio": "largest Fisher ratio",
    "neighbour_ratio": "ratio of neighbour distances",
    "pca_components": "number of principal components",
}
# Up to this factor beyond the corpus's range is still familiar.
_MARGIN = 1.5
_LEAST_WIDENING, _WIDENING_PER_DOUBLING, _MOST_WIDENING = 1.5, 0.25, 3.0


class BaselineEstimate(NamedTuple):
    """An accuracy, half of its 90% interval, the factor that widened that, and the reasons."""

    value: float
    half_width: float
    widening: float
    outliers: tuple[str, ...]


def error_scale(skill: Floats | float, chance: Floats | float) -> Floats:
    """What errors are taken to be in proportion to. They shrink towards either end."""
    return np.asarray((1 - chance) * (0.2 + np.sqrt(skill * (1 - skill))))


class BaselineModel(NamedTuple):
    """The two fitted parts. Their cards hold the corpus's ranges."""

    anchor: Surrogate
    forest: Surrogate

    @classmethod
    def shipped(cls) -> BaselineModel:
        """The one that comes with the package."""
        return cls(_read_fitted("anchor"), _read_fitted("forest"))

    def skill(self, row: Mapping[str, float]) -> float:
        """The baseline's skill."""
        # The formula would go on rising with size for ever.
        sizes = self.anchor.card.ranges.items()
        held = {**row, **{name: min(max(row[name], low), high) for name, (low, high) in sizes}}
        return float((self.anchor.predict(held) + self.forest.predict(row)).clip(0, 1)[0])

    def estimate(self, row: Mapping[str, float]) -> BaselineEstimate:
        """The baseline, with a wider interval the further the row lies from the corpus."""
        outliers, n_doublings = [], 0.0
        for name, words in FAMILIAR.items():
            low, high = self.forest.card.ranges[name]
            value = max(row[name], 1e-9)
            if (factor := max(low / value, value / high) / _MARGIN) > 1:
                n_doublings += math.log2(factor)
                span = f"{_figure(low)} to {_figure(high)}"
                outliers.append(f"its {words} is {_figure(row[name])}, against {span}")
        widening = min(_LEAST_WIDENING + _WIDENING_PER_DOUBLING * n_doublings, _MOST_WIDENING)
        skill, chance = self.skill(row), row["chance"]
        # On strange data, a skill near either end is no reason to be sure.
        scale = widening * error_scale(0.5, chance) if outliers else error_scale(skill, chance)
        half_width = self.forest.card.scores[HALF_WIDTH] * float(scale)
        value = chance + (1 - chance) * skill
        return BaselineEstimate(value, half_width, widening if outliers else 1.0, tuple(outliers))


def _read_fitted(name: str) -> Surrogate:
    kinds: dict[str, type[Surrogate]] = {Formula.kind: Formula, TreeEnsemble.kind: TreeEnsemble}
    return read_surrogate(FITTED / f"{name}.json", kinds)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
