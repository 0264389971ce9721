import math
import pickle
from dataclasses import replace

import pytest
from torch import nn

from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate import Features, MemoryConstraint, extract_features
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency.export import exported_bytes
from nas_surrogate.latency.probes import Apply
from nas_surrogate.limits.feasibility import examine, examine_record
from nas_surrogate.limits.memory import file_bytes, ram_bytes
from nas_surrogate.limits.standings import standings
from nas_surrogate.limits.tflite_micro import Program
from nas_surrogate.logs.record import Figure, Record
from tests.limits.test_standings import log_of


def counted(name):
    return extract_features(MODELS[name].build(), MODELS[name].input_shape)


@pytest.mark.parametrize("name", MODELS)
def test_mlperf_tiny_needs_no_more_than_we_say(name):
    features, published = counted(name), MODELS[name]
    # The published autoencoder has a scale per layer. This is its arena with one per channel.
    arena = 22_048 if name == "autoencoder" else published.arena_bytes
    assert arena <= ram_bytes(features, "int8") <= 1.15 * arena
    assert file_bytes(features, "int8") >= 0.98 * published.file_bytes


@pytest.mark.parametrize("timing", ["never", "always"])
def test_mobilenet_does_not_fit_64_kb(timing):
    limit = MemoryConstraint(320_000, 65_536, precision="int8")
    size, ram = examine(MODELS["mobilenet"].build(), (3, 96, 96), [limit], timing=timing).findings
    assert (size.broken, size.verified, ram.broken, ram.verified) == (True,) * 4


def wide(*layers, size=16):
    """From 16 elements a pixel, through the layers, to one."""
    model = nn.Sequential(nn.Conv2d(1, 16, 1), *layers, nn.Conv2d(16, 1, 1))
    return model, (1, size, size)


def halving(**options):
    return nn.Conv2d(16, 16, 3, stride=2, **options)


X = 16 * 16 * 16
TENSORS = {
    "fused": (wide(nn.BatchNorm2d(16), nn.ReLU6()), 256 + X),
    "not fused": (wide(nn.LeakyReLU()), 2 * X),
    "two operators": (wide(nn.SiLU()), 3 * X),
    "a norm after the activation": (wide(nn.ReLU(), nn.BatchNorm2d(16)), 2 * X),
    "a skip prevents fusing": (wide(Apply(lambda x: x.relu() + x)), 3 * X),
    "torch's padding": (wide(halving(padding=1)), X + 18 * 18 * 16),
    "that of a pooling": (wide(nn.MaxPool2d(3, 2, 1)), X + 18 * 18 * 16),
    "SAME on an odd size": (wide(halving(padding=1), size=15), 15 * 15 * 16 + 8 * 8 * 16),
    "no padding": (wide(halving()), X + 7 * 7 * 16),
    "scratch": (wide(nn.ConvTranspose2d(16, 16, 1)), 2 * X + 4 * X),
    "a reshape": ((nn.Sequential(nn.Conv2d(1, 16, 1), nn.Flatten()), (1, 16, 16)), 2 * X),
    "the input is transposed": ((nn.Conv2d(16, 1, 1), (16, 16, 16)), 2 * X),
}


@pytest.mark.parametrize(("subject", "expected"), TENSORS.values(), ids=TENSORS)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_tensors_in_the_arena(subject, expected, batch_size):
    graph = extract_features(*subject, batch_size=batch_size)._graph
    # The planner may leave a gap for the one-channel tensors.
    assert expected <= Program(graph)._planned_bytes(1) <= expected + 256


def test_attention_holds_its_scores():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    assert ram_bytes(extract_features(layer, (200, 8)), "int8") > 2 * (2 * 200 * 200)


@pytest.mark.parametrize("space", ["convnet", "mobile", "resnet"])
def test_against_the_runtime(space):
    pytest.importorskip("tflite_micro")
    from benchmarks.features.tflite_micro import arena_bytes, as_tflite, samples

    model, shape = next(samples(space))
    ours = ram_bytes(extract_features(model, shape), "int8")
    assert 1 <= ours / sum(arena_bytes(as_tflite(model, shape, like_litert=True))) <= 1.15


def test_a_recurrent_model_has_no_arena_but_a_peak():
    default, own = (MemoryConstraint(max_ram_bytes=10**6, ram_factor=n) for n in (None, 2))
    found = examine(nn.LSTM(4, 4, batch_first=True), (5, 4), [default, own])
    stored = examine_record(found.added_to(Record()), [default, own])
    for unknown, known in (found.findings, stored.findings):
        assert unknown.is_unchecked and "give ram_factor" in unknown.reason
        assert known.verified and not known.broken


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ram_factor": 1}, 4 * 49_152),
        ({"precision": "int8", "extra_ram_bytes": 0}, 49_152),
        ({"precision": "int8", "ram_factor": 1.5, "extra_ram_bytes": 7000}, 73_728 + 7000),
    ],
)
def test_with_a_factor_ram_is_the_peak_at_the_precision(options, expected):
    limits = [MemoryConstraint(max_ram_bytes=n, **options) for n in (expected, expected - 1)]
    at, over = examine(counted("resnet8"), None, pickle.loads(pickle.dumps(limits))).findings
    assert (at.name, at.value, at.broken, at.verified) == ("ram_bytes", expected, False, True)
    assert over.broken and over.violation == pytest.approx(1 / (expected - 1))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["autoencoder", "resnet8"])
