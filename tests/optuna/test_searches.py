"""Whole searches by our sampler and pruner that are hard to get right, beside Optuna's defaults."""

import math
import pickle

import numpy as np
import optuna
import pandas as pd
import pytest
import time_machine
import torch
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from nas_surrogate import Features, LatencyConstraint
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, explain, gate, prunable
from nas_surrogate.optuna._compat import HAS_TRIAL_CONSTRAINTS
from tests.studies import follow, messages, rising

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def ours(seed=0, *, history=None, storage=None, directions=("maximize",), **options):
    return optuna.create_study(
        directions=directions,
        sampler=SurrogateSampler(seed=seed, history=history),
        pruner=SurrogatePruner(**{"max_steps": 10, **options}),
        storage=storage,
    )


def plain(seed):
    return optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))


def searched(study, objective, n_trials=50):
    study.optimize(objective, n_trials=n_trials)
    return study


def mean_best(make, objective, n_seeds=4, n_trials=50):
    return np.mean([searched(make(s), objective, n_trials).best_value for s in range(n_seeds)])


def finished(study):
    return study.get_trials(states=[TrialState.COMPLETE])


def quality(trial):
    lr, dropout = trial.suggest_float("lr", 1e-4, 1, log=True), trial.suggest_float("dropout", 0, 1)
    return 0.9 - 0.05 * (math.log10(lr) + 2.5) ** 2 - 0.2 * (dropout - 0.2) ** 2


@pytest.mark.parametrize("guard", ["prunes", "returns"])
def test_it_keeps_away_from_a_guard_of_the_objective(guard):
    def objective(trial):
        hidden = trial.suggest_int("hidden_size", 32, 1024, log=True)
        if hidden > 400 and guard == "returns":
            return 0.0
        final = quality(trial) + 0.02 * math.log(hidden / 32)
        if hidden > 400:
            raise optuna.TrialPruned
        return follow(trial, rising(final))

    studies = [searched(ours(seed), objective) for seed in range(3)]
    assert max(sum(t.params["hidden_size"] > 400 for t in one.trials) for one in studies) <= 9
    assert min(study.best_value for study in studies) > 0.935


@pytest.mark.parametrize(
    "fails",
    [
        lambda trial, hidden, batch, act: hidden * batch > 12_000,
        lambda trial, hidden, batch, act: act == "gelu",
        lambda trial, hidden, batch, act: hidden % 4,
        lambda trial, hidden, batch, act: trial.number < 3,
    ],
    ids=["a product", "a choice", "a remainder", "an outage"],
)
def test_a_guard_of_another_kind_is_not_blamed_on_size(fails):
    def objective(trial):
        hidden = trial.suggest_int("hidden_size", 32, 1024, log=True)
        batch = trial.suggest_categorical("batch_size", [16, 32, 64, 128])
        act = trial.suggest_categorical("act", ["relu", "gelu", "tanh"])
        final = quality(trial) + 0.04 * math.log(hidden / 1024)
        if fails(trial, hidden, batch, act):
            raise optuna.TrialPruned
        return follow(trial, rising(final))

    studies = [searched(ours(seed), objective) for seed in range(3)]
    assert max(sum(not t.intermediate_values for t in one.trials) for one in studies) <= 9
    assert np.mean([one.best_value for one in studies]) > mean_best(plain, objective, 3) - 0.002


@pytest.mark.skipif(not HAS_TRIAL_CONSTRAINTS, reason="Needs Optuna 5.")
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_it_learns_from_how_far_a_constraint_is_missed(unit):
    def objective(trial):
        xs = [trial.suggest_float(f"x{index}", 0, 1) for index in range(5)]
        trial.set_constraint("c", unit * (sum(xs) - 0.8))
        return xs[0] + xs[1]

    def outcome(make):
        studies = [searched(make(seed), objective).trials for seed in range(3)]
        feasible = [[t.value for t in trials if t.constraints["c"] <= 0] for trials in studies]
        return np.mean([(len(values), max(values, default=0)) for values in feasible], axis=0)

    assert (outcome(ours) > outcome(plain)).all()


def test_a_late_drop_of_the_rate_is_found_as_well_as_by_the_defaults():
    def objective(trial):
        rate = math.log10(trial.suggest_float("lr", 1e-3, 1, log=True))
        trial.suggest_float("dropout", 0, 0.5)
        final, noise_floor = 0.95 - 0.02 * (rate + 0.7) ** 2, 0.06 * (rate + 3)
        curve = np.array(rising(final, 30, 3)) - noise_floor * (np.arange(30) < 20)
        return follow(trial, curve.tolist())

    found = mean_best(lambda seed: ours(seed, max_steps=30), objective)
    assert found > mean_best(plain, objective) - 0.002


