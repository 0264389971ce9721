"""The assessor."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from nni.assessor import Assessor, AssessResult

from nas_surrogate._internal.checks import check_mapping
from nas_surrogate.logs.nni_metrics import metadata_of, value_of
from nas_surrogate.logs.nni_store import Mode
from nas_surrogate.nni._core import DecisionCore
from nas_surrogate.nni._dispatcher import DispatcherState
from nas_surrogate.nni._first_release import upgraded
from nas_surrogate.surrogates.base import Surrogate

# Under this many trials, none can be cut short at the start. Past the other, waiting saves no more.
_MIN_TRIALS_TO_WAIT = 5
_LATEST_DEADLINE = 30


class SurrogateAssessor(Assessor):
    """Stops trials from their curves, by the same rules as Optuna's ``SurrogatePruner``.

    Trials that use :func:`report` are also judged by their parameters and their model. Beside a
    :class:`GatedTuner`, it lets that tuner reject unpromising proposals before they train. Inside
    an experiment it saves each decision, and a resumed experiment goes on from them.

    Args:
        optimize_mode: ``"maximize"`` or ``"minimize"``.
        surrogate: The prior: a built-in name, a path, or what ``nas_surrogate.load`` returns.
            By default it is ``"lemur-prior"``.
        max_steps: The number of intermediate results of a full trial. If it is omitted, nothing
            is stopped until a trial has finished and shown it.
        max_reject_rate: The highest share of feasible proposals that the tuner may reject.
        seed: Picks the few doubtful trials that are let through as a check.
        finish_by: One of this many first proposals is sure to run to the end. Waiting longer
            saves more, so by default it is half of ``maxTrialNumber``, from 5 to 30, and 1 for
            under five trials. Where the length is unknown, it is as for ``SurrogatePruner``.
        columns: Tells the surrogate where its inputs are, if your names are unusual or a value is
            fixed: ``{"lr": "step_size", "batch": 128}``.
        search_space: The parameters' ranges, for use outside an experiment, which supplies them.

    Example:
        >>> assessor = SurrogateAssessor(max_steps=4, finish_by=1)
        >>> assessor.assess_trial("a", [0.6, 0.8, 0.9, 0.9])
        <AssessResult.Good: True>
        >>> assessor.trial_end("a", True)
        >>> assessor.assess_trial("b", [0.1, 0.1, 0.1])
        <AssessResult.Bad: False>
    """

    def __init__(
        self,
        optimize_mode: Mode = "maximize",
        surrogate: Surrogate | str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        *,
        max_reject_rate: float = 0.7,
        seed: int = 0,
        finish_by: int | None = None,
        columns: Mapping[str, str | float] | None = None,
        search_space: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._state = DispatcherState.join(self.get_checkpoint_path(), "assessor")
        core = DecisionCore(
            optimize_mode,
            self._state.locate(surrogate),
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            seed=seed,
            finish_by=finish_by,
            columns=columns,
        )
        with self._state.surviving("read the experiment's length"):
            n_trials, is_sure = self._state.length
            wanted = finish_by or _deadline(core.finish_by, n_trials, is_sure)
            options: dict[str, Any] = core.options | {"finish_by": int(min(wanted, n_trials))}
            core = DecisionCore(**options)
        self._state.decide_by(core)
        if search_space is not None:
            self._state.set_space(check_mapping("search_space", search_space))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": self._state.snapshot()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = upgraded(pickled)
        self.__dict__.update(pickled, _state=DispatcherState.from_snapshot(pickled["_state"]))

    def assess_trial(self, trial_job_id: str, trial_history: Sequence[Any]) -> AssessResult:
        """Whether the trial may go on. It never raises: what it cannot judge is kept."""
        with self._state.lock, self._state.surviving("judge a trial, and keeps such trials"):
            if self._should_stop(str(trial_job_id), trial_history):
                return AssessResult.Bad
        return AssessResult.Good

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        """Learn from the trial. Only one that succeeded counts as finished."""
        with self._state.lock, self._state.surviving("learn from a trial"):
            self._state.end(self._state.trial(str(trial_job_id)), success=success)

    def load_checkpoint(self) -> None:
        """Nothing is left to do: the saved decisions were read at the start."""

    def save_checkpoint(self) -> None:
        """Nothing is left to do: each decision was saved as it was made."""

    def _should_stop(self, trial_id: str, history: Sequence[Any]) -> bool:
        if len(history) == 0:
            return False
        metadata = next(filter(None, map(metadata_of, history)), None)
        trial = self._state.trial(trial_id, metadata)
        if metadata and metadata.features and not trial.record.features:
            trial.record = dataclasses.replace(trial.record, features=metadata.features)
        values = [value for metric in history if (value := value_of(metric)) is not None]
        # If one lacks a value, the rest would pass for a shorter run.
        trial.curve = values if len(values) == len(history) else []
        if trial.curve:
            return self._state.should_stop(trial)
        bad = next(metric for metric in history if value_of(metric) is None)
        self._state.log_once(
            "metric",
            f"Trial {trial_id} reported {bad!r:.80}, and such trials are kept. Report a number, "
            "or a dict with a number under 'default'.",
        )
        self._state.save(trial)
        return False


def _deadline(usual: int, n_trials: float, is_sure: bool) -> float:
    """Unlike Optuna, NNI says how long a search is, and so how late its first full run may come."""
    if n_trials < _MIN_TRIALS_TO_WAIT:
        return 1
    return max(usual, min(n_trials // 2, _LATEST_DEADLINE)) if is_sure else usual
