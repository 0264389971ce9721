"""The ``nas-surrogate`` command: argument parsing, output and exit codes for every subcommand."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from nas_surrogate.cli.arguments import COMMANDS
from nas_surrogate.cli.output import plain_warnings, printable, stdout_to_stderr, to_json

_PROGRAM = "nas-surrogate"
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(_complain(self.prog, f"{message} (see '{self.prog} --help')"))


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        if isinstance(action, argparse._AppendAction):
            return f"{action.help}; may be repeated"
        has_default = action.nargs != 0 and action.default is not None
        return f"{action.help} (default: %(default)s)" if has_default else str(action.help)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code: 0, or 2 for bad input."""
    try:
        args, unknown = _build_parser().parse_known_args(argv)
        program = f"{_PROGRAM} {args.command}"
        if unknown:  # argparse would point to the program's help, which lists no command's options.
            _ArgumentParser(program).error(f"unrecognized arguments: {' '.join(unknown)}")
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with plain_warnings(), stdout_to_stderr() if args.json else nullcontext():
            result = importlib.import_module(f"nas_surrogate.cli.{args.command}").run(args)
    except (ValueError, OSError, ImportError) as error:
        return _complain(program, str(error) or type(error).__name__)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    text = to_json(result.facts) if args.json else str(result)
    # A narrow encoding, such as an ASCII locale's, must not cost a finished run its output.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    return _complain(program, result.facts["error"]) if "error" in result.facts else 0


def _build_parser() -> argparse.ArgumentParser:
    """It takes no abbreviations, which would break as soon as a similar option is added."""
    description = "Surrogates that gate and prune PyTorch architecture searches."
    parser = _ArgumentParser(_PROGRAM, description=description, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, declare in COMMANDS.items():
        words = declare.__doc__
        own = commands.add_parser(
            name, help=words, description=words, formatter_class=_Help, allow_abbrev=False
        )
        own.add_argument("--json", action="store_true", help="print the result as JSON alone")
        declare(own)
    return parser


def _complain(program: str, message: str) -> int:
    line = " ".join(part.strip() for part in message.splitlines() if part.strip())
    print(f"{program}: error: {printable(line)}", file=sys.stderr)
    return _EXIT_BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
