"""Results kept as they come, a line per search, so that an interrupted benchmark goes on."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

Row = dict[str, Any]


def read(*stores: Path) -> dict[tuple[Any, ...], Row]:
    """The rows by their keys. A later store overrules an earlier one."""
    lines = (line for path in stores if path.exists() for line in path.read_text().splitlines())
    return {tuple(row["key"]): row for row in map(json.loads, lines)}


def fill(
    play: Callable[[Any], Row], jobs: Iterable[Any], store_of: Callable[[Any], Path], n_jobs: int
) -> None:
    """Play these jobs, and append each one's row to its store."""
    for row in Parallel(n_jobs, return_as="generator_unordered")(map(delayed(play), jobs)):
        path = store_of(row["key"])
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
