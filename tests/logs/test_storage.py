import logging
import sqlite3
from contextlib import closing
from pathlib import Path, PureWindowsPath

import pytest

from nas_surrogate.logs.reading import read_logs
from nas_surrogate.logs.sqlite_header import read_only_uri
from nas_surrogate.logs.storage import is_url, refuse_mistyped_url, without_password

OLD_STUDY = (Path(__file__).parents[1] / "fixtures" / "study-optuna-2.10.sql").read_text()


def database(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def test_an_old_optunas_file_is_read_and_stays_as_it_was(tmp_path, monkeypatch):
    path = database(tmp_path / "old.db", OLD_STUDY)
    before = path.read_bytes()
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    [log] = read_logs(path)
    assert (log.name, log.objectives) == ("old", {"value": "maximize"})
    assert [trial.state for trial in log.trials] == ["complete", "complete", "pruned"]
    assert (log.trials[1].curve, log.trials[1].results) == ({1: 1.25, 2: 1.5}, {"value": 1.5})
    assert log.trials[1].distributions["lr"].log
    assert (path.read_bytes(), logging.getLogger().handlers) == (before, [])


@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE trial_intermediate_values;",
        "DROP TABLE alembic_version; UPDATE version_info SET schema_version = 10;",
    ],
    ids=["damaged", "from before upgrades"],
)
def test_a_file_that_cannot_be_upgraded_says_to_export_a_table(tmp_path, change):
    path = database(tmp_path / "old.db", OLD_STUDY + change)
    with pytest.raises(ValueError, match=r"old Optuna.*trials_dataframe\(\).to_csv"):
        read_logs(path)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:p@ss?@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("postgresql://db:5432/x?password=sec@ret", "postgresql://db:5432/x"),
        ("sqlite:///a.db", "sqlite:///a.db"),
    ],
)
def test_passwords_are_hidden(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize(
    "url",
    [
        "nosuchdb:/ann:secret@/runs",
        "nosuchdb:ann:secret@/runs",
        "nosuchdb//ann:secret@/runs",
        "://ann:secret/secret@/runs",
        "nosuchdb:/runs?password=secret",
        "nosuchdb:/runs?password=secret@secret",
    ],
)
def test_a_mistyped_url_does_not_show_its_password(url):
    with pytest.raises(ValueError, match="looks like a mistyped URL") as caught:
        read_logs(url)
    assert "secret" not in str(caught.value)


def test_a_file_may_have_a_name_like_a_login(tmp_path):
    (tmp_path / "12:30@lab.csv").write_text("lr,loss\n0.1,2\n")
    assert read_logs(tmp_path / "12:30@lab.csv")[0].trials[0].results == {"loss": 2}


@pytest.mark.parametrize("path", [r"\\lab\runs\a.db", "//lab/runs/a.db", "C://me@lab/a.db"])
def test_a_path_of_windows_is_no_url(path):
    assert not is_url(path)
    refuse_mistyped_url(path)


def test_sqlite_gets_a_windows_share_as_a_path_and_not_as_a_host(tmp_path):
    assert (
        read_only_uri(PureWindowsPath(r"\\lab\runs\a b.db")) == "file:////lab/runs/a%20b.db?mode=ro"
    )
    assert read_only_uri(PureWindowsPath(r"C:\runs\a.db")) == "file:///C:/runs/a.db?mode=ro"
    # Here two slashes lead to the root, so SQLite itself can show that it takes the form.
    share = PureWindowsPath(f"/{database(tmp_path / 'a #1?.db', 'CREATE TABLE t (x)')}")
    with closing(sqlite3.connect(read_only_uri(share), uri=True)) as connection:
        assert connection.execute("SELECT name FROM sqlite_master").fetchall() == [("t",)]
