from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_digits
from torch import nn

import nas_surrogate as ns
from nas_surrogate.dataset.description import describe_dataset
from nas_surrogate.dataset.surrogate import dataset_surrogate
from nas_surrogate.optuna import SurrogatePruner, gate

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def description():
    return describe_dataset(load_digits(return_X_y=True), n_train=1348, cache=False)


@pytest.fixture(scope="module")
def surrogate(description):
    return dataset_surrogate(description)


@pytest.fixture(scope="module")
def features():
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
    return ns.extract_features(model, (1, 8, 8))


def test_it_predicts_real_runs_on_a_source_that_it_was_not_fitted_on(surrogate):
    runs = pd.read_csv(ROOT / "benchmarks" / "recorded" / "dataset-runs.csv")
    runs = runs[runs["variant"] == "digits/whole"]
    table = pd.concat(runs.assign(epoch=e, actual=runs[f"accuracy_{e}"]) for e in (1, 5, 20))
    table = table.dropna(subset="actual")
    assert np.mean((surrogate.predict(table) - table["actual"]) ** 2) < table["actual"].var() / 2
    assert table["actual"].between(*surrogate.interval(table)).mean() > 0.7


def test_what_the_table_lacks_is_unknown(surrogate, features):
    table = {**features.columns(), "lr": [1e-4, 0.03]}
    slow, quick = predicted = surrogate.predict(table)
    assert 0 <= slow < quick - 0.2 < 0.8
    assert_array_equal(surrogate.predict({**table, "batch": np.nan, "epoch": 20}), predicted)
    assert surrogate.predict(features.columns()).shape == (1,)
    assert surrogate.in_range({"lr": [0.01, 50]}).tolist() == [True, False]


def test_usual_spellings_and_the_optimisers_name_are_read(surrogate):
    usual = {"learning_rate": 3e-4, "batch_size": 32, "epochs": 10, "optimizer": ["AdamW", "SGD"]}
    adam, sgd = predicted = surrogate.predict(usual)
    assert adam > sgd + 0.1
    ours = {"lr": 3e-4, "batch": 32, "epoch": 10, "adaptive": [1, 0]}
    assert_array_equal(surrogate.predict(ours), predicted)


def test_an_exports_columns_and_other_spellings_are_read(surrogate):
    expected = surrogate.predict({"lr": 3e-4, "batch": 32, "epoch": 10, "adaptive": [1, 0]})
    table = {"eta": 3e-4, "params_bs": 32, "n_epochs": 10, "params_optimizer": ["Lion", "SGD"]}
    assert_array_equal(surrogate.predict(table), expected)
    assert surrogate.predict({"optimizer": ["adam", "sgd"]}).shape == (2,)


@pytest.mark.parametrize(
    ("theirs", "ours", "values"),
    [
        *((name, "lr", [1e-6, 1e-3]) for name in ("LR", "learningRate", "init_lr", "config/lr")),
        ("Batch Size", "batch", [8, 512]),
        ("Max Epochs", "epoch", [1, 20]),
        ("current_epoch", "epoch", [1, 20]),
        ("Optimiser", "optimizer", ["adam", "sgd"]),
        ("num_params", "nn_total_params", [1e3, 1e7]),
        ("Leaf Layers", "leaf_layers", [3, 300]),
    ],
)
def test_a_name_matches_whatever_its_case_and_punctuation(surrogate, theirs, ours, values):
    rest = {"lr": 3e-3, "optimizer": "adam", "epoch": 10}
    rest.pop(ours, None)
    expected = surrogate.predict({**rest, ours: values})
    assert expected[0] != expected[1]
    assert_array_equal(surrogate.predict({**rest, theirs: values}), expected)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"params (M)": 2, "GMACs": 0.5}, {"nn_total_params": 2e6, "true_macs": 5e8}),
        ({"backbone_lr": 1e-6, "learning_rate": 0.01}, {"lr": 0.01}),
        ({"learning_rate": "constant", "learning_rate_init": 0.01}, {"lr": 0.01}),
        ({"lr": 0.01, "nn_dropout_count": 3, "dropout_type": "spatial"}, {"lr": 0.01}),
    ],
    ids=["units", "the plain name", "a schedule's name", "no rate of dropout"],
)
def test_of_similar_columns_the_right_one_is_read(surrogate, theirs, ours):
    assert_array_equal(surrogate.predict(theirs), surrogate.predict(ours))


def test_numbers_as_text_are_refused_under_any_name(surrogate):
    with pytest.raises(ValueError, match="'learningRate' must be numeric"):
        surrogate.predict({"learningRate": ["0.01"], "epoch": 5})


@pytest.mark.parametrize("lr", [1e-5, 1e-3, 0.1, np.nan])
def test_a_longer_run_is_never_predicted_to_be_worse(surrogate, features, lr):
    predicted = surrogate.predict({**features.columns(), "lr": lr, "epoch": np.arange(1, 200)})
    assert (np.diff(predicted) >= 0).all() and predicted[-1] > predicted[0]


def test_the_best_models_on_an_easy_set_are_not_tied_at_full_marks(description, features):
    easy = dataset_surrogate(replace(description, baseline=0.99))
    predicted = easy.predict({**features.columns(), "lr": 0.03, "epoch": [20, 35, 50]})
    assert 0.99 < predicted[0] < predicted[1] < predicted[2] < 1


def test_unfamiliar_data_widens_every_interval_also_after_a_save(description, tmp_path):
    usual = dataset_surrogate(replace(description, widening=1.0, notes=()))
    dataset_surrogate(replace(description, widening=2.0, notes=("Odd.",))).save(tmp_path / "s.json")
    strange, table = ns.load(tmp_path / "s.json"), {"lr": 0.03}
    below = [s.predict(table) - s.interval(table)[0] for s in (usual, strange)]
    assert below[1] == pytest.approx(2**0.5 * below[0]) and strange.card.limits[0] == "Odd."


def test_the_gate_prefers_what_it_predicts_to_be_good(surrogate, features):
    def objective(trial):
        trial.suggest_float("learning_rate", 1e-4, 0.05, log=True)
        gate(trial, features)
        return np.log(trial.params["learning_rate"])

    sampler = optuna.samplers.RandomSampler(0)
    pruner = SurrogatePruner(surrogate, max_steps=10)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=30)
    rates = study.trials_dataframe().groupby("state")["params_learning_rate"].median()
    assert rates["COMPLETE"] > 3 * rates["PRUNED"]
    assert any(surrogate.card.name in t.user_attrs["ns_decision"] for t in study.trials)


def test_the_first_file_format_still_predicts_the_same():
    stored = ns.load(ROOT / "tests" / "fixtures" / "dataset-v1.json")
    z = (np.array([-5, np.log(0.1)]) + 3) / 2  # The first rate is below the term's range.
    curve = (4 + 0.2 * z) * expit(z) * expit(-0.5 * z)
    loss, gain = 0.5 * (curve - 1 + [-0.8, 0.1])
    shipped = 0.6 + np.array([loss, 0.4 * gain / (0.4 + gain)])
    bump = 0.1 * 0.5 * np.exp(-np.array([0, 1]) / 2)
    expected = 100 * (shipped + 0.01 + 0.1 * (shipped - 0.1) / 0.5 + bump)
    assert stored.predict({"eta": [0.001, 0.1], "decay": [1, 3]}) == pytest.approx(expected)


def test_anything_but_a_description_is_refused():
    with pytest.raises(TypeError, match=r"dataset_surrogate\(describe_dataset"):
        dataset_surrogate("images.npz")
