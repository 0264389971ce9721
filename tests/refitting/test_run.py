"""Whole refits. Each is planned for little work and has no deadline, so load changes nothing."""

import html
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import warnings

import joblib
import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import nas_surrogate as ns
from nas_surrogate.cli.main import main
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, gate
from nas_surrogate.refitting import analysis, run, searches
from nas_surrogate.symbolic.engine import OperonEngine
from nas_surrogate.symbolic.pysr import PySREngine
from tests.studies import follow, rising

pytestmark = pytest.mark.usefixtures("quick_refit")


def table_of(n_rows=200, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"lr": 10 ** rng.uniform(-4, -1, n_rows), "idle": rng.normal(size=n_rows)})
    truth = 0.9 - 0.02 * np.square(np.log(table["lr"]) + 5)
    return table.assign(accuracy=truth + rng.normal(0, 0.01, n_rows))


def comparisons(result):
    return {one.title: one for one in result._analyses[0].comparisons}


def test_the_formula_predicts_new_rows_and_the_same_seed_gives_it_again():
    result = ns.refit(table_of(), n_jobs=1)
    fresh = table_of(seed=1)
    assert result.surrogate.inputs == ("lr",)
    assert r2_score(fresh["accuracy"], result.surrogate.predict(fresh)) > 0.98
    assert str(ns.refit(table_of(), n_jobs=2).surrogate) == str(result.surrogate)
    scores = comparisons(result)["Cross-validation"].scores
    assert {"Linear", "Ridge", "Random forest", "Boosting"} < scores.keys()
    assert scores["Linear"]["R²"].high < scores["formula"]["R²"].low
    assert result.surrogate.card.scores["r2_held_out"] > 0.98
    assert result.surrogate.in_range({"lr": [0.01, 1.0]}).tolist() == [True, False]


@pytest.mark.parametrize(
    "names", [("lambda", "N", "S"), ("E", "beta", "conv.k"), ("batch size", "log", "<b>x0</b>")]
)
def test_the_users_names_survive_fit_save_and_load(names, tmp_path):
    values = np.random.default_rng(0).uniform(1, 2, (100, 3))
    table = pd.DataFrame(values, columns=names).assign(score=values @ [1, 2, 3])
    result = ns.refit(table, target="score", n_jobs=1)
    result.surrogate.save(tmp_path / "formula.json")
    result.report(tmp_path / "report.html")
    loaded = ns.load((tmp_path / "formula.json").rename(tmp_path / "moved.json"))
    assert set(loaded.inputs) == set(names)
    np.testing.assert_allclose(loaded.predict(table), table["score"], rtol=1e-3)
    assert "<b>x0" not in (tmp_path / "report.html").read_text()


def test_pure_noise_gives_the_mean_and_a_warning():
    table = table_of().assign(accuracy=np.random.default_rng(5).uniform(size=200))
    with pytest.warns(UserWarning, match="No formula beats the mean"):
        surrogate = ns.refit(table).surrogate
    assert surrogate.inputs == ()
    np.testing.assert_allclose(surrogate.predict(table), np.full(200, table["accuracy"].mean()))


def test_a_formula_that_only_follows_the_epoch_has_one_verdict_and_no_instructions(tmp_path):
    table = table_of(40).assign(trial=range(40)).merge(pd.Series([1, 2], name="epoch"), how="cross")
    table["accuracy"] = 0.3 * table["epoch"] + np.random.default_rng(0).normal(0, 0.01, 80)
    with pytest.warns(UserWarning) as caught:
        result = ns.refit(table, n_jobs=1)
    [warning] = caught
    assert "no better than the mean at each epoch" in str(warning.message)
    scores = comparisons(result)["Cross-validation"].scores
    best = max(own["R²"].value for name, own in scores.items() if name != "formula")
    assert re.search(f"The best baseline is [^.]*, with an R² of {best:.3f}", str(result))
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "history=" in page and "history=" in str(result) and "ns.load" not in page


