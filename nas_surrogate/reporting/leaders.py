"""A search held against today's limits: who leads, what their models cost, and the trade-off."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.page import duration, quantity
from nas_surrogate.decisions.front import unit_of
from nas_surrogate.limits.constraints import Constraint
from nas_surrogate.limits.standings import source_of, standings
from nas_surrogate.logs.endings import settled
from nas_surrogate.logs.record import COUNTS, name_in
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import LATENCY, count_of, is_latency_name, is_spread_name
from nas_surrogate.reporting.rerun import without_fixed_texts
from nas_surrogate.reporting.savings import Ledger

SECONDS = "seconds"
PREDICTED = "\N{ALMOST EQUAL TO}\N{NO-BREAK SPACE}"

_USUAL_FIGURES = ("file_bytes@fp32", "ram_bytes@fp32")
_LABELS_AND_UNITS = {
    "params": ("Size", "params"),
    "macs": ("MACs", ""),
    "file_bytes": ("File", "bytes"),
    "ram_bytes": ("RAM", "bytes"),
    LATENCY: ("Latency", "ms"),
    SECONDS: ("Time to train", "s"),
}
_MAX_TRADE_OFFS = 4
# A value beyond this stands for infinity, and would overflow when it is squared.
_HUGE = 1e150


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One figure of a trial's model.

    Attributes:
        source: ``"logged"`` is a value that the user's own code recorded.
    """

    label: str
    value: float
    unit: str = ""
    source: Literal["counted", "measured", "predicted", "logged"]
    limit: float | None = None
    is_over: bool = False

    def show(self, value: float | None = None) -> str:
        """Its value, or another of its kind, with the unit. Its own is marked if predicted."""
        mark = PREDICTED * (value is None and self.source == "predicted")
        value = self.value if value is None else value
        if self.unit == "s":
            return duration(value)
        is_whole = float(value).is_integer() and abs(value) < 1e13
        return f"{mark}{f'{value:,.0f}' if is_whole else quantity(value, 3)} {self.unit}".strip()


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A trial as the report lists it.

    Attributes:
        results: For a trial that did not finish, the objectives that were known before it trained.
        predicted: The objectives whose results are predictions.
    """

    trial: str
    params: Mapping[str, Any]
    results: Mapping[str, float]
    predicted: Sequence[str]
    costs: Mapping[str, Cost]
    n_reports: int
    last_report: float
    decision: str


class Point(NamedTuple):
    """A trial's place on a trade-off's horizontal axis."""

    trial: LoggedTrial
    cost: float
    is_predicted: bool


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """The main objective against one cost or another objective.

    Attributes:
        against: The cost's key, or the objective's name.
        front: The trials within the limits that none beats on both, the best score first.
    """

    against: str
    label: str
    unit: str
    limit: float | None
    front: Sequence[Entry]

    @property
    def noun(self) -> str:
        """The label within a sentence. A name that the user chose stays as it is."""
        is_ours = self.label not in self.against and self.label[1:2].islower()
        return self.label[0].lower() + self.label[1:] if is_ours else self.label


class JudgedSearch:
    """A trial log, with each trial's feasibility as it is under today's limits.

    Args:
        log: The search. Every objective must have a direction.
        constraints: The limits. By default, those that its latest trial ran under.

    Attributes:
        main: The name of the objective to rank by. That is the first, which curves belong to, or
            without curves the first that is maximised.
        ranked: The standing of each finished trial, best first.
        leaders: Those trials that meet the limits.
        front: Those of them that no other beats on every objective.
        limits: The highest figure allowed, by the key of its cost.
        figures: For each objective that is one of the costs, its key and the factor between them.
    """

    def __init__(self, log: TrialLog, constraints: Sequence[Constraint] = ()) -> None:
        self.signs = {name: 1 if way == "maximize" else -1 for name, way in log.objectives.items()}
        has_curves = any(trial.curve for trial in log.trials)
        self.main = max(self.signs, key=lambda name: has_curves or self.signs[name])
        log = settled(log)
        trials = [_tidied(t, len(self.signs)) for t in sorted(log.trials, key=lambda t: t.number)]
        trials = without_fixed_texts(trials)
        self.log, self.ledger = dataclasses.replace(log, trials=trials), Ledger(trials)
        self.ranked = standings(self.log, constraints, list(self.signs).index(self.main))
        self._standings = {one.trial.number: one for one in self.ranked}
        given = (one.found.limits for one in self.ranked if constraints and one.found.findings)
        self.limits = next(given, {}) or _recorded_limits(trials)
        self.trials = [self._judged(trial) for trial in trials]
        by_number = {trial.number: trial for trial in self.trials}
        self.leaders = [by_number[one.trial.number] for one in self.ranked if one.meets]
        merits = [[s * trial.results[n] for n, s in self.signs.items()] for trial in self.leaders]
        self.front = [self.leaders[row] for row in _pareto_rows(merits)]
        self._digits = _digits_to_tell_apart([one.value for one in self.ranked[:6]])
        self.figures = {name: found for name in self.signs if (found := self._figure_of(name))}

    def label(self, objective: str) -> str:
        """What to call an objective that the user may not have named."""
        if objective in ("value", "default"):
            return "score"
        key, factor = self.figures.get(objective, ("", 0))
        if round(factor, 2) == 1 and objective.startswith("values_"):
            return name_in(key)
        # A bare number would run into the figure that follows it in a sentence.
        return re.sub(r"^values_(\d+)$", r"objective[\1]", objective)

    def title(self, objective: str) -> str:
        """The same for a heading."""
        label = self.label(objective)
        return label.capitalize() if label != objective and objective not in self.figures else label

    def show(self, score: float) -> str:
        """A score, to as many digits as the leaders need to differ."""
        return quantity(score, self._digits)

    def result(self, entry: Entry, objective: str) -> str:
        """One of a trial's results, marked if it is a prediction."""
        value = entry.results[objective]
        text = self.show(value) if objective == self.main else quantity(value)
        return PREDICTED * (objective in entry.predicted) + text

    def entry(self, trial: LoggedTrial) -> Entry:
        """What the report says of a trial."""
        known = {name: self._known(trial, name) for name in self.signs}
        return Entry(
            trial=trial.name,
            params=trial.params,
            results={name: value for name, (value, _) in known.items() if not math.isnan(value)},
            predicted=[name for name, (_, is_predicted) in known.items() if is_predicted],
            costs=self.costs(trial),
            n_reports=len(trial.curve),
            last_report=trial.curve[max(trial.curve)] if trial.curve else math.nan,
            decision=trial.decision,
        )

    def costs(self, trial: LoggedTrial) -> dict[str, Cost]:
        """All that is known of its model, by key, with the limited figures first."""
        standing, record = self._standings.get(trial.number), trial.record
        if standing:
            findings = [one for one in standing.found.findings if one.source != "unknown"]
            limits, over = {f.key: f.limit for f in findings}, [f.key for f in findings if f.broken]
        else:
            limits, over = self.limits, record.breaks(self.limits)
        limits = {**self.limits, **limits}
        costs = {
            key: dataclasses.replace(_cost(key, *one), limit=limits.get(key), is_over=key in over)
            for key, one in self._figures(trial)
        }
        return dict(sorted(costs.items(), key=lambda item: item[1].limit is None))

    def points(self, against: str) -> list[Point]:
        """Every trial for which this objective, or the cost with this key, is known."""
        points = (Point(trial, *self._known(trial, against)) for trial in self.trials)
        return [point for point in points if math.isfinite(point.cost)]

    def trade_offs(self) -> list[TradeOff]:
        """Against the other objectives, or the limited costs, or else the most telling one."""
        sample = next(iter(self.leaders or [one.trial for one in self.ranked]), None)
        sample = sample or next((one for one in reversed(self.trials) if one.features), None)
        costs = self.costs(sample) if sample else {}
        keys = [name for name in self.signs if name != self.main]
        drawn = {key for key, _ in self.figures.values()}
        keys += [key for key in costs if key in self.limits and key not in drawn]
        keys = keys or sorted(costs, key=lambda key: not is_latency_name(name_in(key)))[:1]
        return [self._trade_off(key, costs.get(key)) for key in keys[:_MAX_TRADE_OFFS]]

    def _trade_off(self, key: str, cost: Cost | None) -> TradeOff:
        known = {point.trial.number: point.cost for point in self.points(key)}
        trials = [trial for trial in self.leaders if trial.number in known]
        signs = self.signs[self.main], self.signs.get(key, -1)
        merits = [[signs[0] * t.results[self.main], signs[1] * known[t.number]] for t in trials]
        is_cost = cost is not None and key not in self.signs
        figure, factor = self.figures.get(key, (key, 1))
        return TradeOff(
            against=key,
            label=cost.label if cost and is_cost else self.title(key),
            unit=cost.unit if cost and is_cost else "",
            limit=factor * self.limits[figure] if figure in self.limits else None,
            front=[self.entry(trials[row]) for row in _pareto_rows(merits)],
        )

    def _known(self, trial: LoggedTrial, name: str) -> tuple[float, bool]:
        """An objective or a cost, or NaN, and whether that is a prediction."""
        key, factor = self.figures.get(name, (None if name in self.signs else name, 1))
        figure, source = dict(self._figures(trial) if key else ()).get(key or "", (math.nan, ""))
        value = trial.results.get(name, factor * figure)
        # A trial that was measured after it had ended has returned the prediction.
        is_same = math.isclose(value, factor * figure, rel_tol=1e-3)
        return value, source == "predicted" or (source == "measured" and not is_same)

    def _figure_of(self, objective: str) -> tuple[str, float] | None:
        """The cost that a minimised objective is, in any unit, and the factor between them."""
        # By source too, as a model that was measured afterwards has returned its prediction.
        pairs = defaultdict(list)
        for one in self.ranked if self.signs[objective] < 0 else ():
            for key, (value, source) in _recorded_figures(one.trial, self.limits):
                pairs[key, source].append((one.trial.results[objective], value))
        units = ((key, unit_of(*np.transpose(own))) for (key, _), own in pairs.items())
        return next(((key, unit) for key, unit in units if unit and key != SECONDS), None)

    def _figures(self, trial: LoggedTrial) -> Iterator[tuple[str, tuple[float, str]]]:
        """What was recorded, and after it what today's limits made of that."""
        yield from _recorded_figures(trial, self.limits)
        standing = self._standings.get(trial.number)
        for found in standing.found.findings if standing else ():
            if found.source != "unknown":
                yield found.key, (found.value, found.source)

    def _judged(self, trial: LoggedTrial) -> LoggedTrial:
        standing = self._standings.get(trial.number)
        fits = standing.meets if standing else not trial.record.breaks(self.limits)
        fits = fits and (standing is not None or trial.is_feasible)
        return trial if fits == trial.is_feasible else dataclasses.replace(trial, is_feasible=fits)


