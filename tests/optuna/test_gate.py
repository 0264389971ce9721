import contextlib
import itertools
import random
import re

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState
from torch import nn

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, explain, gate
from tests.studies import SMALL, follow, formula, is_rejected, new_study, objective, rising

pytestmark = pytest.mark.filterwarnings("error")


def rejected_share(trials):
    return np.mean([is_rejected(trial) for trial in trials])


def last_weight(study):
    weights = re.findall(
        r"guess (?:at weight ([\d.]+)|overruled)", " ".join(explain(study)["reason"])
    )
    return float(weights[-1] or 0)


def test_a_good_surrogate_rejects_the_poor_and_keeps_the_best():
    study = new_study(surrogate=formula("x"))
    study.optimize(objective, n_trials=100)
    assert rejected_share([t for t in study.trials if t.params["x"] < 0.5]) > 0.8
    assert study.best_params["x"] == max(trial.params["x"] for trial in study.trials)
    assert last_weight(study) > 0.5
    assert all(t.state == TrialState.PRUNED for t in study.trials if is_rejected(t))


@pytest.mark.parametrize("seed", range(3))
def test_a_backwards_surrogate_is_overruled(seed):
    study = new_study(seed=seed, surrogate=formula("-x"))
    study.optimize(objective, n_trials=100)
    assert last_weight(study) < 0.25
    assert rejected_share([t for t in study.trials[40:] if t.params["x"] > 0.9]) < 0.2


def test_a_useless_surrogate_loses_its_weight():
    study = new_study(surrogate=formula("noise"))
    study.optimize(objective, n_trials=150)
    assert last_weight(study) < 0.25


def test_learns_the_users_own_parameters_without_a_model():
    def own(trial):
        is_good = trial.suggest_categorical("kind", ["a", "b", "c"]) == "b"
        extra = trial.suggest_float("only_for_b", 0, 0.1) if is_good else 0
        gate(trial, None)
        return follow(trial, rising(0.3 + 0.4 * is_good + extra + trial.number % 7 / 1000))

    study = new_study()
    study.optimize(own, n_trials=120)
    late = study.trials[40:]
    assert rejected_share([t for t in late if t.params["kind"] != "b"]) > 0.7
    assert rejected_share([t for t in late if t.params.get("only_for_b", 0) > 0.08]) == 0


def test_the_gate_opens_when_nothing_can_be_predicted():
    def lottery(trial):
        trial.suggest_float("x", 0, 1)
        gate(trial, SMALL)
        return follow(trial, rising(random.Random(trial.params["x"]).random()))

    late = []
    for seed in range(4):
        study = new_study(seed=seed, surrogate=formula("x"))
        study.optimize(lottery, n_trials=160)
        late += study.trials[80:]
    assert rejected_share(late) < 0.25


@pytest.mark.parametrize("rate", [0, 0.3, 0.7, 0.95])
@pytest.mark.usefixtures("still_clock")
def test_the_rejected_share_never_passes_the_cap(rate):
    study = new_study(surrogate=formula("x"), max_reject_rate=rate, mode="fast")
    study.optimize(objective, n_trials=150)
    shares = np.cumsum([is_rejected(trial) for trial in study.trials]) / np.arange(1, 151)
    assert min(rate - 0.1, 0.8) <= shares.max() <= rate + 1e-9


def test_the_cap_lets_no_infeasible_candidate_through():
    def limited(trial):
        x = trial.suggest_float("x", 0, 1)
        model = Features(params=trial.suggest_int("params", 1, 200), macs=1)
        gate(trial, model, constraints=[SizeConstraint(max_params=100)])
        return follow(trial, rising(x))

    study = new_study(surrogate=formula("x"), max_reject_rate=0.1)
    study.optimize(limited, n_trials=100)
    table = explain(study)
    assert 0 < (table["gate"] == "rejected").sum() <= 0.1 * (table["params"] <= 100).sum()
    assert set(table["decision"][table["params"] > 100]) == {"infeasible"}


@pytest.mark.parametrize(
    ("surrogate", "reason"),
    [(formula("x", x=(0.4, 1)), "outside the range"), (formula("log(x - 0.4)"), "undefined")],
)
def test_a_prediction_that_cannot_be_trusted_rejects_nothing(surrogate, reason):
    study = new_study(surrogate=surrogate)
    study.optimize(objective, n_trials=100)
    assert rejected_share([t for t in study.trials if t.params["x"] < 0.4]) == 0
    assert rejected_share(study.trials) > 0
    trial = study.ask()
    trial.suggest_float("x", 0.1, 0.1)
    assert reason in gate(trial, SMALL).reason


def real_model(trial, lr_name="lr", batch_name="batch_size"):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 10))
    lr = trial.suggest_float(lr_name, 1e-5, 1e-2, log=True)
    trial.suggest_int(batch_name, 16, 256)
    gate(trial, model, input_shape=(3, 32, 32))
    return follow(trial, rising(lr**0.1))


def forecasts(*names, **options):
    study = new_study(**options)
    study.optimize(lambda trial: real_model(trial, *names), n_trials=9)
    return explain(study)["prediction"].dropna().tolist()


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (("learning_rate", "bs"), None),
        (("optim.LearningRate", "minibatch-size"), None),
        (("step", "n"), {"lr": "step", "batch": "n"}),
    ],
)
def test_usual_names_are_recognised_and_others_can_be_mapped(names, columns):
    assert forecasts(*names, columns=columns) == forecasts("lr", "batch") != forecasts("y", "x")


