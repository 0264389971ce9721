"""Measures of any shape of dependence, with their tests: distance correlation and MIC.

Their inner loops are compiled with numba, so importing this needs the ``refit`` extra.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy import special

from nas_surrogate._internal.checks import check_choice
from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.imports import import_extra

F = TypeVar("F", bound=Callable[..., Any])
Counts = NDArray[np.int64]

DCOR_VARIABLE = "NAS_SURROGATE_DCOR"
# Of standardised values. All but one being equal gives a variance of 0, up to rounding.
_LEAST_VARIANCE = 1e-11

N_PERMUTATIONS = 200

_GRID_EXPONENT = 0.6
_CLUMP_FACTOR = 15
_CHANCE_EXPONENT = 0.32  # Noise has a MIC of 0.19 at 300 rows, and 0.078 at 5,000.


def _compiled(function: F) -> F:
    """The function as machine code that releases the GIL, cached on disk where that is possible."""
    numba = import_extra("numba", extra="refit")
    # Without the promise of no NaN, a running maximum cannot use vector instructions.
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"nnan", "nsz"}}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the install nor the home folder can be written to.
        return cast(F, numba.njit(**options)(function))


class DistanceCorrelation(NamedTuple):
    """Distance correlation (Székely, Rizzo and Bakirov 2007), and its tests.

    Attributes:
        value: From 0 for independence to 1 for a straight line.
        t_test_p: By Székely and Rizzo (2013). For single columns it is too small in the tail.
        chi_square_p: By Shen, Panda and Vogelstein (2022), which errs on the large side.
    """

    value: float
    t_test_p: float
    chi_square_p: float


def distance_correlation(x: Floats, y: Floats) -> DistanceCorrelation:
    """In O(n log n), for four or more rows of two columns that vary."""
    method = os.environ.get(DCOR_VARIABLE) or "built-in"
    covariances = _COVARIANCES[check_choice(DCOR_VARIABLE, method, _COVARIANCES)]
    plain, unbiased = covariances(standardised(x), standardised(y))
    value = math.sqrt(np.clip(plain[0] / math.sqrt(plain[1] * plain[2]), 0.0, 1.0))
    r = 0.0
    if min(unbiased[1:]) >= _LEAST_VARIANCE:
        r = float(np.clip(unbiased[0] / math.sqrt(unbiased[1] * unbiased[2]), -1.0, 1.0))
    degrees = len(x) * (len(x) - 3) / 2 - 1
    t = r * math.sqrt(degrees / (1 - r**2)) if abs(r) < 1 else r * math.inf
    chi_square = max(len(x) * r + 1, 0.0)
    return DistanceCorrelation(
        value, float(special.stdtr(degrees, -t)), float(special.chdtrc(1, chi_square))
    )


def standardised(values: Floats) -> Floats:
    """With mean 0 and variance 1, or all 0. An offset would make the running sums cancel."""
    if values.min() == values.max():
        return np.zeros(len(values))
    # A power of two scales exactly, and keeps the squares finite.
    scaled = np.ldexp(values, -math.frexp(np.abs(values).max())[1])
    centred = scaled - scaled.mean()
    return centred / centred.std()


def _distance_covariances(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Squared, of x with y, x with x and y with y: the plain estimates, then the unbiased ones."""
    n, by_x, by_y = len(x), np.argsort(x), np.argsort(y)
    a, b = _distance_sums(x, by_x), _distance_sums(y, by_y)
    crossed = _sum_of_distance_products(x[by_x], y[by_x], np.argsort(by_y)[by_x], np.zeros((n, 4)))
    pairs = np.array([crossed, 2 * n**2 * x.var(), 2 * n**2 * y.var()])
    rows = np.array([a @ b, a @ a, b @ b])
    totals = np.array([a.sum() * b.sum(), a.sum() ** 2, b.sum() ** 2])
    plain = (pairs - 2 * rows / n + totals / n**2) / n**2
    return plain, (pairs - 2 * rows / (n - 2) + totals / ((n - 1) * (n - 2))) / (n * (n - 3))


