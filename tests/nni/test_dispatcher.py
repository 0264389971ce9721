"""What a resumed experiment knows of the trials that its stop cut short."""

import pytest

from nas_surrogate.nni import GatedTuner, SurrogateAssessor, explain
from tests.nni_databases import Database
from tests.nni_searches import SPACE, Listed, follow, run_trials, sized
from tests.studies import EPOCHS, rising

GOOD = {"x": 0.9, "width": 10}
POOR = {"x": 0.1, "width": 20}


def start(*proposals, **options):
    inner = Listed(proposals)
    tuner, assessor = GatedTuner(inner, sized, None), SurrogateAssessor(**options)
    tuner.update_search_space(SPACE)
    return inner, tuner, assessor


@pytest.mark.parametrize("has_tuner", [True, False])
def test_a_trial_that_nni_ran_again_counts_with_its_whole_curve(experiment, has_tuner):
    """NNI passes on none of its reports, and only a tuner gets its result."""
    database, curve = Database(experiment), rising(0.9)
    if has_tuner:
        _, tuner, assessor = start(GOOD)
        tuner.generate_parameters(0)
    else:
        assessor = SurrogateAssessor()
    database.trial("cut short", 0, GOOD, curve[:2], end=None)
    assessor.assess_trial("cut short", curve[:2])

    if has_tuner:
        _, tuner, assessor = start()
        tuner.import_data([])
    else:
        assessor = SurrogateAssessor()
    assessor.assess_trial("meanwhile", [0.5])
    database.trial("cut short", 0, GOOD, curve, final=0.91, end=None if has_tuner else "SUCCEEDED")
    if has_tuner:
        tuner.import_data([{"parameter": GOOD, "value": 0.91}])
    assert follow(assessor, "poor", rising(0.2)) < EPOCHS
    table = explain(experiment)
    assert list(table["trial_id"]) == ["cut short", "meanwhile", "poor"]
    assert list(table.loc[0, ["state", "steps", "value"]]) == ["COMPLETE", EPOCHS, 0.91]


def test_trials_that_had_each_others_parameters_run_again_with_their_own(experiment):
    database = Database(experiment)
    _, tuner, assessor = start(GOOD, POOR, max_reject_rate=0)
    tuner.generate_multiple_parameters([0, 1])
    for name, number, parameters in (("a", 0, GOOD), ("b", 1, POOR)):
        database.trial(name, number, parameters, [0.3], end=None, got=1 - number)
        assessor.assess_trial(name, [0.3])
    assert list(explain(experiment)["trial_id"]) == ["b", "a"]

    _, tuner, assessor = start()
    tuner.import_data([])
    for name, number, parameters in (("a", 0, GOOD), ("b", 1, POOR)):
        database.trial(name, number, parameters, rising(parameters["x"]), final=parameters["x"])
        tuner.import_data([{"parameter": parameters, "value": parameters["x"]}])
    table = explain(experiment)[["trial_id", "parameters", "value", "steps"]]
    assert table.values.tolist() == [["a", GOOD, 0.9, EPOCHS], ["b", POOR, 0.1, EPOCHS]]


def test_a_rerun_with_other_parameters_is_not_credited_to_the_first_ones(experiment):
    database = Database(experiment)
    _, tuner, assessor = start(GOOD, POOR, max_reject_rate=0)
    tuner.generate_multiple_parameters([0, 1])
    database.trial("a", 0, GOOD, final=0.1, got=1)
    tuner.receive_trial_result(1, POOR, 0.1, trial_job_id="a")
    database.trial("b", 1, POOR, [0.8], end=None, got=0)
    assessor.assess_trial("b", [0.8])

    _, tuner, assessor = start()
    tuner.import_data([])
    database.trial("b", 1, POOR, rising(0.1), final=0.1)
    tuner.import_data([{"parameter": POOR, "value": 0.1}])
    assert list(explain(experiment)["state"]) == ["RUNNING", "COMPLETE"]


def test_without_the_database_a_part_of_a_curve_is_not_taken_for_a_whole_one(experiment):
    _, tuner, assessor = start(GOOD)
    tuner.generate_parameters(0)
    assessor.assess_trial("cut short", rising(0.9)[:3])
    _, tuner, assessor = start()
    tuner.import_data([{"parameter": GOOD, "value": 0.9}])
    assert follow(assessor, "first whole one", rising(0.2)) == EPOCHS


def test_a_stopped_trial_whose_end_came_too_late_reaches_the_inner_tuner(experiment):
    database, curve = Database(experiment), rising(0.1)[:6]
    _, tuner, assessor = start(GOOD, POOR, max_reject_rate=0)
    database.trial("job0", 0, GOOD, rising(0.9), final=0.9)
    run_trials(tuner, [0], lambda parameters: parameters["x"], assessor)
    tuner.generate_parameters(1)
    database.trial("job1", 1, POOR, curve, end="USER_CANCELED")
    assessor.assess_trial("job1", curve)

    inner, tuner, assessor = start(GOOD)
    tuner.import_data([{"parameter": GOOD, "value": 0.9, "trialJobId": "job0"}])
    tuner.generate_parameters(1)
    assert inner.imported[1:] == [{"parameter": POOR, "value": curve[-1]}]
    assert list(explain(experiment)["state"]) == ["COMPLETE", "PRUNED", "RUNNING"]


def test_misses_that_a_resumed_tuner_proposes_again_do_not_end_the_search(experiment):
    proposals = [{"x": x / 10, "width": width} for x in range(8) for width in (90, 10)]

    def start_with(proposals):
        tuner = GatedTuner(Listed(proposals, None), sized, None, {"max_params": 300}, **patience)
        tuner.update_search_space(SPACE)
        return tuner

    patience = {"max_infeasible": 2}
    finished = run_trials(start_with(proposals), range(7), lambda parameters: 0.5)
    tuner = start_with([one for one in proposals if one not in finished])
    assert tuner.generate_parameters(7) == proposals[-1]
