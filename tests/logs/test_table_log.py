"""Tables as trackers export them and as people type them."""

import json
import pickle

import numpy as np
import optuna
import pandas as pd
import pytest

from nas_surrogate.decisions.history import read_history, stored_history
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.reading import cautions, read_logs
from nas_surrogate.optuna import prunable
from nas_surrogate.refitting.gather import gather

N = 20
RANDOM = np.random.default_rng(0)
TRIALS = pd.DataFrame(
    {
        "lr": RANDOM.uniform(0.001, 0.1, N).round(5),
        "optimizer": ["adam", "sgd"] * (N // 2),
        "units": RANDOM.integers(8, 512, N),
        "val_accuracy": RANDOM.uniform(0.5, 0.9, N).round(4),
    }
)
CURVES = pd.DataFrame(
    {"run": run, "epoch": epoch, **trial, "val_accuracy": trial["val_accuracy"] * epoch / 4}
    for run, trial in enumerate(TRIALS.to_dict("records"))
    for epoch in (1, 2, 3)
)
PARAMS = TRIALS.drop(columns="val_accuracy").to_dict("records")


def read(table, path=None, **options):
    if path is not None:
        table.to_csv(table := path / "runs.csv", index=False, **options)
    [log] = read_logs(table)
    return log


def params(log):
    return [trial.params for trial in log.trials]


def spoiled(column, cell, table=CURVES):
    table = table.astype({column: object})
    table.loc[6, column] = cell
    return table


@pytest.mark.parametrize("table", [CURVES, CURVES.drop(columns="run"), TRIALS])
@pytest.mark.parametrize("cell", ["Adam", "ADAM", "adam."])
def test_a_choice_in_another_case_is_the_same_choice(tmp_path, table, cell):
    log = read(spoiled("optimizer", cell, table), tmp_path)
    assert params(log) == PARAMS and f"In optimizer, {cell!r} is read as 'adam'." in log.notes


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("lr", "#VALUE!"),
        ("units", "#DIV/0!"),
        ("optimizer", "#NAME?"),
        ("optimizer", "adma"),
        ("lr", "0.0l"),
        ("units", 1000),
    ],
)
def test_one_bad_cell_costs_no_parameter_and_is_named(tmp_path, column, cell):
    log = read(spoiled(column, cell), tmp_path)
    assert json.dumps(params(log)) == json.dumps(PARAMS)
    [warning] = log.warnings
    assert f"The column {column} has {str(cell)!r} in row 7" in warning
    assert list(gather(tmp_path / "runs.csv").inputs) == ["lr", "optimizer=adam", "units", "epoch"]


def test_a_slip_costs_no_parameter_in_a_small_table_either():
    assert params(read(spoiled("units", 1000)[:18].infer_objects())) == PARAMS[:6]


def test_a_word_among_the_numbers_of_single_rows_is_named_with_its_row(tmp_path):
    [caution] = cautions(read(spoiled("lr", "0.0o1", TRIALS), tmp_path))
    assert "lr has '0.0o1'" in caution and "in row 7" in caution
    with pytest.raises(ValueError, match="has 'crashed' in row 7"):
        read(spoiled("val_accuracy", "crashed", TRIALS), tmp_path)


def test_an_error_among_decimal_commas_is_refused_by_its_row(tmp_path):
    table = spoiled("lr", "#WERT!").assign(lr=lambda t: t.lr.astype(str).str.replace(".", ","))
    with pytest.raises(ValueError, match="lr has '#WERT!' in row 7"):
        read(table, tmp_path, sep=";", decimal=",")


STARTS = pd.date_range("2025-03-09 18:00", periods=N, freq="5h", tz="UTC")
STAMPS = STARTS.map(pd.Timestamp.timestamp).tolist()