def test_a_formula_that_the_shipped_one_matches_says_so():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"nn_total_layers": rng.integers(8, 600, 90), "batch": 64, "epoch": 5})
    table["accuracy"] = ns.load("universal").predict(table) + rng.normal(0, 0.05, 90)
    with pytest.warns(UserWarning, match="no better than the shipped universal"):
        ns.refit(table, n_jobs=1)


def test_screening_never_sees_a_folds_own_rows_and_there_is_a_progress_bar(monkeypatch, capsys):
    seen, screen = [], searches.screen

    def watched(inputs, target, **options):
        seen.append(len(target))
        return screen(inputs, target, **options)

    monkeypatch.setattr(searches, "screen", watched)
    ns.refit(table_of(60), progress=True, n_jobs=1)
    assert sorted(seen) == [48] * 5 + [60]
    assert "Searching" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (table_of(12), {}, "too few rows.*12 usable"),
        (table_of().assign(accuracy=0.5), {}, "constant target"),
        (table_of().assign(lr=0.1, idle=1), {}, "no input that varies"),
        (table_of(), {"time_budget": 0}, "time_budget"),
        (table_of(), {"engine": "gplearn"}, "engine"),
        (table_of(), {"seed": -1}, "seed"),
        (table_of(), {"max_nodes": 2}, "max_nodes"),
        (table_of(), {"n_jobs": 0}, "n_jobs"),
    ],
)
def test_refusals_name_the_cause(table, options, words):
    with pytest.raises(ValueError, match=words):
        ns.refit(table, **options)


def test_datasets_share_one_formula_and_keep_their_own_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "DEFAULT_CORE_SECONDS", 8.5)
    tables = {"easy": (0.0, 1), "hard": (-0.2, 0.4)}
    table = pd.concat(
        table_of(80, seed).assign(dataset=name, accuracy=lambda t, a=a, b=b: a + b * t["accuracy"])
        for seed, (name, (a, b)) in enumerate(tables.items())
    )
    result = ns.refit(table, group="dataset", n_jobs=1)
    result.surrogate.save(tmp_path / "formula.json")
    loaded = ns.load(tmp_path / "formula.json")
    assert np.abs(loaded.predict(table) - table["accuracy"]).max() < 0.06
    [unknown] = loaded.predict({"lr": 0.007, "dataset": "new"})
    hard, easy = loaded.predict({"lr": 0.007, "dataset": ["hard", "easy"]})
    assert hard < unknown == loaded.predict({"lr": 0.007})[0] < easy
    unseen = comparisons(result)["Leaving one dataset out"]
    assert min(unseen.parts[name]["formula"] for name in tables) > 0.9
    assert {"Fixed formula, rescaled", "Boosting"} < unseen.scores.keys()


def test_each_device_gets_a_formula_that_a_limit_takes(tmp_path, capsys):
    rng = np.random.default_rng(0)
    macs = np.round(10 ** rng.uniform(5, 8, 60))
    table = pd.concat(
        pd.DataFrame(
            {"device": name, "true_macs": macs, "latency_ms": ms * rng.normal(1, 0.02, 60)}
        )
        for name, ms in (("Big Phone", 2 + macs / 1e6), ("gpu", 0.05 + macs / 1e8))
    )
    table.to_csv(tmp_path / "times.csv", index=False)
    out, report = tmp_path / "ms.json", tmp_path / "report.html"
    words = ["refit", tmp_path / "times.csv", "--group", "device", "-o", out, "--report", report]
    assert main([*map(str, words), "--json", "--n-jobs", "1"]) == 0
    printed = json.loads(capsys.readouterr().out)
    scores = printed["formulas"][0]["comparisons"][0]["scores"]
    assert {"Linear in FLOPs", "PALEO", "Roofline"} < scores.keys()
    assert scores["formula"]["Within 10%, %"]["value"] > 95
    [pooled] = printed["comparisons"]
    assert pooled["scores"]["formula"]["R²"]["value"] < 0.5
    assert "One formula for all devices" in report.read_text()

    np.testing.assert_allclose(ns.load(out).predict(table), table["latency_ms"], rtol=0.1)
    with pytest.raises(ValueError, match="a row has 'tv'"):
        ns.load(out).predict({"true_macs": 1e6, "device": "tv"})
    limit = ns.LatencyConstraint(10, tmp_path / "ms-big-phone.json")
    assert gate(
        optuna.create_study().ask(), ns.Features(params=1, macs=10**6), constraints=limit
    ).ms == (pytest.approx(3, rel=0.05))
    with pytest.raises(optuna.TrialPruned):
        gate(optuna.create_study().ask(), ns.Features(params=1, macs=5 * 10**7), constraints=limit)


