"""What the first bytes of a SQLite file tell, without opening it as a database."""

from __future__ import annotations

HEADER_BYTES = 100


def is_sqlite(head: bytes) -> bool:
    """Whether a file that starts like this is a SQLite database."""
    return head.startswith(b"SQLite format 3\0")


def uses_write_ahead_log(head: bytes) -> bool:
    """Whether it is one beside which even a reader makes files, and leaves them."""
    return is_sqlite(head) and head[18:19] == b"\2"