@pytest.mark.parametrize(
    "times",
    [
        {"Start Time": STARTS.strftime("%Y-%m-%d %H:%M:%S")},
        {"start_time": STARTS.tz_convert("America/New_York").astype(str)},
        {"start_time": [int(1000 * stamp) for stamp in STAMPS]},
        {"Start Time": [25_569 + stamp / 86_400 for stamp in STAMPS]},
        {"Created": STARTS.strftime("%d/%m/%Y %H:%M")},
        {"started": STARTS.strftime("%m/%d/%Y %I:%M %p")},
    ],
    ids=["MLflow", "zones", "ms", "days", "day first", "month first"],
)
def test_trials_are_ordered_by_their_times(tmp_path, times):
    table = TRIALS.assign(**times, Duration=["1.5min", "45s"] * (N // 2))
    for rows in (table[::-1], table.sort_values("val_accuracy")):
        log = read(rows, tmp_path)
        assert (params(log), log.is_order_known) == (PARAMS, True)
        assert [(t.number, round(t.started)) for t in log.trials] == list(enumerate(STAMPS))
        assert [trial.seconds for trial in log.trials[:2]] == [90, 45]
        assert gather(rows).target.tolist() == TRIALS.val_accuracy.tolist()


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M"])
def test_one_bad_time_costs_neither_the_order_nor_the_other_times(tmp_path, form):
    table = TRIALS.assign(
        started=STARTS.strftime(form), duration="0\N{NO-BREAK SPACE}days 00:01:30"
    )
    log = read(spoiled("duration", "lost", spoiled("started", "lost", table))[::-1], tmp_path)
    assert params(log) == PARAMS
    assert [trial.seconds for trial in log.trials[5:8]] == [90, None, 90]


def test_the_report_and_history_say_which_columns_are_no_parameters():
    log = read(TRIALS.assign(recipe=[f"r{i}" for i in range(N)]))
    assert "Left out as text with too many different values: recipe." in log.notes


def test_an_error_tells_of_the_sheets_that_were_not_read(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "runs.xlsx") as book:
        pd.DataFrame({"About": ["A sweep"]}).to_excel(book, sheet_name="about", index=False)
        TRIALS.to_excel(book, sheet_name="runs")
    with pytest.raises(ValueError, match=r"none holds numbers.*Only the sheet 'about' is read"):
        read_logs(path)


def test_trials_of_one_day_stand_in_the_direction_of_the_rest():
    assert params(read(TRIALS.assign(date=STARTS.strftime("%Y-%m-%d"))[::-1])) == PARAMS


def test_a_table_sorted_by_a_score_has_an_order_only_by_its_numbers():
    table = TRIALS.assign(val_loss=RANDOM.random(N))
    assert read(table).is_order_known
    for score in ("val_accuracy", "val_loss"):
        assert not read(table.sort_values(score, ascending=False)).is_order_known
        assert not read(table.sort_values(score).assign(run=range(N))).is_order_known
    for numbers in ({"trial": range(N)}, {"name": [f"calm-sweep-{i + 1}" for i in range(N)]}):
        log = read(table.assign(**numbers).sort_values("val_accuracy"))
        assert (params(log), log.is_order_known) == (PARAMS, True)


def test_a_sorted_export_of_optunas_is_in_order_and_has_its_times(tmp_path):
    study = optuna.create_study()
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 6)
    log = read(study.trials_dataframe().sort_values("value"), tmp_path)
    assert [trial.name for trial in log.trials] == list("012345")
    assert [trial.seconds for trial in log.trials] == pytest.approx(
        [trial.duration.total_seconds() for trial in study.trials]
    )
    assert np.all(np.diff([trial.started for trial in log.trials]) > 0)


def test_an_export_with_several_objectives_has_the_curves_that_prunable_kept(tmp_path):
    def objective(trial):
        trial, x = prunable(trial), trial.suggest_float("x", 0, 1)
        for step in (1, 2):
            trial.report(x * step, step)
        return 2 * x, x

    study = optuna.create_study(directions=["maximize", "minimize"])
    study.optimize(objective, 3)
    curves = [trial.curve for trial in read(study.trials_dataframe(), tmp_path).trials]
    assert curves == [{1: trial.values[1], 2: trial.values[0]} for trial in study.trials]


def test_the_time_of_each_report_is_kept_only_if_the_table_has_it():
    assert read(CURVES.assign(seconds=10 + CURVES.epoch)).trials[0].elapsed == {1: 11, 2: 12, 3: 13}
    [trial, *_] = read(CURVES.assign(seconds=13)).trials
    assert (trial.elapsed, trial.seconds) == ({}, 13)


@pytest.mark.parametrize("twin", ["train_mcc", "mcc", "Training MCC", "mcc/train"])
def test_a_column_with_a_validation_twin_is_an_outcome(twin):
    others = {twin: RANDOM.random(N), "train_batch_size": [8, 16] * 10, "eval_batch_size": 64}
    table = TRIALS.rename(columns={"val_accuracy": "validation_mcc"}).assign(**others)
    [log] = read_logs(table, columns=ColumnChoice(value="validation_mcc"))
    assert twin not in log.trials[0].params and "train_batch_size" in log.trials[0].params
    assert twin not in gather(table, target="validation_mcc").inputs


@pytest.mark.parametrize("weight", [0.5, 0.2])
def test_scores_that_average_to_the_result_are_no_inputs_unless_named(weight):
    first, second = RANDOM.uniform(0.5, 1, (2, N)).round(3)
    table = TRIALS.assign(sensitivity=first, specificity=second, sparsity=RANDOM.random(N))
    table["val_accuracy"] = (weight * first + (1 - weight) * second).round(3)
    rows = gather(table)
    assert list(rows.inputs) == ["lr", "optimizer=adam", "units", "sparsity"]
    assert "specificity" in rows.warnings[0] and "--features" in rows.warnings[0]
    assert list(read(table).trials[0].params) == ["lr", "optimizer", "units", "sparsity"]
    assert "such as params.lr" in read(table).warnings[0]
    assert (
        "sensitivity"
        in params(read(table.rename(columns={"sensitivity": "params.sensitivity"})))[0]
    )
    rows = gather(table, features=["lr", "sensitivity"])
    assert (list(rows.inputs), rows.warnings) == (["lr", "sensitivity"], [])


def sweep(seed, weight=0.0):
    """Its accuracy peaks in lr, and rises with keep by ``weight``."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"lr": 10 ** random.uniform(-5, -1, 60), "keep": random.random(60)})
    table["optimizer"] = random.choice(["adam", "sgd"], 60)
    accuracy = 0.5 + weight * table.keep - 0.04 * (np.log10(table.lr) + 3) ** 2
    return table.assign(val_accuracy=accuracy + random.normal(0, 0.005, 60)), random


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "scores",
    [
        lambda v, noise: {"kappa": 2 * v - 1 + noise},
        lambda v, noise: {"brier": (1 - v) ** 2 + noise / 2},
        lambda v, noise: {"ppv": v + noise / 2, "npv": v + noise[::-1] / 2},
        lambda v, noise: {"youden": 100 * (v + noise / 2), "val_accuracy": 100 * v},
    ],
)
def test_a_noisy_score_under_an_unknown_name_is_no_input(scores, seed):
    table, random = sweep(seed)
    table = table.assign(**scores(table.val_accuracy, random.normal(0, 0.05, 60)))
    rows = gather(table)
    assert list(rows.inputs) == ["lr", "keep", "optimizer=adam"]
    assert "likely outcomes" in rows.warnings[0] and "--features" in rows.warnings[0]
    assert list(read(table).trials[0].params) == ["lr", "keep", "optimizer"]


def test_twenty_trials_are_enough_to_tell_a_score():
    table, random = sweep(0)
    table["kappa"] = 2 * table.val_accuracy - 1 + random.normal(0, 0.03, 60)
    assert list(read(table[:20]).trials[0].params) == ["lr", "keep", "optimizer"]


def test_a_setting_that_an_adaptive_sampler_moved_with_the_others_stays():
    def objective(trial):
        lr, keep = trial.suggest_float("lr", 1e-5, 0.1, log=True), trial.suggest_float("keep", 0, 1)
        return 0.5 + 0.4 * keep - 0.02 * (np.log10(lr) + 3) ** 2

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, 80)
    table = pd.DataFrame({**trial.params, "accuracy": trial.value} for trial in study.trials)
    assert list(gather(table).inputs) == ["lr", "keep"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("weight", [0.2, 0.5, 5])
def test_a_setting_that_decides_the_result_stays_and_so_does_a_size(weight, seed):
    table, _ = sweep(seed, weight)
    assert "keep" in gather(table.assign(macs=1e6 * table.keep)).inputs
    table, _ = sweep(seed)
    assert "storage" in gather(table.assign(storage=20.5 * np.exp(table.val_accuracy))).inputs
    times = table.assign(traffic=table.val_accuracy**2).rename(columns={"val_accuracy": "ms"})
    assert "traffic" in gather(times).inputs


@pytest.mark.parametrize("name", ["brier_score", "val_fid_score", "accuracy_drop"])
def test_a_direction_is_not_guessed(name):
    table = TRIALS.rename(columns={"val_accuracy": name})
    assert read(table).objectives == {name: None}
    with pytest.raises(ValueError, match="--direction"):
        gather(table)
    assert gather(table, direction="minimize").direction == "minimize"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("penalty", [1e6, np.finfo(float).max])
def test_refit_counts_penalties_as_failures(penalty):
    table = CURVES.assign(val_loss=np.where(CURVES.run < 11, penalty, 1 - CURVES.val_accuracy))
    rows = gather(table.assign(state="complete"), target="val_loss")
    assert rows.target.max() < 1 and len(rows) == 27
    assert rows.counts == {"complete trials": 9, "failed trials": 11}
    assert f"val_loss is {penalty:g} in 11 of the trials" in " ".join(rows.notes)


def test_runs_that_a_scheduler_ended_are_stopped_but_not_those_of_a_shorter_task():
    is_poor = CURVES.run.map(TRIALS.val_accuracy) < 0.75
    table = CURVES.assign(status="TERMINATED")[~is_poor | (CURVES.epoch < 3)]
    expected = np.where(TRIALS.val_accuracy < 0.75, "pruned", "complete").tolist()
    assert [trial.state for trial in read(table).trials] == expected
    assert gather(table).is_final.sum() == expected.count("complete")
    tasks = read(table.assign(dataset=is_poor.map({True: "hard", False: "easy"})))
    assert {trial.state for trial in tasks.trials} == {"complete"}


def test_history_and_a_refit_keep_only_the_columns_that_they_use():
    table = TRIALS.assign(hub="hf_secret", account=31337, link=[f"x/{i}?secret" for i in range(N)])
    study = optuna.create_study()
    study.optimize(
        lambda t: t.suggest_float("x", 0, 1) + len(t.suggest_categorical("hub", ["secret"])), 3
    )
    kept = pickle.dumps(stored_history(read_history([table, study]))), str(gather(table).searches)
    assert b"secret" not in kept[0] and b"account" not in kept[0] and b"units" in kept[0]
    assert "secret" not in kept[1] and "account" not in kept[1] and "units" in kept[1]
    assert "units" not in str(gather(table, features=["lr"]).searches)
