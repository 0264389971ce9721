"""What both our tuners do with a proposal and its trial, and the one that wraps another tuner."""

from __future__ import annotations

import copy
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import nni
from nni.tuner import Tuner

from nas_surrogate._internal.checks import check_choice
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import UncheckableError, logger
from nas_surrogate.limits.builder import InputShape
from nas_surrogate.logs.nni_metrics import sample_of, value_of
from nas_surrogate.logs.nni_store import MODES, Mode, StoredProposal
from nas_surrogate.nni._assessor import SurrogateAssessor
from nas_surrogate.nni._checking import FUTILE, Checking
from nas_surrogate.nni._config import read_constraints, read_function, read_tuner
from nas_surrogate.nni._dispatcher import DispatcherState, InDispatcher
from nas_surrogate.nni._space import SearchSpace
from nas_surrogate.nni._state import ExperimentState, sign_of

# The inner tuner needs a new id for each further attempt. NNI's own count up from 0.
_FIRST_SPARE_ID = 1_000_000_000
# A finite grid is followed to its end, unless that would take hours with nothing feasible.
_LONGEST_GRID = 10_000
# Their proposals come sorted, so those which miss a limit come together.
_IN_ORDER = ("GridSearchTuner", "BatchTuner")
# These rank a trial that ends without a result as the worst, so no rejection can be kept from them.
_RANKING_FAILURES = ("PBTTuner", "PPOTuner")


