import math
from itertools import islice

import numpy as np
import pytest

from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.replay.peers import PEERS, make_peer
from nas_surrogate.replay.pool import Pool, Run, infer_distributions
from nas_surrogate.replay.search import offer_runs, search
from nas_surrogate.replay.summary import (
    against_best_peer,
    best_scores,
    geometric_mean,
    winners_lost,
)
from tests.studies import rising


def pool_of(curves, direction="maximize"):
    runs = [
        Run(
            params={"x": index / len(curves)},
            steps=range(len(curve)),
            values=curve,
            seconds=[3.0 * (step + 1) for step in range(len(curve))],
        )
        for index, curve in enumerate(curves)
    ]
    return Pool(name="toy", direction=direction, runs=runs, distributions=infer_distributions(runs))


POOL = pool_of([rising(index / 100) for index in range(1, 101)])


def test_every_pruner_is_offered_the_same_runs():
    pruners = [SurrogatePruner(max_steps=10), *(make_peer(name, 10) for name in PEERS)]
    orders = {tuple(o.run_index for o in islice(offer_runs(POOL, p, 3), 30)) for p in pruners}
    assert len(orders) == 1


def test_without_pruning_the_cost_is_every_run_up_to_the_first_winner():
    offers = offer_runs(POOL, make_peer("none", 10), 1)
    n_draws = next(n for n, offer in enumerate(offers, start=1) if offer.run_index >= 95)
    result = search(POOL, make_peer("none", 10), 1, min_steps=2000)
    assert (result.steps, result.seconds, result.n_trials) == (10 * n_draws, 30 * n_draws, n_draws)
    assert winners_lost([result]) == (0, 0)
    before, at = best_scores([result], np.array([result.steps - 1, result.steps]))[0]
    assert before < 0.96 <= at + 1e-9


def test_a_pruner_that_stops_every_winner_gives_up_and_is_charged_with_them():
    curves = [[0.5] * 4 for _ in range(19)] + [[0.0, 0.0, 0.0, 0.9]]
    result = search(pool_of(curves), make_peer("best-tenth", 4), 0)
    assert not result.is_reached
    assert 400 <= result.steps < 404
    assert winners_lost([result]) == (0, 1)


def test_minimising_mirrors_maximising_and_a_diverged_run_is_no_winner():
    curves = [run.values for run in POOL.runs]
    losses = pool_of([[-value for value in curve] for curve in curves], "minimize")
    for name in PEERS:
        assert search(losses, make_peer(name, 10), 2) == search(POOL, make_peer(name, 10), 2)
    diverged = pool_of([*curves[:19], [math.nan] * 10], "minimize")
    assert diverged.winning_score(0.05) == pytest.approx(-0.01)


def test_ours_is_cheaper_than_every_peer_where_a_parameter_tells_the_result():
    seeds = range(30)
    ours = [search(POOL, SurrogatePruner(max_steps=10, mode="fast"), seed) for seed in seeds]
    peers = {name: [search(POOL, make_peer(name, 10), seed) for seed in seeds] for name in PEERS}
    name, ratio = against_best_peer(ours, peers, "steps")
    assert name in ("halving", "best-tenth")
    assert 1 < ratio.low < ratio.value < ratio.high


def test_the_interval_of_a_geometric_mean():
    # The logs are -1, 0 and 1, and Student's t with two degrees of freedom is 4.3027.
    value, low, high = geometric_mean([1 / math.e, 1, math.e])
    assert (value, math.log(high)) == pytest.approx((1, 4.3027 / math.sqrt(3)), rel=1e-4)
    assert low == pytest.approx(1 / high)


def test_a_pool_needs_enough_runs():
    with pytest.raises(ValueError, match=r"at least 10 runs .* has 3"):
        pool_of([rising(0.5)] * 3)
