"""Builds each proposed model, holds it against the limits, and knows when to give up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from nas_surrogate._internal.checks import check_count
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.limits.feasibility import FeasibilityResult, Miss, examine, nearest_miss
from nas_surrogate.logs.nni_store import Entry
from nas_surrogate.nni._search import Search

# Once some model has fitted, a long run of misses is more likely bad luck than a limit too low.
_PATIENCE_AFTER_A_FIT = 5


class ConstraintChecker:
    """The limits of one search.

    Attributes:
        futile: The proposals that were infeasible or broken since the last that was neither.
        has_built: Whether any model could be built and run.
        has_passed: Whether any met the limits.
        n_expected: So many futile proposals in a row would say nothing about the others.
    """

    def __init__(
        self,
        constraints: Sequence[Constraint],
        input_shape: Sequence[int] | None,
        max_infeasible: int,
    ) -> None:
        self.constraints = constraints
        self._input_shape = input_shape
        self._max_infeasible = check_count("max_infeasible", max_infeasible)
        self.futile: list[Entry] = []
        self.has_built = False
        self.has_passed = False
        self.n_expected = 0

    @property
    def is_hopeless(self) -> bool:
        """Whether so many proposals in a row were futile that the search should end."""
        factor = _PATIENCE_AFTER_A_FIT if self.has_passed else 1
        return len(self.futile) >= self.n_expected + factor * self._max_infeasible

    def recall(self, entries: Sequence[Entry]) -> None:
        """Go on from an earlier run. A resumed tuner may propose all its misses again, in a row."""
        n_futile = sum(entry.outcome in ("infeasible", "broken") for entry in entries)
        self.has_passed, self.n_expected = n_futile < len(entries), n_futile

    def admits(self, search: Search, entry: Entry, build: Callable[[], Any]) -> bool:
        """Examine the proposal's model, and record the outcome."""
        try:
            found = self._examine(search, build())
        except Exception as error:
            reason = f"its model cannot be built or run: {type(error).__name__}: {error}"
            search.log_once("broken", f"Proposal {entry.number} is skipped, as {reason}")
            search.decide(entry, "broken", reason.rstrip("."))
        else:
            self.has_built = True
            with search.lock:
                _record(search, entry, found)
        if entry.is_turned_away:
            self.futile.append(entry)
            return False
        self.has_passed, self.futile = True, []
        return True

    def why_it_stops(self) -> str:
        """The message for a search that has only futile proposals left."""
        misses = [
            Miss(
                f"proposal {e.number}, {e.parameters}", max(e.record.violations.values()), e.reason
            )
            for e in self.futile
            if e.outcome == "infeasible"
        ]
        start = f"The search stops, as {len(self.futile)} proposals in a row"
        if not misses:
            return f"{start} were broken. For the last, {self.futile[-1].reason}"
        broken = " or were broken" if len(misses) < len(self.futile) else ""
        return f"{start} broke a limit{broken}. {nearest_miss(misses)}"

    def _examine(self, search: Search, model: Any) -> FeasibilityResult | None:
        """None after a fault of our own. What is wrong with the model is raised."""
        if model is None and not self.constraints:
            return FeasibilityResult()
        try:
            return examine(model, self._input_shape, self.constraints)
        except (TypeError, ValueError):
            raise
        except Exception as error:
            search.log_once("examine", f"A model could not be checked, and is kept: {error!r}")
            return None


def _record(search: Search, entry: Entry, found: FeasibilityResult | None) -> None:
    before = entry.record
    if found is None:
        entry.record = dataclasses.replace(before, gate=before.gate or "passed", is_verified=False)
        search.decide(entry, "passed", "its limits could not be checked")
        return
    entry.record = dataclasses.replace(
        before,
        gate=(before.gate or "passed") if found.is_feasible else "infeasible",
        violations=found.violations(before.violations),
        is_verified=before.is_verified and found.is_verified,
        features={**before.features, **found.columns},
    )
    if found.is_feasible and before.gate is not None:
        search.save(entry)  # An earlier link of the chain has said why it may train.
    else:
        reason = "; ".join(found.reasons) or "no limits were set"
        search.decide(entry, str(entry.record.gate), reason)
