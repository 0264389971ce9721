"""The assessor."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from nni.assessor import Assessor, AssessResult

from nas_surrogate._internal.checks import check_choice, check_mapping
from nas_surrogate.decisions.options import Mode as PruningMode
from nas_surrogate.decisions.options import Options, SurrogateLike
from nas_surrogate.logs.nni_metrics import metadata_of, value_of
from nas_surrogate.logs.nni_store import MODES, Mode
from nas_surrogate.nni._dispatcher import DispatcherState, InDispatcher


class SurrogateAssessor(InDispatcher, Assessor):
    """Stops trials from their curves, by the same model as Optuna's ``SurrogatePruner``.

    Trials that use :func:`report` are also judged by their parameters and their model. It shares
    its model with a :class:`SurrogateTuner`, and lets a :class:`GatedTuner` reject unpromising
    proposals. Inside an experiment it saves each decision, and a resumed one goes on from them.

    Args:
        optimize_mode: ``"maximize"`` or ``"minimize"``.
        surrogate: The prior: a built-in name, a path, what ``nas_surrogate.load`` returns, or
            ``"none"``. The default knows what model size and the usual hyperparameters do.
        max_steps: The number of intermediate results of the longest run. Without it, or a parameter
            such as ``epochs``, trials are not compared until one has finished.
        max_reject_rate: The highest share of feasible proposals that the tuner may reject.
        time_budget: Seconds for the search, from its first trial. It sets fast mode, and stops runs
            that cannot end in time. Our tuners send out nothing later.
        columns: Tells the surrogate where its inputs are, if your names are unusual or a value is
            fixed: ``{"lr": "step_size", "batch": 128}``.
        search_space: The parameters' ranges, for use outside an experiment, which supplies them.
        mode: ``"safe"`` is for a fixed number of trials, and keeps those that might still win.
            ``"fast"`` is the best for the time spent. It reads the clock, so no seed repeats it.
        n_warmup_steps: Only ``time_budget`` stops a trial before it has made this many reports.
        dry_run: Decide and record, but neither stop nor reject. Limits are still enforced.
        history: Earlier searches to learn from, as for ``SurrogatePruner``.

    Example:
        >>> assessor = SurrogateAssessor(max_steps=4)
        >>> assessor.assess_trial("a", [0.6, 0.8, 0.9, 0.9])
        <AssessResult.Good: True>
        >>> assessor.trial_end("a", True)
        >>> assessor.assess_trial("b", [0.1, 0.1, 0.1])
        <AssessResult.Bad: False>
    """

    def __init__(
        self,
        optimize_mode: Mode = "maximize",
        surrogate: SurrogateLike = None,
        max_steps: int | None = None,
        *,
        max_reject_rate: float = 0.7,
        time_budget: float | None = None,
        columns: Mapping[str, str | float] | None = None,
        search_space: Mapping[str, Any] | None = None,
        mode: PruningMode = "safe",
        n_warmup_steps: int = 0,
        dry_run: bool = False,
        history: Any = None,
    ) -> None:
        super().__init__()
        check_choice("optimize_mode", optimize_mode, MODES)
        self._state = DispatcherState.join(self.get_checkpoint_path(), "assessor")
        options = Options.from_arguments(
            self._state.locate(surrogate),
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            time_budget=time_budget,
            columns=columns,
            mode=mode,
            n_warmup_steps=n_warmup_steps,
            dry_run=dry_run,
            history=self._state.locate(history, os.path.exists),
        )
        # Its last trial, at the latest, has to finish.
        n_looks = int(min(options.n_first_looks, self._state.length - 1))
        self._state.configure(
            space=None if search_space is None else check_mapping("search_space", search_space),
            mode=optimize_mode,
            options=dataclasses.replace(options, n_first_looks=n_looks),
        )

    def assess_trial(self, trial_job_id: str, trial_history: Sequence[Any]) -> AssessResult:
        """Whether the trial may go on. It never raises: what it cannot judge is kept."""
        state = self._state
        with state.lock, state.notices.surviving("judge a trial, and keeps such trials"):
            if len(trial_history) and self._should_stop(str(trial_job_id), trial_history):
                return AssessResult.Bad
        return AssessResult.Good

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        """Learn from the trial. Only one that succeeded counts as finished."""
        with self._state.lock, self._state.notices.surviving("learn from a trial"):
            self._state.end(self._state.trial(str(trial_job_id)), success=success)

    def _should_stop(self, trial_id: str, history: Sequence[Any]) -> bool:
        state, metadata = self._state, next(filter(None, map(metadata_of, history)), None)
        trial = state.trial(trial_id, metadata)
        if metadata and metadata.features and not trial.record.features:
            trial.record = dataclasses.replace(trial.record, features=metadata.features)
        macs = metadata.features.get("true_macs") if metadata else None
        if macs and macs != (expected := trial.record.features.get("true_macs", macs)):
            state.notices.once(
                "shape",
                f"Trial {trial_id} has {macs:,.0f} MACs, but the tuner held {expected:,.0f} to the "
                "limits. Give both the same model and input_shape.",
            )
        values = [value for metric in history if (value := value_of(metric)) is not None]
        # If one lacks a value, the rest would pass for a shorter run.
        trial.curve = values if len(values) == len(history) else []
        if not trial.curve:
            bad = next(metric for metric in history if value_of(metric) is None)
            state.notices.once(
                "metric",
                f"Trial {trial_id} reported {bad!r:.80}, and such trials are kept. Report a "
                "number, or a dict with a number under 'default'.",
            )
        # Reports keep coming until NNI has ended the process. The first reason is the cause.
        decided = state.translated(trial)
        if trial.curve and trial.state == "running" and trial.outcome != "stopped":
            state.core.tell(decided)
            _, decided = state.core.stop(decided)
        state.decide(trial, decided.decision, decided.record)
        return trial.outcome == "stopped" and trial.state != "complete"