def test_a_devices_file_does_not_replace_the_timings_that_it_came_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    macs = np.round(np.geomspace(1e5, 1e8, 30))
    table = pd.DataFrame({"device": "phone", "true_macs": macs, "latency_ms": 2 + macs / 1e6})
    table.to_json("ms-phone.json", orient="records")
    assert main(["refit", "ms-phone.json", "--group", "device", "-o", "ms.json", "--n-jobs=1"]) == 0
    assert len(pd.read_json("ms-phone.json")) == 30
    assert ns.load("ms-phone-0.json").inputs == ("true_macs",)


def test_the_pages_code_runs_when_only_one_device_gets_a_formula(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    macs = np.round(np.geomspace(1e5, 1e8, 35))
    table = {"device": ["phone"] * 32 + ["tv"] * 3, "true_macs": macs, "ms": 2 + macs / 1e6}
    with pytest.warns(UserWarning, match="device 'tv' has too few rows"):
        result = ns.refit(table, group="device", n_jobs=1)
    result.surrogate.save("formula.json")
    result.report("report.html")
    [code] = re.findall("<pre><code>(.*?)</code>", (tmp_path / "report.html").read_text(), re.S)
    exec(html.unescape(code), names := {})
    assert names["surrogate"].card.name == "refit of ms on phone"
    rows = {"device": ["phone", "phone", "tv"], "true_macs": [1e6, 1e12, 1e6]}
    assert result.surrogate.in_range(rows).tolist() == [True, False, False]


def test_a_budget_is_planned_for_no_more_workers_than_the_engine_runs():
    def planned(engine, n_jobs):
        return run._plan_work(engine, 1, n_jobs, 600, 0.0)[0]

    assert planned(PySREngine, 64) == planned(PySREngine, 4)
    assert planned(OperonEngine, 64) == 16 * planned(OperonEngine, 4)


def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    is_good = trial.suggest_categorical("block", ["plain", "residual"]) == "residual"
    gate(trial, None)
    return follow(trial, rising(0.1 + 0.4 * x + 0.3 * is_good, 4))


def test_from_a_study_to_a_next_search_that_trains_better_trials(tmp_path, capsys):
    storage, out = f"sqlite:///{tmp_path / 'study.db'}", tmp_path / "formula.json"
    options = {"direction": "maximize", "sampler": optuna.samplers.RandomSampler(0)}
    optuna.create_study(storage=storage, **options).optimize(objective, n_trials=50)
    assert main(["refit", storage, "-o", str(out), "--n-jobs", "1"]) == 0
    printed = capsys.readouterr().out
    assert "pruned trials" in printed
    assert "survivor" in printed.lower() and re.search(r"carries \d+ of your trials", printed)
    assert {"x", "epoch"} < set(ns.load(out).inputs)

    study = optuna.create_study(pruner=SurrogatePruner(out, max_steps=4), **options)
    study.optimize(objective, n_trials=20)
    rejected = [trial for trial in study.trials if not trial.intermediate_values]
    assert len(rejected) > 8
    assert all("refit of" in trial.user_attrs["ns_decision"] for trial in rejected)
    assert not any(t.params["block"] == "residual" and t.params["x"] > 0.8 for t in rejected)


@pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")
def test_the_saved_file_starts_the_next_search_at_the_logs_best_trials_and_has_no_secret(tmp_path):
    table = table_of(60).assign(hub_token="hf_secret")
    (result := ns.refit(table, n_jobs=1)).surrogate.save(path := tmp_path / "formula.json")
    result.report(page := tmp_path / "report.html")
    assert "hf_secret" not in path.read_text() + page.read_text()
    assert "of your trials" in page.read_text()
    pruner = pickle.loads(pickle.dumps(SurrogatePruner(path)))
    study = optuna.create_study(
        direction="maximize", sampler=SurrogateSampler(seed=0), pruner=pruner
    )
    first = study.ask().suggest_float("lr", 1e-6, 1, log=True)
    assert first in list(table.nlargest(20, "accuracy")["lr"])


@pytest.mark.parametrize("output", ["log.csv", "missing/formula.json", "."])
def test_an_output_that_cannot_or_must_not_be_written_is_refused_first(
    output, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    table_of().to_csv("log.csv")
    assert main(["refit", "log.csv", "-o", output]) == 2
    assert repr(output) in capsys.readouterr().err
    assert len(pd.read_csv("log.csv")) == 200


def test_a_spent_budget_still_gives_a_validated_formula_and_says_so(monkeypatch):
    monkeypatch.setattr(run, "_MIN_DEADLINE", 0)
    with pytest.warns(UserWarning) as caught:
        result = ns.refit(table_of(), time_budget=0.01)
    assert {"Linear", "Shipped: lemur-prior"} < comparisons(result)[
        "Cross-validation"
    ].scores.keys()
    said = " ".join(str(one.message) for one in caught)
    assert "cut the search short" in said
    assert "had no time to search" in said
    assert result.surrogate.card.scores["r2_held_out"] > 0.9


def test_ctrl_c_loses_nothing_and_the_command_replaces_no_file(monkeypatch, tmp_path, capsys):
    refined = analysis._refined

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return refined(*args)

    monkeypatch.setattr(analysis, "_refined", interrupted)
    with pytest.warns(UserWarning, match="was interrupted"):
        assert ns.refit(table_of(60), n_jobs=1).surrogate.card.scores["r2_held_out"] > 0.9
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    monkeypatch.chdir(tmp_path)
    table_of(60).to_csv("log.csv", index=False)
    old = [tmp_path / name for name in ("f.json", "f.partial.json", "r.html")]
    for path in old:
        path.write_text("old")
    assert main(["refit", "log.csv", "-o", "f.json", "--report", "r.html", "--n-jobs", "1"]) == 130
    assert [path.read_text() for path in old] == ["old"] * 3
    assert "Wrote f.partial-2.json, r.partial.html." in capsys.readouterr().err
    assert "lr" in ns.load("f.partial-2.json").inputs


def test_an_export_of_a_minimised_study_predicts_itself_and_does_not_turn_the_gate_round():
    def loss(trial):
        x = trial.suggest_float("x", 0, 1)
        is_sgd = trial.suggest_categorical("opt", ["adam", "sgd"]) == "sgd"
        extra = trial.suggest_float("y", 0, 1) if is_sgd else 0.5
        gate(trial, None)
        return x + 0.5 * extra

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(loss, n_trials=60)
    export = study.trials_dataframe()
    surrogate = (result := ns.refit(export, n_jobs=1)).surrogate
    assert not re.search("Widen|Narrow|better half", str(result)) and "--direction" in str(result)
    assert r2_score(export["value"], surrogate.predict(export)) > 0.99
    assert surrogate.in_range(export).all() and surrogate.in_range({"x": 0.5, "opt": "adam"})[0]
    study = optuna.create_study(
        sampler=optuna.samplers.RandomSampler(1), pruner=SurrogatePruner(surrogate)
    )
    study.optimize(loss, n_trials=20)
    trained, rejected = (
        [t.params["x"] for t in study.trials if (t.value is None) == flag] for flag in (False, True)
    )
    assert np.mean(trained) < np.mean(rejected) - 0.1


def test_a_stray_or_flat_group_spoils_nothing():
    table = table_of().assign(task=np.repeat([1.0, 2, 3, 4, np.nan], [80, 80, 38, 1, 1]))
    table.loc[table["task"] == 3, "accuracy"] = 0.1
    with pytest.warns(UserWarning) as caught:
        result = ns.refit(table, group="task", n_jobs=1)
    said = " ".join(str(one.message) for one in caught)
    assert "Nothing was learned from 3" in said
    assert "1 rows dropped for having no task" in said
    known = table.dropna().astype({"task": int})
    assert r2_score(known["accuracy"], result.surrogate.predict(known)) > 0.98


def test_groups_of_one_trial_are_only_kept_together():
    result = ns.refit(table_of(60).assign(job=range(60)), group="job", n_jobs=1)
    assert "only keep rows together" in str(result)
    assert result.surrogate.card.scores["r2_held_out"] > 0.9


def test_a_few_architectures_are_learned_and_inputs_that_matter_only_together_are_found():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"model": rng.choice(list("abcde"), 150), "x": rng.uniform(size=150)})
    table["accuracy"] = (
        0.1 * table["x"] + 0.5 * (table["model"] == "b") + 0.3 * (table["model"] == "d")
    )
    assert ns.refit(table, n_jobs=1).surrogate.card.scores["r2_held_out"] > 0.99
    grid = pd.DataFrame([(a, b, c) for a in (0, 1) for b in (0, 1) for c in range(15)])
    grid["score"] = grid[0] ^ grid[1]
    surrogate = ns.refit(grid, features=[0, 1, 2], n_jobs=1).surrogate
    np.testing.assert_allclose(surrogate.predict(grid), grid["score"], atol=1e-3)


