"""Whatever was new to store in the second release opens, whole, and its searches go on."""

import json
import lzma
import pickle

import optuna
import pytest

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, explain, gate
from tests import release_2
from tests.release_1 import SHAPE, cnn
from tests.release_2 import FOLDER, MAX_WIDTH

pytestmark = pytest.mark.filterwarnings("error:nas-surrogate could not", "ignore:.*was made on")


def unpacked(name):
    return lzma.decompress((FOLDER / f"{name}.xz").read_bytes())


def test_a_pickled_study_resumes_with_its_sampler_history_limits_and_mode():
    stored = pickle.loads(unpacked("study.pickle"))
    study, limits = stored["study"], stored["limits"]
    for option in ("max_steps=10", "mode='fast'", "n_warmup_steps=1", "'batch': 64"):
        assert option in repr(study.pruner)
    assert "align='report', history=['earlier']" in repr(stored["pruners"][0])
    assert limits[0] == release_2.SIZE and limits[1].ram_factor == 1.5
    before = explain(study)
    assert len(before) == 20 and {"passed", "stopped"} <= set(before["decision"])

    study.optimize(lambda trial: release_2.objective(trial, limits), n_trials=10)
    after = explain(study)
    assert list(after["reason"][:20]) == list(before["reason"])
    assert max(trial.params["width"] for trial in study.trials[20:]) <= MAX_WIDTH
    assert "stopped" in set(after["decision"][20:])
    assert after["reason"][20:].str.contains("'earlier'").any()
    assert repr(pickle.loads(pickle.dumps(study)).pruner) == repr(study.pruner)


def test_a_refit_keeps_its_searches_and_guides_a_new_one(tmp_path):
    surrogate = ns.load(FOLDER / "refit.json")
    surrogate.save(tmp_path / "again.json")
    files = (FOLDER / "refit.json", tmp_path / "again.json")
    old, new = (json.loads(path.read_text()) for path in files)
    assert new["searches"] == old["searches"] and len(old["searches"]["earlier"]) == 40
    study = optuna.create_study(
        direction="maximize",
        sampler=SurrogateSampler(seed=0),
        pruner=SurrogatePruner(surrogate, max_steps=10),
    )
    study.optimize(release_2.objective, n_trials=12)
    assert explain(study)["reason"].str.contains("'earlier'").any()


def test_stored_measurements_still_decide_and_are_not_made_again(tmp_path):
    timed = []

    def timer(model, example):
        timed.append(model[0].out_channels)
        return release_2.time_on_board(model, example)

    (tmp_path / "study.db").write_bytes(unpacked("measured.db"))
    study = optuna.load_study(study_name="measured", storage=f"sqlite:///{tmp_path}/study.db")
    assert "ns_measured_2" in study.user_attrs
    tighter = ns.LatencyConstraint(0.25, FOLDER / "board.json", timer=timer)
    for options in ({}, {"build_model": release_2.build, "input_shape": SHAPE}):
        winner = best_trial(study, tighter, **options)
        assert winner.number == 2 and "measured 0.2 ms" in winner.user_attrs["ns_decision"]
    limit = ns.LatencyConstraint(0.301, FOLDER / "board.json", timer=timer)
    assert "measured 0.3 ms" in gate(study.ask(), cnn(20), SHAPE, constraints=limit).reason
    assert not timed


def test_a_pickled_tuner_goes_on_with_its_assessor(caplog):
    from nas_surrogate.nni import explain
    from tests.nni_searches import run_trials

    stored = pickle.loads(unpacked("nni.pickle"))
    tuner, assessor = stored["tuner"], stored["assessor"]
    before = explain(tuner)
    assert len(before) == 8 and {"COMPLETE", "PRUNED"} == set(before["state"])
    trials = run_trials(tuner, range(8, 14), lambda parameters: parameters["x"], assessor)
    after = explain(assessor)
    assert len(after) == 14 and list(after["reason"][:8]) == list(before["reason"])
    assert all(trial["width"] <= 80 for trial in trials) and "could not" not in caplog.text
    assert "mode='fast'" in stored["gate"].extra_repr()
