"""Files past the stated limits, and saves that fail, each in a real process."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import nas_surrogate as ns
from nas_surrogate._internal.files import MAX_DEPTH, read_json, write_json
from nas_surrogate.tables import read_table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD = FIXTURES / "formula-v1.json"
PRELUDE = "import os, resource, signal, sys; import nas_surrogate as ns; load = ns.load\n"

LOAD_UNDER_A_CAP = """
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 128 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.setrecursionlimit(10**8)  # With this, only our own limit saves the stack.
for path in sys.argv[1:]:
    try:
        load(path)
    except ValueError as error:
        print(error)
"""


def python(script, *arguments):
    # Under a limit on file size, Python 3.11 would leave cut-off bytecode for every later import.
    return [sys.executable, "-B", "-c", PRELUDE + script, *map(str, arguments)]


def changed(kind, **model):
    document = json.loads((FIXTURES / f"{kind}-v1.json").read_text())
    parent = document["model"].get("sum", document["model"])
    parent.update(model)
    return json.dumps(document)


def test_files_past_a_limit_are_refused_under_a_memory_cap(tmp_path):
    cases = [
        ("", "limit of 16 MiB"),
        ("[" * 33 + "]" * 33, "limit is 32 levels"),
        ("[" * 5_000_000, "limit is 32 levels"),
        ('{"a":' * 1_000_000, "limit is 32 levels"),
        ("[" + "{}," * 5_000_000 + "{}]", "1,000,000 lists and objects"),
        ('"' + "\\\\" * 5_000_000, "not valid JSON"),
        (changed("formula", expression="x+" * 60_000 + "x"), "the limit is 100,000"),
        (changed("formula", expression="(" * 50_000 + "x"), "limit of 200 levels"),
        (changed("trees", terms=["x"] * 2_000_000), "50,000 texts"),
        (changed("trees", terms=["x+" * 49_000 + "x"] * 150), "1,000,000 characters"),
        (changed("device", terms=["x"] * 40_000), "1 to 1,000 formulas"),
    ]
    paths = [tmp_path / f"{index}.json" for index in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_text(content)
    os.truncate(paths[0], 2**33)
    lines = subprocess.check_output(python(LOAD_UNDER_A_CAP, *paths), text=True).splitlines()
    for line, path, (_, cause) in zip(lines, paths, cases, strict=True):
        assert path.name in line and cause in line


def test_brackets_in_text_are_not_nesting(tmp_path):
    value = ['"[{\\' * 100]
    for _ in range(MAX_DEPTH - 1):
        value = [value]
    write_json(tmp_path / "deep.json", value)
    assert read_json(tmp_path / "deep.json") == value
    with pytest.raises(ValueError, match="nested too deeply"):
        write_json(tmp_path / "deep.json", [value])


def test_a_write_that_fails_halfway_leaves_the_old_file_whole(tmp_path):
    path = Path(shutil.copy(OLD, tmp_path))
    script = "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
    script += "load('lemur-prior').save(sys.argv[1])"
    done = subprocess.run(python(script, path), capture_output=True, text=True)
    assert f"File too large: '{path}'" in done.stderr
    assert path.read_bytes() == OLD.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    mount = 'mount -t tmpfs -o size=16k disk "$0" && "$@"'
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    script = """
old, new = load("mnist"), load("lemur-prior")
os.chdir(sys.argv[1])
old.save("saved.json")
try:
    new.save("saved.json")
except OSError as error:
    print(error, os.listdir(), load("saved.json").card.name)
"""
    output = subprocess.check_output([*on_a_small_disk, *python(script, tmp_path)], text=True)
    assert output.endswith("No space left on device: 'saved.json' ['saved.json'] mnist\n")


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        (
            "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
            "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))",
            "SIGXFSZ",
        ),
        ("sys.addaudithook(lambda e, _: e == 'os.rename' and os.kill(os.getpid(), 9))", "SIGKILL"),
    ],
    ids=["while writing", "before replacing"],
)
def test_a_death_during_a_save_leaves_the_old_file_whole(tmp_path, death, cause):
    path = Path(shutil.copy(OLD, tmp_path))
    done = subprocess.run(
        python(f"new = load('lemur-prior')\n{death}\nnew.save(sys.argv[1])", path)
    )
    assert done.returncode == -getattr(signal, cause)
    assert path.read_bytes() == OLD.read_bytes()


def test_a_reader_and_a_kill_at_any_moment_find_a_whole_file(tmp_path):
    path = tmp_path / "saved.json"
    script = "both = load('mnist'), load('svhn')\nwhile True: [s.save(sys.argv[1]) for s in both]"
    with subprocess.Popen(python(script, path)) as child:
        try:
            while not path.exists():
                assert child.poll() is None
                time.sleep(0.01)
            names = {ns.load(path).card.name for _ in range(300)}
        finally:
            child.kill()
    assert names | {ns.load(path).card.name} <= {"mnist", "svhn"}


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="device or a pipe"):
        ns.load("mnist").save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("read", [ns.load, read_table, ns.describe_dataset])
def test_a_database_given_for_another_file_is_refused_unopened(tmp_path, read):
    path = tmp_path / "study.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("create table trials (value); begin exclusive")
        with pytest.raises(ValueError, match=r"study\.db.*SQLite database"):
            read(path)
        # Closing a handle of our own would have dropped the lock.
        other = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('begin exclusive')"
        done = subprocess.run([sys.executable, "-c", other, path], capture_output=True, text=True)
        assert "database is locked" in done.stderr
