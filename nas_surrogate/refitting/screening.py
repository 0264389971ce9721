"""Which inputs the target depends on: dCor, MIC and Spearman in cells, pooled, then gated.

A cell is one group at one epoch, so that no run counts twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.refitting import dependence
from nas_surrogate.refitting.dependence import N_PERMUTATIONS, distance_correlation, standardised
from nas_surrogate.refitting.observations import Labels

FALSE_DISCOVERY_RATE = 0.05

_MIN_ROWS = 30
_MIN_ROWS_AT_ALL = 6
_MAX_GROUPS = 30
_N_EPOCHS = 3

_ROW_LIMITS = (100, 200, 300, 500, 700, 1000, 1500, 2000, 3000, 5000, 10_000, 20_000, 50_000)

# Work is counted, never timed, so that a seed gives one result. Each is a few seconds in full.
_DCOR_WORK, _QUICK_DCOR_WORK = 1.5e6, 6e4  # Rows, over all cells and inputs.
_MIC_WORK, _QUICK_MIC_WORK = 2.5e8, 5e6  # MIC's cost grows as rows^1.8.

_THRESHOLD = 0.20
_THRESHOLD_ACROSS_GROUPS = 0.15
_MAX_I_SQUARED = 0.5


class Measure(NamedTuple):
    """A dependence, its p-value, and that after Benjamini-Hochberg over all cells and measures."""

    value: float
    p: float
    corrected_p: float

    @property
    def is_significant(self) -> bool:
        """Whether it survives the correction."""
        return self.corrected_p <= FALSE_DISCOVERY_RATE


class Cell(NamedTuple):
    """One input against the target, within one group and epoch where both vary.

    Attributes:
        group: None if there are no groups, or if small ones were merged.
        epoch: None if there are no epochs, or if they were merged.
        n_rows: The rows behind dCor and Spearman. MIC may have had fewer, which a note then says.
        dcor: Its p-value is the analytic t-test's.
        strict_p: A p-value for any dependence at all, by the three measures together. Unlike the
            t-test's, it holds far into the tail, so it is the one that decides.
    """

    input: str
    group: str | None
    epoch: float | None
    n_rows: int
    dcor: Measure
    mic: Measure
    spearman: Measure
    strict_p: float


class Pooled(NamedTuple):
    """One input over all its cells. With no cell, the measures are 0.

    Attributes:
        i_squared: The share of dCor's variation between groups that chance does not explain,
            from 0 to 1. NaN with fewer than two groups.
        corrected_p: For any dependence in any cell, after Benjamini-Hochberg over the inputs.
        reason: Why it was kept or not, as a phrase.
    """

    dcor: float = 0.0
    mic: float = 0.0
    spearman: float = 0.0
    i_squared: float = float("nan")
    corrected_p: float = 1.0
    is_kept: bool = False
    reason: str = "no cell in which it and the target vary"


class Screening(NamedTuple):
    """The inputs' dependence on the target.

    Attributes:
        pooled: By input, the strongest pooled dCor first.
        notes: What was subsampled, merged or skipped, a sentence each.
    """

    pooled: Mapping[str, Pooled]
    cells: Sequence[Cell]
    notes: Sequence[str]

    @property
    def ranked(self) -> tuple[str, ...]:
        """All inputs, by pooled dCor."""
        return tuple(self.pooled)

    @property
    def kept(self) -> tuple[str, ...]:
        """Those that pass every gate, in that order."""
        return tuple(name for name, pooled in self.pooled.items() if pooled.is_kept)

    @property
    def significant(self) -> tuple[str, ...]:
        """Those with more dependence than chance gives, however weak, in that order."""
        return tuple(n for n, one in self.pooled.items() if one.corrected_p <= FALSE_DISCOVERY_RATE)


def screen(
    inputs: Mapping[str, Floats],
    target: Floats,
    *,
    group: Labels | None,
    epoch: Floats | None,
    seed: int,
    quick: bool = False,
) -> Screening:
    """Measure how the target depends on each input, within groups and epochs.

    Args:
        inputs: Finite columns, without the epoch.
        target: A finite value per row.
        group: Each row's dataset, if there are several.
        epoch: Each row's epoch, if known.
        seed: For the subsamples and the permutations.
        quick: Whether to subsample much harder, as is needed inside every fold.
    """
    samples, sample_notes = _choose_samples(inputs, target, group, epoch)
    cells, cell_notes = _measure_cells(inputs, samples, seed, quick)
    pooled, gate_notes = _apply_gates(inputs, cells)
    return Screening(pooled, tuple(cells), [*sample_notes, *cell_notes, *gate_notes])


class CellRows(NamedTuple):
    """The rows of a cell, and their target. None stands for no label or for several."""

    group: str | None
    epoch: float | None
    rows: Rows
    target: Floats


def _choose_samples(
    inputs: Mapping[str, Floats], target: Floats, group: Labels | None, epoch: Floats | None
) -> tuple[list[CellRows], list[str]]:
    """The cells to screen, and notes on how they were chosen."""
    samples, small, notes = [], [], []
    for index, (label, rows) in enumerate(_largest_first(group, len(target))):
        found = _by_epoch(label, rows, inputs, target, epoch)
        if index < _MAX_GROUPS and len(found[0].rows) >= _MIN_ROWS:
            samples += found
        else:
            small.append(max(found, key=lambda sample: len(sample.rows)))

    n_rows = sum(len(sample.rows) for sample in small)
    if small and n_rows < (_MIN_ROWS if samples else _MIN_ROWS_AT_ALL):
        where = f" in {', '.join(str(sample.group) for sample in small)}" if samples else ""
        notes.append(f"The {n_rows} separate runs{where} were too few to screen.")
    elif len(small) > 1:
        targets = np.concatenate([standardised(sample.target) for sample in small])
        samples.append(CellRows(None, None, np.concatenate([s.rows for s in small]), targets))
        notes.append(
            f"The {len(small):,} smallest groups were screened together, with the target "
            "standardised within each."
        )
    else:
        samples += small
    if samples and len(samples[-1].rows) < _MIN_ROWS:
        notes.append(
            f"Screening wants {_MIN_ROWS} separate runs but had {n_rows}, so it could find only "
            "strong dependence."
        )
    if epoch is not None:
        notes += _epoch_notes(samples, n_epochs=len(np.unique(epoch)))
    return sorted(samples, key=lambda sample: (sample.group is None, sample.group or "")), notes


def _largest_first(group: Labels | None, n_rows: int) -> list[tuple[str | None, Rows]]:
    if group is None:
        return [(None, np.arange(n_rows))] if n_rows else []
    members = pd.Series(group).groupby(group, sort=False, dropna=False).indices
    found = [(str(label), np.asarray(rows)) for label, rows in members.items()]
    return sorted(found, key=lambda item: (-len(item[1]), item[0]))


def _by_epoch(
    label: str | None, rows: Rows, inputs: Mapping[str, Floats], y: Floats, epoch: Floats | None
) -> list[CellRows]:
    """A group's first, middle and last epochs with enough rows, or else its epochs merged."""
    if epoch is None:
        return [CellRows(label, None, rows, y[rows])]
    epochs, counts = np.unique(epoch[rows], return_counts=True)
    runs = _one_row_per_run(rows, inputs.values(), epoch)
    # Runs that report at different epochs would leave most of them out of any one cell.
    if counts.max() < _MIN_ROWS or len(runs) > _N_EPOCHS * counts.max():
        if np.ptp(epoch[runs]) == 0:
            return [CellRows(label, float(epoch[runs[0]]), runs, y[runs])]
        return [CellRows(label, None, runs, _without_trend(y[runs], epoch[runs]))]
    epochs = epochs[counts >= _MIN_ROWS]
    if len(epochs) > _N_EPOCHS:
        # Curves change most at the start, so the middle is taken on a log scale.
        epochs = epochs[np.rint(np.geomspace(1, len(epochs), _N_EPOCHS)).astype(int) - 1]
    cells = {float(value): rows[epoch[rows] == value] for value in epochs}
    return [CellRows(label, value, cell, y[cell]) for value, cell in cells.items()]


