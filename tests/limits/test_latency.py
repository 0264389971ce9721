"""Timings are real, but limits are set so that no outcome depends on the machine's pace."""

import copy
import dataclasses
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
import torch
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.latency.timing import Measurement
from nas_surrogate.limits import latency as latency_constraint
from nas_surrogate.limits.constraints import Subject
from nas_surrogate.limits.feasibility import examine, hold
from nas_surrogate.logs.record import Record
from nas_surrogate.optuna import gate
from tests.boards import SHAPE, Board, board_profile, cnn

pytestmark = pytest.mark.filterwarnings("error", "ignore:The machine is busy")


class Unexportable(nn.Sequential):
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError("no ONNX form")
        return super().forward(x)


def make_profile(**settings):
    """The board's, as if it was made on this machine."""
    profile = copy.copy(board_profile(precision=settings.get("precision", "fp32")))
    profile.settings = dataclasses.replace(TimingSettings.here(), **settings)
    return profile


@pytest.fixture(scope="module")
def local():
    return make_profile()


@pytest.fixture(scope="module")
def remote():
    return make_profile(machine=None, runtime=None)


@pytest.fixture
def calm(monkeypatch):
    """Learn from every measurement, however loaded the machine that runs the tests."""
    monkeypatch.setattr(latency_constraint, "is_doubtful", lambda measurement: False)


def check(constraint, model, shape=SHAPE, *, at_hand=True):
    features = ns.extract_features(model, shape)
    [finding] = hold(Subject(features, model if at_hand else None), [constraint]).findings
    return finding


def predicted(profile, width):
    return profile.predict_ms(ns.extract_features(cnn(width), SHAPE))


def test_sure_cases_are_not_measured(local):
    constraint = ns.LatencyConstraint(predicted(local, 64), local)
    under, over = check(constraint, cnn(32)), check(constraint, cnn(128))
    assert (under.broken, over.broken, under.verified, over.verified) == (False, True, True, True)
    assert (under.name, under.value) == ("latency_ms", predicted(local, 32))
    assert over.reason.startswith("predicted") and "over the limit of" in over.reason
    assert over.violation == pytest.approx(predicted(local, 128) / predicted(local, 64) - 1)


def test_a_close_call_is_measured_once_and_teaches_the_profile(local, calm):
    before = predicted(local, 64)
    constraint = ns.LatencyConstraint(0.99 * before, local)
    finding = check(constraint, cnn(64))
    assert finding.reason.startswith("measured") and finding.verified and not finding.broken
    assert check(constraint, cnn(64)) == finding
    assert "21 timings" in repr(constraint.profile)
    assert predicted(local, 64) == before


def test_models_that_differ_only_in_dropout_share_a_measurement(local, calm):
    constraint = ns.LatencyConstraint(predicted(local, 64), local)
    first, second = (check(constraint, cnn(64).append(nn.Dropout(p))) for p in (0.1, 0.45))
    assert first.reason.startswith("measured")
    assert second == first
    assert "21 timings" in repr(constraint.profile)


def test_a_measurement_can_reject(local):
    transformer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    finding = check(ns.LatencyConstraint(1e-6, local), transformer, (8, 16))
    assert finding.reason.startswith("measured") and finding.broken and finding.verified


@pytest.mark.parametrize("on_unknown", [None, "keep", "reject"])
def test_out_of_range_on_a_remote_device_follows_on_unknown(remote, on_unknown):
    constraint = ns.LatencyConstraint(1e-6, remote, risk=0.01, on_unknown=on_unknown)
    transformer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    with pytest.warns(UserWarning, match="no timed model had attention"):
        finding = check(constraint, transformer, (8, 16))
    assert (finding.broken, finding.verified) == (on_unknown != "keep", False)
    assert check(constraint, transformer, (8, 16)) == finding


@pytest.mark.parametrize(
    ("factor", "options", "broken"),
    [
        (0.99, {}, True),
        (1.01, {}, False),
        (1.01, {"on_unknown": "reject"}, True),
        (1.01, {"risk": 0.5}, False),
        (0.99, {"risk": 0.5}, True),
        (1.01, {"risk": 0.1}, True),
        (0.99, {"risk": 0.9}, False),
    ],
)
def test_the_user_picks_the_risk_of_a_close_call(remote, factor, options, broken):
    finding = check(
        ns.LatencyConstraint(factor * predicted(remote, 64), remote, **options), cnn(64)
    )
    assert (finding.broken, finding.verified) == (broken, False)
    assert "chance of being over; the device is remote" in finding.reason


