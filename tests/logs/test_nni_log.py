"""The reader of NNI's logs, on what real experiments leave too rarely to wait for."""

import json
import math
import subprocess
import sys

import optuna
import pandas as pd
import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from nas_surrogate.logs.nni_log import is_nni_log, read_nni_log, started_at
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.nni import GatedTuner, SurrogateAssessor
from tests.nni.conftest import experiment as experiment
from tests.nni_databases import Database
from tests.nni_searches import SPACE, Listed, follow, reported, sized
from tests.studies import EPOCHS, SMALL, rising


def test_only_a_trial_that_succeeded_has_a_result(tmp_path):
    database = Database(tmp_path, assessor={"classArgs": {"optimize_mode": "minimize"}})
    nested = {"layer": {"_name": "conv", "size": 3}, "skip": None}
    database.trial("a", 0, nested, [0.5, math.nan, "oops", 0.2], {"default": 0.2, "accuracy": 0.9})
    for number, end in enumerate(["USER_CANCELED", "EARLY_STOPPED", "FAILED", None], 1):
        database.trial(str(end), number, {}, [0.1], end=end)
    database.trial("silent", 5, {})
    database.insert("TrialJobEvent", trialJobId="", event="IMPORT_DATA", data="[]")
    before = database.path.read_bytes()

    log = read_nni_log(tmp_path)
    states = ["complete", "pruned", "pruned", "failed", "running", "failed"]
    assert [trial.state for trial in log.trials] == states
    assert [trial.results for trial in log.trials] == [{"default": 0.2}] + [{}] * 5
    first = log.trials[0]
    assert (first.params, first.attrs) == ({"layer": "conv", "layer.size": 3}, {"accuracy": 0.9})
    assert list(first.curve) == [1, 2, 4] and math.isnan(first.curve[2]) and first.seconds == 2.5
    assert (log.name, log.objectives) == ("abc", {"default": "minimize"})
    assert database.path.read_bytes() == before and len(list(tmp_path.rglob("*.*"))) == 1


def test_the_times_of_reports_tell_start_up_from_training(tmp_path):
    database, nested = Database(tmp_path), {"optimizer": {"_name": "sgd"}, "skip": None}
    database.trial("a", 0, nested)
    for step, ms in enumerate([3000, 3200, 3400]):
        cells = {"timestamp": ms, "type": "PERIODICAL", "sequence": step, "data": '"0.5"'}
        database.insert("MetricData", trialJobId="a", parameterId=0, **cells)
    [trial] = read_nni_log(tmp_path).trials
    assert (trial.started, trial.seconds, trial.elapsed) == (1, 2.5, {1: 2, 2: 2.2, 3: 2.4})
    assert trial.nested_params == nested
    assert (started_at(database.path, "a"), started_at(database.path, "b")) == (1, None)


def test_trials_that_took_each_others_parameters_get_them_back(tmp_path):
    database = Database(tmp_path)
    # The ids start again at a resume. The last trial failed before it could say what it had.
    trials = [(0, 1), (1, 2), (2, 0), (3, 3), (1, 2), (2, None)]
    for index, (number, got) in enumerate(trials):
        database.trial(f"t{index}", number, {"x": index}, [] if got is None else [0.5], got=got)
    assert [trial.params["x"] for trial in read_nni_log(tmp_path).trials] == [1, 2, 0, 3, 5, 4]


def test_a_resumed_trial_keeps_only_its_second_curve(tmp_path):
    database = Database(tmp_path)
    database.trial("a", 0, {"x": 1}, [0.1, 0.2, 0.3], end=None)
    database.trial("a", 0, {"x": 1}, [0.4], end="USER_CANCELED")
    [trial] = read_nni_log(database.path).trials
    assert (trial.state, trial.curve) == ("pruned", {1: 0.4})


def test_a_trial_that_we_stopped_is_pruned_however_it_exited(experiment, still_clock):
    database, assessor = Database(experiment), SurrogateAssessor(max_steps=EPOCHS, mode="fast")
    follow(assessor, "leader", rising(0.9))
    for number, end in enumerate(["SUCCEEDED", "FAILED"]):
        metrics = reported(rising(0.2 - number / 10), {"x": number}, SMALL)
        metrics = metrics[: follow(assessor, end, metrics)]
        database.trial(end, number, {"x": number}, metrics, metrics[-1], end)
    log = read_nni_log(experiment)
    assert [(t.state, t.results, t.features["true_macs"]) for t in log.trials] == [
        ("pruned", {}, 1000)
    ] * 2
    assert log.objectives == {"default": "maximize"}


