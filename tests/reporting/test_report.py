import enum
import gc
import json
import math
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import matplotlib
import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

import nas_surrogate as ns
from nas_surrogate._internal.page import svg
from nas_surrogate.cli.output import to_json
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.record import Record
from nas_surrogate.optuna import (
    SurrogatePruner,
    SurrogateSampler,
    best_trial,
    gate,
    prunable,
    report,
)
from nas_surrogate.reporting.leaders import JudgedSearch
from tests.reporting.pages import add, sized, unpruned
from tests.studies import EPOCHS, follow, new_study, rising

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
]

ODD = "</style><script>alert('x')</script><img src=\"//a\"> $a\\b$ &amp; {0} 学习率\n'"


def test_the_winner_meets_the_limit_that_is_drawn(read):
    limit = ns.SizeConstraint(max_params=50_000)
    facts, page = read(sized(unpruned(), [10, 90, 40, 30, 70], [limit]))
    best, [front] = facts["best"], facts["trade_off"]["fronts"]
    assert best["winner"]["params"] == {"width": 40} and best["is_verified"]
    size = best["winner"]["costs"]["params"]
    assert (size["value"], size["limit"], size["source"]) == (40_000, 50_000, "counted")
    assert [one["trial"] for one in best["runners_up"]] == ["3", "0"]
    assert [one["trial"] for one in front["front"]] == ["2", "3", "0"]
    assert 'id="limit"' in page.source and 'id="front"' in page.source
    assert facts["n_trials"] == {"finished": 3, "infeasible": 2}
    assert facts["saved"]["avoided"] == {"infeasible": 2 * EPOCHS}
    assert not facts["lost"]["candidates"]


def test_a_tighter_limit_rules_out_the_old_winner(read):
    study, limit = sized(unpruned(), [10, 90, 40]), ns.SizeConstraint(max_params=50_000)
    assert read(study)[0]["best"]["winner"]["trial"] == "1"
    given = read(study, constraints=limit)[0]["best"]
    assert given["winner"]["trial"] == "2" and "Trial 1 reached 0.9" in given["summary"][-1]
    assert read(sized(study, [20], [limit]))[0]["best"]["winner"]["trial"] == "2"


def test_a_limit_that_only_the_gate_had_holds_as_it_does_for_best_trial(read):
    def counts(params):
        return ns.Features(params=params["width"], macs=10 * params["width"])

    def objective(trial):
        width = trial.suggest_int("width", 1, 100)
        gate(trial, counts(trial.params), constraints=ns.SizeConstraint(99, 500), force=True)
        return width

    study = unpruned()
    study.sampler = SurrogateSampler(counts, constraints=ns.SizeConstraint(max_params=99))
    for width in (40, 80):
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=2)
    assert read(study)[0]["best"]["winner"]["trial"] == str(best_trial(study).number) == "0"
    assert read(study, constraints=ns.SizeConstraint(99))[0]["best"]["winner"]["trial"] == "1"


def test_where_nothing_fits_it_gives_the_nearest_miss(read):
    facts, _ = read(sized(new_study(), [30, 20], [ns.SizeConstraint(max_params=10_000)]))
    assert facts["best"]["winner"] is None
    assert "by 100.0%, was trial 1" in facts["best"]["summary"][0]


@pytest.mark.parametrize("source", ["predicted", "measured"])
def test_it_tells_a_measurement_from_a_prediction(read, source):
    from torch import nn

    timer = {"timer": lambda model, example: 3.0} if source == "measured" else {}
    limits = [ns.LatencyConstraint(1000, "sm-f926b-cpu", **timer)]
    study = unpruned()
    with warnings.catch_warnings(action="ignore"):  # The model is out of the profile's range.
        gate(trial := study.ask(), nn.Conv2d(3, 4, 3), (3, 8, 8), constraints=limits)
    study.tell(trial, 0.5)
    facts, page = read(study)
    costs = {cost["label"]: cost for cost in facts["best"]["winner"]["costs"].values()}
    assert (costs["Latency"]["source"], costs["Latency"]["limit"]) == (source, 1000)
    assert costs["RAM in FP32"]["value"] > 4 * (3 * 8 * 8 + 4 * 6 * 6)  # With the runtime's own.
    assert costs["File in FP32"]["source"] == costs["RAM in FP32"]["source"] == "predicted"
    assert facts["best"]["is_verified"] == (source == "measured") != ("May fit" in page.text)


