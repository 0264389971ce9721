"""Limits in whole searches: alike in the gate, the sampler and NNI, and what a search keeps."""

import pickle

import optuna
import pytest

import nas_surrogate as ns
from nas_surrogate.features.record import pack_calls, unpack_calls
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.logs.record import Record
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate
from tests.boards import SHAPE, Board, board_profile, build, cnn, true_ms
from tests.studies import EPOCHS, follow, formula, is_rejected, messages, new_study, rising

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SPACE = {"width": {"_type": "randint", "_value": [8, 161]}}


def first_width(model):
    return model[0].out_channels


# Each lets widths up to 40 pass.
LIMITS = {
    "file_bytes": lambda: ns.MemoryConstraint(max_file_bytes=67_000),
    "ram_bytes": lambda **options: ns.MemoryConstraint(
        max_ram_bytes=40 * (36 + 16), precision="int8", ram_factor=1, **options
    ),
    "width": lambda **options: ns.CustomConstraint("width", first_width, 40, **options),
    "latency_ms": lambda **options: ns.LatencyConstraint(
        true_ms(40.5), board_profile(), timer=Board(), **options
    ),
}


def listed(widths, build_model, limit, space=SPACE, **options):
    """A ``GatedTuner`` that has been asked for as many proposals as pass."""
    from nas_surrogate.nni import GatedTuner
    from tests.nni_searches import Listed

    proposals = [one if isinstance(one, dict) else {"width": one} for one in widths]
    tuner = GatedTuner(Listed(proposals), build_model, SHAPE, [limit], **options)
    tuner.update_search_space(space)
    return tuner


def gated(study, width, limit):
    trial = study.ask()
    decision = gate(trial, cnn(width), SHAPE, constraints=limit, prune_infeasible=False)
    study.tell(trial, 1.0)
    return decision


@pytest.mark.parametrize("name", LIMITS)
def test_nni_decides_and_records_as_the_gate_does(name):
    pytest.importorskip("nni")
    widths, study, limit = (160, 41, 40, 8), optuna.create_study(), LIMITS[name]()
    decisions = [gated(study, width, limit) for width in widths]
    assert [(one.feasible, one.verified) for one in decisions] == [(w <= 40, True) for w in widths]
    tuner = listed(widths, build, LIMITS[name]())
    assert tuner.generate_multiple_parameters(range(4)) == [{"width": 40}, {"width": 8}]
    for ours, trial in zip(tuner._state.trials, study.trials, strict=True):
        assert ours.record == Record.from_attrs(trial.user_attrs)
        assert ours.decision == trial.user_attrs["ns_decision"]
        assert list(ours.record.violations) == [name]


