"""Shares out the work. It goes by estimates, never by the clock, so that a refit is repeatable."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_CORE_SECONDS = 170.0
LENGTHS = (50, 100, 200, 500)

_MIN_ITERATIONS = 5
_MAX_RESTARTS = 4
_SECONDS_PER_ROW_AND_SEARCH = 4e-5
_SECONDS_PER_SEARCH = 0.07
_N_STAGES = 3
_SHARE_OF_BASELINES = 0.2
_SECONDS_PER_TREE = 0.02


@dataclass(frozen=True, kw_only=True)
class Effort:
    """What each split may spend.

    Attributes:
        seconds: The time on one core that it is planned to take.
        n_rows: The rows that there are to search on.
        seconds_per_iteration: The engine's usual pace.
    """

    seconds: float
    n_rows: int
    seconds_per_iteration: float

    @property
    def n_rounds(self) -> int:
        """The searches for single terms that follow the stages."""
        return 6 if self.seconds >= 10 else 4 if self.seconds >= 1 else 2

    @property
    def n_fitted_rows(self) -> int:
        """The rows on which terms are combined and tuned."""
        return min(self.n_rows, 6000 if self.seconds >= 4 else 2000 if self.seconds >= 1 else 1000)

    @property
    def n_trees(self) -> int:
        """The size of the forest that the formula is compared with."""
        per_tree = _SECONDS_PER_TREE * min(max(self.n_rows / 4000, 0.25), 1)
        return min(max(int(_SHARE_OF_BASELINES * self.seconds / per_tree), 20), 100)

    def lengths(self) -> list[int]:
        """The affordable numbers of iterations: the method's own, or a single lesser one."""
        if affordable := [n for n in LENGTHS if self._n_affordable(n) >= (1 if n == 50 else 2)]:
            return affordable
        spare = self._seconds_to_search - self._cost(0)
        return [max(int(spare / (self._cost(1) - self._cost(0))), _MIN_ITERATIONS)]

    def n_restarts(self, n_iterations: int) -> int:
        """How many searches of that length each split gets."""
        return min(max(int(self._n_affordable(n_iterations)), 1), _MAX_RESTARTS)

    @property
    def _seconds_to_search(self) -> float:
        return (1 - _SHARE_OF_BASELINES) * self.seconds

    def _n_affordable(self, n_iterations: int) -> float:
        return self._seconds_to_search / self._cost(n_iterations)

    def _cost(self, n_iterations: int) -> float:
        own = _SECONDS_PER_SEARCH + _SECONDS_PER_ROW_AND_SEARCH * self.n_fitted_rows
        return (_N_STAGES + self.n_rounds) * (own + n_iterations * self.seconds_per_iteration)