def test_a_trial_has_the_number_the_decision_and_the_distributions_that_we_stored(experiment):
    database = Database(experiment)
    proposals = [{"x": 0.5, "width": width, "kernel": [1, 3]} for width in (90, 10)]
    tuner = GatedTuner(Listed(proposals), sized, None, {"max_params": 300})
    tuner.update_search_space(SPACE | {"kernel": {"_type": "choice", "_value": [[1, 3], [3, 1]]}})
    database.trial("a", 0, tuner.generate_parameters(0), final=0.5)
    trained, refused = read_nni_log(experiment).trials
    assert (trained.number, trained.record.gate, trained.params) == (1, "passed", proposals[1])
    assert refused.number == 0 and refused.decision.startswith("infeasible: 900 parameters")
    ranges = {"x": FloatDistribution(0, 1), "width": IntDistribution(1, 100)}
    assert trained.distributions == refused.distributions == ranges
    database.trial("not ours", 1, {"x": 0.1}, final=0.1)
    assert [trial.number for trial in read_nni_log(experiment).trials] == [0, 1, 2]


def test_a_database_is_read_without_pandas(tmp_path):
    Database(tmp_path).trial("a", 0, {"x": 1}, final=0.5)
    program = (
        "import pathlib, sys; from nas_surrogate.logs.nni_log import read_nni_log;"
        "print(len(read_nni_log(pathlib.Path(sys.argv[1])).trials), 'pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"1 False"


def test_a_csv_export_keeps_a_metrics_keys_out_of_the_parameters(tmp_path):
    [metric] = reported([{"default": 0.5, "loss": 2.0}], {"sizes": [3, 5]}, SMALL)
    path = tmp_path / "export.csv"
    header = "loss;Trial Job Id;sizes;default;nas_surrogate"
    path.write_text(f"{header}\n2,0;a;[3, 5];0,5;{metric['nas_surrogate']}\n3,0;;;;\n")
    [trial] = read_logs(path)[0].trials
    assert trial.features["nn_total_params"] == 1000
    assert (trial.params, trial.results, trial.attrs) == (
        {"sizes": [3, 5]},
        {"default": 0.5},
        {"loss": 2},
    )


def test_a_long_curve_in_a_csv_export_is_read_without_its_final_result(tmp_path):
    path = tmp_path / "export.csv"
    path.write_text(
        f'trialJobId,x,reward,intermediate\na,1,0.5,"{[0.123456789] * 20_000 + [0.5]}"\n'
    )
    [log] = read_logs(path)
    assert list(log.trials[0].curve.values()) == [0.123456789] * 20_000
    assert "only the survivors" in log.notes[0]


def test_an_architecture_searchs_export_gives_the_sample(tmp_path):
    model = {"__instance_type__": "path:Space", "status": "frozen", "sample": {"cell/0": "conv"}}
    path = tmp_path / "export.json"
    path.write_text(json.dumps([{"parameter": model, "value": "0.5", "trialJobId": "a"}]))
    assert read_logs(path)[0].trials[0].params == {"cell/0": "conv"}


def test_other_logs_are_not_taken_for_nnis_and_bad_ones_are_named(tmp_path):
    optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db")
    (tmp_path / "runs.csv").write_text("trial,accuracy\n1,0.5\n")
    others = [tmp_path, tmp_path / "study.db", tmp_path / "runs.csv", tmp_path / "missing"]
    assert not any(map(is_nni_log, others))
    with pytest.raises(ValueError, match="holds no NNI experiment"):
        read_logs(tmp_path)
    path = Database(tmp_path).path
    path.write_bytes(path.read_bytes()[:200])
    assert is_nni_log(path)
    with pytest.raises(ValueError, match="Cannot read an NNI experiment"):
        read_nni_log(path)


def test_an_export_is_told_by_its_columns_in_any_form_of_table(tmp_path):
    table = pd.DataFrame({"x": [1, 2], "reward": [0.5, 0.7], "trialJobId": ["a", "b"]})
    table = table.assign(intermediate=["[0.1, 0.4, 0.5]", "[0.2, 0.6, 0.7]"])
    table.to_excel(tmp_path / "export.xlsx", index=False)
    table.to_csv(tmp_path / "export.csv.gz", index=False)
    for log in read_logs([table, *tmp_path.iterdir()]):
        assert (log.trials[1].params, log.trials[1].curve) == ({"x": 2}, {1: 0.2, 2: 0.6})
    table[["x", "trialJobId"]].assign(loss=[3, 4]).to_csv(tmp_path / "own.csv")
    assert read_logs(tmp_path / "own.csv")[0].trials[1].results == {"loss": 4}