def test_the_file_is_as_large_as_its_export(name, precision):
    subject = CountedModel.of(MODELS[name].build(), MODELS[name].input_shape)
    ratio = file_bytes(subject.features, precision) / exported_bytes(subject, precision)
    assert 0.98 <= ratio <= 1.1


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_export_does_not_excuse_a_larger_tflite_file(precision):
    model = nn.Sequential(nn.Linear(4, 2000))
    exported = exported_bytes(CountedModel.of(model, (4,)), precision)
    limits = [MemoryConstraint(exported, precision=precision)]
    found = examine(model, (4,), limits, timing="always")
    # As when release 0.1 had exported it, and the model was counted again since.
    record = Record(figures={f"file_bytes@{precision}": Figure(exported, 0)})
    stored = examine_record(found.added_to(record), limits)
    for [size] in (found.findings, stored.findings):
        assert size.broken and size.value == file_bytes(found.features, precision)


def test_the_file_holds_the_weights_of_a_branch_that_was_not_taken():
    experts = nn.Linear(100, 100), nn.Linear(100, 100)
    model = Apply(lambda x, first, second: first(x) if x.sum() > 0 else second(x), *experts)
    assert file_bytes(extract_features(model, (100,)), "fp32") > 4 * 2 * 100 * 101


def test_int8_weights_have_scales_zero_points_and_32_bit_biases():
    narrow, wide = (extract_features(nn.Linear(10, n), (10,)) for n in (100, 200))
    assert file_bytes(wide, "int8") - file_bytes(narrow, "int8") == 100 * (10 + 4 + 2 * (4 + 8))
    assert file_bytes(wide, "fp32") - file_bytes(narrow, "fp32") == 100 * (10 + 1) * 4


def test_features_that_were_typed_in_pass_only_with_room_to_spare():
    def findings(peak):
        features = Features(params=500, macs=500, peak_activation_elements=peak)
        return examine(features, None, [MemoryConstraint(1000, 100_000)]).findings

    size, ram = findings(0)
    assert (size.value, size.broken, ram.is_unchecked, math.isnan(ram.value)) == (2000, *[True] * 3)
    verdicts = [findings(peak)[1] for peak in (1000, 20_000, 30_000)]
    assert [(one.broken, one.verified) for one in verdicts] == [(0, 1), (1, 0), (1, 1)]


def test_a_record_gives_the_verdict_that_its_model_would():
    features = counted("ds_cnn")
    record = examine(features, None, []).added_to(Record())
    record = Record.from_attrs(record.to_attrs())
    for precision in ("fp32", "int8"):
        limits = [MemoryConstraint(70_000, 70_000, precision=precision)]
        assert examine_record(record, limits).findings == examine(features, None, limits).findings


# What release 0.1 stored of MLPerf Tiny's MobileNet.
EARLIER = Record(
    features={"nn_total_params": 213_586, "true_macs": 7_489_664},
    figures={
        "peak_activation_elements": Figure(55_296),
        "file_bytes@fp32": Figure(861_140),
        "file_bytes@int8": Figure(300_716),
        "ram_bytes@int8": Figure(55_296),
    },
)


@pytest.mark.parametrize("error", [None, 0])
def test_an_earlier_fp32_figure_is_of_the_onnx_file_alone(error):
    figures = {**EARLIER.figures, "file_bytes@fp32": Figure(861_140, error)}
    log = log_of(replace(EARLIER, figures=figures))
    assert [standings(log, [MemoryConstraint(n)])[0].meets for n in (870_000, 2e6)] == [False, True]


@pytest.mark.parametrize(
    ("name", "limit", "error", "meets"),
    [
        ("ram_bytes", 65_536, None, False),
        ("ram_bytes", 512_000, None, True),
        ("file_bytes", 320_000, None, False),
        ("file_bytes", 320_000, 0, False),
        ("file_bytes", 10**6, None, True),
    ],
)
def test_figures_that_left_out_the_runtime_give_no_false_pass(name, limit, error, meets):
    key = f"{name}@int8"
    figures = {**EARLIER.figures, key: Figure(EARLIER.figures[key].value, error)}
    log = log_of(replace(EARLIER, figures=figures, limits={key: limit}, violations={name: -0.1}))
    for limits in ([], [MemoryConstraint(**{f"max_{name}": limit}, precision="int8")]):
        [one] = standings(log, limits)
        assert one.meets == one.is_checked == meets
        assert meets or "give best_trial build_model" in one.reason
    assert standings(log, [MemoryConstraint(None, 65_536, precision="int8", ram_factor=1)])[0].meets


@pytest.mark.parametrize(("factor", "expected"), [(1.0, None), (1.5, 1.5)])
def test_a_limit_that_was_pickled_with_the_former_defaults_has_today_s(factor, expected):
    limit = object.__new__(MemoryConstraint)
    state = {"max_file_bytes": None, "max_ram_bytes": 9, "precision": "int8"}
    vars(limit).update(state, ram_factor=factor, extra_ram_bytes=0)
    text = pickle.dumps(limit, 0).replace(b"limits.memory", b"limits.constraints")
    loaded = pickle.loads(text)
    assert (loaded.ram_factor, loaded.on_unknown) == (expected, "reject")
