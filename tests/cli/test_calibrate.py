import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from torch import nn

import nas_surrogate as ns
from nas_surrogate.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:The machine was busy")

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDTHS = (8, 32, 64, 128)
SPACE = f"""
from torch import nn

def samples():
    return [nn.Conv2d(16, width, 3) for width in {WIDTHS}]

def one():
    return nn.Conv2d(16, 8, 3)

def broken():
    yield one()
    yield 1 / 0
"""
MODELS = ("--models", "my_space:samples", "--input-shape", "16x12x12")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_space", raising=False)
    Path("my_space.py").write_text(SPACE)


def run(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_times_the_user_s_models_and_inspect_reads_the_profile(capsys):
    assert main(["calibrate", *MODELS, "--out", "laptop.json"]) == 0
    text = capsys.readouterr().out
    assert "conv_macs" in text and "Within 10%" in text and "Saved laptop.json" in text
    assert not list(Path().glob("*.partial"))
    words = "inspect", "my_space:one", "--input-shape", "16x12x12", "--surrogate", "laptop.json"
    entry = run(capsys, *words)["predictions"]["laptop.json"]
    features = ns.extract_features(nn.Conv2d(16, 8, 3), (16, 12, 12))
    assert entry["value"] == pytest.approx(ns.load("laptop.json").predict_ms(features))
    assert entry["notes"][0].startswith("90% interval")


def test_the_exported_script_times_the_probes_without_this_package(capsys):
    assert run(capsys, "calibrate", *MODELS, "--export", "out")["n_probes"] == 4
    blocked = "import runpy, sys; sys.modules.update(torch=None, nas_surrogate=None); "
    script = blocked + "runpy.run_path('out/time_probes.py', run_name='__main__')"
    subprocess.run([sys.executable, "-c", script], check=True)
    result = run(capsys, "calibrate", "--timings", "out/timings.csv")
    assert result["n_timings"] == 4
    assert (result["settings"]["threads"], result["settings"]["machine"]) == (1, None)
    assert main(["calibrate", *MODELS, "--export", "out"]) == 2
    assert pd.read_csv("out/timings.csv").ms.notna().all()


def test_an_export_without_onnx_leaves_no_folder(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["calibrate", *MODELS, "--export", "new/out"]) == 2
    assert "[latency]" in capsys.readouterr().err
    assert not Path("new").exists()


def test_an_export_that_fails_halfway_leaves_only_what_was_there():
    Path("out").mkdir()
    Path("out/probe_notes.txt").touch()
    assert main(["calibrate", "--models", "my_space:broken", *MODELS[2:], "--export", "out"]) == 2
    assert [path.name for path in Path("out").iterdir()] == ["probe_notes.txt"]


def test_the_exported_script_refuses_a_table_that_was_saved_differently(capsys, monkeypatch):
    run(capsys, "calibrate", *MODELS, "--export", "out")
    Path("out/timings.csv").write_text("probe;ms\nprobe_000;1,5\nprobe_001;\n")
    monkeypatch.setattr(sys, "argv", ["time_probes.py"])
    with pytest.raises(SystemExit, match="separated by commas"):
        runpy.run_path("out/time_probes.py", run_name="__main__")


def test_a_column_spoilt_by_one_word_is_not_dropped_in_silence(capsys):
    Path("t.csv").write_text("macs,width,ms\n1e6,1,1\n2e6,3,2\n4e6,oops,4\n8e6,5,8\n")
    with pytest.warns(UserWarning, match="'width' is not priced.*'oops'"):
        run(capsys, "calibrate", "--timings", "t.csv")


def test_timings_are_matched_by_name_as_a_spreadsheet_saves_them(capsys):
    run(capsys, "calibrate", *MODELS, "--export", "out", "--precision", "int8")
    rows = [f"C:\\probes\\probe_00{i}.onnx;{WIDTHS[i] // 4},5" for i in (2, 0, 3, 1)]
    Path("phone.csv").write_text("\r\n".join(["Probe;Latency (ms)", *rows]), encoding="utf-8-sig")
    run(capsys, "calibrate", "--timings", "phone.csv", "--probes", "out")
    profile = ns.load("device.json")
    features = ns.extract_features(nn.Conv2d(16, 96, 3), (16, 12, 12))
    assert profile.predict_ms(features) == pytest.approx(24.5, rel=0.1)
    assert profile.settings.precision == "int8"


def test_version_1_probes_still_fit(capsys):
    shutil.copy(FIXTURES / "probes-v1.json", "probes.json")
    Path("t.csv").write_text("probe,ms\nprobe_000,1\nprobe_001,4\nprobe_002,16\n")
    run(capsys, "calibrate", "--timings", "t.csv")
    features = ns.extract_features(nn.Conv2d(16, 256, 3), (16, 12, 12))
    assert ns.load("device.json").predict_ms(features) == pytest.approx(8, rel=0.1)
    Path("t.csv").write_text("probe,ms\nprobe_000,1\nprobe_009,4\n")
    assert main(["calibrate", "--timings", "t.csv"]) == 2
    assert "'probe_009', which is not one of the probes" in capsys.readouterr().err


def test_fits_a_table_of_features(capsys):
    Path("t.csv").write_text("macs,year,ms\n1e6,1,1\n2e6,3,2\n4e6,2,4\n8e6,1,8\n")
    assert "year" not in run(capsys, "calibrate", "--timings", "t.csv", "--term", "macs")["formula"]
    assert ns.load("device.json").predict({"macs": 6e6}) == pytest.approx([6], rel=0.05)


@pytest.mark.parametrize("terms", [(), ("--term", "cells")])
def test_a_profile_that_no_limit_takes_says_so_with_a_hint_that_works(capsys, terms):
    Path("t.csv").write_text("Num MACs,cells,ms\n1e6,1,1\n2e6,3,2\n4e6,2,4\n8e6,1,8\n")
    assert main(["calibrate", "--timings", "t.csv", *terms]) == 0
    text = capsys.readouterr().out
    assert "no limit can use it" in text and "Use it as" not in text
    with pytest.raises(ValueError, match="reads cells") as refusal:
        ns.LatencyConstraint(5, "device.json")
    hint = re.search("--term .*(?=, or)", str(refusal.value))[0]
    assert hint == "--term 'Num MACs'" and hint in text
    assert not run(capsys, "calibrate", "--timings", "t.csv", *shlex.split(hint))["caution"]
    ns.LatencyConstraint(5, "device.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--timings missing.csv", "missing.csv"),
        ("--timings t.csv --export out", "cannot go with --export"),
        ("--timings t.csv --out t.csv", "is one of the sources"),
        ("--term macs", "Add --timings"),
        ("--out nowhere/device.json", "folder that exists"),
        ("--threads 0", "whole number from 1"),
        ("--provider abacus", "not installed"),
        ("--models my_space", "module:callable"),
        ("--models my_space:absent", "AttributeError"),
        ("--models my_space:one --input-shape 16x12x12", "must be a list of models"),
        ("--models my_space:broken --input-shape 16x12x12", "ZeroDivisionError"),
        ("--models my_space:samples --input-shape 3x12x12", "(3, 12, 12)"),
    ],
)
def test_bad_input_exits_with_2(capsys, words, message):
    assert main(["calibrate", *words.split()]) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out
    assert not list(Path().glob("device.json*"))
