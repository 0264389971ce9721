import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from nas_surrogate.decisions.space import Space, without_inactive

RANGES = {
    "batch": CategoricalDistribution([128, 16, 32]),
    "kind": CategoricalDistribution(["a", None, True]),
    "lr": FloatDistribution(1e-4, 1, log=True),
    "n": IntDistribution(1, 3),
    "share": FloatDistribution(0, 1, step=0.25),
    "width": IntDistribution(1, 100, log=True),
}


@pytest.fixture
def space():
    space = Space()
    space.learn(dict.fromkeys(RANGES), RANGES)
    return space


def test_positions_follow_each_scale_and_absent_numbers_lie_in_the_middle(space):
    rows = space.encode([{"batch": 32, "kind": True, "lr": 0.1, "n": 3, "width": 10}, {}])
    expected = [[0.5, 2, 0.75, 1, 0.5, 0.5], [0.5, -1, 0.5, 0.5, 0.5, 0.5]]
    assert space.positions(rows) == pytest.approx(np.array(expected))


def test_draws_and_neighbours_are_allowed_values(space):
    rng = np.random.default_rng(0)
    draws = space.draw(900, rng)
    assert np.bincount(draws[:, 3].astype(int))[1:] == pytest.approx([300] * 3, abs=40)
    neighbours = space.mutate(draws, np.full(900, 0.3), rng)
    assert 0.1 < (neighbours != draws).mean() < 0.6
    for row in np.vstack([draws[:100], neighbours[:100]]):
        params = space.decode(row)
        assert (space.encode([params]) == row).all()
        assert all(RANGES[k]._contains(RANGES[k].to_internal_repr(v)) for k, v in params.items())


def test_a_changed_range_widens_positions_but_only_the_latest_is_drawn_from(space):
    version = space.version
    space.learn({"n": 7}, {"n": IntDistribution(6, 9)})
    assert space.version > version
    assert space.positions(space.encode([{"n": 5}]))[0, 3] == 0.5
    assert set(space.draw(50, np.random.default_rng(0))[:, 3]) == {6, 7, 8, 9}


def test_without_distributions_ranges_and_categories_are_learned_from_values():
    space = Space()
    for params in ({"lr": 1e-4, "act": "relu"}, {"lr": 1e-2, "act": ["a", "list"]}):
        space.learn(params, {})
    rows = space.encode([{"lr": 1e-3, "act": ["a", "list"]}, {"lr": "auto", "act": "new"}])
    assert space.positions(rows) == pytest.approx(np.array([[1, 0.5], [-1, 0.5]]))


def test_a_conditional_parameter_follows_its_parent():
    # Columns: a noise, n_layers, and the width of the third layer.
    seen = np.array([[0.3, 2, np.nan], [0.1, 2, np.nan], [0.9, 3, 64], [0.5, 4, 32]])
    rows = np.array([[0.9, n_layers, 16.0] for n_layers in (1, 2, 3, 5)])
    is_absent = np.isnan(without_inactive(rows, seen, [False] * 3))
    assert is_absent[:, 2].tolist() == [True, True, False, False] and not is_absent[:, :2].any()