def _one_row_per_run(rows: Rows, columns: Iterable[Floats], epoch: Floats) -> Rows:
    """Rows with equal inputs are separate runs only within an epoch: keep their fullest, latest."""
    key = np.zeros(len(rows), dtype=np.uint64)
    for column in columns:
        key = pd.util.hash_array(key ^ column[rows].view(np.uint64))
    table = pd.DataFrame({"key": key, "epoch": epoch[rows]})
    table["size"] = table.groupby(["key", "epoch"], sort=False)["key"].transform("size")
    chosen = table.sort_values(["size", "epoch"]).groupby("key")["epoch"].transform("last")
    return rows[chosen.sort_index().to_numpy() == epoch[rows]]


def _without_trend(target: Floats, epoch: Floats) -> Floats:
    y, x = standardised(target), standardised(np.log1p(epoch - epoch.min()))
    return np.round(y - x * np.mean(x * y), 12)  # A perfect trend must leave no pattern.


def _epoch_notes(samples: list[CellRows], n_epochs: int) -> Iterator[str]:
    epochs = sorted({sample.epoch for sample in samples if sample.epoch is not None})
    if 0 < len(epochs) < n_epochs:
        yield (
            f"Of {n_epochs:,} epochs, screening used {', '.join(f'{e:g}' for e in epochs)}: "
            "the epochs of a run are not independent evidence."
        )
    if n_epochs > 1 and any(sample.epoch is None for sample in samples):
        yield (
            "Where single epochs held too few of the runs, screening took one row per run, less "
            "the target's trend with log(epoch)."
        )
    first = {sample.group: len(sample.rows) for sample in reversed(samples)}
    if any(2 * len(sample.rows) < first[sample.group] for sample in samples):
        yield (
            "Late epochs hold under half of the runs, and survivors are not typical, so each "
            "epoch weighs in screening by its number of rows."
        )


