"""Save-then-load for every kind of surrogate, with any part of its file changed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas_surrogate.catalog import KINDS
from tests.stored_files import AWKWARD_VALUES, SURROGATES, check_file, replaced, routes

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
