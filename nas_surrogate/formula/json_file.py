"""Strict JSON files: bounded when read, and replaced whole or not at all when written."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from nas_surrogate.formula.atomic_file import write_atomically

MAX_FILE_BYTES = 16 * 2**20
MAX_DEPTH = 32
# An empty list takes 3 bytes in a file, and over 60 in memory.
MAX_CONTAINERS = 1_000_000

# Group 1 is a bracket outside any string.
_BRACKET = re.compile(r'(?:[^][{}"]++|"(?:[^"\\]++|\\.)*+"?)*+(.?)', re.DOTALL)


def read_json(path: Path) -> Any:
    """The file's value. Raises ``ValueError`` if it passes a limit or is not strict JSON."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        text = _within_limits(data)
        return json.loads(text, parse_constant=_refuse_constant, object_pairs_hook=_unique_keys)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"It is not valid JSON ({error}). If it was cut short, copy or save it again."
        ) from error


def write_json(path: Path, value: Any) -> None:
    """Write ``value``, leaving any old file whole if that fails."""
    data = (_layout(value, indent="") + "\n").encode()
    _within_limits(data)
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


def _within_limits(data: bytes) -> str:
    """The text of a file, checked before anything is built from it."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    text = data.decode(json.detect_encoding(data))
    depth = n_containers = 0
    for match in _BRACKET.finditer(text):
        is_opening = match[1] in ("[", "{")
        depth += 1 if is_opening else -1
        n_containers += is_opening
        if depth < 0:
            break  # This is the end, or where the parser will complain.
        if depth > MAX_DEPTH:
            raise ValueError(f"Its JSON is nested too deeply: the limit is {MAX_DEPTH} levels.")
        if n_containers > MAX_CONTAINERS:
            raise ValueError(f"Its JSON passes the limit of {MAX_CONTAINERS:,} lists and objects.")
    return text


def _refuse_constant(text: str) -> NoReturn:
    raise ValueError(f"It holds {text}, which JSON does not allow. Use a finite number.")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"The field {reprlib.repr(key)} appears more than once. Keep one.")
    return mapping
