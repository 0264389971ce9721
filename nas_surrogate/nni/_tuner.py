"""What both our tuners do with a proposal and its trial, and the one that wraps another tuner."""

from __future__ import annotations

import copy
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

import nni
from nni.tuner import Tuner

from nas_surrogate._internal.checks import check_choice
from nas_surrogate.decisions.policy import Sampling
from nas_surrogate.decisions.search import UncheckableError, logger
from nas_surrogate.limits.builder import InputShape
from nas_surrogate.logs.nni_metrics import sample_of, value_of
from nas_surrogate.logs.nni_store import MODES, Mode, StoredProposal
from nas_surrogate.nni._assessor import SurrogateAssessor
from nas_surrogate.nni._config import read_constraints, read_function, read_shape, read_tuner
from nas_surrogate.nni._dispatcher import DispatcherState
from nas_surrogate.nni._first_release import upgraded
from nas_surrogate.nni._space import n_points
from nas_surrogate.nni._state import ConstraintChecker, ExperimentState, KeepsState, sign_of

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


class CheckingTuner(Tuner, KeepsState):
    """Sends out only models that meet the limits, and notes how their trials end."""

    def __init__(
        self,
        build_model: Callable[[Any], Any] | str | None,
        input_shape: InputShape | str,
        constraints: Any,
        max_infeasible: int,
        assessor: SurrogateAssessor | None,
    ) -> None:
        super().__init__()
        if assessor is not None and not isinstance(assessor, SurrogateAssessor):
            raise TypeError(f"assessor must be a SurrogateAssessor, but got {assessor!r}.")
        self._state: DispatcherState = (
            assessor._state
            if assessor
            else DispatcherState.join(self.get_checkpoint_path(), "tuner")
        )
        if (folder := self._state.code_folder) is not None:
            sys.path.append(str(folder))
        limits = read_constraints(constraints, self._state.locate)
        self._checker = ConstraintChecker(limits, read_shape(input_shape), max_infeasible)
        self._checker.recall(self._state.trials)
        self._build_model = build_model
        self._load_builder()

    def __getstate__(self) -> dict[str, Any]:
        parts = {"_state": self._state.snapshot(), "_checker": self._checker.snapshot()}
        return {**vars(self), **parts, "_build": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.__dict__.update(pickled)
        self._state = DispatcherState.from_snapshot(pickled["_state"])
        self._checker = ConstraintChecker.from_snapshot(pickled["_checker"], self._state)
        self._load_builder()

    def _load_builder(self) -> None:
        self._build = read_function("build_model", self._build_model)

    def _judged(self, parameters: Any) -> StoredProposal:
        """Record a proposal, hold it to the limits, and put it to the gate."""
        trial = self._state.add(sample_of(parameters))
        try:
            # A copy, since a builder may well pop what it uses.
            self._checker.admits(
                self._state, trial, lambda: self._build(copy.deepcopy(parameters)), asks_model=True
            )
        except UncheckableError as error:
            self._give_up(str(error))
        return trial

    def _check_time(self) -> None:
        if self._state.is_out_of_time:
            self._state.notices.once("time", "The search has used up its time_budget.")
            raise nni.NoMoreTrialError

    def _give_up(self, message: str = "") -> NoReturn:
        message = message or self._checker.why_it_stops()
        self._checker.futile = []  # Asked again, perhaps with a new search space, it tries anew.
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
        with self._state.notices.surviving("read the experiment's database"):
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
        inner = read_tuner(tuner, optimize_mode, self._state.code_folder)
        self._inner = InnerTuner(inner, self._state, optimize_mode)
        self._state.mode = self._state.mode or self._inner.mode
        self._n_points = math.inf
        self._last_spare_id = _FIRST_SPARE_ID - 1
        self._inner_ids: dict[int, int] = {}
        self._outer_ids: dict[int, int] = {}
        self._late: deque[tuple[int, Any]] = deque()
        self._send: Callable[[int, Any], None] | None = None
        self._serving_threads: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        own = {"_inner": self._inner.snapshot(), "_serving_threads": set()}
        return {**super().__getstate__(), **own}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = upgraded(pickled)
        super().__setstate__(pickled)
        self._inner = InnerTuner.from_snapshot(pickled["_inner"], self._state)

    def update_search_space(self, search_space: Mapping[str, Any]) -> None:
        """Pass the search space on."""
        self._inner.call("update_search_space", search_space)
        self._state.set_space(search_space)
        with self._state.notices.surviving("count the search space"):
            self._n_points = n_points(search_space) if search_space else math.inf
            self._state.sample_by(self._sampling())
        if self._inner.is_one_of(_IN_ORDER) and self._n_points < math.inf:
            n_ordered = int(min(self._n_points, _LONGEST_GRID))
            self._checker.n_expected = max(self._checker.n_expected, n_ordered)
        if self._inner.mode not in (None, self._state.mode):
            self._state.notices.once(
                "mode",
                f"The inner tuner is set to {self._inner.mode}, but the assessor to "
                f"{self._state.mode}. One of them works against you: set optimize_mode on both.",
            )

    def generate_parameters(self, parameter_id: int, **kwargs: Any) -> Any:
        """The first proposal that passes. Raises ``NoMoreTrialError`` if none does."""
        with self._serving():
            return self._first_to_pass(parameter_id, kwargs, in_batch=False)

    def generate_multiple_parameters(
        self, parameter_id_list: Sequence[int], **kwargs: Any
    ) -> list[Any]:
        """A proposal for each id, or fewer if there are no more."""
        results: list[Any] = []
        with self._serving(), suppress(_GaveUp):
            for index, parameter_id in enumerate(parameter_id_list):
                try:
                    parameters = self._first_to_pass(parameter_id, kwargs, in_batch=True)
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

    def _first_to_pass(self, outer_id: int, kwargs: Mapping[str, Any], *, in_batch: bool) -> Any:
        if "st_callback" in kwargs:
            self._send, kwargs = kwargs["st_callback"], {**kwargs, "st_callback": self._on_late}
        self._check_time()
        checker = self._checker
        # The first attempt has NNI's own id, so the inner tuner notices nothing if it passes.
        inner_id = self._spare_id() if outer_id in self._outer_ids else outer_id
        while not checker.is_hopeless:
            self._outer_ids[inner_id] = outer_id
            try:
                parameters = self._inner.propose(inner_id, kwargs, in_batch=in_batch)
            except nni.NoMoreTrialError:
                if len(self._state.trials) >= self._n_points:  # Else it may only be waiting.
                    self._state.mention_untrained()
                if checker.has_passed or not checker.futile:
                    raise
                break
            if self._passes(inner_id, parameters):
                return parameters
            inner_id = self._spare_id()
        self._give_up()

    def _sampling(self) -> Sampling:
        """A rejection that costs no trial, and that the inner tuner never sees, misleads nobody."""
        if self._inner.is_one_of(_RANKING_FAILURES):
            return "adaptive"
        has_trials_for_all = self._state.length >= self._n_points
        return "exhaustive" if self._inner.is_one_of(_IN_ORDER) and has_trials_for_all else "blind"

    def _spare_id(self) -> int:
        with self._state.lock:
            self._last_spare_id += 1
            return self._last_spare_id

    def _passes(self, inner_id: int, parameters: Any) -> bool:
        trial = self._judged(parameters)
        self._inner.note(trial, parameters)
        if trial.is_turned_away:
            self._inner.end(inner_id, False, trial)
            return False
        outer_id = self._outer_ids.get(inner_id, inner_id)
        with self._state.lock:
            self._inner_ids[outer_id], self._state.proposals[outer_id] = inner_id, trial
        return True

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
        if not self._passes(inner_id, parameters):
            parameters = self._first_to_pass(outer_id, {"st_callback": self._send}, in_batch=True)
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
        self._untaught = list(state.trials)

    def snapshot(self) -> dict[str, Any]:
        """Its form in a pickle."""
        untaught = [trial.number for trial in self._untaught]
        return {**vars(self), "_untaught": untaught, "_state": None, "_lock": None}

    @classmethod
    def from_snapshot(cls, snapshot: Mapping[str, Any], state: ExperimentState) -> Self:
        """The inverse of :meth:`snapshot`."""
        inner = cls.__new__(cls)
        untaught = state.numbered(snapshot["_untaught"])
        vars(inner).update(snapshot, _untaught=untaught, _state=state, _lock=threading.RLock())
        return inner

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
                    self._untaught.append(trial)
                else:
                    with self._state.notices.surviving("tell the inner tuner of a rejection"):
                        self.result(parameter_id, self._parameters(trial), value)
            self._ended.add(parameter_id)
            return self.call("trial_end", parameter_id, success or parameter_id in self._answered)

    def _catch_up(self) -> None:
        """Teach what had to wait until a result showed the metric's scale."""
        if self._untaught and (scores := self._scores()):
            untaught, self._untaught = list(filter(_needs_feedback, self._untaught)), []
            if untaught:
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
    return is_stopped or trial.outcome in ("infeasible", "broken")


def _outcome_value(trial: StoredProposal) -> float | None:
    value = trial.curve[-1] if trial.state == "pruned" and trial.curve else trial.value
    return value if value is not None and math.isfinite(value) else None
