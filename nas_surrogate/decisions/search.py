"""One search, whichever framework runs it: what it proposes, gates, stops and records."""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import PruningPolicy, Sampling
from nas_surrogate.decisions.proposer import Proposal, Proposer
from nas_surrogate.limits.builder import ModelBuilder
from nas_surrogate.limits.feasibility import FeasibilityResult
from nas_surrogate.logs.record import COUNTS, Forecast, Record, decision_text
from nas_surrogate.logs.trial import LoggedTrial, TrialLog

# A limit that could check no trial yet is tried on so many drawn models, or else so many trials.
_N_DRAWS, _N_UNCHECKED = 64, 10

logger = logging.getLogger("nas_surrogate")


class UncheckableError(ValueError):
    """A limit can check no model of the search."""


class Notices:
    """What a search tells its user, each topic once.

    Args:
        on_fault: Tells of a fault of ours.
    """

    def __init__(self, on_fault: Callable[[str], None] = logger.warning) -> None:
        self._on_fault = on_fault
        self._topics: set[object] = set()

    def is_news(self, topic: object) -> bool:
        """True the first time that it is asked about a topic."""
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    def once(self, topic: object, message: str) -> None:
        """Warn in the log, unless that has been done for this topic."""
        if self.is_news(topic):
            logger.warning(message)

    @contextmanager
    def surviving(self, doing: str = "decide, and lets the search go on") -> Iterator[None]:
        """Tell of a fault instead of raising it, which would end the search."""
        try:
            yield
        except UncheckableError:
            raise
        except Exception as error:
            if self.is_news(doing):
                self._on_fault(f"nas-surrogate could not {doing}: {error!r}")


class _Ruling(NamedTuple):
    """What becomes of a trial if it meets its limits. With None, the stored reason stands."""

    outcome: str
    reason: str | None = ""
    forecast: Forecast | None = None


