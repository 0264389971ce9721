import importlib.util
import re
import sys

import pytest

from tests.scripts import figure, run


def test_the_limited_search_trains_a_winner_and_measures_it(tmp_path):
    words = ["--samples", "5", "--epochs", "2", "--trials", "2", "--max-ms", "1000"]
    output = run("latency_limit.py", *words, cwd=tmp_path)
    assert figure("with accuracy", output) > 0.3
    assert re.search(r"Measured: \S+ ms .*against a limit of 1e\+03 ms", output)


def test_the_pareto_front_rises_with_latency_and_is_drawn(tmp_path):
    words = ["--samples", "5", "--epochs", "4", "--trials", "12", "--max-ms", "1000"]
    output = run("latency_pareto.py", *words, cwd=tmp_path)
    accuracies = [float(line.split()[0]) for line in output.splitlines()[1:-1]]
    assert accuracies and accuracies == sorted(accuracies)
    assert figure("Pruned", output) > 0
    assert "<svg" in (tmp_path / "latency-pareto.html").read_text(encoding="utf-8")


def test_openvino_times_the_samples_and_a_model_fits(tmp_path):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs openvino")
    output = run("openvino_timer.py", "--samples", "5", "--trials", "12", cwd=tmp_path)
    assert re.search(r"OpenVINO timed \d+ of 12 candidates", output)
    assert re.search(r"within \S+ ms has [1-9][\d,]+ parameters", output)
    assert sys.modules["openvino_telemetry"] is None
