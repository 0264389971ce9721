"""Real experiments, with NNI's manager, its dispatcher and its trial processes."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import nas_surrogate as ns
from nas_surrogate.latency import measure, timing
from nas_surrogate.logs.nni_log import is_nni_log, read_nni_log
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.nni import GatedTuner, SurrogateAssessor, SurrogateTuner, explain
from tests.nni_experiments import ROOT, load_algorithms, run_confined

COMPUTED = Path(__file__).with_name("computed")
DEVICE = ROOT / "tests" / "fixtures" / "device-v1.json"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """After three trials, two at a time, a stop during the fourth, a resume and the exports."""
    home = tmp_path_factory.mktemp("computed")
    code = shutil.copytree(COMPUTED, home / "code")
    shutil.copy(DEVICE, code / "device.json")
    run_confined(["python", code / "drive.py", "run_and_resume", code / "experiment.yml"], home)
    return home


def test_the_tuner_and_the_assessor_work_together_and_resume(home):
    folder = home / "nni-experiments" / "computed"
    table = explain(folder).query("state != 'RUNNING'")  # NNI asks for more than it runs.
    rows = list(table.itertuples())
    # Batch starts again after a resume, so it was the tuner's record that kept it from repeating
    # 90 and 13. It does repeat 14, which had no result yet, and which NNI also runs again.
    assert [(row.parameters["width"], row.decision, row.state, row.steps) for row in rows] == [
        (11, "passed", "COMPLETE", 6),
        (90, "infeasible", "PRUNED", 0),
        (12, "passed", "COMPLETE", 6),
        (13, "stopped", "PRUNED", rows[3].steps),
        (14, "passed", "COMPLETE", 6),
        (14, "passed", "COMPLETE", 6),
        (15, "stopped", "PRUNED", rows[6].steps),
    ]
    assert rows[1].reason == "900 parameters, over the limit of 300."
    assert "nas-surrogate could not" not in (folder / "log" / "dispatcher.log").read_text()

    log = read_nni_log(folder)
    assert log.objectives == {"default": "minimize"}
    assert len(log.trials) == len(rows)
    for trial in log.trials:
        [row] = [row for row in rows if row.trial_id == trial.name] or rows[1:2]
        assert trial.features["nn_total_params"] == row.params == 10 * trial.params["width"]
        assert trial.state == row.state.lower() and trial.is_feasible == (row.params <= 300)
        assert all(0 < value - trial.params["floor"] < 0.4 for value in trial.curve.values())
        assert len(trial.curve) == row.steps


@pytest.mark.parametrize("name", ["results.json", "curves.json", "results.csv", "curves.csv"])
def test_an_export_holds_the_databases_complete_trials(home, name):
    database = home / "nni-experiments" / "computed" / "db" / "nni.sqlite"
    assert is_nni_log(database)
    stored = {t.name: t for t in read_nni_log(database).trials if t.state == "complete"}
    exported = read_logs(home / name)[0].trials
    assert {trial.name for trial in exported} == stored.keys() != set()
    rerun = next(trial.name for trial in stored.values() if trial.params["width"] == 14)
    for trial in exported:
        assert trial.results == stored[trial.name].results
        curve = list(stored[trial.name].curve.values()) if "curves" in name else []
        # NNI exports both runs of a trial that it ran again as one curve.
        assert trial.curve == dict(enumerate(curve[:2] * (trial.name == rerun) + curve, 1))
        # NNI may export a trial under the parameters of the one that started beside it.
        assert trial.params in [t.params for t in read_nni_log(database).trials]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("assessor", ["nas_surrogate.nni.SurrogateAssessor", "Medianstop"])
def test_our_tuner_keeps_an_experiment_within_a_latency_limit(tmp_path, monkeypatch, assessor):
    code = shutil.copytree(COMPUTED, tmp_path / "code")
    shutil.copy(DEVICE, code / "device.json")
    config = yaml.safe_load((code / "proposed.yml").read_text())
    if assessor == "Medianstop":
        config["assessor"] = {"name": assessor}
    (code / "proposed.yml").write_text(yaml.dump(config))
    run_confined(["python", code / "drive.py", "run", code / "proposed.yml", 6], tmp_path)

    folder = tmp_path / "nni-experiments" / "computed"
    assert "nas-surrogate could not" not in (folder / "log" / "dispatcher.log").read_text()
    monkeypatch.syspath_prepend(code)
    monkeypatch.setitem(sys.modules, "trial", None)
    del sys.modules["trial"]
    build_model = runpy.run_path(str(code / "shapes.py"))["build_model"]

    def ms(width):
        features = ns.extract_features(build_model({"width": width}), (1, 8, 8))
        return ns.load(DEVICE).predict_ms(features)

    [limit] = config["tuner"]["classArgs"]["constraints"]
    trials = [trial for trial in read_nni_log(folder).trials if trial.curve]
    assert len(trials) == 6 and {trial.state for trial in trials} == {"complete", "pruned"}
    assert max(ms(trial.params["width"]) for trial in trials) <= limit["max_ms"] < ms(40)
    rows = explain(folder).set_index("trial_id")
    for trial in trials:
        row = rows.loc[trial.name]
        assert row["ms"] == pytest.approx(ms(trial.params["width"])) and row["steps"] > 0
        assert row["state"].lower() in (trial.state, "running")  # The last end may come too late.


def test_the_registered_config_runs_under_nnictl(tmp_path):
    code = shutil.copytree(ROOT / "integrations" / "nni", tmp_path / "code")
    config = code / "registered.yml"
    config.write_text(config.read_text().replace("maxTrialNumber: 20", "maxTrialNumber: 1"))
    run_confined(["python", COMPUTED / "drive.py", "with_nnictl", config], tmp_path)
    trials = read_nni_log(tmp_path / "nni-experiments" / "_latest").trials
    [trained] = [trial for trial in trials if trial.curve]
    assert trained.state == "complete" and len(trained.curve) == 8
    assert trained.features["true_macs"] <= 300_000 and 0 < trained.results["default"] <= 1


@pytest.mark.parametrize(
    ("name", "kind"), [("experiment.yml", SurrogateTuner), ("gated.yml", GatedTuner)]
)
def test_the_configs_that_name_our_classes_load_through_nni(monkeypatch, name, kind):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "trial", None)
    del sys.modules["trial"]
    tuner, assessor = load_algorithms(ROOT / "integrations" / "nni" / name).values()
    assert isinstance(tuner, kind) and isinstance(assessor, SurrogateAssessor)
    tuner.generate_multiple_parameters(range(5))
    assert explain(tuner).query("decision == 'passed'")["params"].max() <= 20_000


def test_a_nas_experiment_trains_under_nnis_manager(tmp_path):
    words = ["--manager", "--trials", "1", "--epochs", "2", "--samples", "1", "--max-ms", "1000"]
    example = ROOT / "examples" / "nni_latency.py"
    command = ["python", COMPUTED / "drive.py", "script", example, *words, "--device", DEVICE]
    output = run_confined(command, tmp_path)
    folder = Path(re.search(r", in (\S+)", output)[1])
    [trial] = [trial for trial in read_nni_log(folder).trials if trial.state == "complete"]
    [row] = explain(folder).query("state == 'COMPLETE'").itertuples()
    assert (folder / "db" / "nni.sqlite").is_file()
    assert trial.params == row.parameters and trial.features["nn_total_params"] == row.params
    assert trial.results == {"default": row.value} and len(trial.curve) == row.steps == 2
    assert f"with accuracy {row.value:.3f}" in output


@pytest.fixture
def _steady_clock(monkeypatch):
    """ONNX Runtime runs each model, but the time that this takes follows from the model's size."""
    load = measure.export_and_load

    def load_and_run(subject, *arguments, **options):
        load(subject, *arguments, **options)()
        return lambda: 0.01 + sum(p.numel() for p in subject.model.parameters()) / 1e6

    monkeypatch.setattr(measure, "export_and_load", load_and_run)
    monkeypatch.setattr(timing, "_time_round", lambda run, _: timing.Round(run(), 0.01, 0.01, 9, 1))
    monkeypatch.setattr(timing.pace, "sample", lambda: 1.0)
    monkeypatch.setattr(timing.pace, "_history", [])


@pytest.mark.usefixtures("_steady_clock")
@pytest.mark.filterwarnings("ignore")
def test_the_example_trains_a_winner_that_meets_its_limit_and_refits(monkeypatch, capsys, tmp_path):
    words = ["--samples", "5", "--trials", "11", "--epochs", "3", "--refit", "1"]
    monkeypatch.setattr(sys, "argv", ["nni_latency.py", *words, "--folder", str(tmp_path)])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "nni_latency.py"), run_name="__main__")
    output = capsys.readouterr().out
    measured, limit = re.search(r"Measured: (\S+) ms.* limit of (\S+) ms", output).groups()
    assert float(measured) <= float(limit) and "'infeasible'" in output
    assert float(re.search(r"with accuracy (\S+)", output)[1]) > 0.7
    assert "Refitted: " in output
