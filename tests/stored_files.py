"""What must hold for any formula text and any file. Property tests and the fuzzer share it."""

import copy
import json
import pickle
import warnings
from pathlib import Path

import numpy as np

from nas_surrogate import catalog
from nas_surrogate.formula.parser import parse

_FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*.json"))
_DOCUMENTS = (json.loads(path.read_text(encoding="utf-8")) for path in _FIXTURES)
# One stored file of each kind, by kind.
SURROGATES = {d["kind"]: d for d in _DOCUMENTS if "format" in d and d["format"] == "nas-surrogate"}
AWKWARD_VALUES = [
    *(None, True, 0, 1, -1, 2, 8, 0.5, 5e-324, 1e308, -1e308, 2**63, 10**400),
    *("", "x", "1", "1/x", "int8", "log1p", "attention", "\ud800", [], [0], [1, 2], ["x"], {}),
]


def routes(value, route=()):
    """The keys that lead to each part of a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*route, key)
            yield from routes(value[key], (*route, key))


def replaced(document, route, value):
    document = parent = copy.deepcopy(document)
    for key in route[:-1]:
        parent = parent[key]
    parent[route[-1]] = value
    return document


def check_text(text):
    """Text is refused with a position, or prints as text that means the same and has a value."""
    try:
        expression = parse(text)
    except ValueError as error:
        assert "at character" in str(error)
        return
    assert not np.isinf(expression.evaluate(dict.fromkeys(expression.inputs, 0.7))).any()
    try:
        assert parse(str(expression)) == expression
    except ValueError as error:
        assert "nesting" in str(error)  # Printing adds brackets to a chain of powers.


def check_file(path):
    """A file is refused by name, or survives a save and a pickle. Returns whether it loaded."""
    try:
        surrogate = catalog.load(path)
    except ValueError as error:
        assert path.name in str(error)
        return False
    surrogate.save(path)
    again = pickle.loads(pickle.dumps(catalog.load(path)))
    assert (again.card, str(again), repr(again)) == (
        surrogate.card,
        str(surrogate),
        repr(surrogate),
    )
    if surrogate.kind == "grouped" and surrogate.fallback is None:
        group = next(iter(surrogate.formulas))  # It rightly refuses rows that name no group.
        surrogate, again = surrogate.formulas[group], again.formulas[group]
    table = {name: [0.0, 1.0, 300.0] for name in (*surrogate.inputs, *surrogate.card.ranges)}
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(again.predict(table), surrogate.predict(table))
    assert (again.in_range(table) == surrogate.in_range(table)).all()
    return True
