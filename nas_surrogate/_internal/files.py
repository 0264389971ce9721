"""Stored files: strict, versioned JSON, bounded when read and replaced whole or not at all."""

from __future__ import annotations

import json
import os
import re
import reprlib
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from nas_surrogate._internal.checks import check_record, check_whole_number
from nas_surrogate._internal.sqlite import refuse_database


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``data``, leaving any old file whole if that fails."""
    target = path.resolve()  # Replace what a link points to, not the link.
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(
            f"{str(path)!r} is a device or a pipe, which saving would replace. Name a file."
        )
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        # The caller never heard of the draft's name.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


MAX_FILE_BYTES = 16 * 2**20
MAX_DEPTH = 32
# An empty list takes 3 bytes in a file, and over 60 in memory.
MAX_CONTAINERS = 1_000_000
# Group 1 is a bracket outside any text.
_BRACKET = re.compile(r'(?:[^][{}"]++|"(?:[^"\\]++|\\.)*+"?)*+(.?)', re.DOTALL)


def read_json(path: Path) -> Any:
    """The file's value. Raises ``ValueError`` if it passes a limit or is not strict JSON."""
    refuse_database(path)
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        _check_limits(data)
        return json.loads(data, parse_constant=_refuse_constant, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"It is not valid JSON ({error}). If it was cut short, copy or save it again."
        ) from error


def write_json(path: Path, value: Any) -> None:
    """Write ``value``, leaving any old file whole if that fails."""
    _check_limits(data := (_layout(value, indent="") + "\n").encode())
    write_atomically(path, data)


def _layout(value: Any, indent: str) -> str:
    """Indented JSON, but with each list of numbers on one line, since some hold thousands."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{json.dumps(str(key))}: {_layout(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list | tuple) and any(isinstance(item, str | dict) for item in value):
        lines = [_layout(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value, allow_nan=False)
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def _check_limits(data: bytes) -> None:
    """Before parsing, since under a raised recursion limit the parser overflows the stack."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    depth = n_containers = 0
    for match in _BRACKET.finditer(data.decode(json.detect_encoding(data))):
        is_opening = match[1] in ("[", "{")
        depth, n_containers = depth + (1 if is_opening else -1), n_containers + is_opening
        if depth < 0:
            break  # This is the end, or where the parser will complain.
        if depth > MAX_DEPTH:
            raise ValueError(f"Its JSON is nested too deeply: the limit is {MAX_DEPTH} levels.")
        if n_containers > MAX_CONTAINERS:
            raise ValueError(f"Its JSON passes the limit of {MAX_CONTAINERS:,} lists and objects.")


def _refuse_constant(text: str) -> NoReturn:
    raise ValueError(f"It holds {text}, which JSON does not allow. Use a finite number.")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, in which the parser would let a repeated key replace the first."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"The field {reprlib.repr(key)} appears more than once. Keep one.")
    return mapping


T = TypeVar("T")


@dataclass(frozen=True)
class FileFormat:
    """One kind of stored file.

    Attributes:
        name: What its ``format`` field holds.
        noun: What errors call it, such as ``"a surrogate"``.
        fields: Its fields besides ``format`` and ``version``, all required.
        version: The version that is written, and the newest that is read.
        optional: Further fields that it may have.
    """

    name: str
    noun: str
    fields: tuple[str, ...]
    version: int = 1
    optional: tuple[str, ...] = ()

    def document(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields under the header."""
        return {"format": self.name, "version": self.version, **fields}

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """Write the fields under the header, whole or not at all."""
        write_json(path, self.document(fields))

    def read(self, path: Path, parse: Callable[[Mapping[str, Any]], T]) -> T:
        """Check the header and parse the rest. Every ``ValueError`` names the file."""
        try:
            return parse(self.check_header(read_json(path)))
        except ValueError as error:
            raise ValueError(f"Cannot load {str(path)!r}: {error}") from error

    def check_header(self, document: Any) -> Mapping[str, Any]:
        """Return ``document`` if it has this format's fields, in a version that can be read."""
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise ValueError(
                f'It is not {self.noun}: it lacks "format": "{self.name}". Give another file.'
            )
        # The version comes before the other fields, which a newer format may have changed.
        version = check_whole_number("version", document.get("version"))
        if version > self.version:
            raise ValueError(
                f"It has format version {version}, but this release reads up to version "
                f"{self.version}. Upgrade nas-surrogate."
            )
        required = ("format", "version", *self.fields)
        return check_record("The file", document, required=required, optional=self.optional)
