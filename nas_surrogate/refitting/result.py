"""What ``refit`` returns."""

from __future__ import annotations

import os

from nas_surrogate.refitting.findings import Account
from nas_surrogate.refitting.observations import describe_counts
from nas_surrogate.surrogates.base import Surrogate


class Refit:
    """A refitted surrogate, and the evidence for it. ``str()`` gives a summary.

    Attributes:
        surrogate: To save, or to give to a pruner or a limit. Its card has the validation scores.
    """

    surrogate: Surrogate

    def __init__(self, surrogate: Surrogate, account: Account) -> None:
        self.surrogate = surrogate
        self._account = account

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the whole analysis as one self-contained HTML file."""
        from nas_surrogate.refitting.reports import write_report

        write_report(self._account, path)

    def __str__(self) -> str:
        account = self._account
        blocks = [[describe_counts(account.counts), *account.notes]]
        for findings in account.findings:
            where = f" on {findings.label}" if findings.label else ""
            headline = f"{findings.formula.card.target}{where} = {findings.formula}"
            blocks.append([headline, *findings.summary])
        return "\n\n".join(map("\n".join, blocks))

    def __repr__(self) -> str:
        return f"<Refit: {self.surrogate!r}>"
