"""The decisions on plain trials, with no framework."""

import dataclasses
import math
import random

import optuna
import pytest
from optuna.distributions import FloatDistribution

from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.policy import PruningPolicy
from nas_surrogate.decisions.timeline import Timeline, rungs_of
from nas_surrogate.logs.record import Record
from nas_surrogate.logs.trial import LoggedTrial
from tests.studies import add_curves, rising, run_curve


class Search:
    def __init__(self, sign=1, sampling="blind", **options):
        self.policy = PruningPolicy(Options(**{"max_steps": 10, **options}), [sign], sampling)
        self.n_trials, self.verdict = 0, None

    def start(self, x=0.5, **fields):
        self.n_trials += 1
        ranges = {"x": FloatDistribution(0, 1)}
        fields = {"params": {"x": x}, "distributions": ranges, **fields}
        trial = LoggedTrial(name="", number=self.n_trials - 1, state="running", **fields)
        self.policy.update(trial)
        return trial

    def end(self, trial, state):
        results = {"value": trial.curve[max(trial.curve)]} if state == "complete" else {}
        self.policy.update(dataclasses.replace(trial, state=state, results=results))

    def run(self, values, x=0.5, **fields):
        """The number of reports that a trial with this curve gets to make."""
        trial = self.start(x, **fields)
        for step in range(len(values)):
            trial = dataclasses.replace(trial, curve=dict(enumerate(values[: step + 1])))
            self.policy.update(trial)
            self.verdict = self.policy.stop(trial)
            if self.verdict.outcome == "stopped":
                break
        self.end(trial, "pruned" if self.verdict.outcome == "stopped" else "complete")
        return len(trial.curve)

    def seasoned(self, sign=1):
        for x in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8):
            self.run([sign * value for value in rising(x)], x, record=Record(gate="forced"))
        return self


@pytest.mark.parametrize("mode", ["safe", "fast"])
@pytest.mark.parametrize(("sign", "side"), [(1, "above 0.8"), (-1, "below -0.8")])
def test_a_poor_trial_is_stopped_with_its_figures_and_a_leading_one_finishes(mode, sign, side):
    search = Search(sign, mode=mode).seasoned(sign)
    assert search.run([sign * value for value in rising(0.15)], 0.15) == 1
    assert search.verdict.reason == (
        f"at epoch 1 of 10 it had {sign * 0.05942}, where the best trial had "
        f"{sign * 0.3169}. It has under a 1% chance of ending {side}"
    )
    low, _, high = search.verdict.forecast
    assert low < sign * 0.15 + 0.1 and sign * 0.15 - 0.1 < high
    assert search.run([sign * value for value in rising(0.9)], 0.9) == 10


def test_fast_mode_trains_less_than_safe_mode():
    def cost(mode):
        search, rng = Search(mode=mode, max_steps=20), random.Random(0)
        curves = [
            (rising(rng.uniform(0.5, 0.9), 20, rng.uniform(1, 4)), rng.random()) for _ in range(60)
        ]
        return sum(search.run(*curve) for curve in curves)

    assert 60 < cost("fast") < 0.9 * cost("safe") < 60 * 20 / 2


@pytest.mark.parametrize("mode", ["safe", "fast"])
@pytest.mark.parametrize("sampling", ["blind", "ours"])
def test_the_first_trial_finishes_if_each_later_one_is_worse(mode, sampling):
    search = Search(mode=mode, sampling=sampling)
    lengths = [search.run(rising(0.9 - n / 10), 0.9 - n / 10) for n in range(9)]
    assert lengths[0] == 10 and max(lengths[1:]) < 10


def test_no_trial_is_stopped_during_the_warm_up():
    assert Search(n_warmup_steps=4).seasoned().run(rising(0.1), 0.1) == 5


