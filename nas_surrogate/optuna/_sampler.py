"""The sampler."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.history import read_history
from nas_surrogate.decisions.options import pickled_history, seed_of
from nas_surrogate.features import Features
from nas_surrogate.limits.builder import InputShape, ModelBuilder
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.logs.record import RECORD_KEY, Record
from nas_surrogate.optuna import _compat
from nas_surrogate.optuna._study import OurSampler, StudySearch

if TYPE_CHECKING:
    from torch import nn


class SurrogateSampler(OurSampler):
    """Proposes the candidates that promise the most improvement for what they cost to train.

    It uses the model of learning curves that :class:`SurrogatePruner` does, so it starts from a
    prior and learns from pruned and running trials too. Beside that pruner the two share one
    model, with the pruner's ``surrogate`` and ``columns``. It also works with any other, or none.
    A trial that our pruner stopped may be proposed once more, if it now seems the best bet.

    Args:
        build_model: Takes a dict of parameters, and returns the model or its ``Features``. With it
            the sampler knows each candidate's size, and proposes only models that meet the limits.
            It is called a few times for each trial, and may fail on a candidate.
        input_shape: The shape of one sample, without the batch dimension, or a function from the
            parameters to it.
        constraints: Limits such as ``SizeConstraint``. With them :func:`gate` measures close calls,
            and catches a first trial, drawn before the space is known.
        history: Earlier searches to learn from, as for the pruner.
        seed: Makes a search repeatable in safe mode. Workers may share one.

    Example:
        >>> import optuna
        >>> study = optuna.create_study(sampler=SurrogateSampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_float("x", -5, 5) - 2) ** 2, n_trials=20)
        >>> round(study.best_params["x"])
        2
    """

    def __init__(
        self,
        build_model: Callable[[dict[str, Any]], nn.Module | Features] | None = None,
        input_shape: InputShape = None,
        *,
        constraints: Constraint | Iterable[Constraint] = (),
        history: Any = None,
        seed: int | None = None,
    ) -> None:
        self._seed = seed_of(seed)
        self._builder = ModelBuilder.of(build_model, input_shape, constraints)
        self._history = read_history(history)
        self._fallback = RandomSampler(self._seed % 2**32)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """None is declared, since conditional parameters are proposed jointly with the others."""
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Nothing: see :meth:`sample_independent`."""
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """One value of a whole proposal, which is made again if the trial departs from it."""
        study = _compat.whole_study(study)
        search = StudySearch.of(study, self)
        proposal = search.proposals.get(trial.number)
        if proposal is None or not proposal.answers(trial.params, param_name, param_distribution):
            # Seeded by the trial, so that workers and resumed runs never repeat a draw.
            rng = np.random.default_rng([abs(self._seed), trial.number, len(trial.params)])
            _, fixed = _compat.without_fixed(study.sampler)
            fixed |= {**trial.system_attrs.get("fixed_params", {}), **trial.params}
            distributions = {**trial.distributions, param_name: param_distribution}
            with search.notices.surviving():
                search.refresh(study)
            proposal = search.propose(rng, trial.number, fixed, distributions)
        if param_name not in proposal.params:
            return self._fallback.sample_independent(study, trial, param_name, param_distribution)
        return proposal.params[param_name]

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        """Store the model's size and its standing against the limits, unless the gate has."""
        study = _compat.whole_study(study)
        search = StudySearch.of(study, self)

        def save(record: Record) -> None:
            _compat.set_user_attr(study, trial, RECORD_KEY, record.to_text())
            _compat.set_final_constraints(study, trial, record.violations)

        with search.notices.surviving():
            results = {"value": values[0]} if values else {}
            ending = dataclasses.replace(search.read(trial), state="complete", results=results)
            _compat.set_final_constraints(study, trial, ending.record.violations)
            if state != TrialState.FAIL:
                search.describe(ending, save)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **(self._builder.arguments() if self._builder else {}),
            "history": pickled_history(self._history),
            "seed": self._seed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        SurrogateSampler.__init__(self, **state)
