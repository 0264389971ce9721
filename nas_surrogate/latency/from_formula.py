"""A latency formula, such as ``refit`` finds, as a device profile."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from nas_surrogate.latency.cost_model import CostModel
from nas_surrogate.latency.posterior import DEGREES_OF_FREEDOM, MIN_NOISE
from nas_surrogate.latency.profile import SEARCHED, DeviceProfile
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.surrogates.formula import Formula

# A formula's card has no range of ms. The ranges of its inputs bound it instead.
_ANY_MS = (1e-9, 1e9)


def profile_from_formula(formula: Formula) -> DeviceProfile:
    """A profile whose one term is the formula, and whose error is the formula's held-out one.

    A formula that was never validated counts as not calibrated, so it decides no limit.
    """
    card = formula.card
    error_sd = card.scores.get("log_error_sd")
    n_rows = max(int(card.scores.get("n_rows", 1)), 1)
    # Student's t with this scale has that standard deviation.
    noise = 1.0 if error_sd is None else error_sd * math.sqrt(1 - 2 / DEGREES_OF_FREEDOM)
    noise = max(noise, MIN_NOISE)
    model = CostModel(
        terms=(formula._prediction,),
        costs=np.ones(1),
        max_shares=np.ones(1),
        root=np.full((1, 1), noise / math.sqrt(n_rows)),
        noise=noise,
        n_timings=0 if error_sd is None else n_rows,
        ms_range=_ANY_MS,
    )
    card = dataclasses.replace(card, provenance={**card.provenance, SEARCHED: card.name})
    return DeviceProfile(card, model, TimingSettings())