def test_a_parameter_suggested_after_the_gate_is_not_used_by_it():
    def late(trial):
        trial.suggest_float("noise", 0, 1)
        gate(trial, SMALL)
        return follow(trial, rising(trial.suggest_float("x", 0, 1)))

    study = new_study(surrogate=formula("x", x=(0, 1)))
    study.optimize(late, n_trials=60)
    assert rejected_share(study.trials) < 0.6
    assert study.best_params["x"] > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_the_best_of_four_architectures_wins_though_the_prior_likes_it_least(seed):
    finals = {1000: 0.9, 2000: 0.5, 3000: 0.6, 4000: 0.7}

    def repeats(trial):
        params = trial.suggest_categorical("size", list(finals))
        gate(trial, Features(params=params, macs=params))
        return follow(trial, rising(finals[params]))

    study = new_study(seed=seed, surrogate=formula("nn_total_params"))
    study.optimize(repeats, n_trials=40)
    assert study.best_params == {"size": 1000}


def test_every_choice_is_trained_before_it_can_be_rejected():
    def by_kind(trial):
        trial.suggest_categorical("kind", list("abcdef"))
        return objective(trial)

    study = new_study(surrogate=formula("x"))
    study.optimize(by_kind, n_trials=40)
    firsts = {trial.params["kind"]: trial for trial in reversed(study.trials)}
    assert (len(firsts), rejected_share(firsts.values())) == (6, 0)
    assert rejected_share(study.trials) > 0.5


@pytest.mark.usefixtures("still_clock")
def test_a_published_formula_has_no_say_on_depthwise_networks():
    def decide(n_depthwise):
        study = new_study(surrogate="universal", mode="fast")
        for layers in (300, 100, 20):
            trial, lemur = study.ask(), {"nn_total_layers": layers}
            model = Features(params=9, macs=9, lemur=lemur, depthwise_conv_count=n_depthwise)
            with contextlib.suppress(optuna.TrialPruned):
                gate(trial, model, force=layers > 20)
                study.tell(trial, follow(trial, rising(layers / 400)))
        return trial.user_attrs["ns_decision"]

    assert re.match(r"rejected.*gain is \d% .*universal at weight", decide(0))
    assert "universal at weight" not in decide(5)


def test_returns_the_features():
    decision = gate(new_study().ask(), nn.Linear(4, 2), (4,))
    assert (decision.features.params, decision.ms, decision.feasible) == (4 * 2 + 2, None, True)


@pytest.mark.parametrize(("force", "reason"), [(True, "forced"), (False, "passed: it was enq")])
def test_an_enqueued_trial_is_never_rejected_for_low_promise(force, reason):
    study = new_study(surrogate=formula("x"))
    study.optimize(objective, n_trials=30)
    study.enqueue_trial({"x": 0.0})
    trial = study.ask()
    trial.suggest_float("x", 0, 1)
    assert gate(trial, SMALL, force=force).reason.startswith(reason)


def test_never_raises_on_a_frozen_or_fixed_trial():
    study = new_study()
    study.optimize(objective, n_trials=10)
    before = study.best_trial.user_attrs
    for trial in (study.best_trial, optuna.trial.FixedTrial({})):
        assert not gate(trial, SMALL, constraints=[SizeConstraint(max_params=1)]).feasible
    assert objective(study.best_trial) == study.best_value
    assert study.best_trial.user_attrs == before


def test_with_another_pruner_it_rejects_nothing_feasible():
    study = new_study(pruner=optuna.pruners.NopPruner())
    study.optimize(objective, n_trials=30)
    assert {trial.state for trial in study.trials} == {TrialState.COMPLETE}


def test_warns_once_if_the_study_is_loaded_without_our_pruner():
    storage = optuna.storages.InMemoryStorage()
    new_study(storage=storage).optimize(objective, n_trials=2)
    with pytest.warns(UserWarning, match="pass pruner= to load_study") as caught:
        optuna.load_study(study_name=None, storage=storage).optimize(objective, n_trials=2)
    assert [warning.filename.endswith("studies.py") for warning in caught] == [True]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.Linear(4, 2), (5,)), {}, r"\(5,\)"),
        ((None,), {"constraints": [SizeConstraint(max_params=1)]}, "without a model"),
        ((SMALL,), {"constraints": [5]}, "got 5"),
    ],
)
def test_a_mistaken_call_raises(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gate(new_study().ask(), *arguments, **options)


def test_needs_a_trial():
    with pytest.raises(TypeError, match="before the ranks start"):
        gate(new_study(), SMALL)


@pytest.mark.parametrize("sampler", ["TPESampler", "NSGAIISampler", "RandomSampler"])
def test_two_objectives_lose_only_dominated_candidates(sampler):
    def truth(params):
        size = 10 ** (3 + 2 * params["size"])
        return params["size"] ** 0.5 - 2 * (params["x"] - 0.3) ** 2, int(size)

    def both(trial):
        accuracy, size = truth({name: trial.suggest_float(name, 0, 1) for name in ("size", "x")})
        gate(trial, Features(params=size, macs=size))
        return accuracy, size

    study = optuna.create_study(
        directions=["maximize", "minimize"],
        sampler=getattr(optuna.samplers, sampler)(seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(both, n_trials=80)
    rejected = [truth(trial.params) for trial in study.trials if is_rejected(trial)]
    front = [trial.values for trial in study.best_trials]
    dominated = {r for r, f in itertools.product(rejected, front) if f[0] >= r[0] and f[1] <= r[1]}
    assert len(rejected) >= 3
    assert dominated == set(rejected)
