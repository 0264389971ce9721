import gc
import os
import random
import signal
import sys
import threading
import warnings
from collections import Counter

import hypothesis
import numpy as np
import optuna
import pytest
import time_machine

from nas_surrogate.latency import timing

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# A shell's background job starts with Ctrl-C ignored, and passes that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


# Files of few tests that take long, those that mostly wait for other processes first.
SLOW_FILES = ("nni/test_experiments", "nni/test_nni_page", "examples/", "refitting/test_workers")


def pytest_collection_modifyitems(items):
    """Parallel workers take whole files in turn, and end together if the long ones come first."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        sizes = Counter(item.path for item in items)

        def place(item):
            is_slow = [item.nodeid.startswith(f"tests/{name}") for name in SLOW_FILES]
            return [*is_slow, True].index(True), -sizes[item.path]

        items.sort(key=place)


@pytest.fixture(autouse=True, scope="session")
def _same_examples_in_any_order():
    """Hypothesis also draws the constants of whichever of our modules have been imported so far."""
    with pytest.MonkeyPatch.context() as patch:
        providers = sys.modules["hypothesis.internal.conjecture.providers"]
        patch.setattr(providers, "is_local_module_file", lambda path: False, raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def _no_garbage_of_other_files():
    """Its ResourceWarnings would fail whichever test counts warnings, or makes them errors."""
    with warnings.catch_warnings(action="ignore"):
        gc.collect()
    gc.freeze()  # So that the next collection takes no time.


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def one_thread(monkeypatch):
    """Generators are rewound only in a lone thread, and other tests leave idle ones, as tqdm's."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


@pytest.fixture
def still_clock():
    """Fast mode weighs the trials' seconds, which for computed curves are the machine's noise."""
    with time_machine.travel(1.8e9, tick=False):
        yield


@pytest.fixture(autouse=True)
def _impatient_timing(monkeypatch):
    """Beside another test process, each measurement could wait ten seconds for a calm core."""
    monkeypatch.setattr(timing, "_PATIENCE_SECONDS", 0)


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
    from nas_surrogate.refitting import run

    monkeypatch.setattr(run, "DEFAULT_CORE_SECONDS", 1.0)
    monkeypatch.setattr(run, "_MIN_DEFAULT_SECONDS_PER_DEVICE", 0)
    monkeypatch.setattr(run, "_MIN_DEFAULT_ITERATIONS", 0)
