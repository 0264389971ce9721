"""The ``nas-surrogate`` command: argument parsing, output and exit codes for every subcommand."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from nas_surrogate.cli.output import plain_warnings, printable, stdout_to_stderr, to_json

# Each name is a module of this package, which imports torch, Optuna and pandas only as it runs.
# `add_arguments` declares its options but --json, `run` returns what --json prints, and `render`
# gives that for a person to read. Bad input is a ValueError or OSError, and a missing extra an
# ImportError. A failure that leaves a result worth printing goes in it, as the text of "error".
COMMANDS = {
    "demo": "Run a real CNN search, and show what the surrogates saved.",
    "report": "Write one page on what a search found, saved and may have lost.",
    "inspect": "Print a model's features and what the surrogates predict for it.",
    "replay": "Compare our sampler and pruner with Optuna's on a study or a table of curves.",
    "calibrate": "Time models on a device and save a profile that predicts their latency.",
    "dataset": "Measure an image dataset and predict the accuracy of models on it, untrained.",
    "refit": "Find a formula for accuracy or latency in trial logs, and validate it.",
}

_PROGRAM = "nas-surrogate"
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(self.prog, f"{message} (see '{self.prog} --help')")
        raise SystemExit(_EXIT_BAD_INPUT)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code: 0, or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        args, unknown = _build_parser(argv).parse_known_args(argv)
        if unknown:
            # argparse would point to the program's help, which lists no command's options.
            _ArgumentParser(f"{_PROGRAM} {args.command}").error(
                f"unrecognized arguments: {' '.join(unknown)}"
            )
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with plain_warnings(), stdout_to_stderr() if args.json else nullcontext():
            result = args.module.run(args)
    except (ValueError, OSError, ImportError) as error:
        _complain(f"{_PROGRAM} {args.command}", str(error) or type(error).__name__)
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    text = to_json(result) if args.json else printable(args.module.render(result))
    # A narrow encoding, such as an ASCII locale's, must not cost a finished run its output.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    if error_text := result.get("error"):
        _complain(f"{_PROGRAM} {args.command}", error_text)
        return _EXIT_BAD_INPUT
    return 0


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog=_PROGRAM,
        description="Surrogates that gate and prune PyTorch architecture searches.",
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    chosen = next((word for word in argv if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        # An accepted abbreviation would break as soon as a similar option is added.
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if name == chosen:
            module = importlib.import_module(f"nas_surrogate.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(module=module)
            subparser.add_argument(
                "--json", action="store_true", help="print the result as JSON, and nothing else"
            )
    return parser


def _complain(program: str, message: str) -> None:
    line = " ".join(part.strip() for part in message.splitlines() if part.strip())
    print(f"{program}: error: {printable(line)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