def test_deep_models_that_lie_flat_at_first_are_found_as_well_as_by_the_defaults():
    def objective(trial):
        depth, width = trial.suggest_int("n_layers", 1, 4), trial.suggest_int("units", 8, 512)
        final = 0.6 + 0.05 * depth + 0.02 * math.log(width)
        return follow(trial, [0.1] * 2 * (depth - 1) + rising(final, 22 - 2 * depth))

    found = mean_best(lambda seed: ours(seed, max_steps=20), objective)
    assert found > mean_best(plain, objective) - 0.002


def test_slow_starters_that_no_name_gives_away_are_found_as_well_as_by_the_defaults():
    def objective(trial):
        a, b = (trial.suggest_float(name, 0, 1) for name in "ab")
        curve = [0.1] * int(8 * a) + rising(0.6 + 0.35 * a - 0.3 * (b - 0.4) ** 2, 20 - int(8 * a))
        return follow(trial, curve + np.random.default_rng(trial.number).normal(0, 0.002, 20))

    assert mean_best(lambda seed: ours(seed, max_steps=20), objective) > mean_best(plain, objective)


class Clock:
    """Runs a search in which training takes the time that the objective says."""

    def __init__(self, study, epoch_seconds, n_epochs=lambda trial: 10, start_up=0):
        self.study, self.epoch_seconds, self.n_epochs = study, epoch_seconds, n_epochs
        self.start_up, self.seconds = start_up, 0

    def wait(self, seconds):
        self.seconds += seconds
        self.traveller.shift(seconds)

    def objective(self, trial):
        curve, pace = rising(quality(trial), self.n_epochs(trial)), self.epoch_seconds(trial)
        self.wait(self.start_up)
        for step, value in enumerate(curve):
            self.wait(pace)
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    def run(self, **limits):
        with time_machine.travel(1.8e9 + self.seconds, tick=False) as self.traveller:
            self.study.optimize(self.objective, **limits)
        return self


def test_fast_mode_looks_at_a_few_long_runs_and_then_runs_the_best_again():
    for seed in range(3):
        *looks, last = Clock(ours(seed, mode="fast"), lambda trial: 60).run(n_trials=5).study.trials
        assert [len(trial.intermediate_values) for trial in [*looks, last]] == [2, 1, 1, 1, 10]
        assert last.params == max(looks, key=lambda trial: trial.intermediate_values[0]).params


@pytest.mark.parametrize("n_trials", [1, 2, 3, 4])
def test_a_short_fast_search_finishes_its_last_trial(n_trials):
    *looks, last = Clock(ours(mode="fast"), lambda trial: 60).run(n_trials=n_trials).study.trials
    assert [trial.state for trial in looks] == [TrialState.PRUNED] * (n_trials - 1)
    assert last.state == TrialState.COMPLETE
    assert (last.params in [trial.params for trial in looks]) == (n_trials > 1)


def test_the_best_look_is_finished_first_although_a_worse_one_is_far_cheaper():
    def pace(trial):
        return 60 * 20 ** quality(trial)

    for seed in range(3):
        *looks, last = Clock(ours(seed, mode="fast"), pace).run(n_trials=5).study.trials
        looks.sort(key=lambda trial: trial.intermediate_values[0])
        assert last.params in [trial.params for trial in looks[2:]]


def test_a_first_run_that_was_given_up_is_not_the_next_to_run():
    def objective(trial):
        return follow(trial, rising(quality(trial) * trial.number, 60))

    first, second = searched(ours(max_steps=60), objective, 2).trials
    assert first.state == TrialState.PRUNED and second.params != first.params


@pytest.mark.parametrize("has_history", [False, True])
def test_workers_that_start_together_never_take_the_same_trial(has_history, still_clock):
    """Each has made its choice before any has stored a value, as when they race."""
    earlier = searched(plain(0), lambda trial: quality(trial), 30) if has_history else None
    study = ours(history=earlier, mode="fast")
    if not has_history:
        Clock(study, lambda trial: 60).run(n_trials=4)
    trials = [study.ask() for _ in range(3)]
    rate = optuna.distributions.FloatDistribution(1e-4, 1, log=True)
    frozen = [study.trials[trial.number] for trial in trials]
    assert len({study.sampler.sample_independent(study, one, "lr", rate) for one in frozen}) == 3


