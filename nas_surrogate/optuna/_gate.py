"""The check of a trial before it trains."""

from __future__ import annotations

import dataclasses
import logging
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from optuna import Study, Trial, TrialPruned
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial

from nas_surrogate.features import Features
from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.limits.feasibility import FeasibilityResult, examine
from nas_surrogate.logs.record import (
    DECISION_KEY,
    PRUNER_KEY,
    RECORD_KEY,
    Record,
    decision_text,
    split_decision,
)
from nas_surrogate.optuna._compat import loses_order, set_constraint, was_queued
from nas_surrogate.optuna._pruner import SurrogatePruner

if TYPE_CHECKING:
    from torch import nn

_SAMPLERS_BLIND_TO_PRUNED = ("GPSampler", "NSGAIISampler", "NSGAIIISampler")

_logger = logging.getLogger("nas_surrogate")
_gated: WeakSet[Trial] = WeakSet()
_checked_for_pruner: WeakSet[Study] = WeakSet()
_checked_for_sampler: WeakSet[Study] = WeakSet()


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What :func:`gate` found.

    Attributes:
        feasible: Whether the model meets every limit.
        verified: False if some limit could not be settled, and a default or a risk decided it.
        reason: The decision in words, as stored with the trial.
        features: The model's features, or None if there was no model.
        ms: The latency that a ``LatencyConstraint`` predicted or measured, or None without one.
    """

    feasible: bool
    verified: bool
    reason: str
    features: Features | None
    ms: float | None


def gate(
    trial: BaseTrial,
    model_or_features: nn.Module | Features | None,
    input_shape: Sequence[int] | None = None,
    *,
    constraints: Constraint | Iterable[Constraint] = (),
    force: bool = False,
    prune_infeasible: bool = True,
) -> Decision:
    """Reject a trial before it trains, if it breaks a limit or is unlikely to win.

    Call it after suggesting the parameters, since it sees only those suggested so far. Unless the
    study's pruner is a :class:`SurrogatePruner`, it enforces the limits only.

    Args:
        trial: The trial. A ``FrozenTrial`` or a ``FixedTrial`` is never rejected.
        model_or_features: The model, its features, or None to judge by the parameters alone.
        input_shape: The shape of one sample, without the batch dimension.
        constraints: Limits such as ``SizeConstraint``. How far each is missed or met is recorded
            as an Optuna constraint.
        force: Neither reject nor stop this trial, as for a baseline that you enqueued.
        prune_infeasible: If False, a model that breaks a limit is returned with ``feasible`` False,
            for you to end untrained with a poor value. Samplers other than TPE learn only from
            such completed trials.

    Raises:
        optuna.TrialPruned: If the trial is rejected.

    Example:
        >>> import optuna
        >>> from nas_surrogate import SizeConstraint
        >>> limit = SizeConstraint(max_params=100)
        >>> trial = optuna.create_study().ask()
        >>> gate(trial, Features(params=90, macs=80), constraints=[limit]).reason
        'passed: 90 parameters, within the limit of 100.'
    """
    if not isinstance(trial, Trial | FrozenTrial | FixedTrial):
        raise TypeError(
            f"gate needs the objective's own trial, but got a {type(trial).__name__}."
            " In distributed training, call it before the ranks start."
        )
    found = _examine(model_or_features, input_shape, as_constraints(constraints))
    is_feasible, is_verified, limits = found.is_feasible, found.is_verified, found.reasons

    if isinstance(trial, Trial):
        before = _earlier_record(trial)
        if is_feasible and before.is_infeasible:
            is_feasible, limits = False, [split_decision(trial.user_attrs)[1].rstrip(".")]
        is_verified = is_verified and before.is_verified
        record = Record(
            gate="forced" if force else "passed" if is_feasible else "infeasible",
            is_verified=is_verified,
            n_gated_params=len(trial.params),
            gated_params=tuple(trial.params) if loses_order(trial.study) else None,
            violations=_set_constraints(trial, found, before.violations),
            features=found.columns or before.features,
        )
        outcome, text = _decide(trial, record, limits, before)
    else:
        outcome = "forced"
        text = decision_text(outcome, "; ".join(["not a live trial", *limits]), None)

    if outcome == "rejected" or (outcome == "infeasible" and prune_infeasible):
        assert isinstance(trial, Trial)
        _mention_blind_sampler(trial.study)
        raise TrialPruned(text)
    return Decision(
        feasible=is_feasible,
        verified=is_verified,
        reason=text,
        features=found.features,
        ms=found.ms,
    )


def _examine(
    subject: nn.Module | Features | None,
    input_shape: Sequence[int] | None,
    constraints: Sequence[Constraint],
) -> FeasibilityResult:
    if subject is not None:
        try:
            return examine(subject, input_shape, constraints)
        except (TypeError, ValueError) as error:
            if re.search(r"\b(as|use) args\b", str(error)):
                error.add_note("For args, give gate extract_features(model, args=...) instead.")
            raise
    if constraints:
        raise ValueError("gate cannot check constraints without a model or its features.")
    return FeasibilityResult()


def _earlier_record(trial: Trial) -> Record:
    """What an earlier call stored. A record that came with a queued trial is another trial's."""
    is_copy = trial not in _gated and was_queued(trial)
    _gated.add(trial)
    return Record() if is_copy else Record.from_attrs(trial.user_attrs)


