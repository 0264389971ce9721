import itertools
import math
import pickle
import pickletools

import numpy as np
import optuna
import pytest
import torch
from optuna.trial import TrialState
from torch import nn

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.decisions.proposer import Proposer
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, explain, gate
from tests.studies import EPOCHS, follow, messages, rising

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::optuna.exceptions.ExperimentalWarning"
)


def new_study(*arguments, direction="maximize", pruner=None, storage=None, seed=0, **options):
    return optuna.create_study(
        direction=direction,
        sampler=SurrogateSampler(*arguments, seed=seed, **options),
        pruner=pruner or SurrogatePruner(max_steps=EPOCHS),
        storage=storage,
    )


def quality(trial, peak=0.7):
    x, y = (trial.suggest_float(name, 0, 1) for name in "xy")
    return 0.9 - (x - peak) ** 2 - (y - 0.2) ** 2


def bowl(trial, peak=0.7):
    return follow(trial, rising(quality(trial, peak)))


def all_params(study):
    return [trial.params for trial in study.trials]


@pytest.mark.parametrize(
    "pruner",
    [
        SurrogatePruner(max_steps=EPOCHS),
        SurrogatePruner(mode="fast"),
        optuna.pruners.NopPruner(),
        optuna.pruners.MedianPruner(),
        optuna.pruners.HyperbandPruner(1, EPOCHS),
        optuna.pruners.PatientPruner(SurrogatePruner(), 0),
    ],
    ids=lambda pruner: type(pruner).__name__,
)
@pytest.mark.usefixtures("still_clock")
def test_it_finds_the_peak_with_any_pruner(pruner):
    def shortfall(kind):
        studies = [
            optuna.create_study(
                study_name=str(seed), direction="maximize", sampler=kind(seed=seed), pruner=pruner
            )
            for seed in range(3)
        ]
        for study in studies:
            study.optimize(bowl, n_trials=30)
        return np.mean([0.9 - study.best_value for study in studies])

    assert shortfall(SurrogateSampler) < shortfall(optuna.samplers.RandomSampler) / 3


@pytest.mark.parametrize("seed", range(4))
def test_it_does_not_stay_at_the_edge_beside_a_peak(seed):
    study = new_study(pruner=optuna.pruners.MedianPruner(), seed=seed)
    study.optimize(bowl, n_trials=30)
    assert study.best_params["y"] == pytest.approx(0.2, abs=0.07)


def test_it_minimises_an_objective_without_reports():
    study = new_study(direction="minimize")
    study.optimize(lambda trial: -quality(trial), n_trials=30)
    assert study.best_value < -0.897


@pytest.mark.parametrize("max_steps", [EPOCHS, None])
def test_it_learns_from_pruned_trials_alone(max_steps):
    def always_pruned(trial):
        trial.report(quality(trial), 0)
        raise optuna.TrialPruned

    study = new_study(pruner=SurrogatePruner(max_steps=max_steps))
    study.optimize(always_pruned, n_trials=30)
    assert max(trial.intermediate_values[0] for trial in study.trials) > 0.895


def test_every_kind_of_parameter_stays_within_its_distribution():
    def objective(trial):
        kind = trial.suggest_categorical("kind", ["a", "b", None, True])
        n_layers = trial.suggest_int("n_layers", 1, 3)
        units = [trial.suggest_int(f"units_{i}", 8, 128, step=8) for i in range(n_layers)]
        only_b = trial.suggest_float("only_b", 0, 1, step=0.25) if kind == "b" else 0
        trial.suggest_int("below", 0, n_layers)
        trial.suggest_int("single", 3, 3)
        trial.suggest_int("wide", 1, 1000, log=True)
        trial.suggest_categorical("batch", [64, 16, 32.5])
        trial.suggest_float("eps", 1e-9, 1e-3, log=True)
        return sum(units) / 384 + only_b

    study = new_study()
    study.optimize(objective, n_trials=50)
    for trial in study.trials:
        optuna.trial.create_trial(params=trial.params, distributions=trial.distributions, value=0)
        assert type(trial.params["wide"]) is int
    assert study.best_value > 1.8


def test_the_first_learning_rates_suit_the_optimiser():
    rates = {"Adam": [], "SGD": []}
    for seed in range(30):
        trial = new_study(seed=seed).ask()
        kind = trial.suggest_categorical("optimizer", list(rates))
        rates[kind].append(math.log10(trial.suggest_float("lr", 1e-6, 1, log=True)))
    assert -3.3 < np.median(rates["Adam"]) < -2 and np.std(rates["Adam"]) < 0.8