def test_features_alone_cannot_be_measured(local):
    finding = check(ns.LatencyConstraint(predicted(local, 64), local), cnn(64), at_hand=False)
    assert not finding.verified and "not at hand" in finding.reason


def test_a_failed_export_warns_once_and_the_search_goes_on(local):
    constraint = ns.LatencyConstraint(1.01 * predicted(local, 64), local)

    def objective(trial):
        return gate(trial, Unexportable(*cnn(64)), SHAPE, constraints=[constraint]).ms

    study = optuna.create_study()
    with pytest.warns(UserWarning, match="could not be exported.*no ONNX form") as caught:
        study.optimize(objective, n_trials=3)
    assert len(caught) == 1
    assert [trial.value for trial in study.trials] == [predicted(local, 64)] * 3


UNPRICED = {
    "lstm": (lambda: nn.LSTM(64, 512, 2, batch_first=True), (50, 64)),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), (50, 64)),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(8, 64, 5), nn.Conv1d(64, 64, 5)), (8, 1000)),
}


@pytest.mark.parametrize("max_ms", [0.01, 1e6])
@pytest.mark.parametrize(("build", "shape"), UNPRICED.values(), ids=UNPRICED)
def test_what_can_be_neither_predicted_nor_timed_is_rejected(build, shape, max_ms):
    limits = [ns.LatencyConstraint(max_ms, "sm-f926b-cpu", on_unknown=o) for o in (None, "keep")]
    with pytest.warns(UserWarning, match="latency is unverified"):
        finding, kept = (check(limit, build(), shape) for limit in limits)
    assert (finding.broken, finding.verified, finding.source) == (True, False, "unknown")
    assert "cannot be trusted here, as" in finding.reason and "on_unknown='keep'" in finding.reason
    assert (kept.broken, kept.verified) == (False, False)


@pytest.mark.parametrize("on_unknown", [None, "reject"])
def test_looking_ahead_spares_what_the_gate_could_time(remote, on_unknown):
    build, shape = UNPRICED["transformer"]
    for timer, is_feasible in ((None, False), (lambda *_: 1.0, True)):
        limit = ns.LatencyConstraint(5, remote, timer=timer, on_unknown=on_unknown)
        assert examine(build(), shape, [limit], timing="never").is_feasible == is_feasible


def test_a_model_with_no_prediction_whose_timing_fails_is_rejected(remote):
    build, shape = UNPRICED["transformer"]
    limit = ns.LatencyConstraint(1e6, remote, timer=lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="The timer failed"):
        [finding] = examine(build(), shape, [limit], timing="later").settled().findings
    assert (finding.broken, finding.source) == (True, "unknown")
    assert "ZeroDivisionError" in finding.reason


def test_a_pickle_keeps_unknown_models_only_if_that_was_a_choice(remote, monkeypatch):
    build, shape = UNPRICED["transformer"]
    features = ns.extract_features(build(), shape)
    limit = ns.LatencyConstraint(1e6, remote, on_unknown="keep")
    assert examine(features, None, [pickle.loads(pickle.dumps(limit))]).is_feasible
    # As release 0.1 wrote it, when "keep" was the default.
    state = {name: value for name, value in limit.__getstate__().items() if name != "version"}
    monkeypatch.setattr(ns.LatencyConstraint, "__getstate__", lambda _: state)
    assert not examine(features, None, [pickle.loads(pickle.dumps(limit))]).is_feasible


def test_a_limit_that_can_check_nothing_is_refused_at_once(remote):
    with pytest.raises(ValueError, match=r"could check no model.*not calibrated.*measure=True"):
        ns.LatencyConstraint(5, "latency-cpu")
    with pytest.raises(ValueError, match=r"could check no model.*threads 1, not 4"):
        ns.LatencyConstraint(5, remote, threads=4)


def test_an_uncalibrated_formula_never_decides():
    with pytest.warns(UserWarning, match="describes another device"):
        constraint = ns.LatencyConstraint(1e-6, "latency-gpu", on_unknown="keep")
    large, tiny = check(constraint, cnn(256), (3, 32, 32)), check(constraint, cnn(8))
    assert large.value > 1 and math.isnan(tiny.value)
    for finding in (large, tiny):
        assert (finding.broken, finding.verified, finding.violation) == (False, False, 0)
        assert "not calibrated" in finding.reason


def test_measuring_here_replaces_a_profile_of_something_else(calm):
    with pytest.warns(UserWarning, match="describes another device"):
        constraint = ns.LatencyConstraint(1e7, "latency-cpu", measure=True)
    reasons = [check(constraint, cnn(width)).reason for width in (*range(8, 136, 16), 64)]
    assert [reason.split()[0] for reason in reasons] == ["measured"] * 8 + ["predicted"]
    assert constraint.profile.settings == TimingSettings.here()


