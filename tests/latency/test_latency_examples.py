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
