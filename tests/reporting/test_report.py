import datetime
import gc
import math
import re
import warnings
from html.parser import HTMLParser

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, gate, report
from tests.studies import EPOCHS, follow, new_study, rising

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
]

ODD = "</style><script>alert('x')</script><img src=\"//a\"> $a\\b$ &amp; {0} 学习率\n'"
HEADINGS = ["The best model", "The trade-off", "What was saved", "What may have been lost"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.links, self.text = path.read_text("utf-8"), set(), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def read(tmp_path):
    def read(study, **options):
        facts = report(study, tmp_path / "report.html", **options)
        page = Page(tmp_path / "report.html")
        assert re.findall("<h2>(.*?)</h2>", page.source) == [*HEADINGS, "What to do next"]
        assert all(link.startswith(("#", "data:")) for link in page.links)
        assert not {"script", "img", "link"} & page.tags
        for part in ("best", "trade_off", "saved", "lost", "next"):
            assert facts[part]["summary"] and all(s in page.text for s in facts[part]["summary"])
        return facts, page

    return read


def add(study, x, curve, *, is_finished=True, seconds=None, **more):
    trial = optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_finished else TrialState.PRUNED,
        value=curve[-1] if is_finished else None,
        params={"x": x},
        distributions={"x": FloatDistribution(0, 1)},
        intermediate_values=dict(enumerate(curve)),
        **more,
    )
    trial.datetime_complete = trial.datetime_start + datetime.timedelta(seconds=seconds or 0)
    study.add_trial(trial)


def sized(study, widths, limits=()):
    """A wider model scores more, and has 1,000 parameters for each unit of width."""

    def objective(trial):
        width = trial.suggest_int("width", 1, 100)
        gate(trial, ns.Features(params=1000 * width, macs=5000 * width), constraints=limits)
        return follow(trial, rising(width / 100))

    for width in widths:
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=len(widths))
    return study


def unpruned(direction="maximize"):
    return new_study(direction, pruner=optuna.pruners.NopPruner())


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
    assert costs["RAM in FP32"]["value"] == 4 * (3 * 8 * 8 + 4 * 6 * 6)
    assert costs["File in FP32"]["source"] == "predicted"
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


def test_the_time_saved_leaves_out_what_every_trial_spends_on_setting_up(read):
    study = unpruned()
    for x, n_epochs in ((0.9, 10), (0.8, 10), (0.2, 2), (0.1, 2), (0.3, 4)):
        add(study, x, rising(x)[:n_epochs], is_finished=n_epochs == 10, seconds=30 + 5 * n_epochs)
    saved = read(study)[0]["saved"]
    assert (saved["spent"], saved["avoided"]) == (28, {"stopped": 8 + 8 + 6})
    assert saved["seconds_spent"] == 5 * 30 + 5 * 28
    assert saved["seconds_avoided"] == pytest.approx(5 * 22)


def test_a_trial_saves_only_the_epochs_that_it_had_chosen(read):
    study = unpruned()
    for epochs, n_reports in ((8, 8), (20, 20), (4, 1)):
        study.enqueue_trial({"epochs": epochs})
        (trial := study.ask()).suggest_int("epochs", 2, 20)
        for step in range(n_reports):
            trial.report(0.5, step)
        study.tell(trial, *([0.5] if epochs == n_reports else [None, TrialState.PRUNED]))
    assert read(study)[0]["saved"]["avoided"] == {"stopped": 3}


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

    exec(lost["code"], {"study": study, "objective": objective, "optuna": optuna})
    assert study.best_params == {"x": 0.95}
    assert {trial.state.name for trial in study.trials[15:]} == {"COMPLETE"}
    again = {one["trial"] for one in read(study)[0]["lost"]["candidates"]}
    assert not again & {one["trial"] for one in lost["candidates"]}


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
    assert [s.split(",")[0] for s in advice["summary"] if "Widen" in s] == ["Widen edge above 2"]


@pytest.mark.parametrize("trend", ["paying", "flat"])
def test_noise_has_no_effects_and_a_trend_is_seen(read, trend):
    study, rng = unpruned(), np.random.default_rng(0)
    for number in range(45):
        add(study, rng.random(), [rng.random() + number / 45 * (1 if trend == "paying" else -1)])
    advice = read(study)[0]["next"]
    assert advice["trend"] == trend and advice["summary"][0].startswith("No parameter")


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
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e300, 0.0])
def test_values_of_any_kind_make_a_page(read, direction, odd):
    study = unpruned(direction)
    for number in range(16):
        curve = [0.5, odd] if number % 3 else [odd, 0.5, 0.5 if math.isnan(odd) else odd]
        add(study, number / 16, curve, is_finished=len(curve) == 3, seconds=number)
    facts, page = read(study)
    assert facts["best"]["winner"]["trial"] == "0" and not re.search(r"\bnan\b", page.text)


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
    exec(facts["lost"]["code"].rpartition("study.optimize")[0], {"study": queued, "optuna": optuna})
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