class Search:
    """Decides on the trials that an adapter tells it of, and returns what is to be stored.

    The adapter sets the first five attributes, and calls :meth:`reset` when it changes one.

    Attributes:
        options: Those of the pruner. With None, only the limits have a say at the gate.
        signs: For each objective, 1 if it is maximised and -1 if it is minimised.
        sampling: How the search chooses its candidates.
        builder: The sampler's, with its limits.
        history: The sampler's earlier searches.
        lock: Held while it decides. It is not held while a model is timed.
        began: The start of the first trial that it was asked about, in Unix seconds.
        n_trials_left: How many more may follow the present one, as far as the adapter knows.
        trials: Each trial as it was last told, by number.
        proposals: The latest for each trial, by number, until it ends.
    """

    def __init__(self, notices: Notices) -> None:
        self.options: Options | None = None
        self.signs: Sequence[int] = [1]
        self.sampling: Sampling = "blind"
        self.builder: ModelBuilder | None = None
        self.history: Sequence[TrialLog] = ()
        self.notices, self.lock = notices, threading.RLock()
        self.began: float | None = None
        self.n_trials_left = math.inf
        self.trials: dict[int, LoggedTrial] = {}
        self.reset()

    def reset(self) -> None:
        """Forget all that it has made of the trials."""
        self._options = self.options or Options()
        self._limits: Mapping[str, float] = {}
        self._policy: PruningPolicy | None = None
        self._proposer: Proposer | None = None
        self._judged: set[int] = set()
        self._checked: set[str] = set()
        self._n_unchecked: Counter[str] = Counter()
        self.proposals: dict[int, Proposal] = {}

    @property
    def policy(self) -> PruningPolicy:
        """The model of the trials, made when first needed and after news that it cannot follow."""
        if self._policy is None:
            options = self._options.with_history(self.history)
            policy = PruningPolicy(options, self.signs, self.sampling)
            for trial in self.trials.values():
                policy.update(self._held(trial))
            self._policy, self._proposer = policy, None
        self._policy.model.deadline = self.deadline
        self._policy.model.n_trials_left = self.n_trials_left
        return self._policy

    @property
    def deadline(self) -> float | None:
        """When the time budget ends, in Unix seconds. None without one, or before any trial."""
        budget = self._options.time_budget
        return None if budget is None or self.began is None else self.began + budget

    @property
    def is_out_of_time(self) -> bool:
        """Whether the time budget is spent."""
        return time.time() >= (self.deadline or math.inf)

    def run_for(self, seconds: float, since: float) -> None:
        """A later run that asks for the whole time budget, or comes after it, has it anew."""
        began, budget = self.began, self._options.time_budget
        if began is not None and budget and (seconds >= budget or since >= began + budget):
            self.began = max(began, since)

    def tell(self, trial: LoggedTrial) -> None:
        """Add a trial, or replace its earlier self."""
        with self.lock:
            before, self.trials[trial.number] = self.trials.get(trial.number), trial
            if trial.state != "running":
                self.proposals.pop(trial.number, None)
            if before is not None and before.state != "running":
                # NNI may end a trial before its last reports.
                self._policy = self._policy if _gist(before) == _gist(trial) else None
            elif self._policy is not None:
                self._policy.update(trial := self._held(trial))
                if self._proposer is not None and trial.state != "running":
                    self._proposer.learn(trial)

    def propose(
        self,
        rng: np.random.Generator,
        number: int,
        fixed: Mapping[str, Any],
        distributions: Mapping[str, BaseDistribution],
    ) -> Proposal:
        """The parameters of a trial. After a fault of ours, random ones that meet the limits."""
        self._begin(trial := self.trials.get(number))
        # A build_model may change what a trial is training, so it rests between the reports.
        builder = None if trial and trial.curve else self.builder
        with self.lock:
            with self.notices.surviving():
                proposer = self._proposer_with(builder)
                self.policy.mention_mistakes()
                self.proposals[number] = proposer.propose(rng, number, fixed, distributions)
                return self.proposals[number]
            known = {k: d for one in self.trials.values() for k, d in one.distributions.items()}
            known |= distributions
        for drawn in _draws(known, rng):
            built = builder({**drawn, **fixed}) if builder else Record()
            if built is not None and not built.is_infeasible:
                break
        self.proposals[number] = Proposal({**drawn, **fixed}, known)
        return self.proposals[number]

    def gate(
        self,
        trial: LoggedTrial,
        found: FeasibilityResult,
        save: Callable[[LoggedTrial], None],
        *,
        asks_model: bool,
        force: bool = False,
    ) -> FeasibilityResult:
        """Hold a candidate to its limits, put it to the model, and time it last if need be.

        Args:
            trial: The candidate, with what an earlier gate recorded.
            found: How it stands against the limits, with any timing left for later.
            save: Stores the trial with its new record and decision.
            asks_model: Whether it may be rejected for low promise.
            force: Let it train, whatever is found.

        Returns:
            The findings, with the timings that were made.
        """
        self._begin(trial)
        if found.caution:
            self.notices.once("features", found.caution)
        before = trial.record
        ruling = _Ruling("passed")
        if has_passed(before):
            ruling = _Ruling(str(before.gate), None, before.forecast)
        if asks_model and self.options is not None:
            ruling = _Ruling("passed", "the surrogates could not decide")
            with self.lock:
                with self.notices.surviving():
                    self._hold_to(found)
                    if force or not found.added_to(before).is_infeasible:
                        ruling = self._ask(trial, found.added_to(before))
                # Saved under the lock, so that threads together keep to max_reject_rate.
                if ruling.outcome == "rejected" and not force:
                    self.tell(trial := _recorded(trial, found, ruling))
                    save(trial)
                    return found
        if force:
            ruling = _Ruling("forced", "force=True", ruling.forecast)
        save(_recorded(trial, found := found.settled(), ruling))
        return found

    def stop(self, trial: LoggedTrial) -> tuple[bool, LoggedTrial]:
        """Whether to stop a trial that it has been told of, and the trial as it is to be stored."""
        if trial.decision.startswith("would be"):
            return False, trial
        self._begin(trial)
        with self.lock:
            outcome, reason, forecast = self.policy.stop(trial := self._with_size(trial))
            # A trial that has not met the gate gets its forecast with its first report.
            is_new = trial.record.gate is None and trial.number not in self._judged
            self._judged.add(trial.number)
            if outcome == "stopped" or (is_new and trial.record.forecast is None):
                forecast = forecast or self.policy.forecast(trial)
                record = dataclasses.replace(trial.record, forecast=forecast)
                trial = dataclasses.replace(trial, record=record)
        if outcome != "stopped":
            return False, trial
        if (trial.started or 0) > (self.deadline or math.inf) and not self._options.dry_run:
            self.notices.once(
                ("late", self.deadline),
                f"The time_budget of {self._options.time_budget:g} s is used up, so each new trial "
                "is stopped at its first report. To search on, give Optuna's optimize a timeout, "
                "or use a new pruner or assessor.",
            )
        decision = decision_text(self._as_run(outcome), reason)
        return not self._options.dry_run, dataclasses.replace(trial, decision=decision)

    def describe(self, trial: LoggedTrial, save: Callable[[Record], None]) -> None:
        """Save what the builder finds of a trial that is ending, unless a gate has."""
        record, builder = trial.record, self.builder
        if builder is None or (record.features and (record.violations or not builder.constraints)):
            return
        built = builder(dict(trial.params))
        if built is not None and built.features and built.is_verified:
            save(_sized(record, built))
        elif trial.curve or trial.results:  # Else it may have ended half suggested.
            found = builder.examine(trial.params)
            if found.features is None and not builder.constraints:
                reason = builder.failure.reasons[0]
                self.notices.once("builder", f"The sampler cannot size a trial, as {reason}.")
                return
            found = found if found.features else builder.failure
            save(_sized(record, found.added_to(Record())))
            self.insist_on_checks(trial, found)

    def insist_on_checks(
        self, trial: LoggedTrial, found: FeasibilityResult, patience: int = _N_UNCHECKED
    ) -> None:
        """Raise :class:`UncheckableError` if a limit can check no model of the search.

        Drawn models show that at the first trial. Without a builder it takes ``patience`` trials,
        and each choice must have come up.
        """
        with self.lock:
            self._checked |= {one.key for one in found.findings if one.source != "unknown"}
            trials = [*self.trials.values(), trial]
        for one in found.findings:
            if not one.is_unchecked or one.key in self._checked:
                continue
            # A trial of an earlier run, or of another worker, may have been checked.
            records = (t.record for t in trials if t.record.features)
            if any(one.key == "model" or r.violations.get(one.name, 1) <= 0 for r in records):
                continue
            self._n_unchecked[one.key] += 1
            is_first = self._n_unchecked[one.key] == 1
            is_spent = self._n_unchecked[one.key] >= patience and _has_tried_all(trials)
            if is_spent or (is_first and self._no_draw_is_checked(trial, one.key)):
                raise UncheckableError(f"No model of this search can be checked: {one.reason}.")
            self.notices.once(
                one.key, f"Models that cannot be checked count as over the limit: {one.reason}."
            )

    def _no_draw_is_checked(self, trial: LoggedTrial, key: str) -> bool:
        if (builder := self.builder) is None or (trial.state == "running" and trial.curve):
            return False
        return all(
            any(one.is_unchecked and one.key == key for one in builder.examine(drawn).findings)
            for drawn in _draws(trial.distributions, np.random.default_rng(0))
        )

    def _proposer_with(self, builder: ModelBuilder | None) -> Proposer:
        model = self.policy.model
        if builder is not self.builder:
            return Proposer(model, None)
        if self._proposer is None:
            self._proposer = Proposer(model, builder)
            for trial in self.trials.values():
                if trial.state != "running":
                    self._proposer.learn(self._held(trial))
        return self._proposer

    def _with_size(self, trial: LoggedTrial) -> LoggedTrial:
        """With what the builder found of its proposal, if it followed that and met no gate."""
        proposal = self.proposals.get(trial.number)
        if trial.features or self.builder is None or proposal is None:
            return trial
        is_followed = all(proposal.params.get(k, math.nan) == v for k, v in trial.params.items())
        built = self.builder.recall(proposal.params) if is_followed else None
        if built is None or built.is_infeasible:
            return trial
        record = _sized(trial.record, built)
        self.tell(trial := dataclasses.replace(trial, features=record.features, record=record))
        return trial

    def _begin(self, trial: LoggedTrial | None) -> None:
        if self.began is None and (trial is None or trial.state == "running"):
            self.began = (trial and trial.started) or time.time()

    def _ask(self, trial: LoggedTrial, record: Record) -> _Ruling:
        # It must not yet count among the gated.
        record = dataclasses.replace(record, gate=None)
        trial = dataclasses.replace(
            trial, features=record.features, record=record, is_feasible=True
        )
        self.tell(trial)
        outcome, reason, forecast = self.policy.gate(trial)
        return _Ruling(self._as_run(outcome), reason, forecast)

    def _as_run(self, outcome: str) -> str:
        is_pretended = self._options.dry_run and outcome in ("rejected", "stopped")
        return f"would be {outcome}" if is_pretended else outcome

    def _hold_to(self, found: FeasibilityResult) -> None:
        """Ended trials that are over today's limits set no standard."""
        limits = {COUNTS.get(one.name, one.name): one.limit for one in found.findings}
        if limits and limits != self._limits:
            self._limits = limits
            if any(self._held(one) is not one for one in self.trials.values()):
                self._policy = None

    def _held(self, trial: LoggedTrial) -> LoggedTrial:
        is_over = any(trial.features.get(k, -math.inf) > most for k, most in self._limits.items())
        is_demoted = is_over and trial.is_feasible and trial.state != "running"
        return dataclasses.replace(trial, is_feasible=False) if is_demoted else trial


