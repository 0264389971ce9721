"""Whatever a user stored with the first release opens, whole, and its searches go on."""

import json
import lzma
import pickle
import shutil

import numpy as np
import optuna
import pytest

import nas_surrogate as ns
from nas_surrogate.optuna import explain, gate
from tests import release_1
from tests.nni_searches import SPACE, Listed, run_trials, sized
from tests.release_1 import FOLDER, SHAPE, cnn


def unpacked(name):
    return lzma.decompress((FOLDER / f"{name}.xz").read_bytes())


def check_resumes(study, limits, callbacks=()):
    before = explain(study)
    assert len(before) == 40
    assert {"passed", "rejected", "stopped", "infeasible"} <= set(before["decision"])
    study.optimize(lambda t: release_1.objective(t, limits), n_trials=20, callbacks=callbacks)
    after = explain(study)
    assert list(after["reason"][:40]) == list(before["reason"])
    assert "stopped" in set(after["decision"][40:])
    assert not after["reason"].str.contains("could not").any()


@pytest.mark.filterwarnings("ignore:.*was made on", "error::RuntimeWarning")
def test_a_pickled_study_resumes_with_its_pruner_limits_and_callbacks():
    stored = pickle.loads(unpacked("study.pickle"))
    study, limits, (callback, constraints_func) = map(stored.get, ("study", "limits", "callbacks"))
    for option in ("max_steps=10", "max_reject_rate=0.6", "'batch': 64"):
        assert option in repr(study.pruner)
    assert [repr(p).split("'")[1] for p in stored["pruners"]] == ["cifar-10", "lemur-formula"]
    assert limits[0] == ns.SizeConstraint(max_params=13_000)
    assert repr(limits[2]) == "LatencyConstraint(max_ms=10000.0, device='sm-f926b-cpu')"
    assert len(constraints_func(study.best_trial)) == 3
    check_resumes(study, [limits[0], limits[2]], [callback])
    trial = optuna.create_study().ask()
    assert gate(trial, cnn(2), SHAPE, constraints=limits, prune_infeasible=False).ms > 0
    assert repr(pickle.loads(pickle.dumps(study)).pruner) == repr(study.pruner)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sqlite_study_resumes(tmp_path):
    (tmp_path / "study.db").write_bytes(unpacked("study.db"))
    study = optuna.load_study(
        study_name="released",
        storage=f"sqlite:///{tmp_path}/study.db",
        sampler=optuna.samplers.RandomSampler(1),
        pruner=ns.optuna.SurrogatePruner(max_steps=10),
    )
    check_resumes(study, [ns.SizeConstraint(max_params=13_000)])


@pytest.mark.filterwarnings("ignore")
def test_pickled_surrogates_predict_and_save_as_they_did(tmp_path):
    stored = pickle.loads(unpacked("surrogates.pickle"))
    for surrogate, expected in zip(stored["surrogates"], stored["predictions"], strict=True):
        surrogate.save(tmp_path / "again.json")
        for one in (surrogate, ns.load(tmp_path / "again.json")):
            np.testing.assert_allclose(one.predict(release_1.table_for(one)), expected, rtol=1e-6)
    assert stored["features"].columns()["true_macs"] == 36 * 4 * 27 + 144 * 10
    assert stored["measurement"].ms > 0 and stored["measurement"].settings.threads == 1
    assert ns.dataset_surrogate(stored["description"]).kind == "dataset"


def test_cached_measures_are_found(tmp_path, monkeypatch):
    shutil.copytree(FOLDER / "measures", tmp_path / "measures")
    monkeypatch.setenv("NAS_SURROGATE_CACHE", str(tmp_path))
    description = ns.describe_dataset(release_1.images())
    assert description.is_cached
    assert (
        description.measures == pickle.loads(unpacked("surrogates.pickle"))["description"].measures
    )


def test_a_calibration_goes_on_from_its_progress(tmp_path):
    progress = json.loads((FOLDER / "progress.json").read_text())
    # As if it was this machine's, and with figures that no fresh timing could give.
    progress.update(settings={}, ms=dict.fromkeys(progress["ms"], 500.0))
    (tmp_path / "p.json").write_text(json.dumps(progress))
    profile = ns.calibrate_device(map(cnn, range(2, 40, 5)), SHAPE, resume=tmp_path / "p.json")
    assert profile.predict_ms(ns.extract_features(cnn(12), SHAPE)) > 100


def check_nni_goes_on(tuner, assessor, caplog):
    trials = run_trials(tuner, range(8, 14), lambda parameters: parameters["x"], assessor)
    assert len(trials) == 6 and all(trial["width"] <= 80 for trial in trials)
    assert "could not" not in caplog.text


def test_pickled_nni_classes_go_on(caplog):
    stored = pickle.loads(unpacked("nni.pickle"))
    check_nni_goes_on(stored["tuner"], stored["assessor"], caplog)
    surrogate_gate, limits = stored["links"]
    assert "max_reject_rate=0.7" in surrogate_gate.extra_repr()
    assert "max_params=800" in limits.extra_repr()


def test_an_nni_checkpoint_resumes(tmp_path, monkeypatch, caplog):
    from nas_surrogate import nni as ours

    texts = json.loads(unpacked("nni-checkpoint.json"))
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = ours.explain(tmp_path)
    assert len(before) == len(texts) and "COMPLETE" in set(before["state"])
    monkeypatch.setenv("NNI_CHECKPOINT_DIRECTORY", str(tmp_path / "checkpoint"))
    proposals = [{"x": n / 100, "width": 100 - n} for n in range(100)]
    tuner = ours.GatedTuner(Listed(proposals), sized, None, [ns.SizeConstraint(max_params=800)])
    assessor = ours.SurrogateAssessor(max_steps=10)
    tuner.update_search_space(SPACE)
    check_nni_goes_on(tuner, assessor, caplog)
    assert list(ours.explain(tmp_path)["reason"][: len(before)]) == list(before["reason"])