def test_a_seed_repeats_a_search_and_another_does_not():
    studies = [new_study(seed=seed) for seed in (1, 1, 2)]
    for study in studies:
        study.optimize(bowl, n_trials=12)
    assert all_params(studies[0]) == all_params(studies[1]) != all_params(studies[2])


def test_a_resumed_or_pickled_search_goes_on_as_an_unbroken_one(tmp_path):
    url = f"sqlite:///{tmp_path}/study.db"
    unbroken, stored = new_study(), new_study(storage=url)
    for study in (unbroken, stored):
        study.optimize(bowl, n_trials=14)
    options = {"sampler": SurrogateSampler(seed=0), "pruner": SurrogatePruner(max_steps=EPOCHS)}
    resumed = optuna.load_study(study_name=None, storage=url, **options)
    unpickled = pickle.loads(pickle.dumps(unbroken))
    for study in (unbroken, resumed, unpickled):
        study.optimize(bowl, n_trials=6)
    assert all_params(resumed) == all_params(unbroken) == all_params(unpickled)


def test_running_trials_get_different_proposals():
    study = new_study()
    study.optimize(lambda trial: -abs(trial.suggest_int("n", 0, 30) - 20), n_trials=8)
    proposed = [study.ask().suggest_int("n", 0, 30) for _ in range(12)]
    assert len({*proposed, *(trial.params["n"] for trial in study.trials[:8])}) == 20


def test_a_small_space_is_covered_before_anything_is_repeated():
    study = new_study()
    study.optimize(lambda t: t.suggest_int("a", 0, 3) + t.suggest_int("b", 0, 2), n_trials=15)
    assert len({tuple(params.values()) for params in all_params(study)[:12]}) == 12


def test_threads_share_it():
    study = new_study()
    study.optimize(bowl, n_trials=40, n_jobs=4)
    assert study.best_value > 0.89


def test_it_completes_partly_fixed_parameters():
    study = new_study()
    study.optimize(bowl, n_trials=20)
    study.enqueue_trial({"y": 0.25})
    study.optimize(bowl, n_trials=1)
    assert study.trials[-1].params == {"x": pytest.approx(0.7, abs=0.3), "y": 0.25}


def test_it_steers_away_from_trials_that_fail():
    def fragile(trial):
        if (x := trial.suggest_float("x", 0, 1)) > 0.6:
            raise MemoryError
        return x

    study = new_study()
    study.optimize(fragile, n_trials=40, catch=MemoryError)
    assert study.best_value > 0.55
    assert len(study.get_trials(states=[TrialState.FAIL])) < 20


def test_it_leaves_the_big_models_that_its_prior_likes_if_they_all_fail():
    def too_big(trial):
        trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        if (width := trial.suggest_int("width", 8, 1024, log=True)) > 32:
            raise MemoryError
        return width

    study = new_study()
    study.optimize(too_big, n_trials=20, catch=MemoryError)
    assert len(study.get_trials(states=[TrialState.COMPLETE])) >= 10


def test_failures_that_have_no_cause_in_the_parameters_do_little_harm():
    study = new_study()
    study.optimize(lambda t: quality(t) + 0 / (t.number % 4), n_trials=40, catch=ZeroDivisionError)
    assert study.best_value > 0.895


def mlp(params):
    sizes = [16, *(params[f"units_{i}"] for i in range(params["n_layers"]))]
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


def n_params(params):
    return sum(tensor.numel() for tensor in mlp(params).parameters())


def bigger_is_better(trial):
    for index in range(trial.suggest_int("n_layers", 1, 3)):
        trial.suggest_int(f"units_{index}", 4, 128)
    return follow(trial, rising(n_params(trial.params) / 40_000))


@pytest.mark.parametrize("is_gated", [False, True])
def test_it_proposes_only_models_that_fit_and_goes_up_to_the_limit(is_gated):
    limit = SizeConstraint(max_params=1500)

    def objective(trial):
        for index in range(trial.suggest_int("n_layers", 1, 3)):
            trial.suggest_int(f"units_{index}", 4, 128)
        if is_gated:
            gate(trial, mlp(trial.params), (16,), constraints=[limit])
        return bigger_is_better(trial)

    study = new_study(mlp, (16,), constraints=[limit])
    study.optimize(objective, n_trials=30)
    # A model cannot be built before some trial has asked for each of its parameters.
    firsts = {trial.params["n_layers"]: trial for trial in reversed(study.trials)}.values()
    assert max(n_params(trial.params) for trial in study.trials if trial not in firsts) <= 1500
    assert 1400 < n_params(study.best_params) <= 1500
    assert list(explain(study)["params"]) == list(map(n_params, all_params(study)))


