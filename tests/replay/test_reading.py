import json
import math

import numpy as np
import optuna
import pandas as pd
import pytest

from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.replay.reading import read_pool
from nas_surrogate.replay.task import RaggedTask, Task, task_of
from tests.studies import add_curves, new_study

N_RUNS = 12


def pool_of(table, direction=None, **columns):
    return read_pool(table, direction=direction, columns=ColumnChoice(**columns))


def curve(run, length=3):
    return [(run + 10 * epoch) / 100 for epoch in range(1, length + 1)]


def settings(run):
    return {"lr": (run + 1) / 1000, "optimizer": ["sgd", "adam"][run % 2]}


def long_table(lengths=(3,) * N_RUNS):
    return pd.DataFrame(
        {"run_id": run, "epoch": epoch, "accuracy": value, **settings(run)}
        for run, length in enumerate(lengths)
        for epoch, value in enumerate(curve(run, length), 1)
    )


def list_table():
    return pd.DataFrame({**settings(run), "accuracy": curve(run)} for run in range(N_RUNS))


def contents(pool):
    return [(run.params, tuple(run.curve), list(run.curve.values())) for run in pool.runs]


EXPECTED = [(settings(run), (1, 2, 3), curve(run)) for run in range(N_RUNS)]


@pytest.mark.parametrize("layout", [long_table, list_table])
@pytest.mark.parametrize(
    "save",
    [
        lambda table, path: table.to_csv(path),
        lambda table, path: table.rename(columns={"accuracy": "Val Acc"}).to_csv(path, sep=";"),
        lambda table, path: table.to_json(path, orient="records", lines=True),
        lambda table, path: table.to_parquet(path),
    ],
    ids=["csv", "semicolons", "jsonl", "parquet"],
)
def test_layouts_and_formats_give_the_same_pool(tmp_path, layout, save):
    save(layout(), tmp_path / "curves")
    pool = pool_of(tmp_path / "curves")
    assert (pool.name, pool.direction, contents(pool)) == ("curves", "maximize", EXPECTED)
    assert pool.distributions["optimizer"].choices == ("sgd", "adam")


def test_rows_may_come_in_any_order():
    table = long_table().sort_values(["epoch", "run_id"], ascending=[False, True])
    assert contents(pool_of(table)) == EXPECTED


def test_named_columns_and_direction():
    table = long_table().set_axis(["job", "t", "y", "lr", "optimizer"], axis=1)
    pool = pool_of(table, run="JOB", step="t", value="y", direction="minimize", params=["lr"])
    assert {"Read job as run, t as step, y as value.", "Objective: minimize y."} <= {*pool.notes}
    assert pool.runs[1].params == {"lr": 0.002}


def test_validation_is_preferred_and_a_loss_is_minimized():
    pool = pool_of(long_table().assign(valLoss=lambda t: -t.accuracy))
    assert (pool.direction, pool.curves[0]) == ("minimize", [-0.1, -0.2, -0.3])


def test_nested_params_with_a_total_time(tmp_path):
    records = [
        {"params": {"width": run, **({"units": 8} if run else {})}, "curve": curve(run), "cpu_s": 6}
        | {"other": run}
        for run in range(N_RUNS)
    ]
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, records)))
    runs = pool_of(tmp_path / "runs.jsonl", direction="maximize").runs
    assert (
        json.dumps([run.params for run in runs[:2]], sort_keys=True)
        == '[{"width": 0}, {"units": 8, "width": 1}]'
    )
    assert runs[0].seconds == 6


def test_identifiers_and_outcomes_are_not_parameters():
    table = long_table()
    run = table.run_id
    pool = pool_of(
        table.assign(
            config_id=run * 7,
            model=run.map("net-{}".format),
            test_acc=run / 50,
            state=np.where(run > 3, "COMPLETE", "done"),
            y=table.groupby("run_id").accuracy.transform("max"),
            grad_norm=table.index,
            workers=4,
            loss=np.where(run > 5, "hinge", "log"),
            hidden=[[8] * (1 + i % 2) for i in run],
        )
    )
    assert pool.runs[0].params == {**settings(0), "loss": "log", "hidden": "[8]"}
    assert "Left out as identifiers: config_id." in pool.notes
    assert "Left out as text with too many different values: model." in pool.notes
    assert "Left out as outcomes or times: test_acc, state." in pool.notes
    assert "Left out for repeating a run's result: y." in pool.notes
    assert "Left out for changing within a run: grad_norm." in pool.notes
    assert list(pool.distributions) == ["hidden", "loss", "lr", "optimizer"]


