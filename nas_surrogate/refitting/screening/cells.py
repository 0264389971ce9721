"""The three measures and their tests in every cell, within a bound on the work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import special, stats

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.screening import distance
from nas_surrogate.refitting.screening.mic import (
    N_PERMUTATIONS,
    from_subsample,
    mic,
    permutation_test,
)
from nas_surrogate.refitting.screening.pooling import simes
from nas_surrogate.refitting.screening.results import Cell, Measure
from nas_surrogate.refitting.screening.samples import Sample

_ROW_LIMITS = (50_000, 20_000, 10_000, 5000, 3000, 2000, 1500, 1000, 700, 500, 300, 200, 100)

# Work is counted, never timed, so that a seed gives one result. Each is a few seconds in full.
_DCOR_WORK, _QUICK_DCOR_WORK = 1.5e6, 6e4  # Rows, over all cells and inputs.
_MIC_WORK, _QUICK_MIC_WORK = 2.5e8, 5e6  # MIC's cost grows as rows^1.8.


def measure_cells(
    inputs: Mapping[str, Floats], samples: Sequence[Sample], *, seed: int, quick: bool
) -> tuple[list[Cell], list[str]]:
    """Every input in every sample where it and the target vary, and notes on subsampling."""
    dcor_work = _QUICK_DCOR_WORK if quick else _DCOR_WORK
    mic_work = _QUICK_MIC_WORK if quick else _MIC_WORK
    sizes = [len(sample.rows) for sample in samples]
    max_rows = _row_limit(sizes, lambda ns: len(inputs) * sum(ns), dcor_work)
    max_mic_rows = min(max_rows, _row_limit(sizes, lambda ns: _mic_work(ns, len(inputs)), mic_work))

    rng = np.random.default_rng(seed)
    places, figures = [], []
    for sample in samples:
        order = rng.permutation(len(sample.rows))[:max_rows]
        rows, y = sample.rows[order], sample.target[order]
        for name, column in inputs.items():
            x = column[rows]
            if x.min() < x.max() and y.min() < y.max():
                places.append((name, sample, len(rows)))
                figures.append(_measure(x, y, min(len(x), max_mic_rows), len(sample.rows), seed))

    notes = []
    if max_rows < max(sizes, default=0):
        notes.append(f"dCor and Spearman used a random {max_rows:,} rows of each larger cell.")
    if max_mic_rows < max(sizes, default=0):
        notes.append(
            f"MIC used a random {max_mic_rows:,} rows of each larger cell, and is given less the "
            "extra that chance adds in a smaller sample."
        )
    if not figures:
        return [], notes
    values, p_values, strict = (np.array(part) for part in zip(*figures, strict=True))
    corrected = stats.false_discovery_control(p_values, axis=None).reshape(p_values.shape)
    table = np.stack([values, p_values, corrected], axis=-1).tolist()
    cells = [
        Cell(
            input=name,
            group=sample.group,
            epoch=sample.epoch,
            n_rows=n_rows,
            dcor=Measure(*row[0]),
            mic=Measure(*row[1]),
            spearman=Measure(*row[2]),
            strict_p=float(strict_p),
        )
        for (name, sample, n_rows), row, strict_p in zip(places, table, strict, strict=True)
    ]
    return cells, notes


def _row_limit(sizes: list[int], work: Callable[[list[int]], float], budget: float) -> int:
    for limit in _ROW_LIMITS:
        if work([min(size, limit) for size in sizes]) <= budget:
            return limit
    return _ROW_LIMITS[-1]


def _mic_work(sizes: list[int], n_inputs: int) -> float:
    return sum(n**1.8 * (n_inputs * sizes.count(n) + N_PERMUTATIONS) for n in set(sizes))


def _measure(
    x: Floats, y: Floats, n_mic_rows: int, n_all_rows: int, seed: int
) -> tuple[list[float], list[float], float]:
    """dCor, MIC and Spearman of shuffled rows, their p-values, and the strict p-value."""
    x_ranks, y_ranks = stats.rankdata([x, y], axis=1)
    rho, rho_p = _spearman(x_ranks, y_ranks)
    information = mic(x[:n_mic_rows], y[:n_mic_rows])
    information_p = permutation_test(information, n_mic_rows, seed)
    information = from_subsample(information, n_mic_rows, n_all_rows, seed)
    # On ranks, since two outliers that meet by chance would pass any test of the values.
    strict_p = simes([distance.chi_square_test(x_ranks, y_ranks), information_p, rho_p])
    values = [distance.distance_correlation(x, y), information, rho]
    return values, [distance.t_test(x, y), information_p, rho_p], strict_p


def _spearman(x_ranks: Floats, y_ranks: Floats) -> tuple[float, float]:
    """As ``scipy.stats.spearmanr``, from ranks that we have already, in a tenth of its time."""
    rho = float(np.corrcoef(x_ranks, y_ranks)[0, 1])
    return rho, float(special.betainc(len(x_ranks) / 2 - 1, 0.5, 1 - rho**2))