def _dcor_covariances(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The same by the dcor package, whose import compiles for 10 to 40 s in every process."""
    dcor = import_extra("dcor", extra="refit")
    both = (f(x, y, method="avl") for f in (dcor.distance_stats_sqr, dcor.u_distance_stats_sqr))
    plain, unbiased = (np.array([s.covariance_xy, s.variance_x, s.variance_y]) for s in both)
    return plain, unbiased


_COVARIANCES = {"built-in": _distance_covariances, "dcor": _dcor_covariances}


def _distance_sums(x: Floats, order: NDArray[np.intp]) -> Floats:
    """Each value's summed distance to all the others."""
    ascending, sums = x[order], np.empty(len(x))
    running = np.cumsum(ascending)
    sums[order] = (2 * np.arange(1, len(x) + 1) - len(x)) * ascending + running[-1] - 2 * running
    return sums


@_compiled
def _sum_of_distance_products(x: Floats, y: Floats, y_rank: Counts, tree: Floats) -> float:
    """The sum of |x_i - x_j| |y_i - y_j| over all i and j, for points in order of x.

    A pair gives (x_i - x_j)(y_i - y_j), negated if it is discordant. A Fenwick tree by y's rank,
    which starts as zeros, holds the sums of 1, x, y and xy over the points so far (Huo and Székely
    2016).
    """
    n, concordant = len(x), 0.0
    sum_x = sum_y = sum_xy = 0.0
    for i in range(n):
        xy, node = x[i] * y[i], y_rank[i] - 1
        while node >= 0:
            sums = tree[node]
            concordant += sums[0] * xy - sums[1] * y[i] - sums[2] * x[i] + sums[3]
            node = (node & (node + 1)) - 1
        node = y_rank[i]
        while node < n:
            tree[node, 0] += 1.0
            tree[node, 1] += x[i]
            tree[node, 2] += y[i]
            tree[node, 3] += xy
            node |= node + 1
        sum_x, sum_y, sum_xy = sum_x + x[i], sum_y + y[i], sum_xy + xy
    return 2 * (2 * concordant - (n * sum_xy - sum_x * sum_y))


def mic(x: Floats, y: Floats) -> float:
    """The maximal information coefficient, by ApproxMaxMI (Reshef et al. 2011, supplement).

    One axis is cut into rows of equal counts, and dynamic programming finds the columns that share
    the most information with them. MIC is the best such score, normalised, over all grid sizes. It
    runs from 0 to 1, which any noiseless function reaches. Chance alone gives 0.24 at 100 rows.
    """
    n = len(x)
    max_cells = max(int(n**_GRID_EXPONENT), 4)
    k_log_k = special.xlogy(np.arange(n + 1), np.arange(n + 1))
    _, x_level, x_ties = np.unique(x, return_inverse=True, return_counts=True)
    _, y_level, y_ties = np.unique(y, return_inverse=True, return_counts=True)
    best = max(
        _best_score(x_ties, y_ties, y_level[np.argsort(x_level)], max_cells, k_log_k),
        _best_score(y_ties, x_ties, x_level[np.argsort(y_level)], max_cells, k_log_k),
    )
    return min(best, 1.0)


def permutation_test(value: float, n_rows: int, seed: int) -> float:
    """The p-value of a MIC. It errs on the large side where there are ties, which lower MIC."""
    null = _null(n_rows, seed)
    n_as_large = int(np.sum(null >= value - 1e-12))
    p = (1 + n_as_large) / (1 + N_PERMUTATIONS)
    if n_as_large:
        return p
    # 1/201 could never survive a correction for many inputs. MIC is a maximum, so a Gumbel
    # distribution with the permutations' mean and variance continues their tail.
    z = (value - null.mean()) / null.std() * math.pi / math.sqrt(6) + np.euler_gamma
    return min(p, -math.expm1(-math.exp(-z)))


def from_subsample(value: float, n_rows: int, n_all_rows: int, seed: int) -> float:
    """What a subsample's MIC would be on all the rows, where chance adds less to it."""
    chance = float(_null(n_rows, seed).mean())
    # By experiment, chance and dependence add as squares.
    excess = chance**2 * (1 - (n_rows / n_all_rows) ** (2 * _CHANCE_EXPONENT))
    return math.sqrt(max(value**2 - excess, 0.0) / (1 - excess))


@functools.lru_cache(maxsize=256)
def _null(n_rows: int, seed: int) -> Floats:
    """MIC reads only ranks, so one set of permutations serves all columns of a length."""
    rng = np.random.default_rng(seed)
    ranks = np.arange(n_rows, dtype=float)
    return np.array([mic(ranks, rng.permutation(ranks)) for _ in range(N_PERMUTATIONS)])


@_compiled
def _best_score(
    x_ties: Counts, y_ties: Counts, y_level: Counts, max_cells: int, k_log_k: Floats
) -> float:
    """The best score with rows along y.

    Args:
        x_ties: How many points have each distinct x, in order. ``y_ties`` is the same for y.
        y_level: Which distinct y each point has, in order of x.
        max_cells: The most cells that a grid may have.
        k_log_k: k log k for each count k.
    """
    n = len(y_level)
    # Allocated here alone, as each use of numpy adds to the time to compile.
    row_of, row = np.empty(n, np.int64), np.empty(n, np.int64)
    clumps, part = np.empty(n, np.int64), np.empty(n, np.int64)
    below = np.empty(2 * _CLUMP_FACTOR * max_cells, np.int64)
    gain = np.empty(_CLUMP_FACTOR * max_cells, np.float64)
    table = np.empty(_CLUMP_FACTOR * max_cells * max_cells, np.float64)
    best = 0.0
    for wanted_rows in range(2, max_cells // 2 + 1):
        max_columns = max_cells // wanted_rows
        n_rows = _equipartition(y_ties, len(y_ties), n, wanted_rows, row_of)
        if n_rows < 2:
            continue
        for i in range(n):
            row[i] = row_of[y_level[i]]
        n_clumps = _find_clumps(x_ties, row, clumps)
        n_parts = n_clumps
        if n_clumps > _CLUMP_FACTOR * max_columns:
            n_parts = _equipartition(clumps, n_clumps, n, _CLUMP_FACTOR * max_columns, part)
        else:
            for clump in range(n_clumps):
                part[clump] = clump

        # below[r * width + t] counts row r's points in the first t parts. Row n_rows is the total.
        width = n_parts + 1
        for i in range((n_rows + 1) * width):
            below[i] = 0
        point = 0
        for clump in range(n_clumps):
            for _ in range(clumps[clump]):
                below[row[point] * width + part[clump] + 1] += 1
                point += 1
            below[n_rows * width + part[clump] + 1] = point
        for r in range(n_rows):
            for t in range(1, width):
                below[r * width + t] += below[r * width + t - 1]

        _optimise_columns(below, n_rows, width, max_columns, k_log_k, gain, table)
        for n_columns in range(2, max_columns + 1):
            information = (table[(n_columns - 1) * width + n_parts] - table[n_parts]) / n
            score = information / math.log(n_columns if n_columns < n_rows else n_rows)
            best = score if score > best else best
    return best


@_compiled
def _equipartition(sizes: Counts, n_blocks: int, n: int, n_parts: int, part: Counts) -> int:
    """Put consecutive blocks of ``n`` points in all into even parts. Returns how many it made."""
    current, filled, left = 0, 0, n
    wanted = n / n_parts
    for block in range(n_blocks):
        size = sizes[block]
        # With this block, the part would be no nearer to the size wanted.
        if filled > 0 and 2 * filled + size >= 2 * wanted:
            current, filled = current + 1, 0
            wanted = left / (n_parts - current)
        part[block] = current
        filled += size
        left -= size
    return current + 1


@_compiled
def _find_clumps(x_ties: Counts, row: Counts, clumps: Counts) -> int:
    """The sizes of the runs that no best column splits: points in one row, or with one x."""
    n_clumps, start, previous = 0, 0, -1
    for level in range(len(x_ties)):
        size, shared_row = x_ties[level], row[start]
        for point in range(start + 1, start + size):
            if row[point] != shared_row:
                shared_row = -1
        if shared_row >= 0 and shared_row == previous:
            clumps[n_clumps - 1] += size
        else:
            clumps[n_clumps] = size
            n_clumps += 1
        start, previous = start + size, shared_row
    return n_clumps


@_compiled
def _optimise_columns(
    below: Counts,
    n_rows: int,
    width: int,
    max_columns: int,
    k_log_k: Floats,
    gain: Floats,
    table: Floats,
) -> None:
    """Set ``table[c * width + t]`` to the most that c + 1 columns gain from the first t parts.

    A column's gain is minus its count times the entropy of its rows, so gains add up.
    Unsigned indices spare numba a check for negative ones, which would stop vectorisation.
    """
    for t in range(width):
        counts = below[n_rows * width :]
        for s in range(t + 1):
            gain[s] = -k_log_k[np.uint64(counts[t] - counts[s])]
        for r in range(n_rows):
            counts = below[r * width :]
            for s in range(t):
                gain[s] += k_log_k[np.uint64(counts[t] - counts[s])]
        table[t] = gain[0]
        for c in range(1, max_columns):
            fewer = table[(c - 1) * width :]
            best = fewer[t]
            for s in range(t):
                total = fewer[s] + gain[s]
                best = total if total > best else best
            table[c * width + t] = best
