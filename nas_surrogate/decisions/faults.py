"""Where candidates fail, as when a guard turns away what would run out of memory.

A cause is a threshold: on a parameter, a choice, a product of several, or a remainder, as of a
width by a number of heads. Every such rule is weighed by Bayes' theorem against the others, and
against failures that come by chance, perhaps in bursts. So a region is tried until it is shown bad.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, softmax

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import Indices
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.space import key_of
from nas_surrogate.names import effect_of

# Of the latest outcomes, of the mixes of parameters, and of the rules drawn to stand for a cause.
_N_KEPT = 256
# The prior chances of a plain threshold, a mix, a remainder, and of no cause at all.
_PRIOR = (0.35, 0.35, 0.05, 0.25)
# Nothing is learned where trials fail, so it stays tempting. Its chance therefore counts twice more
# for each failure that it explains among so many latest outcomes.
_N_RECENT = 16


class Faults:
    """Learns which of a search's candidates can be built and trained."""

    def __init__(self, model: SearchModel) -> None:
        self._model = model
        self._seen: dict[object, tuple[Mapping[str, Any], bool]] = {}
        self._causes: list[tuple[float, Indices, Floats]] = []
        self._caution = 1.0
        self._fitted_to: int | None = None

    def learn(self, params: Mapping[str, Any], *, is_fault: bool) -> None:
        """Take in a candidate that failed, or one that trained."""
        self._seen = dict([*self._seen.items(), (key_of(params), (params, is_fault))][-_N_KEPT:])
        self._fitted_to = None

    def discount(self, rows: Floats) -> Floats:
        """For each row, from 1 if it is sure to run, towards 0."""
        if not any(is_fault for _, is_fault in self._seen.values()):
            return np.ones(len(rows))
        if self._fitted_to != self._model.space.version:
            self._fit()
        chance = _chance_to_run(self._causes, self._axes(rows)[0])
        return np.asarray(np.maximum(chance**self._caution, 1e-100))

    def _fit(self) -> None:
        """One cause after another, each for the outcomes that the earlier ones leave open."""
        space, seen = self._model.space, self._seen.values()
        is_fault = np.array([one for _, one in seen])
        rows = space.encode(params for params, _ in seen)
        rows[is_fault] = [space.completed(params) for params, fault in seen if fault]
        (axes, prior), left = self._axes(rows), np.arange(len(rows))
        self._fitted_to, self._causes = space.version, []
        while is_fault[left].any():
            self._causes.append(_cause_of(axes[left], prior, is_fault[left]))
            if (is_open := _chance_to_run(self._causes[-1:], axes[left]) > 0.7).all():
                break
            left = left[is_open]
        explained = is_fault * (1 - _chance_to_run(self._causes, axes))
        self._caution = 1 + 2 * explained[-_N_RECENT:].sum()

    def _axes(self, rows: Floats) -> tuple[Floats, Floats]:
        """What a threshold may be on, each from 0 to 1, and the prior chance of each."""
        plain, is_size = [np.zeros(len(rows))], [False]
        whole: list[Any] = []
        divisors: list[Any] = [2, 4, 8]
        for (name, one), values in zip(self._model.space.dimensions.items(), rows.T, strict=True):
            if one.categories is not None:
                new = [1.0 * (values == index) for index in range(len(one.categories))]
            elif 0 < one.low < one.high:
                new = [np.log(values.clip(one.low) / one.low) / np.log(one.high / one.low)]
            else:
                new = [one.position(values)]
            plain += new
            is_size += [effect_of(name) in ("width", "depth", "batch")] * len(new)
            if one.categories is None and isinstance(one.decode(one.low), int):
                (whole if one.high > 32 else divisors).append(np.nan_to_num(values).clip(1))
        places = np.nan_to_num(np.transpose(plain)).clip(0, 1)
        rng, shape = np.random.default_rng(0), (len(plain), _N_KEPT)
        # In every other mix, all that takes memory tends to act together.
        takes_memory = np.outer(is_size, np.arange(_N_KEPT) % 2 == 0)
        is_used = rng.random(shape) < np.where(takes_memory, 0.8, 2 / len(plain))
        weights = rng.lognormal(0, 0.5, shape) * is_used
        weights /= weights.sum(axis=0) + 1e-9
        is_against = (rng.random(shape) < 0.5) & ~takes_memory
        groups = (
            np.hstack([places, 1 - places]),
            places @ (weights * ~is_against) + (1 - places) @ (weights * is_against),
            np.transpose([plain[0], *(a % b > 0 for a in whole[:8] for b in divisors[:8])]),
        )
        sizes = [one.shape[1] for one in groups]
        return np.hstack(groups), np.repeat(np.divide(_PRIOR[:3], sizes), sizes)


def _cause_of(
    axes: Floats, prior: Floats, is_fault: NDArray[np.bool_]
) -> tuple[float, Indices, Floats]:
    """The chance that there is a cause, and draws of its axis and of its threshold."""
    n, order = len(axes), np.argsort(axes, axis=0)
    edges = np.pad(np.take_along_axis(axes, order, 0), ((1, 1), (0, 0)), constant_values=(0, 1))
    faults_below = np.pad(is_fault[order].cumsum(axis=0), ((1, 0), (0, 0)))
    sound_below = np.arange(n + 1)[:, None] - faults_below
    # A threshold may lie in any gap. A trial that ran beyond it all but rules it out.
    with np.errstate(divide="ignore"):
        odds = np.log(prior * np.diff(edges, axis=0)) - 5 * (sound_below[-1] - sound_below)
    odds += _by_chance(faults_below, sound_below)
    before, after = np.append(False, is_fault[:-1]), is_fault
    in_bursts = _by_chance((~before & after).sum(), (~before & ~after).sum())
    in_bursts -= before.sum() * np.log(2)  # A burst is as likely to end as to go on.
    no_cause = np.logaddexp(in_bursts, _by_chance(after.sum(), (~after).sum()))
    chances = softmax(np.append(odds, np.log(_PRIOR[3] / 2) + no_cause))[:-1].cumsum()
    rng = np.random.default_rng(0)
    drawn = chances.searchsorted(rng.random(_N_KEPT) * chances[-1])
    gaps, columns = np.unravel_index(drawn, odds.shape)
    cuts = rng.uniform(edges[gaps, columns], edges[gaps + 1, columns])
    return min(chances[-1], 1.0), columns, cuts


def _by_chance(n_faults: Any, n_sound: Any) -> Any:
    """The log of the likelihood of these outcomes, at some rate that is probably low."""
    return betaln(n_faults + 0.5, n_sound + 2) - betaln(0.5, 2)


def _chance_to_run(causes: list[tuple[float, Indices, Floats]], axes: Floats) -> Floats:
    shares = [belief * (axes[:, columns] > cuts).mean(axis=1) for belief, columns, cuts in causes]
    return np.asarray(np.prod(1 - np.array(shares), axis=0))