@pytest.mark.parametrize("seed", range(4))
def test_it_learns_that_slow_starters_end_best_where_the_median_rule_cannot(seed):
    def curve(x):
        return [0.5 - 0.3 * x + (0.1 + 0.6 * x) * (step / 9) for step in range(10)]

    def under_median(x):
        study = optuna.create_study(direction="maximize")
        add_curves(study, map(curve, earlier))
        return len(run_curve(study, curve(x)).intermediate_values)

    search, rng = Search(), random.Random(seed)
    earlier = [rng.uniform(0, 0.75) for _ in range(14)]
    for x in earlier:
        search.run(curve(x), x, record=Record(gate="forced"))
    assert search.run(curve(0.95), 0.95) == 10 > under_median(0.95)
    assert search.run(curve(0.02), 0.02) <= under_median(0.02) < 10


def test_one_bad_report_stops_no_leader_but_two_do():
    search = Search().seasoned()
    for bad in (math.nan, 0.0):
        assert search.run([*rising(0.9)[:3], bad, *rising(0.9)[4:]], 0.9) == 10
    assert search.run([0.9, math.nan, math.nan, 0.9], 0.9) == 3
    assert "not a finite number" in search.verdict.reason


@pytest.mark.parametrize(("result", "is_stopped"), [(lambda c: c[-1], True), (max, False)])
def test_a_collapse_is_stopped_soon_unless_results_follow_the_peak(result, is_stopped):
    search = Search(max_steps=50)
    for x in (0.3, 0.8, 0.5, 0.6):
        curve = [*rising(x, 49, 5), 0.99 * x]
        trial = dataclasses.replace(search.start(x), curve=dict(enumerate(curve)))
        results = {"value": result(curve)}
        search.policy.update(dataclasses.replace(trial, state="complete", results=results))
    n_reports = search.run([0.5, 0.7, 0.8, 0.9] + [0.1] * 46, 0.7)
    assert n_reports <= 8 if is_stopped else n_reports == 50


@pytest.mark.parametrize("falls_at", [60, 100, 150, 190])
def test_a_collapse_does_not_wait_for_the_next_rung(falls_at):
    search = Search(max_steps=200)
    for x in (0.7, 0.6, 0.75):
        search.run(rising(x, 200, 20), x, record=Record(gate="forced"))
    assert search.run(rising(0.95, 200, 10)[:falls_at] + [0.1] * (200 - falls_at)) == falls_at + 3


@pytest.mark.parametrize(
    ("sign", "start", "level", "n_reports"),
    [
        (-1, [9.0, 2.31], 2.3026, 30),
        (1, [0.098], 0.1135, 30),
        (1, [9.8], 11.35, 30),
        (1, [0.6, 0.9], 0.9667, 89),
        (-1, [0.4, 0.1], 0.0333, 89),
    ],
)
def test_a_first_run_that_settles_is_given_up_only_at_a_poor_level(sign, start, level, n_reports):
    assert Search(sign, max_steps=89).run(start + [level] * (89 - len(start))) == n_reports


@pytest.mark.parametrize("max_steps", [89, None])
def test_a_first_run_that_never_learns_is_given_up(max_steps):
    search, rng = Search(max_steps=max_steps), random.Random(0)
    assert search.run([0.1 + rng.gauss(0, 0.003) for _ in range(89)]) <= 30
    assert "no better than at its start" in search.verdict.reason
    assert search.run(rising(0.8, 89, 30), 0.6) == 89


@pytest.mark.parametrize("n_flat", [15, 30, 50])
def test_runs_that_all_lie_flat_at_first_are_not(n_flat):
    search, finals = Search(max_steps=60), (0.5, 0.6, 0.7, 0.4, 0.9)
    lengths = [search.run([0.1] * n_flat + rising(x, 60 - n_flat), x) for x in finals]
    assert lengths.index(60) == n_flat // 20 and lengths[-1] == 60


def test_a_run_that_is_far_behind_is_stopped_although_a_worse_one_widens_the_scale():
    search = Search(-1, max_steps=50)
    for x, final, start in [(0.9, 70, 290), (0.1, 600, 900)]:
        search.run([final + (start - final) / k for k in range(1, 51)], x)
    assert search.run([130 + 300 / k for k in range(1, 51)], 0.5) <= 12


