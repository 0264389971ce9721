"""What ``refit`` returns."""

from __future__ import annotations

import os

from nas_surrogate.formula.surrogate import Surrogate
from nas_surrogate.refitting.findings import Account


class Refit:
    """A refitted surrogate, and the evidence for it. ``str()`` gives the formula and the verdict.

    Attributes:
        surrogate: To save, or to give to a pruner or a limit. Its card has the validation scores.
    """

    def __init__(self, surrogate: Surrogate, account: Account) -> None:
        self.surrogate = surrogate
        self._account = account

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the whole analysis as one self-contained HTML file."""
        from nas_surrogate.refitting.report import write_report

        write_report(self._account, path)

    def __str__(self) -> str:
        return "\n\n".join(
            "\n".join(
                [
                    *filter(None, [findings.label]),
                    f"{findings.formula.card.target} = {findings.formula}",
                    *findings.summary,
                ]
            )
            for findings in self._account.findings
        )

    def __repr__(self) -> str:
        return f"<Refit: {self.surrogate!r}>"