@pytest.mark.parametrize("directions", [["maximize"], ["maximize", "minimize"]])
def test_a_tight_budget_has_a_result_although_the_length_of_a_run_is_unknown(directions):
    class Widths(Clock):
        def objective(self, trial):
            value = super().objective(prunable(trial))
            return [value, trial.params["width"]][: len(directions)]

    def pace(trial):
        return trial.suggest_int("width", 16, 512, log=True) / 16

    for seed in range(4):
        study = ours(seed, max_steps=None, time_budget=90, directions=directions)
        assert finished(Widths(study, pace, lambda trial: 30).run(timeout=90).study)


@pytest.mark.parametrize(("epoch_seconds", "start_up"), [(1, 0), (10, 300)])
def test_it_finishes_the_first_run_if_that_is_quick_or_mostly_its_start(epoch_seconds, start_up):
    clock = Clock(ours(mode="fast"), lambda trial: epoch_seconds, start_up=start_up)
    assert finished(clock.run(n_trials=1).study)


def test_a_budget_has_a_result_if_runs_end_long_before_max_steps():
    clock = Clock(ours(max_steps=200, time_budget=150), lambda trial: 1, lambda trial: 15)
    assert finished(clock.run(timeout=150).study) and clock.seconds <= 151


def test_a_run_that_outlasts_the_finished_ones_is_still_held_to_the_budget():
    study = ours(max_steps=None, time_budget=60)
    clock = Clock(study, lambda trial: 1, lambda trial: 200 if trial.number else 10)
    assert finished(clock.run(timeout=60).study) and clock.seconds <= 61


def test_a_first_run_that_overfits_has_learned():
    curve = [0.5, 0.7, 0.8, 0.75, 0.6] + [0.4] * 55
    study = searched(ours(max_steps=60), lambda trial: max(follow(trial, curve), *curve), 1)
    assert study.best_value == 0.8


@pytest.mark.parametrize("seconds", [100, 130, 250, 1000])
@pytest.mark.parametrize("has_budget", [False, True])
def test_a_timeout_that_allows_one_run_has_a_result_and_a_budget_is_kept(seconds, has_budget):
    plan = {"time_budget": seconds} if has_budget else {"mode": "fast"}
    clock = Clock(ours(**plan), lambda trial: 10).run(timeout=seconds)
    assert finished(clock.study)
    assert clock.seconds <= seconds + (10 if has_budget else 100)


@pytest.mark.parametrize("sampler", [SurrogateSampler, optuna.samplers.TPESampler])
def test_a_budget_finds_the_runs_that_fit_and_ends_the_study(sampler):
    def n_epochs(trial):
        return trial.suggest_int("epochs", 5, 500, log=True)

    for seed in range(3):
        study = ours(max_steps=None, time_budget=400)
        study.sampler = sampler(seed=seed)
        clock = Clock(study, lambda trial: 10, n_epochs).run(n_trials=1000)
        assert finished(study) and 400 <= clock.seconds <= 410
        too_long = [trial for trial in study.trials if trial.params["epochs"] > 40]
        assert all(len(trial.intermediate_values) <= 2 for trial in too_long)


@pytest.mark.parametrize(
    ("first", "pause", "timeout", "is_pickled"),
    [
        ({"timeout": 300}, 0, 300, False),
        ({"timeout": 300}, 50_000, 300, False),
        ({"timeout": 300}, 50_000, 300, True),
        ({"n_trials": 2}, 250, 300, False),
        ({}, 0, 200, False),
    ],
)
@pytest.mark.parametrize("sampler", [SurrogateSampler, optuna.samplers.TPESampler])
def test_another_night_has_the_budget_anew(first, pause, timeout, is_pickled, sampler, caplog):
    study = ours(time_budget=300)
    study.sampler = sampler(seed=0)
    clock = Clock(study, lambda trial: 1).run(**first)
    clock.study = pickle.loads(pickle.dumps(study)) if is_pickled else study
    clock.seconds, n_before = clock.seconds + pause, len(study.trials)
    start = clock.seconds
    assert timeout <= clock.run(timeout=timeout).seconds - start <= (301 if timeout == 300 else 210)
    late = explain(clock.study)[n_before:]
    assert late["reason"].str.contains("budget is used up").sum() <= 1 and late["steps"].max() > 1
    assert "time_budget" not in caplog.text