@pytest.mark.parametrize("name", LIMITS)
def test_the_sampler_keeps_to_the_limit_without_timing(name):
    limit = LIMITS[name]()
    sampler = SurrogateSampler(build, SHAPE, constraints=limit, seed=0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(lambda trial: trial.suggest_int("width", 8, 160), n_trials=10)
    # The first is drawn before the space is known.
    assert 30 <= max(trial.value for trial in study.trials[1:]) <= 40
    assert not getattr(limit, "_timed", None)
    assert 30 <= best_trial(study).value <= 40


@pytest.mark.parametrize("name", LIMITS)
def test_the_tuner_keeps_to_the_limit(name):
    pytest.importorskip("nni")
    from nas_surrogate.nni import SurrogateTuner
    from tests.nni_searches import run_trials

    tuner = SurrogateTuner("maximize", build, SHAPE, [LIMITS[name]()], seed=0)
    tuner.update_search_space(SPACE)
    trials = run_trials(tuner, range(8), lambda parameters: parameters["width"] / 100)
    assert 30 <= max(parameters["width"] for parameters in trials) <= 40


@pytest.mark.parametrize("name", ["ram_bytes", "width", "latency_ms"])
@pytest.mark.parametrize("where", ["gate", "sampler", "nni"])
def test_features_that_cannot_settle_a_limit_are_mentioned_once(name, where, caplog):
    features, limit = ns.Features(params=10, macs=10), LIMITS[name](on_unknown="keep")
    if where == "gate":
        study = optuna.create_study()
        assert not any(gate(study.ask(), features, constraints=limit).verified for _ in range(3))
    elif where == "sampler":
        sampler = SurrogateSampler(lambda _: features, constraints=limit, seed=0)
        optuna.create_study(sampler=sampler).optimize(lambda t: t.suggest_float("x", 0, 1), 3)
    else:
        pytest.importorskip("nni")
        listed((8, 9, 10), lambda _: features, limit).generate_multiple_parameters(range(3))
    [message] = messages(caplog)
    assert "cannot be verified from Features" in message


def test_features_that_settle_it_are_not(caplog):
    limits = [LIMITS["ram_bytes"](), LIMITS["latency_ms"]()]
    assert gate(new_study().ask(), ns.extract_features(cnn(8), SHAPE), constraints=limits).verified
    assert not messages(caplog)


def close_to(width, board, profile=None):
    return ns.LatencyConstraint(1.01 * true_ms(width), profile or board_profile(), timer=board)


def test_workers_share_their_timings_and_their_profiles_learn_from_them(tmp_path):
    storage, board = f"sqlite:///{tmp_path}/study.db", Board(1.02)
    first, second = close_to(64, board), close_to(64, board)
    here = optuna.create_study(storage=storage)
    there = optuna.load_study(study_name=None, storage=storage)
    decisions = [gated(here, 64, first), gated(there, 64, second), gated(there, 63, second)]
    gated(here, 8, first)
    assert board.widths == [64, 63] and decisions[0] == decisions[1]
    assert "22 timings" in repr(first.profile) and str(first.profile) == str(second.profile)

    first.profile.save(tmp_path / "board.json")
    for resumed in (
        pickle.loads(pickle.dumps(first)),
        close_to(64, board, tmp_path / "board.json"),
    ):
        assert gated(here, 63, resumed).reason == decisions[2].reason
        assert resumed.timer.widths == [64, 63] and "22 timings" in repr(resumed.profile)


def test_another_device_s_timings_are_left_alone():
    study, quick = optuna.create_study(), Board(0.5)
    gated(study, 64, close_to(64, Board()))
    other = ns.LatencyConstraint(0.5 * true_ms(64), board_profile(0.5), timer=quick)
    assert gated(study, 64, other).ms == 0.5 * true_ms(64)
    assert "21 timings" in repr(other.profile)


def test_a_resumed_experiment_times_nothing_again(tmp_path, monkeypatch):
    pytest.importorskip("nni")
    monkeypatch.setenv("NNI_CHECKPOINT_DIRECTORY", str(tmp_path))
    board = Board()
    for _ in range(2):
        limit = close_to(64, board)
        assert listed([64], build, limit).generate_parameters(0) == {"width": 64}
        assert board.widths == [64] and "21 timings" in repr(limit.profile)


def test_calls_are_packed_small_and_damage_is_an_error():
    calls = ns.extract_features(cnn(8), SHAPE).calls * 30
    text = pack_calls(calls)
    assert unpack_calls(text) == calls and len(text) < 400
    for damaged in (text[:-8], text[4:], "", "é", pack_calls([(1, 2)]), pack_calls([5])):
        with pytest.raises(ValueError, match="malformed"):
            unpack_calls(damaged)


class Unknown:
    """A timer of a board that its profile knows nothing about, so that every model is timed."""

    def __init__(self):
        self.n_calls = 0
        with pytest.warns(UserWarning, match="describes another device"):
            self.limit = ns.LatencyConstraint(100, "latency-cpu", timer=self)

    def __call__(self, model, example):
        self.n_calls += 1
        return 1.0


@pytest.mark.parametrize(
    ("options", "force", "is_timed"),
    [({}, False, False), ({"dry_run": True}, False, True), ({}, True, True)],
)
def test_a_candidate_that_promises_too_little_is_not_timed(options, force, is_timed):
    def objective(trial, limits=(), force=False):
        x = trial.suggest_float("x", 0, 1)
        gate(trial, cnn(8 + trial.number * bool(limits)), SHAPE, constraints=limits, force=force)
        return follow(trial, rising(x))

    study = new_study(surrogate=formula("x"), mode="fast", max_reject_rate=0.95, **options)
    study.optimize(objective, n_trials=21)
    timer = Unknown()
    study.optimize(lambda trial: objective(trial, timer.limit, force), n_trials=6)
    rejected = [trial for trial in study.trials[21:] if is_rejected(trial)]
    assert timer.n_calls == 6 - len(rejected)
    assert not rejected if is_timed else len(rejected) >= 3
    assert all("it was not timed" in trial.user_attrs["ns_decision"] for trial in rejected)


def test_nor_is_it_in_nni():
    pytest.importorskip("nni")
    from nas_surrogate.nni import SurrogateAssessor, explain
    from tests.nni_searches import run_trials

    draws = [0.9, 0.5, 0.8, 0.3, 0.95, 0.1, 0.2, 0.05, 0.15, 0.97, 0.02, 0.12, 0.99]
    assessor = SurrogateAssessor(surrogate=formula("x"), max_steps=EPOCHS, mode="fast")
    proposals = [{"x": x, "width": 8 + index} for index, x in enumerate(draws)]
    space, timer = {**SPACE, "x": {"_type": "uniform", "_value": [0, 1]}}, Unknown()
    tuner = listed(proposals, build, timer.limit, space, assessor=assessor)
    run_trials(tuner, range(5), lambda parameters: parameters["x"], assessor)
    table = explain(tuner)
    assert timer.n_calls == 5 < len(table)
    assert (table["reason"].str.contains("not timed") == (table["gate"] == "rejected")).all()


def test_a_custom_measure_runs_once_and_a_broken_limit_spares_the_timer():
    timer, seen = Unknown(), []
    limits = [timer.limit, ns.CustomConstraint("n", lambda m: seen.append(m) or first_width(m), 8)]
    study = optuna.create_study()
    assert [gated(study, width, limits).feasible for width in (8, 9)] == [True, False]
    assert (len(seen), timer.n_calls) == (2, 1)


@pytest.fixture(scope="module")
def limited_study():
    limits = [make() for make in LIMITS.values()]

    def objective(trial):
        trial.set_user_attr("ns_per_step", 7.0)
        width = trial.suggest_int("width", 8, 50)
        gate(trial, cnn(width), SHAPE, constraints=limits)
        return follow(trial, rising(width / 100))

    study = new_study(pruner=SurrogatePruner(max_steps=EPOCHS, dry_run=True))
    study.optimize(objective, n_trials=12)
    return study


def test_the_figures_to_sort_by_are_numbers(limited_study):
    trial = [t for t in limited_study.trials if t.value][-1]
    width, attrs = trial.params["width"], trial.user_attrs
    numbers = {key[3:] for key, value in attrs.items() if type(value) in (int, float)}
    figures = {"params", "macs", "file_bytes", "ram_bytes", "latency_ms", "custom_width"}
    assert numbers == {*figures, *(f"miss_{name}" for name in LIMITS), "forecast", "per_step"}
    assert (attrs["ns_ram_bytes"], attrs["ns_custom_width"]) == (width * (36 + 16), width)
    assert attrs["ns_miss_width"] == pytest.approx(width / 40 - 1)
    assert attrs["ns_latency_ms"] == pytest.approx(true_ms(width), rel=0.05)


@pytest.mark.parametrize("spelling", [str, lambda name: name.upper().replace("_", " ")])
def test_they_are_not_taken_for_the_users_own(limited_study, spelling):
    exported = limited_study.trials_dataframe().rename(columns=spelling)
    for source in (limited_study, exported):
        [log] = read_logs(source)
        assert {key.lower()[3:6] for trial in log.trials for key in trial.attrs} == {"per"}
        assert all(trial.features for trial in log.trials)


def test_nor_in_the_table_that_optuna_dashboard_downloads(limited_study):
    rows = [
        {"Number": trial.number, "Value": trial.value, "Param width": trial.params["width"]}
        | {f"UserAttribute {key}": value for key, value in trial.user_attrs.items()}
        for trial in limited_study.trials
        if trial.value
    ]
    trial = read_logs(rows)[0].trials[-1]
    assert {*trial.params, *trial.attrs} == {"Param width", "UserAttribute ns_per_step"}
