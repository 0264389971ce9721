"""The constants of the decisions, in one place.

Those of the ranking, the gate and the allowance were chosen by an evolution strategy on the pools
that the benchmarks list. The safeguards were set by hand. None is a user's option.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One set of constants. The benchmarks replace single ones to show what each part adds."""

    # The ranking: beliefs about the surrogates' weights, then the process over parameters.
    prior_weight: float = 0.82
    prior_weight_variance: float = 0.53
    formula_weight_variance: float = 0.03
    slope_variance: float = 0.06
    bend_variance: float = 0.15
    local_variance: float = 0.15
    local_reach: float = 1.3
    architecture_variance: float = 0.05
    candidate_variance: float = 0.1
    lr_weight: float = 4.3
    size_weight: float = 0.22
    final_noise: float = 0.15
    early_noise: float = 1.8
    learns_weights: bool = True
    learns_parameters: bool = True

    # The gate.
    gate_strength: float = 4.1
    gate_thrift: float = 0.63

    # The log of the share of other trials that may be ahead of a running one, term by term.
    allowance: float = -1.86
    per_log_step: float = -0.26
    per_log_length: float = -0.30
    first_step_per_log_length: float = 0.08
    per_log_trials: float = 0.16
    per_trust: float = 0.41
    per_edge: float = 0.19
    per_late_gain: float = 2.14
    per_reach: float = 0.46
    per_recent_gain: float = 0.12
    per_urgency: float = 0.85
    margin: float = 0.88
    # A trial is stopped once it trails where the best stood after this many times fewer steps.
    max_lag: int = 3
    # The share of a full run that the first trials are given, as yardsticks for the next ones.
    yardstick_share: float = 0.04
    max_yardsticks: int = 3

    # Safeguards. Fitting pure noise spreads the expected scores by about chance_signal.
    chance_signal: float = 0.15
    full_signal: float = 0.4
    max_gate_strength: float = 1.75  # By default, the best fifth of candidates always pass.
    gate_audit_share: float = 0.1  # Of the share of candidates that must be accepted anyway.
    stop_audit_share: float = 0.03
    n_trained_before_audits: int = 20
    n_trained_before_proof: int = 12
    n_finished_before_patience: int = 3

    # Bounds on the work of one decision.
    n_evidence: int = 64
    n_recent: int = 60
    n_rivals: int = 100
    max_refit_interval: int = 5
