import numpy as np
import optuna
import pandas as pd
import pytest

from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.refitting.gather import gather
from nas_surrogate.replay.reading import read_pool

N = 12
LONG = pd.DataFrame(
    {"run": f"r{run}", "epoch": epoch, "lr": (run + 1) / 100, "val_acc": (run * 5 % N + epoch) / 20}
    for run in range(N)
    for epoch in (1, 2, 3)
)
CURVES = LONG.groupby("run", sort=False).val_acc.agg(list).tolist()
PARAMS = [{"lr": (run + 1) / 100} for run in range(N)]
KEYED = LONG.assign(train_loss=1.0).melt(["run", "epoch", "lr"], var_name="key")


def export():
    study = optuna.create_study(direction="maximize")
    study.set_metric_names(["val_acc"])
    for params, curve in zip(PARAMS, CURVES, strict=True):
        study.add_trial(
            optuna.trial.create_trial(
                value=curve[-1],
                params=params,
                distributions={"lr": optuna.distributions.FloatDistribution(0, 1)},
                intermediate_values=dict(enumerate(curve, 1)),
            )
        )
    return study.trials_dataframe(("number", "value", "params", "intermediate_values", "state"))


LAYOUTS = {
    "long": lambda: LONG,
    "current_epoch": lambda: LONG.rename(columns={"epoch": "current_epoch"}),
    "no names": lambda: LONG.drop(columns="run"),
    "names that start again": lambda: LONG.assign(run=LONG.index // 3 % 6, seed=LONG.index // 18),
    "rows of training": lambda: pd.concat([LONG, LONG.assign(val_acc=np.nan, loss=1.0)]),
    "lists": lambda: pd.DataFrame(PARAMS).assign(val_acc=CURVES),
    "nested": lambda: pd.DataFrame({"params": PARAMS, "val_acc": CURVES, "workers": range(N)}),
    "keys and values": lambda: KEYED,
    "export": export,
}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_history_refit_and_replay_read_the_same_runs(layout):
    table = LAYOUTS[layout]()
    [log] = read_logs(table)
    assert (log.objectives, log.is_direction_recorded) == ({"val_acc": "maximize"}, False)
    assert [(t.number, t.state, t.params) for t in log.trials] == [
        (number, "complete", params) for number, params in enumerate(PARAMS)
    ]
    assert [trial.curve for trial in log.trials] == [dict(enumerate(c, 1)) for c in CURVES]
    assert [trial.results for trial in log.trials] == [{"val_acc": c[-1]} for c in CURVES]
    pool = read_pool(table)
    assert ([run.params for run in pool.runs], pool.curves) == (PARAMS, CURVES)
    rows = gather(table)
    assert rows.target.reshape(N, 3).tolist() == CURVES
    assert (list(rows.inputs), rows.is_final.sum()) == (["lr", rows.epoch_name], N)


def test_all_three_agree_on_how_runs_ended():
    states = np.repeat(["FAILED", "pruned", *["COMPLETE"] * (N - 2)], 3)
    table = LONG.assign(state=np.where(LONG.epoch < 3, "running", states))
    table.loc[2, "val_acc"] = 0.99
    trials = read_logs(table)[0].trials
    assert [(t.state, bool(t.results), len(t.curve)) for t in trials[:3]] == [
        *(("failed", False, 3), ("pruned", False, 3), ("complete", True, 3))
    ]
    pool = read_pool(table)
    assert pool.curves == CURVES[2:]
    assert "Trials left out: 1 failed, 1 pruned." in pool.notes
    assert gather(table).counts == {"complete trials": 10, "failed trials": 1, "pruned trials": 1}


def test_a_row_per_trial_gives_results_features_and_times():
    table = {"id": [7, 8], "lr": [0.1, None], "params": 5, "macs": 9, "seconds": 3, "loss": [2, 1]}
    first, second = read_logs(table)[0].trials
    assert (first.name, first.params, first.curve, first.seconds) == ("7", {"lr": 0.1}, {}, 3)
    assert (first.results, first.features) == ({"loss": 2}, {"nn_total_params": 5, "true_macs": 9})
    assert second.params == {}


def test_a_run_without_a_curve_is_counted():
    table = LAYOUTS["lists"]().assign(val_acc=[[], *CURVES[1:]])
    assert read_logs(table)[0].trials[0].state == "failed"
    assert "Trials left out: 1 failed." in read_pool(table).notes
    assert gather(table).counts == {"rows dropped for having no finite val_acc": 1}


def test_a_storage_gives_all_its_studies_and_a_list_all_its_sources():
    storage = optuna.storages.InMemoryStorage()
    for name in ("first", "second"):
        optuna.create_study(storage=storage, study_name=name)
    logs = read_logs([storage, LONG, LONG])
    assert [log.name for log in logs] == ["first", "second", "table 1", "table 2"]
    with pytest.raises(ValueError, match=r"a table of 1 rows: .*Call it accuracy.*out of: a, b"):
        read_logs([LONG, pd.DataFrame({"a": [1], "b": [2]})])


def test_a_key_is_chosen_by_name_and_the_others_are_listed():
    assert (
        "rows whose key is val_acc are read, and not those of train_loss" in gather(KEYED).notes[0]
    )
    rows = gather(KEYED, target="train_loss")
    assert (set(rows.target), rows.target_name, rows.direction) == ({1}, "train_loss", "minimize")
    assert read_pool(KEYED, columns=ColumnChoice(where={"key": "val_acc"})).curves == CURVES
    with pytest.raises(ValueError, match=r"--target.*out of: val_acc, train_loss"):
        gather(KEYED, target="value")
    with pytest.raises(ValueError, match="--value names 'f1', but the column key has val_acc, tr"):
        read_pool(KEYED, columns=ColumnChoice(value="f1"))


def test_a_column_per_run():
    columns = {f"run{i} - loss{end}": c for i, c in enumerate(CURVES) for end in ("", "__MIN")}
    pool = read_pool(pd.DataFrame({"epoch_id": [0, 1, 2], **columns}))
    assert (pool.direction, pool.curves) == ("minimize", CURVES)


def test_the_notes_on_a_file_reach_the_user(tmp_path):
    LONG.assign(note="café").to_csv(path := tmp_path / "runs.csv", encoding="cp1252")
    for notes in (gather(path).notes, read_pool(path).notes):
        assert "runs.csv: It is not UTF-8, and is read as Windows-1252." in notes


@pytest.mark.parametrize(
    ("name", "sign", "direction", "is_doubted"),
    [
        ("neg_log_loss", -1, "maximize", False),
        ("neg_loss", 1, "maximize", True),
        ("loss", -1, "minimize", True),
        ("loss", 1, "minimize", False),
    ],
)
def test_a_loss_whose_sign_belies_its_name_is_pointed_out(name, sign, direction, is_doubted):
    table = LONG.drop(columns="val_acc").assign(**{name: sign * LONG.val_acc})
    rows, pool = gather(table), read_pool(table)
    assert rows.direction == pool.direction == direction
    assert ["--direction" in " ".join(x) for x in (rows.warnings, pool.notes)] == [is_doubted] * 2
    assert not gather(table, direction=direction).warnings
