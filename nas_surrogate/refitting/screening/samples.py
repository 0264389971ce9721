"""Which rows are screened together: one group at one epoch, so that no run counts twice."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Labels, Rows
from nas_surrogate.refitting.screening.distance import standardised

_MIN_ROWS = 30
_MIN_ROWS_AT_ALL = 6
_MAX_GROUPS = 30
_N_EPOCHS = 3


class Sample(NamedTuple):
    """The rows of a cell, and their target. None stands for no label or for several."""

    group: str | None
    epoch: float | None
    rows: Rows
    target: Floats


def choose_samples(
    inputs: Mapping[str, Floats], target: Floats, group: Labels | None, epoch: Floats | None
) -> tuple[list[Sample], list[str]]:
    """The cells to screen, and notes on how they were chosen."""
    samples, small, notes = [], [], []
    for index, (label, rows) in enumerate(_largest_first(group, len(target))):
        if epoch is None:
            found = [Sample(label, None, rows, target[rows])]
        else:
            found = _by_epoch(label, rows, inputs, target, epoch)
        if index < _MAX_GROUPS and len(found[0].rows) >= _MIN_ROWS:
            samples += found
        else:
            small.append(max(found, key=lambda sample: len(sample.rows)))

    if small:
        merged = small[0] if len(small) == 1 else _merge(small)
        n_rows = len(merged.rows)
        if n_rows >= (_MIN_ROWS if samples else _MIN_ROWS_AT_ALL):
            samples.append(merged)
            if len(small) > 1:
                notes.append(
                    f"The {len(small):,} smallest groups were screened together, with the target "
                    "standardised within each."
                )
            if n_rows < _MIN_ROWS:
                notes.append(
                    f"Screening wants {_MIN_ROWS} separate runs but had {n_rows}, so it could find "
                    "only strong dependence."
                )
        else:
            where = f" in {', '.join(str(sample.group) for sample in small)}" if samples else ""
            notes.append(f"The {n_rows} separate runs{where} were too few to screen.")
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
    label: str | None, rows: Rows, inputs: Mapping[str, Floats], target: Floats, epoch: Floats
) -> list[Sample]:
    """A group's first, middle and last epochs with enough rows, or else its epochs merged."""
    epochs, counts = np.unique(epoch[rows], return_counts=True)
    runs = _one_row_per_run(rows, inputs.values(), epoch)
    # Runs that report at different epochs would leave most of them out of any one cell.
    if counts.max() < _MIN_ROWS or len(runs) > _N_EPOCHS * counts.max():
        if np.ptp(epoch[runs]) == 0:
            return [Sample(label, float(epoch[runs[0]]), runs, target[runs])]
        return [Sample(label, None, runs, _without_trend(target[runs], epoch[runs]))]
    epochs = epochs[counts >= _MIN_ROWS]
    if len(epochs) > _N_EPOCHS:
        # Curves change most at the start, so the middle is taken on a log scale.
        epochs = epochs[np.rint(np.geomspace(1, len(epochs), _N_EPOCHS)).astype(int) - 1]
    cells = {float(value): rows[epoch[rows] == value] for value in epochs}
    return [Sample(label, value, cell, target[cell]) for value, cell in cells.items()]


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


def _merge(samples: list[Sample]) -> Sample:
    rows = np.concatenate([sample.rows for sample in samples])
    return Sample(None, None, rows, np.concatenate([standardised(s.target) for s in samples]))


def _epoch_notes(samples: list[Sample], n_epochs: int) -> list[str]:
    notes = []
    epochs = sorted({sample.epoch for sample in samples if sample.epoch is not None})
    if 0 < len(epochs) < n_epochs:
        notes.append(
            f"Of {n_epochs:,} epochs, screening used {', '.join(f'{e:g}' for e in epochs)}: "
            "the epochs of a run are not independent evidence."
        )
    if n_epochs > 1 and any(sample.epoch is None for sample in samples):
        notes.append(
            "Where single epochs held too few of the runs, screening took one row per run, less "
            "the target's trend with log(epoch)."
        )
    first = {sample.group: len(sample.rows) for sample in reversed(samples)}
    if any(2 * len(sample.rows) < first[sample.group] for sample in samples):
        notes.append(
            "Late epochs hold under half of the runs, and survivors are not typical, so each "
            "epoch weighs in screening by its number of rows."
        )
    return notes