def test_the_environment_chooses_what_computes_dcor(monkeypatch):
    monkeypatch.setitem(sys.modules, "dcor", None)
    monkeypatch.setenv("NAS_SURROGATE_DCOR", "dcor")
    with pytest.raises(ImportError, match="dcor"):
        ns.refit(table_of(60), n_jobs=1)
    monkeypatch.setenv("NAS_SURROGATE_DCOR", "avl")
    with pytest.raises(ValueError, match=r"NAS_SURROGATE_DCOR.*avl"):
        ns.refit(table_of(60), n_jobs=1)


def tpe_study(score, n_trials):
    sampler, rng = optuna.samplers.TPESampler(seed=0), np.random.default_rng(0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(lambda trial: score(trial) + rng.normal(0, 0.005), n_trials=n_trials)
    return study


def test_a_formula_for_a_plateau_only_tells_bad_from_good():
    def score(trial):
        lr = trial.suggest_float("lr", 1e-5, 1, log=True)
        return 0.1 if lr > 0.03 else 0.9 + 0.3 * min(np.log10(lr) + 3, 0)

    with pytest.warns(UserWarning, match="only tells bad trials from good"):
        result = ns.refit(tpe_study(score, 100), n_jobs=1)
    [findings], card = result._analyses, result.surrogate.card
    assert findings.verdict.name == "only tells bad from good"
    assert card.scores["spearman_good_held_out"] < 0.3 < 0.7 < card.scores["r2_held_out"]
    assert any("only tells bad" in limit for limit in card.limits)
    assert "rank correlation" in findings.summary[0] and "R²" in findings.summary[1]
    assert "Narrow lr" in str(result) and "Widen" not in str(result)


def test_drift_under_tpe_is_not_called_an_effect():
    def score(trial):
        for name in "abcd":
            trial.suggest_float(name, 0, 1)
        return 0.7 + 0.1 * min(trial.number / 40, 1)

    with pytest.warns(UserWarning, match="Trial order alone.*moved the settings together"):
        [findings] = ns.refit(tpe_study(score, 150), n_jobs=1)._analyses
    assert (findings.verdict.name, findings.advice) == ("no better than trial order", [])


@pytest.mark.parametrize(("target", "sign"), [("accuracy", 1), ("loss", -1)])
def test_advice_names_what_mattered_and_the_ranges_to_change(target, sign, tmp_path):
    rng = np.random.default_rng(1)
    table = table_of(120).assign(width=rng.uniform(8, 256, 120), dropout=rng.uniform(0, 0.5, 120))
    table[target] = sign * (table.pop("accuracy") + table["width"] / 300 - table["dropout"])
    result = ns.refit(table, n_jobs=1)
    [findings] = result._analyses
    assert findings.verdict.name == "useful"
    mattered, idle, *ranges = findings.advice
    assert re.findall(r"(\w+) \(", mattered) == ["width", "dropout", "lr"]
    assert idle == "No effect was shown for idle."
    # A dropout cannot go below 0, and the best lr is inside its range.
    assert [text.split()[:3] for text in ranges if "Widen" in text] == [["Widen", "width", "above"]]
    assert any(re.match("Narrow width.* below", text) for text in ranges)
    result.report(tmp_path / "report.html")
    assert idle in (tmp_path / "report.html").read_text()


def test_a_time_in_unknown_units_is_fitted_on_a_log_scale():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"layers": rng.integers(5, 100, 80), "macs": 10 ** rng.uniform(6, 10, 80)})
    truth = 0.02 * table["layers"] + 5e-8 * table["macs"]
    with pytest.warns(UserWarning, match="unknown units.*latency_ms"):
        log = table.assign(step_time=truth * rng.normal(1, 0.1, 80))
        surrogate = ns.refit(log, target="step_time", n_jobs=1).surrogate
    np.testing.assert_allclose(surrogate.predict(table), truth, rtol=0.1)


