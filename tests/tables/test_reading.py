import csv
import gzip
import io
import json
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest

from nas_surrogate.names import find_name
from nas_surrogate.tables import numeric_column, read_table, reading

CSV = "model,lr,accuracy,units,norm\nréseau,0.001,0.915,1024,true\nnone,1e-05,0.07,,false\n"
SEMICOLONS = CSV.replace(",", ";").replace(".", ",")
RECORDS = [
    {"model": "réseau", "lr": 0.001, "accuracy": 0.915, "units": 1024, "norm": True},
    {"model": "none", "lr": 1e-5, "accuracy": 0.07, "units": None, "norm": False},
]
EXPECTED = pd.DataFrame(RECORDS).astype({"units": "Int64"})


def workbook(*sheets, **options):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as writer:
        for number, sheet in enumerate(sheets, 1):
            sheet.to_excel(writer, sheet_name=f"s{number}", index=False, **options)
    return file.getvalue()


def archive(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr(name, content)
    return file.getvalue()


SAVED = {
    "plain": CSV,
    "semicolons": SEMICOLONS,
    "tabs": CSV.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": "\n".join(
        '"' + line.replace(";", '","') + '"' for line in SEMICOLONS.splitlines()
    ),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "title": "Results, March\nSeed,3\n\n" + CSV,
    "padded title": "Results, March;;;;\n;;;;\n" + SEMICOLONS,
    "comments": "# one, two, three, four, five, six\n" + CSV + "# done\n",
    "blank rows": CSV.replace("\n", "\n\n,,,,\n"),
    "padded cells": CSV.replace(",", " , "),
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "repeated header": CSV.replace("none", CSV.splitlines()[0] + "\nnone"),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "percent signs": CSV.replace("0.915", "91.5%").replace("0.07", "7 %"),
    "thousands": CSV.replace("1024", '"1,024"'),
    "thousands with points": SEMICOLONS.replace("1024", "1.024"),
    "full-width digits": CSV.replace("0.07", "".join(chr(ord(c) + 0xFEE0) for c in "0.07")),
    "words for missing": CSV.replace(",,", ",N/A,"),
    "padded comment": CSV + "# done,,,,\n",
    "trailing delimiters in rows": CSV.replace("e\n", "e,,\n"),
    "trailing delimiters in the header": CSV.replace("norm", "norm,,"),
    "a row of dashes": CSV.replace("norm\n", "norm\n,-,-,---,\n"),
    "gzip": gzip.compress(CSV.encode()),
    "workbook": workbook(EXPECTED, startrow=2, startcol=1),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json": json.dumps(RECORDS, indent=2),
    "quoted json numbers": json.dumps(RECORDS).replace("1024", '"1024"').replace("0.07", '"0.07"'),
    "json words for missing": json.dumps(RECORDS).replace("null", '"n/a"'),
    "wrapped json": json.dumps({"version": 1, "rows": RECORDS}),
    "json columns": EXPECTED.to_json(),
    "json split": EXPECTED.to_json(orient="split"),
    "json lists": json.dumps({name: [row[name] for row in RECORDS] for name in RECORDS[0]}),
    "parquet": EXPECTED.to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_table(read, form):
    pd.testing.assert_frame_equal(read(SAVED[form]), EXPECTED, check_exact=True)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CSV + "Total,0.00101,0.985,1024,\nAverage,0.0005,0.49,1024,\n", "above: Total, Average"),
        (CSV + "Mean:,0.0005,49.3%,1024,\n", "summaries of the rows above: Mean:"),
        (CSV + "max,,0.915,,\n", "summaries of the rows above: max"),
        (CSV + "# old,0.1,0.5\n", "left out as comments: 1, the first on line 4"),
        (CSV.encode("cp1252"), "read as Windows-1252"),
        (workbook(pd.DataFrame(), EXPECTED, EXPECTED[:1]), "Only the sheet 's2' is read, out of 2"),
    ],
    ids=["totals", "mean", "max", "comment", "cp1252", "sheets"],
)
def test_what_is_left_out_or_guessed_is_said(read, content, note):
    with pytest.warns(UserWarning, match=f"table: .*{note}"):
        pd.testing.assert_frame_equal(read(content), EXPECTED, check_exact=True)


def test_a_row_of_settings_that_was_commented_out_is_left_out(read):
    with pytest.warns(UserWarning, match="comments: 1"):
        assert read("lr,acc\n# 0.1,0.9\n0.2,0.8\n")["lr"].tolist() == [0.2]


def test_a_header_may_start_as_a_comment_does(read):
    assert read("# March\n# layers,acc\n1,0.9\n").to_dict("list") == {"# layers": [1], "acc": [0.9]}


