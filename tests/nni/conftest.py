import pytest
from nni.tools.nnictl.config_utils import Experiments

collect_ignore = ["computed"]  # Scripts, which import each other.


@pytest.fixture(autouse=True)
def _away_from_home(monkeypatch, tmp_path):
    """NNI keeps a list of experiments in the home folder, and its config in the environment's."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NNI_CONFIG_DIR", str(tmp_path / "home" / "config"))
    # NNI looked up the home folder when it was imported.
    monkeypatch.setattr(Experiments.__init__, "__defaults__", (str(tmp_path / "home" / "list"),))
    monkeypatch.delenv("NNI_CHECKPOINT_DIRECTORY", raising=False)


@pytest.fixture
def experiment(monkeypatch, tmp_path):
    """An experiment's folder, announced as NNI announces it to its dispatcher."""
    (tmp_path / "experiment" / "checkpoint").mkdir(parents=True)
    monkeypatch.setenv("NNI_CHECKPOINT_DIRECTORY", str(tmp_path / "experiment" / "checkpoint"))
    return tmp_path / "experiment"
