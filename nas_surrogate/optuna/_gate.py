"""The check of a trial before it trains."""

from __future__ import annotations

import dataclasses
import logging
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from optuna import Study, Trial, TrialPruned
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState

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
from nas_surrogate.optuna import _compat
from nas_surrogate.optuna._cache import TrialCache, sampler_names
from nas_surrogate.optuna._pruner import SurrogatePruner
from nas_surrogate.pruning.knowledge import settings_of

if TYPE_CHECKING:
    from torch import nn, optim

_SAMPLERS_BLIND_TO_PRUNED = {"GPSampler", "NSGAIISampler", "NSGAIIISampler"}
# The feature that each limit is on, where the two differ in name.
_LIMITED_FEATURES = {"params": "nn_total_params", "macs": "true_macs"}

_logger = logging.getLogger("nas_surrogate")
_gated: WeakSet[Trial] = WeakSet()
_mentioned: WeakKeyDictionary[Study, set[str]] = WeakKeyDictionary()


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
    optimizer: optim.Optimizer | None = None,
) -> Decision:
    """Reject a trial before it trains, if it breaks a limit or is unlikely to win.

    Call it after suggesting the parameters, since it sees only those suggested so far. Unless the
    study's pruner is a :class:`SurrogatePruner`, it enforces the limits only. It rejects for low
    promise only where that cannot mislead the sampler, and never a trial that you enqueued.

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
        optimizer: The trial's optimiser. Its kind, learning rate, momentum and weight decay tell
            the prior what the parameters do not.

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
        stored = _compat.stored_copy(trial)
        before = _earlier_record(trial, stored)
        if is_feasible and before.is_infeasible:
            is_feasible, limits = False, [split_decision(trial.user_attrs)[1].rstrip(".")]
        is_verified = is_verified and before.is_verified
        record = Record(
            gate="forced" if force else "passed" if is_feasible else "infeasible",
            is_verified=is_verified,
            violations=found.violations(before.violations),
            features=found.columns or before.features,
            optimizer=before.optimizer if optimizer is None else settings_of(optimizer),
        )
        if stored is not None:
            _compat.set_constraints(trial.study, stored, _for_sampler(trial.study, record))
        outcome, text = _decide(trial, record, found, limits, before)
    else:
        outcome = "forced"
        text = decision_text(outcome, "; ".join(["not a live trial", *limits]))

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


def _earlier_record(trial: Trial, stored: FrozenTrial | None) -> Record:
    """What an earlier call stored. A record that came with a queued trial is another trial's."""
    was_queued = (
        stored is not None and {"fixed_params", "failed_trial"} & stored.system_attrs.keys()
    )
    is_copy = trial not in _gated and was_queued
    _gated.add(trial)
    return Record() if is_copy else Record.from_attrs(trial.user_attrs)


def _for_sampler(study: Study, record: Record) -> Mapping[str, float]:
    """``GPSampler`` raises unless all completed trials have the same constraints."""
    if "GPSampler" not in sampler_names(study) or not _compat.HAS_TRIAL_CONSTRAINTS:
        return record.violations
    completed = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    names = _compat.constraint_names(completed[0]) if completed else record.violations
    if (new := record.violations.keys() - names) and _is_news(study, "new limit"):
        _logger.warning(
            "GPSampler needs the same limits in every trial, so Optuna is not told of the new one "
            "on %s, and its best_trial may break it. Give gate every limit from the first trial.",
            ", ".join(sorted(new)),
        )
    return {name: record.violations.get(name, 0.0) for name in names}


def _decide(
    trial: Trial, record: Record, found: FeasibilityResult, limits: list[str], before: Record
) -> tuple[str, str]:
    """Put a feasible trial to the pruner, and save the outcome."""
    if before.gate not in (None, "infeasible", "rejected") and record.gate == "passed":
        # The first call decided. A later one only adds its limits.
        again = dataclasses.replace(record, gate=before.gate, forecast=before.forecast)
        trial.set_user_attr(RECORD_KEY, again.to_text())
        return str(before.gate), trial.user_attrs[DECISION_KEY]
    study = trial.study
    if not isinstance(pruner := study.pruner, SurrogatePruner):
        _warn_if_pruner_is_missing(study)
        return _save(trial, record, limits)
    with pruner._consulting(study) as cache:
        if cache is not None:
            _look_back(cache, trial, found)
            if record.gate == "infeasible":
                return _save(trial, record, limits)
            waiting = dataclasses.replace(
                cache.read(cache.stored[trial.number]),
                features=record.features,
                record=dataclasses.replace(record, gate=None),
                is_feasible=True,
            )
            cache.policy.update(waiting)
            outcome, reason, forecast = cache.policy.gate(waiting)
            judged = dataclasses.replace(record, forecast=forecast)
            if record.gate == "forced":
                return _save(trial, judged, limits)
            is_dry = outcome == "rejected" and pruner._options.dry_run
            judged = dataclasses.replace(judged, gate="would be rejected" if is_dry else outcome)
            return _save(trial, judged, [reason, *limits])
    return _save(trial, record, ["the surrogates could not decide", *limits])


def _look_back(cache: TrialCache, trial: Trial, found: FeasibilityResult) -> None:
    """Hold earlier trials to today's limits, and see whether the gate is called too soon."""
    study = trial.study
    limits = {_LIMITED_FEATURES.get(one.name, one.name): one.limit for one in found.findings}
    if limits and (over := cache.set_limits(study, limits)) and _is_news(study, "tighter limit"):
        _logger.warning(
            "%d finished trials, such as number %d, break the present limits. They no longer set "
            "the standard for pruning, but study.best_trial may still be one of them.",
            len(over),
            over[0].number,
        )
    latest = cache.policy.model.ended[-1:]
    if not trial.params and latest and latest[0].params and _is_news(study, "too soon"):
        _logger.warning(
            "gate is called before any parameter is suggested, so it cannot judge by them. Call "
            "it after the suggestions."
        )


def _save(trial: Trial, record: Record, reasons: list[str]) -> tuple[str, str]:
    outcome = str(record.gate)
    if outcome == "forced":
        reasons = ["force=True", *reasons]
    text = decision_text(outcome, "; ".join(reasons) or "no limits were set")
    trial.set_user_attr(RECORD_KEY, record.to_text())
    trial.set_user_attr(DECISION_KEY, text)
    return outcome, text


def _is_news(study: Study, topic: str) -> bool:
    topics = _mentioned.setdefault(study, set())
    is_new = topic not in topics
    topics.add(topic)
    return is_new


def _warn_if_pruner_is_missing(study: Study) -> None:
    if _is_news(study, "pruner") and (used := study.user_attrs.get(PRUNER_KEY)) is not None:
        warnings.warn(
            f"This study has used {used}, but its pruner is now {type(study.pruner).__name__}, so "
            "gate enforces limits only. Optuna does not store pruners: pass pruner= to load_study.",
            stacklevel=4,
        )


def _mention_blind_sampler(study: Study) -> None:
    if _SAMPLERS_BLIND_TO_PRUNED & {*sampler_names(study)} and _is_news(study, "sampler"):
        _logger.warning(
            "%s ignores pruned trials, so it does not learn from those that gate rejects. TPE "
            "does. To teach it the limits, pass prune_infeasible=False to gate, and return a poor "
            "value without training when the decision's `feasible` is False.",
            type(study.sampler).__name__,
        )
