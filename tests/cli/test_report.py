import json
import lzma
import math
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest

from nas_surrogate.cli.main import main
from nas_surrogate.cli.output import to_json
from nas_surrogate.optuna import report
from tests.studies import new_study, objective, rising

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def facts_of(capsys):
    def facts_of(*words):
        assert main(["report", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return facts_of


def test_a_running_study_gives_the_same_facts_as_in_python_and_is_unchanged(facts_of, capsys):
    study = new_study(storage="sqlite:///study.db")
    study.optimize(objective, n_trials=8)
    study.ask().report(0.1, 0)
    before = Path("study.db").read_bytes()
    facts = facts_of("study.db", "-o", "page.html")
    own = json.loads(to_json(report(study, "own.html")))
    assert facts == {**own, "source": facts["source"], "report": "page.html"}
    assert facts["best"]["winner"]["params"] == study.best_params
    assert Path("study.db").read_bytes() == before

    assert main(["report", "sqlite:///study.db"]) == 0
    out = capsys.readouterr().out
    assert out.startswith(" ".join(facts["saved"]["summary"][0].split()[:6]))
    assert f"\nTrial {study.best_trial.number} is the best" in out
    assert out.endswith("Wrote report.html.\n") and Path("report.html").exists()


def test_a_study_of_the_first_release_has_its_limits(facts_of):
    Path("old.db").write_bytes(lzma.decompress((FIXTURES / "release-1/study.db.xz").read_bytes()))
    facts = facts_of("old.db")
    study = optuna.load_study(study_name=None, storage="sqlite:///old.db")
    winner = facts["best"]["winner"]
    assert winner["trial"] == str(study.best_trial.number)
    limit = winner["costs"]["params"]["limit"]
    assert f"the limit of {limit:,.0f}" in winner["decision"]


def test_an_nni_experiment_and_its_lines_for_the_batch_tuner(facts_of, tmp_path):
    pytest.importorskip("nni")
    from nni.algorithms.hpo.batch_tuner import BatchTuner

    from tests.nni_databases import Database

    database = Database(tmp_path, tuner={"classArgs": {"optimize_mode": "maximize"}})
    cut = {"x": 0.9, "optimizer": {"_name": "adam", "beta": 0.8}, "widths": [8, 4]}
    cut |= {"schedule": {"_name": "flat"}, "head": {"units": 4}, "norm": None, "clip": math.inf}
    database.trial("aa", 0, {"x": 0.5}, rising(0.5), 0.5)
    database.trial("bb", 1, cut, rising(0.9)[:2], end="EARLY_STOPPED")
    database.trial("cc", 2, {"x": 0.1}, rising(0.1)[:4], end=None)
    facts = facts_of(tmp_path)
    assert facts["n_trials"] == {"finished": 1, "stopped": 1, "running": 1}
    assert facts["best"]["winner"]["trial"] == "aa" and facts["saved"]["avoided"] == {"stopped": 8}

    config, tuner = SimpleNamespace(), BatchTuner()
    exec(facts["lost"]["code"], {"config": config})
    tuner.update_search_space(config.search_space)
    assert config.tuner.name == "Batch" and tuner.generate_parameters(0) == cut
    assert config.max_trial_number == 1


@pytest.mark.parametrize("has_store", [False, True])
def test_nnis_lines_take_a_text_that_cannot_vary_from_the_space(facts_of, tmp_path, has_store):
    pytest.importorskip("nni")
    from nni.experiment import ExperimentConfig

    from nas_surrogate.logs.nni_store import StoredProposal, write_trial
    from nas_surrogate.nni._space import SearchSpace
    from tests.nni_databases import Database

    def choice(*options):
        return {"_type": "choice", "_value": list(options)}

    adam = {"_name": "adam", "key": choice("secret_3")} if has_store else {"_name": "adam"}
    space = {"token": choice("secret_1"), "login": choice({"password": "secret_2", "port": 80})}
    space |= {"act": choice("relu", "gelu"), "optimizer": choice({"_name": "sgd"}, adam)}
    fixed = {"token": "secret_1", "login": {"password": "secret_2", "port": 80}}
    best = {**fixed, "act": "relu", "optimizer": {"_name": "sgd"}}
    cut = {**fixed, "act": "gelu", "optimizer": {"_name": "adam"}}
    cut["optimizer"] |= {"key": "secret_3"} if has_store else {}
    database = Database(tmp_path, tuner={"classArgs": {"optimize_mode": "maximize"}})
    database.trial("aa", 0, best, rising(0.5), 0.5)
    database.trial("bb", 1, cut, rising(0.9)[:2], end="EARLY_STOPPED")
    for number, parameters in enumerate([best, cut] * has_store):
        stored = StoredProposal(number=number, parameters=parameters)
        stored.distributions = SearchSpace(space).distributions_of(parameters)
        write_trial(tmp_path / "checkpoint" / "nas-surrogate", stored)
    facts = facts_of(tmp_path)
    assert "secret_" not in str(facts) + Path("report.html").read_text("utf-8")
    assert facts["best"]["winner"]["params"]["act"] == "relu"

    Path("space.json").write_text(json.dumps(space))
    config = ExperimentConfig("local", search_space_file="space.json", trial_concurrency=1)
    config.trial_command, config.tuner.name = "true", "TPE"
    exec(facts["lost"]["code"], {"config": config})
    assert config.search_space["combine_params"]["_value"] == [cut]


def test_a_table_is_asked_for_its_direction(facts_of, capsys):
    Path("runs.csv").write_text("lr,params,macs,fit\n0.1,100,9,3\n0.2,200,7,1\n0.3,400,8,2\n")
    assert main(["report", "runs.csv", "--value", "fit"]) == 2
    assert "--direction" in capsys.readouterr().err
    winner = facts_of("runs.csv", "--value", "fit", "--direction", "minimize")["best"]["winner"]
    assert winner["params"] == {"lr": 0.2} and winner["costs"]["params"]["value"] == 200


def test_a_sorted_table_has_no_trend_and_its_constant_columns_stay_out(facts_of):
    rows = [f"{n * 7 % 20 + 1},hf_secret,{0.9 - n / 100}" for n in range(20)]
    Path("runs.csv").write_text("\n".join(["width,hub_token,accuracy", *rows]))
    facts = facts_of("runs.csv")
    assert facts["next"]["trend"] == "unknown" and "order is unknown" in str(facts["next"])
    assert "hf_secret" not in str(facts) + Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["study.db"], "--study"),
        (["study.db", "--study", "c"], "no study 'c'"),
        (["study.db", "--study", "a", "--direction", "maximize"], "Drop --direction"),
        (["sqlite:///study.db", "--study", "a", "-o", "study.db"], "one of the sources"),
        (["study.db", "--study", "a", "-o", "missing/a.html"], "missing/a.html"),
        (["none.db"], "none.db"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(capsys, words, message):
    storage = optuna.storages.RDBStorage("sqlite:///study.db")
    for name in "ab":
        optuna.create_study(storage=storage, study_name=name)
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["study.db"]
