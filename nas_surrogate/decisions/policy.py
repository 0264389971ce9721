"""Whether to train a candidate, and whether to go on with a trial: what a search asks.

Both follow from one comparison. A trial is rejected, or stopped, if it is worth too little beside
what a new candidate would be.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nas_surrogate.decisions.front import figure_of, figures_of
from nas_surrogate.decisions.gp import expected_improvement
from nas_surrogate.decisions.mistakes import likely_mistakes
from nas_surrogate.decisions.model import SearchModel
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.sources import sources_of
from nas_surrogate.decisions.worth import TO_RUN_AGAIN, Outlook
from nas_surrogate.logs.record import Forecast, name_in
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import LATENCY

# How candidates are chosen: "blind" ignores results, "adaptive" reads a rejection as a poor result,
# "exhaustive" must visit every point, and "ours" has already consulted this model.
Sampling: TypeAlias = Literal["blind", "adaptive", "exhaustive", "ours"]

# How many times the worth of a recent candidate a trial needs at the end of its run. Our candidates
# promise most, unless they have just joined a front, and the gate sifts blind draws at no cost.
# Earlier, when reports often mislead, the price is times a power of the share done.
_SAFE_PRICE, _FAST_PRICE = 4.3, 6
_FAST_PRICES = {"ours": 2.5, "blind": 12}
_STRICTNESS = 0.4
# The share of recent candidates' promise that a candidate needs to pass the gate.
_GATE_SHARE = {"safe": 0.15, "fast": 1.3}
_MAX_CHANCE_OF_FRONT, _MIN_TRAINED_FOR_FRONT = 0.02, 10
_MAX_CHOICES_TO_TRY = 16
_N_CHECKED_FOR_MISTAKES = 40

_logger = logging.getLogger("nas_surrogate")


class Verdict(NamedTuple):
    """A decision, its reason without a full stop, and the forecast behind it."""

    outcome: Literal["passed", "rejected", "kept", "stopped"]
    reason: str = ""
    forecast: Forecast | None = None


class PruningPolicy:
    """Gates and stops the trials of one search. Not thread-safe.

    Args:
        options: What the user chose.
        signs: For each objective, 1 if it is maximised and -1 if it is minimised.
        sampling: How the search chooses its candidates.
    """

    def __init__(
        self, options: Options, signs: Sequence[int], sampling: Sampling = "blind"
    ) -> None:
        self.model = SearchModel(
            options, signs, sources_of(options, signs[0], for_gate=sampling == "blind")
        )
        self._options, self._sampling = options, sampling
        self._price = _FAST_PRICES.get(sampling, _FAST_PRICE)
        if sampling == "ours" and len(signs) > 1:
            self._price = _FAST_PRICE
        elif options.mode == "safe":
            self._price = _SAFE_PRICE
        self._n_gated = self._n_rejected = self._n_checked = 0
        self._least_needed = math.inf
        self._kept_at: dict[int, object] = {}
        self._first_heard: dict[int, tuple[float, int]] = {}
        self._tried: set[str] = set()
        self._mentioned: set[str] = set()

    def update(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its running self. An ended trial is given only once."""
        for one, change in ((self.model.running.get(trial.number), -1), (trial, 1)):
            if one is not None and one.is_feasible and one.record.gate is not None:
                self._n_gated += change
                self._n_rejected += change * (one.record.gate == "rejected")
        self.model.update(trial)
        if trial.state == "running":
            return
        self._kept_at.pop(trial.number, None)
        self._first_heard.pop(trial.number, None)
        if trial.curve or trial.results:
            self._tried |= _choices(trial)

    def gate(self, trial: LoggedTrial) -> Verdict:
        """Decide whether a feasible candidate, which :meth:`update` has been given, is to train."""
        self.mention_mistakes()
        forecast = self.forecast(trial)
        if reason := self._reason_to_train(trial):
            return Verdict("passed", reason, forecast)
        outlook = self._outlook(trial)
        chance, in_words = self._chance(outlook, trial)
        if len(self.model.signs) > 1:
            is_beaten = chance < _MAX_CHANCE_OF_FRONT
            return Verdict("rejected" if is_beaten else "passed", in_words, forecast)
        share = self._promise_beside_recent(outlook, trial)
        needed = _GATE_SHARE[self._options.mode]
        shown = math.floor(100 * min(share, 99)) / 100  # Rounding up could hide a shortfall.
        reason = (
            f"it has {in_words}, and its expected gain is "
            f"{shown:.0%} of recent candidates', where {needed:.0%} is needed "
            f"({self._evidence(outlook)})"
        )
        return Verdict("rejected" if share < needed else "passed", reason, forecast)

    def stop(self, trial: LoggedTrial) -> Verdict:
        """Decide whether a running trial, which :meth:`update` has been given, is to go on."""
        self.mention_mistakes()
        timeline = self.model.timeline
        if not trial.curve or trial.record.gate == "forced":
            return Verdict("kept")
        if (is_at_end := timeline.is_at_end(trial)) and not timeline.has_overrun(trial):
            return Verdict("kept")
        if self._options.mode == "fast":
            self._first_heard.setdefault(trial.number, (time.time(), len(trial.curve)))
        if reason := self._too_late(trial):
            return Verdict("stopped", f"{timeline.moment(trial)} {reason}")
        if not trial.is_feasible or max(trial.curve) < self._options.n_warmup_steps:
            return Verdict("kept")
        if reason := self._has_failed(trial):
            return Verdict("stopped", f"{timeline.moment(trial)} {reason}")
        values = self.model.at_rungs(trial)
        reached = np.flatnonzero(values > -math.inf)
        standing = [(rung, values[rung]) for rung in reached[-1:]]
        if is_at_end or not standing or standing == self._kept_at.get(trial.number):
            return Verdict("kept")
        verdict = self._stop_by_worth(trial, int(reached[-1]))
        if verdict.outcome == "kept":
            self._kept_at[trial.number] = standing
        return verdict

    def forecast(self, trial: LoggedTrial) -> Forecast | None:
        """The trial's final value, once the search has shown enough to set a scale."""
        if self.model.best is None or self.model.quality:
            return None
        outlook = self._outlook(trial)
        [mean], [deviation] = outlook.belief_in(trial).final
        return outlook.posterior.forecast(mean, deviation, self.model.signs[0])

    def _outlook(self, trial: LoggedTrial) -> Outlook:
        model, n_ended = self.model, len(self.model.ended)
        running = [one for one in model.alive(trial.number) if one.curve and not trial.is_enqueued]
        # In a long search, one more trial changes too little to fit the model again.
        return Outlook.of(model, running, n_ended // 128 * 2 or 1)

    def _promise_beside_recent(self, outlook: Outlook, trial: LoggedTrial) -> float:
        """Its expected improvement over that of the recent candidates, as the gate saw them."""
        model, trials = self.model, [trial, *outlook.recent]
        points, figures = model.points_of(trials), figures_of(trials)
        # Parameters that follow the gate may yet change a score by as much as all scores differ.
        if later := set.intersection(*({*one.params} for one in outlook.recent)) - {*trial.params}:
            rest = ({k: one.params[k] for k in one.params.keys() - later} for one in trials)
            points = model.points(model.space.encode(rest), figures)
        mean, deviation = outlook.posterior.process.predict(points)
        deviation = np.hypot(deviation, bool(later))
        gains = expected_improvement(mean, deviation, outlook.posterior.best_score)
        return float(gains[0] / gains[1:].mean())

    def _seconds_needed(self, trial: LoggedTrial) -> float:
        """For the rest of its run, at its pace since its first report, or 0 if that is unknown."""
        timeline, now = self.model.timeline, time.time()
        since, n_reports = self._first_heard[trial.number]
        if len(trial.curve) <= n_reports or timeline.n_steps is None:
            return 0.0
        n_left = len(trial.curve) * (1 / timeline.share_done(trial) - 1)
        return (now - since) / (len(trial.curve) - n_reports) * n_left

    def _too_late(self, trial: LoggedTrial) -> str:
        """Why it cannot end within the time budget."""
        model, length_of = self.model, self.model.timeline.length_of
        if model.deadline is None:
            return ""
        if (left := model.deadline - time.time()) <= 0:
            return "the time budget is used up"
        needed = self._seconds_needed(trial)
        if needed * (1 - 0.5 / max(length_of(trial) - len(trial.curve), 1)) <= left:
            return ""
        # Until a run has finished, its length is a guess: it may well stop itself much sooner.
        is_overdue = len(model.ended) >= 10 or left < 2 / 3 * (self._options.time_budget or 0)
        self._least_needed = min(self._least_needed, needed)
        if model.best is None and model.ended and is_overdue and needed < 1.2 * self._least_needed:
            return ""
        return f"it needs about {needed:.3g} s more, and {left:.3g} s of the time budget are left"

    def _is_worth_a_return(self, trial: LoggedTrial) -> bool:
        """Whether stopping it for now saves more than starting it again costs, and leaves time."""
        model, now = self.model, time.time()
        spent = now - (trial.started or now)
        if model.deadline and model.deadline - now < 2 * spent / model.timeline.share_done(trial):
            return False
        # Without a budget, runs of under a minute may be a first try of only a few trials.
        least = spent if model.deadline else max(spent, 60)
        return bool(model.ended) or self._seconds_needed(trial) > least

    def _has_failed(self, trial: LoggedTrial) -> str:
        """Why its own curve shows it to be lost, with no need of other trials."""
        model, timeline = self.model, self.model.timeline
        values = model.signs[0] * np.array([trial.curve[step] for step in sorted(trial.curve)])
        if len(values) > 1 and not np.isfinite(values[-2:]).any():
            leader = model.at_rungs(model.best) if model.best else np.zeros(len(timeline.rungs))
            rung = np.flatnonzero(~np.isnan(model.at_rungs(trial)))[-1:]
            is_usual = (leader[rung] == -math.inf).any() and leader[-1] > -math.inf
            return "" if is_usual else "its value is not a finite number"
        # Each run that is given up makes the next wait longer, in case all lie flat at first.
        length = timeline.length_of(trial) if timeline.n_steps else 60
        n_needed = max(length / 3, 10) * (len(model.ended) + 1)
        if model.best or trial.is_enqueued or len(values) < n_needed:
            return ""
        values, had = values[np.isfinite(values)], f"it had {trial.curve[max(trial.curve)]:.4g}"
        if np.sort(values)[-2] <= values[:2].min() + 4 * np.median(np.abs(np.diff(values))):
            return f"{had}, which is no better than at its start"
        # A dead network settles at chance: a high loss, or a low share or percentage.
        last = values[-1]
        is_poor = last < -0.4 or 0 < last < 0.6 or 1 < last < 60
        is_stuck = values.max() - values[len(values) // 10 :].min() < 0.01 * abs(last)
        return f"{had}, as it has had almost from its start" if is_poor and is_stuck else ""

    def _stop_by_worth(self, trial: LoggedTrial, rung: int) -> Verdict:
        model, timeline, kept = self.model, self.model.timeline, Verdict("kept")
        done, first = timeline.share_done(trial), model.first_look(trial)
        if timeline.n_steps is None or (first and len(trial.curve) <= len(first.curve)):
            return kept
        if trial.is_enqueued if model.best is None else not timeline.has_seen_a_run_out:
            return kept
        value, outlook = model.at_rungs(trial)[rung], self._outlook(trial)
        # A second look was proposed at the price of a new trial, and would be wasted at a higher.
        price = min(self._price * done**_STRICTNESS, 1 if first else math.inf)
        found = outlook.front.rival(model.points_of([trial]), figures_of([trial]))
        if found is None:
            is_a_look = self._sampling == "ours" and outlook.waits_to_finish and not first
            if not (is_a_look and done >= 0.04 and self._is_worth_a_return(trial)):
                return kept
        elif (
            # The model expects smooth effects, and would take a lone peak for luck.
            value >= np.fmin(*model.at_rungs(found[0])[[rung, -1]])
            or outlook.belief_in(trial).mean[0, -1] >= found[1]
            or outlook.of_going_on(trial, done) >= price * outlook.usual()
        ):
            return kept
        had = "had" if model.signs[0] * value == trial.curve[max(trial.curve)] else "had reached"
        reason = f"{timeline.moment(trial)} it {had} {model.signs[0] * value:.4g}"
        if found is None:
            return Verdict("stopped", f"{reason}, and {TO_RUN_AGAIN}")
        if math.isfinite(pace := model.at_rungs(found[0])[rung]):
            reason += f", where {self._name(found[0], trial)} had {model.signs[0] * pace:.4g}"
        if len(model.signs) == 1:
            chance, in_words = self._chance(outlook, trial)
            reason += f". It has {in_words}" + ", but a new trial promises more" * (chance > 0.2)
        if any(source.is_chosen for source in model.sources):
            reason += f" ({self._evidence(outlook)})"
        return Verdict("stopped", reason, self.forecast(trial))

    def _reason_to_train(self, trial: LoggedTrial) -> str:
        """Why a candidate must not be rejected, however little it promises."""
        options, model = self._options, self.model
        if trial.is_enqueued:
            return "it was enqueued"
        if self._sampling == "ours":
            return "the sampler chose it"
        if self._sampling == "exhaustive":
            return "the sampler tries every candidate"
        if self._sampling == "adaptive" and len(model.signs) == 1:
            return "a rejection would mislead the sampler, so its first reports will decide"
        if model.best is None:
            return "no trial has finished yet"
        if len(model.signs) > 1 and len(model.ended) < _MIN_TRAINED_FOR_FRONT:
            return f"fewer than {_MIN_TRAINED_FOR_FRONT} trials have trained"
        if self._n_rejected + 1 > options.max_reject_rate * (self._n_gated + 1) + 1e-9:
            return f"one more rejection would pass max_reject_rate={options.max_reject_rate:g}"
        if untried := _choices(trial) - self._tried:
            return f"no trial has trained with {min(untried)} yet"
        [row] = model.space.encode([trial.params])
        return model.prior.unreliable_reason(row, feature_table([trial.features]))

    def _name(self, rival: LoggedTrial, trial: LoggedTrial) -> str:
        model = self.model
        if rival is model.best and len(model.signs) == 1:
            return "the best trial"
        if len(model.signs) == 1 or model.best is None:
            return f"trial {rival.number}, which is running,"
        figures = model.keep(
            "figures",
            len(model.ended),
            lambda: {figure_of(model, k) for k in range(1, len(model.signs))},
        )
        if None not in figures and max(model.signs[1:]) < 0:
            known = figures_of([rival, trial])
            is_level = all(np.ptp(known[str(name)]) == 0 for name in figures)
            is_time = all(name_in(str(name)) == LATENCY for name in figures)
            words = [["smaller", "as small"], ["quicker", "as quick"]][is_time][is_level]
            return f"trial {rival.number}, which is {words},"
        others = "objective" + "s" * (len(model.signs) > 2)
        return f"trial {rival.number}, which should be no worse on the other {others},"

    def _chance(self, outlook: Outlook, trial: LoggedTrial) -> tuple[float, str]:
        """That no other trial beats it, and the same in words."""
        model, known = self.model, (self.model.points_of([trial]), figures_of([trial]))
        chance = float(outlook.front.chances(*known, *outlook.belief_in(trial).final)[0])
        goal = "of beating the best of the running trials"
        if len(model.signs) > 1:
            goal = "that no finished trial beats it on every objective"
        elif (found := outlook.front.rival(*known)) and found[0] is model.best:
            side = "above" if model.signs[0] > 0 else "below"
            goal = f"of ending {side} {model.signs[0] * model.result_of(found[0]):.4g}"
        return chance, f"{_in_words(chance)} {goal}"

    def _evidence(self, outlook: Outlook) -> str:
        weights = self.model.prior.weights(outlook.posterior.process)
        parts = [
            f"{name} at weight {weight:.2f}" if weight > 0.1 else f"{name} overruled"
            for name, weight in weights.items()
        ]
        n_trials = len(self.model.ended)
        return "judging by " + ", ".join(
            [*parts, f"{n_trials} trained trial{'s' * (n_trials != 1)}"]
        )

    def mention_mistakes(self) -> None:
        """Log, once each, any signs that the search was set up wrongly."""
        trained = self.model.ended[:_N_CHECKED_FOR_MISTAKES]
        if len(trained) > self._n_checked:
            self._n_checked = len(trained)
            for message in likely_mistakes(trained, self.model):
                if message not in self._mentioned:
                    self._mentioned.add(message)
                    _logger.warning(message)


def _choices(trial: LoggedTrial) -> set[str]:
    """The values that it picked from short lists, such as ``optimizer='sgd'``."""
    return {
        f"{name}={trial.params[name]!r}"
        for name, one in trial.distributions.items()
        if name in trial.params and 0 < len(getattr(one, "choices", ())) <= _MAX_CHOICES_TO_TRY
    }


def _in_words(chance: float) -> str:
    if chance < 0.01:
        return "under a 1% chance"
    percent = f"{min(chance, 0.99):.0%}"
    return f"about {'an' if percent.startswith(('8', '11', '18')) else 'a'} {percent} chance"
