import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

import nas_surrogate as ns
from benchmarks.surrogates import fit_lemur_prior as fit_prior
from benchmarks.surrogates.export_trees import export_boosting, export_forest
from nas_surrogate import catalog
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.trees import TreeEnsemble, evaluate_terms

CARD = Card(name="toy", target="accuracy", direction="maximize", units="")
NODES = {
    "term": [0, -1, -1, 1, -1, -1],
    "number": [2, 10, 20, 0.5, 1, 2],
    "left": [1, 0, 0, 4, 0, 0],
    "unknown_left": [1, 0, 0, 0, 0, 0],
}


def toy(**changes):
    return TreeEnsemble(["a", "a/b"], 100, [0, 3], {**NODES, **changes}, CARD)


def test_adds_up_a_leaf_of_each_tree_and_routes_unknown_values(tmp_path):
    stored = shutil.copy(Path(__file__).parents[1] / "fixtures" / "trees-v1.json", tmp_path)
    table = {"a": [2, 3, math.nan], "b": [4, 1, 1]}
    for trees in (toy(), ns.load(stored)):
        assert trees.predict(table).tolist() == [100 + 10 + 1, 100 + 20 + 2, 100 + 10 + 2]


def test_predicts_as_the_scikit_learn_model_that_it_was_exported_from():
    rng = np.random.default_rng(0)
    terms = [parse(term) for term in fit_prior.TERMS]
    names = sorted({name for term in terms for name in term.inputs})
    table = pd.DataFrame(rng.random((700, len(names))), columns=names)
    target = table["lr"] * table["batch"] + (table["epoch"] > 0.5)
    table = table.mask(rng.random(table.shape) < 0.1)
    values = evaluate_terms(terms, table)
    model = HistGradientBoostingRegressor(max_iter=20).fit(values, target)
    assert export_boosting(model, fit_prior.TERMS, CARD).predict(table) == pytest.approx(
        model.predict(values), abs=1e-4
    )


def test_many_rows_at_once_predict_as_each_does_alone():
    values = [math.nan, -math.inf, 0, 0.5, 1, 2, 3, 4, math.inf]
    table = pd.DataFrame([(a, b) for a in values for b in values], columns=["a", "b"])
    for trees in (toy(), toy(term=[-1, -1, -1, 1, -1, -1]), toy(term=[-1] * 6)):
        alone = [trees.predict(row).item() for row in table.to_dict("records")]
        assert trees.predict(table).tolist() == alone


def test_an_exported_forest_predicts_as_scikit_learn_does():
    table = pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["a", "b"])
    model = RandomForestRegressor(10, random_state=0).fit(table[:200], table["a"][:200] ** 2)
    predicted = export_forest(model, ["a", "b"], CARD).predict(table)
    assert predicted == pytest.approx(model.predict(table), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"left": [0, 0, 0, 4, 0, 0]}, "loop"),
        ({"left": [1, 0, 0, 5, 0, 0]}, "nodes.left"),
        ({"term": [2, -1, -1, 1, -1, -1]}, "nodes.term"),
        ({"term": [0, -1]}, "6 finite numbers"),
        ({"number": ["2", 1, 1, 1, 1, 1]}, "nodes.number"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        toy(**changes)


def test_the_prior_is_small():
    assert (Path(ns.__file__).parent / catalog.BUILT_IN["lemur-prior"]).stat().st_size < 2_000_000