@pytest.mark.parametrize(
    ("usual", "last", "cells"),
    [
        ("7", "007", ["7", "007"]),
        ("7", "", [7, pd.NA]),
        ("7", "0.5", [7.0, 0.5]),
        ("7", '"1,024"', [7, 1024]),
        ("0.5", "oom", ["0.5", "oom"]),
        ("0.5", "0.1234567890123456789", [0.5, 0.1234567890123456789]),
        ("107", "007", ["107", "007"]),
        ("9007199254740993", "n/a", [2**53 + 1, None]),
        ("12345", "9" * 30, [12345, 10**30 - 1]),
        ("", "none", [None, None]),
        ("", "relu", [None, "relu"]),
    ],
)
def test_a_cell_far_down_counts_as_much_as_the_first(read, usual, last, cells):
    column = read("a,b\n" + f"{usual},0.25\n" * 300 + f"{last},0.25\n")["a"]
    assert len(column) == 301
    found = [None if pd.isna(cell) else cell for cell in column.iloc[[0, -1]]]
    assert found == [None if pd.isna(cell) else cell for cell in cells]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("n_steps", [30_000, 300_000])
def test_a_cell_may_hold_a_long_curve(read, delimiter, n_steps):
    table = pd.DataFrame({"lr": [0.1, 0.2], "curve": [str([0.5] * n_steps), "[0.25]"]})
    limit = csv.field_size_limit()
    assert len(table["curve"][0]) > limit
    pd.testing.assert_frame_equal(read(table.to_csv(sep=delimiter, index=False)), table)
    assert csv.field_size_limit() == limit


def test_a_line_within_a_cell_is_no_row_though_it_looks_like_one(read):
    table = read('a,b\nx,1\n"y\nx,2\n\n# z\na,b\n",3\nx,4\n"y\n",5\n')
    assert table.to_dict("list") == {"a": ["x", "y\nx,2\n\n# z\na,b", "x", "y"], "b": [1, 3, 4, 5]}


def test_a_short_row_far_down_is_refused(read):
    with pytest.raises(ValueError, match="Line 602 has 1 cells"):
        read("a,b\n" + '"x\ny",1\n' * 300 + "z\nx,1\n")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("a,b\n01,1\n001,2\n", ["01", "001"]),
        ('a,b\n"64,32",0.5\n"128,64",0.1\n', ["64,32", "128,64"]),
        ("a,b\n1.234,1\n", [1.234]),
        ("a\n0,5\n1,25\n", [0.5, 1.25]),
        ("a,b\n-inf,1\n\N{MINUS SIGN}2,1\n", [-np.inf, -2]),
        ("a,b\n÷×°§,1\n€€¤,2\n", ["÷×°§", "€€¤"]),  # noqa: RUF001
        ("a,b\n9007199254740993,1\n", [2**53 + 1]),
        ('a,b\n"two\nlines",1\n', ["two\nlines"]),
        ("a,b\nx;y;z,1\nu;v;w,2\n", ["x;y;z", "u;v;w"]),
        ("a,b\nmax,1\nsum,2\nmean,3\n", ["max", "sum", "mean"]),
        ("a,lr,acc\navg,0.1,0.9\nmax,,0.95\n", ["avg", "max"]),
        ("a,lr,acc\nlp,0.1,0.9\nl2,0.1,0.8\nmax,,0.95\n", ["lp", "l2", "max"]),
        ("a,k\nlp,3\nlp,5\nmax,5\n", ["lp", "lp", "max"]),
        ("run,a\n# 1,0.9\n2,0.8\n", [0.9, 0.8]),
        ('run,a\n2,0.8\n"# 1",0.9\n', [0.8, 0.9]),
        ('a,b\n5" disk,1\n"say ""hi""",2\n', ['5" disk', 'say "hi"']),
        (",a,b\nfirst,x,y\n", ["x"]),
    ],
)
def test_cells_keep_their_meaning(read, content, cells):
    assert read(content)["a"].tolist() == cells


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n\nx;1,234\n", r"'1,234' \(line 3, column 'b'\) could be 1234 or 1.234"),
        ("a;b\nx;1.234\n", "could be 1.234 or 1234"),
        ("a;b\nx;0,5\ny;0.5\n", r"line 3.*decimal point.*line 2.*decimal comma"),
        ("a,b\nx,50%\ny,60\n", r"'60' \(line 3.*has none"),
        ("a,b\nx,50%\nx,0.0\nx,0.5\n", r"'0.5' \(line 4.*has none"),
        ("a,b,c\n1,2,3\n4,5\n", "Line 3 has 2 cells.*'4,5'"),
        ("a,b\n1,0,5\n", "Line 2 has 3 cells"),
        ('a,b\n1,"x\n2,y\n', "Line 2.*quote is never closed"),
        ("x,0.5\ny,0.6\n", "Line 1 should name the columns.*'0.5'"),
        ("1,2\na,b\n3,4\n", "line 1 above it is as wide"),
        ("a,b,a\n1,2,3\n", "two columns 'a'"),
        (b"a,b\n\x81\x8d,1\n", "another encoding"),
        (b"\xd0\xcf\x11\xe0\0\0", "binary data"),
        (b"PK\x03\x04", "damaged"),
        pytest.param(SAVED["gzip"][:-9], "damaged", id="cut gzip"),
        pytest.param(archive("a.csv", CSV), "an archive", id="zip"),
        pytest.param(archive("xl/workbook.xml", "<"), "damaged", id="bad workbook"),
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ('{"a": 1}\n{"a": x}\n', "Line 2 is not valid JSON"),
        ('{"a": 1}\n[2]\n', r"Record 2 is \[2\]"),
        ('{"a": 1, "a": 2}', "'a' appears more than once"),
        pytest.param("a," * 10_001 + "\n1\n", "10,002 columns, over the limit", id="wide"),
        pytest.param(
            "".join(f'{{"k{i}": 1}}\n' for i in range(8000)), "8,000 different keys", id="sparse"
        ),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="nesting"),
    ],
)
def test_errors_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"table: .*{message}"):
        read(content)


