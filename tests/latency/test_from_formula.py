import math

import numpy as np
import optuna
import pytest

import nas_surrogate as ns
from nas_surrogate.latency.profile import as_profile
from nas_surrogate.limits.feasibility import examine
from nas_surrogate.optuna import gate
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula, GroupedFormula

VALIDATED = {"log_error_sd": 0.1, "n_rows": 200}


def formula(text="log(1 + true_macs/1e6)", scores=VALIDATED):
    ranges = {"true_macs": (1e6, 1e8)}
    card = Card(
        name="board", target="ms", direction="minimize", units="ms", ranges=ranges, scores=scores
    )
    return Formula(text, card, link="log1p")


def decide(limit, macs):
    trial, features = optuna.trial.FixedTrial({}), ns.Features(params=1, macs=int(macs))
    decision = gate(trial, features, constraints=[limit])
    return decision.feasible, decision.verified, decision.ms


@pytest.mark.filterwarnings("error")
def test_a_validated_formula_or_its_file_decides_a_limit(tmp_path):
    formula().save(tmp_path / "board.json")
    for device in (formula(), tmp_path / "board.json"):
        limit = ns.LatencyConstraint(10, device)
        assert decide(limit, 5e6) == (True, True, pytest.approx(5))
        assert decide(limit, 9e6)[:2] == (True, False)
        assert decide(limit, 2e7) == (False, True, pytest.approx(20))


def test_its_interval_follows_the_held_out_error():
    low, high = as_profile(formula()).interval_ms(ns.Features(params=1, macs=10**7), level=0.98)
    truth = 10 * np.random.default_rng(0).lognormal(0, 0.1, 10_000)
    assert 0.98 < np.mean((low < truth) & (truth < high)) < 0.997


def test_it_is_not_trusted_past_its_ranges_even_after_a_save(tmp_path):
    as_profile(formula()).save(tmp_path / "profile.json")
    limit = ns.LatencyConstraint(10, tmp_path / "profile.json")
    [finding] = examine(ns.Features(params=1, macs=11e7), None, [limit]).findings
    assert finding.broken and finding.source == "unknown" and "outside its range" in finding.reason


def test_one_that_was_never_validated_decides_nothing():
    with pytest.warns(UserWarning, match="not calibrated"):
        limit = ns.LatencyConstraint(10, formula(scores={}), on_unknown="keep")
    assert decide(limit, 9e7)[:2] == (True, False)


def test_one_that_reads_other_columns_is_refused():
    with pytest.raises(ValueError, match="reads n_blocks, which a model's features do not have"):
        ns.LatencyConstraint(10, formula("log(n_blocks)"))


def test_a_formula_for_each_of_several_devices_is_refused(tmp_path):
    GroupedFormula("device", {"a": formula()}, None, formula().card).save(tmp_path / "all.json")
    with pytest.raises(ValueError, match=r"each device.*\.formulas\['a'\]"):
        ns.LatencyConstraint(10, tmp_path / "all.json")


def test_new_timings_correct_its_scale():
    macs = np.geomspace(2e6, 5e7, 10)
    profile = ns.calibrate_device(timings={"true_macs": macs, "ms": 0.65e-6 * macs}, base=formula())
    assert math.isclose(profile.predict({"true_macs": 1e7})[0], 6.5, rel_tol=0.02)
