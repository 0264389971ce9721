import dataclasses
import math

import pytest

import nas_surrogate as ns
from nas_surrogate.features.record import feature_columns
from nas_surrogate.names import role_of
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.pruning.advisor import Advisor
from nas_surrogate.pruning.candidate import Candidate
from nas_surrogate.surrogates.base import EPOCH_COLUMN, PRIOR_SPEARMAN, R2, SPEARMAN
from tests.studies import formula

MODEL = feature_columns(ns.Features(params=10**6, macs=10**8))


def opinion(surrogate, params, *, columns=None, features=MODEL, n_steps=10):
    candidate = Candidate(params, {}, features)
    return Advisor(surrogate, columns or {}).opinions([candidate], n_steps)[0]


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("lr", ["lr", "LR", "learning rate", "learningRate", "sgd_lr", "optim/lr", "mlp__eta"]),
        ("batch", ["bs", "batch", "BatchSize", "per_device_train_batch_size"]),
        ("momentum", ["momentum", "sgd_momentum"]),
        ("dropout", ["dropout_l0", "p_drop", "fc_dropout", "drop_rate"]),
        (None, ["lr_decay", "batch_norm", "log2_batch", "bn_momentum", "eval_batch_size", "color"]),
    ],
)
def test_usual_names(role, names):
    assert {name: role_of(name) for name in names} == dict.fromkeys(names, role)


def test_a_new_latency_estimate_makes_no_new_model():
    one, two = (Candidate({}, {}, {**MODEL, "latency_ms": ms}) for ms in (1.0, 1.1))
    assert (one.key, one.architecture) == (two.key, two.architecture)


def test_a_formula_gets_the_first_and_the_last_epoch_within_its_range():
    surrogate = formula("epoch", epoch=(1, 50))
    assert opinion(surrogate, {}, n_steps=10)[:2] == (1, 10)
    assert opinion(surrogate, {}, n_steps=500)[:2] == (1, 50)


def test_a_users_formula_reads_parameters_mapped_names_and_constants():
    columns = {"b": "other", "c": 100}
    assert opinion(formula("a + b + c"), {"a": 1, "other": 10}, columns=columns).last == 111


def test_a_missing_input_is_held_in_the_middle_of_its_range_or_named():
    assert opinion(formula("batch", batch=(4, 64)), {}).last == 16
    unknown = opinion(formula("width"), {})
    assert math.isnan(unknown.last)
    assert "reads width" in unknown.doubt


def test_built_in_surrogates_get_adams_rate_as_sgds_but_a_users_formula_does_not():
    adam = {"lr": 0.001, "optimizer": "AdamW"}
    prior = ns.load("lemur-prior")
    assert opinion(prior, adam) == opinion(prior, {"lr": 0.01, "momentum": 0.9})
    assert opinion(formula("lr"), adam).last == 0.001


def test_the_prior_has_no_say_without_a_model_and_dislikes_a_tiny_rate():
    prior = ns.load("lemur-prior")
    assert "not shown the model" in opinion(prior, {"lr": 0.01}, features={}).doubt
    assert opinion(prior, {"lr": 2e-5}).last < opinion(prior, {"lr": 0.01}).last - 0.5


def test_categories_and_flags_reach_a_users_formula():
    advisor = Advisor(formula("2*`block=wide` + is_deep"), {})
    both, neither = (
        Candidate({"block": block, "is_deep": flag}, {})
        for block, flag in (("wide", True), ("thin", False))
    )
    assert [opinion.last for opinion in advisor.opinions([both, neither], 5)] == [3, 0]


def test_an_epoch_column_of_another_name_and_unit_is_followed():
    surrogate = formula("step", step=(100, 5000))
    surrogate.card = dataclasses.replace(surrogate.card, provenance={EPOCH_COLUMN: "step"})
    assert Advisor(surrogate, {}).opinions([Candidate({}, {})], 8) == [(100, 800, "")]


@pytest.mark.parametrize(
    ("own", "prior", "leader"), [(0.8, 0.3, "guess"), (-0.5, 0.0, "lemur-prior")]
)
def test_a_refitted_formula_shares_belief_with_the_prior_by_merit(own, prior, leader):
    surrogate = formula("x")
    scores = {R2: 0.5, SPEARMAN: own, PRIOR_SPEARMAN: prior}
    surrogate.card = dataclasses.replace(surrogate.card, scores=scores)
    first, second, universal = SurrogatePruner(surrogate)._settings.advisors(1)
    assert (first.name, universal.share) == (leader, 0)
    assert 0.8 < first.share == pytest.approx(1 - second.share)
