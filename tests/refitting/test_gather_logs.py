import json
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.logs.nni_log import reported_id
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.storage import open_storage
from nas_surrogate.optuna import gate
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.observations import describe_counts
from tests.optuna.test_storage import postgres  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

NAMES = ["lambda", "N", "conv.k", "batch size"]


def objective(trial):
    """Of each five trials, one is pruned after two of its three epochs and one fails after one."""
    x = sum(trial.suggest_float(name, 0.01, 0.2) for name in NAMES)
    trial.suggest_categorical("optimizer", ["adam", "sgd"])
    gate(trial, Features(params=100 * (1 + trial.number % 4), macs=7000))
    trial.set_user_attr("test_acc", x / 2)
    for epoch in (1, 2, 3):
        trial.report(x * epoch / 3, 10 * epoch)
        if (trial.number % 5, epoch) == (3, 2):
            raise optuna.TrialPruned()
        if (trial.number % 5, epoch) == (4, 1):
            raise ZeroDivisionError
    return x


def run(objective, n_trials=10, seed=0, **options):
    options = options if "directions" in options else {"direction": "maximize", **options}
    sampler, pruner = optuna.samplers.RandomSampler(seed), optuna.pruners.NopPruner()
    study = optuna.create_study(sampler=sampler, pruner=pruner, **options)
    study.optimize(objective, n_trials, catch=ZeroDivisionError)
    return study


def stored(study, storage, name="search"):
    copy = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    copy.add_trials(study.trials)


@pytest.fixture(scope="module")
def study():
    return run(objective, study_name="search")


def finals(study):
    return [trial.value for trial in study.get_trials(states=[TrialState.COMPLETE])]


def contents(rows):
    return {name: column.tolist() for name, column in rows.inputs.items()}, rows.target.tolist()


def test_every_report_is_a_row_and_only_complete_trials_are_final(study):
    rows = gather(study)
    assert list(rows.inputs) == [*NAMES, "optimizer=adam", "nn_total_params", "epoch"]
    assert rows.epoch.tolist() == rows.inputs["epoch"].tolist() == ([1, 2, 3] * 3 + [1, 2, 1]) * 2
    assert rows.target[rows.is_final].tolist() == finals(study)
    assert (len(set(rows.run)), len(set(rows.architecture))) == (10, 4)
    assert rows.counts == {"complete trials": 6, "pruned trials": 2, "failed trials": 2}
    assert "Survivor bias: 2 pruned and 2 failed" in rows.warnings[0]
    assert rows.context["batch"].tolist() == rows.inputs["batch size"].tolist()
    assert set(rows.context["true_macs"]) == {7000}


