import logging
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path, PureWindowsPath

import optuna
import pytest

from nas_surrogate._internal.sqlite import journal_of, read_only_uri
from nas_surrogate.logs.reading import read_logs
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


def test_a_damaged_database_is_not_taken_for_a_table(tmp_path):
    (tmp_path / "study.db").write_bytes(b"SQLite format 3\0" + bytes(100))
    with pytest.raises(ValueError, match="Cannot read an Optuna study"):
        read_logs(tmp_path / "study.db")


def in_another_process(script, path):
    code = f"import sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=0); {script}"
    return subprocess.run(
        [sys.executable, "-S", "-c", f"{code}; db.close()", path], capture_output=True, text=True
    )


@pytest.mark.parametrize("prefix", ["", "sqlite:///"])
def test_reading_a_study_that_this_process_writes_loses_no_trial(tmp_path, prefix):
    path = database(tmp_path / "study.db", "PRAGMA journal_mode = WAL;")
    study = optuna.create_study(storage=f"sqlite:///{path}")
    count = "print(*db.execute('SELECT count(*) FROM trials').fetchone())"
    for n_trials in (2, 4):
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
        assert len(read_logs(f"{prefix}{path}")[0].trials) == n_trials
        # A reader that finds no lock but its own deletes the log, in which we go on writing.
        assert in_another_process(count, path).stdout == f"{n_trials}\n"
        assert Path(f"{path}-wal").exists()


def test_telling_what_a_database_is_keeps_this_processs_locks(tmp_path):
    path = database(tmp_path / "old.db", OLD_STUDY)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert len(read_logs(path)[0].trials) == 3
        assert "locked" in in_another_process("db.execute('BEGIN IMMEDIATE')", path).stderr


def test_sqlite_tells_its_files_from_others_and_leaves_none_behind(tmp_path):
    for name, text in {"empty": "", "a byte": "x", "table": "lr,loss\n" * 999}.items():
        (tmp_path / name).write_text(text)
    database(tmp_path / "plain", "CREATE TABLE t (x);")
    database(tmp_path / "wal", "PRAGMA journal_mode = WAL; CREATE TABLE t (x);")
    (tmp_path / "cut short").write_bytes((tmp_path / "plain").read_bytes()[:200])
    found = {path.name: journal_of(path) for path in tmp_path.iterdir()}
    assert found == {
        **dict.fromkeys(["empty", "a byte", "table"]),
        **{"plain": "rollback", "cut short": "rollback", "wal": "wal"},
    }
    assert {path.name for path in tmp_path.iterdir()} == found.keys()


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