class _GaveUp(nni.NoMoreTrialError):
    """Nothing feasible was found, as opposed to the inner tuner having nothing to propose."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.args = (message,)  # NNI puts the error itself there, so that its repr never ends.


class CheckingTuner(InDispatcher, Checking, Tuner):
    """Sends out only models that meet the limits, and notes how their trials end."""

    def __init__(
        self,
        build_model: Callable[[Any], Any] | str | None,
        input_shape: InputShape | str,
        constraints: Any,
        max_infeasible: int,
        assessor: SurrogateAssessor | None,
    ) -> None:
        Tuner.__init__(self)
        if assessor is not None and not isinstance(assessor, SurrogateAssessor):
            raise TypeError(f"assessor must be a SurrogateAssessor, but got {assessor!r}.")
        checkpoints = self.get_checkpoint_path()
        self._state = assessor._state if assessor else DispatcherState.join(checkpoints, "tuner")
        if (folder := self._state.code_folder) is not None:
            sys.path.append(str(folder))
        limits = read_constraints(constraints, self._state.locate)
        super().__init__(limits, input_shape, max_infeasible)
        self._recall()
        self._build_model = build_model

    def _first_to_pass(self, attempt: Callable[[], Any]) -> Any:
        """Make attempts until one gives parameters, and not None."""
        if self._state.core.is_out_of_time:
            self._state.notices.once("time", "The search has used up its time_budget.")
            raise nni.NoMoreTrialError
        try:
            while not self._is_hopeless:
                if (parameters := attempt()) is not None:
                    return parameters
        except nni.NoMoreTrialError:
            if self._has_passed or not self._futile:
                raise
        self._give_up(self._why_it_stops())

    def _judged(self, parameter_id: int, parameters: Any) -> StoredProposal:
        """Record a proposal and put it to the gate. If it passes, it goes out under this id."""
        trial, given = self._state.add(sample_of(parameters)), self._build_model
        # A copy, since a builder may well pop what it uses.
        own = copy.deepcopy(parameters)
        try:
            self._judge(trial, lambda: given and read_function("build_model", given)(own))
        except UncheckableError as error:
            self._give_up(str(error))
        if not trial.is_turned_away:
            with self._state.lock:
                self._state.proposals[parameter_id] = trial
        return trial

    def _give_up(self, message: str) -> NoReturn:
        self._futile = []  # Asked again, perhaps with a new search space, it tries anew.
        logger.error(message)
        raise _GaveUp(message)

    def receive_trial_result(
        self, parameter_id: int, parameters: Any, value: Any, **kwargs: Any
    ) -> None:
        """Learn from the result."""
        with self._state.lock, self._state.notices.surviving("learn from a trial"):
            self._state.read_reports()
            if (trial := self._state.proposals.get(parameter_id)) is not None:
                if trial.trial_id is None and (trial_id := kwargs.get("trial_job_id")):
                    self._state.name(trial, str(trial_id))
                trial.result = value_of(value)
                self._state.end(trial, success=True)

    def _note_end(self, parameter_id: int, success: bool) -> int:
        """Returns the id of the parameters that the trial really ran with."""
        parameter_id = self._state.received_id(parameter_id)
        with self._state.lock, self._state.notices.surviving("learn from a trial"):
            self._state.read_reports()
            if (trial := self._state.proposals.get(parameter_id)) is not None:
                self._state.end(trial, success=success)
        return parameter_id


class GatedTuner(CheckingTuner):
    """Asks another tuner until it proposes a model that is worth a trial.

    Alone it enforces the limits. Beside a :class:`SurrogateAssessor` it also rejects unpromising
    proposals, by that assessor's settings. The inner tuner gets a poor result for a model that
    breaks a limit, and none for an unpromising one. Neither counts towards ``maxTrialNumber``.

    Args:
        tuner: A tuner, a name such as ``"TPE"``, or a mapping as under ``tuner:`` in a config.
        build_model: A function from a trial's parameters to its model or its ``Features``, or the
            function's name as ``"module:function"``.
        input_shape: The shape of one sample, without the batch dimension, or a function from the
            parameters to it.
        constraints: Limits such as ``SizeConstraint``, or mappings of their arguments.
        optimize_mode: Passed on to a tuner that is given by name. It is needed only if neither
            that tuner nor an assessor shows the direction.
        max_infeasible: After this many proposals in a row that break a limit or cannot be built,
            it gives up and names the nearest miss. Once one has passed, after five times as many.
            A finite grid is followed to its end, for up to 10,000 more.
        assessor: The assessor to work with, for use outside an experiment, where they cannot meet.

    Example:
        >>> from nas_surrogate import Features
        >>> def build(parameters):
        ...     return Features(params=parameters["width"] * 10, macs=0)
        >>> tuner = GatedTuner("Random", build, None, {"max_params": 200})
        >>> tuner.update_search_space({"width": {"_type": "choice", "_value": [16, 32, 64]}})
        >>> tuner.generate_parameters(0)
        {'width': 16}
    """

    def __init__(
        self,
        tuner: Tuner | str | Mapping[str, Any],
        build_model: Callable[[Any], Any] | str,
        input_shape: InputShape | str,
        constraints: Any = (),
        *,
        optimize_mode: Mode | None = None,
        max_infeasible: int = 200,
        assessor: SurrogateAssessor | None = None,
    ) -> None:
        if optimize_mode is not None:
            check_choice("optimize_mode", optimize_mode, MODES)
        super().__init__(build_model, input_shape, constraints, max_infeasible, assessor)
        read_function("build_model", build_model)
        inner = read_tuner(tuner, optimize_mode, self._state.code_folder)
        self._inner = InnerTuner(inner, self._state, optimize_mode)
        self._state.configure(mode=self._state.mode or self._inner.mode)
        self._last_spare_id = _FIRST_SPARE_ID - 1
        self._inner_ids: dict[int, int] = {}
        self._outer_ids: dict[int, int] = {}
        self._late: deque[tuple[int, Any]] = deque()
        self._send: Callable[[int, Any], None] | None = None
        self._serving_threads: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        inner = {**vars(self._inner), "_state": None, "_lock": None}
        return {**super().__getstate__(), "_inner": inner, "_serving_threads": set()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        inner, self._inner = vars(self)["_inner"], InnerTuner.__new__(InnerTuner)
        vars(self._inner).update(inner, _state=self._state, _lock=threading.RLock())

    def update_search_space(self, search_space: Mapping[str, Any]) -> None:
        """Pass the search space on."""
        self._inner.call("update_search_space", search_space)
        n_points, is_in_order = SearchSpace(search_space).n_points, self._inner.is_one_of(_IN_ORDER)
        # A rejection that costs no trial, and that the inner tuner never sees, misleads nobody.
        sampling: Sampling = "adaptive" if self._inner.is_one_of(_RANKING_FAILURES) else "blind"
        if is_in_order and self._state.length >= n_points:
            sampling = "exhaustive"
        self._state.configure(space=search_space, sampling=sampling)
        if is_in_order and n_points < math.inf:
            self._n_expected = max(self._n_expected, int(min(n_points, _LONGEST_GRID)))
        if self._inner.mode not in (None, self._state.mode):
            self._state.notices.once(
                "mode",
                f"The inner tuner is set to {self._inner.mode}, but the assessor to "
                f"{self._state.mode}. One of them works against you: set optimize_mode on both.",
            )

    def generate_parameters(self, parameter_id: int, **kwargs: Any) -> Any:
        """The first proposal that passes. Raises ``NoMoreTrialError`` if none does."""
        with self._serving():
            return self._ask(parameter_id, kwargs, in_batch=False)

    def generate_multiple_parameters(
        self, parameter_id_list: Sequence[int], **kwargs: Any
    ) -> list[Any]:
        """A proposal for each id, or fewer if there are no more."""
        results: list[Any] = []
        with self._serving(), suppress(_GaveUp):
            for index, parameter_id in enumerate(parameter_id_list):
                try:
                    parameters = self._ask(parameter_id, kwargs, in_batch=True)
                except _GaveUp:
                    raise
                except nni.NoMoreTrialError:
                    continue  # The inner tuner may note each id, and send its proposal later.
                # NNI pairs the results with the first ids, so none may follow a gap.
                if len(results) == index:
                    results.append(parameters)
                elif self._send is not None:
                    self._send(parameter_id, parameters)
        return results

    def receive_trial_result(
        self, parameter_id: int, parameters: Any, value: Any, **kwargs: Any
    ) -> None:
        """Learn from the result, and pass it on."""
        super().receive_trial_result(parameter_id, parameters, value, **kwargs)
        with self._serving():
            inner_id = self._inner_ids.get(parameter_id, parameter_id)
            self._inner.result(inner_id, parameters, value, **kwargs)

    def trial_end(self, parameter_id: int, success: bool, **kwargs: Any) -> None:
        """Pass the end on, with its last report as the result if our assessor stopped the trial."""
        parameter_id = self._note_end(parameter_id, success)
        trial = self._state.proposals.get(parameter_id)
        with self._serving():
            self._inner.end(self._inner_ids.get(parameter_id, parameter_id), success, trial)

    def import_data(self, data: Sequence[Mapping[str, Any]]) -> None:
        """Learn from earlier results, as NNI supplies them on a resume, and pass them on."""
        with self._state.lock, self._state.notices.surviving("learn from imported results"):
            data = self._state.take_in(data)
        self._inner.call("import_data", data)

    def load_checkpoint(self) -> None:
        """Pass the call on. Our own decisions were read at the start."""
        self._inner.call("load_checkpoint")

    def save_checkpoint(self) -> None:
        """Pass the call on. Our own decisions were saved as they were made."""
        self._inner.call("save_checkpoint")

    def _on_exit(self) -> None:
        self._inner.call("_on_exit")

    def _on_error(self) -> None:
        self._inner.call("_on_error")

    def _ask(self, outer_id: int, kwargs: Mapping[str, Any], *, in_batch: bool) -> Any:
        if "st_callback" in kwargs:
            self._send, kwargs = kwargs["st_callback"], {**kwargs, "st_callback": self._on_late}

        def attempt() -> Any:
            # The first has NNI's own id, so the inner tuner notices nothing if it passes.
            with self._state.lock:
                inner_id = outer_id
                if outer_id in self._outer_ids:
                    inner_id = self._last_spare_id = self._last_spare_id + 1
                self._outer_ids[inner_id] = outer_id
            try:
                parameters = self._inner.propose(inner_id, kwargs, in_batch=in_batch)
            except nni.NoMoreTrialError:
                if len(self._state.trials) >= self._state.space.n_points:  # Else it may be waiting.
                    self._mention_untrained()
                raise
            return parameters if self._passes(inner_id, parameters) else None

        return self._first_to_pass(attempt)

    def _passes(self, inner_id: int, parameters: Any) -> bool:
        trial = self._judged(outer_id := self._outer_ids[inner_id], parameters)
        self._inner.note(trial, parameters)
        if trial.is_turned_away:
            self._inner.end(inner_id, False, trial)
        else:
            self._inner_ids[outer_id] = inner_id
        return not trial.is_turned_away

    def _on_late(self, inner_id: int, parameters: Any) -> None:
        """Take a proposal that the inner tuner had put off, as Evolution and PBT do."""
        with self._serving():
            self._late.append((inner_id, parameters))

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """Late proposals wait for the outermost call to end, so no tuner is called from within."""
        if (thread := threading.get_ident()) in self._serving_threads:
            yield
            return
        self._serving_threads.add(thread)
        try:
            yield
            while self._late:
                with suppress(IndexError, nni.NoMoreTrialError):  # Another thread may be first.
                    self._send_late(*self._late.popleft())
        finally:
            self._serving_threads.remove(thread)

    def _send_late(self, inner_id: int, parameters: Any) -> None:
        assert self._send is not None
        outer_id = self._outer_ids.setdefault(inner_id, inner_id)
        if self._state.core.is_out_of_time or not self._passes(inner_id, parameters):
            parameters = self._ask(outer_id, {"st_callback": self._send}, in_batch=True)
        self._send(outer_id, parameters)


class InnerTuner:
    """Calls a tuner from one thread at a time, and in the order that tuners expect.

    Attributes:
        mode: The direction that the tuner optimises in, if it shows it or was given one.
    """

    def __init__(self, tuner: Any, state: ExperimentState, mode: Mode | None) -> None:
        self.tuner = tuner
        shown = getattr(tuner, "optimize_mode", getattr(tuner, "_optimize_mode", None))
        shown = getattr(shown, "value", shown)
        self.mode: Mode | None = shown if shown in MODES else mode
        if mode not in (None, self.mode):
            raise ValueError(
                f"optimize_mode is {mode!r}, but the inner tuner's is {self.mode!r}. "
                "Give both the same."
            )
        self._state = state
        self._lock = threading.RLock()
        self._answered: set[int] = set()
        self._ended: set[int] = set()
        self._proposed: dict[int, Any] = {}
        # On a resume NNI imports the results, but knows nothing of what was turned away.
        self._untaught = [trial.number for trial in state.trials]

    def is_one_of(self, names: Container[str]) -> bool:
        """Whether the tuner derives from a class with one of these names."""
        return any(kind.__name__ in names for kind in type(self.tuner).__mro__)

    def note(self, trial: StoredProposal, parameters: Any) -> None:
        """Keep a proposal as it was made, since a stored trial holds only what JSON can."""
        self._proposed[trial.number] = copy.deepcopy(parameters)

    def call(self, method: str, *args: Any) -> None:
        """Pass a call on, if the tuner has that method."""
        with self._lock:
            if hasattr(self.tuner, method):
                getattr(self.tuner, method)(*args)

    def propose(self, parameter_id: int, kwargs: Mapping[str, Any], *, in_batch: bool) -> Any:
        """The next proposal. Raises ``NoMoreTrialError`` if there is none, for now or for good."""
        with self._lock:
            self._catch_up()
            self._answered.discard(parameter_id)
            self._ended.discard(parameter_id)
            if not (in_batch and hasattr(self.tuner, "generate_multiple_parameters")):
                return self.tuner.generate_parameters(parameter_id, **kwargs)
            # Evolution, PBT and PPO keep their books in this method.
            for parameters in self.tuner.generate_multiple_parameters([parameter_id], **kwargs):
                return parameters
            raise nni.NoMoreTrialError

    def result(self, parameter_id: int, parameters: Any, value: Any, **kwargs: Any) -> None:
        """Pass a result on. It may come after the trial's end, which has another thread."""
        with self._lock:
            try:
                self.tuner.receive_trial_result(parameter_id, parameters, value, **kwargs)
            except Exception:
                if parameter_id not in self._ended:
                    raise
                self._import([(parameters, value)])  # TPE has forgotten the id by now.
            self._answered.add(parameter_id)

    def end(self, parameter_id: int, success: bool, trial: StoredProposal | None) -> None:
        """Pass an end on. A miss or a stop comes with a value, or TPE would learn nothing."""
        with self._lock:
            if trial is None:
                return self.call("trial_end", parameter_id, success)
            if parameter_id in self._ended:
                return None
            if _needs_feedback(trial) and parameter_id not in self._answered:
                if (value := self._feedback(trial, self._scores())) is None:
                    self._untaught.append(trial.number)
                else:
                    with self._state.notices.surviving("tell the inner tuner of a rejection"):
                        self.result(parameter_id, self._parameters(trial), value)
            self._ended.add(parameter_id)
            return self.call("trial_end", parameter_id, success or parameter_id in self._answered)

    def _catch_up(self) -> None:
        """Teach what had to wait until a result showed the metric's scale."""
        if self._untaught and (scores := self._scores()):
            trials, self._untaught = self._state.numbered(self._untaught), []
            if untaught := [*filter(_needs_feedback, trials)]:
                self._import([(self._parameters(e), self._feedback(e, scores)) for e in untaught])

    def _parameters(self, trial: StoredProposal) -> Any:
        return self._proposed.get(trial.number, trial.parameters)

    def _import(self, results: Sequence[tuple[Any, Any]]) -> None:
        with self._state.notices.surviving("import results into the inner tuner"):
            self.call("import_data", [{"parameter": p, "value": value} for p, value in results])

    def _scores(self) -> list[float]:
        """The values seen so far, with greater as better. Empty if the direction is unknown."""
        if (mode := self.mode or self._state.mode) is None:
            return []
        with self._state.lock:
            values = [_outcome_value(trial) for trial in self._state.trials]
        return [sign_of(mode) * value for value in values if value is not None]

    def _feedback(self, trial: StoredProposal, scores: Sequence[float]) -> float | None:
        """A stopped trial's last report. Else worse than any, the more so the further it missed."""
        if (value := _outcome_value(trial)) is not None or not scores:
            return value
        worst, best = min(scores), max(scores)
        # A margin on the metric's own scale: a huge one would flatten a Gaussian process.
        margin = max(best - worst, abs(worst), abs(best)) or 1.0
        miss = max([0.0, *trial.record.violations.values()])
        return sign_of(self.mode or self._state.mode) * (worst - margin * (1 + miss / (1 + miss)))


def _needs_feedback(trial: StoredProposal) -> bool:
    """An unpromising proposal gets none, or the tuner would shun its neighbours on our guess."""
    is_stopped = trial.outcome == "stopped" and trial.state == "pruned"
    return is_stopped or trial.outcome in FUTILE


def _outcome_value(trial: StoredProposal) -> float | None:
    value = trial.curve[-1] if trial.state == "pruned" and trial.curve else trial.value
    return value if value is not None and math.isfinite(value) else None