def test_a_study_that_never_used_us_has_its_own_attributes_and_constraints(read):
    study = optuna.create_study()
    for x, ms, excess in ((0.1, 9.0, 1.0), (0.2, 5.0, -1.0), (0.3, 1.0, -1.0), (0.4, 2.0, -1.0)):
        attrs = {"user_attrs": {"latency_ms": ms}, "system_attrs": {"constraints": [excess]}}
        add(study, x, [1.0, x], **attrs)
    facts, _ = read(study)
    [front] = facts["trade_off"]["fronts"]
    assert facts["best"]["winner"]["trial"] == "1"
    assert (front["label"], [one["trial"] for one in front["front"]]) == ("latency_ms", ["1", "2"])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_likeliest_loss_comes_first_and_its_lines_train_it(read, sign):
    study = new_study("maximize" if sign > 0 else "minimize")
    for x in np.linspace(0.05, 0.7, 14).tolist():
        add(study, x, [sign * v for v in rising(x)][: 10 if x > 0.4 else 2], is_finished=x > 0.4)
    add(study, 0.95, [sign * v for v in rising(0.95)][:3], is_finished=False)
    lost = read(study)[0]["lost"]
    first, second, *_ = lost["candidates"]
    assert first["trial"] == "14" and first["chance"] > 0.5 > 10 * second["chance"]
    assert first["forecast"]["low"] < first["forecast"]["value"] < first["forecast"]["high"]

    def objective(trial):
        return follow(trial, [sign * v for v in rising(trial.suggest_float("x", 0, 1))])

    exec(lost["code"], {"study": study, "objective": objective})
    assert study.best_params == {"x": 0.95}
    assert {trial.state.name for trial in study.trials[15:]} == {"COMPLETE"}
    again = {one["trial"] for one in read(study)[0]["lost"]["candidates"]}
    assert len(study.trials) == 16 and again and "14" not in again


@pytest.mark.parametrize("has_late_starter", [False, True])
def test_a_dry_run_says_what_would_have_been_saved_and_lost(read, has_late_starter):
    curves = [rising(0.8), rising(0.7), rising(0.75), *(rising(0.1 + i / 50) for i in range(6))]
    curves += [[0.01] * (EPOCHS - 1) + [0.99]] * has_late_starter
    study, would_stop = new_study(dry_run=True), []

    def objective(trial):
        trial.suggest_float("x", 0, 1)
        n_spent = EPOCHS
        for step, value in enumerate(curves[trial.number]):
            trial.report(value, step)
            assert not trial.should_prune()
            if "would be" in study.trials[-1].user_attrs.get("ns_decision", ""):
                n_spent = min(n_spent, step + 1)
        would_stop.append(n_spent)
        return value

    study.optimize(objective, n_trials=len(curves))
    facts, _ = read(study)
    dry_run = facts["lost"]["dry_run"]
    assert not facts["saved"]["avoided"]
    assert dry_run["spent"] == sum(would_stop) < 0.6 * facts["saved"]["spent"]
    assert [one["trial"] for one in dry_run["lost"]] == ["9"] * has_late_starter
    assert dry_run["best_kept"]["trial"] == "0"


def test_it_finds_what_mattered_and_the_optimum_at_an_edge(read):
    def objective(trial):
        edge, inside, _ = (trial.suggest_float(name, 1, 2) for name in ("edge", "inside", "idle"))
        kind = trial.suggest_categorical("kind", ["poor", "good"])
        if kind == "good":
            trial.suggest_int("conditional", 1, 9)
        return 2 * edge - 4 * (inside - 1.5) ** 2 + 0.5 * (kind == "good")

    study = unpruned()
    study.optimize(objective, n_trials=80)
    advice = read(study)[0]["next"]
    effects = {effect["name"]: effect for effect in advice["effects"]["value"]}
    assert next(iter(effects)) == "edge" and effects["kind"]["among_best"][0] == "good"
    assert {name for name in effects if effects[name]["importance"]} == {"edge", "inside", "kind"}
    widen, edge, inside = advice["summary"][:3]
    assert widen.startswith("Widen edge above 2,") and str(advice["summary"]).count("Widen") == 1
    assert re.match(r"Narrow edge to 1\.\d+ or more:", edge)
    low, high = re.match("Narrow inside to between (.*?) and (.*?):", inside).groups()
    assert 1 < float(low) < 1.5 < float(high) <= 2