def test_a_dask_cluster_takes_the_folds_and_finds_the_same_formula():
    from distributed import Client, LocalCluster, get_task_stream

    here = ns.refit(table_of(60), n_jobs=1)
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster), get_task_stream() as stream, joblib.parallel_config("dask"):
        there = ns.refit(table_of(60))
    assert len(stream.data) >= 11
    assert str(there.surrogate) == str(here.surrogate)


def test_ctrl_c_saves_the_best_so_far(tmp_path):
    table_of().to_csv(tmp_path / "log.csv", index=False)
    script = (
        "import nas_surrogate as ns; "
        "ns.refit('log.csv', n_jobs=2, progress=True).surrogate.save('formula.json')"
    )
    pipes = {"stderr": subprocess.PIPE, "cwd": tmp_path, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        shown = b""
        while b"1/" not in shown and process.poll() is None:
            shown += process.stderr.read1()
        os.killpg(process.pid, signal.SIGINT)  # A terminal sends it to the workers too.
        rest = process.communicate(timeout=120)[1].decode()
    assert process.returncode == 0, rest
    assert "was interrupted" in rest
    assert "Traceback" not in rest
    assert "lr" in ns.load(tmp_path / "formula.json").inputs


def test_filters_that_a_job_leaves_behind_neither_last_nor_hide_our_warnings(monkeypatch):
    screen = searches.screen

    def leaky(*args, **options):
        warnings.simplefilter("ignore")
        return screen(*args, **options)

    monkeypatch.setattr(searches, "screen", leaky)
    x, accuracy = np.random.default_rng(0).random((2, 40))
    with pytest.warns(UserWarning, match="No formula beats the mean"):
        ns.refit({"x": x, "accuracy": accuracy}, n_jobs=1)
        assert ("ignore", None, Warning, None, 0) not in warnings.filters
