"""``best_trial``, and what a study keeps of its limits. Greater widths score better."""

import json
import logging
import lzma
import pickle
import shutil
import warnings

import optuna
import pytest
from optuna.trial import TrialState

import nas_surrogate as ns
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency.export import exported_bytes
from nas_surrogate.limits.standings import standings
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna import best_trial, gate
from tests.boards import SHAPE, Board, board_profile, build, cnn, true_ms
from tests.release_1 import FOLDER
from tests.studies import follow, messages, rising

pytestmark = pytest.mark.filterwarnings("error")

WIDTHS = (16, 32, 48, 64)


def search(limits=(), widths=WIDTHS, study=None, **options):
    def objective(trial):
        width = trial.suggest_int("width", 1, 200)
        if not gate(trial, cnn(width), SHAPE, constraints=limits, **options).feasible:
            return 9.0 if not options.get("force") else follow(trial, rising(width / 100))
        return width / 100

    study = study or optuna.create_study(direction="maximize")
    for width in widths:
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=len(widths))
    return study


def best_width(*args, **options):
    return best_trial(*args, **options).params["width"]


def n_params(width):
    return 28 * width + (9 * width + 1) * width


@pytest.mark.parametrize(
    "limit",
    [
        ns.SizeConstraint(max_params=n_params(32)),
        ns.SizeConstraint(max_macs=200_000),
        ns.MemoryConstraint(max_file_bytes=50_000),
        ns.MemoryConstraint(max_file_bytes=20_000, precision="int8"),
        ns.MemoryConstraint(max_ram_bytes=2 * 32 * (36 + 16) + 9, precision="int8", ram_factor=2),
    ],
)
def test_a_limit_that_the_search_never_had_needs_no_model(limit, caplog):
    assert best_width(search(), limit) == 32
    assert messages(caplog) == []


def test_it_follows_the_direction_and_changes_nothing():
    study = search(study=optuna.create_study(direction="minimize"))
    before = study.trials
    winner = best_trial(study, ns.SizeConstraint(max_params=10**6))
    assert winner.number == best_trial(study).number == 0
    assert winner.user_attrs["ns_decision"].startswith(f"best: {n_params(16):,} parameters, within")
    assert study.trials == before and not study.user_attrs


@pytest.mark.parametrize(
    "make",
    [
        lambda width: ns.SizeConstraint(max_params=n_params(width)),
        lambda width: ns.MemoryConstraint(max_ram_bytes=4 * width * (36 + 16), ram_factor=1),
        lambda width: ns.CustomConstraint("width", lambda model: model[0].out_channels, width),
        lambda width: ns.LatencyConstraint(true_ms(width + 8), board_profile()),
    ],
)
def test_after_a_limit_is_tightened(make, caplog):
    study = search(make(64))
    assert best_width(study) == 64 and not messages(caplog)
    search(make(32), (8, 9), study)
    [message] = messages(caplog)
    assert message.startswith("2 finished trials") and "optuna.best_trial(study" in message
    assert study.best_params["width"] == 64
    assert [best_width(study, limits) for limits in ((), make(32), make(48))] == [32, 32, 48]