@pytest.mark.parametrize("trend", ["paying", "flat"])
def test_noise_has_no_effects_and_a_trend_is_seen(read, trend):
    study, rng = unpruned(), np.random.default_rng(0)
    for number in range(45):
        add(study, rng.random(), [rng.random() + number / 45 * (1 if trend == "paying" else -1)])
    advice = read(study)[0]["next"]
    assert advice["trend"] == trend and advice["summary"][-1].startswith("No parameter")


def test_two_objectives_have_optunas_front(read):
    study = optuna.create_study(
        directions=["minimize", "maximize"],
        sampler=optuna.samplers.RandomSampler(0),
        pruner=SurrogatePruner(),
    )
    study.set_metric_names(["ms", "accuracy"])

    def objective(trial):
        size, skill = trial.suggest_float("size", 0, 1), trial.suggest_float("skill", 0, 1)
        gate(trial, None)
        return 1 + size, size * skill

    study.optimize(objective, n_trials=50)
    facts, _ = read(study)
    front = sorted(study.best_trials, key=lambda trial: -trial.values[1])
    [ours] = facts["trade_off"]["fronts"]
    assert [one["trial"] for one in ours["front"]] == [str(trial.number) for trial in front]
    assert facts["best"]["winner"]["trial"] == str(front[0].number)
    assert [one["name"] for one in facts["next"]["effects"]["ms"] if one["importance"]] == ["size"]
    assert facts["saved"]["avoided"]["rejected"] == facts["n_trials"]["rejected"]
    assert all(0 <= one["chance"] < 0.5 for one in facts["lost"]["candidates"])


@pytest.mark.parametrize("is_size_known", [True, False])
def test_a_front_is_drawn_with_its_stopped_trials(read, is_size_known):
    study = optuna.create_study(directions=["minimize", "minimize"])
    study.set_metric_names(["loss", "size"])
    runs = [(w, 1 / w + 0.1 * (w % 2), 10) for w in range(2, 14)]
    for width, loss, n_epochs in [*runs, (3, 0.2, 6), (12, 0.9, 2)]:
        record = Record(
            features=dict.fromkeys(["nn_total_params", "true_macs"], 1000 * width)
            if is_size_known
            else {}
        )
        curve = [2 - value for value in rising(2 - loss)][:n_epochs]
        trial = optuna.trial.create_trial(
            state=TrialState.COMPLETE if n_epochs == 10 else TrialState.PRUNED,
            values=[curve[-1], width] if n_epochs == 10 else None,
            params={"width": width, "seed": len(study.trials)},
            distributions=dict.fromkeys(
                ["width", "seed"], optuna.distributions.IntDistribution(0, 20)
            ),
            intermediate_values=dict(enumerate(curve)),
            user_attrs=record.to_attrs(),
        )
        study.add_trial(trial)
    facts, page = read(study)
    small, poor = facts["lost"]["candidates"]
    assert (small["trial"], poor["trial"]) == ("12", "13") and small["chance"] > 0.2 > poor[
        "chance"
    ]
    assert small["results"] == ({"size": 3} if is_size_known else {})
    assert "join the front" in facts["next"]["summary"][0]
    assert facts["saved"]["avoided"] == {"stopped": 4 + 8}
    assert ("stopped, at its last report" in page.text) == is_size_known
    assert ("stopped, with size unknown (2)" in page.text) != is_size_known


def test_the_curves_of_a_prunable_trial_are_seen_and_its_code_runs(read):
    study = optuna.create_study(
        directions=["maximize", "minimize"], pruner=optuna.pruners.NopPruner()
    )

    def objective(trial):
        trial = prunable(trial)
        width = trial.suggest_int("width", 1, 100)
        gate(trial, ns.Features(params=width, macs=width))
        curve = rising(width / 100)
        if trial.number == 3:
            follow(trial, curve[:4])
            raise optuna.TrialPruned
        return follow(trial, curve), width

    for width in (10, 50, 90, 30):
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=4)
    facts, _ = read(study)
    assert facts["saved"]["avoided"] == {"stopped": 6}
    assert facts["lost"]["candidates"][0]["results"] == {"values_1": 30}
    assert facts["trade_off"]["summary"][0].endswith(" at params 90.")
    exec(facts["lost"]["code"], {"study": study, "objective": objective})
    facts, _ = read(study)
    assert len(facts["trade_off"]["fronts"][0]["front"]) == 4
    assert (facts["saved"]["repeated"], facts["lost"]["candidates"]) == (4, [])


