import io
import json
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nas_surrogate.cli.main import COMMANDS, main
from nas_surrogate.cli.output import Result, format_table


@pytest.fixture
def command(monkeypatch):
    """A command named "toy", whose run() each test supplies."""
    toy = SimpleNamespace()

    def run(args):
        facts = toy.run(args)
        return Result(facts, ["", f"n is {facts['n']}"])

    monkeypatch.setitem(COMMANDS, "toy", lambda p: p.add_argument("--n", type=int, default=1))
    monkeypatch.setitem(sys.modules, "nas_surrogate.cli.toy", SimpleNamespace(run=run))
    return toy


def raising(error):
    def run(args):
        raise error

    return run


def test_every_help_works_and_imports_nothing_heavy():
    script = """
import sys
from nas_surrogate.cli.main import COMMANDS, main
assert main(["--help"]) == 0
for name in COMMANDS:
    assert main([name, "--help"]) == 0
    heavy = {"numpy", "torch", "optuna", "pandas", "sympy", "sklearn"} & set(sys.modules)
    assert not heavy, (name, heavy)
"""
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(f"usage: nas-surrogate {name}" in text for name in COMMANDS)
    assert text.count("print the result as JSON") == len(COMMANDS)
    assert "learning rate (default: 0.01)" in text and "None" not in text


def test_renders_the_result(command, capsys):
    command.run = lambda args: {"n": args.n}
    assert main(["toy", "--n", "3"]) == 0
    assert capsys.readouterr().out == "n is 3\n"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_result_with_an_error_is_printed_and_exits_with_2(command, capsys, flags):
    command.run = lambda args: {"n": 7, "error": "Cannot write p.png."}
    assert main(["toy", *flags]) == 2
    out, err = capsys.readouterr()
    assert "7" in out and err == "nas-surrogate toy: error: Cannot write p.png.\n"


def test_what_the_terminal_cannot_encode_is_escaped(command, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    command.run = lambda args: {"n": "R²"}
    assert main(["toy"]) == 0
    assert stdout.buffer.getvalue().startswith(b"n is R\\xb2")


def test_escape_codes_are_shown_as_text_on_every_way_out(command, capsys, caplog):
    name, shown = "a\x1b[2J\x9b\x07\u202eb", r"a\x1b[2J\x9b\x07\u202eb"

    def run(args):
        assert warnings.formatwarning(name, UserWarning, __file__, 1) == f"Warning: {shown}\n"
        logging.getLogger("nas_surrogate").warning("Doubt %s", name)
        return {"n": name, "error": name}

    command.run = run
    assert main(["toy"]) == 2
    assert capsys.readouterr() == (f"n is {shown}\n", f"nas-surrogate toy: error: {shown}\n")
    assert caplog.messages == [f"Doubt {shown}"]
    assert format_table([[name, "1"], ["c", "2"]]) == f"{shown}  1\n{'c':{len(shown)}}  2"


def test_json_is_strict_and_alone_on_stdout(command, capfd):
    def run(args):
        print("from Python")
        os.write(1, b"from native code\n")
        subprocess.run([sys.executable, "-c", "print('from a child')"], check=True)
        return {"n": np.int64(2), "values": (np.array([0.5, np.nan]), np.inf), "path": Path("a")}

    command.run = run
    assert main(["toy", "--json"]) == 0
    os.write(1, b" ")
    out, err = capfd.readouterr()
    assert json.loads(out) == {"n": 2, "values": [[0.5, None], "Infinity"], "path": "a"}
    assert out.endswith(" "), "the descriptor was not restored"
    assert all(text in err for text in ("from Python", "from native code", "from a child"))


@pytest.mark.parametrize("kind", [ValueError, FileNotFoundError, ModuleNotFoundError])
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_bad_input_is_one_line_and_exit_code_2(command, capsys, kind, options):
    command.run = raising(kind("The cause.\n  The fix."))
    assert main(["toy", *options]) == 2
    assert capsys.readouterr() == ("", "nas-surrogate toy: error: The cause. The fix.\n")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [([], "command"), (["tyo"], "tyo"), (["toy", "--n", "x"], "'x'"), (["toy", "--js"], "--js")],
)
def test_bad_arguments_are_one_line_and_exit_code_2(command, capsys, argv, cause):
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_an_unknown_option_points_to_the_help_that_lists_options(command, capsys):
    assert main(["toy", "--m"]) == 2
    assert "see 'nas-surrogate toy --help'" in capsys.readouterr().err


def test_warnings_show_no_code_and_log_messages_do_not_repeat(command, caplog):
    def format_one():
        return warnings.formatwarning("It is busy.", UserWarning, __file__, 1)

    def run(args):
        assert format_one() == "Warning: It is busy.\n"
        for number in (1, 2, 1):
            logging.getLogger("nas_surrogate").warning("Doubt %d", number)
        return {"n": 1}

    command.run = run
    assert main(["toy"]) == 0
    assert caplog.messages == ["Doubt 1", "Doubt 2"]
    assert "test_main.py" in format_one()


def test_our_own_faults_keep_their_traceback(command):
    command.run = raising(KeyError("bug"))
    with pytest.raises(KeyError):
        main(["toy"])


def test_ctrl_c_ends_quietly(command):
    command.run = raising(KeyboardInterrupt())
    assert main(["toy"]) == 130
