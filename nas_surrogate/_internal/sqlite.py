"""Telling a SQLite database from other files, without harming it.

Closing any handle on a file drops every POSIX lock that the process has on it, and another process
may then delete the log of a study that this one is writing. SQLite alone knows to put off closing.
So a user's path is opened by nothing else until SQLite has said that it is no database.
"""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing
from pathlib import Path, PurePath
from typing import Literal
from urllib.parse import quote


def journal_of(path: Path) -> Literal["rollback", "wal"] | None:
    """The kind of journal that a database keeps, or None if the path is no database."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    # Without locks SQLite waits for no writer and makes no file, but cannot open a write-ahead log.
    uri = f"{read_only_uri(path.resolve())}&nolock=1"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return "rollback" if database.execute("pragma page_count").fetchone()[0] else None
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            return None
        return "wal" if error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN else "rollback"


def head_of(path: Path, n_bytes: int) -> bytes:
    """The first bytes of a file, or none if it is a database or no regular file."""
    if not path.is_file() or journal_of(path):
        return b""
    with path.open("rb") as file:
        return file.read(n_bytes)


def refuse_database(path: Path) -> None:
    """Call this before opening a user's path as another kind of file."""
    if journal_of(path):
        raise ValueError("It is a SQLite database, which cannot be read here. Give another file.")


def read_only_uri(path: PurePath) -> str:
    """For an absolute path. ``as_uri`` makes a host of a Windows share, which SQLite refuses."""
    text = quote(path.as_posix(), safe="/:", errors="surrogateescape")
    return f"file://{'' if text.startswith('/') else '/'}{text}?mode=ro"
