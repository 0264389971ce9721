import itertools
import math
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from nas_surrogate.refitting.dependence import (
    distance_correlation,
    from_subsample,
    mic,
    permutation_test,
)
from nas_surrogate.refitting.screening import random_effects, screen

pytestmark = pytest.mark.filterwarnings("error")


def pair(seed, n=60):
    """Dependent columns; by the seed, with ties in neither, either or both."""
    x, noise = np.random.default_rng(seed).normal(size=(2, n))
    y = x**2 + 2 * noise
    return np.round(2 * x) if seed % 2 else x, np.round(y) if seed % 4 > 1 else y


def double_centred(x):
    d = np.abs(x[:, None] - x)
    return d - d.mean(0) - d.mean(1)[:, None] + d.mean()


def u_centred(x):
    d, n = np.abs(x[:, None] - x), len(x)
    u = d - (d.sum(0) + d.sum(1)[:, None]) / (n - 2) + d.sum() / ((n - 1) * (n - 2))
    return u * (1 - np.eye(n))


def cosine(a, b):
    return np.sum(a * b) / math.sqrt(np.sum(a * a) * np.sum(b * b))


@pytest.mark.parametrize("seed", range(4))
def test_dcor_and_its_tests_follow_their_definitions(seed):
    x, y = pair(seed)
    expected = math.sqrt(cosine(double_centred(x), double_centred(y)))
    found = distance_correlation(x, y)
    assert found.value == pytest.approx(expected)
    r, degrees = cosine(u_centred(x), u_centred(y)), 60 * 57 / 2 - 1
    t = math.sqrt(degrees) * r / math.sqrt(1 - r**2)
    assert found.t_test_p == pytest.approx(stats.t.sf(t, degrees))
    assert found.chi_square_p == pytest.approx(stats.chi2.sf(60 * r + 1, 1))


@pytest.mark.parametrize(("scale", "offset"), [(1e-300, 0), (1e300, 0), (1, 1e12)])
def test_dcor_ignores_units(scale, offset):
    x, y = pair(1)
    expected = distance_correlation(x, y)
    assert distance_correlation(x * scale + offset, y) == pytest.approx(expected)