def test_an_objective_is_known_for_a_figure_though_it_is_rounded_or_a_penalty():
    study = optuna.create_study(directions=["maximize", "minimize"])
    for n in range(10):
        size = 1_000_003 + 123_457 * n
        gate(trial := study.ask(), ns.Features(params=size, macs=1))
        study.tell(trial, [0.5 + n / 100, 99.0 if n == 4 else round(size / 1e6, 3)])
    [(key, factor)] = JudgedSearch(read_study(study)).figures.values()
    assert key == "params" and factor == pytest.approx(1e-6, rel=1e-3)


def test_an_empty_study_and_one_where_nothing_finished(read):
    study = unpruned()
    assert read(study)[0]["n_trials"] == {}
    for x in (0.2, 0.8, 0.5):
        add(study, x, rising(x)[:3], is_finished=False)
    study.tell(study.ask(), state=TrialState.FAIL)
    study.ask().report(0.1, 0)
    study.enqueue_trial({"x": 0.3})
    facts, page = read(study)
    assert facts["n_trials"] == {"stopped": 3, "failed": 1, "running": 2}
    assert facts["best"]["winner"] is None and facts["saved"]["full_run"] is None
    assert [one["trial"] for one in facts["lost"]["candidates"]] == ["1", "2", "0"]
    assert "4 curves" in page.text


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e140, sys.float_info.max, 0.0])
def test_values_of_any_kind_make_a_page(read, direction, odd):
    study = unpruned(direction)
    for number in range(16):
        curve = [0.5, odd] if number % 3 else [odd, 0.5, 0.5 if math.isnan(odd) else odd]
        add(study, number / 16, curve, is_finished=len(curve) == 3, seconds=number)
    facts, page = read(study)
    assert facts["best"]["winner"]["trial"] == "0" and not re.search(r"\bnan\b", page.text)


@pytest.mark.parametrize("penalty", [1e6, sys.float_info.max])
def test_penalties_are_failures_and_change_no_finding(read, penalty):
    clean, mixed = unpruned("minimize"), unpruned("minimize")
    for number in range(45):
        x, is_penalty = number * 7 % 45 / 45, number >= 20
        curve = [2, 1, penalty] if is_penalty else [2, 1, 0.9 - number / 50 - x / 9]
        for study in [mixed] if is_penalty else [clean, mixed]:
            add(study, x, curve, seconds=1 if is_penalty else 10 + 4 * number)
    add(mixed, 0.5, [penalty], is_finished=False)
    (expected, _), (facts, page) = read(clean), read(mixed)
    assert facts["n_trials"] == {"finished": 20, "failed": 25, "stopped": 1}
    assert facts["trade_off"]["summary"] == expected["trade_off"]["summary"]
    assert facts["next"]["trend"] == expected["next"]["trend"] == "paying"
    assert page.text.index("count as failed") < page.text.index("What to do next")


@pytest.mark.parametrize(("seconds", "is_offered"), [(239, False), (200, True)])
def test_a_cheaper_choice_is_cheaper_by_more_than_noise(read, seconds, is_offered):
    study = unpruned()
    add(study, 0.9, [0.9], seconds=240)
    add(study, 0.8, [0.8], seconds=seconds)
    assert ("A cheaper choice" in read(study)[1].text) == is_offered


