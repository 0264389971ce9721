import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency import measure

pytestmark = pytest.mark.filterwarnings("ignore:The machine was busy")

SHAPE = (3, 16, 16)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x)


@pytest.fixture
def timed(monkeypatch):
    """The features of each model that is really measured."""
    seen, original = [], measure.measure_together

    def spy(subjects, *rest):
        seen.extend(subject.features for subject in subjects)
        return original(subjects, *rest)

    monkeypatch.setattr(measure, "measure_together", spy)
    return seen


def table(n_rows=20):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"MACs": rng.uniform(1e6, 1e8, n_rows), "layers": rng.integers(2, 60, n_rows)}
    )
    return rows.assign(ms=0.5 + 1e-7 * rows.MACs + 0.1 * rows.layers)


def test_times_models_and_leaves_out_repeats_and_failures(cnn, capsys):
    models = [cnn(0), cnn(1), cnn(1), Spectrum(), (nn.Linear(4, 4), (4,))]
    with pytest.warns(UserWarning, match="left out.*Spectrum could not be exported"):
        profile = ns.calibrate_device(models, SHAPE, batch_size=2, precision="int8")
    assert "3 timings" in repr(profile)
    assert (profile.settings.batch_size, profile.settings.precision) == (2, "int8")
    assert profile.predict_ms(ns.extract_features(cnn(0), SHAPE)) > 0
    assert "Timing" in capsys.readouterr().err


def test_a_few_timings_go_to_each_kind_of_work(timed):
    alike = [nn.Conv2d(3, 16, 3, padding=n) for n in range(12)]
    depthwise = nn.Sequential(nn.Conv2d(3, 96, 1), nn.Conv2d(96, 96, 7, groups=96))
    dense = nn.Sequential(nn.Flatten(), nn.Linear(768, 512))
    profile = ns.calibrate_device([*alike, depthwise, dense], SHAPE, n_timings=3, progress=False)
    assert "3 timings" in repr(profile)
    assert {ns.extract_features(one, SHAPE) for one in (depthwise, dense)} < set(timed)
    with pytest.raises(ValueError, match=r"n_timings.* 3"):
        ns.calibrate_device(alike, SHAPE, n_timings=2)
    with pytest.raises(ValueError, match="n_timings chooses"):
        ns.calibrate_device(timings=table(), n_timings=5)


def test_a_stopped_calibration_goes_on_where_it_was(cnn, samples, tmp_path, timed, monkeypatch):
    def stopped():
        yield from map(cnn, range(3))
        raise KeyboardInterrupt

    monkeypatch.setattr(measure, "_GROUP_SIZE", 2)
    path = tmp_path / "progress.json"
    with pytest.raises(KeyboardInterrupt):
        ns.calibrate_device(stopped(), SHAPE, resume=path)
    # Busy timings are not kept, so on a loaded machine there may be fewer than two.
    n_kept = len(json.loads(path.read_text())["ms"])
    assert set(timed) == set(samples[:2]) and n_kept <= 2
    timed.clear()
    profile = ns.calibrate_device([cnn(2), cnn(1), cnn(0)], SHAPE, resume=path)
    assert len(set(timed)) == 3 - n_kept and "3 timings" in repr(profile)
    with pytest.raises(ValueError, match=r"batch_size 1, not 2\. Delete it"):
        ns.calibrate_device([cnn(0)], SHAPE, resume=path, batch_size=2)


def test_timings_in_the_progress_file_are_used(cnn, samples, timed, tmp_path):
    ms = {measure.CountedModel.of(cnn(seed), SHAPE).key: 700 + 100 * seed for seed in range(3)}
    document = {"format": "nas-surrogate-progress", "version": 1, "settings": {}, "ms": ms}
    (tmp_path / "p.json").write_text(json.dumps(document))
    profile = ns.calibrate_device(map(cnn, range(3)), SHAPE, resume=tmp_path / "p.json")
    assert not timed and 400 < profile.predict_ms(samples[1]) < 1600


def test_another_file_is_never_taken_for_progress(cnn, tmp_path):
    (tmp_path / "mine.json").write_text("[1]")
    with pytest.raises(ValueError, match=r"mine\.json.*lacks"):
        ns.calibrate_device([cnn(0)], SHAPE, resume=tmp_path / "mine.json")
    assert (tmp_path / "mine.json").read_text() == "[1]"


def test_the_probes_stop_at_the_time_budget():
    assert "6 timings" in repr(ns.calibrate_device(time_budget=1e-3, progress=False))


def test_measurements_bring_their_settings(samples):
    first, other = (ns.measure_latency(nn.Linear(4, 4), (4,), batch_size=n) for n in (2, 3))
    assert ns.calibrate_device(samples[:3], timings=[first] * 3).settings == first.settings
    with pytest.raises(ValueError, match="batch_size 3, not 2"):
        ns.calibrate_device(samples[:3], timings=[first, first, other])


