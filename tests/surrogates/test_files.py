"""Surrogate files: what is written, what is refused, and that any part of one may be changed."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas_surrogate import load
from nas_surrogate._internal.files import MAX_FILE_BYTES
from nas_surrogate.catalog import KINDS
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula
from tests.stored_files import AWKWARD_VALUES, SURROGATES, check_file, replaced, routes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formula-v1.json"
TEXT = FIXTURE.read_text()
ROWS = {"macs": [100, 400], "batch size": 4}


def card(**fields):
    return Card(name="n", target="t", direction="maximize", units="u", **fields)


def edited(field, value):
    document = parent = json.loads(TEXT)
    *route, last = field.split(".")
    for key in route:
        parent = parent[key]
    parent[last] = value
    return json.dumps(document)


def test_version_1_loads_from_anywhere_and_is_written_as_version_2(tmp_path):
    formula = load(shutil.copy(FIXTURE, tmp_path / "moved é.txt"))
    assert formula.predict(ROWS) == pytest.approx([20 - 1, 40 - 1])
    formula.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == TEXT.replace('"version": 1', '"version": 2')


def test_text_and_exports_undo_the_link():
    formula = load(FIXTURE)
    assert parse(str(formula)).evaluate(ROWS) == pytest.approx([19, 39])
    exported = formula.to_sympy()
    assert float(exported.subs(dict.fromkeys(exported.free_symbols, 10))) == pytest.approx(9)
    assert formula.to_latex().startswith(r"\exp") and formula.to_latex().endswith(" - 1")


def test_in_range_includes_the_ends_and_excludes_nan():
    table = {"macs": [99, 100, 1e6, math.nan, 500], "batch size": [1, 1, 8, 1, 9]}
    assert load(FIXTURE).in_range(table).tolist() == [False, True, True, False, False]
    assert Formula("x", card()).in_range({"x": [1, 2]}).tolist() == [True, True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors_load(tmp_path, encoding):
    (tmp_path / "f.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert load(tmp_path / "f.json").card == load(FIXTURE).card


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[:200], "not valid JSON.*line.*cut short"),
        ("", "not valid JSON"),
        ("[1]", "not a surrogate"),
        ('{"format": "nas-surrogate", "version": 3, "new": 1}', "version 3.*Upgrade"),
        ("[" * 100_000, "nested too deeply"),
        (TEXT.replace('"r2": 0.9', '"r2": 0.9, "r2": 0.1'), "'r2' appears more than once"),
        (TEXT.replace("0.9", "NaN"), "holds NaN"),
        (TEXT.replace("0.9", "1e999"), "finite number"),
        (TEXT.replace("0.9", "9" * 400), "finite number"),
        (TEXT.replace('"link"', '"lnk"'), "unknown field 'lnk'"),
        (TEXT.replace('"units": "ms",', ""), "lacks the field 'units'"),
        (edited("version", 0.5), "version must be a whole number"),
        (edited("kind", "spline"), "'spline'.*'formula'"),
        (edited("card.direction", "up"), "card.direction.*'up'"),
        (edited("card.ranges.macs", [2, 1]), "low <= high"),
        (edited("card.limits", "one"), "card.limits"),
        (edited("model.link", "probit"), "'log1p'.*'probit'"),
        (edited("model.expression", "round(macs)"), "Unknown function 'round'"),
        (edited("model.expression", "macs.real"), "no attributes"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match=rf"bad\.json.*{cause}"):
        load(tmp_path / "bad.json")


def test_every_field_refuses_a_wrong_type(tmp_path):
    document = json.loads(TEXT)
    fields = [*document, *(f"{part}.{key}" for part in ("card", "model") for key in document[part])]
    for field in [*fields, "card.ranges.macs", "card.scores.r2", "card.provenance.device"]:
        for value in (True, [[1]], {"a": None}):
            (tmp_path / "bad.json").write_text(edited(field, value))
            with pytest.raises(ValueError, match=field.split(".")[-1]):
                load(tmp_path / "bad.json")


def test_binary_and_oversized_files_are_refused(tmp_path):
    path = tmp_path / "model.pkl"
    path.write_bytes(b"\x80\x04\x95\xff\xfe")
    with pytest.raises(ValueError, match="not valid JSON"):
        load(path)
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 16 MiB"):
        load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")
def test_saving_keeps_links_and_permissions(tmp_path):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path)
    load("mnist").save(tmp_path / "link")
    assert load(path).card.name == "mnist"
    assert path.stat().st_mode & 0o777 == 0o640


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="nesting"):
        Formula(Expression(("x", *[Operator.ABS] * 300)), card()).save(tmp_path / "f.json")
    assert not list(tmp_path.iterdir())


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1), st.floats(allow_nan=False, allow_infinity=False))
def test_any_name_and_number_survive_a_save(tmp_path_factory, name, number):
    described = card(
        epoch=np.int64(3),
        ranges={name: (number, number)},
        scores={name: np.float32(0.1)},
        limits=[name],
    )
    formula = Formula(Expression((name, np.float64(number), Operator.POWER)), described)
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    formula.save(path)
    assert (load(path).expression, load(path).card) == (formula.expression, formula.card)


NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers()
VALUES = st.sampled_from(AWKWARD_VALUES) | NUMBERS | st.text(max_size=5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_refused_or_survives_a_save(kind, tmp_path):
    assert kind in SURROGATES, f"Add a stored {kind} to tests/fixtures."
    document, path, outcomes = SURROGATES[kind], tmp_path / "changed.json", set()

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(routes(document))), VALUES)
    def check(route, value):
        path.write_text(json.dumps(replaced(document, route, value)))
        outcomes.add(check_file(path))

    check()
    assert outcomes == {True, False}


def test_a_file_of_format_version_2_keeps_its_searches(tmp_path):
    stored = FIXTURE.with_name("formula-v2.json")
    load(stored).save(tmp_path / "again.json")
    document = json.loads(stored.read_text())
    assert json.loads((tmp_path / "again.json").read_text()) == document
    document["searches"]["old"][0]["curve"] = [0.1, "high"]
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"bad\.json.*curve must be a finite number"):
        load(tmp_path / "bad.json")
