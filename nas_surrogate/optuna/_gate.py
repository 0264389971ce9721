"""The check of a trial before it trains."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from optuna import Study, Trial, TrialPruned
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState

from nas_surrogate.decisions.knowledge import settings_of
from nas_surrogate.features import Features
from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.limits.feasibility import FeasibilityResult, examine
from nas_surrogate.logs.record import (
    DECISION_KEY,
    PRUNER_KEY,
    Forecast,
    Record,
    decision_text,
    split_decision,
    timed_records,
)
from nas_surrogate.optuna import _compat
from nas_surrogate.optuna._cache import TrialCache, sampler_names
from nas_surrogate.optuna._pruner import SurrogatePruner

if TYPE_CHECKING:
    from torch import nn, optim

_SAMPLERS_BLIND_TO_PRUNED = {"GPSampler", "NSGAIISampler", "NSGAIIISampler"}
# The feature that each limit is on, where the two differ in name.
_LIMITED_FEATURES = {"params": "nn_total_params", "macs": "true_macs"}

_logger = logging.getLogger("nas_surrogate")
_gated: WeakSet[Trial] = WeakSet()
_mentioned: WeakKeyDictionary[Study, set[object]] = WeakKeyDictionary()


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


class _Verdict(NamedTuple):
    """What becomes of a trial if it meets its limits. With None, the stored reason stands."""

    outcome: str
    reason: str | None = ""
    forecast: Forecast | None = None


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
    A model is timed last, so one that is rejected anyway is spared that.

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
    study = trial.study if isinstance(trial, Trial) else None
    timed = tuple if study is None else functools.partial(_timed_records, study)
    found = _examine(model_or_features, input_shape, as_constraints(constraints), timed)
    if not isinstance(trial, Trial):
        found = found.settled()
        text = decision_text("forced", "; ".join(["not a live trial", *found.reasons]))
        return _decision(found, found.added_to(Record()), text)

    if (caution := found.caution(model_or_features)) and _is_news(trial.study, "features"):
        _logger.warning(caution)
    found, record = _decide(trial, found, force=force, optimizer=optimizer)
    text = trial.user_attrs[DECISION_KEY]
    if record.gate == "rejected" or (record.gate == "infeasible" and prune_infeasible):
        _mention_blind_sampler(trial.study)
        raise TrialPruned(text)
    return _decision(found, record, text)


def _decision(found: FeasibilityResult, record: Record, reason: str) -> Decision:
    return Decision(
        feasible=not record.is_infeasible,
        verified=record.is_verified,
        reason=reason,
        features=found.features,
        ms=found.ms,
    )


def _timed_records(study: Study) -> list[Record]:
    trials = study.get_trials(deepcopy=False)
    return timed_records([study.user_attrs, *(trial.user_attrs for trial in trials)])


def _examine(
    subject: nn.Module | Features | None,
    input_shape: Sequence[int] | None,
    constraints: Sequence[Constraint],
    timed: Callable[[], Sequence[Record]],
) -> FeasibilityResult:
    if subject is not None:
        try:
            return examine(subject, input_shape, constraints, timing="later", measured=timed)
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
    trial: Trial, found: FeasibilityResult, *, force: bool, optimizer: optim.Optimizer | None
) -> tuple[FeasibilityResult, Record]:
    """Put a feasible trial to the pruner, then time it if need be, and save the outcome."""
    study, stored = trial.study, _compat.stored_copy(trial)
    before = _earlier_record(trial, stored)
    if optimizer is not None:
        before = dataclasses.replace(before, optimizer=settings_of(optimizer))
    _mention_tighter_limits(study, found.limits)
    verdict = _Verdict("passed")
    if before.gate not in (None, "infeasible", "rejected"):
        # The first call decided. A later one only adds its limits.
        verdict = _Verdict(str(before.gate), None, before.forecast)
    elif not isinstance(pruner := study.pruner, SurrogatePruner):
        _warn_if_pruner_is_missing(study)
    else:
        verdict, so_far = (
            _Verdict("passed", "the surrogates could not decide"),
            found.added_to(before),
        )
        with pruner._consulting(study) as cache:
            if cache is not None:
                _look_back(cache, trial, found)
                if force or not so_far.is_infeasible:
                    verdict = _ask_policy(cache, trial, so_far, is_dry=pruner._options.dry_run)
            # Saved under the lock, so that threads together keep to max_reject_rate.
            if verdict.outcome == "rejected" and not force:
                return found, _save(trial, stored, before, found, verdict)
    if force:
        verdict = _Verdict("forced", "force=True", verdict.forecast)
    found = found.settled()
    return found, _save(trial, stored, before, found, verdict)


def _ask_policy(cache: TrialCache, trial: Trial, record: Record, *, is_dry: bool) -> _Verdict:
    waiting = dataclasses.replace(
        cache.read(cache.stored[trial.number]),
        features=record.features,
        record=dataclasses.replace(record, gate=None),
        is_feasible=True,
    )
    cache.policy.update(waiting)
    outcome, reason, forecast = cache.policy.gate(waiting)
    is_pretended = is_dry and outcome == "rejected"
    return _Verdict("would be rejected" if is_pretended else outcome, reason, forecast)


def _save(
    trial: Trial,
    stored: FrozenTrial | None,
    before: Record,
    found: FeasibilityResult,
    verdict: _Verdict,
) -> Record:
    record, limits = found.added_to(before), found.reasons
    if found.is_feasible and before.is_infeasible:
        limits = [split_decision(trial.user_attrs)[1].rstrip(".")]
    if record.is_infeasible and (verdict.outcome != "forced" or verdict.reason is None):
        verdict = _Verdict("infeasible")
    record = dataclasses.replace(record, gate=verdict.outcome, forecast=verdict.forecast)
    attrs = record.to_attrs()
    if verdict.reason is not None:
        reason = "; ".join(filter(None, [verdict.reason, *limits])) or "no limits were set"
        attrs[DECISION_KEY] = decision_text(verdict.outcome, reason)
    if stored is not None:
        _compat.set_constraints(trial.study, stored, _for_sampler(trial.study, record))
    known = trial.user_attrs
    for key, value in attrs.items():
        if known.get(key) != value:
            trial.set_user_attr(key, value)
    return record


def _look_back(cache: TrialCache, trial: Trial, found: FeasibilityResult) -> None:
    """Hold earlier trials to today's limits, and see whether the gate is called too soon."""
    study = trial.study
    if limits := {_LIMITED_FEATURES.get(one.name, one.name): one.limit for one in found.findings}:
        cache.set_limits(study, limits)
    latest = cache.policy.model.ended[-1:]
    if not trial.params and latest and latest[0].params and _is_news(study, "too soon"):
        _logger.warning(
            "gate is called before any parameter is suggested, so it cannot judge by them. Call "
            "it after the suggestions."
        )


def _mention_tighter_limits(study: Study, limits: Mapping[str, float]) -> None:
    if not limits or "tighter" in _mentioned.get(study, ()):
        return
    if _is_news(study, frozenset(limits.items())):
        finished = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        over = [one.number for one in finished if _no_longer_fits(one, limits)]
        if over and _is_news(study, "tighter"):
            _logger.warning(
                "%d finished trials, such as number %d, break the present limits, and "
                "study.best_trial may be one of them. For the best that meets the limits, call "
                "nas_surrogate.optuna.best_trial(study, constraints).",
                len(over),
                over[0],
            )


def _no_longer_fits(trial: FrozenTrial, limits: Mapping[str, float]) -> bool:
    with suppress(ValueError):  # The pruner warns of a record that it cannot read.
        record = Record.from_attrs(trial.user_attrs)
        return not record.is_infeasible and bool(record.breaks(limits))
    return False


def _is_news(study: Study, topic: object) -> bool:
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
