"""Propose, gate and prune the trials of an Optuna study."""

from nas_surrogate.optuna._best import best_trial
from nas_surrogate.optuna._callbacks import MaxTrainedTrials, constraints_func
from nas_surrogate.optuna._gate import Decision, gate
from nas_surrogate.optuna._prunable import prunable
from nas_surrogate.optuna._pruner import SurrogatePruner
from nas_surrogate.optuna._report import explain, plot_forecasts, plot_savings, report
from nas_surrogate.optuna._sampler import SurrogateSampler

__all__ = [
    "Decision",
    "MaxTrainedTrials",
    "SurrogatePruner",
    "SurrogateSampler",
    "best_trial",
    "constraints_func",
    "explain",
    "gate",
    "plot_forecasts",
    "plot_savings",
    "prunable",
    "report",
]
