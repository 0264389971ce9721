import math
from math import exp, log, sqrt

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency.profile import BACKENDS, PHONES

ROW = {
    "nn_flops": 3633e6,
    "nn_total_params": 11.7e6,
    "nn_total_layers": 68,
    "height": 224,
    "width": 224,
    "channels": 3,
}
PIXELS = 224 * 224 * 3
PUBLISHED = {
    "latency-gpu": lambda fp32: log(PIXELS) * log(sqrt(log(3633))) + fp32 - 3.53,
    "latency-npu": lambda fp32: 0.129 * log(3633) * (log(PIXELS) + fp32 - 3.46),
    "latency-cpu": lambda fp32: sqrt((68 * log(11.7)) ** (0.448 - 1.62 / 224)) * exp(fp32),
}


def sizes(n_rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            **ROW,
            "nn_flops": 10 ** rng.uniform(8, 10, n_rows),
            "nn_total_params": 10 ** rng.uniform(6.3, 8, n_rows),
            "fp32": 1,
        }
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formulas_give_their_values_and_warn(name):
    with pytest.warns(UserWarning, match="describes another device"):
        ms = ns.load(name).predict({**ROW, "fp32": [1, 0]})
    assert_allclose(np.log1p(ms), [PUBLISHED[name](1), PUBLISHED[name](0)])


@pytest.mark.filterwarnings("ignore:.*is not calibrated")
@pytest.mark.parametrize("name", PUBLISHED)
def test_outside_their_domain_they_say_so(name):
    with pytest.warns(UserWarning, match="1 of 2 rows are outside the domain"):
        ns.load(name).predict({**ROW, "fp32": 1, "height": [224, 512]})
    tiny = ns.extract_features(nn.Conv2d(3, 4, 3), (3, 32, 32))
    with pytest.warns(UserWarning, match="outside its range"):
        assert math.isnan(ns.load(name).predict_ms(tiny))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "power"), [(0.65, 1), (0.3, 0.6)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_ten_timings_recalibrate_them(name, scale, power):
    old, new = sizes(10, seed=0), sizes(30, seed=1)
    with pytest.warns(UserWarning, match="not calibrated"):
        timed, expected = (scale * ns.load(name).predict(rows) ** power for rows in (old, new))
    profile = ns.calibrate_device(timings=old.assign(ms=timed), base=name)
    assert_allclose(profile.predict(new), expected, rtol=0.005)
    assert profile.card.provenance["base"] == name


def test_a_formula_is_fitted_on_the_models_that_have_its_columns(samples, transformer):
    """As the built-in probes do, these mix images with other inputs."""
    ms = [1, 2, 3, 4, 5, 6]
    alone = ns.calibrate_device(samples[:6], timings=ms, base="latency-npu")
    mixed = ns.calibrate_device([transformer, *samples[:6]], timings=[9, *ms], base="latency-npu")
    assert (str(mixed), mixed.card) == (str(alone), alone.card)


def test_models_outside_the_domain_cannot_recalibrate(samples):
    with pytest.raises(ValueError, match=r"defined for 0 of the 5.*million parameters"):
        ns.calibrate_device(samples[:5], timings=[1, 2, 3, 4, 5], base="latency-cpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [f"{phone}-{unit}" for phone in PHONES for unit in BACKENDS])
def test_phones_predict_both_precisions_and_carry_their_error(name):
    layers = [nn.Conv2d(3, 64, 3), *(nn.Conv2d(64, 64, 3, padding=1) for _ in range(8))]
    features = ns.extract_features(nn.Sequential(*layers), (3, 32, 32))
    phone = ns.load(name)
    low, high = phone.interval_ms(features)
    assert 1 < low < phone.predict_ms(features) < high < 1000
    assert phone.predict_ms(features, precision="int8") != phone.predict_ms(features)
    assert phone.card.scores["held_out_r2_log1p"] > 0.85
