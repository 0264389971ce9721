import argparse
import json

import pytest
from pytorch_lightning.loggers import CSVLogger

from nas_surrogate.logs.reading import read_logs


def train(folder, run, n_epochs):
    """Logs as Lightning's trainer does, with a rate monitor and a test at the end."""
    logger = CSVLogger(folder)
    extra = {"sizes": (8, run), "data": argparse.Namespace(workers=run), "out": folder / "a"}
    logger.log_hyperparams({"lr": 10.0 ** -(run % 6), **extra})
    for epoch in range(n_epochs):
        step = 100 * epoch
        logger.log_metrics({"lr-Adam": 0.1}, step)
        logger.log_metrics({"train_loss_step": 1.0, "epoch": epoch}, step + 49)
        logger.log_metrics({"val_acc": (run + epoch) / 20, "epoch": epoch}, step + 99)
        logger.log_metrics({"train_loss_epoch": 0.9, "epoch": epoch}, step + 99)
    logger.log_metrics({"test_acc": 0.5, "epoch": n_epochs}, 100 * n_epochs)
    logger.save()


def test_a_folder_of_lightnings_runs_is_a_search(tmp_path):
    for run in range(11):
        train(tmp_path, run, 2 if run == 10 else 3)
    for folder in (tmp_path, tmp_path / "lightning_logs"):
        [log] = read_logs(folder)
        assert (log.objectives, log.warnings) == ({"val_acc": "maximize"}, [])
        assert [trial.name.rpartition("_")[2] for trial in log.trials] == [*map(str, range(11))]
        assert log.trials[5].params == {"lr": 1e-5, "sizes": "[8, 5]", "data.workers": 5}
        assert log.trials[5].curve == {0: 0.25, 1: 0.3, 2: 0.35}
        assert log.trials[10].results == {"val_acc": 0.55}


def test_runs_may_spell_a_metric_or_a_number_in_different_ways(tmp_path):
    for run in range(3):
        train(tmp_path, run, 2)
    path = tmp_path / "lightning_logs" / "version_1" / "metrics.csv"
    path.write_text(path.read_text().replace("val_acc", "val/Acc"))
    path.with_name("hparams.yaml").write_text("lr: 1e-5")  # To PyYAML, that is text.
    _, second, third = read_logs(tmp_path)[0].trials
    assert (second.params, second.results) == ({"lr": 1e-5}, {"val_acc": 0.1})
    assert repr(third.params["data.workers"]) == "2"


def test_hparams_run_no_code_and_a_damaged_file_is_named(tmp_path):
    train(tmp_path, 0, 2)
    path = tmp_path / "lightning_logs" / "version_0" / "hparams.yaml"
    path.write_text(f"lr: 0.1\nact: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    assert read_logs(path.parent)[0].trials[0].params == {"lr": 0.1}
    assert not (tmp_path / "made").exists()
    path.write_text("lr: [0.1")
    with pytest.raises(ValueError, match=r"Cannot read .*hparams\.yaml"):
        read_logs(tmp_path)


def test_keras_tuners_files_are_refused_with_the_table_to_give(tmp_path):
    project = tmp_path / "project"
    (project / "trial_0").mkdir(parents=True)
    (project / "oracle.json").write_text("{}")
    trial = {"trial_id": "0", "hyperparameters": {"space": [], "values": {"lr": 0.1}}, "score": 0.3}
    (file := project / "trial_0" / "trial.json").write_text(json.dumps(trial))
    (tmp_path / "all.json").write_text(json.dumps([trial, trial]))
    for source in (tmp_path, project, file.parent, [file, file], tmp_path / "all.json", [trial]):
        with pytest.raises(ValueError, match=r"KerasTuner's.*a row per trial.*to_csv"):
            read_logs(source)