def test_with_limits_it_tries_small_models_while_none_can_be_built():
    def first_width(limits, seed):
        study = new_study(lambda p: Features(params=p["width"], macs=1), seed=seed, **limits)
        return study.ask().suggest_int("width", 1, 100)

    limited, free = (
        sum(first_width(limits, seed) for seed in range(4))
        for limits in ({"constraints": SizeConstraint(max_params=1_000_000)}, {})
    )
    assert limited < free / 2


def test_under_a_limit_it_trains_more_different_models_than_tpe_and_ends_better():
    limit = SizeConstraint(max_params=1500)

    def features(params):
        sizes = [16, *(params[f"units_{i}"] for i in range(params["n_layers"]))]
        count = sum((n_in + 1) * n_out for n_in, n_out in itertools.pairwise(sizes))
        return Features(params=count, macs=count)

    def objective(trial):
        for index in range(trial.suggest_int("n_layers", 1, 3)):
            trial.suggest_int(f"units_{index}", 4, 128)
        model = gate(trial, features(trial.params), constraints=limit).features
        return follow(trial, rising(model.params / 40_000))

    def outcome(sampler):
        study = optuna.create_study(
            direction="maximize", sampler=sampler, pruner=SurrogatePruner(max_steps=EPOCHS)
        )
        study.optimize(objective, n_trials=30)
        trained = {str(trial.params) for trial in study.trials if trial.intermediate_values}
        return len(trained), max(trial.value or 0 for trial in study.trials)

    ours = [outcome(SurrogateSampler(features, constraints=limit, seed=s)) for s in range(3)]
    tpe = [outcome(optuna.samplers.TPESampler(seed=s)) for s in range(3)]
    (n_ours, best_ours), (n_tpe, best_tpe) = np.mean(ours, axis=0), np.mean(tpe, axis=0)
    assert n_ours > 1.25 * n_tpe and best_ours >= best_tpe


def test_it_builds_few_models_and_leaves_the_random_numbers_alone(one_thread):
    built = []
    study = new_study(lambda params: built.append(params) or mlp(params), (16,))
    state = torch.get_rng_state()
    study.optimize(lambda t: t.suggest_int("n_layers", 1, 1) * t.suggest_int("units_0", 4, 999), 30)
    assert 30 <= len(built) < 100
    assert torch.equal(torch.get_rng_state(), state)


def test_a_build_that_always_fails_is_named_once_and_ends_nothing(caplog):
    study = new_study(mlp, (17,))
    study.optimize(bigger_is_better, n_trials=8)
    [message] = messages(caplog)
    assert "(17,)" in message and "input_shape" in message


def test_two_objectives_get_a_better_front_than_random_trials_give():
    def both(trial):
        size, x = trial.suggest_float("size", 0, 1), trial.suggest_float("x", 0, 1)
        return size**0.5 - 4 * (x - 0.3) ** 2 - trial.suggest_float("y", 0, 1), size

    def area(sampler):
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        study.optimize(both, n_trials=40)
        values = np.array([trial.values for trial in study.trials])
        limits = np.linspace(0, 1, 21)
        return np.mean([values[values[:, 1] <= limit, 0].max(initial=0) for limit in limits])

    # The true front has an area of 0.66.
    ours, drawn = (
        np.mean([area(kind(seed=seed)) for seed in range(4)])
        for kind in (SurrogateSampler, optuna.samplers.RandomSampler)
    )
    assert 0.66 - ours < (0.66 - drawn) / 2


def earlier(peak=0.7, *, direction="maximize", storage=None, name="old"):
    """On another scale and of another length, with a parameter that is later dropped."""

    def objective(trial):
        trial.suggest_int("dropped", 0, 5)
        error = [100 * (1 - value) for value in rising(quality(trial, peak), 4)]
        return follow(trial, error if direction == "minimize" else [-e for e in error])

    sampler = optuna.samplers.TPESampler(seed=1)
    study = optuna.create_study(
        direction=direction, sampler=sampler, storage=storage, study_name=name
    )
    study.optimize(objective, n_trials=30)
    return study


@pytest.mark.parametrize("kind", ["study", "file", "table", "on the pruner"])
def test_history_starts_a_search_near_the_peak_and_is_not_changed(kind, tmp_path):
    path = tmp_path / "old.db"
    old = earlier(
        direction="minimize" if kind == "file" else "maximize", storage=f"sqlite:///{path}"
    )
    before = path.read_bytes()
    if kind == "on the pruner":
        study = new_study(pruner=SurrogatePruner(history=[old]))
    else:
        study = new_study(
            history={"study": old, "file": path, "table": old.trials_dataframe()}[kind]
        )
    study.optimize(lambda t: (t.suggest_float("added", 0, 1), bowl(t))[1], n_trials=3)
    assert study.best_value > 0.885
    assert path.read_bytes() == before