def test_files_and_urls_give_the_same_rows_and_stay_unchanged(study, tmp_path):
    database, journal = tmp_path / "a b.db", tmp_path / "study.log"
    stored(study, f"sqlite:///{database}")
    stored(study, optuna.storages.JournalStorage(JournalFileBackend(str(journal))))
    logged, marked = shutil.copy(database, tmp_path / "wal.db"), tmp_path / "edited.log"
    with closing(sqlite3.connect(logged)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    marked.write_text(journal.read_text(), encoding="utf-8-sig", newline="\r\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    urls = f"sqlite:///{database}", f"sqlite:///file:{database}?mode=ro&uri=true"
    for source in (*urls, database, logged, journal, str(journal), marked):
        assert contents(gather(source)) == contents(gather(study))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_trials_that_are_still_in_a_write_ahead_log_are_read(study, tmp_path):
    with closing(sqlite3.connect(tmp_path / "live.db")) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("SELECT * FROM sqlite_master")  # From now on it keeps the log open.
        stored(study, f"sqlite:///{tmp_path / 'live.db'}")
        assert (tmp_path / "live.db-wal").stat().st_size
        assert contents(gather(tmp_path / "live.db")) == contents(gather(study))


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs a time zone that can be set")
@pytest.mark.parametrize("times", [("03-10 01:50", "03-10 03:10"), ("11-03 01:50", "11-03 01:10")])
def test_a_trial_that_ran_while_the_clocks_changed_has_its_true_duration(times):
    trial = optuna.trial.create_trial(value=1)
    trial.datetime_start, trial.datetime_complete = (
        datetime.fromisoformat(f"2024-{text}") for text in times
    )
    study = optuna.create_study()
    study.add_trial(trial)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
            time.tzset()
            assert read_study(study).trials[0].seconds == 20 * 60
    finally:
        time.tzset()


def test_postgresql_is_read_and_cannot_be_written(study, postgres):  # noqa: F811
    with pytest.raises(ValueError, match="Cannot read an Optuna study"):
        gather(postgres)
    stored(study, postgres)
    assert contents(gather(postgres)) == contents(gather(study))
    with pytest.raises(ValueError, match="read-only"), open_storage(postgres) as storage:
        optuna.create_study(storage=storage)


def test_another_database_is_refused_and_not_stamped(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (price)")
    before = (tmp_path / "shop.db").read_bytes()
    with pytest.raises(ValueError, match="Cannot read an Optuna study"):
        gather(tmp_path / "shop.db")
    assert (tmp_path / "shop.db").read_bytes() == before


def test_several_studies_need_a_choice(study):
    storage = optuna.storages.InMemoryStorage()
    stored(study, storage, "first")
    stored(run(objective, seed=1), storage, "second")
    with pytest.raises(ValueError, match=r"Choose a study.*first, second"):
        gather(storage)
    with pytest.raises(ValueError, match="no study 'third'"):
        gather(storage, study="third")
    assert contents(gather(storage, study="first")) == contents(gather(study))
    both = gather(storage, study=["first", "second"], group="source")
    assert both.group.tolist() == ["first"] * 24 + ["second"] * 24


@pytest.mark.parametrize("is_multi", [False, True])
@pytest.mark.parametrize("save", [None, "to_csv", "to_parquet"])
def test_an_export_has_no_epochs_so_pruned_values_are_dropped(study, tmp_path, is_multi, save):
    source = study.trials_dataframe(multi_index=is_multi)
    if save:
        getattr(source, save)(tmp_path / "export")
        source = tmp_path / "export"
    rows = gather(source)
    assert rows.target.tolist() == finals(study)
    assert rows.epoch is None
    assert set(rows.inputs) == {*NAMES, "optimizer=adam", "nn_total_params"}
    assert rows.counts == {"complete trials": 6, "pruned trials": 2, "failed trials": 2}
    assert "Dropped 2 of the pruned trials, for having no value at a known epoch." in rows.notes
    assert "so nothing is said of the good trials" in " ".join(rows.notes)


@pytest.mark.parametrize("more", [{}, {"number": [0, 1, 2], "state": "COMPLETE"}])
def test_a_plain_table_with_a_column_called_params_m_is_no_export(more):
    rows = gather({"params_m": [1, 2, 4], "lr": [3, 1, 2], "value": [0.3, 0.9, 0.5], **more})
    assert list(rows.inputs) == ["params_m", "lr"]


@pytest.mark.parametrize("target", [None, "accuracy"])
def test_an_export_whose_value_was_renamed_is_still_one(study, target):
    export = study.trials_dataframe()
    rows = gather(export.rename(columns={"value": "accuracy"}), target=target)
    assert (rows.target_name, contents(rows)) == ("accuracy", contents(gather(export)))


def test_an_export_without_states_warns_that_pruned_values_may_be_among_them(study):
    rows = gather(study.trials_dataframe(("number", "value", "params")))
    assert "has no column state" in rows.warnings[0]


def test_an_export_with_its_curves_equals_the_study(study):
    attrs = ("number", "value", "params", "user_attrs", "intermediate_values", "state")
    assert contents(gather(study.trials_dataframe(attrs))) == contents(gather(study))


def test_the_same_trials_twice_count_once(study, tmp_path):
    study.trials_dataframe().to_csv(tmp_path / "export.csv", float_format="%.9g")
    alone = gather(study)
    for sources in ([study, study], [tmp_path / "export.csv", study]):
        rows = gather(sources)
        assert (contents(rows), len(set(rows.run))) == (contents(alone), 10)
        assert rows.counts["rows dropped for repeating another source"] in (24, 6)


def test_values_without_curves_join_those_with(study):
    rows = gather([study, run(objective, seed=1).trials_dataframe()])
    assert rows.epoch[rows.is_final].tolist() == [3] * 12


def reporting(report, result):
    def objective(trial):
        x = trial.suggest_float("x", 0.6, 0.9)
        for step, value in enumerate([x - 0.3, x, x - 0.05]):
            trial.report(report(value), step)
        return result(x)

    return run(objective, 12)


def test_a_best_value_replaces_the_last_report():
    rows = gather(reporting(lambda value: value, lambda x: x))
    assert len(rows) == 36
    assert rows.target[2::3].tolist() == rows.inputs["x"][2::3].tolist()
    assert "not the last report" in " ".join(rows.notes)


@pytest.mark.parametrize("report", [lambda v: 1 - v, lambda v: 100 * v, lambda v: 1.45 - v])
def test_reports_of_another_quantity_are_not_mixed_in(report):
    study = reporting(report, lambda x: x)
    rows = gather(study)
    assert (rows.target.tolist(), rows.epoch) == (finals(study), None)
    assert "not the same quantity" in rows.warnings[0]


def test_made_up_values_of_infeasible_trials_are_dropped():
    def limited(trial):
        size = Features(params=trial.suggest_int("size", 1, 100), macs=1)
        limits = [SizeConstraint(max_params=50)]
        return 0.9 if gate(trial, size, constraints=limits, prune_infeasible=False).feasible else -1

    study = run(limited)
    for source in (study, study.trials_dataframe()):
        rows = gather(source)
        assert set(rows.target) == {0.9}
        assert rows.counts["infeasible trials"] == finals(study).count(-1) > 0


def test_each_trial_is_under_one_heading():
    def varied(trial):
        size = Features(params=trial.number, macs=1)
        limits = [SizeConstraint(max_params=4)]
        gate(trial, size, constraints=limits, prune_infeasible=trial.number < 8)
        if trial.number == 0:
            raise optuna.TrialPruned()
        return trial.suggest_float("x", 0, 1)

    rows = gather(run(varied))
    assert describe_counts(rows.counts) == "1 pruned trial, 4 complete trials, 5 infeasible trials."
    assert "Survivor bias: 1 pruned" in rows.warnings[0]
    assert "Dropped 2 of the infeasible trials' final values" in " ".join(rows.notes)


@pytest.mark.parametrize("attr", [{"constraints": [0.0, 1e-3]}, {"constraints:memory": 2.0}])
def test_the_users_own_constraints_count_too(attr, tmp_path):
    study = run(lambda trial: trial.suggest_float("x", 0, 1), 3)
    known = {"params": {"x": 0.5}, "distributions": study.trials[0].distributions}
    study.add_trial(optuna.trial.create_trial(value=-1, system_attrs=attr, **known))
    study.trials_dataframe().to_csv(tmp_path / "export.csv")
    for source in (study, tmp_path / "export.csv"):
        assert gather(source).target.tolist() == finals(study)[:3]


def test_an_attribute_can_be_the_target_of_complete_trials(study):
    for source, name in ((study, "test_acc"), (study.trials_dataframe(), "user_attrs_test_acc")):
        rows = gather(source, target=name)
        assert rows.target.tolist() == [value / 2 for value in finals(study)]
        assert rows.target_name == "test_acc"
    with pytest.raises(ValueError, match=r"target names 'f1'.*test_acc"):
        gather(study, target="f1")


def test_an_objective_is_chosen_by_name_or_place():
    def two(trial):
        x = trial.suggest_float("x", 0.1, 1)
        return x, 10 * x

    study = run(two, directions=["maximize", "minimize"])
    with pytest.raises(ValueError, match="out of: values_0, values_1"):
        gather(study)
    assert gather(study, target="values_1").direction == "minimize"
    study.set_metric_names(["accuracy", "latency_ms"])
    for source in (study, study.trials_dataframe()):
        assert gather(source).target_name == "accuracy"
        rows = gather(source, target="values_1")
        assert (rows.target_name, rows.is_latency, list(rows.inputs)) == ("latency_ms", True, ["x"])


def test_the_gates_latency_is_fitted_only_on_request_and_with_a_warning():
    def recorded(trial):
        x = trial.suggest_float("x", 1, 2)
        trial.set_user_attr("ns_record", json.dumps({"latency_ms": 3 * x, "version": 1}))
        return x

    study = run(recorded)
    assert list(gather(study).inputs) == ["x"]
    assert "prediction" in gather(study, target="latency_ms").warnings[0]


def test_conditional_parameters_and_one_called_value():
    def conditional(trial):
        if trial.number % 2:
            trial.suggest_float("momentum", 0.1, 0.9)
        trial.suggest_categorical("norm", [None, "batch", "layer"])
        return -trial.suggest_float("value", 0, 1)

    rows = gather(run(conditional, 20))
    assert len(rows) == 20
    assert rows.inputs["value"].tolist() == (-rows.target).tolist()
    given = rows.inputs["momentum"][1::2]
    assert set(rows.inputs["momentum"][::2]) == {np.sqrt(given.min() * given.max())}
    assert {"norm=batch", "norm=layer"} < rows.inputs.keys()


def test_a_parameter_that_few_trials_lack_costs_no_rows():
    def deep(trial):
        if trial.number:
            trial.suggest_int("n_units_2", 8, 64)
        return trial.suggest_float("x", 0, 1)

    study = run(deep, 20)
    plain = pd.DataFrame({**trial.params, "score": trial.value} for trial in study.trials)
    for source in (study, study.trials_dataframe(), plain):
        assert gather(source).target.tolist() == finals(study)


def test_a_choice_of_none_is_no_gap():
    def choosing(trial):
        x = trial.suggest_float("x", 0, 1)
        return x + (trial.suggest_categorical("norm", ["batch", None]) is None)

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for norm in [None] + ["batch"] * 19:
        study.enqueue_trial({"norm": norm})
    study.optimize(choosing, 20)
    assert gather(study).inputs["norm=batch"].tolist() == [0] + [1] * 19


def test_an_nni_export_whose_metric_has_several_keys(tmp_path):
    trials = [
        {"parameter": {"lr": i}, "value": {"default": i / 10, "loss": -i}, "trialJobId": f"t{i}"}
        for i in range(1, 5)
    ]
    (tmp_path / "export.json").write_text(json.dumps(trials))
    assert contents(gather(tmp_path / "export.json")) == (
        {"lr": [1, 2, 3, 4]},
        [0.1, 0.2, 0.3, 0.4],
    )
    assert gather(tmp_path / "export.json", target="loss").direction == "minimize"


def test_nni_trials_that_had_swapped_parameters_get_their_own_after_a_resume(tmp_path):
    path = tmp_path / "nni.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "create table ExperimentProfile (id, params);"
            "create table TrialJobEvent (timestamp, trialJobId, event, data);"
            "create table MetricData (timestamp, trialJobId, parameterId, type, sequence, data);"
        )
        for x, name in enumerate("ab"):
            form = json.dumps({"parameter_id": x, "parameters": {"x": x}})
            database.execute("insert into TrialJobEvent values (1, ?, 'RUNNING', ?)", (name, form))
            for got in (1 - x, x):
                metric = 2, name, got, "PERIODICAL", 0, str(got / 2)
                database.execute("insert into MetricData values (?, ?, ?, ?, ?, ?)", metric)
    assert contents(gather(path)) == ({"x": [0, 1]}, [0, 0.5])
    assert reported_id(path, "a") == 0


def test_refusals_name_the_cause(study, tmp_path):
    with pytest.raises(ValueError, match="no trials"):
        gather(optuna.create_study())
    with pytest.raises(ValueError, match=r"No row.*failed trials: 10"):
        gather(run(lambda trial: 1 / 0))
    with pytest.raises(ValueError, match="different directions"):
        gather([study, run(objective, direction="minimize")])
    with pytest.raises(ValueError, match="three slashes"):
        gather("sqlite://study.db")
    with pytest.raises(ValueError, match="holds no NNI experiment"):
        gather(tmp_path)
    with pytest.raises(ValueError, match="study 'x'"):
        gather(pd.DataFrame({"acc": [1]}), study="x")
    with pytest.raises(TypeError, match="got a ndarray"):
        gather(np.ones((3, 3)))