def has_passed(record: Record) -> bool:
    """Whether a gate has let the trial through, so that a later one only adds its limits."""
    return record.gate not in (None, "infeasible", "rejected")


def _recorded(trial: LoggedTrial, found: FeasibilityResult, ruling: _Ruling) -> LoggedTrial:
    before, limits = trial.record, found.reasons
    if found.is_feasible and (before.is_infeasible or (before.violations and not limits)):
        limits = [trial.decision.partition(": ")[2].rstrip(".")]
    record = found.added_to(before)
    if record.is_infeasible and (ruling.outcome != "forced" or ruling.reason is None):
        ruling = _Ruling("infeasible")
    record = dataclasses.replace(record, gate=ruling.outcome, forecast=ruling.forecast)
    decision = trial.decision
    if ruling.reason is not None:
        reason = "; ".join(filter(None, [ruling.reason, *limits])) or "no limits were set"
        decision = decision_text(ruling.outcome, reason)
    return dataclasses.replace(trial, features=record.features, record=record, decision=decision)


def _sized(record: Record, built: Record) -> Record:
    return dataclasses.replace(
        record, features=built.features, violations=built.violations, is_verified=built.is_verified
    )


def _draws(
    distributions: Mapping[str, BaseDistribution], rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    draw: Any = RandomSampler(int(rng.integers(2**32))).sample_independent
    for _ in range(_N_DRAWS):
        yield {name: draw(None, None, name, one) for name, one in distributions.items()}


def _has_tried_all(trials: Sequence[LoggedTrial]) -> bool:
    """Whether every choice has come up, or as good as never will."""
    return len(trials) > _N_DRAWS or all(
        any(other.params.get(name, math.nan) == choice for other in trials)
        for name, one in trials[-1].distributions.items()
        if isinstance(one, CategoricalDistribution)
        for choice in one.choices
    )


def _gist(trial: LoggedTrial) -> object:
    return trial.state, len(trial.curve), repr(trial.results), trial.is_feasible, trial.features