@pytest.fixture(scope="module")
def _interpreted_dcor():
    """Importing dcor would compile all its variants, for half a minute. The values are the same."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("njit", "guvectorize"):
            patch.setattr(f"numba.{name}", lambda *_, **__: lambda function: function)
        import dcor  # noqa: F401


@pytest.mark.usefixtures("_interpreted_dcor")
@pytest.mark.filterwarnings("ignore:::numba", "ignore:::dcor")
@pytest.mark.parametrize("seed", range(4))
def test_the_dcor_package_agrees(seed, monkeypatch):
    x, y = pair(seed, 500)
    with monkeypatch.context() as patch:
        patch.setenv("NAS_SURROGATE_DCOR", "dcor")
        expected = distance_correlation(x, y)
    assert distance_correlation(x, y) == pytest.approx(expected, rel=1e-7)


def test_a_column_with_one_odd_value_is_no_evidence():
    x = np.zeros(50)
    x[0] = 1
    assert distance_correlation(x, x).t_test_p == pytest.approx(0.5)


def even_rows(y, n_rows):
    rows, row, filled, wanted = {}, 0, 0, len(y) / n_rows
    for value, count in sorted(Counter(y).items()):
        if filled and abs(filled + count - wanted) >= abs(filled - wanted):
            row, filled = row + 1, 0
            wanted = np.sum(y >= value) / (n_rows - row)
        rows[value] = row
        filled += count
    return [rows[value] for value in y]


def entropy(labels):
    return -sum(k / len(labels) * math.log(k / len(labels)) for k in Counter(labels).values())


def exhaustive_mic(x, y):
    """Every way to cut the columns, which the dynamic programme must equal in small samples."""
    best, max_cells = 0, int(len(x) ** 0.6)
    for across, down in ((x, y), (y, x)):
        for n_rows in range(2, max_cells // 2 + 1):
            rows = even_rows(down, n_rows)
            for n_columns in range(2, max_cells // n_rows + 1):
                for cuts in itertools.combinations(np.unique(across)[1:], n_columns - 1):
                    columns = np.digitize(across, cuts).tolist()
                    joint = list(zip(rows, columns, strict=True))
                    shared = entropy(rows) + entropy(columns) - entropy(joint)
                    best = max(best, shared / math.log(min(n_columns, len(set(rows)))))
    return best


@pytest.mark.parametrize(("seed", "n"), [*((seed, 28) for seed in range(8)), (3, 90), (7, 90)])
def test_mic_equals_an_exhaustive_search(seed, n):
    x, y = pair(seed, n)
    if n > 30:
        y = np.round(y / 2)  # Few levels keep the search short.
    assert mic(x, y) == pytest.approx(exhaustive_mic(x, y))


def test_mic_of_known_shapes():
    x = np.linspace(0, 1, 1000)
    for y in (x, np.exp(9 * x), np.sin(10 * np.pi * x) + x):
        assert mic(x, y) == pytest.approx(1, abs=1e-4)
    assert mic(x, np.ones(1000)) == 0
    assert mic(x, 1.0 * (x > 0.9)) == pytest.approx(stats.entropy([0.9, 0.1], base=2))


def test_mic_with_merged_clumps_is_symmetric_and_reads_only_ranks():
    x, y = pair(0, 800)
    assert mic(x, y) == mic(y, x) == mic(np.exp(x[::-1]), y[::-1] ** 3)


def test_a_subsamples_mic_is_brought_to_that_of_all_rows():
    samples = [pair(4 * seed, 1500) for seed in range(6)]
    whole = np.mean([mic(x, y) for x, y in samples])
    part = np.mean([mic(x[:300], y[:300]) for x, y in samples])
    assert abs(from_subsample(part, 300, 1500, seed=0) - whole) < 0.015 < 0.03 < part - whole
    assert from_subsample(1.0, 300, 1500, seed=0) == 1


def test_permutation_p_values_are_even_under_chance_and_tiny_beyond_it():
    noise = np.random.default_rng(1).random((300, 2, 50))
    p = np.array([permutation_test(mic(x, y), 50, seed=0) for x, y in noise])
    assert 0.4 < p.mean() < 0.6 and np.mean(p <= 0.05) < 0.09
    assert permutation_test(0.0, 50, seed=0) == 1
    assert 0 < permutation_test(1.0, 50, seed=0) < 1e-5


def test_cells_hold_spearman_and_all_p_values_corrected_together():
    x, y = pair(3)
    found = screen({"a": x, "b": pair(4)[0]}, y, group=None, epoch=None, seed=0)
    assert found.cells[0].spearman[:2] == pytest.approx(tuple(stats.spearmanr(x, y)))
    measures = sorted(
        (m for cell in found.cells for m in (cell.dcor, cell.mic, cell.spearman)),
        key=lambda measure: measure.p,
    )
    scaled = [measure.p * 6 / rank for rank, measure in enumerate(measures, start=1)]
    assert [m.corrected_p for m in measures] == pytest.approx([min(scaled[i:]) for i in range(6)])


def test_random_effects_by_arithmetic():
    # The variances are 1/100 and 0.64^2/40.96 = 1/100, so Q = 100 * 2 * 0.3^2 = 18.
    weights, i_squared = random_effects(np.array([0.0, 0.6]), np.array([103, 43.96]))
    assert i_squared == pytest.approx(17 / 18)
    assert weights == pytest.approx([1 / (0.01 + 17 / 100)] * 2)
    assert random_effects(np.array([1.0, 1.0]), np.array([50.0, 90.0]))[1] == 0


def test_it_works_with_nowhere_to_cache_and_leaves_dcor_unimported():
    code = """
import sys, numpy as np
from nas_surrogate.refitting import dependence
assert abs(dependence.distance_correlation(np.arange(9.0), -np.arange(9.0)).value - 1) < 1e-9
assert "dcor" not in sys.modules
assert dependence._sum_of_distance_products.stats.cache_path is None
"""
    # This locator serves only notebooks, so numba finds no folder, as in a read-only install.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
