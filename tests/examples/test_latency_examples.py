import importlib.util
import re
import runpy
import sys
from pathlib import Path

import optuna
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, "--samples", "5", "--epochs", "2", *words])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    verbosity = optuna.logging.get_verbosity()
    yield run
    optuna.logging.set_verbosity(verbosity)


def test_the_limited_search_trains_a_winner_and_measures_it(run):
    output = run("latency_limit.py", "--trials", "2", "--max-ms", "1000")
    assert float(re.search(r"with accuracy (\S+)", output)[1]) > 0.3
    assert re.search(r"Measured: \S+ ms .*against a limit of 1e\+03 ms", output)


def test_the_pareto_front_rises_with_latency_and_is_plotted(run):
    lines = run("latency_pareto.py", "--trials", "4").splitlines()[1:-1]
    accuracies = [float(line.split()[0]) for line in lines]
    assert accuracies and accuracies == sorted(accuracies)
    with Image.open("latency-pareto.png") as image:
        assert image.format == "PNG"


def test_openvino_times_the_samples_and_a_model_fits(monkeypatch, capsys):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs openvino")
    monkeypatch.setattr(sys, "argv", ["openvino_timer.py", "--samples", "5", "--trials", "12"])
    runpy.run_path(str(EXAMPLES / "openvino_timer.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"OpenVINO timed \d+ of 12 candidates", output)
    assert re.search(r"within \S+ ms has [1-9][\d,]+ parameters", output)
    assert sys.modules["openvino_telemetry"] is None