def test_limits(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_PARQUET_CELLS", 9)
    with pytest.raises(ValueError, match="10 cells, over the limit of 9"):
        read(SAVED["parquet"])
    monkeypatch.setattr(reading, "MAX_BYTES", 20)
    with pytest.raises(ValueError, match="limit of 20 bytes"):
        read(CSV)
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    for packed in (gzip.compress(CSV.encode() * 100), archive("xl/workbook.xml", CSV * 100)):
        with pytest.raises(ValueError, match="unpacked, is over the limit of 1,000 bytes"):
            read(packed)


def test_nested_objects_become_columns_and_lists_stay(read):
    table = read('{"p": {"n": 1, "o": {"lr": 0.1}}, "curve": [1, 2]}\n{"p": {}, "curve": [3]}')
    assert list(table) == ["p.n", "p.o.lr", "curve"]
    assert table["p.n"].dtype == "Int64"
    assert table["curve"].tolist() == [[1, 2], [3]]


@pytest.mark.parametrize("names", [["lr"], ["lr", "units"]])
@pytest.mark.parametrize("has_index", [True, False])
def test_a_saved_multi_index_gives_the_same_columns(read, names, has_index):
    table = pd.DataFrame({("value", ""): [0.5, 0.6], **{("params", n): [1, 2] for n in names}})
    saved = read(table.to_csv(index=has_index)).drop(columns="Unnamed: 0", errors="ignore")
    assert list(saved) == ["value", *(f"params.{name}" for name in names)]
    pd.testing.assert_frame_equal(saved, read_table(table))


def test_a_dataframe_gives_up_its_index_and_is_not_changed():
    source = pd.DataFrame({"run": [7], " loss ": [0.5]}).set_index("run")
    table = read_table(source)
    assert table.to_dict("records") == [{"run": 7, "loss": 0.5}]
    table.loc[0, "loss"] = 1.0
    assert source.to_dict() == {" loss ": {7: 0.5}}


def test_a_column_is_found_however_it_is_spelled():
    table = pd.DataFrame(columns=["Run ID", "Époque", "val/acc", "lr", "LR"])
    assert find_name(table, "trial", "run_id", "lr") == "Run ID"
    assert find_name(table, "epoque") == "Époque"
    assert find_name(table, "val_acc") == "val/acc"
    assert find_name(table, "LR") == "LR"
    assert find_name(table, "run") is None
    with pytest.raises(ValueError, match="could each be 'Lr'"):
        find_name(table, "Lr")


def test_numeric_column_points_at_the_word(read):
    table = read("a,b\n1,0.5\n,failed\n")
    np.testing.assert_array_equal(numeric_column(table, "a"), [1, np.nan])
    with pytest.raises(ValueError, match="'b' must hold numbers, but has 'failed'"):
        numeric_column(table, "b")


def test_a_row_may_lack_the_cell_of_an_unnamed_last_column(read):
    assert read("a,b,\nx,1,note\ny,2\n")["Unnamed: 2"].isna().tolist() == [False, True]
