"""The tuner that proposes from our own model."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import nni
import numpy as np

from nas_surrogate._internal.checks import check_choice, check_mapping
from nas_surrogate.decisions.history import read_history
from nas_surrogate.decisions.options import Options, seed_of
from nas_surrogate.decisions.space import Space
from nas_surrogate.limits.builder import InputShape, ModelBuilder
from nas_surrogate.logs.nni_metrics import canonical_json, plain
from nas_surrogate.logs.nni_store import MODES, Mode
from nas_surrogate.nni._config import read_function
from nas_surrogate.nni._space import SearchSpace
from nas_surrogate.nni._tuner import CheckingTuner

if TYPE_CHECKING:
    from nas_surrogate.nni._assessor import SurrogateAssessor

# A proposal that breaks a limit is already the nearest miss among dozens of models.
_MAX_INFEASIBLE = 10
# What stands in for a proposal that has been tried: its neighbours, and then any point.
_N_NEIGHBOURS = 64
_REACH = 0.2
_N_DRAWS = 2000


class SurrogateTuner(CheckingTuner):
    """Proposes the candidates that promise the most improvement for what they cost to train.

    It is Optuna's ``SurrogateSampler`` for NNI: it starts from a prior, and learns from stopped
    and running trials too. Beside a :class:`SurrogateAssessor` the two share one model, with that
    assessor's ``surrogate`` and ``columns``. It also works with any other assessor, or none.
    A trial that was stopped may be proposed once more, if it now seems the best bet.

    Args:
        optimize_mode: ``"maximize"`` or ``"minimize"``.
        build_model: A function from a trial's parameters to its model or its ``Features``, or the
            function's name as ``"module:function"``. With it the tuner knows each candidate's
            size. It is called a few times for each trial, and may fail on a candidate.
        input_shape: The shape of one sample, without the batch dimension, or a function from the
            parameters to it.
        constraints: Limits such as ``SizeConstraint``, or mappings of their arguments. No model
            that breaks one is sent out. If none fits, it gives up and names the nearest miss.
        history: Earlier searches to learn from, as for the assessor.
        seed: Makes a search repeatable in safe mode, as long as trials report in the same order.
        assessor: The assessor to work with, for use outside an experiment, where they cannot meet.

    Example:
        >>> from nas_surrogate import Features
        >>> def build(parameters):
        ...     return Features(params=parameters["width"] * 10, macs=0)
        >>> tuner = SurrogateTuner("maximize", build, constraints={"max_params": 200})
        >>> tuner.update_search_space({"width": {"_type": "choice", "_value": [16, 32, 64]}})
        >>> tuner.generate_parameters(0)
        {'width': 16}
    """

    def __init__(
        self,
        optimize_mode: Mode = "maximize",
        build_model: Callable[[Any], Any] | str | None = None,
        input_shape: InputShape | str = None,
        constraints: Any = (),
        *,
        history: Any = None,
        seed: int | None = None,
        assessor: SurrogateAssessor | None = None,
    ) -> None:
        check_choice("optimize_mode", optimize_mode, MODES)
        self._seed = abs(seed_of(seed))
        super().__init__(build_model, input_shape, constraints, _MAX_INFEASIBLE, assessor)
        self._n_expected = 0  # Unlike an inner tuner, it remembers its misses on a resume.
        logs = read_history(self._state.locate(history, os.path.exists))
        self._join(mode=optimize_mode, history=logs)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        self._join()

    def update_search_space(self, search_space: Mapping[str, Any]) -> None:
        """Propose from this space. What earlier trials showed still counts."""
        SearchSpace(check_mapping("The search space", search_space)).check()
        self._state.configure(space=search_space)

    def generate_parameters(self, parameter_id: int, **kwargs: Any) -> Any:
        """The next candidate. Raises ``NoMoreTrialError`` if none fits, or all have been tried."""
        self._state.space.check()
        self._state.read_reports()

        def attempt() -> Any:
            parameters = self._untried()
            return None if self._judged(parameter_id, parameters).is_turned_away else parameters

        return self._first_to_pass(attempt)

    def trial_end(self, parameter_id: int, success: bool, **kwargs: Any) -> None:
        """Learn from the trial, whether it finished, was stopped or failed."""
        self._note_end(parameter_id, success)

    def import_data(self, data: Sequence[Mapping[str, Any]]) -> None:
        """Learn from earlier results. One whose model breaks a limit sets no standard."""
        with self._state.lock, self._state.notices.surviving("learn from imported results"):
            n_known = len(self._state.trials)
            self._state.take_in(data)
            for trial in self._state.trials[n_known:]:
                if (builder := self._state.builder) and (built := builder(plain(trial.parameters))):
                    trial.record = built
                    self._state.save(trial)

    def _join(self, **settings: Any) -> None:
        """From now on the model chooses the proposals, with the assessor's options if any."""
        state, given = self._state, self._build_model
        build = None if given is None else read_function("build_model", given)
        state.builder = ModelBuilder.of(build, self._input_shape, self._constraints)
        state.configure(sampling="ours", options=state.core.options or Options(), **settings)

    def _untried(self) -> dict[str, Any]:
        """The model does not know how NNI rounds, nor at first which nested parameters count."""
        with (state := self._state).lock:
            n_runs: Counter[str] = Counter()
            for trial in state.trials:
                # As for the proposer, only a trial that was stopped may deserve a second run.
                is_stopped = trial.outcome == "stopped" and trial.state == "pruned"
                n_runs[canonical_json(trial.parameters)] += 1 if is_stopped else 2
            for parameters in map(state.space.nested, self._candidates()):
                if n_runs[canonical_json(plain(parameters))] < 2:
                    return parameters
        state.notices.once("spent", "The search has tried all that its search space holds.")
        raise nni.NoMoreTrialError

    def _candidates(self) -> Iterator[dict[str, Any]]:
        state, space, ranges = self._state, Space(), self._state.space.distributions
        rng = np.random.default_rng([self._seed, len(state.trials)])
        space.learn(dict.fromkeys(ranges), ranges)
        best = space.encode([state.core.propose(rng, state.next_number, {}, ranges).params])
        near = space.mutate(best.repeat(_N_NEIGHBOURS, axis=0), np.full(_N_NEIGHBOURS, _REACH), rng)
        return map(space.decode, np.vstack([best, near, space.draw(_N_DRAWS, rng)]))
