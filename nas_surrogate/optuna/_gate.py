"""The check of a trial before it trains."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from optuna import Study, Trial, TrialPruned
from optuna.samplers import GPSampler, NSGAIIISampler, NSGAIISampler
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState

from nas_surrogate.decisions.knowledge import settings_of
from nas_surrogate.decisions.search import Notices, has_passed
from nas_surrogate.features import Features
from nas_surrogate.limits.builder import InputShape, shape_for
from nas_surrogate.limits.constraints import Constraint, as_constraints
from nas_surrogate.limits.feasibility import FeasibilityResult, examine
from nas_surrogate.logs.record import DECISION_KEY, PRUNER_KEY, Record, decision_text, timed_records
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import LATENCY
from nas_surrogate.optuna import _compat
from nas_surrogate.optuna._study import StudySearch

if TYPE_CHECKING:
    from torch import nn, optim

_gated: WeakSet[Trial] = WeakSet()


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
    input_shape: InputShape = None,
    *,
    constraints: Constraint | Iterable[Constraint] | None = None,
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
            For our sampler's limits, its ``build_model`` then supplies the model.
        input_shape: The shape of one sample, without the batch dimension. By default our sampler's.
        constraints: Limits such as ``SizeConstraint``, by default our sampler's. How far each is
            missed or met is recorded as an Optuna constraint.
        force: Neither reject nor stop this trial, as for a baseline that you enqueued.
        prune_infeasible: If False, a model that breaks a limit is returned with ``feasible`` False,
            for you to end untrained with a poor value. Samplers other than TPE learn only from
            such completed trials.
        optimizer: The trial's optimiser. Its kind, learning rate, momentum and weight decay tell
            the prior what the parameters do not.

    Raises:
        optuna.TrialPruned: If the trial is rejected.
        ValueError: If a limit can check no model of the search.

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
    limits = as_constraints(() if constraints is None else constraints)
    subject, shape = model_or_features, shape_for(input_shape, trial.params)
    if not isinstance(trial, Trial):
        return _replayed(trial, subject, shape, limits)

    study, stored = trial.study, _compat.stored_copy(trial)
    search = StudySearch.of(study)
    notices, candidate = search.notices, search.read(stored)
    # A record that came with a queued trial is another trial's.
    is_copy = trial not in _gated and _compat.was_queued(stored)
    _gated.add(trial)
    record = Record() if is_copy else candidate.record
    if optimizer is not None:
        record = dataclasses.replace(record, optimizer=settings_of(optimizer))
    if (builder := search.builder) is not None:
        if constraints is None and (subject is not None or not has_passed(record)):
            limits = list(builder.constraints)
        if subject is None and limits:
            subject = builder.model_for(trial.params)
        if subject is not None:
            shape = _agreed_shape(trial, shape, builder.input_shape, subject, notices)
    found = _examine(subject, shape, limits, functools.partial(_timed_records, study))
    asks_model = False
    with notices.surviving():
        search.refresh(study)
        asks_model = not has_passed(record)
    _mention_mistakes(trial, search, found.limits)
    candidate = dataclasses.replace(candidate, record=record)
    save = functools.partial(_save, trial, stored, search)
    found = search.gate(candidate, found, save, asks_model=asks_model, force=force)
    record, text = Record.from_attrs(trial.user_attrs), trial.user_attrs[DECISION_KEY]
    if not force:
        search.insist_on_checks(candidate, found)
    if record.gate == "rejected" or (record.gate == "infeasible" and prune_infeasible):
        _mention_blind_sampler(study, notices)
        raise TrialPruned(text)
    return _decision(found, record, text)


def _replayed(
    trial: FrozenTrial | FixedTrial,
    subject: nn.Module | Features | None,
    shape: Sequence[int] | None,
    limits: Sequence[Constraint],
) -> Decision:
    """Such a trial has no study, so what the sampler would supply comes from its record."""
    is_countable = shape is not None or isinstance(subject, Features) or limits
    found = _examine(subject if is_countable else None, shape, limits, tuple).settled()
    record = found.added_to(Record() if limits else Record.from_attrs(trial.user_attrs))
    text = decision_text("forced", "; ".join(["not a live trial", *found.reasons]))
    return dataclasses.replace(_decision(found, record, text), ms=record.features.get(LATENCY))


def _agreed_shape(
    trial: Trial, given: Sequence[int] | None, own: InputShape, subject: object, notices: Notices
) -> Sequence[int] | None:
    """The gate's shape, or else the sampler's."""
    counted = given or (subject.input_shape if isinstance(subject, Features) else None)
    samplers = shape_for(own, trial.params)
    if counted and samplers and tuple(counted) != tuple(samplers):
        notices.once(
            "shape",
            f"gate counts trial {trial.number} at an input_shape of {tuple(counted)}, but the "
            f"sampler at {tuple(samplers)}, so it misjudges sizes and limits. If the shape is "
            "searched, give the sampler a function from the parameters to the shape.",
        )
    return samplers if given is None else given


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


def _save(trial: Trial, stored: FrozenTrial, search: StudySearch, decided: LoggedTrial) -> None:
    violations = _for_sampler(trial.study, decided.record, search.notices)
    _compat.set_constraints(trial.study, stored, violations)
    known = trial.user_attrs
    for key, value in {**decided.record.to_attrs(), DECISION_KEY: decided.decision}.items():
        if known.get(key) != value:
            trial.set_user_attr(key, value)


def _for_sampler(study: Study, record: Record, notices: Notices) -> Mapping[str, float]:
    """``GPSampler`` raises unless all completed trials have the same constraints."""
    if not isinstance(study.sampler, GPSampler) or not _compat.HAS_TRIAL_CONSTRAINTS:
        return record.violations
    completed = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    names = _compat.constraint_names(completed[0]) if completed else record.violations
    if new := ", ".join(sorted(record.violations.keys() - names)):
        notices.once(
            "new limit",
            "GPSampler needs the same limits in every trial, so Optuna is not told of the new one "
            f"on {new}, and its best_trial may break it. Give gate every limit from the first "
            "trial.",
        )
    return {name: record.violations.get(name, 0.0) for name in names}


def _mention_mistakes(trial: Trial, search: StudySearch, limits: Mapping[str, float]) -> None:
    study, notices = trial.study, search.notices
    with search.lock:
        earlier = list(search.trials.values())
    if limits and notices.is_news(frozenset(limits.items())):
        finished = (one for one in earlier if one.results and not one.record.is_infeasible)
        if over := [one.number for one in finished if one.record.breaks(limits)]:
            notices.once(
                "tighter",
                f"{len(over)} finished trials, such as number {over[0]}, break the present limits, "
                "and study.best_trial may be one of them. For the best that meets the limits, call "
                "nas_surrogate.optuna.best_trial(study, constraints).",
            )
    if search.pruner is None:
        if notices.is_news("pruner") and (used := study.user_attrs.get(PRUNER_KEY)) is not None:
            warnings.warn(
                f"This study has used {used}, but its pruner is now {type(study.pruner).__name__}, "
                "so gate enforces limits only. Optuna does not store pruners: pass pruner= to "
                "load_study.",
                stacklevel=3,
            )
    elif not trial.params and any(one.params and one.state != "running" for one in earlier):
        notices.once(
            "too soon",
            "gate is called before any parameter is suggested, so it cannot judge by them. Call "
            "it after the suggestions.",
        )


def _mention_blind_sampler(study: Study, notices: Notices) -> None:
    if isinstance(study.sampler, GPSampler | NSGAIISampler | NSGAIIISampler):
        notices.once(
            "sampler",
            f"{type(study.sampler).__name__} ignores pruned trials, so it does not learn from "
            "those that gate rejects. TPE does. To teach it the limits, pass "
            "prune_infeasible=False to gate, and return a poor value without training when the "
            "decision's `feasible` is False.",
        )