def _tidied(trial: LoggedTrial, n_objectives: int) -> LoggedTrial:
    # A table may lack one of a trial's results.
    if trial.state == "complete" and len(trial.results) < n_objectives:
        trial = dataclasses.replace(trial, results={}, state="failed")
    return dataclasses.replace(trial, curve=_bounded(trial.curve), results=_bounded(trial.results))


def _bounded(values: Mapping[Any, float]) -> dict[Any, float]:
    return {key: v * math.inf if abs(v) > _HUGE else v for key, v in values.items()}


def _recorded_limits(trials: Sequence[LoggedTrial]) -> dict[str, float]:
    records = [trial.record for trial in reversed(trials)]
    if latest := next((record.limits for record in records if record.limits), None):
        return dict(latest)
    # The first release kept only each figure's excess over its limit.
    limits: dict[str, float] = {}
    for record in records:
        for name, violation in record.violations.items():
            if (figure := record.figure(name)) and abs(violation) > 1e-9 and violation > -1:
                limits.setdefault(name, float(f"{figure.value / (1 + violation):.9g}"))
    return limits


def _recorded_figures(
    trial: LoggedTrial, limits: Mapping[str, float]
) -> Iterator[tuple[str, tuple[float, str]]]:
    """Each cost's key, with its value and its source."""
    record = trial.record
    for key, column in COUNTS.items():
        if column in trial.features:
            yield key, (trial.features[column], "counted")
    limited = {name_in(key) for key in limits}
    for key, (value, error) in record.figures.items():
        name = name_in(key)
        if key in limits or name == LATENCY or (key in _USUAL_FIGURES and name not in limited):
            yield key, (value, source_of(key, error))
    if LATENCY in trial.features and not record.limits:
        # The first release said only in its reason how it came by a latency.
        is_measured = bool(re.search(r"[:;] measured \d", trial.decision))
        source = "measured" if is_measured else "predicted" if record.gate else "logged"
        yield LATENCY, (trial.features[LATENCY], source)
    for name, value in trial.attrs.items():
        if _is_cost_name(name) and is_number(value):
            yield f"{name}@user", (float(value), "logged")
    if trial.seconds and trial.state == "complete":
        yield SECONDS, (trial.seconds, "measured")