@pytest.mark.parametrize(
    ("made", "message", "evidence"),
    [
        ({"runtime": "onnxruntime 1.0"}, "runtime 'onnxruntime 1.0', not", "predicted"),
        ({"threads": 4}, "threads 4, not 1", "measured"),
        ({"precision": "int8"}, "precision 'int8', not 'fp32'", "measured"),
        ({"machine": "Abacus"}, "made on Abacus.*nothing will be measured", "predicted"),
        ({"provider": "AbacusExecutionProvider"}, "not measured.*not installed", "predicted"),
    ],
)
def test_a_mismatch_warns(made, message, evidence, tmp_path):
    make_profile(**made).save(tmp_path / "device.json")
    with pytest.warns(UserWarning, match=message):
        constraint = ns.LatencyConstraint(
            1e9, tmp_path / "device.json", threads=1, precision="fp32"
        )
    assert check(constraint, cnn(64)).reason.startswith(evidence)


def test_another_machine_may_be_the_device():
    ns.LatencyConstraint(1.0, make_profile(machine="Abacus"), measure=False)


def test_a_phone_is_asked_in_the_wanted_precision():
    model, shape = nn.Sequential(cnn(128), nn.Conv2d(128, 128, 3)), (3, 32, 32)
    finding = check(ns.LatencyConstraint(1e4, "sm-p613-cpu", precision="int8"), model, shape)
    features = ns.extract_features(model, shape)
    assert finding.value == ns.load("sm-p613-cpu").predict_ms(features, precision="int8")


def test_threads_share_it_and_a_pickle_keeps_what_it_learned(local, calm):
    constraint = ns.LatencyConstraint(1e9, local)
    models = [nn.LSTM(4, width, batch_first=True) for width in (4, 8, 16)]
    features = [ns.extract_features(model, (5, 4)) for model in models]
    with ThreadPoolExecutor(3) as pool:
        findings = [
            one.findings
            for one in pool.map(hold, map(Subject, features, models), [[constraint]] * 3)
        ]
    measured = [i for i, [finding] in enumerate(findings) if finding.reason.startswith("measured")]
    data = pickle.dumps(constraint)
    loaded = pickle.loads(data)
    assert measured and f"{20 + len(measured)} timings" in repr(loaded.profile)
    assert loaded.profile.predict_ms(features[0]) == constraint.profile.predict_ms(features[0])
    assert b"Measurement" not in data and b"Features" not in data


