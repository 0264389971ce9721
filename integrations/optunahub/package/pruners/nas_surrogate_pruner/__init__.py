"""nas-surrogate's pruner and gate, as a package for OptunaHub."""

from nas_surrogate import SizeConstraint
from nas_surrogate.optuna import MaxTrainedTrials, SurrogatePruner, explain, gate

__all__ = ["MaxTrainedTrials", "SizeConstraint", "SurrogatePruner", "explain", "gate"]
