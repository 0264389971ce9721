import runpy
import sys

import nni
import pytest
from nni.nas.evaluator import FunctionalEvaluator

from nas_surrogate.nni import explain
from tests.manual import run_page
from tests.nni_experiments import ROOT, load_algorithms
from tests.nni_searches import in_trial

TRIAL = ROOT / "integrations" / "nni" / "trial.py"


def evaluate(model):
    size = sum(parameter.numel() for parameter in model.parameters())
    for epoch in (1, 2, 3):
        nni.report_intermediate_result(accuracy := size / (size + 3000 / epoch))
    nni.report_final_result(accuracy)


@pytest.mark.filterwarnings("ignore")
def test_every_snippet_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delitem(sys.modules, "trial", raising=False)

    def check_config(text):
        (tmp_path / "experiment.yml").write_text(text)
        tuner = load_algorithms(tmp_path / "experiment.yml")["tuner"]
        tuner.generate_parameters(0)
        assert explain(tuner)["params"].iloc[-1] <= 20_000

    with in_trial({"width": 4, "n_convs": 1, "lr": 0.1}) as sent:
        run_page(
            "docs/nni.md",
            tmp_path,
            names={
                "build_model": runpy.run_path(str(TRIAL))["build_model"],
                "train_one_epoch": lambda model, lr: 0.5,
                "model_space": runpy.run_path(str(ROOT / "examples/nni_digits.py"))[
                    "DigitsSpace"
                ](),
                "evaluator": FunctionalEvaluator(evaluate),
            },
            files={
                "trial.py": TRIAL.read_text(),
                "laptop.json": (ROOT / "tests/fixtures/device-v1.json").read_text(),
            },
            checks={"yaml": check_config},
            shorten={
                "Chain(Random()": "Chain(Random(seed=0)",
                "max_model_count = 20": "max_model_count = 12",
                "refit experiments/digits": "refit experiments/digits --time-budget 1",
                "replay experiments/digits": "replay experiments/digits --seeds 2",
            },
        )
    assert len(sent["PERIODICAL"]) == 8
    assert (explain(tmp_path / "experiments" / "digits")["state"] == "COMPLETE").sum() == 12