def test_a_table_s_costs_are_recovered_and_outcomes_are_not_terms():
    rows = table()
    extras = {"min_ms": 0.9 * rows.ms, "trial id": range(20), "name": "x", "Device": "watch"}
    profile = ns.calibrate_device(timings=rows.assign(**extras))
    assert profile.inputs == ("macs", "layers") and profile.settings.machine == "watch"
    features = ns.Features(params=1, macs=50_000_000, layers=10)
    assert profile.predict_ms(features) == pytest.approx(0.5 + 5 + 1, rel=0.02)


def test_terms_may_be_formulas():
    rows = table().rename(columns={"layers": "n layers"})
    rows["ms"] = 1 + 1e-8 * rows.MACs * rows["n layers"]
    profile = ns.calibrate_device(timings=rows, terms=["MACs*`n layers`", "n layers"])
    assert_allclose(profile.predict(rows), rows.ms, rtol=0.05)


def test_rows_without_a_timing_are_counted():
    rows = table()
    rows.loc[:2, "ms"] = np.nan
    with pytest.warns(UserWarning, match="3 of 20 rows have no timing"):
        assert "17 timings" in repr(ns.calibrate_device(timings=rows))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.rename(columns={"ms": "seconds"}), "need a column named ms"),
        (lambda t: t.assign(ms=t.ms.mask(t.index == 4, 0)), "timing 5 is 0"),
        (lambda t: t.assign(ms=np.nan), "is empty"),
        (lambda t: t.assign(layers=-t.layers), "layers is -"),
        (lambda t: t.assign(layers=t.layers.mask(t.index == 1)), "layers is nan for timing 2"),
        (lambda t: t.assign(device=["a", "b"] * 10), "'device' has several values"),
        (lambda t: t.assign(precision=["fp32", "int8"] * 10), "'precision' has several values"),
        (lambda t: t[["ms"]], "no numeric column"),
        (lambda t: t[:2], "at least 3 timings, but got 2"),
    ],
)
def test_bad_tables(change, message):
    with pytest.raises(ValueError, match=message):
        ns.calibrate_device(timings=change(table()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"models": nn.Sequential(nn.ReLU()), "input_shape": (4,)}, TypeError, "list of models"),
        ({"models": [nn.ReLU()]}, ValueError, "input_shape"),
        ({"models": [], "input_shape": (4,)}, ValueError, "but got 0"),
        ({"input_shape": (4,)}, ValueError, "probes have their own"),
        ({"models": [nn.ReLU()], "input_shape": (4,), "timings": [1, 2]}, ValueError, "1 models"),
        ({"timings": [1, 2, 3]}, TypeError, "Pass the models"),
        ({"terms": ["macs"]}, ValueError, "go with a table"),
        ({"timer": "board"}, TypeError, "timer must be a function"),
        ({"timer": print, "timings": {"ms": [1]}}, ValueError, "timer makes the timings"),
        ({"time_budget": 0}, ValueError, "time_budget"),
        ({"base": "mnist"}, ValueError, "neither a file nor a built-in device"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ns.calibrate_device(**options)


@pytest.mark.parametrize(
    "name",
    ["p95", "P99.9", "std", "std_dev", "throughput", "images_per_s", "max", "peak_memory_mb"],
)
def test_statistics_of_the_timing_are_not_priced(name):
    rows = table().assign(max_pool=range(20))
    profile = ns.calibrate_device(timings=rows.assign(**{name: 1.15 * rows.ms}))
    assert profile.inputs == ("macs", "layers", "max_pool")


@pytest.mark.parametrize("name", ["MACs", "num_macs", "True MACs"])
def test_a_count_serves_in_a_limit_however_it_is_spelled(name):
    rows = {name: [1e6, 2e6, 4e6, 8e6], "ms": [1, 2, 4, 8]}
    limit = ns.LatencyConstraint(5, ns.calibrate_device(timings=rows, terms=[name]))
    assert limit.profile.predict_ms(ns.Features(params=1, macs=6e6)) == pytest.approx(6, rel=0.05)


def test_a_timer_gets_a_runnable_copy_and_a_batch():
    with torch.device("meta"):
        models = [nn.Sequential(nn.Linear(4, n), nn.Dropout()) for n in (2, 4, 8, 16)]

    def timer(model, example):
        assert not model.training and example.shape == (3, 4)
        if model[0].out_features == 16:
            raise OSError("unplugged")
        return float(model(example).isfinite().sum())

    with pytest.warns(UserWarning, match="left out.*OSError: unplugged"):
        profile = ns.calibrate_device(models, (4,), batch_size=3, timer=timer, progress=False)
    assert profile._model.ms_range == (3 * 2, 3 * 8)
