"""The versioned JSON files of an unfinished calibration: its progress, or its exported probes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nas_surrogate.formula.fields import check_record
from nas_surrogate.formula.json_file import read_json, write_json

_VERSION = 1

T = TypeVar("T")


def write_document(path: Path, format_name: str, fields: Mapping[str, Any]) -> None:
    """Write the fields under a header, whole or not at all."""
    write_json(path, {"format": format_name, "version": _VERSION, **fields})


def read_document(
    path: Path, format_name: str, fields: Sequence[str], parse: Callable[[Mapping[str, Any]], T]
) -> T:
    """Check the header and parse the rest. Every ``ValueError`` names the file."""
    try:
        document = read_json(path)
        if not isinstance(document, dict) or document.get("format") != format_name:
            raise ValueError(f'It lacks "format": "{format_name}". Give another file.')
        if document.get("version") != _VERSION:
            raise ValueError(
                f"It has format version {document.get('version')!r:.20}, but this release reads "
                f"version {_VERSION}. Upgrade nas-surrogate."
            )
        return parse(check_record("The file", document, required=("format", "version", *fields)))
    except ValueError as error:
        raise ValueError(f"Cannot load {str(path)!r}: {error}") from error
