import numpy as np
import pandas as pd
import pytest

from nas_surrogate._internal.columns import read_columns


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 0],
        pd.array([1, None, 0], dtype="Int64"),
        pd.array([True, None, False], dtype="boolean"),
        pd.Categorical([1, None, 0]),
        np.array([1, np.nan, 0], np.float32),
    ],
)
@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_numbers_of_any_type_become_floats(values, container):
    columns, n_rows = read_columns(container({"a": values, "text": "unused"}), ["a"])
    np.testing.assert_array_equal(columns["a"], np.array([1, np.nan, 0]), strict=True)
    assert n_rows == 3


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"a": 2}, [2]),
        ({"a": 2, "optimizer": "adam"}, [2]),
        ({"a": 2, "epoch": [1, 2, 3]}, [2, 2, 2]),
        ({"a": []}, []),
        ({"a": 10**30}, [1e30]),
        (pd.Series({"a": 2, "optimizer": "adam"}), [2]),
    ],
)
def test_a_scalar_fills_every_row(table, expected):
    assert read_columns(table, ["a"])[0]["a"].tolist() == expected


def test_rows_are_counted_when_no_column_is_read():
    assert read_columns(pd.DataFrame(index=range(4)), []) == ({}, 4)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"a": 1, "B": 2}, "no column 'b'.*'a', 'B'"),
        ({"a": 1, "b": "0.1"}, "'b' must be numeric.*'0.1'"),
        (pd.DataFrame({"a": [1], "b": ["adam"]}), "'b' must be numeric.*'adam'"),
        (pd.DataFrame({"a": [1], "b": pd.to_timedelta([1], "s")}), "'b' must be numeric"),
        ({"a": 1, "b": [1j]}, "'b' must be numeric"),
        ({"a": 1, "b": [[1], [1, 2]]}, "'b' must hold one number per row"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "b"]), r"'b'.*shape \(1, 2\)"),
        ({"a": [1], "b": [1, 2]}, "'a': 1, 'b': 2"),
    ],
)
def test_errors_name_the_column(table, cause):
    with pytest.raises(ValueError, match=cause):
        read_columns(table, ["a", "b"])


def test_a_bare_array_is_not_a_table():
    with pytest.raises(TypeError, match="ndarray"):
        read_columns(np.ones((2, 2)), ["a"])


def test_indicators_and_exported_names_are_derived():
    table = {"params_lr": [0.1, 0.2], "params_opt": ["adam", "sgd"], "a=b": ["x", None]}
    columns, _ = read_columns(table, ["lr", "opt=sgd", "a=b=x"])
    assert [column.tolist() for column in columns.values()] == [[0.1, 0.2], [0, 1], [1, 0]]
