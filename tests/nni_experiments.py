"""Runs real NNI experiments where nothing can reach them, and checks configs without running."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nni.__main__ import _create_algo
from nni.experiment import ExperimentConfig

ROOT = Path(__file__).parents[1]
# NNI's manager listens on every interface, and finds its own address by a route to 192.0.2.0.
_NETWORK = 'ip link set lo up && ip address add 192.0.2.0/32 dev lo && "$@"; exit $?'
# With its own process ids too, no manager or trial outlives the command.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@functools.cache
def _confinement():
    """The words that confine a command, or None and the reason why there are none."""
    if shutil.which("unshare") is None:
        return None, "there is no unshare"
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    words = [*_UNSHARE, *as_root, "sh", "-c", _NETWORK, "sh"]
    probe = subprocess.run([*words, "true"], capture_output=True, text=True)
    return (None, probe.stderr.strip()) if probe.returncode else (words, "")


def run_confined(command, folder):
    """Run a command in a network of its own, with ``folder`` as its home. Returns its output."""
    words, reason = _confinement()
    if words is None:
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop(f"NNI's manager runs only in a network namespace, and none can be made: {reason}")
    environment = {
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        "HOME": str(folder),
        "NNI_CONFIG_DIR": str(folder / "nni-config"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [*words, *map(str, command)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    logs = [log.read_text()[-3000:] for log in folder.glob("*/*/log/[dn]*r.log")]
    assert done.returncode == 0, "\n".join([done.stdout, done.stderr, *logs])
    return done.stdout


def load_algorithms(path):
    """Load a config with NNI's own loader, and build its tuner and assessor as NNI would."""
    config = ExperimentConfig.load(path).json()
    kinds = [kind for kind in ("tuner", "assessor") if kind in config]
    algorithms = {kind: _create_algo(config[kind], kind) for kind in kinds}
    algorithms["tuner"].update_search_space(config["searchSpace"])
    return algorithms
