"""The user's options for gating and stopping, checked."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Self

from nas_surrogate import catalog
from nas_surrogate._internal.checks import check_count, is_number
from nas_surrogate.pruning.advisor import Advisor
from nas_surrogate.pruning.rule import Rule
from nas_surrogate.surrogates.base import PRIOR_SPEARMAN, R2, SPEARMAN, Surrogate

_PRIOR = "lemur-prior"
_FORMULA = "universal"
# A log that the prior gated understates it, as the trials that it rejected never ran.
_PRIOR_HEAD_START = 0.05
_MIN_DEADLINE = 5
# The cap forces the gate to accept about this many trials before one of them must finish.
_N_ACCEPTED_BY_DEADLINE = 1.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decisions depend on, apart from the trials.

    Attributes:
        surrogates: Those to believe from the start, then those that must earn their weight.
        shares: How the belief is divided among the first of them.
        finish_by: The number of trials among which one is sure to finish.
        columns: For some of their inputs, the name of the parameter that holds it, or a constant.
    """

    surrogates: Sequence[Surrogate]
    max_steps: int | None
    max_reject_rate: float
    seed: int
    finish_by: int
    columns: Mapping[str, str | float]
    shares: Sequence[float] = (1.0,)
    rule: Rule = field(default_factory=Rule)

    @classmethod
    def from_options(
        cls,
        surrogate: Surrogate | str | os.PathLike[str] | None,
        *,
        max_steps: int | None,
        max_reject_rate: float,
        seed: int,
        finish_by: int | None,
        columns: Mapping[str, str | float] | None,
    ) -> Self:
        """Check the options and load the surrogates."""
        if max_steps is not None:
            check_count("max_steps", max_steps)
        if not is_number(max_reject_rate) or not 0 <= max_reject_rate < 1:
            raise ValueError(
                f"max_reject_rate must be at least 0 and below 1, but got {max_reject_rate!r}."
            )
        if not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be a whole number, but got {seed!r}.")
        if finish_by is None:
            finish_by = max(_MIN_DEADLINE, round(_N_ACCEPTED_BY_DEADLINE / (1 - max_reject_rate)))
        check_count("finish_by", finish_by)
        shares, surrogates = map(list, zip(*_believed(_load_prior(surrogate)), strict=True))
        if surrogates[0].card.name != _FORMULA:
            surrogates.append(catalog.built_in(_FORMULA))
        return cls(
            surrogates=surrogates,
            shares=shares,
            max_steps=None if max_steps is None else int(max_steps),
            max_reject_rate=float(max_reject_rate),
            seed=int(seed),
            finish_by=int(finish_by),
            columns=_checked_columns({} if columns is None else columns, surrogates),
        )

    def advisors(self, sign: int) -> list[Advisor]:
        """A new advisor for each surrogate, in a study with this sign."""
        shares = chain(self.shares, repeat(0.0))
        return [Advisor(s, self.columns, next(shares), sign) for s in self.surrogates]

    @property
    def n_yardsticks(self) -> int:
        """How many first trials are cut short: one by default, more if the deadline leaves room."""
        n_accepted_by_deadline = self.finish_by * (1 - self.max_reject_rate)
        return min(max(int(n_accepted_by_deadline / 2), 1), self.rule.max_yardsticks)


def _load_prior(surrogate: Surrogate | str | os.PathLike[str] | None) -> Surrogate:
    if surrogate is None:
        return catalog.built_in(_PRIOR)
    if not isinstance(surrogate, Surrogate | str | os.PathLike):
        raise TypeError(
            "surrogate must be a built-in name, a path or what nas_surrogate.load returns, "
            f"but got {surrogate!r}."
        )
    return surrogate if isinstance(surrogate, Surrogate) else catalog.load(surrogate)


def _believed(surrogate: Surrogate) -> list[tuple[float, Surrogate]]:
    """A refitted formula joins the built-in prior, by how well each ranked the held-out trials."""
    scores = surrogate.card.scores
    if R2 not in scores or surrogate.card.units == "ms":
        return [(1.0, surrogate)]
    own, other = (max(scores.get(name, 0.0), 0.0) ** 2 for name in (SPEARMAN, PRIOR_SPEARMAN))
    other += _PRIOR_HEAD_START
    believed = [(own / (own + other), surrogate), (other / (own + other), catalog.built_in(_PRIOR))]
    return sorted(believed, key=lambda pair: -pair[0])


def _checked_columns(
    columns: Mapping[str, str | float], surrogates: Sequence[Surrogate]
) -> dict[str, str | float]:
    if not isinstance(columns, Mapping):
        raise TypeError(f'columns must be a dict such as {{"lr": "eta"}}, but got {columns!r}.')
    inputs = dict.fromkeys(name for s in surrogates for name in s.inputs if name != "epoch")
    for name, source in columns.items():
        if name not in inputs:
            raise ValueError(
                f"columns has the key {name!r}, which the surrogate does not read. Its keys are "
                f"the surrogate's inputs ({', '.join(inputs)}), and its values your parameters."
            )
        if not isinstance(source, str) and not is_number(source):
            raise ValueError(
                f"columns[{name!r}] must be a parameter's name or a number, but got {source!r}."
            )
    return dict(columns)
