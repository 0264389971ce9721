"""Opening an Optuna storage without changing it."""

from __future__ import annotations

import codecs
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from nas_surrogate.logs.columns import listing
from nas_surrogate.logs.sqlite_header import (
    HEADER_BYTES,
    is_sqlite,
    uses_write_ahead_log,
)

_JOURNAL_HEADER = b'{"op_code"'


def is_storage(source: str) -> bool:
    """Whether ``source`` is a database URL, a SQLite file or a journal file."""
    if "://" in source:
        return True
    head = _header(Path(source))
    return is_sqlite(head) or head.startswith(_JOURNAL_HEADER)


def without_password(source: str) -> str:
    """A URL or a path, fit to be shown. Its query is left out, as that can hold a password too."""
    if "://" not in source:
        return source
    scheme, _, rest = source.partition("://")
    login, at, place = rest.rpartition("@")
    user, colon, _ = login.partition(":")
    return f"{scheme}://{user}{':***' if colon else ''}{at}{place.partition('?')[0]}"


def load_studies(storage: BaseStorage, wanted: Sequence[str], option: str) -> list[optuna.Study]:
    """The wanted studies, or the storage's only one. ``option`` is how the user names them."""
    names = optuna.get_all_study_names(storage)
    missing = [name for name in wanted if name not in names]
    if missing or (not wanted and len(names) != 1):
        problem = f"There is no study {missing[0]!r}" if missing else "Choose a study"
        raise ValueError(f"{problem}. {option} may be: {listing(names, 100) or 'none exists'}.")
    return [optuna.load_study(study_name=name, storage=storage) for name in wanted or names]


@contextmanager
def open_storage(source: str) -> Iterator[BaseStorage]:
    """A storage to read from. Its studies are of no use once it is closed."""
    if "://" not in source and _header(Path(source)).startswith(_JOURNAL_HEADER):
        try:
            journal = JournalStorage(JournalFileBackend(str(Path(source).expanduser())))
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{source} is a damaged journal file: {error!r}.") from error
        yield journal
        return
    try:
        url = make_url(source) if "://" in source else make_url("sqlite://").set(database=source)
        with tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {}
            if url.get_backend_name() == "sqlite":
                if not url.database:
                    raise ValueError(
                        f"{without_password(source)} names no file. A SQLite URL has three "
                        "slashes, as in sqlite:///study.db."
                    )
                url = url.set(database=_copy_database(_file_of(url), Path(folder)), query={})
            elif url.get_backend_name() == "postgresql":
                options["execution_options"] = {"postgresql_readonly": True}
            storage = RDBStorage(url.render_as_string(False), options, skip_table_creation=True)
            try:
                yield storage
            finally:
                storage.remove_session()
                storage.engine.dispose()
    except (
        SQLAlchemyError,
        sqlite3.Error,
        RuntimeError,
        optuna.exceptions.StorageInternalError,
    ) as error:
        cause = getattr(error.__cause__ or error, "orig", None) or error.__cause__ or error
        shown = without_password(source)
        raise ValueError(f"Cannot read an Optuna study from {shown}: {cause}") from error


def _file_of(url: URL) -> Path:
    """Careful users write sqlite:///file:study.db?mode=ro&uri=true."""
    name = url.database or ""
    if "uri" in url.query and name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return Path(name).expanduser()


def _header(path: Path) -> bytes:
    path = path.expanduser()
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES).removeprefix(codecs.BOM_UTF8)


def _copy_database(path: Path, folder: Path) -> str:
    """Optuna creates a database that is missing, and stamps one that is not its own."""
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}.")
    path = path.resolve()
    # Without its log nobody has the database open, so it can be read without making one.
    is_at_rest = uses_write_ahead_log(_header(path)) and not Path(f"{path}-wal").exists()
    uri = f"{path.as_uri()}?mode=ro{'&immutable=1' if is_at_rest else ''}"
    with (
        closing(sqlite3.connect(uri, uri=True)) as original,
        closing(sqlite3.connect(folder / "study.db")) as copy,
    ):
        original.backup(copy)
    return str(folder / "study.db")