def test_with_none_it_gives_the_nearest_miss():
    limit = ns.SizeConstraint(max_params=n_params(16) // 2)
    nearest = f"nearest miss, by 100.0%, was trial 0: {n_params(16):,} parameters, over"
    with pytest.raises(ValueError, match=f"to meet the limits, of 4. The {nearest}"):
        best_trial(search(), limit)
    with pytest.raises(ValueError, match=f"No trial has finished.*{nearest}"):
        best_trial(search(limit), limit)
    with pytest.raises(ValueError, match="No trial has finished"):
        best_trial(optuna.create_study())


def test_a_made_up_result_never_counts_but_a_forced_one_may():
    tight, loose = ns.SizeConstraint(max_params=n_params(16)), ns.SizeConstraint(max_params=10**6)
    study = search(tight, (16, 64), prune_infeasible=False)
    search(tight, (32,), study, force=True)
    assert [best_width(study, limits) for limits in ((), tight, loose)] == [16, 16, 32]


@pytest.mark.skipif(optuna.__version__.startswith("4"), reason="It has no set_constraint.")
@pytest.mark.parametrize("max_params", [1, 10**6])
def test_the_users_own_constraint_holds(max_params):
    study = search(widths=(16,))
    trial = study.ask()
    gate(trial, cnn(8), SHAPE, constraints=ns.SizeConstraint(max_params), force=True)
    trial.set_constraint("heat", 1.0)
    study.tell(trial, 5.0)
    assert best_trial(study, ns.SizeConstraint(max_params=10**6)).number == 0


def test_a_trial_that_cannot_be_checked_is_not_returned_in_silence(caplog):
    study, limit = search(), ns.SizeConstraint(max_params=n_params(50))
    study.enqueue_trial({"width": 50})
    study.optimize(lambda trial: trial.suggest_int("width", 1, 200) / 100, n_trials=1)
    assert best_width(study, limit) == 48
    assert "passes over 1 better trials, such as number 4" in messages(caplog)[0]
    assert best_width(study, limit, build_model=build, input_shape=SHAPE) == 50

    new = ns.CustomConstraint("width", lambda model: model[0].out_channels, 40)
    with pytest.raises(ValueError, match="lacks the figures to check 5 of them: give build_model"):
        best_trial(study, new)
    assert best_width(study, new, build_model=build, input_shape=SHAPE) == 32
    assert best_width(study, new) == 32


def test_it_measures_the_leaders_best_first_and_the_study_keeps_that(tmp_path, caplog):
    storage, max_ms = f"sqlite:///{tmp_path}/study.db", 1.3 * true_ms(64)
    study = optuna.create_study(direction="maximize", storage=storage)
    search(ns.LatencyConstraint(max_ms, board_profile()), study=study)
    assert "predicted" in best_trial(study).user_attrs["ns_decision"]
    slow = Board(3.0)
    limit = ns.LatencyConstraint(max_ms, board_profile(), timer=slow)
    options = {"build_model": build, "input_shape": SHAPE}

    optuna.logging.set_verbosity(logging.INFO)
    logging.getLogger("optuna").addHandler(caplog.handler)
    try:
        winner = best_trial(study, limit, **options)
    finally:
        logging.getLogger("optuna").removeHandler(caplog.handler)
    assert slow.widths == [64, 48, 32] and winner.user_attrs["ns_latency_ms"] == 3 * true_ms(32)
    assert [message.partition(": measured")[0] for message in caplog.messages] == [
        "Trial 3 is passed over",
        "Trial 2 is passed over",
        "Trial 1 is the best within the limits",
    ]

    again = optuna.load_study(study_name=None, storage=storage)
    limit = ns.LatencyConstraint(max_ms, board_profile(), timer=slow)
    assert (
        best_width(again, limit, **options) == best_width(again, limit) == best_width(again) == 32
    )
    assert slow.widths == [64, 48, 32]
    sources = [one.found.findings[0].source for one in standings(read_study(again))]
    assert sources == ["measured"] * 3 + ["predicted"]
    assert not any(trial.attrs for trial in read_study(again).trials)


def test_a_stored_latency_holds_only_for_its_own_device(caplog):
    study = search(ns.LatencyConstraint(1e9, board_profile()))
    with pytest.raises(ValueError, match="lacks the figures to check 4"):
        best_trial(study, ns.LatencyConstraint(1e9, board_profile(2.0)))
    # A phone's profile reads only columns that the study has.
    phone = ns.LatencyConstraint(1e9, "sm-p613-cpu")
    ms = gate(
        optuna.trial.FixedTrial({}), ns.extract_features(cnn(64), SHAPE), constraints=phone
    ).ms
    assert f"predicted {ms:.3g} ms" in best_trial(study, phone).user_attrs["ns_decision"]


@pytest.mark.parametrize(("risk", "width"), [(None, 64), (0.05, 48)])
def test_risk_keeps_its_meaning_and_a_close_call_warns(risk, width, caplog):
    study = search(ns.LatencyConstraint(1e9, board_profile()))
    close = 1.005 * study.trials[-1].user_attrs["ns_latency_ms"]
    assert best_width(study, ns.LatencyConstraint(close, board_profile(), risk=risk)) == width
    assert ["may break a limit" in one for one in messages(caplog)] == [True] * (risk is None)


def test_the_winners_file_is_really_exported():
    def named(params):
        """Long names make its ONNX file larger than any prediction."""
        model = cnn(params["width"])
        model.add_module("last" * 999, model.pop(-1))
        return model

    size = exported_bytes(CountedModel.of(named({"width": 48}), SHAPE), "fp32")
    study, options = search(), {"build_model": named, "input_shape": SHAPE}
    winner = best_trial(study, ns.MemoryConstraint(size), **options)
    assert f"best: {size:,} bytes of exported fp32 file, wi" in winner.user_attrs["ns_decision"]
    assert best_width(study, ns.MemoryConstraint(size)) == 48
    assert best_width(study, ns.MemoryConstraint(size - 1)) == 32


def test_several_objectives_need_one_to_rank_by():
    study = optuna.create_study(directions=["maximize", "minimize"])
    for values in ((1, 1), (2, 2)):
        study.tell(study.ask(), values)
    assert [best_trial(study, objective=index).number for index in (0, 1)] == [1, 0]
    for objective in (None, 2, "accuracy"):
        with pytest.raises(ValueError, match="objectives to rank by, from 0 to 1"):
            best_trial(study, objective=objective)


def test_an_objective_may_be_named():
    study = optuna.create_study(directions=["minimize", "maximize"])
    with warnings.catch_warnings(action="ignore"):
        study.set_metric_names(["ms", "accuracy"])
    for values in ((1, 1), (2, 2)):
        study.tell(study.ask(), values)
    assert [best_trial(study, objective=name).number for name in ("ms", "accuracy")] == [0, 1]
    with pytest.raises(ValueError, match=r"one of \['ms', 'accuracy'\], but got 'loss'"):
        best_trial(study, objective="loss")


def test_the_users_constraints_func_holds_beside_a_limit_of_ours():
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.TPESampler(
            constraints_func=lambda t: [-1, t.params["width"] - 20]
        )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    search(ns.SizeConstraint(max_params=100), (16, 32), study, force=True)
    assert [trial.miss for trial in read_study(study).trials] == [-1, 12]
    assert best_width(study, ns.SizeConstraint(max_params=10**6)) == 16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"study": "sqlite:///a.db"}, TypeError, "load_study"),
        ({"constraints": [5]}, TypeError, "got 5"),
        ({"build_model": cnn(8)}, TypeError, "must be a function"),
        ({"build_model": build, "constraints": ()}, ValueError, "Give constraints too"),
        ({"build_model": build}, (TypeError, ValueError), "input_shape"),
        ({"build_model": lambda params: params["depth"]}, KeyError, "checking trial 0"),
    ],
)
def test_bad_arguments(options, error, message):
    defaults = {"study": search(widths=(8,)), "constraints": ns.SizeConstraint(10**6)}
    with pytest.raises(error, match=message):
        best_trial(**defaults | options)


@pytest.mark.filterwarnings("ignore:.*was made on")
def test_studies_of_the_first_release(tmp_path):
    stored = pickle.loads(lzma.decompress((FOLDER / "study.pickle.xz").read_bytes()))
    journal = shutil.copy(FOLDER.parent / "study-v1.journal", tmp_path)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal))
    for study in (stored["study"], optuna.load_study(study_name=None, storage=storage)):
        finished = study.get_trials(states=[TrialState.COMPLETE])
        sizes = {t.number: json.loads(t.user_attrs["ns_record"])["true_macs"] for t in finished}
        assert best_trial(study).number == study.best_trial.number
        limit = ns.SizeConstraint(max_macs=min(sizes.values()))
        assert sizes[best_trial(study, limit).number] == limit.max_macs
    winner = best_trial(stored["study"], stored["limits"])
    assert winner.number == stored["study"].best_trial.number
