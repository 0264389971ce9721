import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula, GroupedFormula

CARD = Card(name="toy", target="accuracy", direction="maximize", units="")
FORMULAS = {
    "a": Formula("2*x", CARD),
    "b": Formula("x + y", CARD, defaults={"y": 100}),
    "c": Formula("7", CARD),
    "d": Formula("z", CARD),
}
GROUPED = GroupedFormula("task", FORMULAS, None, CARD)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"task": list("bacab?"), "x": range(6)}, [100, 2, 7, 6, 104, np.nan]),
        ({"task": list("bab"), "x": 1, "y": [5, 6, None]}, [6, 2, 101]),
        ({"task": list("ac"), "x": 3}, [6, 7]),
        ({"task": "a", "x": [1, 2]}, [2, 4]),
        ({"task": [], "x": []}, []),
    ],
)
def test_each_row_gets_the_formula_of_its_group(table, expected):
    assert_array_equal(GROUPED.predict(table), np.array(expected, float), strict=True)


def test_each_row_is_evaluated_once(monkeypatch):
    lengths, predict = [], Formula.predict

    def watched(formula, table):
        lengths.append(len(table["x"]))
        return predict(formula, table)

    monkeypatch.setattr(Formula, "predict", watched)
    GROUPED.predict({"task": list("ababa"), "x": range(5)})
    assert lengths == [3, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"task": list("ad"), "x": 1}, "no column 'z'.*'task', 'x'"),
        ({"task": list("ab"), "x": [1, 2, 3]}, "2 rows' groups, but has 3 rows"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        GROUPED.predict(table)
