"""The knowledge that a user brings to a search: a surrogate, or earlier searches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nas_surrogate import catalog
from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.history import history_in
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.prior import FeatureColumns, Prior, Source
from nas_surrogate.decisions.space import Space
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import words_in_order
from nas_surrogate.surrogates.base import DIRECTION, EPOCH_COLUMN, GUESSED, Surrogate, middle_of

_LONG_RUN_EPOCHS = 50
# The greatest chance that one of the sources is right.
_MOST_BELIEF = 0.85
# The odds on a formula beside those on the trials that it was fitted to, which say more.
_FORMULA_BESIDE_TRIALS = 0.15


def sources_of(options: Options, sign: int, *, for_gate: bool = False) -> list[Source]:
    """What the options name. ``sign`` is 1 if the search maximises, else -1."""
    if for_gate and options.surrogate is None and not options.history:
        # It knows which whole architectures train well, which pays where random ones are rejected.
        lemur = catalog.built_in("lemur-prior")
        return [SurrogateSource(lemur, _MOST_BELIEF, sign, is_chosen=False)]
    logs = [*options.history, *(log for one in options.surrogates for log in history_in(one))]
    sources = [
        *(
            SurrogateSource(one, _FORMULA_BESIDE_TRIALS if one._searches else 1, sign)
            for one in options.surrogates
        ),
        *(EarlierSearch(log, options, sign) for log in logs),
    ]
    total = sum(one.share for one in sources)
    for one in sources:
        one.share *= _MOST_BELIEF / max(total, 1)
    return sources


def model_of(log: TrialLog, sign: int, options: Options) -> SearchModel:
    """The model of a search that has ended. ``sign`` is for a log that has no direction."""
    direction = next(iter(log.objectives.values()), None)
    trials = (
        dataclasses.replace(t, number=number, state="pruned" if t.state == "running" else t.state)
        for number, t in enumerate(log.trials)
    )
    sign = {"maximize": 1, "minimize": -1, None: sign}[direction]
    return SearchModel(options, [sign], trials=trials)


class SurrogateSource(Source):
    """A surrogate's predictions, from a candidate's parameters and its model's features.

    Args:
        surrogate: What to ask.
        share: See :class:`Source`.
        sign: 1 if the search maximises, else -1. It overrules a direction that was only guessed.
        is_chosen: See :class:`Source`.
    """

    def __init__(
        self, surrogate: Surrogate, share: float, sign: int, *, is_chosen: bool = True
    ) -> None:
        self.is_chosen = is_chosen
        card = surrogate.card
        self.name, self.share, self._surrogate = card.name, share, surrogate
        is_guess = card.provenance.get(DIRECTION) == GUESSED
        self._sign = sign if is_guess else 1 if card.direction == "maximize" else -1
        self._epoch = card.provenance.get(EPOCH_COLUMN, "epoch")
        self._fails_on_depthwise = any("depthwise" in limit for limit in card.limits)
        self._is_built_in = card.name in catalog.BUILT_IN

    def scores(self, prior: Prior, rows: Floats, features: FeatureColumns) -> Floats:
        """Its predictions after the last and the first epoch, within its ranges only."""
        surrogate, ranges = self._surrogate, self._surrogate.card.ranges
        if self._is_built_in and not features:  # These describe networks, so they wait for one.
            return np.full((len(rows), 2), math.nan)
        given = self._columns(prior, rows, features)
        is_inside = np.ones(len(rows), dtype=bool)
        for name in given.keys() & ranges:
            is_inside &= ~((given[name] < ranges[name][0]) | (given[name] > ranges[name][1]))
        if self._fails_on_depthwise:
            is_inside &= ~(features.get("depthwise_conv_count", np.zeros(len(rows))) > 0)
        table = {}
        for name in surrogate.inputs:
            values = given.get(name, np.full(len(rows), math.nan))
            if name in ranges and not surrogate.accepts_unknown:
                # A constant in place of what the search lacks keeps the ranking by the rest.
                values = np.where(np.isnan(values), middle_of(*ranges[name]), values)
            table[name] = np.tile(values, 2)
        # Formulas do not extrapolate in time, so a longer run is asked about their last epoch.
        first, last = ranges.get(self._epoch, (1, math.inf))
        unit = 1 if self._epoch == "epoch" else max(first, 1)  # Steps from 100 count in hundreds.
        last = max(first, min(unit * (prior.n_steps or _LONG_RUN_EPOCHS), last))
        table[self._epoch] = np.repeat([float(last), first], len(rows))
        scores = self._sign * surrogate.predict(table).reshape(2, -1).T
        return np.where((is_inside & np.isfinite(scores).all(axis=1))[:, None], scores, math.nan)

    def unreliable_reason(self, prior: Prior, row: Floats, features: FeatureColumns) -> str:
        """The input that is out of its range, if that is the cause."""
        given = self._columns(prior, row, features)
        for name, (low, high) in self._surrogate.card.ranges.items():
            if name in given and (given[name][0] < low or given[name][0] > high):
                return (
                    f"{name} {given[name][0]:g} is outside the range that {self.name} was fitted "
                    f"on ({low:g} to {high:g})"
                )
        if self._fails_on_depthwise and features.get("depthwise_conv_count", [0])[0] > 0:
            return f"{self.name} is unreliable on depthwise networks"
        return f"{self.name} is undefined here"

    def _columns(self, prior: Prior, rows: Floats, features: FeatureColumns) -> dict[str, Floats]:
        found, space = prior.hyperparameters, prior.space
        roles = {role: found.number(role, rows) for role in ("lr", "batch", "momentum", "dropout")}
        roles["adaptive"] = found.is_adaptive(rows)
        numbers = {}
        for (name, dimension), values in zip(space.dimensions.items(), rows.T, strict=True):
            if dimension.categories is None:
                numbers[name] = values
            for index, category in enumerate(dimension.categories or ()):
                if category is True:
                    numbers[name] = np.where(np.isnan(values), math.nan, values == index)
                if (flag := f"{name}={category}") in self._surrogate.inputs:
                    numbers[flag] = (values == index).astype(float)
        # A parameter called "height" or "depth" is not what LEMUR means by it.
        given = {**roles, **features} if self._is_built_in else {**features, **roles, **numbers}
        for name, source in prior.columns.items():
            if source in numbers or is_number(source):
                given[name] = numbers[source] if source in numbers else np.full(len(rows), source)
        if self._is_built_in:
            # LEMUR trained with SGD, whose usual 0.01 with momentum stands for Adam's 0.001.
            is_adaptive = given["adaptive"] == 1
            given["lr"] = np.where(is_adaptive, 10, 1) * given["lr"]
            given["momentum"] = np.where(is_adaptive, 0.9, given["momentum"])
        given.pop(self._epoch, None)
        return given


class EarlierSearch(Source):
    """The scores that the same kind of model expects after another search.

    Parameters are matched by name, whatever its case and punctuation. Only ranks carry over, so the
    metric and the length may differ.
    """

    is_search = True

    def __init__(self, log: TrialLog, options: Options, sign: int) -> None:
        self.name = f"the earlier search {log.name!r}"
        own = Options(columns=options.columns, knowledge=options.knowledge)
        self._model = model_of(log, sign, own)
        posterior = self._model.posterior()
        self._process = posterior.process
        expected = self._process.predict_own(posterior.rows_of(posterior.trials))[0]
        self._leaders = [posterior.trials[row].params for row in np.argsort(-expected)[:8]]
        # One that runs against the default prior is more often of the wrong direction, or of
        # another problem, than a discovery. It has to earn its weight.
        points, scores = self._process.points, np.nan_to_num(posterior.scores[:, -1])
        usual = points.terms[:, 0] - points.terms[:, 0].mean()
        agreement = usual @ scores / (np.linalg.norm(usual) * np.linalg.norm(scores) + 1e-9)
        self.share = math.exp(6 * min(agreement, 0.5))

    def names_in(self, space: Space) -> dict[str, str]:
        """For each parameter of a space that the earlier search had too, its name there."""
        own = self._model.space.dimensions

        def match() -> dict[str, str]:
            by_words = {"".join(words_in_order(name)): name for name in own}
            found = {n: n if n in own else by_words.get("".join(words_in_order(n))) for n in names}
            return {name: other for name, other in found.items() if other is not None}

        return self._model.keep("names", names := tuple(space.dimensions), match)

    def leaders(self, space: Space) -> Sequence[Mapping[str, Any]]:
        """Its best trials, by the names of this space."""
        names = self.names_in(space).items()
        leaders = [{n: one[own] for n, own in names if own in one} for one in self._leaders]
        return leaders if names else ()

    def scores(self, prior: Prior, rows: Floats, features: FeatureColumns) -> Floats:
        """What the earlier search expects of these rows. Other parameters are as in its best."""
        own, names = self._model.space, self.names_in(prior.space)
        if not names:
            return np.full((len(rows), 2), math.nan)
        mapped = np.tile(own.encode(self._leaders[:1] or [{}]), (len(rows), 1))
        for (name, dimension), values in zip(prior.space.dimensions.items(), rows.T, strict=True):
            if name not in names:
                continue
            other = own.dimensions[names[name]]
            if dimension.categories is not None or other.categories is not None:
                known = np.unique(values[~np.isnan(values)])
                codes = [other.encode(dimension.decode(one)) for one in known]
                values = np.array([*codes, math.nan])[known.searchsorted(values)]
            mapped[:, list(own.dimensions).index(names[name])] = values
        return self._process.expect(self._model.points(mapped, features))
