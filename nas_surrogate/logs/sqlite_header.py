"""What the first bytes of a SQLite file tell, and how to open it without changing it."""

from __future__ import annotations

from pathlib import PurePath
from urllib.parse import quote

HEADER_BYTES = 100


def is_sqlite(head: bytes) -> bool:
    """Whether a file that starts like this is a SQLite database."""
    return head.startswith(b"SQLite format 3\0")


def uses_write_ahead_log(head: bytes) -> bool:
    """Whether it is one beside which even a reader makes files, and leaves them."""
    return is_sqlite(head) and head[18:19] == b"\2"


def read_only_uri(path: PurePath) -> str:
    """For an absolute path. ``as_uri`` makes a host of a Windows share, which SQLite refuses."""
    text = quote(path.as_posix(), safe="/:", errors="surrogateescape")
    return f"file://{'' if text.startswith('/') else '/'}{text}?mode=ro"
