import optuna
import pytest

from nas_surrogate.optuna import explain, gate
from tests.studies import SMALL, follow, formula, new_study, objective, rising


@pytest.fixture(scope="module")
def study():
    study = new_study(surrogate=formula("x"))
    study.optimize(objective, n_trials=120)
    return study


def test_has_a_decision_and_a_reason_for_each_trial(study):
    table = explain(study)
    assert table["number"].tolist() == list(range(120))
    assert table["steps"].tolist() == [len(t.intermediate_values) for t in study.trials]
    assert set(table["steps"][table["decision"] == "rejected"]) == {0}
    assert set(table["state"][table["decision"] == "stopped"]) == {"PRUNED"}
    assert table["value"].max() == study.best_value
    rejected = table["reason"][table["decision"] == "rejected"].iloc[-1]
    for part in ("chance of ending above", "guess at weight", "trained trials", "is needed"):
        assert part in rejected


@pytest.mark.parametrize(
    ("direction", "transform"),
    [("maximize", lambda v: v), ("maximize", lambda v: 100 * v), ("minimize", lambda v: 1 - v)],
)
def test_forecasts_are_in_the_studys_units_and_mostly_hold(direction, transform):
    study = new_study(direction, surrogate=formula("x"))
    study.optimize(lambda trial: objective(trial, transform), n_trials=120)
    table = explain(study)
    table["actual"] = [transform(0.1 + 0.8 * trial.params["x"]) for trial in study.trials]
    table = table.dropna(subset="prediction")
    assert len(table) > 100
    assert table["prediction"].between(table["low"], table["high"]).all()
    assert table["actual"].between(table["low"], table["high"]).mean() > 0.75
    assert table["prediction"].corr(table["actual"]) > 0.7


def test_forecasts_without_the_gate_and_without_curves():
    def no_curves(trial):
        x = trial.suggest_float("x", 0, 1)
        gate(trial, SMALL)
        return x

    for function in (no_curves, lambda t: follow(t, rising(t.suggest_float("x", 0, 1)))):
        study = new_study()
        study.optimize(function, n_trials=60)
        assert explain(study)["prediction"][15:].notna().all()


def test_explains_an_empty_study_and_one_that_never_used_us():
    plain = optuna.create_study()
    assert "reason" in explain(plain)
    plain.optimize(lambda trial: 1.0, n_trials=1)
    assert explain(plain)["decision"].tolist() == ["kept"]
