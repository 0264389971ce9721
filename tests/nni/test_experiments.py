"""Real experiments, with NNI's manager, its dispatcher and its trial processes."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from nas_surrogate.nni import GatedTuner, SurrogateAssessor, explain
from nas_surrogate.refitting.sources.nni_log import is_nni_log, read_nni_log
from tests.nni_experiments import ROOT, load_algorithms, run_confined

COMPUTED = Path(__file__).with_name("computed")
DEVICE = ROOT / "tests" / "fixtures" / "device-v1.json"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """After four trials, two at a time, then a stop, a resume, a fifth trial and the exports."""
    home = tmp_path_factory.mktemp("computed")
    code = shutil.copytree(COMPUTED, home / "code")
    shutil.copy(DEVICE, code / "device.json")
    run_confined(["python", code / "drive.py", "run_and_resume", code / "experiment.yml"], home)
    return home


def test_the_tuner_and_the_assessor_work_together_and_resume(home):
    folder = home / "nni-experiments" / "computed"
    table = explain(folder).query("state != 'RUNNING'")  # NNI asks for more than it runs.
    by_width = {
        p["width"]: row for p, row in zip(table["parameters"], table.itertuples(), strict=True)
    }
    assert by_width[90].reason == "900 parameters, over the limit of 300."
    assert by_width[12].state == "COMPLETE" and by_width[12].steps == 6
    # Batch starts again after a resume, so it was the tuner's record that kept it from repeats.
    assert [parameters["width"] for parameters in table["parameters"]] == [11, 90, 12, 13, 14, 15]
    assert [by_width[width].decision for width in (13, 14, 15)] == ["stopped"] * 3
    assert "nas-surrogate could not" not in (folder / "log" / "dispatcher.log").read_text()

    log = read_nni_log(folder)
    assert log.objectives == {"default": "minimize"}
    for trial in log.trials:
        row = by_width[trial.params["width"]]
        assert trial.features["nn_total_params"] == row.params == 10 * trial.params["width"]
        assert trial.state == row.state.lower() and trial.is_feasible == (row.params <= 300)
        assert all(0 < value - trial.params["floor"] < 0.4 for value in trial.curve.values())
        assert trial.name == row.trial_id or not trial.is_feasible


@pytest.mark.parametrize("name", ["results.json", "curves.json", "results.csv", "curves.csv"])
def test_an_export_holds_the_databases_complete_trials(home, name):
    database = home / "nni-experiments" / "computed" / "db" / "nni.sqlite"
    assert is_nni_log(database) and is_nni_log(home / name)
    stored = {t.name: t for t in read_nni_log(database).trials if t.state == "complete"}
    exported = read_nni_log(home / name).trials
    assert {trial.name for trial in exported} == stored.keys() != set()
    for trial in exported:
        assert trial.results == stored[trial.name].results
        assert trial.curve == (stored[trial.name].curve if "curves" in name else {})
        # NNI may export a trial under the parameters of the one that started beside it.
        assert trial.params in [t.params for t in read_nni_log(database).trials]


def test_the_registered_config_runs_under_nnictl(tmp_path):
    code = shutil.copytree(ROOT / "integrations" / "nni", tmp_path / "code")
    config = code / "registered.yml"
    config.write_text(config.read_text().replace("maxTrialNumber: 20", "maxTrialNumber: 1"))
    run_confined(["python", COMPUTED / "drive.py", "with_nnictl", config], tmp_path)
    trials = read_nni_log(tmp_path / "nni-experiments" / "_latest").trials
    [trained] = [trial for trial in trials if trial.curve]
    assert trained.state == "complete" and len(trained.curve) == 8
    assert trained.features["true_macs"] <= 300_000 and 0 < trained.results["default"] <= 1


def test_the_config_that_names_our_classes_loads_through_nni(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "trial", None)
    del sys.modules["trial"]
    tuner, assessor = load_algorithms(ROOT / "integrations" / "nni" / "experiment.yml").values()
    assert isinstance(tuner, GatedTuner) and isinstance(assessor, SurrogateAssessor)
    tuner.generate_multiple_parameters(range(5))
    assert explain(tuner).query("decision == 'passed'")["params"].max() <= 20_000


def test_a_nas_experiment_trains_under_nnis_manager(tmp_path):
    words = ["--manager", "--trials", "1", "--epochs", "2", "--samples", "1", "--max-ms", "1000"]
    example = ROOT / "examples" / "nni_latency.py"
    output = run_confined(["python", example, *words, "--device", DEVICE], tmp_path)
    folder = Path(re.search(r", in (\S+)", output)[1])
    [trial] = [trial for trial in read_nni_log(folder).trials if trial.state == "complete"]
    [row] = explain(folder).query("state == 'COMPLETE'").itertuples()
    assert (folder / "db" / "nni.sqlite").is_file()
    assert trial.params == row.parameters and trial.features["nn_total_params"] == row.params
    assert trial.results == {"default": row.value} and len(trial.curve) == row.steps == 2
    assert f"with accuracy {row.value:.3f}" in output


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