def test_a_word_among_a_parameters_numbers_is_named():
    table = long_table().astype({"lr": str})
    table.loc[0, "lr"] = "#DIV/0!"
    assert "lr has '#DIV/0!' in row 1" in " ".join(pool_of(table).notes)


def test_features_need_both_counts():
    table = list_table().assign(params=range(N_RUNS), width=range(8, 8 + N_RUNS), conv_count=2)
    assert pool_of(table).runs[0].features == {}
    table["MACs"] = [100.0] * (N_RUNS - 1) + [math.nan]
    runs = pool_of(table).runs
    assert runs[1].features == {"nn_total_params": 1, "true_macs": 100, "conv_count": 2}
    assert runs[1].params == {**settings(1), "width": 9}
    assert runs[-1].features == {}
    assert pool_of(table.assign(channels=3, height=8)).runs[1].features["width"] == 9


def test_where_selects_by_text_number_and_truth():
    table = long_table().assign(dataset="mnist", keep=True, drop=np.float32(0.1))
    spoiled = [table.assign(dataset="svhn"), table.assign(keep=False), table.assign(drop=np.nan)]
    mixed = pd.concat([*spoiled, table]).astype({"drop": "float32"})
    pool = pool_of(mixed, where={"Dataset": "MNIST", "keep": "true", "drop": "1e-1"})
    assert contents(pool) == EXPECTED


def test_runs_are_compared_at_the_greatest_step_that_ten_reach():
    table = long_table([4] * 10 + [6] + [2] * 20)
    pool = pool_of(table.drop(index=1))
    assert pool.curves == [curve(run, 4) for run in range(1, 11)]
    assert [run.params for run in pool.runs] == [settings(run) for run in range(1, 11)]
    assert pool.notes[2:6] == [
        "Kept 10 of 31 runs, with steps 1 to 4.",
        "Left out for ending before step 4: 20.",
        "Left out for reporting at other steps than most: 1.",
        "Cut at step 4: 1.",
    ]


def test_rows_without_a_validation_value_are_not_reports():
    table = long_table()
    training = table.assign(accuracy=math.nan)
    mixed = pd.concat([training, table, training.assign(epoch=4)])
    assert contents(pool_of(mixed)) == EXPECTED


@pytest.mark.parametrize("text", ["[Infinity, 0.5, null]", "[inf, 0.5, nan]", "[inf 0.5 nan]"])
def test_a_diverged_curve_is_kept(text):
    table = list_table()
    table.loc[0, "accuracy"] = text
    np.testing.assert_array_equal(pool_of(table).curves[0], [math.inf, 0.5, math.nan])


def test_an_empty_last_value_is_the_worst_result():
    table = long_table()
    table.loc[2, "accuracy"] = math.nan
    assert list(Task(pool_of(table)).results[:3]) == [0.31, 0.31, 0.32]


@pytest.mark.parametrize(
    ("column", "first", "others", "expected"),
    [
        ("duration_s", [2, 5, 6], [1, 2, 3], 6),
        ("duration_s", [2, 5, 1], [1, 2, 3], 6),
        ("duration_s", [2, 3, 1], [2, 1, 2], 6),
        ("duration_s", [6, 6, 6], [3, 3, 3], 6),
        ("epoch_time", [2, 2, 2], [3, 3, 3], 6),
        ("duration_s", [2, 5, -1], [1, 2, 3], None),
    ],
    ids=["running", "resumed", "per step", "total", "per step by name", "negative"],
)
def test_seconds_count_from_the_start(column, first, others, expected):
    table = long_table().assign(**{column: first + others * (N_RUNS - 1)})
    assert pool_of(table).runs[0].seconds == expected


def test_lists_of_steps_and_seconds():
    table = list_table().assign(step="[0, 5, 10]", seconds="[1, 2, 4]")
    run = pool_of(table).runs[0]
    assert (list(run.curve), run.seconds) == ([0, 5, 10], 4)