@pytest.mark.parametrize("measure", [None, True])
def test_a_worker_on_another_machine_does_not_measure(local, monkeypatch, measure):
    data = pickle.dumps(ns.LatencyConstraint(predicted(local, 64), local, measure=measure))
    assert check(pickle.loads(data), cnn(64)).reason.startswith("measured")
    monkeypatch.setattr(latency_constraint, "machine_name", lambda _: "Abacus")
    assert "the device is remote" in check(pickle.loads(data), cnn(64)).reason


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_ms": 0}, ValueError, "max_ms must be positive"),
        ({"max_ms": "5"}, TypeError, "max_ms must be a number"),
        ({"risk": 5}, ValueError, "risk must be between 0 and 1"),
        ({"on_unknown": "drop"}, ValueError, "'keep' or 'reject'"),
        ({"timer": 5}, TypeError, "timer must be a function"),
        ({"timer": print, "measure": False}, ValueError, "never be called"),
        ({"measure": "yes"}, TypeError, "measure must be"),
        ({"precision": "fp16"}, ValueError, "precision must be"),
        ({"device": "laptop.json"}, ValueError, "nas-surrogate calibrate"),
        ({"device": ns.load("mnist")}, ValueError, "not a device profile"),
        ({"device": None}, TypeError, "A device must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ns.LatencyConstraint(**{"max_ms": 5, "device": "sm-p613-cpu", **options})


def test_a_profile_of_columns_that_models_lack_is_refused_at_once():
    profile = ns.calibrate_device(timings={"n_cells": [1, 2, 3], "ms": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"reads n_cells.*Add a column such as macs"):
        ns.LatencyConstraint(5, profile)


def test_a_model_that_is_probably_over_on_a_phone_is_rejected():
    model = pytest.importorskip("torchvision").models.mobilenet_v2()
    finding = check(ns.LatencyConstraint(32, "sm-f926b-cpu"), model, (3, 224, 224))
    assert (finding.broken, finding.verified) == (True, False)
    assert finding.violation == pytest.approx(127.7 / 32 - 1, abs=0.005)


@pytest.mark.parametrize("attends", [False, True])
def test_a_model_far_larger_than_any_that_was_timed_goes_by_its_prediction(attends):
    with torch.device("meta"):
        model = nn.Sequential(cnn(512), nn.Conv2d(512, 512, 3), nn.Flatten(2))
        if attends:
            model.append(nn.TransformerEncoderLayer(218**2, 2, 8, batch_first=True))
    features = ns.extract_features(model, (3, 224, 224))
    for max_ms, is_over in ((32, True), (1e9, False)):
        limit = ns.LatencyConstraint(max_ms, "sm-f926b-cpu")
        [finding] = examine(features, None, [limit]).findings
        assert "cannot be trusted" in finding.reason and not finding.verified
        # Attention has no price there, so a prediction under the limit shows nothing.
        assert (finding.broken, finding.violation > 1) == (is_over or attends, is_over)


def test_a_model_that_needs_the_newer_exporter_is_measured(local):
    model = nn.Sequential(nn.Linear(16, 16), nn.RMSNorm(16))
    finding = check(ns.LatencyConstraint(1e-4, local), model, (8, 16))
    assert finding.reason.startswith("measured") and finding.broken and finding.verified


@pytest.mark.parametrize(("factor", "broken"), [(0.99, True), (1.01, False)])
def test_a_busy_timing_just_over_the_limit_leaves_it_to_the_prediction(
    local, monkeypatch, factor, broken
):
    max_ms = factor * predicted(local, 64)
    busy = Measurement(
        ms=1.5 * max_ms, spread_ms=0, rounds_ms=(), busy=True, settings=local.settings
    )
    monkeypatch.setattr("nas_surrogate.latency.measure.measure", lambda *_: busy)
    result = examine(cnn(64), SHAPE, [ns.LatencyConstraint(max_ms, local)])
    assert (result.is_feasible, result.is_verified) == (not broken, False)
    assert not result.added_to(Record()).timings


def test_a_timer_is_asked_only_about_close_calls_and_teaches_the_profile():
    board = Board()
    profile = ns.calibrate_device(map(cnn, range(8, 168, 16)), SHAPE, timer=board, progress=False)
    assert len(board.widths) == 10 and profile.settings.provider == "timer"
    slower = Board(1.02)
    limit = ns.LatencyConstraint(1.005 * predicted(profile, 64), profile, timer=slower)
    findings = [check(limit, cnn(width)) for width in (16, 144, 64, 64)]
    assert slower.widths == [64]
    assert [(f.broken, f.verified) for f in findings] == [(False, True)] + [(True, True)] * 3
    assert predicted(limit.profile, 64) > predicted(profile, 64)
    assert check(pickle.loads(pickle.dumps(limit)), cnn(64)).reason.startswith("measured")
    assert "device is remote" in check(ns.LatencyConstraint(limit.max_ms, profile), cnn(64)).reason


def test_a_timer_does_not_trust_a_profile_of_onnx_runtime_on_this_machine(local):
    with pytest.warns(UserWarning, match="provider 'CPUExecutionProvider', not 'timer'"):
        limit = ns.LatencyConstraint(1e9, local, timer=Board())
    assert check(limit, cnn(8)).reason.startswith("measured")


@pytest.mark.parametrize("timer", [lambda *_: 1 / 0, lambda *_: math.nan, lambda *_: -1])
def test_a_failing_timer_leaves_it_to_the_prediction(remote, timer):
    limit = ns.LatencyConstraint(0.99 * predicted(remote, 64), remote, timer=timer)
    with pytest.warns(UserWarning, match="The timer"):
        finding = check(limit, cnn(64))
    assert (finding.broken, finding.verified) == (True, False)


def test_a_timer_that_returns_no_number_is_an_error(remote):
    with pytest.raises(TypeError, match="must return a number of ms, but returned None"):
        check(ns.LatencyConstraint(predicted(remote, 64), remote, timer=lambda *_: None), cnn(64))


def test_the_caller_says_when_to_time_and_shares_what_was_timed(remote):
    board = Board()
    first, second = (
        ns.LatencyConstraint(0.99 * predicted(remote, 64), remote, timer=board) for _ in range(2)
    )
    guess = examine(cnn(64), SHAPE, [first], timing="never")
    assert not guess.is_feasible and not board.widths
    timed = examine(cnn(64), SHAPE, [first])
    shared = examine(cnn(64), SHAPE, [second], measured=lambda: [timed.added_to(Record())])
    assert shared == timed and board.widths == [64] and "21 timings" in repr(second.profile)
    assert examine(cnn(16), SHAPE, [first], timing="always").added_to(Record()).timings
    assert board.widths == [64, 16]
