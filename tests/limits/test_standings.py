"""A finished trial counts only for limits that it was checked against."""

import math
from dataclasses import replace

import pytest
from torch import nn

import nas_surrogate as ns
from nas_surrogate.limits.feasibility import N_KEPT, examine
from nas_surrogate.limits.standings import standings, why_none
from nas_surrogate.logs.record import Figure, Record
from nas_surrogate.logs.trial import LoggedTrial, TrialLog


def log_of(*records):
    trials = [
        LoggedTrial(
            number=n, name=str(n), params={}, state="complete", results={"value": -n}, record=record
        )
        for n, record in enumerate(records)
    ]
    return TrialLog(name="search", trials=trials, objectives={"value": "maximize"})


def gated(subject, *limits):
    return examine(subject, (4,), limits).added_to(Record())


def nan_limit(**options):
    return ns.CustomConstraint("mj", lambda _: math.nan, 1, **options)


def macs_limit(**options):
    return ns.SizeConstraint(max_macs=100, **options)


@pytest.mark.parametrize(
    ("make", "subject"),
    [(nan_limit, nn.ReLU()), (macs_limit, ns.Features(params=1, macs=1, uncounted=("fft",)))],
)
def test_an_unchecked_trial_counts_only_if_its_user_asked(make, subject):
    kept = gated(subject, make(on_unknown="keep"))
    by_default = replace(kept, figures={k: v for k, v in kept.figures.items() if k != N_KEPT})
    log = log_of(by_default, kept)
    assert [one.meets for one in standings(log)] == [False, True]
    assert all(one.meets for one in standings(log, [make(on_unknown="keep")]))
    ranked = standings(log, [make()])
    assert not any(one.meets for one in ranked)
    assert "2 could not be checked, such as trial 0" in why_none(log, ranked)


@pytest.mark.parametrize(
    ("figure", "meets"), [(None, False), (Figure(0.5), False), (Figure(0.5, 0.3), True)]
)
def test_a_latency_that_an_earlier_release_let_pass(figure, meets):
    key = "latency_ms@phone"
    record = Record(
        violations={"latency_ms": 0.0},
        is_verified=False,
        limits={key: 1.0},
        figures={key: figure} if figure else {},
    )
    assert standings(log_of(record))[0].meets == meets


def test_the_other_objectives_break_a_tie():
    results = [(0.9, math.nan), (0.9, 5.0), (0.9, 1.0), (0.8, 0.5), (0.9, 1.0)]
    trials = [
        replace(trial, results={"accuracy": accuracy, "ms": ms})
        for trial, (accuracy, ms) in zip(log_of(*[Record()] * 5).trials, results, strict=True)
    ]
    log = TrialLog(name="", trials=trials, objectives={"accuracy": "maximize", "ms": "minimize"})
    assert [one.trial.number for one in standings(log)] == [2, 4, 1, 0, 3]


def test_a_trial_from_before_the_limit_was_set_is_passed_over():
    limit = ns.CustomConstraint("n", lambda _: 0, 1)
    log = log_of(gated(nn.ReLU()), gated(nn.ReLU(), limit))
    assert [(one.is_checked, one.meets) for one in standings(log)] == [(False, False), (True, True)]
