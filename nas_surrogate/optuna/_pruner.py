"""The pruner."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from nas_surrogate.decisions.options import Mode, Options, SurrogateLike
from nas_surrogate.decisions.timeline import Alignment
from nas_surrogate.logs.record import DECISION_KEY, RECORD_KEY, read_curve
from nas_surrogate.optuna._compat import set_user_attr
from nas_surrogate.optuna._study import OurPruner, StudySearch, trial_logger


class SurrogatePruner(OurPruner):
    """Stops trials that promise too little, and lets :func:`gate` reject some before they train.

    One model of the study's learning curves forecasts where each trial will end. It starts from a
    prior, which the study's own trials overrule. All its state is in the study's storage, so a
    study can be resumed or shared by workers.

    Args:
        surrogate: The prior: a built-in name, a path, what ``nas_surrogate.load`` returns, or
            ``"none"``. The default knows what model size and the usual hyperparameters do.
        max_steps: The number of reports of the longest run. Without it, or a parameter such as
            ``epochs``, trials are not compared until one has finished and shown its length.
        max_reject_rate: The highest share of feasible trials that the gate may reject. Rejected
            trials use up ``n_trials``, so pair a high value with :class:`MaxTrainedTrials`.
        time_budget: Seconds for the search, from the first trial that the pruner sees. It sets fast
            mode, and stops runs that cannot end in time. A stop past it ends ``optimize``.
            A later ``optimize`` with a ``timeout`` has it anew, if it asks for all or none is left.
        columns: Says which parameter is which, if your names are unusual or a value is fixed:
            ``{"lr": "step_size", "batch": 128, "optimizer": "adamw"}``.
        mode: ``"safe"`` is for a fixed number of trials, and keeps those that might still win.
            ``"fast"`` is the best for the time spent. It reads the clock, so no seed repeats it.
        n_warmup_steps: Only ``time_budget`` stops a trial at a step below this.
        dry_run: Decide and record, but neither stop nor reject. Limits are still enforced.
        history: Earlier searches to learn from: a study, a storage, an NNI experiment, a table or
            a list of them. Each is weighed by how well it predicts this one.
        align: Compare curves at the same ``"step"``, or after the same number of ``"report"``s.
            By default it is by step, unless steps seem to count seconds or batches of unequal size.

    Example:
        >>> import optuna
        >>> def objective(trial):
        ...     quality = trial.suggest_float("quality", 0, 1)
        ...     for epoch in range(10):
        ...         accuracy = quality * (epoch + 1) / 10
        ...         trial.report(accuracy, epoch)
        ...         if trial.should_prune():
        ...             raise optuna.TrialPruned()
        ...     return accuracy
        >>> study = optuna.create_study(direction="maximize", pruner=SurrogatePruner(max_steps=10))
        >>> study.optimize(objective, n_trials=5)
        >>> study.best_trial.state.name
        'COMPLETE'
    """

    def __init__(
        self,
        surrogate: SurrogateLike = None,
        *,
        max_steps: int | None = None,
        max_reject_rate: float = 0.7,
        time_budget: float | None = None,
        columns: Mapping[str, str | float] | None = None,
        mode: Mode = "safe",
        n_warmup_steps: int = 0,
        dry_run: bool = False,
        history: Any = None,
        align: Alignment = "auto",
    ) -> None:
        self._options = Options.from_arguments(
            surrogate,
            max_steps=max_steps,
            max_reject_rate=max_reject_rate,
            time_budget=time_budget,
            columns=columns,
            mode=mode,
            n_warmup_steps=n_warmup_steps,
            dry_run=dry_run,
            history=history,
            align=align,
        )

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        """Whether to stop the trial now. The reason is saved with it."""
        if not (trial.intermediate_values or read_curve(trial.user_attrs)):
            return False
        search, is_live = StudySearch.of(study, self), trial.state == TrialState.RUNNING
        with search.lock, search.notices.surviving():
            search.refresh(study)
            told = (is_live and search.trials.get(trial.number)) or search.read(trial)
            is_stopped, decided = search.stop(told)
            if is_live and decided.record != told.record:
                set_user_attr(study, trial, RECORD_KEY, decided.record.to_text())
            if is_live and decided.decision != told.decision:
                set_user_attr(study, trial, DECISION_KEY, decided.decision)
                trial_logger.info("Trial %d %s", trial.number, decided.decision)
            if is_stopped and search.is_out_of_time:
                with suppress(RuntimeError):  # Outside optimize, the caller ends the search.
                    study.stop()
            return is_stopped
        return False

    def __repr__(self) -> str:
        return f"SurrogatePruner({self._options.describe()})"

    def __getstate__(self) -> dict[str, Any]:
        # The rest belongs to a subclass.
        rest = {name: value for name, value in vars(self).items() if name != "_options"}
        return {**rest, "_arguments": self._options.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" in state:
            self._options = Options.from_first_release(state.pop("_settings"))
        else:
            self._options = Options.from_pickle(state.pop("_arguments"))
        vars(self).update(state)
