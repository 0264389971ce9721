"""The default prior's terms, and surrogates as terms."""

import dataclasses

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import nas_surrogate as ns
from nas_surrogate.decisions import knowledge
from nas_surrogate.decisions.prior import Prior, feature_table
from nas_surrogate.decisions.sources import SurrogateSource
from nas_surrogate.decisions.space import Space
from nas_surrogate.features.record import feature_columns
from nas_surrogate.surrogates.base import EPOCH_COLUMN
from tests.studies import formula

MODEL = feature_columns(ns.Features(params=10**6, macs=10**8))
WIDE_LR = {"lr": FloatDistribution(1e-6, 10, log=True)}


def prior_over(candidates, ranges=None, *, columns=None, models=(), n_steps=10):
    space = Space()
    for params in candidates:
        space.learn(params, ranges or {})
    prior = Prior(knowledge.shipped(), 1.0, [], columns or {}, space, models, n_steps)
    return prior, space.encode(candidates)


def believed(candidates, ranges=None, models=(), **options):
    """A row per candidate: the final score, and that at the start."""
    prior, rows = prior_over(candidates, ranges, models=models, **options)
    return prior.points(rows, feature_table(models)).mean


def best_rate(ranges=WIDE_LR, columns=None, **fixed):
    rates = np.geomspace(ranges["lr"].low, ranges["lr"].high, 141)
    return rates[
        believed([{"lr": lr, **fixed} for lr in rates], ranges, columns=columns)[:, 0].argmax()
    ]


def test_each_optimiser_has_its_own_best_rate():
    ranges = {**WIDE_LR, "optimizer": CategoricalDistribution(["AdamW", "sgd"])}
    adam, sgd = (best_rate(ranges, optimizer=name) for name in ("AdamW", "sgd"))
    assert 5e-4 < adam < 1e-2 < sgd < 1
    assert best_rate(columns={"optimizer": "adamw"}) == best_rate(columns={"adaptive": 1.0})
    with_momentum, without = (best_rate(columns={"momentum": m}) for m in (0.95, 0))
    assert best_rate(columns={"optimizer": "adamw"}) < with_momentum < without


def test_a_range_for_fine_tuning_moves_the_best_rate_into_it():
    for high in (1e-4, 1e-3):
        assert 1e-5 < best_rate({"lr": FloatDistribution(1e-6, high, log=True)}) < 5e-5


def test_the_rate_that_a_trial_has_gets_the_prior_and_a_plain_one_comes_first():
    def gap(name, ranges, **others):
        tiny, usual = believed([{name: 1e-6, **others}, {name: 1e-2, **others}], ranges)[:, 0]
        return usual - tiny

    either = dict.fromkeys(["adam_lr", "sgd_lr"], WIDE_LR["lr"])
    assert min(gap("adam_lr", either), gap("sgd_lr", either)) > 1
    both = dict.fromkeys(["backbone_lr", "lr"], WIDE_LR["lr"])
    assert gap("lr", both, backbone_lr=1e-3) > 1 and gap("backbone_lr", both, lr=1e-3) == 0


@pytest.mark.parametrize("name", ["hidden_size", "n_units_l0", "model.numFilters", "d_model"])
def test_without_a_model_wider_is_believed_better(name):
    narrow, wide = believed([{name: 8}, {name: 256}], {name: IntDistribution(8, 256)})[:, 0]
    assert wide > narrow + 0.5


def test_a_models_own_counts_come_before_its_parameters():
    models = [feature_columns(ns.Features(params=n, macs=n)) for n in (10**6, 10**4)]
    first, second = believed([{"width": 8}, {"width": 256}], models=models)[:, 0]
    assert first > second


def test_a_long_warm_up_is_expected_to_start_slowly_and_end_level():
    short, long = believed([{"warmup_ratio": 0.0}, {"warmup_ratio": 0.4}])
    assert abs(short[0] - long[0]) < 0.3 and short[1] - long[1] > 0.6


def test_unknown_names_get_no_belief_until_they_are_mapped():
    candidates, ranges = [{"alpha": 1e-6}, {"alpha": 1e-2}], {"alpha": WIDE_LR["lr"]}
    low, high = WIDE_LR["lr"].low, WIDE_LR["lr"].high
    assert np.ptp(believed([{"alpha": low}, {"alpha": high}], ranges)) < 1e-9
    tiny, usual = believed(candidates, ranges, columns={"lr": "alpha"})[:, 0]
    assert usual > tiny + 1


def test_the_shipped_file_is_small_and_whole():
    assert knowledge.FILE.stat().st_size < 2_000_000
    assert tuple(knowledge.shipped().weights) == knowledge.TERMS


def scores(surrogate, params, *, features=MODEL, **options):
    prior, rows = prior_over([params], **options)
    return SurrogateSource(surrogate, 1.0, 1).scores(prior, rows, feature_table([features]))[0]


def test_a_formula_gets_the_last_and_the_first_epoch_within_its_range():
    surrogate = formula("epoch", epoch=(1, 50))
    assert scores(surrogate, {}, n_steps=10).tolist() == [10, 1]
    assert scores(surrogate, {}, n_steps=500).tolist() == [50, 1]


def test_an_epoch_column_of_another_name_and_unit_is_followed():
    surrogate = formula("step", step=(100, 5000))
    surrogate.card = dataclasses.replace(surrogate.card, provenance={EPOCH_COLUMN: "step"})
    assert scores(surrogate, {}, n_steps=8).tolist() == [800, 100]


def test_a_users_formula_reads_parameters_mapped_names_and_constants():
    columns = {"b": "other", "c": 100}
    assert scores(formula("a + b + c"), {"a": 1, "other": 10}, columns=columns)[0] == 111


def test_a_missing_input_is_held_in_the_middle_of_its_range_if_it_has_one():
    assert scores(formula("batch", batch=(4, 64)), {})[0] == 16
    assert np.isnan(scores(formula("width"), {})).all()


def test_categories_and_flags_reach_a_users_formula():
    prior, rows = prior_over(
        [{"block": "wide", "is_deep": True}, {"block": "thin", "is_deep": False}]
    )
    source = SurrogateSource(formula("2*`block=wide` + is_deep"), 1.0, 1)
    assert source.scores(prior, rows, {})[:, 0].tolist() == [3, 0]


def test_built_in_surrogates_get_adams_rate_as_sgds_but_a_users_formula_does_not():
    adam, lemur = {"lr": 0.001, "optimizer": "AdamW"}, ns.load("lemur-prior")
    assert (scores(lemur, adam) == scores(lemur, {"lr": 0.01, "momentum": 0.9})).all()
    assert scores(formula("lr"), adam)[0] == 0.001


def test_a_built_in_surrogate_has_no_say_without_a_model():
    lemur = ns.load("lemur-prior")
    assert np.isnan(scores(lemur, {"lr": 0.01}, features={})).all()
    assert scores(lemur, {"lr": 2e-5})[0] < scores(lemur, {"lr": 0.01})[0] - 0.5
