"""A versioned JSON file: its header, and errors that name the file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nas_surrogate.formula.fields import check_record, check_whole_number
from nas_surrogate.formula.json_file import read_json, write_json

T = TypeVar("T")


@dataclass(frozen=True)
class FileFormat:
    """One kind of stored file.

    Attributes:
        name: What its ``format`` field holds.
        noun: What errors call it, such as ``"a surrogate"``.
        fields: Its fields besides ``format`` and ``version``, all required.
        version: The version that is written, and the newest that is read.
    """

    name: str
    noun: str
    fields: tuple[str, ...]
    version: int = 1

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """Write the fields under the header, whole or not at all."""
        write_json(path, {"format": self.name, "version": self.version, **fields})

    def read(self, path: Path, parse: Callable[[Mapping[str, Any]], T]) -> T:
        """Check the header and parse the rest. Every ``ValueError`` names the file."""
        try:
            return parse(self._check_header(read_json(path)))
        except ValueError as error:
            raise ValueError(f"Cannot load {str(path)!r}: {error}") from error

    def _check_header(self, document: Any) -> Mapping[str, Any]:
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
        return check_record("The file", document, required=("format", "version", *self.fields))
