"""When searching must end."""

from __future__ import annotations

import time
from dataclasses import dataclass


@dataclass
class Clock:
    """A deadline that threads share, and that other machines can be sent.

    Attributes:
        deadline: A ``time.time()``, or None for no limit.
    """

    deadline: float | None = None

    def is_over(self) -> bool:
        """Whether the deadline has passed."""
        return self.deadline is not None and time.time() >= self.deadline

    def share(self, share: float) -> Clock:
        """A clock for a share of the time that is left."""
        now = time.time()
        return Clock(self.deadline and now + share * max(self.deadline - now, 0))

    def stop(self) -> None:
        """Bring the deadline forward to now."""
        self.deadline = time.time()
