"""Opening an Optuna storage without changing it."""

from __future__ import annotations

import codecs
import logging
import os
import re
import sqlite3
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from nas_surrogate._internal.sqlite import head_of, journal_of, read_only_uri

_JOURNAL_HEADER = b'{"op_code"'
# One letter before the colon is a drive of Windows.
_URL = re.compile(r"\s*[\w+.-]{2,}://")


def is_url(source: str) -> bool:
    """Whether ``source`` is a URL, and not a path."""
    return _URL.match(source) is not None


def refuse_mistyped_url(source: str) -> None:
    """Raise a ``ValueError`` that hides the login, which an error about a file would show."""
    has_secret = re.search(r":.*@|password=", re.sub(r"^[A-Za-z]:[\\/]", "", source), re.IGNORECASE)
    if has_secret and not is_url(source) and not os.path.exists(os.path.expanduser(source)):
        start = re.split(r"[^\w+.-]", source)[0]
        raise ValueError(
            f"The source {start}... is no file, and looks like a mistyped URL. A database's URL "
            "has the form postgresql://user:password@host/name."
        )


def is_storage(source: str) -> bool:
    """Whether ``source`` is a database URL, a SQLite file or a journal file."""
    if is_url(source) or journal_of(path := Path(source).expanduser()):
        return True
    # SQLite disowns a file with a damaged header, and reading it will say so.
    return _is_journal(source) or head_of(path, 16) == b"SQLite format 3\0"


def without_password(source: str) -> str:
    """A URL or a path, fit to be shown. Its query is left out, as that can hold a password too."""
    if not is_url(source):
        return source
    scheme, _, rest = re.sub("(?i)password=.*", "", source).partition("://")
    login, at, place = rest.rpartition("@")
    user, colon, _ = login.partition(":")
    return f"{scheme}://{user}{':***' if colon else ''}{at}{place.partition('?')[0]}"


@contextmanager
def open_storage(source: str) -> Iterator[BaseStorage]:
    """A storage to read from. Its studies are of no use once it is closed."""
    if not is_url(source) and _is_journal(source):
        try:
            journal = JournalStorage(JournalFileBackend(str(Path(source).expanduser())))
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{source} is a damaged journal file: {error!r}.") from error
        yield journal
        return
    try:
        url = make_url(source) if is_url(source) else make_url("sqlite://").set(database=source)
        with tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {}
            if url.get_backend_name() == "sqlite":
                if not url.database:
                    raise ValueError(
                        f"{without_password(source)} names no file. A SQLite URL has three "
                        "slashes, as in sqlite:///study.db."
                    )
                url = url.set(database=_copy_database(_file_of(url), Path(folder)), query={})
                _upgrade(url, without_password(source))
            elif url.get_backend_name() == "postgresql":
                options["execution_options"] = {"postgresql_readonly": True}
            storage = RDBStorage(url.render_as_string(False), options, skip_table_creation=True)
            try:
                yield storage
            finally:
                storage.remove_session()
                storage.engine.dispose()
    except (SQLAlchemyError, sqlite3.Error, RuntimeError, StorageInternalError) as error:
        cause = getattr(error.__cause__ or error, "orig", None) or error.__cause__ or error
        shown = without_password(source)
        raise ValueError(f"Cannot read an Optuna study from {shown}: {cause}") from error


def _upgrade(copy: URL, shown: str) -> None:
    """Bring the copy of an older Optuna's file to today's schema."""
    url = copy.render_as_string(False)
    storage = RDBStorage(url, skip_compatibility_check=True, skip_table_creation=True)
    # If the root logger has no handler, Optuna's upgrade sets up logging for the whole program.
    logging.getLogger().addHandler(handler := logging.NullHandler())
    try:
        version = storage.get_current_version()
        # A later Optuna's version is unknown, and opening the file says so.
        if version in storage.get_all_versions() and version != storage.get_head_version():
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                storage.upgrade()
    except Exception as error:  # Each step of an upgrade fails in its own way.
        cause = getattr(error, "orig", error)
        raise ValueError(
            f"{shown} is from an old Optuna, and a copy could not be upgraded: {cause}. "
            "With that Optuna, export a table: study.trials_dataframe().to_csv('trials.csv')."
        ) from error
    finally:
        logging.getLogger().removeHandler(handler)
        storage.remove_session()
        storage.engine.dispose()


def _file_of(url: URL) -> Path:
    """Careful users write sqlite:///file:study.db?mode=ro&uri=true."""
    name = url.database or ""
    if "uri" in url.query and name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return Path(name).expanduser()


def _is_journal(source: str) -> bool:
    head = head_of(Path(source).expanduser(), 100)
    return head.removeprefix(codecs.BOM_UTF8).startswith(_JOURNAL_HEADER)


def _copy_database(path: Path, folder: Path) -> str:
    """Optuna creates a database that is missing, and stamps one that is not its own."""
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}.")
    path = path.resolve()
    # Without its log nobody has the database open, so it can be read without making one.
    is_at_rest = journal_of(path) == "wal" and not Path(f"{path}-wal").exists()
    uri = read_only_uri(path) + ("&immutable=1" if is_at_rest else "")
    with (
        closing(sqlite3.connect(uri, uri=True)) as original,
        closing(sqlite3.connect(folder / "study.db")) as copy,
    ):
        original.backup(copy)
    return str(folder / "study.db")
