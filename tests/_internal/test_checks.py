from collections.abc import Mapping
from typing import NamedTuple

import pytest

from nas_surrogate._internal.checks import read_as


class Axis(NamedTuple):
    name: str
    is_log: bool
    centre: float | None


KIND = {"axes": list[Axis], "points": Mapping[str, list[float]]}
AXIS = {"name": "lr", "is_log": True, "centre": None}


def test_a_stored_value_is_read_as_its_annotation():
    read = read_as(KIND, "model", {"axes": [AXIS], "points": {"a": [1, 2.5]}})
    assert read == {"axes": [Axis("lr", True, None)], "points": {"a": [1.0, 2.5]}}
    assert read["axes"][0].is_log is True


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": AXIS}, "model.axes must be a list"),
        ({"axes": [{**AXIS, "is_log": 1}]}, "model.axes.is_log must be true or false"),
        ({"axes": [{**AXIS, "centre": "0"}]}, "model.axes.centre must be a finite number"),
        ({"axes": [{"name": "lr"}]}, "lacks the field 'is_log'"),
        ({"points": {"a": [True]}}, r"Each of model.points\['a'\] must be a finite number"),
        ({"point": {}}, "unknown field 'point'"),
    ],
)
def test_a_wrong_part_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        read_as(KIND, "model", {"axes": [], "points": {}} | change)