def _measure_cells(
    inputs: Mapping[str, Floats], samples: Sequence[CellRows], seed: int, quick: bool
) -> tuple[list[Cell], list[str]]:
    """Every input in every sample where it and the target vary, and notes on subsampling."""
    sizes = [len(sample.rows) for sample in samples]
    max_rows, max_mic_rows = _row_limits(sizes, len(inputs), quick)

    rng = np.random.default_rng(seed)
    places, figures = [], []
    for sample in samples:
        order = rng.permutation(len(sample.rows))[:max_rows]
        rows, y = sample.rows[order], sample.target[order]
        for name, column in inputs.items():
            x = column[rows]
            if x.min() < x.max() and y.min() < y.max():
                places.append((name, sample.group, sample.epoch, len(rows)))
                n_mic_rows = min(len(x), max_mic_rows)
                figures.append(_measure(x, y, n_mic_rows, len(sample.rows), seed))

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
        Cell._make([*place, *map(Measure._make, measures), strict_p])
        for place, measures, strict_p in zip(places, table, strict.tolist(), strict=True)
    ]
    return cells, notes


def _row_limits(sizes: list[int], n_inputs: int, quick: bool) -> tuple[int, int]:
    """The most rows of a cell that are affordable for dCor, and for MIC."""
    for_dcor = for_mic = _ROW_LIMITS[0]
    for limit in _ROW_LIMITS:
        cut = [min(size, limit) for size in sizes]
        mic_work = sum(n**1.8 * (n_inputs * cut.count(n) + N_PERMUTATIONS) for n in set(cut))
        if n_inputs * sum(cut) <= (_QUICK_DCOR_WORK if quick else _DCOR_WORK):
            for_dcor = limit
        if mic_work <= (_QUICK_MIC_WORK if quick else _MIC_WORK):
            for_mic = limit
    return for_dcor, min(for_dcor, for_mic)


def _measure(
    x: Floats, y: Floats, n_mic_rows: int, n_all_rows: int, seed: int
) -> tuple[list[float], list[float], float]:
    """dCor, MIC and Spearman of shuffled rows, their p-values, and the strict p-value."""
    x_ranks, y_ranks = stats.rankdata([x, y], axis=1)
    # As scipy.stats.spearmanr, in a tenth of its time.
    rho = float(np.corrcoef(x_ranks, y_ranks)[0, 1])
    rho_p = float(special.betainc(len(x) / 2 - 1, 0.5, 1 - rho**2))
    information = dependence.mic(x[:n_mic_rows], y[:n_mic_rows])
    information_p = dependence.permutation_test(information, n_mic_rows, seed)
    information = dependence.from_subsample(information, n_mic_rows, n_all_rows, seed)
    # On ranks, since two outliers that meet by chance would pass any test of the values.
    of_ranks = distance_correlation(x_ranks, y_ranks)
    strict_p = _simes([of_ranks.chi_square_p, information_p, rho_p])
    dcor = distance_correlation(x, y)
    return [dcor.value, information, rho], [dcor.t_test_p, information_p, rho_p], strict_p


def _pool(groups: Sequence[Sequence[Cell]], corrected_p: float, across_groups: bool) -> Pooled:
    """Pool one input's cells, which come by group, and judge its strength."""
    n_rows = [[cell.n_rows for cell in group] for group in groups]
    values = [[(c.dcor.value, c.mic.value, c.spearman.value) for c in group] for group in groups]
    means = np.array([np.average(own, 0, n) for own, n in zip(values, n_rows, strict=True)])
    # Epochs repeat the same runs: a group knows only as much as its fullest one.
    weights, i_squared = random_effects(means[:, 0], np.array([*map(max, n_rows)], float))
    dcor, mic, spearman = np.average(means, axis=0, weights=weights).tolist()
    bar = _THRESHOLD_ACROSS_GROUPS
    if corrected_p > FALSE_DISCOVERY_RATE:
        verdict = False, "no more dependence than chance gives"
    elif not across_groups:
        verdict = _strong_at_some_epoch(groups[0])
    elif dcor > bar:
        verdict = True, f"pooled dCor above {bar}"
    elif mic > bar and any(cell.mic.is_significant for group in groups for cell in group):
        verdict = True, f"pooled MIC above {bar}"
    else:
        verdict = False, f"weak: no significant pooled dCor or MIC above {bar}"
    return Pooled(dcor, mic, spearman, i_squared, corrected_p, *verdict)


