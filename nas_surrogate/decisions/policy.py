"""Whether to train a candidate, and whether to go on with a trial: what the adapters call.

Both follow from one comparison. A trial is worth its expected improvement on the best result. It
is stopped, or rejected, if that is too small beside what a new candidate would promise.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.decisions.gp import chance_above, expected_improvement
from nas_surrogate.decisions.mistakes import likely_mistakes
from nas_surrogate.decisions.model import Posterior, SearchModel
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.prior import feature_table
from nas_surrogate.decisions.sources import sources_of
from nas_surrogate.logs.record import Forecast
from nas_surrogate.logs.trial import LoggedTrial

# How candidates are chosen: "blind" ignores results, "adaptive" reads a rejection as a poor result,
# "exhaustive" must visit every point, and "ours" has already consulted this model.
Sampling: TypeAlias = Literal["blind", "adaptive", "exhaustive", "ours"]

# The expected improvement, in scores, that a whole run must promise where new candidates promise
# the usual amount. The price follows the square root of what they do promise.
_PRICE = {"safe": 0.035, "fast": 0.048}
# Our sampler's candidates promise more, which would price out the close runners-up. Blind draws
# promise less, but the gate sifts them at no cost.
_PRICE_UNDER = {("safe", "ours"): 0.02, ("fast", "blind"): 0.15}
_USUAL_PROMISE = 0.04
# Brief looks never show that slow starters end well. So in fast mode the price halves once this
# many full runs' worth of training has found nothing better, and falls on to a share of itself.
_PATIENCE, _LEAST_PRICE_SHARE = 2, 0.25
# The chance that a trial is still running falls as this power of its length.
_ATTRITION = 0.4
# The share of recent candidates' promise that a candidate needs to pass the gate.
_GATE_SHARE = {"safe": 0.1, "fast": 1.3}
# In fast mode, the trials before the first full run get this share of one.
_OPENING_SHARE = 0.04
_LEAST_WEIGHT = 0.1
_N_RECENT = 16
_MAX_CHOICES_TO_TRY = 16
_N_CHECKED_FOR_MISTAKES = 40
_MIN_FINISHED_FOR_FRONT = 10
_MAX_CHANCE_OF_FRONT = 0.01
_N_SAMPLES = 256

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
        self._recent: deque[LoggedTrial] = deque(maxlen=_N_RECENT)
        self._n_trials = self._n_gated = self._n_rejected = 0
        self._n_early_ended = 0
        self._last_trained = -1
        self._n_reports_in_vain = 0.0
        # For each running trial: its number of reports, and the search's size when that was new.
        self._last_heard: dict[int, tuple[int, int]] = {}
        self._kept_at: dict[int, int] = {}
        self._tried: set[str] = set()
        self._n_checked = 0
        self._mentioned: set[str] = set()

    def update(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its running self. An ended trial is given only once."""
        number = trial.number
        self._n_trials = max(self._n_trials, number + 1)
        for one, change in ((self.model.running.get(number), -1), (trial, 1)):
            if one is not None and one.is_feasible and one.record.gate is not None:
                self._n_gated += change
                self._n_rejected += change * (one.record.gate == "rejected")
        self.model.update(trial)
        if trial.state == "running":
            if self._last_heard.get(number, (-1,))[0] != len(trial.curve):
                self._last_heard[number] = len(trial.curve), self._n_trials
            return
        self._last_heard.pop(number, None)
        self._kept_at.pop(number, None)
        self._n_early_ended += number < self._options.deadline
        if trial.curve or trial.results:
            self._tried |= _choices(trial)
        if trial.curve:
            self._last_trained = max(self._last_trained, number)
            self._n_reports_in_vain += self.model.timeline.progress(trial)
        if self.model.best is trial:
            self._n_reports_in_vain = 0.0
        if trial.is_feasible and trial.state != "failed":
            self._recent.append(trial)

    def gate(self, trial: LoggedTrial) -> Verdict:
        """Decide whether a feasible candidate, which :meth:`update` has been given, is to train."""
        self._mention_mistakes()
        model, options = self.model, self._options
        if len(model.signs) > 1:
            return self._gate_by_front(trial)
        posterior = model.posterior([*self._recent, trial])
        mean, deviation = self._expect(posterior, trial)
        forecast = posterior.forecast(mean[0], deviation[0], model.signs[0])
        if reason := self._reason_to_train(trial):
            return Verdict("passed", reason, forecast)
        if not self._recent:
            return Verdict("passed", "there is no other candidate to compare it with yet", forecast)
        means, deviations, unseen = self._recent_at_gate(posterior, trial)
        deviation, deviations = np.hypot(deviation, unseen), np.hypot(deviations, unseen)
        best = posterior.best_score if model.best else float(means.max())
        promise = expected_improvement(mean, deviation, best)[0]
        share = promise / expected_improvement(means, deviations, best).mean()
        needed = _GATE_SHARE[options.mode]
        shown = math.floor(100 * min(share, 99)) / 100  # Rounding up could hide a shortfall.
        reason = (
            f"its expected gain is {shown:.0%} of recent candidates', where {needed:.0%} is "
            f"needed ({self._evidence(posterior)})"
        )
        if model.best is not None:
            reason = f"it has {self._chance(posterior, mean, deviation, best)}, and {reason}"
        return Verdict("rejected" if share < needed else "passed", reason, forecast)

    def stop(self, trial: LoggedTrial) -> Verdict:
        """Decide whether a running trial, which :meth:`update` has been given, is to go on."""
        self._mention_mistakes()
        model, kept = self.model, Verdict("kept")
        if not trial.curve or not trial.is_feasible or self._is_protected(trial):
            return kept
        curve = model.at_rungs(trial)
        step = max(trial.curve)
        leader = model.at_rungs(model.best) if model.best else None
        reached = np.flatnonzero(~np.isnan(curve))
        if not math.isfinite(trial.curve[step]):
            if leader is not None and leader[reached[-1]] == -math.inf < leader[-1]:
                return kept
            return Verdict("stopped", f"{self._moment(trial)} its value is not a finite number")
        if not len(reached) or self._kept_at.get(trial.number) == (rung := int(reached[-1])):
            return kept
        verdict = kept
        # The model expects smooth effects, and would take a lone peak for luck.
        if leader is None or curve[rung] < np.fmin(leader[rung], leader[-1]):
            verdict = self._stop_by_promise(trial, rung)
        if verdict.outcome == "kept":
            self._kept_at[trial.number] = rung
        return verdict

    def forecast(self, trial: LoggedTrial) -> Forecast | None:
        """The trial's final value, once the search has shown enough to set a scale."""
        if len(self.model.signs) > 1 or self.model.best is None:
            return None
        posterior = self.model.posterior([trial])
        mean, deviation = self._expect(posterior, trial)
        return posterior.forecast(mean[0], deviation[0], self.model.signs[0])

    def _recent_at_gate(
        self, posterior: Posterior, trial: LoggedTrial
    ) -> tuple[Floats, Floats, float]:
        """Recent candidates' means and deviations now, less the parameters that follow the gate.

        The third value is the deviation that those parameters may add: that of all scores.
        """
        model, recent = self.model, self._recent
        shared = [set(one.params) for one in model.ended[-_N_RECENT:]] or [set()]
        if not (later := set.intersection(*shared) - trial.params.keys()):
            return *posterior.process.predict_own(posterior.rows_of(recent), afresh=True), 0.0
        rows = model.space.encode({k: t.params[k] for k in t.params.keys() - later} for t in recent)
        features = feature_table([one.features for one in recent])
        return *posterior.process.predict(model.points(rows, features)), 1.0

    def _is_protected(self, trial: LoggedTrial) -> bool:
        model, timeline = self.model, self.model.timeline
        return (
            timeline.n_steps is None
            or timeline.is_at_end(trial)
            or max(trial.curve) < self._options.n_warmup_steps
            or trial.record.gate == "forced"
            or (model.best is None and (trial.is_enqueued or self._must_finish(trial)))
            or (model.best is not None and not timeline.has_seen_a_run_out)
        )

    def _must_finish(self, trial: LoggedTrial) -> bool:
        """Whether it is the last of the trials among which one was promised to finish."""
        deadline = self._options.deadline
        return trial.number < deadline and self._n_early_ended == deadline - 1

    def _stop_by_promise(self, trial: LoggedTrial, rung: int) -> Verdict:
        model, options = self.model, self._options
        rungs = model.timeline.rungs
        done = rungs[rung] / rungs[-1]
        rivals = [] if trial.is_enqueued else self._alive(trial)
        is_opening = model.best is None and self._is_opening(trial)
        if model.best is None and not rivals and not is_opening:
            return Verdict("kept")
        posterior = model.posterior([*self._recent, trial])
        process = posterior.process
        mean, deviation = self._expect(posterior, trial)
        rivals += model.ended if is_opening else []
        expected = process.predict_own(posterior.rows_of(rivals))[0]
        best = float(expected.max(initial=posterior.best_score))
        if is_opening:
            is_pick = mean[0] >= best and len(rivals) >= options.deadline // 2
            if done < _OPENING_SHARE or is_pick:
                return Verdict("kept")
            reason = "no trial has finished yet, and the first full run is saved for a better one"
            return Verdict("stopped", f"{self._standing(trial)}; {reason}")

        fresh = posterior.rows_of([*self._recent, *rivals, trial])
        usual = expected_improvement(*process.predict_own(fresh, afresh=True), best).mean()
        promise = expected_improvement(mean, deviation, best)[0]
        price = self._price() * math.sqrt(usual / _USUAL_PROMISE)
        # What going on is expected to cost, as a share of what starting a new trial is.
        cost = (1 - done ** (1 - _ATTRITION)) * (rungs[rung] / rungs[0]) ** _ATTRITION
        if mean[0] >= best or promise >= price * cost:
            return Verdict("kept")
        reason = f"{self._standing(trial)}. It has {self._chance(posterior, mean, deviation, best)}"
        if any(source.is_chosen for source in model.sources):
            reason += f" ({self._evidence(posterior)})"
        return Verdict("stopped", reason, posterior.forecast(mean[0], deviation[0], model.signs[0]))

    def _price(self) -> float:
        mode = self._options.mode
        price = _PRICE_UNDER.get((mode, self._sampling), _PRICE[mode])
        if mode == "safe" or self._sampling == "blind":
            return price
        n_runs = self._n_reports_in_vain / self.model.timeline.rungs[-1]
        return price * max(1 / (1 + (n_runs / _PATIENCE) ** 2), _LEAST_PRICE_SHARE)

    def _is_opening(self, trial: LoggedTrial) -> bool:
        """Whether a few trials are still to be sampled briefly, before the first full run."""
        # Under limits, the next feasible trial may never come.
        may_be_last = bool(trial.record.violations) and self._sampling != "ours"
        is_early = trial.number < self._options.deadline
        # The first candidate is then the likeliest winner, and too good for a yardstick.
        is_guided = any(one.leaders and one.share > 0.5 for one in self.model.prior.believed)
        return self._options.mode == "fast" and is_early and not may_be_last and not is_guided

    def _alive(self, trial: LoggedTrial) -> list[LoggedTrial]:
        """The other running trials, less those that were silent for the whole of a later trial."""
        return [
            other
            for number, other in self.model.running.items()
            if number != trial.number
            and other.curve
            and self._last_heard[number][1] > self._last_trained
        ]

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
        if model.best is None and not (self._is_opening(trial) and not self._must_finish(trial)):
            return "no trial has finished yet"
        if self._n_rejected + 1 > options.max_reject_rate * (self._n_gated + 1) + 1e-9:
            return f"one more rejection would pass max_reject_rate={options.max_reject_rate:g}"
        if untried := _choices(trial) - self._tried:
            return f"no trial has trained with {min(untried)} yet"
        [row] = model.space.encode([trial.params])
        return model.prior.unreliable_reason(row, feature_table([trial.features]))

    def _gate_by_front(self, trial: LoggedTrial) -> Verdict:
        """With several objectives, reject only what is all but sure to be dominated."""
        model = self.model
        if reason := self._reason_to_train(trial):
            return Verdict("passed", reason)
        if len(model.ended) < _MIN_FINISHED_FOR_FRONT:
            return Verdict("passed", f"fewer than {_MIN_FINISHED_FOR_FRONT} trials have finished")
        noise = np.random.default_rng(0).standard_normal((len(model.signs), _N_SAMPLES, 1))
        is_beaten = np.True_
        for objective, draws in enumerate(noise):
            posterior = model.posterior([trial], objective)
            mean, deviation = self._expect(posterior, trial)
            is_beaten = is_beaten & (posterior.final_scores >= mean + deviation * draws)
        chance = 1 - float(np.any(is_beaten, axis=1).mean())
        reason = f"{_in_words(chance)} that no finished trial beats it on every objective"
        return Verdict("rejected" if chance < _MAX_CHANCE_OF_FRONT else "passed", reason)

    @staticmethod
    def _expect(posterior: Posterior, trial: LoggedTrial) -> tuple[Floats, Floats]:
        return posterior.process.predict_own(posterior.rows_of([trial]))

    def _standing(self, trial: LoggedTrial) -> str:
        model, timeline = self.model, self.model.timeline
        words = f"{self._moment(trial)} it had {trial.curve[max(trial.curve)]:.4g}"
        pace = timeline.value_beside(model.best, trial) if model.best else None
        return words if pace is None else f"{words}, where the best trial had {pace:.4g}"

    def _moment(self, trial: LoggedTrial) -> str:
        timeline, step = self.model.timeline, max(trial.curve)
        n_reports, length = round(timeline.progress(trial)), timeline.rungs[-1]
        if step in (n_reports - 1, n_reports):
            return f"at epoch {n_reports} of {length}"
        return f"at report {n_reports} of {length} (step {step})"

    def _chance(self, posterior: Posterior, mean: Floats, deviation: Floats, best: float) -> str:
        model = self.model
        chance = _in_words(float(chance_above(mean, deviation, best)[0]))
        if model.best is None or best != posterior.best_score:
            return f"{chance} of beating the best of the running trials"
        side = "above" if model.signs[0] > 0 else "below"
        return f"{chance} of ending {side} {model.signs[0] * model.result_of(model.best):.4g}"

    def _evidence(self, posterior: Posterior) -> str:
        weights = self.model.prior.weights(posterior.process)
        parts = [
            f"{name} at weight {weight:.2f}" if weight > _LEAST_WEIGHT else f"{name} overruled"
            for name, weight in weights.items()
        ]
        n_trials = len(self.model.ended)
        return "judging by " + ", ".join(
            [*parts, f"{n_trials} trained trial{'s' * (n_trials != 1)}"]
        )

    def _mention_mistakes(self) -> None:
        trained = self.model.ended[:_N_CHECKED_FOR_MISTAKES]
        if len(trained) > self._n_checked:
            self._n_checked = len(trained)
            for message in likely_mistakes(trained, self._options, self.model.signs[0]):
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