def _set_constraints(
    trial: Trial, found: FeasibilityResult, earlier: Mapping[str, float]
) -> dict[str, float]:
    """Optuna's constraints are write-once, so only the new ones are set."""
    violations = found.violations(earlier)
    for key, value in violations.items():
        if key not in earlier:
            set_constraint(trial, f"ns_{key}", value)
    return violations


def _decide(trial: Trial, record: Record, limits: list[str], before: Record) -> tuple[str, str]:
    """Put a feasible trial to the pruner, and save the outcome."""
    if before.gate in ("passed", "audited", "forced") and record.gate == "passed":
        # The first call decided. A later one only adds its limits.
        again = dataclasses.replace(
            before,
            is_verified=record.is_verified,
            violations=record.violations,
            features=record.features,
        )
        trial.set_user_attr(RECORD_KEY, again.to_text())
        return before.gate, trial.user_attrs[DECISION_KEY]
    pruner = trial.study.pruner
    if not isinstance(pruner, SurrogatePruner):
        _warn_if_pruner_is_missing(trial.study)
        return _save(trial, record, limits)
    if record.gate == "infeasible":
        return _save(trial, record, limits)
    with pruner._consulting(trial.study, trial.number) as mirror:
        if mirror is not None:
            waiting = mirror.read(mirror.stored[trial.number], record)
            judged = dataclasses.replace(record, forecast=mirror.judge.forecast(waiting))
            if record.gate == "forced":
                return _save(trial, judged, limits)
            outcome, reason = mirror.judge.gate(waiting)
            return _save(trial, dataclasses.replace(judged, gate=outcome), [reason, *limits])
    return _save(trial, record, ["the surrogates could not decide", *limits])


def _save(trial: Trial, record: Record, reasons: list[str]) -> tuple[str, str]:
    outcome = str(record.gate)
    if outcome == "forced":
        reasons = ["force=True", *reasons]
    text = decision_text(outcome, "; ".join(reasons) or "no limits were set", record.forecast)
    trial.set_user_attr(RECORD_KEY, record.to_text())
    trial.set_user_attr(DECISION_KEY, text)
    return outcome, text


def _warn_if_pruner_is_missing(study: Study) -> None:
    if study in _checked_for_pruner:
        return
    _checked_for_pruner.add(study)
    if (used := study.user_attrs.get(PRUNER_KEY)) is not None:
        warnings.warn(
            f"This study has used {used}, but its pruner is now {type(study.pruner).__name__}, so "
            "gate enforces limits only. Optuna does not store pruners: pass pruner= to load_study.",
            stacklevel=4,
        )


def _mention_blind_sampler(study: Study) -> None:
    if study in _checked_for_sampler:
        return
    _checked_for_sampler.add(study)
    if any(cls.__name__ in _SAMPLERS_BLIND_TO_PRUNED for cls in type(study.sampler).__mro__):
        _logger.warning(
            "%s ignores pruned trials, so it does not learn from those that gate rejects. TPE "
            "does. To teach it the limits, pass prune_infeasible=False to gate, and return a poor "
            "value without training when the decision's `feasible` is False.",
            type(study.sampler).__name__,
        )