@pytest.mark.parametrize(
    ("sampling", "outcome"),
    [("blind", "rejected"), ("adaptive", "passed"), ("exhaustive", "passed"), ("ours", "passed")],
)
def test_safe_mode_rejects_only_where_the_sampler_is_not_misled(sampling, outcome):
    search = Search(sampling=sampling)
    for x in (0.9, 0.1, 0.5, 0.3, 0.7, 0.95, 0.2, 0.6):
        search.run(rising(x), x, record=Record(gate="forced"))
    assert search.policy.gate(search.start(0.05)).outcome == outcome
    assert search.policy.gate(search.start(0.05, is_enqueued=True)).outcome == "passed"
    assert search.policy.gate(search.start(0.99)).outcome == "passed"


def test_results_on_another_scale_than_the_reports_still_rank_the_trials():
    search = Search()
    for x, result in [(0.2, 71.0), (0.5, 90.0), (0.8, 80.0)]:
        trial = dataclasses.replace(search.start(x), curve=dict(enumerate(rising(x))))
        search.policy.update(dataclasses.replace(trial, state="complete", results={"v": result}))
    assert search.policy.model.best.number == 1
    assert list(search.policy.model.posterior().final_scores.argsort()) == [0, 2, 1]


def test_the_work_of_a_decision_is_bounded():
    search = Search()
    for n in range(1000):
        x = n * 0.618 % 1
        search.end(
            dataclasses.replace(search.start(x), curve=dict(enumerate(rising(x)))), "complete"
        )
    trials = search.policy.model.posterior().trials
    assert len(trials) <= 80 and search.policy.model.best in trials


@pytest.mark.parametrize("n_steps", [1, 2, 5, 50, 10_000])
def test_rungs_rise_from_a_fiftieth_of_the_run_to_its_end(n_steps):
    rungs = rungs_of(n_steps)
    assert (rungs[0], rungs[-1]) == (max(n_steps // 50, 1), n_steps)
    assert list(rungs) == sorted(set(rungs)) and len(rungs) <= 13


def trial_at(steps, state="running", **params):
    return LoggedTrial(name="", state=state, params=params, curve=dict.fromkeys(steps, 0.5))


@pytest.mark.parametrize(
    ("align", "batch", "progress"),
    [("auto", 64, 1.5), ("auto", 128, 3), ("report", 64, 3), ("step", 128, 1.5)],
)
def test_closer_steps_mean_more_reports_or_a_larger_batch(align, batch, progress):
    timeline = Timeline(4, align, {})
    timeline.learn(trial_at([10, 20, 30, 40], "complete", batch_size=64))
    assert timeline.share_done(trial_at([5, 10, 15], batch_size=batch)) == progress / 4


def test_finished_runs_of_one_length_that_end_at_other_steps_are_compared_by_report():
    timeline = Timeline(None, "auto", {})
    for stride in (10, 7):
        timeline.learn(trial_at(range(stride, 5 * stride, stride), "complete"))
    assert timeline.share_done(trial_at([5, 10, 15])) == 3 / 4


def test_steps_that_count_seconds_are_compared_by_report():
    timeline = Timeline(4, "auto", {})
    timeline.learn(trial_at([11, 21, 32, 43], "complete"))
    assert timeline.share_done(trial_at([25, 52])) == 2 / 4


def test_runs_of_different_lengths_are_compared_at_the_same_share():
    timeline = Timeline(None, "auto", {})
    timeline.learn(trial_at(range(10), "complete", epochs=10))
    assert timeline.share_done(trial_at(range(10), epochs=40)) == pytest.approx(1 / 4)
    assert timeline.moment(trial_at(range(10), epochs=40)) == "at epoch 10 of 40"


def test_a_length_that_follows_the_batch_size_is_learned():
    timeline = Timeline(None, "auto", {})
    for epochs, batch in [(1, 64), (3, 16)]:
        steps = range(0, epochs * 640_000 // batch, 1000)
        timeline.learn(trial_at(steps, "complete", epochs=epochs, batch_size=batch))
    assert timeline.length_of(trial_at([0], epochs=2, batch_size=32)) == pytest.approx(40)


def test_epochs_that_do_not_set_the_length_are_ignored():
    timeline = Timeline(None, "auto", {})
    for epochs in (10, 40):
        timeline.learn(trial_at(range(5), "complete", epochs=epochs))
    assert timeline.length_of(trial_at([0], epochs=20)) == 5