@pytest.mark.parametrize("piece", [{"n_trials": 3}, {"timeout": 40}])
def test_a_search_in_pieces_has_one_budget(piece):
    clock = Clock(ours(time_budget=300), lambda trial: 1)
    while clock.seconds < 300:
        clock.run(**piece)
    assert clock.seconds <= 301


def test_trials_that_start_after_the_budget_are_stopped_with_a_warning(caplog):
    clock = Clock(ours(time_budget=100), lambda trial: 1).run(timeout=100)
    clock.seconds += 1
    n_before = len(clock.study.trials)
    assert len(clock.run(n_trials=50).run(n_trials=50).study.trials) == n_before + 2
    assert caplog.text.count("time_budget of 100 s is used up") == 1


def test_a_long_start_is_not_taken_for_a_slow_run():
    clock = Clock(ours(time_budget=100), lambda trial: 1, start_up=30).run(timeout=100)
    assert finished(clock.study)
    assert not explain(clock.study)["reason"].str.contains("it needs about").any()


def test_fast_mode_learns_what_is_dear_and_safe_mode_never_reads_the_clock():
    def pace(trial):
        return 30 ** trial.suggest_float("knob", 0, 1)

    def knobs(mode, pace, seed):
        trials = Clock(ours(seed, mode=mode), pace).run(n_trials=30).study.trials
        return [trial.params["knob"] for trial in trials]

    assert knobs("safe", pace, 0) == knobs("safe", lambda trial: 1 / pace(trial), 0)
    fast, safe = (np.mean([knobs(mode, pace, s) for s in range(3)]) for mode in ("fast", "safe"))
    assert fast < safe - 0.15


def test_a_reason_quotes_what_was_compared_when_steps_are_seconds():
    def objective(trial):
        pace = trial.suggest_float("pace", 3, 30)
        return follow(trial, rising(quality(trial)), [round(k * pace) for k in range(1, 11)])

    reasons = explain(searched(ours(), objective))["reason"]
    figures = reasons.str.extract(r"it had (\S+), where the best trial had (\S+\d)").dropna()
    assert len(figures) > 25 and (figures[0].astype(float) <= figures[1].astype(float)).all()


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_tuples_as_choices_are_learned_on_sqlite_as_in_memory(tmp_path):
    def objective(trial):
        sizes = trial.suggest_categorical("sizes", [(8,), (8, 8), (16, 4), (4, 4, 4), (32,)])
        return follow(trial, rising(quality(trial) - 0.3 * (tuple(sizes) != (16, 4))))

    def choices(storage):
        study = searched(ours(storage=storage), objective, 20)
        return [tuple(trial.params["sizes"]) for trial in study.trials]

    assert choices(f"sqlite:///{tmp_path}/study.db") == (in_memory := choices(None))
    assert in_memory.count((16, 4)) >= 10


@pytest.mark.parametrize(("old", "new"), [(["a", "b"], ["b", "c"]), ([8, 16], [16, 32])])
def test_a_choice_that_added_trials_lacked_is_proposed_and_one_that_is_gone_is_not(old, new):
    def objective(trial):
        return follow(
            trial, rising(quality(trial) + (trial.suggest_categorical("k", new) == new[1]))
        )

    study, ranges = ours(), {"k": CategoricalDistribution(old)}
    study.add_trials(
        optuna.trial.create_trial(params={"k": k}, distributions=ranges, value=0.5) for k in old
    )
    assert searched(study, objective, 15).best_params["k"] == new[1]


def test_history_is_matched_whatever_the_case_and_ignored_aloud_without_a_shared_name(caplog):
    def objective(trial):
        x, y = trial.suggest_float("step_size", 0, 1), trial.suggest_float("noise", 0, 1)
        return 1 - (x - 0.85) ** 2 - (y - 0.15) ** 2

    x, y = np.random.default_rng(0).random((2, 60))
    accuracy = 1 - (x - 0.85) ** 2 - (y - 0.15) ** 2

    def first_trials(names):
        table = names and pd.DataFrame(
            dict(zip([*names, "accuracy"], (x, y, accuracy), strict=True))
        )
        return [trial.value for trial in searched(ours(history=table), objective, 6).trials]

    assert first_trials(["Step Size", "NOISE"]) == first_trials(["step_size", "noise"])
    assert first_trials(["Step Size", "NOISE"])[0] > 0.95 and not messages(caplog)
    assert first_trials(["a", "b"]) == pytest.approx(first_trials(None))
    assert "has none of its parameters (noise, step_size)" in messages(caplog)[0]


