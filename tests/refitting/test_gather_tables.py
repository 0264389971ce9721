import numpy as np
import pandas as pd
import pytest

from nas_surrogate.refitting.gather import gather

N = 40
RANDOM = np.random.default_rng(0)
TRIALS = pd.DataFrame(
    {
        "lr": RANDOM.uniform(0.001, 0.1, N).round(6),
        "units": RANDOM.integers(8, 512, N),
        "accuracy": RANDOM.uniform(0.5, 0.9, N).round(4),
    }
)
NOISE = RANDOM.uniform(1, 2, N)
CURVES = pd.DataFrame(
    {"run": run, "epoch": epoch, **trial, "accuracy": trial["accuracy"] * epoch / 3}
    for run, trial in enumerate(TRIALS.to_dict("records"))
    for epoch in (1, 2, 3)
)


def said(rows):
    return " ".join([*rows.notes, *rows.warnings])


def contents(rows):
    return [column.tolist() for column in (*rows.inputs.values(), rows.target, rows.is_final)]


@pytest.mark.parametrize(
    "save",
    [
        lambda table, path: table.to_csv(path),
        lambda table, path: table.rename(columns=str.upper).to_csv(path, sep=";", decimal=","),
        lambda table, path: table.to_csv(path, sep="\t", encoding="utf-8-sig"),
        lambda table, path: table.to_json(path, orient="records", lines=True),
        lambda table, path: table.to_parquet(path),
    ],
    ids=["csv", "semicolons", "tabs", "jsonl", "parquet"],
)
def test_every_form_gives_the_same_rows(tmp_path, save):
    table = CURVES.round(6)
    save(table, tmp_path / "log")
    assert contents(gather(tmp_path / "log")) == contents(gather(table))


def test_mappings_and_records_are_tables_too():
    expected = contents(gather(TRIALS))
    assert contents(gather({**TRIALS.to_dict("list"), "workers": 4})) == expected
    assert contents(gather(TRIALS.to_dict("records"))) == expected
    with pytest.raises(ValueError, match="equally long"):
        gather({"x": [1, 2], "loss": [1]})


@pytest.mark.parametrize(
    "name",
    [
        *("lambda", "N", "S", "E", "beta", "conv.k", "batch size", "Größe", "epochs", "step"),
        *("lora_rank", "loss_scale", "val_split", "final_lr", "time_steps", "last_channels"),
        *("iou_t", "score_thresh", "loss_alpha", "feature_map", "init_std"),
    ],
)
def test_settings_keep_their_names(name):
    assert list(gather(TRIALS.assign(**{name: NOISE})).inputs) == ["lr", "units", name]


@pytest.mark.parametrize(
    ("name", "cells", "why"),
    [
        ("trial_id", range(N), "identifiers"),
        ("Unnamed: 0", range(N), "identifiers"),
        ("#", range(N), "identifiers"),
        ("iteration", range(N), "identifiers"),
        ("notes", ["rerun", None] * 20, "identifiers"),
        ("when", pd.date_range("2024-01-01", periods=N), "outcomes or times"),
        ("on", ["2024-01-31", "2024/2/1 10:00:00+05:30"] * 20, "outcomes or times"),
        (
            "on",
            ["31.01.2024", "1/31/2024", "31 Jan 2024", "Jan 31, 2024"] * 10,
            "outcomes or times",
        ),
        ("ts", 1.7e9 + NOISE, "outcomes or times"),
        ("start_time", NOISE, "outcomes or times"),
        ("duration_s", NOISE, "outcomes or times"),
        ("train_loss", NOISE, "outcomes or times"),
        ("latency_ms", NOISE, "outcomes or times"),
        ("trainacc", NOISE, "outcomes or times"),
        ("precision", NOISE / 2, "outcomes or times"),
        ("ranking", TRIALS.accuracy.rank(), "outcomes or times"),
        ("best_epoch", NOISE, "outcomes or times"),
        ("wrong", (100 - 100 * TRIALS.accuracy).round(1), "repeating accuracy"),
        ("recipe", [f"r{i}" for i in range(N)], "too many different values"),
        ("workers", 4, "constant"),
        ("hidden", TRIALS.units, "the same as another column"),
    ],
)
def test_what_is_left_out_is_said(name, cells, why):
    rows = gather(TRIALS.assign(**{name: cells}))
    assert list(rows.inputs) == ["lr", "units"]
    assert f"{why}: {name}" in said(rows)