@pytest.mark.parametrize(("direction", "is_followed"), [("maximize", True), ("minimize", False)])
@pytest.mark.usefixtures("still_clock")
def test_history_that_runs_against_the_default_prior_is_not_followed(direction, is_followed):
    def objective(trial):
        return follow(trial, rising(trial.suggest_int("width", 8, 512, log=True) ** 0.1 / 2))

    old = optuna.create_study(direction=direction, sampler=optuna.samplers.RandomSampler(0))
    old.optimize(objective, n_trials=20)
    study = new_study(pruner=SurrogatePruner(max_steps=EPOCHS, mode="fast"), history=old)
    study.optimize(objective, n_trials=3)
    leaders = [trial.params["width"] for trial in old.trials]
    assert all(trial.params["width"] in leaders for trial in study.trials) == is_followed
    assert study.trials[1].params["width"] > 128


def test_a_stray_word_in_a_table_of_history_is_named(tmp_path, caplog):
    rows = [f"{x},0.{n + 1}" for n, x in enumerate(["#DIV/0!", 0.5, 0.2, 0.7, 0.4])]
    (tmp_path / "old.csv").write_text("\n".join(["x,accuracy", *rows]))
    SurrogateSampler(history=tmp_path / "old.csv")
    [message] = messages(caplog)
    assert "x has '#DIV/0!' in row 1" in message


def test_the_reasons_say_which_earlier_search_is_trusted():
    study = new_study(history=[earlier(0.0, name="far"), earlier(0.7, name="near")])
    study.optimize(bowl, n_trials=25)
    reasons = explain(study)["reason"]
    weights = reasons.str.extract(
        r"'far' (?:at weight ([\d.]+)|overruled).*'near' at weight ([\d.]+)"
    )
    far, near = weights.dropna(subset=1).astype(float).fillna(0).iloc[-1]
    assert near > far + 0.3
    assert study.best_value > 0.897


def test_a_misleading_history_is_overruled():
    study = new_study(history=earlier(0.0))
    study.optimize(lambda trial: bowl(trial, 0.9), n_trials=30)
    assert study.best_value > 0.895


def test_history_proposes_nothing_that_the_new_space_forbids():
    def changed(trial, kinds, high):
        kind = trial.suggest_categorical("kind", kinds)
        return trial.suggest_int("n", 1, high) / 50 + (kind == "gone") + (kind == "new")

    old = new_study()
    old.optimize(lambda trial: changed(trial, ["gone", "kept"], 50), n_trials=15)
    for high in (20, 200):
        study = new_study(history=old)
        study.optimize(lambda trial, high=high: changed(trial, ["kept", "new"], high), n_trials=15)
        assert study.best_params == {"kind": "new", "n": pytest.approx(high, rel=0.1)}


@pytest.mark.usefixtures("still_clock")
def test_with_a_history_fast_mode_finishes_the_first_trial():
    study = new_study(pruner=SurrogatePruner(max_steps=EPOCHS, mode="fast"), history=earlier())
    study.optimize(bowl, n_trials=1)
    assert study.best_value > 0.88


def test_a_pickle_names_only_public_classes():
    options = {"constraints": SizeConstraint(max_params=9), "history": earlier()}
    study = new_study(mlp, (16,), pruner=SurrogatePruner("universal", history=earlier()), **options)
    study.optimize(bigger_is_better, n_trials=2)
    stored = pickle.dumps(study)
    texts = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    assert not [text for text in texts if text.startswith(("nas_surrogate.de", "nas_surrogate.lo"))]
    assert "history=['old']" in repr(pickle.loads(stored).pruner)


def test_a_fault_of_ours_warns_once_and_samples_at_random(monkeypatch):
    monkeypatch.setattr(Proposer, "propose", lambda *_: 1 / 0)
    study = new_study()
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        study.optimize(bowl, n_trials=3)
    assert len(caught) == 1 and len({trial.params["x"] for trial in study.trials}) == 3


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.Linear(1, 1),), {}, "function from a dict .* got a Linear"),
        ((Features(params=1, macs=1),), {}, "got a Features"),
        ((), {"constraints": [SizeConstraint(max_params=1)]}, "need build_model"),
        ((mlp, (16,)), {"constraints": [5]}, "got 5"),
        ((), {"seed": "a"}, "got 'a'"),
        ((), {"history": 3}, "got a int"),
        ((), {"history": "absent.db"}, "absent.db"),
    ],
)
def test_a_mistaken_setting_raises_at_once(arguments, options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        SurrogateSampler(*arguments, **options)
