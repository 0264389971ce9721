"""What tuners and links do with a proposal: build its model, and put it to the core's gate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nas_surrogate._internal.checks import check_count
from nas_surrogate.limits.builder import InputShape, shape_for
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.limits.feasibility import FeasibilityResult, examine
from nas_surrogate.limits.standings import why_it_stops
from nas_surrogate.logs.nni_store import StoredProposal
from nas_surrogate.logs.record import Record, decision_text
from nas_surrogate.nni._config import read_shape
from nas_surrogate.nni._state import KeepsState

# Once some model has fitted, a long run of misses is more likely bad luck than a limit too low.
_PATIENCE_AFTER_A_FIT = 5
# The outcomes of a futile proposal.
FUTILE = ("infeasible", "broken")


class Checking(KeepsState):
    """Holds each proposed model to the limits, and knows when to give up."""

    # Whether a proposal may also be rejected for low promise.
    _asks_model = True

    def __init__(
        self, constraints: Sequence[Constraint], input_shape: InputShape | str, max_infeasible: int
    ) -> None:
        self._constraints, self._input_shape = constraints, read_shape(input_shape)
        self._max_infeasible = check_count("max_infeasible", max_infeasible)
        # The numbers of the futile proposals since the last that was not.
        self._futile: list[int] = []
        # So many of those would say nothing about the others.
        self._n_expected = 0
        self._has_built = self._has_passed = False

    @property
    def _is_hopeless(self) -> bool:
        factor = _PATIENCE_AFTER_A_FIT if self._has_passed else 1
        return len(self._futile) >= self._n_expected + factor * self._max_infeasible

    def _recall(self) -> None:
        """Go on from an earlier run. A resumed tuner may propose all its misses again, in a row."""
        self._n_expected = sum(trial.outcome in FUTILE for trial in self._state.trials)
        self._has_passed = self._n_expected < len(self._state.trials)

    def _judge(self, trial: StoredProposal, build: Callable[[], Any]) -> None:
        """Examine the proposal's model, if ``build`` gives one, and save the outcome."""
        state, limits = self._state, self._constraints
        try:
            model, found = build(), FeasibilityResult()
            if model is not None or limits:
                shape = shape_for(self._input_shape, trial.parameters)
                found = examine(model, shape, limits, timing="later", measured=self._timed)
            found = state.core.gate(
                state.translated(trial),
                found,
                lambda decided: state.decide(trial, decided.decision, decided.record),
                asks_model=self._asks_model,
            )
        except Exception as error:
            reason = f"its model cannot be built or run: {type(error).__name__}: {error}"
            state.notices.once("broken", f"Proposal {trial.number} is skipped, as {reason}")
            state.decide(trial, decision_text("broken", reason.rstrip(".")))
        else:
            self._has_built = True
            patience = self._n_expected + self._max_infeasible
            state.core.insist_on_checks(state.translated(trial), found, patience)
        if trial.outcome in FUTILE:
            self._futile.append(trial.number)
        else:
            self._has_passed, self._futile = True, []

    def _timed(self) -> list[Record]:
        """The records of the proposals that were timed, in this run or an earlier one."""
        with self._state.lock:
            return [trial.record for trial in self._state.trials if trial.record.timings]

    def _why_it_stops(self) -> str:
        futile = self._state.numbered(self._futile)
        return why_it_stops([trial.as_logged() for trial in futile], "proposal")

    def _mention_untrained(self) -> None:
        """For a search that has run out of proposals, since none of the rejected will return."""
        if count := sum(trial.outcome == "rejected" for trial in self._state.trials):
            self._state.notices.once(
                "untrained",
                f"The search ends with trials to spare, and {count} feasible proposals stay "
                "untrained, as they were unpromising. To train them all, set max_reject_rate=0.",
            )