def front_objective(trial, *, is_measured=False, n_objectives=2, n_epochs=20):
    trial = prunable(trial)
    size = 1000 * trial.suggest_int("width", 1, 100, log=True)
    final = quality(trial) * (1 - 0.5 / (size / 1000) ** 0.5)
    gate(trial, Features(params=size, macs=size))
    others = [size**0.7 * (1 + trial.number % 3 / 100) if is_measured else size / 1e6]
    others += [trial.params["dropout"]] * (n_objectives - 2)
    return follow(trial, rising(final, n_epochs)), *others


def hypervolume(study):
    within = [
        [t.values[0] for t in finished(study) if t.params["width"] <= w] for w in (1, 4, 20, 100)
    ]
    return np.mean([max(values, default=0) for values in within])


@pytest.mark.parametrize("is_measured", [False, True])
def test_with_two_objectives_the_pruner_halves_the_training_and_the_sampler_gains(is_measured):
    def outcome(**parts):
        found = []
        for seed in range(3):
            study = ours(seed, max_steps=20, directions=["maximize", "minimize"])
            if not parts.get("sampler"):
                study.sampler = optuna.samplers.RandomSampler(seed)
            study.pruner = study.pruner if parts.get("pruner") else optuna.pruners.NopPruner()
            searched(study, lambda trial: front_objective(trial, is_measured=is_measured), 40)
            found.append((hypervolume(study), explain(study)["steps"].sum()))
        return np.mean(found, axis=0)

    default, pruned, both = outcome(), outcome(pruner=True), outcome(pruner=True, sampler=True)
    assert pruned[0] > default[0] - 0.01 and pruned[1] < 0.55 * default[1]
    assert both[0] > default[0] and both[1] < default[1]


def test_a_small_model_is_stopped_only_for_trailing_one_that_is_no_bigger():
    study = ours(max_steps=20, directions=["maximize", "minimize"])
    for width, lr in [(100, 3e-3), (10, 3e-3), (30, 3e-3), (1, 0.5), (20, 1.0)]:
        study.enqueue_trial({"width": width, "lr": lr, "dropout": 0.2})
    table = explain(searched(study, front_objective, 5))
    assert list(table["state"]) == ["COMPLETE"] * 4 + ["PRUNED"]
    assert table["reason"][4].startswith(f"at epoch {table['steps'][4]} of 20 it had 0.")
    assert "where trial 1, which is smaller, had 0." in table["reason"][4]


@pytest.mark.parametrize(("width", "words"), [(20, "quicker"), (10, "as quick")])
def test_a_reason_says_how_the_rival_stands_on_latency(width, words):
    def objective(trial):
        trial = prunable(trial)
        limit = LatencyConstraint(1e9, "sm-f926b-cpu", on_unknown="keep")
        model = torch.nn.Conv2d(3, trial.suggest_int("width", 1, 100), 3)
        ms = gate(trial, model, (3, 96, 96), constraints=[limit]).ms
        return follow(trial, rising(quality(trial))), ms

    study = ours(directions=["maximize", "minimize"])
    for params in [{"width": 10, "lr": 3e-3}, {"width": width, "lr": 1.0}]:
        study.enqueue_trial({**params, "dropout": 0.2})
    assert f"trial 0, which is {words}," in explain(searched(study, objective, 2))["reason"][1]


def test_a_second_objective_that_never_varies_protects_no_trial():
    study = ours(directions=["maximize", "minimize"])
    searched(study, lambda trial: (follow(prunable(trial), rising(quality(trial))), 0), 20)
    assert len(finished(study)) < 14


@pytest.mark.parametrize("options", [{"mode": "fast"}, {"time_budget": 600}, {"dry_run": True}])
def test_three_objectives_work_in_every_mode(options, still_clock):
    study = ours(max_steps=20, directions=["maximize", "minimize", "minimize"], **options)
    study.sampler = optuna.samplers.RandomSampler(0)
    table = explain(searched(study, lambda trial: front_objective(trial, n_objectives=3), 50))
    assert table["decision"].str.endswith("stopped").sum() >= 5 and len(study.best_trials) >= 3
    assert (table["state"] == "COMPLETE").all() == ("dry_run" in options)