def random_effects(dcors: Floats, sizes: Floats) -> tuple[Floats, float]:
    """Each group's weight, and I², by DerSimonian and Laird (1986)."""
    if len(dcors) < 2:
        return np.ones(1), float("nan")
    variances = np.maximum(1 - dcors**2, 1e-3) ** 2 / (sizes - 3)  # dCor can be exactly 1.
    weights = 1 / variances
    q = np.sum(weights * (dcors - np.average(dcors, weights=weights)) ** 2)
    excess = q - (len(dcors) - 1)
    if excess <= 0:
        return weights, 0.0
    between = excess / (weights.sum() - np.sum(weights**2) / weights.sum())
    return 1 / (variances + between), float(excess / q)


def _simes(p_values: Sequence[float]) -> float:
    """The p-value for any of several effects, whose tests may be positively dependent."""
    return min(p * len(p_values) / rank for rank, p in enumerate(sorted(p_values), start=1))


def _any_dependence(groups: Sequence[Sequence[Cell]]) -> float:
    """The p-value over one input's cells, by Fisher: the groups' weak evidence adds up."""
    p_values = [_simes([cell.strict_p for cell in group]) for group in groups]
    return float(special.chdtrc(2 * len(p_values), -2 * np.log(np.maximum(p_values, 1e-300)).sum()))


def _apply_gates(names: Iterable[str], cells: list[Cell]) -> tuple[dict[str, Pooled], list[str]]:
    """Each input's verdict, the strongest first, and a note if a gate was skipped."""
    by_input: dict[str, dict[str | None, list[Cell]]] = {name: {} for name in names}
    for cell in cells:
        by_input[cell.input].setdefault(cell.group, []).append(cell)
    tested = {name: list(groups.values()) for name, groups in by_input.items() if groups}
    p_values = stats.false_discovery_control([*map(_any_dependence, tested.values())])
    across_groups = len({cell.group for cell in cells}) > 1
    pooled = dict.fromkeys(by_input, Pooled())
    for (name, groups), p in zip(tested.items(), p_values.tolist(), strict=True):
        pooled[name] = _pool(groups, p, across_groups)
    # Rounded, so that multiples of one column keep the user's order on every machine.
    return _heterogeneity_gate(dict(sorted(pooled.items(), key=lambda i: -round(i[1].dcor, 9))))


def _strong_at_some_epoch(cells: Sequence[Cell]) -> tuple[bool, str]:
    # In a small cell, chance alone takes either measure over the threshold.
    for cell in reversed(cells):
        where = "" if cell.epoch is None or len(cells) == 1 else f" at epoch {cell.epoch:g}"
        is_real = cell.dcor.is_significant or cell.spearman.is_significant
        if cell.dcor.value > _THRESHOLD and is_real:
            return True, f"dCor above {_THRESHOLD:.2f}{where}"
        if cell.mic.value > _THRESHOLD and cell.mic.is_significant:
            return True, f"MIC above {_THRESHOLD:.2f}{where}"
    return False, f"weak: no significant dCor or MIC above {_THRESHOLD:.2f}"


def _heterogeneity_gate(pooled: dict[str, Pooled]) -> tuple[dict[str, Pooled], list[str]]:
    # An input that varies in one group only has NaN, and is counted on neither side.
    strong = {name: item.i_squared for name, item in pooled.items() if item.is_kept}
    unlike = [name for name, i_squared in strong.items() if i_squared >= _MAX_I_SQUARED]
    n_alike = sum(i_squared < _MAX_I_SQUARED for i_squared in strong.values())
    if unlike and n_alike < 2:
        return pooled, [
            "The heterogeneity gate was skipped, as fewer than two inputs had I² under "
            f"{_MAX_I_SQUARED:.0%}: how much the inputs matter differs from group to group."
        ]
    reason = f"differs between groups: I² of {_MAX_I_SQUARED:.0%} or more"
    refused = {n: pooled[n]._replace(is_kept=False, reason=reason) for n in unlike}
    return pooled | refused, []
