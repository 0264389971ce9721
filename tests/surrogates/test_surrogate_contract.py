"""What every surrogate promises. A name added to the catalog is tested here at once."""

import json
import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

from nas_surrogate import catalog
from nas_surrogate.dataset.description import describe_dataset
from nas_surrogate.dataset.surrogate import dataset_surrogate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

N_ROWS = 16
# It is made for a dataset, so it has no built-in name.
FOR_A_DATASET = "baseline-plus-offset"


@pytest.fixture(params=[*catalog.BUILT_IN, FOR_A_DATASET], scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def surrogate(name):
    if name == FOR_A_DATASET:
        return dataset_surrogate(describe_dataset(load_digits(return_X_y=True), cache=False))
    return catalog.load(name)


@pytest.fixture
def table(surrogate):
    """Rows within the fitted ranges, with whole numbers for what looks like a count."""
    rng = np.random.default_rng(0)
    columns = {}
    for column in dict.fromkeys([*surrogate.inputs, *surrogate.card.ranges]):
        low, high = surrogate.card.ranges.get(column, (1.0, 10.0))
        values = rng.uniform(low, high, N_ROWS)
        columns[column] = values.round() if low.is_integer() and high.is_integer() else values
    return columns


def test_describes_itself(name, surrogate):
    card = surrogate.card
    assert card.name == name
    assert card.target and card.units and card.ranges and card.scores
    assert card.limits and card.provenance
    assert catalog.KINDS[surrogate.kind] is type(surrogate)
    assert len(set(surrogate.inputs)) == len(surrogate.inputs) > 0
    assert "object at 0x" not in str(surrogate)


def test_predicts_one_float_per_row(surrogate, table):
    before = {column: values.copy() for column, values in table.items()}
    predicted = surrogate.predict(table)
    assert (predicted.shape, predicted.dtype) == ((N_ROWS,), np.float64)
    assert np.isfinite(predicted).all() and np.ptp(predicted) > 0
    np.testing.assert_equal(table, before)
    assert surrogate.predict({column: [] for column in table}).shape == (0,)


def test_reads_columns_by_name_from_any_table(surrogate, table):
    frame = pd.DataFrame(table, index=range(N_ROWS, 0, -1)).iloc[:, ::-1].assign(note="text")
    lists = {column: values.tolist() for column, values in table.items()}
    assert_array_equal(surrogate.predict(frame), surrogate.predict(table))
    assert_array_equal(surrogate.predict(lists), surrogate.predict(table))


def test_rows_are_independent_and_scalars_broadcast(surrogate, table):
    expected = surrogate.predict(table)[3]
    row = {column: values[3] for column, values in table.items()}
    assert_allclose(surrogate.predict(row), [expected])
    first = surrogate.inputs[0]
    assert_allclose(surrogate.predict({**row, first: [row[first]] * 2}), [expected] * 2)


def test_a_bad_table_is_an_error_that_names_a_column(surrogate, table):
    first = surrogate.inputs[0]
    with pytest.raises(ValueError, match=first):
        surrogate.predict({**table, first: "many"})
    with pytest.raises(ValueError, match="|".join(surrogate.inputs)):
        surrogate.predict({"unrelated": [1.0]})


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e300, 1e300])
def test_wild_inputs_are_out_of_range_and_never_predict_infinity(surrogate, table, value):
    assert surrogate.in_range(table).all()
    for column in surrogate.card.ranges:
        wild = {**table, column: np.r_[value, table[column][1:]]}
        assert surrogate.in_range(wild).tolist() == [False] + [True] * (N_ROWS - 1)
        assert not np.isinf(surrogate.predict(wild)).any()


def test_survives_saving_and_pickling(surrogate, table, tmp_path):
    path = tmp_path / "saved.json"
    surrogate.save(path)
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["kind"] == surrogate.kind
    for copy in (catalog.load(path), pickle.loads(pickle.dumps(surrogate))):
        assert (copy.card, str(copy)) == (surrogate.card, str(surrogate))
        assert_array_equal(copy.predict(table), surrogate.predict(table))


def test_a_pickle_holds_the_saved_document_and_names_only_the_class(surrogate, tmp_path):
    surrogate.save(tmp_path / "saved.json")
    *names, text = (x for _, x, _ in pickletools.genops(pickle.dumps(surrogate)) if type(x) is str)
    kind = type(surrogate)
    assert names == ["builtins", "getattr", kind.__module__, kind.__name__, "_unpickle"]
    assert json.loads(text) == json.loads((tmp_path / "saved.json").read_text())


def test_a_pickle_from_a_later_release_asks_for_an_upgrade(surrogate):
    later = pickle.dumps(surrogate).replace(b'"version":2', b'"version":9')
    with pytest.raises(ValueError, match="Upgrade nas-surrogate"):
        pickle.loads(later)
