import math
import pickle

import pytest
import torch
from torch import nn

from nas_surrogate import CustomConstraint, Features, MemoryConstraint, SizeConstraint
from nas_surrogate.limits.feasibility import examine
from nas_surrogate.limits.standings import nearest_miss


def findings(constraint, **counts):
    return examine(Features(**counts), None, [constraint]).findings


@pytest.mark.parametrize(("params", "broken"), [(99, False), (100, False), (101, True)])
def test_a_model_at_the_limit_meets_it(params, broken):
    [finding] = findings(SizeConstraint(max_params=100), params=params, macs=10**12)
    assert (finding.broken, finding.violation > 0) == (broken, broken)
    assert finding.violation == pytest.approx(params / 100 - 1)


UNCHECKABLE = {
    "uncounted MACs": (
        lambda **options: SizeConstraint(max_macs=100, **options),
        Features(params=1, macs=50, uncounted=("fft",)),
        "fft could not be counted; use other operators",
    ),
    "hidden weights": (
        lambda **options: SizeConstraint(max_params=9, **options),
        Features(params=0, macs=0, uncounted=("my::layer",)),
        "my::layer could not be counted",
    ),
    "uncounted file": (
        lambda **options: MemoryConstraint(10**6, **options),
        Features(params=1, macs=50, uncounted=("fft",)),
        "fft could not be counted",
    ),
    "no peak": (
        lambda **options: MemoryConstraint(max_ram_bytes=10**6, **options),
        Features(params=1, macs=1),
        "give the model itself",
    ),
    "no model": (
        lambda **options: CustomConstraint("blocks", len, 1, **options),
        Features(params=1, macs=1),
        "give the model itself",
    ),
    "NaN": (
        lambda **options: CustomConstraint("mj", lambda _: math.nan, 1, **options),
        nn.ReLU(),
        "its measure gave NaN; have it return a number",
    ),
}


@pytest.mark.parametrize(("make", "subject", "cause"), UNCHECKABLE.values(), ids=UNCHECKABLE)
def test_what_cannot_be_checked_is_rejected_unless_asked(make, subject, cause):
    rejected, kept = (
        examine(subject, (4,), [limit]).findings[0] for limit in (make(), make(on_unknown="keep"))
    )
    assert (rejected.broken, rejected.verified, rejected.source) == (True, False, "unknown")
    assert rejected.violation == 1
    assert cause in rejected.reason and "on_unknown='keep'" in rejected.reason
    assert (kept.broken, kept.verified) == (False, False) and cause in kept.reason
    with pytest.raises(ValueError, match="on_unknown must be 'reject' or 'keep'"):
        make(on_unknown="pass")


def test_a_count_that_is_too_low_and_yet_over_settles_the_limit():
    limit = SizeConstraint(max_macs=100, on_unknown="keep")
    [over] = findings(limit, params=1, macs=150, uncounted=("fft",))
    assert (over.verified, over.broken, over.violation) == (True, True, 0.5)


def test_a_miss_that_was_not_checked_is_not_called_near():
    [finding] = findings(CustomConstraint("blocks", len, 1), params=1, macs=1)
    unchecked = "trial 0", finding.violation, finding.reason
    assert "1 could not be checked, such as trial 0: no fig" in nearest_miss("", [unchecked])
    assert "nearest" not in nearest_miss("", [unchecked])
    assert "by 300.0%, was trial 1" in nearest_miss("", [unchecked, ("trial 1", 3.0, "Big.")])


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


@pytest.mark.parametrize(
    ("value", "limit", "violation"),
    [(3, 2, 0.5), (torch.tensor([2.0]), 2, 0), (0.5, 0, 0.5), (-1, -2, 0.5), (math.inf, 2, 1e30)],
)
def test_a_custom_limit(value, limit, violation):
    constraint = CustomConstraint("energy", lambda model: value, limit)
    [finding] = examine(nn.ReLU(), (1,), [constraint]).findings
    assert (finding.name, finding.verified, finding.violation) == ("energy", True, violation)


def test_a_model_that_is_out_is_spared_the_custom_limit():
    model, blocks = nn.Sequential(nn.Linear(4, 4)), CustomConstraint("blocks", len, 1)
    assert pickle.loads(pickle.dumps(blocks)) == blocks
    assert examine(model, (4,), [blocks], timing="never").is_verified
    found = examine(
        model, (4,), [CustomConstraint("blocks", lambda _: 1 / 0, 1), SizeConstraint(1)]
    )
    finding = found.findings[-1]
    assert (finding.name, finding.verified, finding.violation) == ("blocks", False, 0)
    assert found.reasons == ["20 parameters, over the limit of 1"]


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
