"""The pages that need little from the reader, and the values that their comments promise."""

import re
from pathlib import Path

import pytest

import nas_surrogate as ns
from nas_surrogate._internal import files as json_file
from nas_surrogate.catalog import KINDS
from nas_surrogate.formula import parser
from nas_surrogate.latency.cost_model import MAX_TERMS
from nas_surrogate.surrogates import base as surrogate
from tests.manual import ROOT, run_page


def test_the_features_page(tmp_path):
    features = run_page("docs/features.md", tmp_path).names["features"]
    assert (features.params, features.macs, features.depth) == (11689512, 1814073344, 18)
    assert features.work["dense_conv"].n_calls == 17


def test_the_formulas_page(tmp_path):
    names, output = run_page("docs/formulas.md", tmp_path)
    formula, table = names["formula"], names["table"]
    assert formula.predict(table).round(3).tolist() == [-0.103, 0.549, 1.763]
    assert formula.in_range(table).tolist() == [True, True, False]
    assert "11,689,512" in output


def test_the_file_formats_page(tmp_path):
    def load(text):
        Path("example.json").write_text(text)
        print(ns.load("example.json"))

    assert "log(macs" in run_page("docs/file-formats.md", tmp_path, checks={"json": load}).output


def test_every_kind_of_surrogate_has_its_section():
    page = (ROOT / "docs/file-formats.md").read_text(encoding="utf-8")
    assert set(re.findall(r"### `model`, for the kind `(\w+)`", page)) == set(KINDS)


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "docs/file-formats.md").read_text(encoding="utf-8")
    section = page.partition("## Limits")[2].partition("\n## ")[0]
    assert [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", section)] == [
        json_file.MAX_FILE_BYTES // 2**20,
        json_file.MAX_DEPTH,
        json_file.MAX_CONTAINERS,
        surrogate.MAX_TEXTS,
        surrogate.MAX_TEXT_CHARACTERS,
        MAX_TERMS,
        parser.MAX_CHARACTERS,
        parser.MAX_NESTING,
    ]


def test_pages_whose_commands_can_only_be_checked(tmp_path):
    run_page("docs/benchmarks.md", tmp_path)
    run_page("docs/measurements.md", tmp_path)
    run_page("CONTRIBUTING.md", tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "python -m benchmarks.absent",
        "python -m benchmarks.search.arena DATA --absent",
        'pip install ".[absent]"',
        "make absent",
        "nas-surrogate inspect --absent",
        "true && false",
    ],
)
def test_a_wrong_command_fails_its_page(tmp_path, command):
    (tmp_path / "page.md").write_text(f"```sh\n{command}\n```\n")
    with pytest.raises(Exception, match=r"absent|false"):
        run_page(tmp_path / "page.md", tmp_path)
