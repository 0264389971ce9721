"""Fitting, on timings of an imaginary device so that the right answer is known."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency.terms import DEFAULT_MS, TermCounter

FIXTURE = Path(__file__).parents[1] / "fixtures" / "device-v1.json"


def noisy(ms, scale=0.03, seed=0):
    return np.array(ms) * np.random.default_rng(seed).lognormal(0, scale, len(ms))


def predicted(profile, features):
    with warnings.catch_warnings(action="ignore"):
        return np.array([profile.predict_ms(one) for one in features])


@pytest.fixture(scope="module")
def truth(samples, device_ms):
    return np.array([device_ms(one) for one in samples])


@pytest.fixture(scope="module")
def profile(samples, truth):
    return ns.calibrate_device(samples[:40], timings=noisy(truth[:40]))


def test_predicts_models_that_it_has_not_seen(profile, samples, truth):
    errors = np.abs(predicted(profile, samples[40:]) / truth[40:] - 1)
    assert np.quantile(errors, 0.9) < 0.06
    assert type(profile.predict_ms(samples[0])) is float
    assert 0.01 < profile.card.scores["held_out_median_error"] < 0.05


@pytest.mark.parametrize("scale", [0.03, 0.2])
def test_intervals_hold_as_often_as_they_say(samples, truth, scale):
    profile = ns.calibrate_device(samples[:40], timings=noisy(truth[:40], scale))
    with warnings.catch_warnings(action="ignore"):
        low, high = np.transpose([profile.interval_ms(one, level=0.8) for one in samples[40:]])
    fresh = np.array([noisy(truth[40:], scale, seed) for seed in range(1, 9)])
    assert 0.7 < np.mean((low <= fresh) & (fresh <= high)) < 0.93


def test_disturbed_timings_do_little_harm(samples, truth):
    ms = noisy(truth[:40])
    ms[::10] *= 3
    profile = ns.calibrate_device(samples[:40], timings=ms)
    assert np.quantile(np.abs(predicted(profile, samples[40:]) / truth[40:] - 1), 0.9) < 0.1


@pytest.mark.parametrize("block", [1, 16])
def test_finds_the_width_of_the_device_s_channel_blocks(samples, block):
    counts = [TermCounter(block).count(one.calls) for one in samples[:40]]
    ms = [7 * sum(DEFAULT_MS["fp32"][term] * n for term, n in count.items()) for count in counts]
    assert ns.calibrate_device(samples[:40], timings=noisy(ms))._channel_block == block


def test_a_transformer_is_out_of_range_for_cnns(profile, transformer):
    for one in (profile, ns.load("sm-f926b-cpu")):
        with pytest.warns(UserWarning, match="out of range.*no timed model had attention"):
            assert one.interval_ms(transformer) == (0, math.inf)


def test_so_is_work_that_the_timed_models_barely_had(profile):
    depthwise = ns.extract_features(nn.Conv2d(64, 64, 7, groups=64), (64, 96, 96))
    with pytest.warns(UserWarning, match="so much of depthwise"):
        profile.predict_ms(depthwise)


def test_features_typed_in_are_not_taken_for_an_empty_model(profile):
    typed = ns.Features(params=10**6, macs=10**9)
    with pytest.warns(UserWarning, match="these features lack"):
        assert math.isnan(profile.predict_ms(typed))
    with pytest.raises(ValueError, match="no operator calls"):
        ns.calibrate_device([typed] * 3, timings=[1, 2, 3])


@pytest.mark.parametrize("scale", [0.65, 20])
def test_ten_measurements_recover_a_scale(profile, samples, scale):
    before = predicted(profile, samples)
    moved = ns.calibrate_device(samples[40:50], timings=scale * before[40:50], base=profile)
    assert_allclose(predicted(moved, samples), scale * before, rtol=0.01)
    assert_allclose(predicted(profile, samples), before)


def test_tables_and_features_give_the_same_prediction(profile, samples):
    table = pd.DataFrame([profile.columns(one) for one in samples[:5]])
    assert_allclose(profile.predict(table), predicted(profile, samples[:5]))


def test_survives_saving(profile, samples, tmp_path):
    profile.save(tmp_path / "device.json")
    loaded = ns.load(tmp_path / "device.json")
    assert loaded.interval_ms(samples[0]) == profile.interval_ms(samples[0])
    assert (loaded.card, loaded.settings, str(loaded)) == (
        profile.card,
        profile.settings,
        str(profile),
    )


def test_a_version_1_file_keeps_its_meaning():
    profile = ns.load(FIXTURE)
    features = ns.extract_features(nn.Conv2d(20, 33, 3), (20, 6, 6))
    ms = 0.01 + 2e-7 * 24 * 40 * 9 * 16
    assert profile.predict_ms(features) == pytest.approx(ms)
    shares = np.array([0.01, ms - 0.01]) / ms
    scale = math.hypot(0.05, *(shares @ [[0.1, 0], [-0.02, 0.03]]))
    half_width = 2.131847 * scale  # Student's t with four degrees of freedom, at 95%.
    assert_allclose(
        profile.interval_ms(features), ms * np.exp([-half_width, half_width]), rtol=1e-6
    )
    assert str(profile) == "2e-07*conv_macs\n+ 0.01*runs"


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("sum", "costs", [0.01, -1]),
        ("sum", "costs", [0.01]),
        ("sum", "root", [[0.1], [0, 0.1]]),
        ("sum", "noise", 0),
        ("sum", "n_timings", 2.5),
        ("sum", "ms_range", [2, 1]),
        ("sum", "terms", []),
        ("settings", "threads", "four"),
        (None, "channel_block", 7),
        (None, "unseen_kinds", "attention"),
    ],
)
def test_a_damaged_file_names_the_field(tmp_path, section, field, value):
    document = json.loads(FIXTURE.read_text())
    (document["model"][section] if section else document["model"])[field] = value
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"bad.json.*{field} must be"):
        ns.load(tmp_path / "bad.json")


def test_bad_arguments(profile, samples, cnn):
    with pytest.raises(TypeError, match="extract_features"):
        profile.predict_ms(cnn(0))
    with pytest.raises(ValueError, match="timed in fp32, not int8"):
        profile.predict_ms(samples[0], precision="int8")
    with pytest.raises(ValueError, match="not those of int8"):
        ns.calibrate_device(samples[:3], timings=[1, 2, 3], precision="int8", base=profile)
    with pytest.raises(ValueError, match="level must be"):
        profile.interval_ms(samples[0], level=90)
