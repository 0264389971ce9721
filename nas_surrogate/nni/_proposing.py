"""The tuner that proposes from our own model."""

from __future__ import annotations

import numbers
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import nni
import numpy as np

from nas_surrogate._internal.checks import check_choice
from nas_surrogate.decisions.history import read_history
from nas_surrogate.decisions.space import Space
from nas_surrogate.limits.builder import InputShape
from nas_surrogate.logs.nni_metrics import canonical_json, plain
from nas_surrogate.logs.nni_store import MODES, Mode
from nas_surrogate.nni._config import read_function
from nas_surrogate.nni._space import FlatSpace, check_space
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
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be a whole number or None, but got {seed!r}.")
        self._seed = secrets.randbits(32) if seed is None else abs(int(seed))
        super().__init__(build_model, input_shape, constraints, _MAX_INFEASIBLE, assessor)
        self._checker.n_expected = 0  # Unlike an inner tuner, it remembers its misses on a resume.
        self._state.propose_by(optimize_mode, read_history(self._state.locate_history(history)))

    def update_search_space(self, search_space: Mapping[str, Any]) -> None:
        """Propose from this space. What earlier trials showed still counts."""
        check_space(search_space)
        self._state.set_space(search_space)

    def generate_parameters(self, parameter_id: int, **kwargs: Any) -> Any:
        """The next candidate. Raises ``NoMoreTrialError`` if none fits, or all have been tried."""
        state, checker = self._state, self._checker
        check_space(state.space)
        self._check_time()
        state.read_reports()
        while not checker.is_hopeless:
            if (parameters := self._untried()) is None:
                if checker.futile and not checker.has_passed:
                    break
                state.notices.once("spent", "The search has tried all that its search space holds.")
                raise nni.NoMoreTrialError
            if not (trial := self._judged(parameters)).is_turned_away:
                with state.lock:
                    state.proposals[parameter_id] = trial
                return parameters
        self._give_up()

    def generate_multiple_parameters(
        self, parameter_id_list: Sequence[int], **kwargs: Any
    ) -> list[Any]:
        """A candidate for each id, or for the first ones if there are no more."""
        results = []
        with suppress(nni.NoMoreTrialError):
            for parameter_id in parameter_id_list:
                results.append(self.generate_parameters(parameter_id))
        return results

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

    def load_checkpoint(self) -> None:
        """Nothing is left to do: the saved decisions were read at the start."""

    def save_checkpoint(self) -> None:
        """Nothing is left to do: each decision was saved as it was made."""

    def _load_builder(self) -> None:
        if self._build_model is None and self._checker.constraints:
            raise ValueError(
                "constraints need build_model, a function from a trial's parameters to its model, "
                "or its name as 'module:function'."
            )
        build = (
            None if self._build_model is None else read_function("build_model", self._build_model)
        )
        self._build, self._state.builder = build or (lambda _: None), self._checker.builder(build)

    def _untried(self) -> dict[str, Any] | None:
        """The model does not know how NNI rounds, nor at first which nested parameters count."""
        with self._state.lock:
            n_runs: Counter[str] = Counter()
            for trial in self._state.trials:
                # As for the proposer, only a trial that was stopped may deserve a second run.
                is_stopped = trial.outcome == "stopped" and trial.state == "pruned"
                n_runs[canonical_json(trial.parameters)] += 1 if is_stopped else 2
            untried = (one for one in self._candidates() if n_runs[canonical_json(plain(one))] < 2)
            return next(untried, None)

    def _candidates(self) -> Iterator[dict[str, Any]]:
        state = self._state
        rng = np.random.default_rng([self._seed, len(state.trials)])
        flat, space = FlatSpace(state.space), Space()
        space.learn(dict.fromkeys(flat.distributions), flat.distributions)
        rows = space.encode([])
        with state.notices.surviving("propose a candidate, and draws such ones at random"):
            best = space.encode([state.propose(rng)])
            reach = np.full(_N_NEIGHBOURS, _REACH)
            rows = np.vstack([best, space.mutate(best.repeat(_N_NEIGHBOURS, axis=0), reach, rng)])
        for row in np.vstack([rows, space.draw(_N_DRAWS, rng)]):
            yield flat.nested(space.decode(row))
