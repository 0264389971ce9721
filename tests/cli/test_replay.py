import json
import shutil
import sqlite3
from contextlib import closing

import matplotlib
import optuna
import pandas as pd
import pytest
from optuna.storages.journal import JournalFileBackend

from nas_surrogate.cli.main import main
from nas_surrogate.optuna import SurrogatePruner, prunable
from nas_surrogate.replay.arena import run_search
from nas_surrogate.replay.reading import read_pool
from nas_surrogate.replay.task import Task
from tests.studies import add_curves, follow, new_study, objective, rising


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    study = new_study(pruner=optuna.pruners.NopPruner())
    study.optimize(objective, n_trials=20)
    add_curves(study, [[0.1]], state=optuna.trial.TrialState.PRUNED)
    journal = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.log")))
    for storage in (f"sqlite:///{folder / 'study.db'}", journal):
        optuna.create_study(storage=storage, direction="maximize").add_trials(study.trials)
    optuna.create_study(storage=journal, study_name="second", directions=["maximize"] * 2)
    rows = [
        {"run": run, "lr": run / 100, "epoch": epoch, "val_acc": value}
        for run in range(1, 21)
        for epoch, value in enumerate(rising(run / 25, 5), start=1)
    ]
    pd.DataFrame(rows).to_csv(folder / "curves.csv", index=False)
    with closing(sqlite3.connect(folder / "other.db")) as other:
        other.execute("CREATE TABLE notes (text)")
    return folder


def test_compares_pruners_on_a_table_and_plots_them(folder, capsys):
    plot = folder / "replay.png"
    assert main(["replay", str(folder / "curves.csv"), "--seeds", "2", "--plot", str(plot)]) == 0
    out = capsys.readouterr().out
    for part in ("20 runs", "surrogate", "hyperband", "Winners lost", "95% interval"):
        assert part in out
    assert "Seconds" not in out and "costs are counted in epochs" in out
    assert out.count("Speed-up  ") == 1 and "random, none" in out
    assert "hinge on a few winners" in out
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["run_$MODEL_$SEED", "cost $5 to $10"])
def test_the_plots_title_is_the_name_as_written(folder, tmp_path, name):
    source = shutil.copy(folder / "curves.csv", tmp_path / name)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["replay", str(source), "--seeds", "2", "--plot", f"{tmp_path}/p.svg"]) == 0
    assert f">{name}</text>" in (tmp_path / "p.svg").read_text()


