import numpy as np
import optuna
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import nas_surrogate as ns
from nas_surrogate.dataset.description import describe_dataset
from nas_surrogate.dataset.surrogate import dataset_surrogate
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.update import update


@pytest.fixture(scope="module")
def base():
    return dataset_surrogate(describe_dataset(load_digits(return_X_y=True), cache=False))


@pytest.fixture(scope="module")
def trials(base):
    """A user whose models get less far than predicted, and less far still with much decay."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"eta": 10 ** rng.uniform(-3, -1, 300), "decay": rng.random(300)})
    gain = base.predict({"lr": table["eta"]}) - 0.1
    return table.assign(
        accuracy=0.1 + gain * (0.9 - 0.4 * table["decay"]) + rng.normal(0, 0.01, 300)
    )


def error(surrogate, table):
    return np.mean((surrogate.predict(table) - table["accuracy"]) ** 2)


def test_five_trials_help_and_more_help_more(base, trials):
    rest = trials[100:]
    few, many = (update(base, gather(trials[:n])) for n in (5, 40))
    before = error(base, rest.rename(columns={"eta": "lr"}))
    assert error(few.surrogate, rest) < before / 2
    assert error(many.surrogate, rest) < error(few.surrogate, rest) / 4
    scores = many.surrogate.card.scores
    assert scores["mse_before"] == pytest.approx(before, rel=0.4)
    assert scores["mse_after"] < before / 10
    assert f"MSE {scores['mse_before']:.4f} to {scores['mse_after']:.4f}" in str(many)
    low, high = many.surrogate.interval(rest)
    assert rest["accuracy"].between(low, high).mean() > 0.8
    assert np.mean(high - low) < np.mean(np.diff(base.interval({"lr": rest["eta"]}), axis=0))


def test_the_stated_error_is_of_unseen_trials_even_if_each_has_many_reports(base):
    rng = np.random.default_rng(0)
    runs = pd.DataFrame({"trial": range(20), "lr": 0.01, "seedlike": rng.random(20)})
    runs["accuracy"] = rng.uniform(0.4, 0.9, 20)
    curves = pd.concat(runs.assign(epoch=epoch) for epoch in range(1, 7))
    result = update(base, gather(curves))
    assert result.surrogate.card.scores["mse_after"] > 0.7 * runs["accuracy"].var()


def test_a_long_log_is_thinned_but_keeps_every_trial(base, trials, monkeypatch):
    monkeypatch.setattr("nas_surrogate.refitting.update._MAX_ROWS", 30)
    runs = trials[:25].assign(trial=range(25))
    curves = pd.concat(
        runs.assign(epoch=e, accuracy=runs["accuracy"] * e / 9) for e in range(1, 10)
    )
    result = update(base, gather(curves))
    assert len(result.actual) == 30 and np.isin(runs["accuracy"] * 9 / 9, result.actual).all()


def test_percentages_give_the_same_update_in_percent(base, trials):
    shares, percents = (
        update(base, gather(trials[:8].assign(accuracy=trials["accuracy"] * factor))).surrogate
        for factor in (1, 100)
    )
    assert_allclose(percents.predict(trials), 100 * shares.predict(trials), rtol=1e-5)
    assert "percent" in percents.card.units


def test_it_saves_reports_and_can_be_updated_again(base, trials, tmp_path):
    first = update(base, gather(trials[:8].rename(columns={"decay": "<b>"})))
    first.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") >= 2 and "from 8 trials" in page and "<b>" not in page
    first.surrogate.save(tmp_path / "updated.json")
    loaded = ns.load(tmp_path / "updated.json")
    assert_array_equal(loaded.predict(trials), first.surrogate.predict(trials))
    again, afresh = (update(start, gather(trials[:12])) for start in (loaded, base))
    assert_allclose(again.surrogate.predict(trials), afresh.surrogate.predict(trials), rtol=1e-6)
    assert "replaced" in str(again) and "replaced" not in str(afresh)


def test_what_cannot_be_used_is_refused_by_name(base, trials):
    with pytest.raises(ValueError, match="'mnist' is of the kind 'formula'"):
        update(ns.load("mnist"), gather(trials))
    with pytest.raises(ValueError, match="'loss' is to minimize"):
        update(base, gather(trials.rename(columns={"accuracy": "loss"})))
    with pytest.raises(ValueError, match="'dataset' has 2 values"):
        update(base, gather(trials.assign(dataset=["a", "b"] * 150), group="dataset"))
    with pytest.raises(ValueError, match="different trials, but got 1"):
        update(base, gather(trials).take(np.array([0])))


RATES = np.geomspace(1e-4, 0.03, 12)
OPTIMIZERS = np.array(["Adam", "SGD", "SGD"] * 4)
MOMENTA = np.where(OPTIMIZERS == "SGD", np.linspace(0.95, 0, 12), np.nan)


@pytest.mark.parametrize(
    ("theirs", "ours", "values"),
    [
        ("bs", "batch", 256),
        ("mom", "momentum", MOMENTA),
        ("opt", "optimizer", ["Adam", "RMSprop", "SGD"] * 4),
        ("epochs", "epoch", 2),
        ("n_epochs", "epoch", [1, 5, 2] * 4),
    ],
    ids=["constant", "conditional", "optimiser", "run length", "searched run length"],
)
def test_the_users_table_is_read_alike_in_fitting_and_predicting(base, theirs, ours, values):
    accuracy = base.predict({"lr": RATES, ours: values})
    table = pd.DataFrame({"lr": RATES, theirs: values, "accuracy": accuracy})
    result = ns.refit(table, base=base)
    assert_allclose(result.before, accuracy)
    assert_allclose(result.surrogate.predict(table), accuracy, atol=1e-6)


def test_a_flag_that_happens_to_match_the_optimiser_does_not_replace_it(base):
    table = {"lr": RATES, "use_bn": OPTIMIZERS == "Adam", "optimizer": OPTIMIZERS}
    updated = ns.refit({**table, "accuracy": base.predict(table)}, base=base).surrogate
    other = {"lr": 3e-4, "use_bn": [False, True], "optimizer": ["RMSprop", "SGD"]}
    assert_allclose(updated.predict(other), base.predict(other), atol=1e-6)


def test_an_absent_conditional_parameter_is_where_it_was_fitted(base, trials):
    table = trials[:12].assign(decay=trials["decay"][:12].where(np.arange(12) % 2 == 0))
    rows = gather(table)
    updated = update(base, rows).surrogate
    assert_allclose(updated.predict(table), updated.predict(table.fillna(rows.fills)))


def test_a_parameter_with_a_reserved_name_is_not_ignored_in_silence(base, trials):
    result = ns.refit(trials[:5].rename(columns={"decay": "steps"}), base=base)
    assert "its own steps. Rename yours" in str(result)


def test_a_pruned_trial_counts_at_the_epochs_that_it_reached(base):
    study = optuna.create_study(direction="maximize")
    for number, rate in enumerate(RATES):
        study.enqueue_trial({"eta": rate})
        trial = study.ask()
        trial.suggest_float("eta", 1e-5, 1)
        curve = base.predict({"lr": rate, "epoch": range(1, 6 if number % 2 else 3)})
        for step, accuracy in enumerate(curve):
            trial.report(accuracy, step)
        if number % 2:
            study.tell(trial, curve[-1])
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    with pytest.warns(UserWarning, match="6 pruned"):
        result = ns.refit(study, base=base)
    assert len(result.actual) == 6 * 5 + 6 * 2
    assert_allclose(result.before, result.actual)
