import subprocess
import sys

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from nas_surrogate.logs.optuna_study import read_study, read_trial
from nas_surrogate.logs.record import DECISION_KEY, RECORD_KEY, Record


def test_every_field_of_a_trial_is_read():
    study = optuna.create_study(direction="maximize")
    study.set_user_attr("dataset", "digits")
    study.enqueue_trial({"lr": 0.5})
    record = Record(gate="passed", violations={"params": 0.25}, features={"true_macs": 7.0})
    for state in (TrialState.COMPLETE, TrialState.PRUNED):
        trial = study.ask({"lr": FloatDistribution(0.1, 1)})
        trial.report(0.3, 4)
        if state == TrialState.COMPLETE:
            trial.set_user_attr(RECORD_KEY, record.to_text())
            trial.set_user_attr(DECISION_KEY, "passed: it fits.")
            trial.set_user_attr("test", {"top1": 0.2})
        study.tell(trial, 0.9 if state == TrialState.COMPLETE else None, state)

    first, second = (read_trial(trial, ["accuracy"]) for trial in study.trials)
    assert (first.number, first.state, first.params) == (0, "complete", {"lr": 0.5})
    assert first.distributions == {"lr": FloatDistribution(0.1, 1)}
    assert (first.curve, first.results) == ({4: 0.3}, {"accuracy": 0.9})
    assert (first.record, first.features) == (record, {"true_macs": 7.0})
    assert (first.decision, first.attrs) == ("passed: it fits.", {"test.top1": 0.2})
    assert (first.is_enqueued, first.is_feasible) == (True, False)
    assert (second.number, second.state, second.results) == (1, "pruned", {})
    assert (second.is_enqueued, second.is_feasible, second.decision) == (False, True, "")

    log = read_study(study)
    assert log.objectives == {"value": "maximize"}
    assert log.trials[0].attrs == {"dataset": "digits", "test.top1": 0.2}


def test_pruners_do_not_pay_for_pandas_or_sqlalchemy():
    code = "import sys, nas_surrogate.logs.optuna_study; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"pandas", "sqlalchemy"} & set(done.stdout.split())