def test_an_input_that_explains_everything_stays():
    rows = gather({"f0": NOISE, "f1": TRIALS.lr, "x": TRIALS.accuracy, "y": TRIALS.accuracy})
    assert (rows.target_name, list(rows.inputs), rows.warnings) == ("y", ["f0", "f1", "x"], [])
    table = {"a": NOISE, "b": np.exp(TRIALS.accuracy), "y": TRIALS.accuracy}
    assert "b follows y almost exactly" in gather(table).warnings[0]
    assert not gather({"params.a": NOISE, "params.b": table["b"], "y": table["y"]}).warnings
    assert list(gather({"a": NOISE, "y": NOISE}).inputs) == ["a"]


@pytest.mark.parametrize("table", [TRIALS, CURVES], ids=["results", "curves"])
def test_an_estimate_or_a_copy_of_the_target_stays_only_if_named(table):
    estimate = TRIALS.accuracy + np.tile([0.0015, -0.0015], N // 2)
    n_reports = len(table) // N
    table = table.assign(
        proxy=np.repeat(estimate.to_numpy(), n_reports),
        twin=np.repeat(TRIALS.accuracy.round(3).to_numpy(), n_reports),
    )
    rows = gather(table)
    assert rows.inputs.keys() - {"epoch"} == {"lr", "units"}
    assert "they nearly give accuracy: proxy" in rows.warnings[0]
    rows = gather(table, features=["proxy", "twin"])
    assert (list(rows.inputs), rows.warnings) == (["proxy", "twin"], [])


def test_a_score_under_an_unknown_name_is_pointed_out_and_bits_of_precision_stay():
    other = 2 * TRIALS.accuracy - 1 + np.tile([0.02, -0.02], N // 2)
    rows = gather(TRIALS.assign(kappa=other, precision=[16, 32] * 20))
    assert list(rows.inputs) == ["lr", "units", "kappa", "precision"]
    assert "kappa follows accuracy" in rows.warnings[0] and "--features" in rows.warnings[0]


def test_features_are_taken_as_given():
    assert list(gather(TRIALS.assign(seed=NOISE), features=["seed", "LR"]).inputs) == ["seed", "lr"]
    rows = gather(CURVES, features="lr")
    assert (list(rows.inputs), rows.epoch, len(rows)) == (["lr"], None, N)
    assert len(gather(CURVES, features=["lr", "epoch"])) == 3 * N


def test_flags_and_categories():
    table = TRIALS.assign(bn=[True, False] * 20, act=["relu", "gelu", "silu", "relu"] * 10)
    rows = gather(table.assign(batch=pd.Categorical([64, 32] * 20)))
    first = {name: column[:2].tolist() for name, column in list(rows.inputs.items())[2:]}
    assert first == {
        **{"bn": [1, 0], "act=gelu": [0, 1], "act=relu": [1, 0], "act=silu": [0, 0]},
        "batch": [64, 32],
    }
    for other in ("SGD", "sgd.", "\N{FULLWIDTH LATIN SMALL LETTER S}gd"):
        rows = gather(TRIALS.assign(opt=["sgd", other, "adam", "sgd"] * 10))
        assert list(rows.inputs)[2:] == ["opt=adam"] and f"'{other}' is read as 'sgd'" in said(rows)
    assert "net=1024-16-8" in gather(TRIALS.assign(net=["1024-16-8", "2048-16-8"] * 20)).inputs


def test_few_gaps_in_a_count_drop_rows_and_those_in_a_parameter_are_filled():
    table = TRIALS.assign(decay=[1e-4, np.nan, 1e-2, np.nan] * 10, shift=[-1, None, 3, 3] * 10)
    table["macs"] = [np.nan, *NOISE[1:]]
    table.loc[5, "lr"], table.loc[2, "accuracy"] = np.nan, np.inf
    rows = gather(table)
    assert rows.counts == {
        "rows dropped for having no finite accuracy": 1,
        "rows dropped for having no macs": 1,
    }
    assert (rows.inputs["decay"][0], rows.inputs["shift"][0]) == (pytest.approx(1e-3), 1)
    assert np.isnan(rows.context["decay"][0])


def test_a_device_is_not_lost_for_lacking_a_column():
    table = TRIALS.assign(device=["old"] * 3 + ["new"] * 37, macs=[np.nan] * 3 + [*NOISE[3:]])
    assert gather(table, group="device").group.tolist() == table.device.tolist()


def test_a_word_among_numbers_is_named():
    table = TRIALS.astype({"lr": str})
    table.loc[3, "lr"] = "tbd"
    stray, left_out = gather(table).warnings
    assert "'tbd'" in stray and "in row 4" in stray and "lr is left out" in left_out
    with pytest.raises(ValueError, match="'lr' has 'tbd'"):
        gather(table, features=["lr"])


@pytest.mark.parametrize(
    "table",
    [
        CURVES,
        CURVES.drop(columns="run"),
        CURVES.drop(columns="run").assign(grad_norm=np.arange(3 * N) ** 0.5),
        CURVES.assign(grad_norm=np.arange(3 * N) ** 0.5),
        CURVES.assign(peak=CURVES.groupby("run").accuracy.transform("max")),
        CURVES.assign(run=range(3 * N)),
        TRIALS.assign(accuracy=[[a / 3, a * 2 / 3, a] for a in TRIALS.accuracy]),
    ],
    ids=["ids", "no ids", "measured without ids", "measured", "peak", "row ids", "lists"],
)
def test_the_rows_of_a_curve_are_one_run(table):
    rows = gather(table)
    assert list(rows.inputs) == ["lr", "units", "epoch"]
    assert rows.run.tolist() == CURVES.run.tolist()
    assert rows.is_final.tolist() == [False, False, True] * N


def test_ids_that_start_again_do_not_cost_the_inputs():
    rows = gather(CURVES.assign(run=CURVES.run % 20))
    assert (list(rows.inputs), rows.is_final.sum()) == (["lr", "units", "epoch"], N)


def test_short_curves_without_a_state_are_pointed_out():
    assert "Curves end between epochs 2 and 3" in said(gather(CURVES[:-1]))


@pytest.mark.parametrize(
    ("name", "own"), [("Epoch", [0, 1, 2]), ("step", [100, 200, 300]), ("epoch", [0.5, 1, 1.5])]
)
def test_a_tables_epoch_keeps_its_name_and_values(name, own):
    rows = gather(CURVES.drop(columns="epoch").assign(**{name: own * N}))
    assert (rows.epoch_name, rows.inputs[name].tolist()) == (name, own * N)
    assert rows.epoch.tolist() == rows.context["epoch"].tolist() == [1, 2, 3] * N


STATES = ["SUCCEEDED", "Early stopped", "failed", "running"] * 10


@pytest.mark.parametrize(
    "columns",
    [
        {"status": STATES},
        {"outcome": STATES},
        {"is_pruned": [False, True, True, True] * 10},
        {"pruned": ["No", "yes", "yes", "YES"] * 10},
        {"success": [1, 0, 0, 0] * 10},
    ],
)
def test_only_complete_rows_are_kept_without_an_epoch(columns):
    rows = gather(TRIALS.assign(**columns))
    assert rows.target.tolist() == TRIALS.accuracy[::4].tolist()
    assert rows.counts["complete trials"] == 10
    assert "Survivor bias" in rows.warnings[0] and list(rows.inputs) == ["lr", "units"]


def test_a_flag_that_may_mean_pruned_or_converged_is_pointed_out():
    rows = gather(TRIALS.assign(early_stopped=[False, True] * 20))
    assert len(rows) == N and "rename that column to pruned" in rows.warnings[0]


def test_a_pruned_row_counts_at_its_epoch():
    rows = gather(TRIALS.assign(state=STATES, epoch=[9, 2, 1, 1] * 10))
    assert (rows.epoch.tolist(), rows.is_final.tolist()) == ([9, 2] * 10, [True, False] * 10)
    rows = gather(CURVES.assign(state=np.repeat(STATES, 3)))
    assert (len(rows), rows.is_final.sum(), rows.counts["failed trials"]) == (3 * N, 10, 10)


def test_unknown_states_are_never_final_unless_all_are():
    assert len(gather(TRIALS.assign(state=["done", "lost"] * 20))) == 20
    assert "not known states" in gather(TRIALS.assign(state=[1, 2] * 20)).warnings[0]


def test_repeats_architectures_and_families():
    table = pd.concat([TRIALS, TRIALS.assign(accuracy=NOISE)], ignore_index=True)
    rows = gather(table.assign(id=range(2 * N)))
    assert (rows.run.tolist(), rows.architecture) == ([*range(N)] * 2, None)
    rows = gather(TRIALS.assign(model=[f"m{i // 2}" for i in range(N)], family=["a", None] * 20))
    assert rows.architecture.tolist() == [i // 2 for i in range(N)]
    assert (list(rows.inputs), rows.family[:2].tolist()) == (["lr", "units"], ["a", "unknown"])
    assert gather(TRIALS.assign(macs=[1, 2] * 20)).architecture.tolist() == [0, 1] * 20


def test_groups():
    table = TRIALS.assign(device=["a", "b"] * 20, chip=["x", "y"] * 20, unit=["cpu"] * N)
    assert 'group="device"' in gather(table).warnings[0]
    rows = gather(table, group=["Device", "unit"])
    assert (rows.group_name, rows.group[:2].tolist()) == ("device, unit", ["a, cpu", "b, cpu"])
    assert (list(rows.inputs), rows.warnings) == (["lr", "units"], [])


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        *(("Val Loss", "minimize"), ("top1_error", "minimize"), ("mAP@50 score", "maximize")),
        *(("mAP", "maximize"), ("metrics/mAP50(B)", "maximize"), ("neg_log_loss", "maximize")),
        *(("negMSE", "maximize"), ("neg_log_likelihood", "minimize"), ("mIoU", "maximize")),
    ],
)
def test_the_name_tells_the_target_and_its_direction(name, direction):
    others = {"loss": ["l1", "l2"] * 20, "iou_t": NOISE, "acc_std": NOISE}
    rows = gather(TRIALS.rename(columns={"accuracy": name}).assign(**others))
    assert (rows.target_name, rows.direction, rows.is_latency) == (name, direction, False)


@pytest.mark.parametrize(
    ("column", "name", "ms"),
    [
        ("latency", "latency", 2),
        ("ms", "ms", 2),
        ("Time (ms)", "Time (ms)", 2),
        ("latency_s", "latency_ms", 2000),
        ("Latency [µs]", "Latency_ms", 0.002),
        ("latency_ns_mean", "latency_mean_ms", 2e-6),
    ],
)
def test_latency_is_in_ms_and_has_no_epoch(column, name, ms):
    rows = gather({"macs": [1, 2, 3], "epoch": [1, 2, 3], column: [2, 4, 0]})
    assert (rows.target_name, rows.is_latency, rows.direction) == (name, True, "minimize")
    assert (rows.target.tolist(), rows.epoch, list(rows.inputs)) == ([ms, 2 * ms], None, ["macs"])
    assert "not positive in 1 of 3" in rows.warnings[0]


def test_context_has_the_names_that_shipped_surrogates_read():
    table = {"GMACs": [1.5, 2], "param_count": [1.25, 3], "img_size": [32, 64], "ms": [1, 2]}
    table |= {"precision": ["FP32", "int8"], "width": [0.5, 1], "Learning Rate": [0.1, 0.2]}
    table |= {"optimizer": ["AdamW", "sgd"]}
    first = {name: column[0] for name, column in gather(table).context.items()}
    expected = {"true_macs": 1.5e9, "nn_flops": 3e9, "nn_total_params": 1.25e6, "lr": 0.1}
    assert (
        first.items() >= {**expected, "height": 32, "width": 32, "fp32": 1, "adaptive": 1}.items()
    )


def test_sources_are_pooled_unless_their_scales_differ():
    first, second = TRIALS[:20], TRIALS[20:].rename(columns={"lr": "LR"})
    assert contents(gather([first, second])) == contents(gather(TRIALS))
    assert 'group="source"' in said(gather([first, second.assign(accuracy=second.accuracy - 0.4)]))
    percent = second.assign(accuracy=100 * second.accuracy)
    with pytest.raises(ValueError, match="different scales"):
        gather([first, percent])
    assert set(gather([first, percent], group="source").group) == {"table 1", "table 2"}
    assert (
        "percentages" in gather(pd.concat([first, percent.rename(columns=str.lower)])).warnings[0]
    )


def test_carried_trials_keep_a_parameter_that_their_source_spells_otherwise():
    searches = gather([TRIALS[:20], TRIALS[20:].rename(columns={"lr": "LR"})]).searches
    kept = {name: set(trials[0]["params"]) for name, trials in searches.items()}
    assert kept == {"table 1": {"lr", "units"}, "table 2": {"LR", "units"}}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            TRIALS.drop(columns="accuracy"),
            {},
            "which value is the result.*--target.*out of: lr, units",
        ),
        ({"macs": [1, 2], "mean": [1, 2], "std_ms": [1, 2]}, {}, "--target"),
        ({"macs": [1, 2], "mean": [1, 2], "throughput_per_ms": [1, 2]}, {}, "--target"),
        ({"macs": [1, 2], "images_per_ms": [1, 2], "iou_t": [1, 2]}, {}, "--target"),
        (TRIALS, {"target": "f1"}, "target names 'f1'.*lr, units, accuracy"),
        (TRIALS, {"features": ["depth"]}, "features names 'depth'"),
        (TRIALS, {"features": ["lr,units"]}, "with no commas"),
        (TRIALS, {"features": ["accuracy"]}, "is the target"),
        (TRIALS, {"features": []}, "features is empty"),
        (TRIALS, {"group": "dataset"}, "group names 'dataset'"),
        (TRIALS, {"family": "kind"}, "family names 'kind'"),
        (TRIALS, {"direction": "up"}, "direction must be.*'up'"),
        (TRIALS.assign(accuracy=np.nan), {}, "No row.*no finite accuracy: 40"),
        (TRIALS.assign(accuracy="oom"), {"target": "accuracy"}, "has 'oom'"),
        (TRIALS.astype({"accuracy": str}), {}, "That is text.*to_numeric"),
        (TRIALS.assign(state="pruned"), {}, "No row.*pruned trials: 40"),
        (TRIALS.assign(task=None), {"group": "task"}, "No row.*no task: 40"),
        (CURVES.assign(epoch=CURVES.epoch - 2), {}, "'epoch' has -1"),
        ({"macs": [1, 2], "latency_cycles": [1, 2]}, {}, "is in cycles"),
        ({"macs": [1, 2], "latency": [-1, -2]}, {}, "must be a positive time"),
        ([TRIALS, {"x": [1], "loss": [1]}], {}, "different directions"),
        ([TRIALS, {"x": [1], "ms": [1]}], {"direction": "minimize"}, "latency cannot be pooled"),
        ([], {}, "empty"),
    ],
)
def test_refusals_name_the_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        gather(source, **options)
