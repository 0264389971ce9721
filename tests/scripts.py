"""Runs the scripts in examples/, and reads what they leave."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import optuna
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *words, cwd):
    """A script's output. It runs in this process, which has paid for the imports already."""
    path = (EXAMPLES / script).resolve()
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        warnings.filterwarnings("error", ".*could not decide")
        patch.setattr(sys, "argv", [str(path), *words])
        patch.syspath_prepend(path.parent)
        patch.chdir(cwd)
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


def start(script, *words, cwd):
    """For a script that needs a process of its own."""
    command = [sys.executable, EXAMPLES / script, *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, text=True, **pipes)


def output_of(process):
    out, err = process.communicate(timeout=1200)
    assert process.returncode == 0, err
    assert "could not decide" not in err
    return out


def figure(label, output):
    return float(re.search(rf"{label} ([\d.]+)", output)[1])


def stored(path):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{path}")
