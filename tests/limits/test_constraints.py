import math
import pickle

import pytest
import torch
from torch import nn

from benchmarks.features.mlperf_tiny import MODELS
from nas_surrogate import CustomConstraint, Features, MemoryConstraint, SizeConstraint
from nas_surrogate.latency.export import CountedModel, exported_bytes
from nas_surrogate.limits.constraints import check_constraints, file_bytes
from nas_surrogate.limits.feasibility import examine


def findings(constraint, **counts):
    return check_constraints([constraint], Features(**counts), None)


@pytest.mark.parametrize(("params", "broken"), [(99, False), (100, False), (101, True)])
def test_a_model_at_the_limit_meets_it(params, broken):
    [finding] = findings(SizeConstraint(max_params=100), params=params, macs=10**12)
    assert (finding.broken, finding.violation > 0) == (broken, broken)
    assert finding.violation == pytest.approx(params / 100 - 1)


def test_a_mac_limit_is_unverified_if_an_operator_was_not_counted():
    limit = SizeConstraint(max_macs=100)
    [under] = findings(limit, params=1, macs=50, uncounted=("fft",))
    [over] = findings(limit, params=1, macs=150, uncounted=("fft",))
    assert (under.verified, under.broken, over.verified, over.broken) == (False, False, True, True)
    assert "unverified: fft" in under.reason


@pytest.mark.parametrize("limit", [None, 0, -1, math.nan, math.inf, "1M", True])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises((TypeError, ValueError), match="max_params"):
        SizeConstraint(max_params=limit)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_held_to_its_limits():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(100, 100)))
    limits = [SizeConstraint(max_params=1000), MemoryConstraint(10_000, precision="int8")]
    params, size = examine(model, (100,), limits).findings
    assert (params.value, params.broken, size.broken) == (10_100, True, True)


def test_no_parameters_beside_an_unknown_operator_is_unverified():
    [finding] = findings(SizeConstraint(max_params=9), params=0, macs=0, uncounted=("my::layer",))
    assert not finding.verified


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4 * 49_152),
        ({"precision": "int8"}, 49_152),
        ({"precision": "int8", "ram_factor": 1.5, "extra_ram_bytes": 7000}, 73_728 + 7000),
    ],
)
def test_ram_is_the_peak_at_the_precision(options, expected):
    model = MODELS["resnet8"].build()
    limits = [MemoryConstraint(max_ram_bytes=n, **options) for n in (expected, expected - 1)]
    at, over = examine(model, (3, 32, 32), limits).findings
    assert (at.name, at.value, at.broken, at.verified) == ("ram_bytes", expected, False, True)
    assert over.broken and over.violation == pytest.approx(1 / (expected - 1))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["autoencoder", "resnet8"])
def test_the_file_is_as_large_as_its_export(name, precision):
    subject = CountedModel.of(MODELS[name].build(), MODELS[name].input_shape)
    expected = exported_bytes(subject, precision)
    assert file_bytes(subject.features, precision) == pytest.approx(expected, rel=0.1)


def test_int8_weights_have_scales_and_32_bit_biases():
    narrow, wide = (examine(nn.Linear(10, n), (10,), []).features for n in (100, 200))
    assert file_bytes(wide, "int8") - file_bytes(narrow, "int8") == 100 * (10 + 4 + 4)
    assert file_bytes(wide, "fp32") - file_bytes(narrow, "fp32") == 100 * (10 + 1) * 4


def test_features_that_were_typed_in_give_a_file_size_but_no_ram():
    size, ram = findings(MemoryConstraint(1000, 1000), params=500, macs=500)
    assert (size.value, size.broken) == (2000, True)
    assert (ram.broken, ram.verified) == (False, False)


@pytest.mark.parametrize(
    ("value", "limit", "violation"),
    [(3, 2, 0.5), (torch.tensor([2.0]), 2, 0), (0.5, 0, 0.5), (-1, -2, 0.5), (math.inf, 2, 1e30)],
)
def test_a_custom_limit(value, limit, violation):
    constraint = CustomConstraint("energy", lambda model: value, limit)
    [finding] = examine(nn.ReLU(), (1,), [constraint]).findings
    assert (finding.name, finding.verified, finding.violation) == ("energy", True, violation)


def test_a_custom_limit_without_a_figure_is_unverified():
    model, blocks = nn.Sequential(nn.Linear(4, 4)), CustomConstraint("blocks", len, 1)
    assert pickle.loads(pickle.dumps(blocks)) == blocks
    assert examine(model, (4,), [blocks], timing="never").is_verified
    for subject, limits in (
        (Features(params=1, macs=1), [blocks]),
        (model, [CustomConstraint("blocks", lambda _: math.nan, 1)]),
        (model, [CustomConstraint("blocks", lambda _: 1 / 0, 1), SizeConstraint(1)]),
    ):
        finding = examine(subject, (4,), limits).findings[-1]
        assert (finding.name, finding.verified, finding.violation) == ("blocks", False, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MemoryConstraint(), "limits nothing"),
        (lambda: MemoryConstraint("500kB"), "max_file_bytes must be a number"),
        (lambda: MemoryConstraint(1, precision="int4"), "'fp32' or 'int8'"),
        (lambda: MemoryConstraint(1, ram_factor=0.2), "ram_factor must be at least 1"),
        (lambda: MemoryConstraint(1, extra_ram_bytes=-1), "extra_ram_bytes must be at least 0"),
        (lambda: CustomConstraint("", len, 1), "name must be"),
        (lambda: CustomConstraint("n", 5, 1), "measure must be a function"),
        (lambda: CustomConstraint("n", len, math.nan), "max_value"),
        (lambda: examine(nn.ReLU(), (1,), [CustomConstraint("n", str, 1)]), "returned 'ReLU"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
