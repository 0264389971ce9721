import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import nas_surrogate as ns
from nas_surrogate.accuracy.dataset.description import describe_dataset
from nas_surrogate.accuracy.dataset.surrogate import dataset_surrogate
from nas_surrogate.refitting.sources.gather import gather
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
    assert_array_equal(again.surrogate.predict(trials), afresh.surrogate.predict(trials))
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
