"""The adapter's one way into ``nas_surrogate.pruning``. It speaks in ``LoggedTrial`` alone."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nas_surrogate import catalog
from nas_surrogate._internal.checks import check_choice, is_number
from nas_surrogate.logs.nni_metrics import DEFAULT
from nas_surrogate.logs.nni_store import MODES, Mode
from nas_surrogate.logs.record import Forecast
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.pruning.candidate import Candidate, identity_of
from nas_surrogate.pruning.explanation import Account, decision_table
from nas_surrogate.pruning.judge import Judge
from nas_surrogate.pruning.placing import place_among, place_in_range
from nas_surrogate.pruning.settings import Settings
from nas_surrogate.pruning.trial import Curve, Status, Trial, as_score

if TYPE_CHECKING:
    import pandas as pd

_STATUS = {"running": Status.RUNNING, "complete": Status.FINISHED}


def sign_of(mode: Mode | None) -> int:
    """What turns a value into one where greater is better."""
    return -1 if mode == "minimize" else 1


class DecisionCore:
    """Gates and stops trials, from those that it has been told of. Not thread-safe.

    Attributes:
        options: Its arguments, with the surrogate loaded. They are all that a pickle keeps of it.
        finish_by: That option, or its default.
        prior_name: The name of the surrogate that is believed most at the start.
    """

    def __init__(self, optimize_mode: Mode, surrogate: Any, **options: Any) -> None:
        check_choice("optimize_mode", optimize_mode, MODES)
        if isinstance(surrogate, str | os.PathLike):
            surrogate = catalog.load(surrogate)
        self.options = {"optimize_mode": optimize_mode, "surrogate": surrogate, **options}
        self._settings = Settings.from_options(surrogate, **options)
        self._sign = sign_of(optimize_mode)
        self.finish_by = self._settings.finish_by
        self.prior_name = self._settings.surrogates[0].card.name
        self.reset([])

    def reset(self, trials: Iterable[LoggedTrial]) -> None:
        """Forget all trials but these."""
        self._trials = {trial.number: trial for trial in trials}
        self._candidates: dict[int, Candidate] = {}
        self._judge: Judge | None = None

    def tell(self, trial: LoggedTrial) -> None:
        """Add or replace a trial. NNI may end one twice, and before its last reports."""
        before, self._trials[trial.number] = self._trials.get(trial.number), trial
        if before is None or before.state == "running":
            if self._judge is not None:
                self._judge.history.update(self._converted(trial))
        elif len({(t.state, len(t.curve), repr(t.results)) for t in (before, trial)}) > 1:
            self._judge = None  # A judge hears of an end only once, so a new one must be made.

    def gate(self, trial: LoggedTrial) -> tuple[str, str, Forecast | None]:
        """The outcome for a feasible proposal, the reason and the forecast."""
        judge, waiting = self._current(), self._converted(trial)
        # It was told with its limits before, but must not yet count among the gated.
        judge.history.update(dataclasses.replace(waiting, gated_as=None))
        forecast = judge.forecast(waiting)
        return (*judge.gate(waiting), forecast)

    def reason_to_stop(self, trial: LoggedTrial) -> str | None:
        """Why a running trial is to be stopped, or None if it may go on."""
        verdict = self._current().stop(self._converted(trial))
        return None if verdict is None else verdict.reason

    def forecast(self, trial: LoggedTrial) -> Forecast | None:
        """The trial's final value, once the search has shown enough to set a scale."""
        return self._current().forecast(self._converted(trial))

    def n_steps(self) -> int | None:
        """The number of reports of a full trial, if it was given or has been seen."""
        return self._current().n_steps()

    @staticmethod
    def table(trials: Sequence[LoggedTrial], mode: Mode | None) -> pd.DataFrame:
        """A row per trial, as Optuna's ``explain`` gives it."""
        accounts = [
            Account(
                number=trial.number,
                state="FAIL" if trial.state == "failed" else trial.state.upper(),
                record=trial.record,
                outcome=trial.decision.partition(": ")[0],
                reason=trial.decision.partition(": ")[2],
                reports=trial.curve,
                value=trial.results.get(DEFAULT),
                is_feasible=trial.is_feasible,
            )
            for trial in trials
        ]
        return decision_table(accounts, sign_of(mode))

    def _current(self) -> Judge:
        if self._judge is None:
            judge = Judge(self._settings, [self._sign])
            for trial in self._trials.values():
                judge.history.update(self._converted(trial))
            self._judge = judge
        return self._judge

    def _converted(self, trial: LoggedTrial) -> Trial:
        record, candidate = trial.record, self._candidate(trial)
        is_out = not trial.is_feasible or trial.decision.startswith("broken")
        return Trial(
            number=trial.number,
            status=Status.INFEASIBLE if is_out else _STATUS.get(trial.state, Status.STOPPED),
            candidate=candidate,
            gated_as=None if record.gate is None else candidate,
            curve=Curve(trial.curve, self._sign),
            results=tuple(as_score(value, self._sign) for value in trial.results.values()),
            is_limited=bool(record.violations),
            is_rejected=record.gate == "rejected",
        )

    def _candidate(self, trial: LoggedTrial) -> Candidate:
        # The judge remembers its work by candidate, so an unchanged one must stay the same object.
        known = self._candidates.get(trial.number)
        if known is None or known.features != trial.features:
            position = self._position(trial)
            identity = identity_of(trial.number, trial.params, position, trial.features)
            known = Candidate(trial.params, position, trial.features, identity)
            self._candidates[trial.number] = known
        return known

    @staticmethod
    def _position(trial: LoggedTrial) -> dict[str, float | str]:
        """Each parameter's place from 0 to 1 or its category. A number needs a range."""
        position: dict[str, float | str] = {}
        for name, value in trial.params.items():
            span: Any = trial.distributions.get(name)
            if not is_number(value):
                position[name] = str(value)
            elif hasattr(span, "choices"):
                place = place_among(value, span.choices)
                position[name] = str(value) if place is None else place
            elif span is not None:
                position[name] = place_in_range(value, span.low, span.high, log=span.log)
        return position