@lru_cache(maxsize=4096)
def _is_cost_name(name: str) -> bool:
    return (is_latency_name(name) and not is_spread_name(name)) or count_of(name) is not None


def _cost(key: str, value: float, source: Any) -> Cost:
    name = name_in(key)
    if key.endswith(("@user", "@custom")):
        return Cost(label=name, value=value, source=source)
    precision = key.partition("@")[2].partition("*")[0].upper() if name.endswith("bytes") else ""
    label, unit = _LABELS_AND_UNITS.get(name, (name, ""))
    label += f" in {precision}" * bool(precision)
    return Cost(label=label, value=value, unit=unit, source=source)


def _pareto_rows(merits: Sequence[Sequence[float]]) -> list[int]:
    """The rows that no other beats, in order. Of equal ones, the first. Greater is better."""
    table = np.array(merits, dtype=float)
    rows = np.lexsort(-table.T[::-1]) if len(table) else np.empty(0, int)
    front = []
    while len(rows):
        front.append(int(rows[0]))
        rows = rows[1:][(table[rows[1:]] > table[rows[0]]).any(axis=1)]
    return sorted(front)


def _digits_to_tell_apart(values: Sequence[float]) -> int:
    n_wanted = len({f"{value:.7g}" for value in values})
    return next(n for n in range(4, 8) if len({f"{value:.{n}g}" for value in values}) >= n_wanted)
