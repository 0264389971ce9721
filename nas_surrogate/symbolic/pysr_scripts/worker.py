"""Run the searches that appear in a folder as 0/request.json, 1/request.json and so on.

PySR keeps each one's front up to date in a file below the request, where the engine can read it
at any time. A file named ``done`` marks the end. Any error ends the process.
"""

from __future__ import annotations

import inspect
import itertools
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.01
_SMALLEST_MAXSIZE = 7


def _arguments(regressor: type, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in this release's spelling, for a quiet and repeatable search."""
    known = inspect.signature(regressor).parameters
    arguments = dict(settings)
    if "ncycles_per_iteration" not in known:
        arguments["ncyclesperiteration"] = arguments.pop("ncycles_per_iteration")
    if "parallelism" in known:
        arguments.update(parallelism="serial")
    else:
        arguments.update(procs=0, multithreading=False)
    if "input_stream" in known:
        arguments.update(input_stream="devnull")
    return dict(
        arguments,
        maxsize=max(settings["maxsize"], _SMALLEST_MAXSIZE),
        deterministic=True,
        batching=False,
        update=False,
        verbosity=0,
        progress=False,
        temp_equation_file=True,
        delete_tempfiles=False,
    )


def _fit(request: dict[str, Any], folder: Path, **overrides: Any) -> None:
    # PySR comes first: Julia can crash if numpy has loaded its own libraries before.
    from pysr import PySRRegressor  # isort: skip
    import numpy as np

    class Search(PySRRegressor):
        def get_hof(self, *args: Any, **kwargs: Any) -> None:
            """Skip the export to sympy, which evaluates the text and can outlast a search."""

    tempfile.tempdir = str(folder)  # PySR 1 ignores its own tempdir argument.
    model = Search(**_arguments(PySRRegressor, {**request["settings"], **overrides}))
    model.fit(np.array(request["columns"]).T, np.array(request["target"]))


def _serve(root: Path) -> None:
    # PySR's advice on tuning would crowd the cause of a failure out of the output's tail.
    warnings.simplefilter("ignore", UserWarning)
    for number in itertools.count():
        folder = root / str(number)
        while not (folder / "request.json").exists():
            time.sleep(_POLL_SECONDS)
        request = json.loads((folder / "request.json").read_text())
        if number == 0:
            # PySR's timeout does not count the time that Julia takes to compile, so do that apart.
            _fit(request, root, niterations=1)
        seconds = None if request["deadline"] is None else request["deadline"] - time.time()
        if seconds is None or seconds > 0:
            _fit(request, folder, timeout_in_seconds=seconds)
        (folder / "done").touch()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