def test_costs_are_seconds_only_if_every_run_has_them():
    table = list_table().assign(seconds=np.arange(1.0, N_RUNS + 1))
    assert list(pool_of(table).costs) == list(table.seconds)
    assert "counted in epochs" not in " ".join(pool_of(table).notes)
    table.loc[3, "seconds"] = math.nan
    assert list(pool_of(table).costs) == [3] * N_RUNS
    assert "1 of 12 runs have no time, so costs are counted in epochs" in str(pool_of(table).notes)


def test_a_run_that_is_cut_costs_its_part():
    table = long_table([4] * 10 + [8]).assign(seconds=80)
    assert list(pool_of(table).costs) == [80] * 10 + [40]


def test_epochs_that_were_searched_keep_their_lengths():
    lengths = [2, 4, 6] * 4
    table = long_table(lengths).assign(epochs=np.repeat(lengths, lengths))
    pool = pool_of(table, params=["lr", "epochs"])
    assert [len(curve) for curve in pool.curves] == lengths
    assert isinstance(task_of(pool), RaggedTask)
    assert type(task_of(pool_of(long_table()))) is Task


def test_a_studys_diverged_runs_are_replayed_and_its_other_failures_are_not():
    study = new_study()
    add_curves(study, [curve(run) for run in range(N_RUNS)])
    add_curves(study, [[0.1, 0.2, math.nan], [0.1]], state=optuna.trial.TrialState.FAIL)
    pool = read_pool(study)
    assert len(pool.runs) == N_RUNS + 1 and "Trials left out: 1 failed." in pool.notes


LONG = long_table()
UP = {"direction": "maximize"}


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (LONG.assign(task=LONG.optimizer), {}, "--where task=sgd"),
        (LONG.assign(epochs=np.where(LONG.run_id > 2, 50, 5)), {}, "--where epochs=50"),
        (LONG, {"where": {"optimizer": "lion"}}, "Choose from: sgd, adam"),
        (LONG, {"where": {"data": "x"}}, "--where names 'data'"),
        (LONG[["epoch", "accuracy"]], {}, "--run"),
        (LONG.assign(state="FAIL"), {}, "at least 10 runs.*left out: 12 failed"),
        (pd.DataFrame({"epoch_id": [1, 2], "a": [3, 4], "b": [5, 6]}), {}, "rows of its own"),
        (pd.DataFrame({"epoch": [1, 2], "a": [3, 4]}), {"value": "a", **UP}, "rows of its own"),
        (LONG.drop(columns="epoch"), {}, "--step"),
        (LONG.drop(columns="accuracy"), {}, "--value"),
        (LONG, {"seconds": "t"}, "--seconds names 't'"),
        (LONG, {"run": "epoch", "step": "epoch"}, "Two flags name one column"),
        (LONG.rename(columns={"accuracy": "value"}), {}, "more of 'value' is better.*--direction"),
        (LONG, {"params": ["accuracy"]}, "--params names 'accuracy'"),
        (pd.concat([LONG, LONG.tail(1)]), {}, "several values for run 11 at epoch 3"),
        (LONG.assign(epoch=LONG.epoch / 2), {}, "run 0 has 0.5 in epoch.*--step"),
        (LONG.assign(epoch=LONG.epoch - 2), {}, "'epoch' has -1"),
        (LONG.assign(epoch=LONG.epoch.shift()), {}, "run 0 has an empty cell in epoch"),
        (LONG.assign(run_id=LONG.run_id.shift()), {}, "empty in 1 of 36 rows.*--run"),
        (LONG.assign(accuracy="oom"), {}, "has 'oom'.*--value"),
        (LONG.assign(accuracy=math.nan), {}, "no values.*--value"),
        (LONG.head(9), {}, "at least 10 runs.*has 3"),
        (list_table().assign(accuracy="[0.1 ... 0.3]"), {}, r"Row 1 has '\[0.1 ... 0.3\]'"),
        (list_table().assign(seconds="[1, 2]"), {}, "3 numbers in accuracy but 2 in seconds"),
        (list_table(), {"step": "lr"}, "--step lr must hold lists"),
    ],
)
def test_errors_name_the_cause_and_the_flag(table, options, message):
    with pytest.raises(ValueError, match=message):
        pool_of(table, **options)
