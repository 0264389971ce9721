"""How commands write their results: as strict JSON or as aligned text."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

# Control characters but the line feed, and those that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Result(NamedTuple):
    """What a command found.

    Attributes:
        facts: What ``--json`` prints. A failure that leaves them worth printing is in ``"error"``.
        paragraphs: The same for a person to read. Empty ones are left out.
    """

    facts: Mapping[str, Any]
    paragraphs: Sequence[str]

    def __str__(self) -> str:
        return printable("\n\n".join(filter(None, self.paragraphs)))


def wrap(text: str, indent: str = "") -> str:
    """For a terminal, with names and figures kept whole."""
    return textwrap.fill(
        text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def printable(text: str) -> str:
    """With escape codes spelled out, so that a name in a user's file cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def to_json(value: Any) -> str:
    """Strict JSON, with numpy values as plain ones, NaN as ``null`` and infinity as text."""
    return json.dumps(_plain(value), indent=2, allow_nan=False, default=str)


def _plain(value: Any) -> Any:
    if hasattr(type(value), "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def format_table(rows: Iterable[Sequence[str]], *, right: Sequence[int] = ()) -> str:
    """Equally long rows as aligned columns. Those whose index is in ``right`` align right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def check_outputs(files: Iterable[Any], sources: Iterable[str | None]) -> None:
    """Refuse now what would fail, or destroy a log, after minutes of work. None is no file."""
    outputs = [str(file) for file in files if file]
    read = {Path(one.removeprefix("sqlite:///")).expanduser().resolve() for one in sources if one}
    paths = [Path(output).expanduser().resolve() for output in outputs]
    if len(set(paths)) < len(paths):
        raise ValueError(f"--out and --report are both {outputs[0]!r}. Name two files.")
    for output, path in zip(outputs, paths, strict=True):
        if path in read:
            raise ValueError(f"{output!r} is one of the sources. Write to another file.")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {output!r}. Name a file in a folder that exists.")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show warnings with no file or line of code, and log each message once in a run."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage()), ()
        is_repeat = record.msg in seen
        seen.add(record.msg)
        return not is_repeat

    logger, original = logging.getLogger("nas_surrogate"), warnings.formatwarning
    logger.addFilter(is_new)
    warnings.formatwarning = lambda message, *_, **__: printable(f"Warning: {message}\n")
    try:
        yield
    finally:
        warnings.formatwarning = original
        logger.removeFilter(is_new)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Divert what Python code, native libraries and child processes write to standard output."""
    stdout = sys.stdout
    stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()  # A log handler made earlier still holds the real stream.
        os.dup2(original, 1)
        os.close(original)
