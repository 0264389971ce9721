import math

import pytest

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.limits.constraints import check_constraints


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