def test_a_full_disk_costs_neither_the_old_plot_nor_the_result(folder, tmp_path, capsys):
    resource = pytest.importorskip("resource")
    (plot := tmp_path / "p.png").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        code = main(["replay", str(folder / "curves.csv"), "--seeds", "2", "--plot", str(plot)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    out, err = capsys.readouterr()
    assert ([*tmp_path.iterdir()], plot.read_bytes()) == ([plot], b"old")
    assert "Winners lost" in out and "Saved the plot" not in out
    assert code == 2 and str(plot) in err


def test_reads_a_stored_study_without_changing_it(folder, capsys):
    before = (folder / "study.db").read_bytes()
    assert main(["replay", f"sqlite:///{folder / 'study.db'}", "--seeds", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["n_runs"], result["unit"]) == (20, "seconds")
    assert result["contenders"]["random, none"]["winners_lost"] in (0, None)
    assert "Trials left out: 1 pruned." in result["notes"]
    assert (folder / "study.db").read_bytes() == before


def test_a_journal_and_a_database_give_the_same_runs(folder):
    from_database = read_pool(str(folder / "study.db"))
    journal = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.log")))
    from_journal = read_pool(
        str(folder / "study.log"), study=optuna.get_all_study_names(journal)[0]
    )
    assert from_journal.curves == from_database.curves
    assert [run.params for run in from_journal.runs] == [run.params for run in from_database.runs]
    reversed_pool = read_pool(folder / "study.db", direction="minimize")
    assert "as given, but the log maximizes" in " ".join(reversed_pool.notes)
    assert from_journal.runs[0].features["true_macs"] == 1000


def test_replays_an_nni_export(tmp_path, capsys):
    trials = [
        {"parameter": {"lr": i / 100}, "value": i / 20, "trialJobId": f"t{i}"}
        | {"intermediate": [*rising(i / 20, 3), i / 20]}
        for i in range(1, 13)
    ]
    (tmp_path / "export.json").write_text(json.dumps(trials))
    words = ["replay", str(tmp_path / "export.json"), "--seeds", "2", "--json"]
    assert main(words) == 2
    assert "Add --direction" in capsys.readouterr().err
    assert main([*words, "--direction", "minimize"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["n_runs"], result["n_steps"], result["winning_value"]) == (12, 3, 0.05)


def test_runs_that_report_at_other_steps_are_pointed_out(tmp_path, capsys):
    journal = optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "study.log")))
    study = new_study(storage=journal)
    add_curves(study, [rising(i / 20, 2) for i in range(9)], steps=[10, 20])
    add_curves(study, [rising(0.9, 2)] * 2, steps=[5, 10])
    assert main(["replay", str(tmp_path / "study.log"), "--seeds", "2"]) == 0
    assert "2 runs report at other steps" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_study_is_judged_by_its_values_and_may_have_lists_as_choices():
    def overfits(trial):
        trial.suggest_categorical("hidden", [[64], [64, 64]])
        peak = trial.suggest_float("peak", 0, 1)
        follow(trial, [peak, -peak])
        return peak

    study = new_study(pruner=optuna.pruners.NopPruner())
    study.optimize(overfits, n_trials=12)
    pool = read_pool(study)
    assert pool.results.argmax() == study.best_trial.number
    replayed = new_study(pruner=SurrogatePruner(max_steps=2))
    run_search(Task(pool), replayed, 0, budget=0)
    assert replayed.best_value in pool.results


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sqlite:///missing.db"], "no file 'missing.db'"),
        (["missing.csv"], "missing.csv"),
        (["other.db"], "Cannot read an Optuna study"),
        (["nosuch://user:secret@/x"], "nosuch://user:***@"),
        (["nosuch:/user:secret@/x", "--study", "x"], "nosuch... is no file, and looks like a mis"),
        (["study.log"], "Choose a study. --study (study= in Python) may be"),
        (["study.log", "--study", "third"], "no study 'third'"),
        (["study.log", "--study", "second"], "at least 10 runs"),
        (["study.db", "--value", "x"], "--value is for tables"),
        (["curves.csv", "--study", "x"], "is for Optuna storages"),
        (["curves.csv", "--seeds", "1"], "--seeds"),
        (["curves.csv", "--top", "5"], "--top"),
        (["curves.csv", "--plot", "a.doc"], "--plot: expected .png"),
        (["curves.csv", "--max-reject-rate", "1"], "max_reject_rate"),
    ],
)
def test_bad_input_is_named(folder, monkeypatch, capsys, words, message):
    monkeypatch.chdir(folder)
    assert main(["replay", *words]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "missing.db").exists()


def test_where_a_parameter_tells_the_result_ours_costs_less_than_the_defaults(tmp_path, capsys):
    rows = [{"x": x / 60, "accuracy": rising(x / 60), "seconds": 100 + x} for x in range(1, 61)]
    (tmp_path / "runs.json").write_text(json.dumps(rows))
    assert main(["replay", str(tmp_path / "runs.json"), "--seeds", "2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["contenders"]
    median, ours = found["TPE, median"], found["surrogate, surrogate"]
    assert median["gain"] == 0 and ours["cost"] < median["cost"] < found["random, none"]["cost"]
    assert 30 * 100 < found["random, none"]["cost"] < 30 * 160
    assert ours["value"] > 0.95


def test_runs_without_parameters_compare_pruners_on_random_draws(tmp_path, capsys):
    columns = {f"run{n} - loss": [1 - value for value in rising(n / 20, 4)] for n in range(20)}
    pd.DataFrame({"Step": range(4), **columns}).to_csv(tmp_path / "chart.csv", index=False)
    assert main(["replay", str(tmp_path / "chart.csv"), "--seeds", "2", "--json"]) == 0
    names = ["none", "median", "halving", "hyperband", "surrogate"]
    assert [*json.loads(capsys.readouterr().out)["contenders"]] == [f"random, {n}" for n in names]


def test_a_study_with_two_objectives_is_replayed_from_the_curves_of_prunable(tmp_path, capsys):
    def trade_off(trial):
        trial = prunable(trial)
        size, skill = trial.suggest_float("size", 0, 1), trial.suggest_float("skill", 0, 1)
        return follow(trial, rising(0.1 + 0.2 * size + 0.6 * skill, 5)), 1 - size

    path = str(tmp_path / "study.log")
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(JournalFileBackend(path)),
        directions=["maximize", "maximize"],
        sampler=optuna.samplers.RandomSampler(0),
        pruner=optuna.pruners.NopPruner(),
    )
    study.optimize(trade_off, n_trials=30)
    pool = read_pool(path)
    assert pool.prices[:, 0].tolist() == [-trial.values[1] for trial in study.trials]
    assert pool.n_steps == 5
    assert main(["replay", path, "--seeds", "2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["contenders"]
    assert found["TPE, none"]["gain"] == 0 and "surrogate, surrogate" in found
    assert found["TPE, front-halving"]["cost"] < found["TPE, none"]["cost"]
