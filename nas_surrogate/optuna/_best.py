"""The best trial that meets today's limits."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from optuna import Study
from optuna.trial import FrozenTrial

from nas_surrogate.decisions.search import logger
from nas_surrogate.features import Features
from nas_surrogate.limits.builder import InputShape, ModelBuilder
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.limits.standings import Standing, standings, why_none
from nas_surrogate.logs.record import DECISION_KEY, MEASURED_PREFIX, Record, decision_text
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.optuna._study import builder_of, check_study, read_with_limits, trial_logger

if TYPE_CHECKING:
    from torch import nn


def best_trial(
    study: Study,
    constraints: Constraint | Iterable[Constraint] | None = None,
    *,
    build_model: Callable[[dict[str, Any]], nn.Module | Features] | None = None,
    input_shape: InputShape = None,
    objective: int | str | None = None,
) -> FrozenTrial:
    """The best finished trial that meets these limits now, whatever limits it ran under.

    It logs what was measured and what only predicted, and warns if a limit could not be verified.
    What it is not given of the limits, ``build_model`` and ``input_shape``, it takes from the
    study's :class:`SurrogateSampler`.

    Args:
        study: The study, loaded with any sampler and pruner.
        constraints: Limits such as ``LatencyConstraint``. With none, those that ``gate`` had.
        build_model: Takes a trial's parameters and returns its model. With it the leaders are
            built, exported and timed, best first, until one meets the limits. The study keeps
            those measurements. Without it, the figures that the study holds decide.
        input_shape: The shape of one sample, without the batch dimension, or a function from the
            parameters to it.
        objective: In a study with several objectives, the index or name of the one to rank by.

    Returns:
        A copy of the trial. Its ``ns_decision`` attribute says how it stands against each limit,
        and numbers such as ``ns_latency_ms`` are the ones that decided.

    Raises:
        ValueError: If no trial meets the limits. It gives the nearest miss.

    Example:
        >>> import optuna
        >>> from nas_surrogate import SizeConstraint
        >>> from nas_surrogate.optuna import gate
        >>> study = optuna.create_study(direction="maximize")
        >>> for params in (20, 40, 80):
        ...     trial = study.ask()
        ...     _ = gate(trial, Features(params=params, macs=params))
        ...     _ = study.tell(trial, params / 100)
        >>> best_trial(study, SizeConstraint(max_params=50)).user_attrs["ns_decision"]
        'best: 40 parameters, within the limit of 50.'
    """
    check_study("best_trial", study)
    own, index = builder_of(study), _index_of(study, objective)
    log, limits = read_with_limits(study, constraints)
    if own is not None and limits:
        build_model = own.build_model if build_model is None else build_model
        input_shape = own.input_shape if input_shape is None else input_shape
    builder = None if build_model is None else ModelBuilder(build_model, input_shape, limits)
    if builder and not limits:
        raise ValueError("build_model is for measuring against limits. Give constraints too.")
    ranked = standings(log, limits, index)
    for place, one in enumerate(ranked):
        is_out = any(f.broken and f.source == "counted" for f in one.found.findings)
        if builder and not is_out:
            ranked[place] = one = _measured(study, log, one, builder)
            if not one.meets:
                trial_logger.info("Trial %d is passed over: %s.", one.trial.number, one.reason)
        if one.meets:
            _announce(one, ranked[:place], is_built=builder is not None)
            winner = copy.deepcopy(study.get_trials(deepcopy=False)[one.trial.number])
            winner.user_attrs[DECISION_KEY] = decision_text("best", one.reason)
            if limits:
                winner.user_attrs.update(one.found.added_to(Record()).numbers())
            return winner
    raise ValueError(why_none(log, ranked))


def _index_of(study: Study, objective: int | str | None) -> int:
    n_objectives, names = len(study.directions), study.metric_names or []
    if isinstance(objective, str) and objective in names:
        return names.index(objective)
    if objective is None and n_objectives == 1:
        return 0
    if not isinstance(objective, numbers.Integral) or objective not in range(n_objectives):
        raise ValueError(
            f"objective must say which of the study's {n_objectives} objectives to rank by, from "
            f"0 to {n_objectives - 1}{f' or one of {names}' if names else ''}, but got "
            f"{objective!r}."
        )
    return objective


def _measured(study: Study, log: TrialLog, standing: Standing, builder: ModelBuilder) -> Standing:
    trial, timed = standing.trial, [one.record for one in log.trials if one.record.timings]
    try:
        found = builder.check(trial.params, "always", measured=lambda: timed)
    except Exception as error:
        error.add_note(f"best_trial was checking trial {trial.number}, with {dict(trial.params)}.")
        raise
    key = f"{MEASURED_PREFIX}{trial.number}"
    facts = Record.from_attrs(study.user_attrs, key).with_facts(found.added_to(Record()))
    is_measured = any(finding.source == "measured" for finding in found.findings)
    if is_measured and trial.record.with_facts(facts) != trial.record:
        try:
            study.set_user_attr(key, facts.to_text())
        except Exception as error:  # Such as a database that is read-only.
            logger.warning("The study cannot keep what was measured: %r", error)
    return dataclasses.replace(standing, found=found, is_checked=True)


def _announce(winner: Standing, better: Sequence[Standing], *, is_built: bool) -> None:
    number = winner.trial.number
    cure = " Given constraints and build_model, it measures what it can."
    trial_logger.info("Trial %d is the best within the limits: %s.", number, winner.reason)
    if not winner.found.is_verified:
        message = "best_trial returns trial %d, which may break a limit: %s.%s"
        logger.warning(message, number, winner.reason, "" if is_built else cure)
    if unchecked := [one for one in better if not one.is_checked and one.found.is_feasible]:
        logger.warning(
            "best_trial passes over %d better trials, such as number %d, as the study lacks the "
            "figures to check them.%s",
            len(unchecked),
            unchecked[0].trial.number,
            cure,
        )
