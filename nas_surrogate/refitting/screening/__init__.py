"""Which inputs the target depends on: distance correlation, MIC and Spearman, with their gates."""

from nas_surrogate.refitting.screening.results import Screening
from nas_surrogate.refitting.screening.run import screen

__all__ = ["Screening", "screen"]
