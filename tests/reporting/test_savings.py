import dataclasses

import matplotlib.figure
import optuna
import pytest
from optuna.trial import TrialState

from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.optuna import explain, plot_forecasts, plot_savings
from nas_surrogate.reporting.savings import Ledger
from tests.reporting.pages import add, unpruned
from tests.studies import new_study, objective, rising

pytestmark = pytest.mark.filterwarnings("error")


def ledger(*runs, **more):
    """Of runs that are each their reports, their seconds and whether they finished."""
    return Ledger(
        [
            LoggedTrial(
                name=str(number),
                number=number,
                state="complete" if is_finished else "pruned",
                params={name: values[number] for name, values in more.items()},
                curve=dict.fromkeys(range(n_reports), 0.5),
                seconds=seconds,
            )
            for number, (n_reports, seconds, is_finished) in enumerate(runs)
        ]
    )


def axes():
    return matplotlib.figure.Figure().subplots()


def test_time_leads_and_leaves_out_what_every_trial_spends_on_starting(read):
    study = unpruned()
    for x, n_epochs in ((0.9, 10), (0.8, 10), (0.2, 2), (0.1, 2), (0.3, 4)):
        add(study, x, rising(x)[:n_epochs], is_finished=n_epochs == 10, seconds=30 + 5 * n_epochs)
    facts, page = read(study)
    saved = facts["saved"]
    assert (saved["spent"], saved["avoided"]) == (28, {"stopped": 8 + 8 + 6})
    assert saved["seconds_spent"] == 5 * 30 + 5 * 28
    assert saved["seconds_avoided"] == pytest.approx(5 * 22)
    assert saved["summary"][0].startswith("Cutting trials short saved about 110 s")
    assert "22 of 50 epochs" in saved["summary"][0]
    assert page.text.index("110 s") < page.text.index("of the best trial")
    spent, whole = plot_savings(study, ax=axes()).lines
    assert 60 * (whole.get_ydata() - spent.get_ydata())[-1] == pytest.approx(110)


def test_scattered_start_ups_are_not_multiplied_by_the_epochs():
    starts = [16.2, 17.5, 19.2], [13.9, 15.0, 17.4, 19.0, 20.9]
    runs = [(10, s + 0.8, True) for s in starts[0]] + [(1, s + 0.08, False) for s in starts[1]]
    assert ledger(*runs).savings().seconds_avoided == pytest.approx(5 * 9 * 0.08, rel=0.3)


def test_without_a_start_up_each_trial_has_its_own_pace():
    savings = ledger((10, 200, True), (10, 100, True), (1, 1, False), (2, 10, False)).savings()
    assert savings.seconds_avoided == pytest.approx(9 * 1 + 8 * 5)


def test_the_times_of_reports_tell_the_start_up_of_a_dry_run():
    trial = LoggedTrial(
        name="0",
        state="complete",
        params={},
        curve=dict.fromkeys(range(10), 0.5),
        seconds=21,
        decision="would be stopped: at epoch 2 of 10.",
    )
    assert Ledger([trial]).dry_savings().seconds_to_start is None
    timed = dataclasses.replace(trial, elapsed={step: 18 + step / 10 for step in range(10)})
    assert Ledger([timed]).dry_savings().seconds_avoided == pytest.approx(0.8)


@pytest.mark.parametrize("n_per_epoch", [1, 4])
def test_a_trial_saves_only_the_epochs_that_it_had_chosen(n_per_epoch):
    runs = [(8 * n_per_epoch, 8, True), (20 * n_per_epoch, 20, True), (n_per_epoch, 1, False)]
    savings = ledger(*runs, epochs=[8, 20, 4]).savings()
    assert savings.avoided == {"stopped": 3 * n_per_epoch}
    assert savings.seconds_avoided == pytest.approx(3)


def test_a_trial_that_was_trained_again_is_a_cost_and_no_loss(read):
    study = unpruned()
    for x, n_epochs in ((0.5, 10), (0.9, 3), (0.1, 2), (0.9, 10)):
        add(study, x, rising(x)[:n_epochs], is_finished=n_epochs == 10, seconds=n_epochs)
    facts, _ = read(study)
    assert [one["trial"] for one in facts["lost"]["candidates"]] == ["2"]
    assert facts["saved"]["seconds_avoided"] == pytest.approx(8 - 3)
    assert "5 of 30 epochs" in facts["saved"]["summary"][0]


def test_trials_that_a_scheduler_left_as_complete_count_as_stopped(read):
    study = unpruned()
    for number, n_epochs in enumerate([10, 10, 1, 1, 2, 10, 1, 4, 1, 2, 10, 1]):
        x = 0.8 + number / 100 if n_epochs == 10 else 0.2 + number / 100
        add(study, x, rising(x)[:n_epochs], seconds=n_epochs)
    facts, _ = read(study)
    assert facts["n_trials"] == {"finished": 4, "stopped": 8}
    assert facts["saved"]["seconds_avoided"] == pytest.approx(8 * 10 - 13)


@pytest.mark.parametrize(
    ("state", "why"), [(TrialState.PRUNED, "pruned before any report"), (TrialState.FAIL, "failed")]
)
def test_trials_that_never_trained_are_trouble_and_no_saving(read, state, why):
    study = unpruned()
    add(study, 0.5, rising(0.5), seconds=10)
    for _ in range(49):
        study.tell(study.ask(), state=state)
    facts, page = read(study)
    first = facts["next"]["summary"][0]
    assert first.startswith("Nearly nothing trained, 1 of 50") and why in first
    assert not facts["saved"]["avoided"] and "%" not in str(facts["saved"]["summary"])
    assert facts["next"]["trend"] == "unknown" and "stopped paying" not in page.text


def test_a_log_without_reports_claims_nothing_of_its_pruned_trials(read):
    study = unpruned()
    for number in range(20):
        study.tell(study.ask(), *([number] if number < 3 else [None, TrialState.PRUNED]))
    facts, page = read(study)
    assert "cannot tell" in facts["saved"]["summary"][-1] and "Nearly nothing" not in page.text


def test_plots_each_completed_trials_forecast():
    study = new_study()
    study.optimize(objective, n_trials=40)
    rows = explain(study).dropna(subset=["prediction", "value"])
    points = plot_forecasts(study, ax=axes()).containers[0].lines[0]
    assert points.get_xydata().tolist() == rows[["value", "prediction"]].to_numpy().tolist()


def test_without_times_the_epochs_are_plotted():
    study = unpruned()
    add(study, 0.9, rising(0.9))
    add(study, 0.1, rising(0.1)[:2], is_finished=False)
    assert plot_savings(study, ax=axes()).get_title() == "Epochs spent: 12 of 20"


@pytest.mark.parametrize("plot", [plot_forecasts, plot_savings])
def test_plots_say_when_there_is_nothing_to_show(plot):
    with pytest.raises(ValueError, match=r"No .* yet"):
        plot(optuna.create_study())
