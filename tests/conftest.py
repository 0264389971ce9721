import os

import optuna
import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def _quiet_optuna():
    optuna.logging.set_verbosity(optuna.logging.WARNING)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAS_SURROGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def quick_refit(monkeypatch):
    """Plans every default refit for the least work."""
    from nas_surrogate.refitting import conduct

    monkeypatch.setattr(conduct, "DEFAULT_CORE_SECONDS", 1.0)
    monkeypatch.setattr(conduct, "_MIN_DEFAULT_SECONDS_PER_DEVICE", 0)
    monkeypatch.setattr(conduct, "_MIN_DEFAULT_ITERATIONS", 0)