@pytest.mark.parametrize(("is_max", "scale"), [(True, 1), (False, 1e-3)])
def test_a_predicted_objective_is_marked_wherever_it_stands(read, is_max, scale):
    from torch import nn

    study = optuna.create_study(directions=["maximize" if is_max else "minimize", "minimize"])
    study.set_metric_names(["score", "delay"])
    limit = ns.LatencyConstraint(1e4, "sm-f926b-cpu")
    for width in (8, 32, 64, 128):
        with warnings.catch_warnings(action="ignore"):  # The model is out of the profile's range.
            model = nn.Conv2d(3, width, 3)
            ms = gate(trial := study.ask(), model, (3, 64, 64), constraints=limit).ms
        study.tell(trial, [math.tanh(width / 50) * (1 if is_max else -1), ms * scale])
    facts, page = read(study)
    [front] = facts["trade_off"]["fronts"]
    assert front["limit"] == pytest.approx(1e4 * scale) and len(front["front"]) == 4
    assert facts["best"]["winner"]["predicted"] == ["delay"]
    assert facts["trade_off"]["summary"][0].count("delay ≈") == 2
    assert "delay (predicted)" in page.text and "≈ marks a prediction" in page.text
    assert 'id="best"' in page.source.partition("<svg")[2] and 'id="limit"' in page.source
    shown = re.escape(f"{ms * scale:.4g}")
    assert re.search(f"≈.{shown}", page.text) and not re.search(f"<td>{shown}<", page.source)


def test_a_winner_that_ties_with_a_cheaper_trial_has_its_ring(read):
    study = unpruned()
    for x, seconds in ((0.1, 100), (0.2, 10)):
        add(study, x, [0.9], seconds=seconds)
    assert '<g id="best"' in read(study)[1].source


def test_a_probable_winner_is_trained_before_anything_else(read):
    study = unpruned()
    for x in np.linspace(0.7, 0.05, 20).tolist():
        add(study, x, rising(x))
    reason = {"ns_decision": "stopped: at epoch 8 of 10 it had a 3% chance."}
    add(study, 0.99, rising(0.99)[:8], is_finished=False, user_attrs=reason)
    facts, page = read(study)
    assert facts["lost"]["candidates"][0]["chance"] > 0.9
    assert facts["next"]["summary"][0].startswith("First train trial 20 again")
    assert "probably wins" in facts["best"]["summary"][1]
    assert facts["next"]["trend"] == "unknown" and "stopped paying" not in page.text
    assert page.text.index("date from the stop") < page.text.index("a 3% chance")


class Kind(enum.Enum):
    ONE = 1


class Level(enum.IntEnum):
    LOW = 1


def test_the_code_runs_whatever_the_choices_are(read):
    choices = [
        dict,
        np.float32,
        Kind.ONE,
        Level.LOW,
        math.tanh,
        (math.inf,),
        [-math.inf, Kind],
        "a",
    ]
    study, seen = unpruned(), []

    def objective(trial):
        seen.append([trial.suggest_categorical(f"c{i}", [0, one]) for i, one in enumerate(choices)])
        if trial.number == 1:
            trial.report(0.5, 0)
            raise optuna.TrialPruned
        return follow(trial, rising(0.5))

    study.enqueue_trial({f"c{i}": 0 for i in range(len(choices))})
    study.enqueue_trial({f"c{i}": one for i, one in enumerate(choices)})
    with warnings.catch_warnings(action="ignore"):  # Only memory can store such choices.
        study.optimize(objective, n_trials=2)
        facts, _ = read(study)
        exec(facts["lost"]["code"], {"study": study, "objective": objective})
    assert seen[2] == choices and study.trials[2].state == TrialState.COMPLETE
    assert json.loads(to_json(facts))["lost"]["candidates"][0]["params"]["c5"] == ["Infinity"]


@pytest.mark.parametrize("kind", [tuple, list])
def test_the_code_runs_for_choices_that_a_database_stores_as_lists(read, tmp_path, kind):
    # Past its start-up, TPE itself fails on tuples in a database.
    sampler, seen = (
        optuna.samplers.TPESampler(n_startup_trials=1 if kind is list else 9, seed=0),
        [],
    )
    storage = f"sqlite:///{tmp_path}/study.db"
    study = optuna.create_study(direction="maximize", storage=storage, sampler=sampler)

    def objective(trial):
        kernel = trial.suggest_categorical("kernel", [kind([n, 1]) for n in range(30)])
        seen.append((kernel, trial.suggest_float("x", 0, 1)))
        if trial.number in (1, 2):
            trial.report(0.5, 0)
            raise optuna.TrialPruned
        return follow(trial, rising(0.5))

    with warnings.catch_warnings(action="ignore"):  # Optuna advises against such choices.
        study.optimize(objective, n_trials=3)
        exec(read(study)[0]["lost"]["code"], {"study": study, "objective": objective})
    assert sorted(seen[3:]) == sorted(seen[1:3]) and study.sampler is sampler


