"""nas-surrogate's sampler, with the pruner that shares its model, as a package for OptunaHub."""

from nas_surrogate import SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler

__all__ = ["SizeConstraint", "SurrogatePruner", "SurrogateSampler"]
