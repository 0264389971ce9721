"""Start the worker in a folder, and end it when standard input closes.

The worker cannot watch for that itself: Julia holds the GIL for a whole search. With no argument,
this prints PySR's version as JSON, or null if it is not installed, without starting Julia.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path


def _version() -> str | None:
    try:
        return metadata.version("pysr")
    except metadata.PackageNotFoundError:
        return None


def _interpreter(prefix: Path, version: str | None) -> tuple[str, dict[str, str]]:
    """The program that can run PySR, and its variables, as if its environment were activated."""

    def before(name: str, path: Path) -> str:
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    # A search is repeatable only on one thread. Parallel searches get a worker each.
    threads = ("JULIA_NUM_THREADS", "PYTHON_JULIACALL_THREADS", "OPENBLAS_NUM_THREADS")
    variables = dict.fromkeys(threads, "1")
    if (prefix / "bin" / "julia").exists():
        variables["PATH"] = before("PATH", prefix / "bin")
    depot = prefix / "share" / "pysr" / "depot"
    if not (depot / "environments" / f"pysr-{version}").exists():
        return sys.executable, variables
    # conda-forge's 0.x builds bundle their Julia packages. Its Python is linked statically, so
    # they stay precompiled only if Julia hosts Python, which is what python-jl does.
    variables["JULIA_DEPOT_PATH"] = os.pathsep.join([str(prefix / "share/julia"), str(depot), ""])
    variables["JULIA_PROJECT"] = f"@pysr-{version}"
    variables["JULIA_LOAD_PATH"] = os.pathsep.join(["@", "@stdlib"])
    # Otherwise Julia may load the system's, which is too old for the environment's pandas.
    if (library := prefix / "lib" / "libstdc++.so.6").exists():
        variables["LD_PRELOAD"] = before("LD_PRELOAD", library)
    return str(prefix / "bin" / "python-jl"), variables


def _guard(folder: str) -> None:
    program, variables = _interpreter(Path(sys.prefix), _version())
    worker = subprocess.Popen(
        [program, str(Path(__file__).with_name("worker.py")), folder],
        stdin=subprocess.DEVNULL,  # PySR reads it, to see whether someone typed "q".
        cwd=folder,
        env={**os.environ, **variables},
    )
    is_dismissed = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        is_dismissed.set()
        worker.kill()

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: worker.kill())
    print(f"The worker ended with status {worker.wait()}.", flush=True)
    if is_dismissed.is_set():
        shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "win32":
        # Julia precompiles in children of its own. The engine gave us a process group to ourselves.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _guard(sys.argv[1])
    else:
        print(json.dumps(_version()))