def test_a_text_that_cannot_vary_is_left_out_and_the_code_runs_without_it(read):
    study = unpruned()

    def objective(trial):
        trial.suggest_categorical("token", ["hf_secret"])
        curve = rising(trial.suggest_float("x", 0.5, 0.6))
        if trial.number == 1:
            follow(trial, curve[:2])
            raise optuna.TrialPruned
        return follow(trial, curve)

    study.optimize(objective, n_trials=2)
    facts, page = read(study)
    assert "hf_secret" not in page.source + to_json(facts)
    exec(facts["lost"]["code"], {"study": study, "objective": objective})
    assert study.trials[2].params == study.trials[1].params


def test_among_hundreds_of_parameters_it_finds_the_two_that_matter(read):
    study, rng = unpruned(), np.random.default_rng(0)
    ranges = {f"p{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(300)}
    for row in rng.random((100, 300)).tolist():
        params, value = dict(zip(ranges, row, strict=True)), row[7] - 4 * (row[99] - 0.5) ** 2
        study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=value))
    effects = read(study)[0]["next"]["effects"]["value"]
    assert {effect["name"] for effect in effects if effect["importance"]} == {"p7", "p99"}


def test_two_threads_leave_the_settings_of_matplotlib_as_they_were():
    first_is_in, second_is_in = Event(), Event()

    def second():
        first_is_in.wait()
        svg(lambda axes: second_is_in.set() or first.result())

    before = dict.copy(matplotlib.rcParams)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(svg, lambda axes: first_is_in.set() or second_is_in.wait(0.3))
        pool.submit(second).result()
    assert dict.copy(matplotlib.rcParams) == before


def test_the_users_names_stay_text_and_the_code_keeps_them(read):
    study = optuna.create_study(study_name=ODD, direction="maximize")
    study.set_metric_names([ODD])
    limit = ns.CustomConstraint(ODD, lambda model: 1, 2)
    from torch import nn

    for number, choice in enumerate([ODD, None, math.inf] * 4):
        study.enqueue_trial({ODD: choice})
        trial = study.ask()
        trial.suggest_categorical(ODD, [ODD, None, math.inf])
        trial.suggest_float("x", 0, 1)
        gate(trial, nn.Linear(1, 1), (1,), constraints=limit)
        for step in range(1 if number < 3 else 3):
            trial.report(number / 20 + step, step)
        study.tell(trial, *([None, TrialState.PRUNED] if number < 3 else [number / 20 + 2]))
    facts, page = read(study)
    assert page.text.count(ODD) > 8
    queued = optuna.create_study()
    exec(facts["lost"]["code"].rpartition("study.optimize")[0], {"study": queued})
    assert {t.system_attrs["fixed_params"][ODD] for t in queued.trials} == {ODD, None, math.inf}


def test_many_curves_become_one_image_and_none_is_overlooked(read):
    study, rng = unpruned(), np.random.default_rng(0)
    for x in (0.8 * rng.random(400)).tolist():
        add(study, x, rising(x, 40)[: 40 if x > 0.6 else 5], is_finished=x > 0.6)
        if len(study.get_trials(deepcopy=False)) == 123:
            add(study, 0.99, rising(0.99, 40)[:5], is_finished=False)
    facts, page = read(study)
    assert facts["lost"]["candidates"][0]["trial"] == "123"
    assert "image" in page.tags and "401 curves" in page.text and len(page.source) < 500_000


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="load_study"):
        report("study.db", tmp_path / "a.html")
    with pytest.raises(OSError, match="missing"):
        report(new_study(), tmp_path / "missing" / "a.html")
    assert gc.isenabled()


@pytest.mark.parametrize("max_params", [90_000, 100_000])
def test_it_does_not_advise_a_range_that_a_limit_rules_out(read, max_params):
    limit = ns.SizeConstraint(max_params=max_params)
    facts, _ = read(sized(unpruned(), range(5, 101, 5), [limit]))
    assert ("Widen width above 100" in str(facts["next"]["summary"])) == (max_params == 100_000)
